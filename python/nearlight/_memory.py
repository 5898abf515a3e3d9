"""PyTorch's memory without its argument parser and dispatcher, which cost more than the allocation."""

from collections.abc import Callable
from typing import Any

from nearlight._torch import torch

Allocate = Callable[[tuple[Any, ...], tuple[Any, ...], torch.dtype], torch.Tensor]
"""Takes a shape and strides, as plain tuples, and a dtype."""

_core: Any = torch._C
# What Inductor's code allocates with. The second is for the current device.
_on_cpu, _on_gpu = (getattr(_core._dynamo.guards, f"_empty_strided_{kind}", None) for kind in ("cpu", "cuda"))


def allocator(like: torch.Tensor) -> Allocate:
    """For tensors on the same device, and fake ones if it is fake."""
    # In deterministic mode PyTorch fills new memory, which the quick way does not.
    if type(like) is torch.Tensor and not _core._get_deterministic_algorithms():
        if like.is_cuda:
            if _on_gpu and like.get_device() == _core._cuda_getDevice():
                return _on_gpu  # type: ignore[no-any-return]
        elif _on_cpu and like.is_cpu:
            return _on_cpu  # type: ignore[no-any-return]
    return lambda shape, strides, dtype: like.new_empty_strided(shape, strides, dtype=dtype)


def workspace(like: torch.Tensor, size: int) -> torch.Tensor:
    return allocator(like)((size,), (1,), torch.uint8)


def channels_last_strides(shape: Any) -> tuple[Any, ...]:
    _, c, h, w = shape
    return h * w * c, 1, w * c, c


def empty_channels_last(allocate: Allocate, shape: Any, dtype: torch.dtype) -> torch.Tensor:
    return allocate(tuple(shape), channels_last_strides(shape), dtype)
