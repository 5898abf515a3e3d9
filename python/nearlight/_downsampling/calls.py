"""The two layers' passes, called on PyTorch's tensors and stream. src/ops/downsampling has the formulas."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from nearlight._block.calls import is_dense, readable
from nearlight._block.layouts import CHANNELS_LAST, strides_of
from nearlight._library import native
from nearlight._memory import Allocate, allocator, empty_channels_last
from nearlight._torch import torch

Tensor = torch.Tensor


class Parameters(NamedTuple):
    conv_weight: Tensor
    conv_bias: Tensor | None
    norm_weight: Tensor
    norm_bias: Tensor | None


class Settings(NamedTuple):
    is_stem: bool
    product_dtype: torch.dtype
    y_dtype: torch.dtype
    eps: float
    layout: str  # y's, as in nearlight._block.layouts
    trains: bool = True  # if not, what is saved need not serve a backward pass


class Saved(NamedTuple):
    """Only a stem has the last two."""

    patches: Tensor
    rstd: Tensor
    convolved: Tensor | None
    mean: Tensor | None


class Wanted(NamedTuple):
    """What the backward pass is to make."""

    height: int
    width: int
    x_dtype: torch.dtype
    grad_x: bool
    grad_conv_weight: bool
    grad_conv_bias: bool = True  # the weight's needs it


def as_rows(image: Tensor) -> Tensor:
    """A view, if the image is channels last."""
    return image.permute(0, 2, 3, 1).flatten(0, 2)


def image_of(patches: Tensor, grid: Sequence[int], patch: int, wanted: Wanted) -> Tensor:
    """`grid` counts the samples, and a sample's rows and columns of patches. Other pixels are zero."""
    (b, h, w), channels = grid, patches.shape[1] // patch**2
    image = patches.reshape(b, h, w, patch, patch * channels).transpose(2, 3)
    image = image.reshape(b, h * patch, w * patch, channels).permute(0, 3, 1, 2).to(wanted.x_dtype)
    margins = 0, wanted.width % patch, 0, wanted.height % patch
    return torch.nn.functional.pad(image, margins) if any(margins) else image


def _dense_channels_last(image: Tensor) -> Tensor:
    return readable(image.contiguous(memory_format=torch.channels_last))


def forward_results(x: Tensor, weight: Tensor, settings: Settings) -> tuple[Tensor, Saved]:
    (b, c, h, w), (k, _, p, _), allocate = x.shape, weight.shape, allocator(x)
    count, depth, dtype = b * (h // p) * (w // p), p * p * c, settings.product_dtype
    y = empty_channels_last(allocate, (b, k, h // p, w // p), settings.y_dtype)
    patches = allocate((count, depth), (depth, 1), dtype)
    if not settings.is_stem:
        return y, Saved(patches, allocate((count * p * p,), (1,), torch.float32), None, None)
    rstd, mean = allocate((count,), (1,), torch.float32), allocate((count,), (1,), torch.float32)
    return y, Saved(patches, rstd, allocate((count, k), (k, 1), dtype), mean)


def laid_out(y: Tensor, layout: str) -> Tensor:
    return y if layout == CHANNELS_LAST else y.new_empty_strided(y.shape, strides_of(layout, y)).copy_(y)


def forward(x: Tensor, parameters: Parameters, settings: Settings) -> tuple[Tensor, Saved]:
    y, saved = forward_results(x, parameters.conv_weight, settings)
    x = x if settings.is_stem else _dense_channels_last(x)
    native().downsampling_forward(x, parameters, settings.eps, settings.trains, y, saved)
    return laid_out(y, settings.layout), saved


def _empty_weight(allocate: Allocate, weight: Tensor) -> Tensor:
    if is_dense(weight):
        return allocate(tuple(weight.shape), weight.stride(), weight.dtype)
    return torch.empty_like(weight)


def backward_results(grad_y: Tensor, parameters: Parameters, wanted: Wanted) -> list[Any]:
    """Room for the gradients of x and the parameters. The weight's has its strides, which DDP compares."""
    weight, allocate = parameters.conv_weight, allocator(grad_y)
    (k, c, _, _), channels = weight.shape, parameters.norm_weight.shape[0]
    shape = grad_y.shape[0], c, wanted.height, wanted.width
    return [
        empty_channels_last(allocate, shape, wanted.x_dtype) if wanted.grad_x else None,
        _empty_weight(allocate, weight) if wanted.grad_conv_weight else None,
        allocate((k,), (1,), torch.float32) if wanted.grad_conv_bias else None,
        allocate((channels,), (1,), torch.float32),
        allocate((channels,), (1,), torch.float32),
    ]


def backward(grad_y: Tensor, saved: Saved, parameters: Parameters, wanted: Wanted) -> list[Any]:
    results = backward_results(grad_y, parameters, wanted)
    native().downsampling_backward(_dense_channels_last(grad_y), parameters, saved, results)
    return results
