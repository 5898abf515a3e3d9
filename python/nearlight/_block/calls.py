"""The ConvNeXt block's two passes, called on PyTorch's tensors and stream."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from nearlight._block.layouts import CHANNELS_LAST, CONTIGUOUS, strides_of
from nearlight._library import native
from nearlight._memory import allocator, channels_last_strides
from nearlight._torch import torch
from nearlight._uncompiled import constant_when_compiled

PARAMETERS = (
    "dwconv_weight",
    "dwconv_bias",
    "norm_weight",
    "norm_bias",
    "expand_weight",
    "expand_bias",
    "grn_weight",
    "grn_bias",
    "project_weight",
    "project_bias",
    "layer_scale",
)
_GRN_WEIGHT, _EXPAND_WEIGHT = PARAMETERS.index("grn_weight"), PARAMETERS.index("expand_weight")
FILTER_PARAMETERS = 2  # they come first
# For each wish: whether it has the gradient of x, and from which parameter on it has theirs.
_GRADIENTS = {
    "all": (True, 0),
    "all but filter": (True, FILTER_PARAMETERS),
    "parameters": (False, 0),
    "parameters but filter": (False, FILTER_PARAMETERS),
    "input": (True, len(PARAMETERS)),
}
_ALIGNMENT = 16  # of an image, in bytes

Tensors = Sequence[torch.Tensor | None]
Room = tuple[tuple[Any, ...], tuple[Any, ...], torch.dtype]
"""The shape, strides and dtype of a result."""


class Settings(NamedTuple):
    """python/binding/convnext.cpp reads these fields by their order."""

    branch_dtype: torch.dtype
    gelu: str
    norm_eps: float
    grn_eps: float
    precision: str = "accurate"
    layout: str = ""  # y's, as in nearlight._block.layouts; by default that of x
    norm: str = "layer"
    dilation_h: int = 1
    dilation_w: int = 1
    padding_top: int = -1  # -1 centres the filter
    padding_left: int = -1
    pixel_tokens: torch.Tensor | None = None  # for a masked block, whose x is then [B, C, 1, N]
    saves_expanded: bool = True  # if not, the backward pass computes Z again


_gpu_variant = ""


def force_gpu_variant(name: str | None) -> None:
    """For tests and benchmarks. None leaves the choice to the library."""
    global _gpu_variant
    _gpu_variant = name or ""


def gpu_variant() -> str:
    """The one that is forced, if any."""
    return _gpu_variant


@functools.cache
def _ask_needs_expanded(*question: Any) -> bool:
    return bool(native().convnext_needs_expanded(*question))


@constant_when_compiled
def needs_expanded(gpu: int, branch_dtype: torch.dtype, channels: int, hidden: int, gelu: str) -> bool:
    """Whether training a 16-bit branch must save Z."""
    is_bfloat16 = branch_dtype == torch.bfloat16
    return _ask_needs_expanded(gpu, is_bfloat16, channels, hidden, gelu == "erf", _gpu_variant)


def is_dense(image: torch.Tensor) -> bool:
    return image.is_contiguous(memory_format=torch.channels_last) or image.is_contiguous()


def nearest_format(image: torch.Tensor) -> torch.memory_format:
    return torch.channels_last if image.stride(1) == 1 else torch.contiguous_format


def is_aligned(image: torch.Tensor) -> bool:
    """And no lazy view."""
    return image.data_ptr() % _ALIGNMENT == 0 and not image.is_neg()


def is_readable(image: torch.Tensor) -> bool:
    return is_dense(image) and is_aligned(image)


def readable(image: torch.Tensor, model: torch.Tensor | None = None) -> torch.Tensor:
    """The image if the library can read it, or else a copy, in the layout of `model` if there is one."""
    if is_readable(image):
        return image
    if model is None and is_dense(image):
        return image.clone()
    return image.clone(memory_format=nearest_format(image if model is None else model))


def row_major(tensors: Tensors) -> list[torch.Tensor | None]:
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]


def _room_like(x: torch.Tensor) -> Room:
    if is_dense(x):
        return tuple(x.shape), x.stride(), x.dtype
    return tuple(x.shape), strides_of(CHANNELS_LAST if x.stride(1) == 1 else CONTIGUOUS, x), x.dtype


def allocated(like: torch.Tensor, rooms: Sequence[Room | None]) -> list[Any]:
    allocate = allocator(like)
    return [None if room is None else allocate(*room) for room in rooms]


def check_image(name: str, image: torch.Tensor) -> None:
    if image.dim() != 4:
        raise ValueError(f"convnext: {name} must have shape [B, C, H, W], but has {list(image.shape)}")


def forward_rooms(
    x: torch.Tensor, parameters: Tensors, settings: Settings, *, save: bool
) -> list[Room | None]:
    """For y and, in training, x̂, r, Z and g. Z may have none, and g has none without GRN."""
    shape = tuple(x.shape)
    y = (shape, strides_of(settings.layout, x), x.dtype) if settings.layout else _room_like(x)
    if not save:
        return [y]
    branch_dtype = settings.branch_dtype
    weight = parameters[_EXPAND_WEIGHT]
    assert weight is not None
    (b, _, h, w), k = shape, weight.shape[0]
    has_grn = parameters[_GRN_WEIGHT] is not None
    return [
        y,
        (shape, channels_last_strides(shape), branch_dtype),
        ((b, h, w), (h * w, w, 1), torch.float32),
        # Inductor takes any saved 4-D tensor for an NCHW image, and would transpose Z and transpose it back.
        ((b, h * w, k), (h * w * k, k, 1), branch_dtype) if settings.saves_expanded else None,
        ((b, k), (k, 1), torch.float32) if has_grn else None,
    ]


def backward_rooms(x: torch.Tensor, parameters: Tensors, wanted: str) -> list[Room | None]:
    """For the gradients that are `wanted`.

    The parameters are row-major. A gradient has their strides on axes of size 1 too, which DDP compares.
    """
    if wanted not in _GRADIENTS:
        raise ValueError(f"convnext: wanted must be one of {list(_GRADIENTS)}, but is {wanted!r}")
    has_x, first = _GRADIENTS[wanted]
    return [
        _room_like(x) if has_x else None,
        *[None] * first,
        *[None if p is None else (tuple(p.shape), p.stride(), p.dtype) for p in parameters[first:]],
    ]


def forward(
    x: torch.Tensor, parameters: Tensors, sample_scale: torch.Tensor | None, settings: Settings, *, save: bool
) -> list[Any]:
    """x must be `readable`."""
    results = allocated(x, forward_rooms(x, parameters, settings, save=save))
    y = results[0]
    written = y if settings.layout == CHANNELS_LAST or is_dense(y) else torch.empty_like(x)
    native().convnext_forward(
        x, parameters, sample_scale, written, results[1:], "bchw", settings, _gpu_variant
    )
    if written is not y:
        y.copy_(written)
    return results


def backward(
    grad_y: torch.Tensor,
    x: torch.Tensor,
    parameters: Tensors,
    sample_scale: torch.Tensor | None,
    saved: Sequence[Any],
    settings: Settings,
    wanted: str,
) -> list[Any]:
    is_x, x = grad_y is x, readable(x)
    if wanted != "input":
        parameters = row_major(parameters)
    results = allocated(x, backward_rooms(x, parameters, wanted))
    saved = readable(saved[0]), saved[1], saved[2] if settings.saves_expanded else None, saved[3]
    inputs = x if is_x else readable(grad_y, x), x, parameters, sample_scale, saved
    gradients = None if wanted == "input" else results[1:]
    native().convnext_backward(*inputs, results[0], gradients, "bchw", settings, _gpu_variant)
    return results
