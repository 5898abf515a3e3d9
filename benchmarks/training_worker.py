"""One process of convnext_training.py: it compiles, says so, and then measures when it is told to."""

import argparse
import contextlib
import fcntl
import gc
import statistics
import time
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import timm
import torch
from timm.layers.norm import LayerNorm2d
from timm.models.convnext import ConvNeXtBlock
from torch._dynamo.callback import callback_handler
from training_cases import Case

import nearlight
from nearlight._block.calls import force_gpu_variant

WARM_UP_STEPS = 3
ROUNDS = 5
HOLD_CYCLES_PER_HOST_MS = 6e6  # three times as long as the host needs, at 2 GHz


def short_name(kernel: str) -> str:
    return kernel.removeprefix("void ").replace("(anonymous namespace)::", "").replace("nearlight::", "")


def build(case: Case) -> Any:
    if case.model:
        return timm.create_model(case.model)
    if not case.outputs:
        return ConvNeXtBlock(case.channels, use_grn=True, ls_init_value=None)
    if case.channels == 3:
        return torch.nn.Sequential(torch.nn.Conv2d(3, case.outputs, 4, 4), LayerNorm2d(case.outputs))
    return torch.nn.Sequential(LayerNorm2d(case.channels), torch.nn.Conv2d(case.channels, case.outputs, 2, 2))


class Run:
    """A case in one mode. Between `prepare` and `measure` it holds its parameters and nothing else."""

    def __init__(self, case: Case, mode: str, device: torch.device) -> None:
        self.case, self.device = case, device
        torch.set_float32_matmul_precision("high" if case.tf32 else "highest")
        torch.manual_seed(0)
        with device:
            model = build(case)
        self.model = model.to(memory_format=torch.channels_last).train(case.trains)
        for name, parameter in model.named_parameters():
            if "grn" in name:  # which starts as the identity
                torch.nn.init.normal_(parameter, std=0.1)
        if "patched" in mode:
            report = nearlight.patch(model)
            if report.skipped or report.skipped_downsampling:
                raise RuntimeError(str(report))
        self.call = model
        if "compiled" in mode:
            options: Any = {"layout_optimization": False} if "as-is" in mode else None
            self.call = torch.compile(model, fullgraph=True, dynamic=False, options=options)

    def make_input(self) -> torch.Tensor:
        case = self.case
        dtype = torch.bfloat16 if case.half_input else torch.float32
        x = torch.randn(
            case.batch, case.side, case.side, case.channels, dtype=dtype, device=self.device
        ).permute(0, 3, 1, 2)
        return x.requires_grad_(case.trains and case.channels != 3)

    def forward(self, x: torch.Tensor) -> Any:
        with (
            torch.set_grad_enabled(self.case.trains),
            torch.autocast(self.device.type, torch.bfloat16, self.case.autocast),
        ):
            return self.call(x)

    def make_step(self) -> Callable[[], None]:
        case, parameters, x = self.case, list(self.model.parameters()), self.make_input()
        target = torch.randint(1000, (case.batch,), device=self.device) if case.model else None

        def step() -> None:
            nonlocal target
            for tensor in (x, *parameters):
                tensor.grad = None
            y = self.forward(x)
            if target is None:
                target = torch.randn_like(y)
            if case.trains and case.model:
                torch.nn.functional.cross_entropy(y.float(), target).backward()
            elif case.trains:
                y.backward(target)

        return step

    def prepare(self) -> None:
        self.make_step()()
        self.release()

    def release(self) -> None:
        self.wait()
        self.model.zero_grad()
        if self.device.type == "cuda":
            torch.cuda.empty_cache()

    def wait(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize()

    def time_steps(self, step: Callable[[], None], count: int) -> tuple[float, float]:
        """Milliseconds a step until the host has issued them all, and until the device is done."""
        self.wait()
        start = time.perf_counter()
        for _ in range(count):
            step()
        issued = time.perf_counter()
        self.wait()
        return (issued - start) * 1e3 / count, (time.perf_counter() - start) * 1e3 / count

    def time_on_gpu(self, step: Callable[[], None], host_ms: float) -> float:
        """Milliseconds of a step that the host issued while the GPU was held up."""
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(round(host_ms * HOLD_CYCLES_PER_HOST_MS))
        start.record()
        step()
        end.record()
        self.wait()
        return float(start.elapsed_time(end))

    def measure(self, seconds: float, *, profile: bool) -> dict[str, Any]:
        step, on_gpu = self.make_step(), self.device.type == "cuda"
        self.time_steps(step, WARM_UP_STEPS)
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        singles = [self.time_steps(step, 1) for _ in range(WARM_UP_STEPS)]
        count = max(2, round(seconds * 1e3 / ROUNDS / min(ms for _, ms in singles)))
        rounds = [self.time_steps(step, count)[1] for _ in range(ROUNDS)]
        host_ms = min(host for host, _ in singles)
        return {
            "ms": statistics.median(rounds),
            "rounds_ms": rounds,
            "host_ms": host_ms,
            "gpu_ms": statistics.median(self.time_on_gpu(step, host_ms) for _ in range(ROUNDS))
            if on_gpu
            else None,
            "peak_mib": torch.cuda.max_memory_allocated() / 2**20 if on_gpu else None,
            **({"kernels": self.profile(step)} if profile else {}),
        }

    def profile(self, step: Callable[[], None]) -> list[dict[str, Any]]:
        with torch.profiler.profile(acc_events=True) as profiler:
            self.time_steps(step, WARM_UP_STEPS)
        kernels = [
            {
                "name": short_name(event.key),
                "calls": event.count // WARM_UP_STEPS,
                "us": event.device_time_total / WARM_UP_STEPS,
            }
            for event in profiler.key_averages()
            if event.device_type == torch._C._autograd.DeviceType.CUDA
        ]
        return sorted(kernels, key=lambda kernel: -kernel["us"])


def compile_run(case: Case, mode: str, device: torch.device, lock_path: str) -> Run:
    """Compiles beside the others. The first step tunes kernels and takes memory, so it waits its turn."""
    torch._functorch.config.force_non_lazy_backward_lowering = True
    with open(lock_path, "w") as lock:

        def take_turn(_: object) -> None:
            fcntl.flock(lock, fcntl.LOCK_EX)

        callback_handler.register_end_callback(take_turn)
        run = Run(case, mode, device)
        run.prepare()
        callback_handler.remove_end_callback(take_turn)
    return run


def describe(device: torch.device) -> dict[str, str]:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    return {
        "device": name,
        "torch": str(torch.__version__),
        "timm": timm.__version__,
        "nearlight": nearlight.__version__,
    }


def serve(
    pipe: Connection, to_compile: tuple[Case, str] | None, options: argparse.Namespace, lock_path: str
) -> None:
    device = torch.device(options.device)
    if device.type == "cuda" and not torch.cuda.is_available():
        pipe.send({"device": None})
        return
    torch.backends.cudnn.benchmark = True
    force_gpu_variant(options.variant)
    # A layer that runs its own code would be timed under the wrong name.
    warnings.simplefilter("error", nearlight.FallbackWarning)
    compiled = None if to_compile is None else compile_run(*to_compile, device, lock_path)
    pipe.send(describe(device))
    with contextlib.suppress(EOFError):
        while True:
            case, mode = pipe.recv()
            try:
                result = (compiled or Run(case, mode, device)).measure(
                    options.seconds, profile=options.profile and "patched" in mode
                )
            except (RuntimeError, ValueError, nearlight.FallbackWarning) as error:
                result = {"error": f"{type(error).__name__}: {error}"}
            gc.collect()
            if device.type == "cuda":
                torch.cuda.empty_cache()
            pipe.send(result)
