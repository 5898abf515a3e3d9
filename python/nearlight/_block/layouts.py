"""The strides that the original block gives its output.

They follow from the order of its operands, its permutes and copies, and the strides of x and of the
convolutions' weights. So the block's steps are replayed on a tiny image, and PyTorch's own rules decide.

A layout names, for each axis, the axes whose extents multiply to its stride, as `CHANNELS_LAST` does.
"""

import functools
import json
import math
from collections.abc import Sequence
from typing import Any

from nearlight._block.modes import without_modes
from nearlight._torch import torch
from nearlight._uncompiled import constant_when_compiled

CHANNELS_LAST, CONTIGUOUS = "chw,,cw,c", "chw,hw,w,"
_AXES = "bchw"
_TINY = (2, 3, 5, 7)  # primes, so that a stride tells its factors
_CHANNELS = _TINY[1]
_GAP = 11

Geometry = tuple[tuple[int, ...], tuple[int, ...]]
"""A tensor's shape and strides."""


def _strides(layout: str, shape: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(math.prod(shape[_AXES.index(axis)] for axis in factors) for factors in layout.split(","))


_known_strides = functools.lru_cache(maxsize=1024)(_strides)


def strides_of(layout: str, x: torch.Tensor) -> tuple[Any, ...]:
    """Those of a tensor of x's shape in that layout."""
    strides = _known_strides if type(x) is torch.Tensor else _strides  # a fake tensor's sizes may be symbols
    return strides(layout, x.shape)


def as_image(x: torch.Tensor, axes: str) -> torch.Tensor:
    """A sequence, whose `axes` are "bcw" or "bwc", as an image one pixel high."""
    return (x if axes == "bcw" else x.transpose(1, 2)).unsqueeze(2)


def as_given(image: torch.Tensor, axes: str) -> torch.Tensor:
    return image.squeeze(2) if axes == "bcw" else image.squeeze(2).transpose(1, 2)


def as_result(view: torch.Tensor) -> Any:
    """For a view of a tensor that nothing else keeps. Autograd and FSDP2 limit in-place steps on views."""
    return torch.ops.aten._unsafe_view.default(view, view.shape)


def _tiny_image(shape: Sequence[Any], strides: Sequence[Any]) -> Geometry:
    """It keeps the axes of extent 1, the strides' order, their zeros and ties, and whether there are gaps."""
    extents = [_TINY[axis] if shape[axis] > 1 else 1 for axis in range(4)]
    order: list[int] = []
    for axis in range(4):  # the compiler cannot sort by dynamic sizes
        at = 0
        for other in order:
            if strides[other] < strides[axis] or (strides[other] == strides[axis] and extents[other] == 1):
                at += 1
        order.insert(at, axis)
    tiny = [0] * 4
    last, tiny_last, end, tiny_end = 0, 0, 1, 1
    for axis in order:
        if strides[axis] != last:
            tiny_last = tiny_end if strides[axis] == end else tiny_end * _GAP
        last, tiny[axis] = strides[axis], tiny_last
        if extents[axis] > 1 and tiny_last:
            end, tiny_end = last * shape[axis], tiny_last * extents[axis]
        elif last > end:
            end, tiny_end = last, tiny_last
    return tuple(extents), tuple(tiny)


def _suggests_channels_last(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """What a convolution asks of its input and its weight. PyTorch has it in C++ only."""
    least = 0
    for axis in (1, 3, 2, 0):
        if strides[axis] < least or (axis == 0 and least == strides[1]):
            return False
        least = strides[axis] * shape[axis]
    return strides[1] != 0


def _take_step(kind: str, operands: list[Any], argument: Any) -> Any:
    x = operands[0]
    if kind == "permute":
        return x.permute(argument)
    if kind == "contiguous":
        return x.contiguous(memory_format=getattr(torch, argument))
    if kind == "reduce":
        return x.sum(argument, keepdim=True)
    if kind == "rows":
        return x.new_zeros(x.shape)
    if kind == "rms_norm":
        return torch.nn.functional.rms_norm(x, x.shape[-1:])
    if kind == "sequence":
        return as_given(x, argument)
    if kind == "image":
        return as_image(x, argument)
    if kind == "samples":
        return x * x.new_zeros(len(x), *[1] * (x.dim() - 1))
    if kind == "in place":
        return x
    return functools.reduce(torch.mul, operands) if len(operands) > 1 else x.neg()


@constant_when_compiled
def _replay(
    steps: str,
    image: Geometry,
    weights: tuple[Geometry, ...],
    drops: bool,
    keeps_channels_last: bool,
    convolved: tuple[int, ...] | None = None,
) -> str:
    with without_modes():
        zeros = functools.partial(torch.zeros, dtype=torch.float32, device="cpu")
        extents, strides = image
        values = [zeros(1 + sum(map(math.prod, zip(*image, strict=True)))).as_strided(extents, strides)]
        for kind, inputs, argument in json.loads(steps):
            # An input is an earlier value, or a parameter's axes, with a mark on the channels.
            operands = [
                values[given] if isinstance(given, int) else zeros([_CHANNELS if c else 1 for c in given])
                for given in inputs
            ]
            x = operands[0]
            if kind == "convolution":
                is_last = keeps_channels_last and (
                    _suggests_channels_last(x.shape, x.stride())
                    or _suggests_channels_last(*weights[argument])
                )
                form = torch.channels_last if is_last else torch.contiguous_format
                values.append(torch.empty(convolved or x.shape, device="cpu", memory_format=form))
            else:
                values.append(x if kind == "samples" and not drops else _take_step(kind, operands, argument))
        return ",".join(
            "".join(axis for axis, prime in zip(_AXES, _TINY, strict=True) if stride % prime == 0)
            for stride in values[-1].stride()
        )


@constant_when_compiled
def _convolutions_keep_channels_last(on_gpu: bool) -> bool:
    return not on_gpu or torch._C._get_cudnn_enabled()


def _layout(steps: str, image: Geometry, weights: tuple[Geometry, ...], drops: bool, keeps: bool) -> str:
    return _replay(steps, _tiny_image(*image), weights, drops, keeps)


_known_layout = functools.lru_cache(maxsize=1024)(_layout)


def output_layout(steps: str, x: torch.Tensor, weights: Sequence[torch.Tensor], *, drops: bool) -> str:
    """`weights` are those of the block's convolutions, and `drops` says whether its drop path is at work."""
    geometries = tuple([(tuple(weight.shape), weight.stride()) for weight in weights])
    layout = _layout if torch.compiler.is_compiling() else _known_layout
    return layout(
        steps, (x.shape, x.stride()), geometries, drops, _convolutions_keep_channels_last(x.is_cuda)
    )


def _strided_layout(steps: str, image: Geometry, weight: Geometry, keeps: bool) -> str:
    (samples, _, height, width), (channels, _, patch, _) = image[0], weight[0]
    shape = samples, channels, height // patch, width // patch
    convolved = tuple([_TINY[axis] if shape[axis] > 1 else 1 for axis in range(4)])
    return _replay(steps, _tiny_image(*image), (weight,), False, keeps, convolved)


_known_strided_layout = functools.lru_cache(maxsize=1024)(_strided_layout)


def strided_output_layout(steps: str, x: torch.Tensor, weight: torch.Tensor) -> str:
    """For a layer with one convolution, whose stride is its size."""
    layout = _strided_layout if torch.compiler.is_compiling() else _known_strided_layout
    keeps = _convolutions_keep_channels_last(x.is_cuda)
    return layout(steps, (x.shape, x.stride()), (tuple(weight.shape), weight.stride()), keeps)
