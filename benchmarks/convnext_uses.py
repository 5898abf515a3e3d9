"""Times the ConvNeXt block outside large 16-bit training, beside PyTorch's own code.

`sweep` times single blocks over widths, batches, precisions, training and inference, and names the points at
which the patched block is the slower one.
"""

import argparse
import collections
import contextlib
import copy
import functools
import itertools
import re
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from timm.models import convnext
from torch import Tensor, nn
from training_breakdown import timeline
from training_worker import short_name

import nearlight
from nearlight.nn import ConvNeXtBlock1d, ConvNeXtV2Block, Mask

Step = Callable[[], object]
Steps = dict[str, Step]
"""Nearlight's is "ours", and the others are its peers."""

SIDE_OF_WIDTH = {40: 56, 96: 56, 192: 28, 384: 14, 768: 7, 1536: 7, 2816: 7}
FORMS: dict[str, dict[str, Any]] = {"V1": {}, "V2": {"use_grn": True, "ls_init_value": None}, "LoRA": {}}
PRECISIONS = {
    "float32": torch.float32,
    "tf32": torch.float32,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "bfloat16-weights": torch.bfloat16,
}
SLOWER = 0.95  # of eager's speed; closer than this is noise
# A point's timings: their share of `--seconds`, their rounds, and the gain at which the next is left out.
LOOKS = ((1 / 40, 1, 1.15), (1 / 8, 5, 0.98), (3 / 4, 21, 0.0))


def milliseconds(step: Step, count: int, device: torch.device) -> float:
    """Of one among `count` steps that follow each other, so the host's time counts too."""
    synchronize = getattr(torch, device.type).synchronize
    synchronize()
    start = time.perf_counter()
    for _ in range(count):
        step()
    synchronize()
    return (time.perf_counter() - start) * 1e3 / count


def compare(steps: Steps, seconds: float, rounds: int, device: torch.device) -> dict[str, float]:
    """The steps take turns, since clocks drift. The first call of each only sets the count."""
    counts = {
        name: max(1, round(seconds * 1e3 / rounds / milliseconds(step, 1, device)))
        for name, step in steps.items()
    }
    times = [[milliseconds(steps[name], counts[name], device) for name in steps] for _ in range(rounds)]
    return dict(zip(steps, map(statistics.median, zip(*times, strict=True)), strict=True))


def show_kernels(title: str, step: Step, device: torch.device) -> None:
    step()
    times: dict[str, float] = collections.defaultdict(float)
    for name, us in timeline(step, device):
        times[re.sub(r"\w+::", "", short_name(name))[:56]] += us
    slowest = sorted(times, key=lambda name: -times[name])[:24]
    kernels = ", ".join(f"{name} {times[name]:.0f}" for name in slowest)
    print(f"\n{title}: {sum(times.values()):.0f} µs in {kernels}", flush=True)


def warm_up(steps: Steps) -> None:
    for step in steps.values():
        step()


def wait_for_start(options: argparse.Namespace) -> None:
    if options.start_when is None:
        return
    getattr(torch, options.device.type).synchronize()
    torch.cuda.empty_cache()
    print(f"Waiting for {options.start_when}", file=sys.stderr, flush=True)
    while not options.start_when.exists():
        time.sleep(0.05)


def step_of(model: Any, x: Tensor, autocast: torch.dtype | None, *, trains: bool = True) -> Step:
    leaves, grad_y = [leaf for leaf in (x, *model.parameters()) if leaf.requires_grad], None

    def step() -> None:
        nonlocal grad_y
        with torch.set_grad_enabled(trains), torch.autocast(x.device.type, autocast, autocast is not None):
            y = model(x)
        if trains:
            grad_y = torch.randn_like(y) if grad_y is None else grad_y
            torch.autograd.grad(y, leaves, grad_y)

    return step


def images(batch: int, channels: int, side: int) -> Tensor:
    return torch.randn(batch, side, side, channels).permute(0, 3, 1, 2)


def with_lora(model: Any) -> Any:
    import peft

    return peft.inject_adapter_in_model(peft.LoraConfig(r=8, target_modules=["fc1", "fc2"]), model)


def twins(model: Any) -> dict[str, Any]:
    ours = copy.deepcopy(model.to(memory_format=torch.channels_last))
    nearlight.patch(ours)
    return {"ours": ours, "eager": model}


def float32_atto(_: str) -> Steps:
    x = images(64, 3, 224)
    return {name: step_of(model, x, None) for name, model in twins(convnext.convnext_atto()).items()}


def replayed(step: Step) -> Step:
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()  # type: ignore[no-untyped-call]
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        step()

    def replay(_keeps_the_inputs_alive: Step = step) -> None:
        graph.replay()

    return replay


def one_image(_: str) -> Steps:
    x, models = images(1, 3, 224).bfloat16(), twins(convnext.convnext_tiny().eval().bfloat16())
    return {name: replayed(step_of(model, x, None, trains=False)) for name, model in models.items()}


def frozen(_: str) -> Steps:
    x, models = images(64, 3, 224), twins(convnext.convnext_tiny().eval().requires_grad_(False))
    return {name: step_of(model, x.requires_grad_(), torch.bfloat16) for name, model in models.items()}


def lora(_: str) -> Steps:
    x, models = images(64, 3, 224), twins(with_lora(convnext.convnext_tiny()))
    return {name: step_of(model, x, torch.bfloat16) for name, model in models.items()}


class OwnCode(nn.Module):
    """Runs the PyTorch operators that one of Nearlight's sequence blocks stands for, which are Vocos's."""

    def __init__(self, block: ConvNeXtBlock1d) -> None:
        super().__init__()
        self.block: Any = block

    def forward(self, x: Tensor) -> Any:
        block = self.block
        hidden = block.act(block.pwconv1(block.norm(block.dwconv(x).transpose(1, 2))))
        return x + (block.gamma * block.pwconv2(hidden)).transpose(1, 2)


def vocos(compiles: str) -> Steps:
    blocks = [ConvNeXtBlock1d(512, hidden_channels=1536, layer_scale=1 / 8) for _ in range(8)]
    x = torch.randn(32, 1000, 512).transpose(1, 2).requires_grad_()  # as its first norm leaves it
    models: dict[str, Any] = {"ours": nn.Sequential(*blocks), "eager": nn.Sequential(*map(OwnCode, blocks))}
    if compiles != "nothing":
        models["compiled"] = torch.compile(models["eager"], fullgraph=True, dynamic=False)
    return {name: step_of(model, x, torch.bfloat16) for name, model in models.items()}


def dense_masked_block(block: Any, x: Tensor, v: Tensor) -> Any:
    hidden = block.act(block.pwconv1(block.norm(block.dwconv(x).permute(0, 2, 3, 1))))
    return x + v * block.pwconv2(block.grn(v.permute(0, 2, 3, 1) * hidden)).permute(0, 3, 1, 2)


class MaskedEncoder(nn.Module):
    """convnextv2_base without its head, on a new mask each step. `is_dense` multiplies by it."""

    def __init__(self, *, is_dense: bool) -> None:
        super().__init__()
        model = convnext.convnextv2_base()
        self.is_dense = is_dense
        self.dense_block: Any = dense_masked_block
        self.downsampling = nn.ModuleList([model.stem, *(stage.downsample for stage in model.stages[1:])])
        self.stages = nn.ModuleList(
            nn.ModuleList(ConvNeXtV2Block(128 << index) for _ in stage.blocks)
            for index, stage in enumerate(model.stages)
        )
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        if not is_dense:
            nearlight.patch(self.downsampling)

    def _dense_stage(self, blocks: Any, x: Tensor, visible: Tensor) -> Tensor:
        v = nn.functional.interpolate(visible[:, None].to(x.dtype), x.shape[2:])
        x = v * x
        for block in blocks:
            x = self.dense_block(block, x, v)
        return x

    def forward(self, x: Tensor) -> Tensor:
        patches: Any
        if self.is_dense:
            patches = (torch.rand(len(x), 49, device=x.device).argsort(1) < 19).view(-1, 7, 7)
        else:
            patches = Mask.random(len(x), 7, 7, kept=19, device=x.device)
        blocks: Any
        for downsample, blocks in zip(self.downsampling, self.stages, strict=True):
            x = downsample(x)
            if self.is_dense:
                x = self._dense_stage(blocks, x, patches)
                continue
            mask = patches.resized(x.shape[2], x.shape[3])
            tokens = mask.pack(x)
            for block in blocks:
                tokens = block(tokens, mask)
            x = mask.unpack(tokens)
        return x


def masked(compiles: str) -> Steps:
    ours = MaskedEncoder(is_dense=False)
    dense: Any = MaskedEncoder(is_dense=True)
    if compiles == "model":
        dense = torch.compile(dense, fullgraph=True, dynamic=False)
    elif compiles == "blocks":
        dense.dense_block = torch.compile(dense_masked_block, fullgraph=True, dynamic=False)
        nearlight.patch(dense.downsampling)  # or the peer would lose time in layers that stay eager
    x, models = images(128, 3, 224), {"ours": ours, "eager" if compiles == "nothing" else "compiled": dense}
    return {name: step_of(model, x, torch.bfloat16) for name, model in models.items()}


USES = {
    "float32": ("`convnext_atto`, batch 64, float32 with PyTorch's defaults, training", float32_atto),
    "one-image": ("`convnext_tiny` in bfloat16, one image, in a CUDA graph", one_image),
    "frozen": ("`convnext_tiny` frozen, batch 64, bf16 autocast, the input's gradient", frozen),
    "lora": ("`convnext_tiny` with LoRA of rank 8, batch 64, bf16 autocast, training", lora),
    "vocos": ("eight Vocos blocks, batch 32, 1000 frames, bf16 autocast, training", vocos),
    "masked": ("`convnextv2_base`'s masked encoder, batch 128, bf16 autocast, training", masked),
}


def time_uses(names: list[str], options: argparse.Namespace) -> None:
    uses = {}
    for name in names:
        title, make = USES[name]
        with options.device:
            uses[title] = make(options.compile)
        warm_up(uses[title])
    wait_for_start(options)
    print("| Use | ms | Eager ms | Compiled ms |\n|---|---:|---:|---:|")
    for title, steps in uses.items():
        warm_up(steps)
        times = compare(steps, options.seconds, 5, options.device)
        peers = [
            f"{times[peer]:.2f} ({times[peer] / times['ours']:.2f}×)" if peer in times else "-"
            for peer in ("eager", "compiled")
        ]
        print(f"| {title} | {times['ours']:.2f} | {' | '.join(peers)} |", flush=True)
    for title, steps in uses.items() if options.profile else ():
        for name, step in steps.items():
            show_kernels(f"{title}, {name}", step, options.device)


@functools.cache
def block_twins(form: str, channels: int, dtype: torch.dtype, device: torch.device) -> dict[str, Any]:
    with device:
        block = convnext.ConvNeXtBlock(channels, **FORMS[form]).to(dtype)
        return twins(with_lora(block) if form == "LoRA" else block)


class Point(NamedTuple):
    form: str
    channels: int
    batch: int
    precision: str
    way: str

    @property
    def block(self) -> str:
        side = SIDE_OF_WIDTH[self.channels]
        return f"{self.form} {self.channels}×{side}×{side}"

    def __str__(self) -> str:
        return f"{self.block}, batch {self.batch}, {self.precision} {self.way}"

    def models(self, device: torch.device) -> dict[str, Any]:
        dtype = PRECISIONS[self.precision] if self.precision.endswith("-weights") else torch.float32
        return block_twins(self.form, self.channels, dtype, device)

    def steps(self, device: torch.device) -> Steps:
        """It also tells PyTorch whether to use TF32."""
        torch.set_float32_matmul_precision("high" if self.precision == "tf32" else "highest")
        dtype = PRECISIONS[self.precision]
        with device:
            x = images(self.batch, self.channels, SIDE_OF_WIDTH[self.channels]).to(dtype).requires_grad_()
        autocast = dtype if self.precision in ("bfloat16", "float16") else None
        trains = self.way == "training"
        return {name: step_of(m, x, autocast, trains=trains) for name, m in self.models(device).items()}


def gain_at(point: Point, options: argparse.Namespace) -> float:
    steps = point.steps(options.device)
    warm_up(steps)
    for share, rounds, enough in LOOKS:
        times = compare(steps, options.seconds * share, rounds, options.device)
        if (gain := times["eager"] / times["ours"]) >= enough:
            break
    return gain


def sweep(options: argparse.Namespace) -> bool:
    """Whether every point ran."""
    ways, device = ("training", "inference"), options.device
    rows = [
        [Point(form, width, batch, *column) for column in itertools.product(options.precisions, ways)]
        for width, form, batch in itertools.product(options.widths, options.forms, options.batches)
    ]
    for point in itertools.chain(*rows) if options.start_when and device.type == "cuda" else ():
        if options.start_when.exists():
            break
        with contextlib.suppress(RuntimeError, ValueError):  # it is reported when it is timed
            warm_up(point.steps(device))
    wait_for_start(options)
    print("Eager's time over the patched block's, in training / inference; * where it runs its own code.\n")
    print(f"| Block | Batch | {' | '.join(options.precisions)} |")
    print(f"|---|---:|{'---:|' * len(options.precisions)}")
    gains: dict[Point, float] = {}

    def cell(point: Point) -> str:
        try:
            gains[point] = gain_at(point, options)
        except (RuntimeError, ValueError) as error:
            print(f"{point}: {error}", file=sys.stderr)
            return "failed"
        (last,) = nearlight.explain(point.models(device)["ours"]).values()
        return f"{gains[point]:.2f}{'' if last.ran_kernels else '*'}"

    for row in rows:
        cells = [f"{cell(row[at])} / {cell(row[at + 1])}" for at in range(0, len(row), 2)]
        print(f"| {row[0].block} | {row[0].batch} | {' | '.join(cells)} |", flush=True)
    slower = sorted((point for point in gains if gains[point] < SLOWER), key=lambda point: gains[point])
    print(f"\nUnder {SLOWER} of eager's speed: {'; '.join(map(str, slower)) or 'none'}", flush=True)
    for point in slower if options.profile else ():
        for name, step in point.steps(device).items():
            show_kernels(f"{point}, {name}", step, device)
    return len(gains) == sum(map(len, rows))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "cases", nargs="*", help=f"sweep alone, or any of {', '.join(USES)}; default: all but sweep"
    )
    parser.add_argument(
        "--device", choices=("cuda", "cpu"), default="cuda", help="the CPU has only the sweep"
    )
    parser.add_argument(
        "--compile",
        choices=("model", "blocks", "nothing"),
        default="model",
        help="what to compile of the peers; 'blocks' shortens the masked encoder's compilation",
    )
    parser.add_argument("--seconds", type=float, default=0.2, help="for each run; a point takes a part of it")
    parser.add_argument(
        "--profile", action="store_true", help="list the kernels of uses and of slower points"
    )
    parser.add_argument("--start-when", type=Path, metavar="FILE", help="warm up, and time once FILE exists")
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=["V1", "V2"])
    parser.add_argument("--widths", type=int, nargs="+", choices=SIDE_OF_WIDTH, default=list(SIDE_OF_WIDTH))
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 4, 16, 64, 256])
    parser.add_argument(
        "--precisions", nargs="+", choices=PRECISIONS, help="default: all, or the CPU's float32"
    )
    options = parser.parse_args()
    on_gpu, cases = options.device == "cuda", options.cases or list(USES)
    if unknown := [case for case in cases if case not in (*USES, "sweep")]:
        parser.error(f"no case is called {unknown[0]!r}")
    if "sweep" in cases and len(cases) > 1:
        parser.error("the sweep runs alone, since it changes PyTorch's defaults")
    if on_gpu and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU")
    options.device = torch.device(options.device)
    options.precisions = options.precisions or (list(PRECISIONS) if on_gpu else ["float32"])
    if not on_gpu and (set(cases) != {"sweep"} or options.precisions != ["float32"]):
        parser.error("on the CPU there is only the sweep, in float32")
    torch.manual_seed(0)
    print(torch.cuda.get_device_name() if on_gpu else "CPU", f"with PyTorch {torch.__version__}\n")
    # A block that runs its own code would be timed under the wrong name, unless the sweep marks it.
    warnings.simplefilter("ignore" if "sweep" in cases else "error", nearlight.FallbackWarning)
    if "sweep" in cases:
        return 0 if sweep(options) else 1
    time_uses(cases, options)
    return 0


if __name__ == "__main__":
    sys.exit(main())
