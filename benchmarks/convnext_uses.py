"""Times the ConvNeXt block outside large 16-bit training, beside PyTorch's own code.

`sweep` times single blocks over widths, batches, precisions, training and inference, and names the points at
which the patched block is the slower one.
"""

import argparse
import copy
import itertools
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from timm.models import convnext
from torch import Tensor, nn

import nearlight
from nearlight.nn import ConvNeXtBlock1d, ConvNeXtV2Block, Mask

Step = Callable[[], object]
Steps = dict[str, Step]
"""Nearlight's is "ours", and the others are its peers."""

ROUNDS = 5
SIDE_OF_WIDTH = {40: 56, 96: 56, 192: 28, 384: 14, 768: 7, 1536: 7, 2816: 7}
PRECISIONS = {"float32": None, "tf32": None, "bfloat16": torch.bfloat16, "float16": torch.float16}
SLOWER = 0.95  # of eager's speed; closer than this is noise


def milliseconds(step: Step, count: int, device: torch.device) -> float:
    """Of one among `count` steps that follow each other, so the host's time counts too."""
    synchronize = getattr(torch, device.type).synchronize
    synchronize()
    start = time.perf_counter()
    for _ in range(count):
        step()
    synchronize()
    return (time.perf_counter() - start) * 1e3 / count


def compare(steps: Steps, options: argparse.Namespace) -> dict[str, float]:
    """The steps take turns, since clocks drift."""
    counts = {}
    for name, step in steps.items():
        step()
        counts[name] = max(1, round(options.seconds * 1e3 / ROUNDS / milliseconds(step, 1, options.device)))
    rounds = [[milliseconds(steps[n], counts[n], options.device) for n in steps] for _ in range(ROUNDS)]
    return dict(zip(steps, map(statistics.median, zip(*rounds, strict=True)), strict=True))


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


def twins(model: Any) -> dict[str, Any]:
    ours = copy.deepcopy(model.to(memory_format=torch.channels_last))
    nearlight.patch(ours)
    return {"ours": ours, "eager": model}


def float32_atto(_: bool) -> Steps:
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


def one_image(_: bool) -> Steps:
    x, models = images(1, 3, 224).bfloat16(), twins(convnext.convnext_tiny().eval().bfloat16())
    return {name: replayed(step_of(model, x, None, trains=False)) for name, model in models.items()}


def frozen(_: bool) -> Steps:
    x, models = images(64, 3, 224), twins(convnext.convnext_tiny().eval().requires_grad_(False))
    return {name: step_of(model, x.requires_grad_(), torch.bfloat16) for name, model in models.items()}


class OwnCode(nn.Module):
    """Runs the PyTorch operators that one of Nearlight's sequence blocks stands for, which are Vocos's."""

    def __init__(self, block: ConvNeXtBlock1d) -> None:
        super().__init__()
        self.block: Any = block

    def forward(self, x: Tensor) -> Any:
        block = self.block
        hidden = block.act(block.pwconv1(block.norm(block.dwconv(x).transpose(1, 2))))
        return x + (block.gamma * block.pwconv2(hidden)).transpose(1, 2)


def with_peers(ours: Any, plain: Any, x: Tensor, compiles: bool) -> Steps:
    models = {"ours": ours, "eager": plain}
    if compiles:
        models["compiled"] = torch.compile(plain, fullgraph=True, dynamic=False)
    return {name: step_of(model, x, torch.bfloat16) for name, model in models.items()}


def vocos(compiles: bool) -> Steps:
    blocks = [ConvNeXtBlock1d(512, hidden_channels=1536, layer_scale=1 / 8) for _ in range(8)]
    x = torch.randn(32, 1000, 512).transpose(1, 2).requires_grad_()  # as its first norm leaves it
    return with_peers(nn.Sequential(*blocks), nn.Sequential(*map(OwnCode, blocks)), x, compiles)


class MaskedEncoder(nn.Module):
    """convnextv2_base without its head. `is_dense` multiplies by the mask, instead of packing the tokens."""

    def __init__(self, visible: Tensor, *, is_dense: bool) -> None:
        super().__init__()
        model = convnext.convnextv2_base()
        self.visible, self.is_dense = visible, is_dense
        self.downsampling = nn.ModuleList([model.stem, *(stage.downsample for stage in model.stages[1:])])
        self.stages = nn.ModuleList(
            nn.ModuleList(ConvNeXtV2Block(128 << index) for _ in stage.blocks)
            for index, stage in enumerate(model.stages)
        )
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        if not is_dense:
            nearlight.patch(self.downsampling)

    def _dense_stage(self, blocks: Any, x: Tensor) -> Tensor:
        v = nn.functional.interpolate(self.visible[:, None].to(x.dtype), x.shape[2:])
        x = v * x
        for block in blocks:
            hidden = block.act(block.pwconv1(block.norm(block.dwconv(x).permute(0, 2, 3, 1))))
            x = x + v * block.pwconv2(block.grn(v.permute(0, 2, 3, 1) * hidden)).permute(0, 3, 1, 2)
        return x

    def forward(self, x: Tensor) -> Tensor:
        patches = None if self.is_dense else Mask(self.visible)
        blocks: Any
        for downsample, blocks in zip(self.downsampling, self.stages, strict=True):
            x = downsample(x)
            if patches is None:
                x = self._dense_stage(blocks, x)
                continue
            mask = patches.resized(x.shape[2], x.shape[3])
            tokens = mask.pack(x)
            for block in blocks:
                tokens = block(tokens, mask)
            x = mask.unpack(tokens)
        return x


def masked(compiles: bool) -> Steps:
    visible = (torch.rand(128, 49).argsort(1) < 19).view(-1, 7, 7)
    ours, dense = (MaskedEncoder(visible, is_dense=is_dense) for is_dense in (False, True))
    return with_peers(ours, dense, images(128, 3, 224), compiles)


USES = {
    "float32": ("`convnext_atto`, batch 64, float32 with PyTorch's defaults, training", float32_atto),
    "one-image": ("`convnext_tiny` in bfloat16, one image, in a CUDA graph", one_image),
    "frozen": ("`convnext_tiny` frozen, batch 64, bf16 autocast, the input's gradient", frozen),
    "vocos": ("eight Vocos blocks, batch 32, 1000 frames, bf16 autocast, training", vocos),
    "masked": ("`convnextv2_base`'s masked encoder, batch 128, bf16 autocast, training", masked),
}


def time_uses(names: list[str], options: argparse.Namespace) -> None:
    print("| Use | ms | Eager ms | Compiled ms |\n|---|---:|---:|---:|")
    for name in names:
        title, make = USES[name]
        with options.device:
            steps = make(not options.no_compile)
        times = compare(steps, options)
        peers = [
            f"{times[peer]:.2f} ({times[peer] / times['ours']:.2f}×)" if peer in times else "-"
            for peer in ("eager", "compiled")
        ]
        print(f"| {title} | {times['ours']:.2f} | {' | '.join(peers)} |", flush=True)


def gains_of(channels: int, batch: int, options: argparse.Namespace) -> Iterator[tuple[str, float]]:
    with options.device:
        models = twins(convnext.ConvNeXtBlock(channels, use_grn=True, ls_init_value=None))
        x = images(batch, channels, SIDE_OF_WIDTH[channels])
    for precision, trains in itertools.product(options.precisions, (True, False)):
        torch.set_float32_matmul_precision("high" if precision == "tf32" else "highest")
        dtype = PRECISIONS[precision]
        given = x.to(dtype).detach().requires_grad_()
        times = compare({n: step_of(m, given, dtype, trains=trains) for n, m in models.items()}, options)
        yield f"{precision} {'training' if trains else 'inference'}", times["eager"] / times["ours"]


def sweep(options: argparse.Namespace) -> None:
    print("Eager's time over the patched block's, in training / inference.\n")
    print(
        f"| Block | Batch | {' | '.join(options.precisions)} |\n|---|---:|{'---:|' * len(options.precisions)}"
    )
    slower = []
    for channels, batch in itertools.product(options.widths, options.batches):
        block = f"{channels}×{SIDE_OF_WIDTH[channels]}×{SIDE_OF_WIDTH[channels]}"
        gains = dict(gains_of(channels, batch, options))
        slower += [f"{block}, batch {batch}, {way}" for way, gain in gains.items() if gain < SLOWER]
        cells = [f"{gains[f'{p} training']:.2f} / {gains[f'{p} inference']:.2f}" for p in options.precisions]
        print(f"| {block} | {batch} | {' | '.join(cells)} |", flush=True)
    print(f"\nUnder {SLOWER} of eager's speed: {'; '.join(slower) or 'none'}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "cases", nargs="*", help=f"sweep, or any of {', '.join(USES)}; default: all but sweep"
    )
    parser.add_argument(
        "--device", choices=("cuda", "cpu"), default="cuda", help="the CPU has only the sweep"
    )
    parser.add_argument("--no-compile", action="store_true", help="leave out the compiled peers")
    parser.add_argument("--seconds", type=float, default=0.2, help="roughly how long to time each run")
    parser.add_argument("--widths", type=int, nargs="+", choices=SIDE_OF_WIDTH, default=list(SIDE_OF_WIDTH))
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 4, 16, 64, 256])
    parser.add_argument(
        "--precisions", nargs="+", choices=PRECISIONS, help="default: all, or the CPU's float32"
    )
    options = parser.parse_args()
    on_gpu, cases = options.device == "cuda", options.cases or list(USES)
    if unknown := [case for case in cases if case not in (*USES, "sweep")]:
        parser.error(f"no case is called {unknown[0]!r}")
    if on_gpu and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU")
    options.device = torch.device(options.device)
    options.precisions = options.precisions or (list(PRECISIONS) if on_gpu else ["float32"])
    if not on_gpu and (set(cases) != {"sweep"} or options.precisions != ["float32"]):
        parser.error("on the CPU there is only the sweep, in float32")
    # A block that runs its own code would be timed under the wrong name.
    warnings.simplefilter("error", nearlight.FallbackWarning)
    torch.manual_seed(0)
    print(torch.cuda.get_device_name() if on_gpu else "CPU", f"with PyTorch {torch.__version__}\n")
    if uses := [case for case in cases if case in USES]:
        time_uses(uses, options)
    if "sweep" in cases:  # last, since it changes PyTorch's defaults
        sweep(options)
    return 0


if __name__ == "__main__":
    sys.exit(main())
