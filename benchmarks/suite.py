"""Times the suite's data-movement and integer tasks beside PyTorch and CUB, in one process with one timer.

Exit codes: 0 all results agree; 1 one does not; 2 bad usage, or no such device.
"""

import argparse
import ctypes
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch
from harness_timer import measure
from suite_spellings import BY_TASK, Spellings
from suite_tasks import Case, Task
from torch import Tensor

import nearlight

CUB_TASKS = ("prefix-sum", "histogram", "radix-sort", "compaction", "run-length-encode")

Timer = Callable[[Callable[[], object]], float]


@dataclass
class Row:
    task: str
    case: str
    credited_bytes: int
    nearlight_us: float
    pytorch_us: dict[str, float] = field(default_factory=dict)
    cub_us: float | None = None
    failures: list[str] = field(default_factory=list)


def build_cub_peers(device: torch.device) -> ctypes.CDLL:
    nvcc = shutil.which("nvcc", path=f"{os.environ.get('PATH', '')}:/usr/local/cuda/bin")
    if nvcc is None:
        raise OSError("nvcc is needed to compile CUB; put it on PATH, or give --cub")
    print("Compiling CUB for this GPU...", file=sys.stderr)
    target = "-arch=sm_{}{}".format(*torch.cuda.get_device_capability(device))
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("cub_peers.cu"), f"{folder}/cub_peers.so"
        subprocess.run(
            [nvcc, "-O3", target, "-shared", "-Xcompiler=-fPIC", source, "-o", library], check=True
        )
        return ctypes.CDLL(library)


def cub_call(
    cub: ctypes.CDLL, name: str, inputs: list[Tensor], outputs: list[Tensor]
) -> Callable[[], list[Tensor]]:
    tensors = [*(tensor for tensor in inputs if tensor.is_cuda), *outputs, outputs[0].new_empty(1)]
    addresses = (ctypes.c_void_p * len(tensors))(*(tensor.data_ptr() for tensor in tensors))
    size, stream = ctypes.c_size_t(), ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)

    def call(scratch: Tensor | None) -> list[Tensor]:
        memory = None if scratch is None else ctypes.c_void_p(scratch.data_ptr())
        if status := cub[name.replace("-", "_")](
            memory, ctypes.byref(size), addresses, len(tensors[0]), stream
        ):
            raise RuntimeError(f"CUB failed with CUDA error {status}")
        return outputs

    call(None)
    scratch = torch.empty(size.value + 1, dtype=torch.uint8, device=outputs[0].device)
    return lambda: call(scratch)


def agrees(name: str, inputs: list[Tensor], theirs: Tensor, ours: Tensor) -> bool:
    theirs = theirs.reshape(ours.shape)
    if name == "top-k":  # PyTorch orders equal scores as it likes
        return torch.equal(inputs[0].gather(1, theirs), inputs[0].gather(1, ours.long()))
    if name == "moe-combine":  # only to show that it computes the same thing
        return bool((theirs.float() - ours.float()).norm() <= 1e-2 * ours.float().norm())
    return torch.equal(theirs.to(ours.dtype), ours)


def run_case(
    task: Task, case: Case, device: torch.device, time: Timer, cub: ctypes.CDLL | None, compile: bool
) -> Row:
    inputs, first = task.draw(case, device)
    ours, theirs = [tensor.clone() for tensor in first], [tensor.clone() for tensor in first]
    solution = task.bind(["solution", "baseline", "reference"], inputs, ours, device)
    row = Row(task.name, case.label, task.credited_bytes(case), time(solution))
    peers: Spellings = BY_TASK[task.name](*inputs, *theirs)
    if compile:
        torch.compiler.reset()
        peers |= {
            f"compiled {name}": torch.compile(spelling, dynamic=False) for name, spelling in peers.items()
        }
    if cub is not None and task.name in CUB_TASKS:
        peers["CUB"] = cub_call(cub, task.name, inputs, theirs)
    for name, peer in peers.items():
        torch._foreach_copy_(theirs, first)
        try:
            found = peer()
        except RuntimeError as error:
            row.failures.append(f"{name} failed: {str(error).splitlines()[0]}")
            continue
        results = [found] if isinstance(found, Tensor) else found
        if not all(agrees(task.name, inputs, *pair) for pair in zip(results, ours, strict=True)):
            row.failures.append(f"{name} and Nearlight disagree")
        elif name == "CUB":
            row.cub_us = time(peer)
        else:
            row.pytorch_us[name] = time(peer)
    return row


def copy_speed(device: torch.device, time: Timer) -> float:
    """Bytes read and written in a microsecond."""
    source = torch.ones(2**30 if device.type == "cuda" else 2**26, dtype=torch.uint8, device=device)
    target = torch.empty_like(source)
    return 2 * len(source) / time(lambda: target.copy_(source))


def describe(row: Row, bytes_per_us: float) -> str:
    line = f"{row.task:18} {row.case:44} {row.nearlight_us:9.1f}"
    line += f" {row.credited_bytes / row.nearlight_us / bytes_per_us:7.0%}"
    line += f" {row.cub_us / row.nearlight_us:7.2f}" if row.cub_us else f" {'':7}"
    if row.pytorch_us:
        best = min(row.pytorch_us, key=row.pytorch_us.__getitem__)
        line += f" {row.pytorch_us[best] / row.nearlight_us:10.2f}  {best}"
    return "\n    ".join([line, *row.failures])


def parse_arguments(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", metavar="TASK", help="the default is all")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--small", action="store_true", help="the small cases, in place of the timed ones")
    parser.add_argument("--compile", action="store_true", help="also try each spelling under torch.compile")
    parser.add_argument("--warmup", type=int, default=10)
    parser.add_argument("--calls", type=int, default=50, help="timed calls, of which the median counts")
    parser.add_argument("--cub", type=Path, metavar="LIBRARY", help="cub_peers.cu, already compiled")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every time to this file")
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.tasks if name not in BY_TASK]:
        parser.error(f"there is no task {unknown[0]!r}; the tasks are {', '.join(BY_TASK)}")
    if options.warmup < 0 or options.calls < 1:
        parser.error("--warmup must not be negative, and --calls must be at least 1")
    if options.device == "cuda" and not (torch.cuda.is_available() and nearlight.built_with_cuda()):
        parser.error("there is no GPU that both PyTorch and Nearlight can use; try --device cpu --small")
    return options


def main(arguments: Sequence[str] | None = None) -> int:
    options = parse_arguments(arguments)
    device = (
        torch.device("cuda", torch.cuda.current_device()) if options.device == "cuda" else torch.device("cpu")
    )
    tasks = [Task(name) for name in options.tasks or BY_TASK]
    cub = None
    try:
        if options.json:
            options.json.touch()
        if device.type == "cuda" and any(task.name in CUB_TASKS for task in tasks):
            cub = ctypes.CDLL(str(options.cub.resolve())) if options.cub else build_cub_peers(device)
    except (OSError, subprocess.CalledProcessError) as error:
        print(f"suite.py: {error}", file=sys.stderr)
        return 2

    def time(call: Callable[[], object]) -> float:
        return measure(device, lambda: None, call, options.warmup, options.calls).median_us

    bytes_per_us = copy_speed(device, time)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    timer = measure(device, lambda: None, lambda: torch.ones(1, device=device), 0, 1).timer
    print(f"{name}, PyTorch {torch.__version__}, timer {timer}; a copy moves {bytes_per_us / 1e3:.0f} GB/s")
    print(f"{'task':18} {'case':44} {'µs':>9} {'of copy':>7} {'vs CUB':>7} {'vs PyTorch':>10}  spelling")
    about = {
        "device": name,
        "pytorch": torch.__version__,
        "timer": timer,
        "calls": options.calls,
        "copy_gb_per_s": bytes_per_us / 1e3,
    }
    rows: list[Row] = []
    for task in tasks:
        for case in task.cases:
            if case.timed != options.small:
                rows.append(run_case(task, case, device, time, cub, options.compile))
                print(describe(rows[-1], bytes_per_us), flush=True)
        if options.json:
            options.json.write_text(
                json.dumps(about | {"rows": [asdict(row) for row in rows]}, indent=1) + "\n"
            )
    return 1 if any(row.failures for row in rows) else 0


if __name__ == "__main__":
    sys.exit(main())
