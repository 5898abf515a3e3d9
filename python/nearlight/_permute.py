"""`nearlight.permute`."""

import functools
import operator
from collections.abc import Iterable
from typing import Any, SupportsIndex, TypeVar

from nearlight import _arrays
from nearlight._library import native
from nearlight._uncompiled import is_imported, uncompiled

AnyArray = TypeVar("AnyArray")


@functools.lru_cache(maxsize=1024)
def _checked_axes(given: tuple[int, ...], rank: int) -> tuple[int, ...]:
    axes = tuple([axis + rank if axis < 0 else axis for axis in given])
    if sorted(axes) != list(range(rank)):
        raise ValueError(f"permute: order must name each of the {rank} axes once, but is {list(given)}")
    return axes


def _read_order(order: Iterable[SupportsIndex], rank: int) -> tuple[int, ...]:
    try:
        return _checked_axes(tuple(map(operator.index, order)), rank)
    except TypeError:
        raise TypeError(f"permute: order must be a sequence of integers, but is {order!r}") from None


@uncompiled
def _permute(a: Any, order: Iterable[SupportsIndex]) -> Any:
    source = native().take_raw("permute", "a", a)
    axes = _read_order(order, len(source.shape))
    if source.needs_grad:
        return _differentiable_permute()(a.resolve_conj(), axes)
    result = native().permute(source, axes)
    return result.conj() if source.conjugated else result


@functools.cache
def _differentiable_permute() -> Any:
    import torch

    class Permute(torch.autograd.Function):
        @staticmethod
        def forward(a: torch.Tensor, axes: tuple[int, ...]) -> Any:
            return _permute(a, axes)

        @staticmethod
        def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
            ctx.axes = inputs[1]

        @staticmethod
        def backward(ctx: Any, *gradients: Any) -> Any:
            # A view, which costs nothing and has every derivative.
            return gradients[0].permute(sorted(range(len(ctx.axes)), key=ctx.axes.__getitem__)), None

        @staticmethod
        def jvp(ctx: Any, *tangents: Any) -> Any:
            return permute(tangents[0], ctx.axes)

        @staticmethod
        def vmap(info: Any, in_dims: Any, *arguments: Any) -> Any:
            (a, axes), batch = arguments, in_dims[0]
            return permute(a, (batch, *(axis + (axis >= batch) for axis in axes))), 0

    return Permute.apply


def _permute_tensor(torch: Any, a: Any, order: Iterable[SupportsIndex]) -> Any:
    if torch.compiler.is_compiling() or _arrays.torch_is_tracing():
        # A tracer cannot see into the library, and a compiler can fuse its own copy with the neighbours.
        return a.permute(tuple(order)).clone(memory_format=torch.contiguous_format)
    a = a.clone() if a._is_zerotensor() or a.is_neg() else a
    if torch._C._are_functorch_transforms_active():
        return _differentiable_permute()(a.resolve_conj(), _read_order(order, a.ndim))
    return _permute(a, order)


def permute(a: AnyArray, order: Iterable[SupportsIndex]) -> AnyArray:
    """A new row-major array whose axis `i` is axis `order[i]` of `a`; negative axes count from the end.

    `a` is a PyTorch, NumPy, CuPy, DLPack or `nearlight.runtime` array of any rank, strides and dtype. The
    result is of the same kind and on the same device, and autograd follows it.
    """
    is_tensor = False
    if is_imported("torch"):
        import torch

        is_tensor = isinstance(a, torch.Tensor)
    result: AnyArray = _permute_tensor(torch, a, order) if is_tensor else _permute(a, order)
    return result
