"""Times PyTorch eager, torch.compile and Nearlight on the task convnext-backward, with one timer.

Exit codes: 0 all results agree with float64; 1 one does not; 2 bad usage, or no such device.
"""

import argparse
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
NEARLIGHT_LIMIT = 1e-5
PYTORCH_LIMIT = 1e-4  # only to show that it computes the same thing

Function = Callable[[Inputs], Sequence[Tensor]]


@dataclass(frozen=True)
class Case:
    number: int
    axes: dict[str, int]
    quick: bool

    def inputs(self, device: torch.device) -> Inputs:
        return make_inputs(self.axes["B"], self.axes["H"], self.axes["W"], CHANNELS, device)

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


def configure_pytorch(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cudnn.allow_tf32 = False


def run_nearlight(inputs: Inputs) -> Sequence[Tensor]:
    return nearlight.sol.convnextv2_backward(*inputs, DROP_PATH_PROB, EPS)


def compile_afresh() -> Function:
    torch.compiler.reset()
    # Tuning done while other processes share the GPU must not be kept.
    return torch.compile(backward, dynamic=False, fullgraph=True, options={"autotune_local_cache": False})


def warm_cache(case: Case, device: torch.device) -> None:
    configure_pytorch(device)
    compile_afresh()(Inputs._make(tensor.clone() for tensor in case.inputs(device)))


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


def run_case(case: Case, device: torch.device) -> dict[str, Result]:
    inputs = case.inputs(device)
    expected = backward(Inputs._make(tensor.double() for tensor in inputs))
    results = {"eager": contend(backward, inputs, expected, False, PYTORCH_LIMIT)}
    results["nearlight"] = contend(run_nearlight, inputs, expected, False, NEARLIGHT_LIMIT)
    if device.type == "cuda":
        results["compiled, graph"] = contend(compile_afresh(), inputs, expected, True, PYTORCH_LIMIT)
        results["nearlight, graph"] = contend(run_nearlight, inputs, expected, True, NEARLIGHT_LIMIT)
    return results


def print_row(first: str, cells: Sequence[str]) -> None:
    print(f"{first:<20}" + "".join(f"{cell:>22}" for cell in cells), flush=True)


def choose_device(parser: argparse.ArgumentParser, wanted: str) -> torch.device:
    gpus = torch.cuda.device_count() if nearlight.built_with_cuda() else 0
    name = {"auto": "cuda:0" if gpus else "cpu", "cuda": "cuda:0"}.get(wanted, wanted)
    usable = ["cpu", *(f"cuda:{index}" for index in range(gpus))]
    if name not in usable:
        parser.error(f"cannot use --device {wanted!r}; there are {', '.join(usable)}")
    return torch.device(name)


def parse_arguments() -> tuple[torch.device, list[Case], Path | None]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto", metavar="auto|cpu|cuda[:N]")
    parser.add_argument("--case", action="append", metavar="N|AXES", help="as in 3 or B=8,H=28; repeatable")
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
    return device, cases, options.json


def main() -> int:
    device, cases, json_path = parse_arguments()
    configure_pytorch(device)
    hardware = f"CPU, {torch.get_num_threads()} threads"
    if device.type == "cuda":
        hardware = torch.cuda.get_device_name(device)
        compile_side_by_side(cases, device)
    # This also starts CUPTI before any graph exists.
    timer = measure(device, lambda: None, lambda: torch.ones(1, device=device), 0, 1).timer
    print(f"{hardware}; PyTorch {torch.__version__}, float32 without TF32; timer {timer}, cold cache")
    print("Median µs, and the worst result's relative L2 error against float64\n")

    rows: list[dict[str, Result]] = []
    for case in cases:
        rows.append(run_case(case, device))
        if len(rows) == 1:
            print_row("case", list(rows[0]))
        cells = [f"{'WRONG' if r.us is None else f'{r.us:.1f}'} ({r.error:.1e})" for r in rows[-1].values()]
        print_row(f"{case.number:>2} {case.label}", cells)

    means: dict[str, float | None] = {}
    for name in rows[0]:
        times = [us for row in rows if (us := row[name].us) is not None]
        means[name] = statistics.geometric_mean(times) if len(times) == len(rows) else None
    print_row(
        "geometric mean", [("-" if mean is None else f"{mean:.1f}") + " " * 10 for mean in means.values()]
    )

    if json_path:
        report = {
            "format": "nearlight-peers",
            "format_version": 1,
            "device": hardware,
            "torch": torch.__version__,
            "geometric_mean_us": means,
            "cases": [
                {"number": case.number, "axes": case.axes, "results": {k: asdict(r) for k, r in row.items()}}
                for case, row in zip(cases, rows, strict=True)
            ],
        }
        json_path.write_text(json.dumps(report, indent=2) + "\n", encoding="utf-8")
    return 1 if None in means.values() else 0


if __name__ == "__main__":
    sys.exit(main())
