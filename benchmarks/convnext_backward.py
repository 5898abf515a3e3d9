"""Times PyTorch eager, torch.compile and Nearlight on the task convnext-backward, with one timer.

Nearlight runs in both modes: `accurate` beside PyTorch without TF32, and `fast` beside torch.compile with it.

Exit codes: 0 all results agree with float64; 1 one does not; 2 bad usage, or no such device.
"""

import argparse
import functools
import json
import multiprocessing
import os
import re
import statistics
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from convnext_torch import DROP_PATH_PROB, EPS, Inputs, backward, make_inputs
from harness_timer import measure
from torch import Tensor

import nearlight

TASK = Path(__file__).resolve().parents[1] / "tasks" / "convnext" / "backward" / "task.toml"
CHANNELS = 128
NEARLIGHT_LIMITS = {"accurate": 1e-5, "fast": 7e-4}
PYTORCH_LIMITS = {"accurate": 1e-4, "fast": 5e-3}  # only to show that it computes the same thing

Function = Callable[[Inputs], Sequence[Tensor]]


@dataclass(frozen=True)
class Case:
    number: int
    axes: dict[str, int]
    quick: bool

    def inputs(self, device: torch.device) -> Inputs:
        return make_inputs(self.axes["B"], self.axes["H"], self.axes["W"], CHANNELS, device)

    @property
    def tokens(self) -> int:
        return self.axes["B"] * self.axes["H"] * self.axes["W"]

    @property
    def label(self) -> str:
        return " ".join(f"{name}={extent}" for name, extent in self.axes.items())

    def matches(self, selector: str) -> bool:
        wanted = set(selector.replace(",", " ").split())
        return selector == str(self.number) or (bool(wanted) and wanted <= set(self.label.split()))


@dataclass(frozen=True)
class Result:
    error: float
    us: float | None  # a wrong answer has none
    timer: str


def read_cases() -> list[Case]:
    # Python 3.10 has no tomllib, and the task gives each case one line.
    lines = re.findall(r"\{ B = (\d+), H = (\d+), W = (\d+),(.*)", TASK.read_text(encoding="utf-8"))
    return [
        Case(number, {"B": int(b), "H": int(h), "W": int(w)}, "quick = true" in rest)
        for number, (b, h, w, rest) in enumerate(lines, 1)
    ]


def configure_pytorch(device: torch.device, precision: str = "accurate") -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = precision == "fast"


def run_nearlight(inputs: Inputs, precision: str) -> Sequence[Tensor]:
    return nearlight.sol.convnextv2_backward(*inputs, DROP_PATH_PROB, EPS, precision=precision)


def compile_afresh() -> Function:
    torch.compiler.reset()
    # Tuning done while other processes share the GPU must not be kept.
    return torch.compile(backward, dynamic=False, fullgraph=True, options={"autotune_local_cache": False})


def warm_cache(case: Case, device: torch.device) -> None:
    configure_pytorch(device)
    inputs = Inputs._make(tensor.clone() for tensor in case.inputs(device))
    for precision in PYTORCH_LIMITS:
        configure_pytorch(device, precision)
        compile_afresh()(inputs)


def compile_side_by_side(cases: Sequence[Case], device: torch.device) -> None:
    """Fills Inductor's cache on disk, from which this process then loads each shape."""
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    workers = min(len(cases), len(os.sched_getaffinity(0)), torch.cuda.mem_get_info(device)[0] // 2**32)
    if workers > 1:
        print(f"Compiling {len(cases)} shapes in {workers} processes.", file=sys.stderr)
        with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
            list(pool.map(warm_cache, cases, [device] * len(cases)))


def captured(function: Function, inputs: Inputs) -> Callable[[], Sequence[Tensor]]:
    function(inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = function(inputs)

    def replay() -> Sequence[Tensor]:
        graph.replay()
        return results

    return replay


def worst_error(results: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    errors = [(got - want).norm() / want.norm() for got, want in zip(results, expected, strict=True)]
    return float(torch.stack(errors).nan_to_num(nan=torch.finfo(torch.float64).max).max())


def contend(
    function: Function, inputs: Inputs, expected: Sequence[Tensor], graph: bool, limit: float
) -> Result:
    # A graph is tied to its addresses, so the inputs move to and fro between two places.
    places = [Inputs._make(tensor.clone() for tensor in inputs) for _ in range(2)]
    graphs = [captured(function, place) for place in places] if graph else []
    place = 0
    results: Sequence[Tensor] = ()

    def prepare() -> None:
        nonlocal place, results
        place, results = 1 - place, ()
        for to, source in zip(places[place], inputs, strict=True):
            to.copy_(source)

    def call() -> None:
        nonlocal results
        results = graphs[place]() if graph else function(places[place])

    device = inputs.residual.device
    warmup, calls = (10, 50) if device.type == "cuda" else (2, 9)
    timing = measure(device, prepare, call, warmup, calls)
    error = worst_error(results, expected)
    return Result(error, timing.median_us if error <= limit else None, timing.timer)


def in_float64(inputs: Inputs) -> Sequence[Tensor]:
    """A few samples at a time, so that a large batch fits. The parameters' gradients are sums over them."""
    batch, _, height, width = inputs.residual.shape
    step = max(1, 2**17 // (height * width))
    parts = [
        backward(
            Inputs._make(
                (tensor if name.endswith("weight") else tensor[first : first + step]).double()
                for name, tensor in inputs._asdict().items()
            )
        )
        for first in range(0, batch, step)
    ]
    grad_x, *sums = zip(*parts, strict=True)
    return [torch.cat(grad_x), *(torch.stack(terms).sum(0) for terms in sums)]


def run_case(case: Case, device: torch.device, *, with_peers: bool) -> dict[str, Result]:
    inputs = case.inputs(device)
    expected = in_float64(inputs)
    results: dict[str, Result] = {}
    if with_peers:
        results["eager"] = contend(backward, inputs, expected, False, PYTORCH_LIMITS["accurate"])
    for precision, own, peer in (("accurate", "nearlight", "compiled"), ("fast", "fast", "compiled TF32")):
        call, limit = functools.partial(run_nearlight, precision=precision), NEARLIGHT_LIMITS[precision]
        results[own] = contend(call, inputs, expected, False, limit)
        if with_peers and device.type == "cuda":
            configure_pytorch(device, precision)
            results[f"{peer}, graph"] = contend(
                compile_afresh(), inputs, expected, True, PYTORCH_LIMITS[precision]
            )
            configure_pytorch(device)
            results[f"{own}, graph"] = contend(call, inputs, expected, True, limit)
    return results


def print_row(first: str, cells: Sequence[str]) -> None:
    print(f"{first:<20}" + "".join(f"{cell:>22}" for cell in cells), flush=True)


def print_results(case: Case, results: dict[str, Result]) -> None:
    cells = [f"{'WRONG' if r.us is None else f'{r.us:.1f}'} ({r.error:.1e})" for r in results.values()]
    print_row(f"{case.number or '':>2} {case.label}", cells)


def print_per_token(timed: Sequence[tuple[Case, dict[str, Result]]]) -> None:
    names = list(timed[-1][1])
    print()
    print_row("ns a token", names)
    for case, results in timed:
        times = [results[name].us for name in names]
        print_row(
            f"   {case.label}", ["-" if us is None else f"{1e3 * us / case.tokens:.3f}" for us in times]
        )


def extra_case(text: str) -> Case:
    found = re.fullmatch(r"B=([1-9]\d*)[, ]H=([1-9]\d*)[, ]W=([1-9]\d*)", text)
    if not found:
        raise argparse.ArgumentTypeError(f"expected axes above 0 as in B=320,H=56,W=56, but got {text!r}")
    return Case(0, dict(zip("BHW", map(int, found.groups()), strict=True)), quick=False)


def choose_device(parser: argparse.ArgumentParser, wanted: str) -> torch.device:
    gpus = torch.cuda.device_count() if nearlight.built_with_cuda() else 0
    name = {"auto": "cuda:0" if gpus else "cpu", "cuda": "cuda:0"}.get(wanted, wanted)
    usable = ["cpu", *(f"cuda:{index}" for index in range(gpus))]
    if name not in usable:
        parser.error(f"cannot use --device {wanted!r}; there are {', '.join(usable)}")
    return torch.device(name)


def parse_arguments() -> tuple[torch.device, list[Case], argparse.Namespace]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto", metavar="auto|cpu|cuda[:N]")
    parser.add_argument("--case", action="append", metavar="N|AXES", help="as in 3 or B=8,H=28; repeatable")
    parser.add_argument(
        "--extra",
        type=extra_case,
        metavar="B=N,H=N,W=N",
        help="also time Nearlight alone on this shape, and set its time a token beside the largest case's",
    )
    parser.add_argument("--no-peers", action="store_true", help="leave out PyTorch, and so the compiling")
    parser.add_argument("--json", type=Path, metavar="FILE")
    options = parser.parse_args()

    device = choose_device(parser, options.device)
    cases = read_cases()
    for selector in options.case or []:
        if not any(case.matches(selector) for case in cases):
            parser.error(f"--case {selector!r} matches no case")
    if options.case:
        cases = [case for case in cases if any(map(case.matches, options.case))]
    elif device.type == "cpu":
        cases = [case for case in cases if case.quick]
    if options.json and (options.json.is_dir() or not os.access(options.json.parent, os.W_OK)):
        parser.error(f"cannot write {str(options.json)!r}")
    return device, cases, options


def describe(case: Case, results: dict[str, Result]) -> dict[str, object]:
    return {"number": case.number, "axes": case.axes, "results": {k: asdict(r) for k, r in results.items()}}


def main() -> int:
    device, cases, options = parse_arguments()
    configure_pytorch(device)
    hardware = f"CPU, {torch.get_num_threads()} threads"
    if device.type == "cuda":
        hardware = torch.cuda.get_device_name(device)
        if not options.no_peers:
            compile_side_by_side(cases, device)
    # This also starts CUPTI before any graph exists.
    timer = measure(device, lambda: None, lambda: torch.ones(1, device=device), 0, 1).timer
    print(f"{hardware}; PyTorch {torch.__version__}, TF32 only where named; timer {timer}, cold cache")
    print("Median µs, and the worst result's relative L2 error against float64\n")

    rows: list[dict[str, Result]] = []
    for case in cases:
        rows.append(run_case(case, device, with_peers=not options.no_peers))
        if len(rows) == 1:
            print_row("case", list(rows[0]))
        print_results(case, rows[-1])

    means: dict[str, float | None] = {}
    for name in rows[0]:
        times = [us for row in rows if (us := row[name].us) is not None]
        means[name] = statistics.geometric_mean(times) if len(times) == len(rows) else None
    print_row(
        "geometric mean", [("-" if mean is None else f"{mean:.1f}") + " " * 10 for mean in means.values()]
    )

    extra: dict[str, Result] = {}
    if options.extra:
        extra = run_case(options.extra, device, with_peers=False)
        print()
        print_row("extra shape", list(extra))
        print_results(options.extra, extra)
        largest = max(zip(cases, rows, strict=True), key=lambda timed: timed[0].tokens)
        print_per_token([largest, (options.extra, extra)])

    if options.json:
        report = {
            "format": "nearlight-peers",
            "format_version": 1,
            "device": hardware,
            "torch": torch.__version__,
            "geometric_mean_us": means,
            "cases": list(map(describe, cases, rows)),
            "extra": describe(options.extra, extra) if extra else None,
        }
        options.json.write_text(json.dumps(report, indent=2) + "\n", encoding="utf-8")
    return int(None in means.values() or any(result.us is None for result in extra.values()))


if __name__ == "__main__":
    sys.exit(main())
