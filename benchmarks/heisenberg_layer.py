"""One layer of examples/heisenberg.py by the wall clock, beside the same in NumPy and in PyTorch.

Each starts from the same evolved state, and must find the same Schmidt values. Set OPENBLAS_NUM_THREADS=1 to
give NumPy one thread.
"""

import argparse
import importlib
import itertools
import math
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

sys.path.append(str(Path(__file__).resolve().parents[1] / "examples"))
heisenberg: Any = importlib.import_module("heisenberg")

TIME_STEP = 0.2
Arrays = dict[tuple[int, ...], Any]


def gate(energy: float) -> float:
    return math.exp(-TIME_STEP * (energy - heisenberg.ENERGY_OF_A_BOND))


def theta_blocks(xp: Any, sites: Arrays, bond: int, charges: list[int]) -> dict[int, Any]:
    """The two sites at a bond after the gate, for each charge between them."""
    products = {
        (charge, s, t): sites[bond - 1, charge - s, s] @ sites[bond, charge, t]
        for charge, s, t in itertools.product(charges, (0, 1), (0, 1))
        if (bond - 1, charge - s, s) in sites and (bond, charge, t) in sites
    }
    triplet, singlet = gate(0.25), gate(-0.75)
    rows: dict[int, dict[int, list[Any]]] = {charge: {} for charge in charges}
    for (charge, s, t), product in products.items():
        tile = product * (triplet if s == t else (triplet + singlet) / 2)
        if s != t and (flipped := products.get((charge - s + t, t, s))) is not None:
            tile += flipped * ((triplet - singlet) / 2)
        rows[charge].setdefault(s, []).append(tile)
    return {charge: xp.vstack([xp.hstack(row) for row in own.values()]) for charge, own in rows.items()}


def peer_layer(xp: Any, svd: Callable[[Any], Any], chain: Any, sites: Arrays, schmidt: Arrays) -> Arrays:
    """The gates on the even bonds. It gives the new Schmidt values, and the sites' new blocks."""
    results: Arrays = {}
    for bond in range(2, chain.sites, 2):
        room = chain.room[bond]
        bare = theta_blocks(xp, sites, bond, list(room))
        lefts = {q: [(bond - 1, q - s, s) for s in (0, 1) if (bond - 1, q - s, s) in sites] for q in room}
        factors = {q: svd(xp.hstack([schmidt[key[:2]] for key in lefts[q]])[:, None] * bare[q]) for q in room}
        every = xp.hstack([values for _, values, _ in factors.values()])
        least = every[xp.argsort(-every)[: chain.chi][-1]]
        for charge, (_, values, vh) in factors.items():
            kept = values[: room[charge]] >= least
            results[bond, charge] = values[: room[charge]] * kept
            right = vh[: room[charge]] * kept[:, None]
            left = bare[charge] @ right.T
            for key in lefts[charge]:
                results[key], left = left[: len(sites[key])], left[len(sites[key]) :]
            for key in [(bond, charge, t) for t in (0, 1) if (bond, charge, t) in sites]:
                results[key], right = right[:, : sites[key].shape[1]], right[:, sites[key].shape[1] :]
    return results


def timed(name: str, run: Callable[[], Any], rounds: int) -> Any:
    """`run` waits for its device. The first round is a warm-up."""
    seconds = []
    for _ in range(rounds + 1):
        start = time.perf_counter()
        result = run()
        seconds.append(time.perf_counter() - start)
    print(f"{name:<18}{statistics.median(seconds[1:]) * 1e3:9.2f} ms", flush=True)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sites", type=int, default=32)
    parser.add_argument("--chi", type=int, default=256)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--steps", type=int, default=30, help="of the evolution before the timed layer")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--peers", nargs="*", default=["numpy", "default", "gesvd"], help="NumPy, or drivers of PyTorch's SVD"
    )
    options = parser.parse_args()

    chain = heisenberg.Chain(options.sites, options.chi)
    tebd = heisenberg.Tebd(options.sites, options.chi, options.device)
    gates = tebd.gates(gate)
    for layer in range(2 * options.steps + 1):
        tebd.apply(layer % 2, gates[layer % 2])
    state = heisenberg.on_host(tebd.state).copy()

    def values_of(parity: int) -> Arrays:
        layer = tebd.layers[parity]
        return dict(
            zip(layer.sectors, layer.svd.s.split(heisenberg.on_host(tebd.schmidt[parity])), strict=True)
        )

    def own_layer() -> None:
        tebd.apply(1, gates[1])
        heisenberg.on_host(tebd.discarded)

    own_layer()
    sites, schmidt, expected = (
        dict(zip(chain.index, chain.blocks.split(state), strict=True)),
        values_of(0),
        values_of(1),
    )
    print(
        f"{np.count_nonzero(np.hstack(list(expected.values())))} Schmidt values are kept on the layer's bonds"
    )
    timed("Nearlight", own_layer, options.rounds)

    def run_peer(name: str, xp: Any, svd: Callable[[Any], Any], place: Callable[[Any], Any]) -> None:
        inputs = [{key: place(array) for key, array in each.items()} for each in (sites, schmidt)]

        def layer() -> Arrays:
            results = peer_layer(xp, svd, chain, *inputs)
            results[next(reversed(results))].tolist()
            return results

        results = timed(name, layer, options.rounds)
        for key, values in expected.items():
            np.testing.assert_allclose(results[key].tolist(), values, atol=1e-6)

    for peer in options.peers:
        if peer == "numpy":
            run_peer("NumPy", np, partial(np.linalg.svd, full_matrices=False), np.array)
        else:
            torch = importlib.import_module("torch")
            # By default it takes gesvdj, and gesvd for the blocks on which that does not converge.
            svd = partial(torch.linalg.svd, full_matrices=False, driver=None if peer == "default" else peer)
            try:
                run_peer(f"PyTorch, {peer}", torch, svd, partial(torch.tensor, device=options.device))
            except torch.linalg.LinAlgError:
                print(f"PyTorch, {peer} does not converge on these blocks")


if __name__ == "__main__":
    main()
