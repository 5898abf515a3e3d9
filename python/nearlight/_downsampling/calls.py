"""The two layers' passes: the library's LayerNorm, and PyTorch's products over a matrix of patches.

Downsampling:  patches = x̂,  y = patches (W·γ)ᵀ + (b + W β).
Stem:          patches = x,  convolved = patches Wᵀ + b,  y = LayerNorm(convolved).
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from nearlight._block.calls import readable
from nearlight._block.layouts import strides_of
from nearlight._library import native
from nearlight._memory import allocator, empty_channels_last
from nearlight._torch import torch

Tensor = torch.Tensor

_CHANNELS_LAST = "chw,,cw,c"
_MULTIPLIES_INTO_FLOAT32 = "dtype" in torch.ops.aten.mm.overloads()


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


def as_rows(image: Tensor) -> Tensor:
    """A view, if the image is channels last."""
    return image.permute(0, 2, 3, 1).flatten(0, 2)


def _rows_of(image: Tensor) -> Tensor:
    """The same in one step, for an image that is dense and channels last."""
    b, c, h, w = image.shape
    return image.as_strided((b * h * w, c), (c, 1))


def image_of(patches: Tensor, grid: Sequence[int], patch: int, wanted: Wanted) -> Tensor:
    """`grid` counts the samples, and a sample's rows and columns of patches. Other pixels are zero."""
    (b, h, w), channels = grid, patches.shape[1] // patch**2
    image = patches.reshape(b, h, w, patch, patch * channels).transpose(2, 3)
    image = image.reshape(b, h * patch, w * patch, channels).permute(0, 3, 1, 2).to(wanted.x_dtype)
    margins = 0, wanted.width % patch, 0, wanted.height % patch
    return torch.nn.functional.pad(image, margins) if any(margins) else image


def _dense_channels_last(image: Tensor) -> Tensor:
    return readable(image.contiguous(memory_format=torch.channels_last))


def _floats(vector: Tensor | None) -> Any:
    return None if vector is None else vector.float().contiguous()


def _as_weight(matrix: Tensor, weight: Tensor) -> Tensor:
    """A view of [K, p · p · C] in the weight's shape."""
    _, c, p, _ = shape = weight.shape
    return matrix.as_strided(shape, (p * p * c, 1, p * c, c))


def _empty_matrix(weight: Tensor, patches: Tensor) -> Tensor:
    depth = patches.shape[1]
    return allocator(patches)((weight.shape[0], depth), (depth, 1), patches.dtype)


def _weight_matrix(weight: Tensor, patches: Tensor) -> Tensor:
    """In the patches' order and dtype."""
    matrix = _empty_matrix(weight, patches)
    native().channel_norm_fold(weight, None, None, None, matrix, None)
    return matrix


def _sum_over_patches(grad: Tensor, patches: Tensor) -> Tensor:
    """With a 16-bit result, cuBLAS may also round the parts of so long a sum."""
    if not grad.is_cuda:
        return torch.mm(grad.t().float(), patches.float())
    if _MULTIPLIES_INTO_FLOAT32:
        return torch.mm(grad.t(), patches, out_dtype=torch.float32)
    return torch.mm(grad.t(), patches)


def _convolve(patches: Tensor, weight: Tensor, bias: Any, gamma: Any, beta: Any, out: Tensor) -> None:
    """With γ and β, if there are any, applied to the patches first."""
    matrix = _empty_matrix(weight, patches)
    folded_bias = allocator(patches)((weight.shape[0],), (1,), patches.dtype)
    native().channel_norm_fold(weight, bias, gamma, beta, matrix, folded_bias)
    torch.addmm(folded_bias, patches, matrix.t(), out=out)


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
    return y if layout == _CHANNELS_LAST else y.new_empty_strided(y.shape, strides_of(layout, y)).copy_(y)


def _stem(x: Tensor, parameters: Parameters, eps: float, y: Tensor, saved: Saved) -> None:
    weight, bias, gamma, beta = parameters
    (b, k, h, w), (_, c, p, _), (samples, channels, down, across) = y.shape, weight.shape, x.stride()
    assert saved.convolved is not None
    patches = x.as_strided((b, h, w, p, p, c), (samples, p * down, p * across, down, across, channels))
    saved.patches.view(b, h, w, p, p, c).copy_(patches)
    _convolve(saved.patches, weight, bias, None, None, saved.convolved)
    convolved = saved.convolved.as_strided((b, k, h, w), y.stride())
    native().channel_norm_forward(
        convolved, _floats(gamma), _floats(beta), 1, eps, _rows_of(y), saved.mean, saved.rstd
    )


def _downsample(x: Tensor, parameters: Parameters, eps: float, y: Tensor, saved: Saved) -> None:
    patch = parameters.conv_weight.shape[2]
    native().channel_norm_forward(
        _dense_channels_last(x), None, None, patch, eps, saved.patches, None, saved.rstd
    )
    _convolve(saved.patches, *parameters, _rows_of(y))


def forward(x: Tensor, parameters: Parameters, settings: Settings) -> tuple[Tensor, Saved]:
    y, saved = forward_results(x, parameters.conv_weight, settings)
    with torch._C._DisableAutocast(), torch._C._AutoDispatchBelowADInplaceOrView():
        (_stem if settings.is_stem else _downsample)(x, parameters, settings.eps, y, saved)
        return laid_out(y, settings.layout), saved


def backward_results(grad_y: Tensor, parameters: Parameters, wanted: Wanted) -> list[Any]:
    """Room for the gradients of x and the parameters. The weight's has its strides, which DDP compares."""
    weight, allocate = parameters.conv_weight, allocator(grad_y)
    (k, c, _, _), channels = weight.shape, parameters.norm_weight.shape[0]
    shape = grad_y.shape[0], c, wanted.height, wanted.width
    return [
        empty_channels_last(allocate, shape, wanted.x_dtype) if wanted.grad_x else None,
        torch.empty_like(weight) if wanted.grad_conv_weight else None,
        *[allocate((length,), (1,), torch.float32) for length in (k, channels, channels)],
    ]


def _stem_backward(
    grad_y: Tensor, saved: Any, parameters: Parameters, wanted: Wanted, results: list[Any]
) -> None:
    grad_x, grad_weight, grad_bias, grad_gamma, grad_beta = results
    weight, (b, _, h, w) = parameters.conv_weight, grad_y.shape
    grad_convolved = empty_channels_last(allocator(grad_y), grad_y.shape, saved.patches.dtype)
    inputs = _rows_of(grad_y), saved.convolved, saved.mean, saved.rstd, _floats(parameters.norm_weight)
    native().channel_norm_backward(*inputs, 1, grad_convolved, grad_gamma, grad_beta, grad_bias)
    rows = _rows_of(grad_convolved)
    if grad_weight is not None:
        grad_weight.copy_(_as_weight(_sum_over_patches(rows, saved.patches), weight))
    if grad_x is not None:
        grad_patches = torch.mm(rows, _weight_matrix(weight, saved.patches))
        grad_x.copy_(image_of(grad_patches, (b, h, w), weight.shape[2], wanted))


def _downsample_backward(
    grad_y: Tensor, saved: Saved, parameters: Parameters, wanted: Wanted, results: list[Any]
) -> None:
    grad_x, grad_weight, grad_bias, grad_gamma, grad_beta = results
    weight, rows, gamma = parameters.conv_weight, _rows_of(grad_y), _floats(parameters.norm_weight)
    k, c, p, _ = weight.shape
    torch.sum(rows, 0, dtype=torch.float32, out=grad_bias)
    if grad_weight is not None:
        unscaled = _sum_over_patches(rows, saved.patches).view(k, p, p, c)
        out = grad_weight.permute(0, 2, 3, 1)
        if parameters.norm_bias is None:
            torch.mul(unscaled, gamma, out=out)
        else:
            torch.addcmul(grad_bias.view(k, 1, 1, 1) * parameters.norm_bias, unscaled, gamma, out=out)
    if grad_x is None:  # the kernel writes it all the same
        shape = grad_y.shape[0], c, wanted.height, wanted.width
        grad_x = empty_channels_last(allocator(rows), shape, rows.dtype)
    inputs = torch.mm(rows, _weight_matrix(weight, saved.patches)), saved.patches, None, saved.rstd, gamma
    native().channel_norm_backward(*inputs, p, grad_x, grad_gamma, grad_beta, None)


def backward(grad_y: Tensor, saved: Saved, parameters: Parameters, wanted: Wanted) -> list[Any]:
    results = backward_results(grad_y, parameters, wanted)
    # A hook may have packed and unpacked them.
    saved = Saved._make([None if tensor is None else tensor.contiguous() for tensor in saved])
    run = _downsample_backward if saved.convolved is None else _stem_backward
    with torch._C._DisableAutocast(), torch._C._AutoDispatchBelowADInplaceOrView():
        run(_dense_channels_last(grad_y), saved, parameters, wanted, results)
    return results
