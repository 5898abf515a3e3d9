"""`nearlight.permute`."""

import ctypes
import functools
import operator
import sys
from collections.abc import Iterable, Sequence
from typing import Any, SupportsIndex, TypeVar

from nearlight import _arrays, _library
from nearlight._uncompiled import uncompiled

AnyArray = TypeVar("AnyArray")


def _read_order(order: Iterable[SupportsIndex], rank: int) -> tuple[int, ...]:
    try:
        given = [operator.index(axis) for axis in order]
    except TypeError:
        raise TypeError(f"permute: order must be a sequence of integers, but is {order!r}") from None
    axes = tuple([axis + rank if axis < 0 else axis for axis in given])
    if sorted(axes) != list(range(rank)):
        raise ValueError(f"permute: order must name each of the {rank} axes once, but is {given}")
    return axes


@functools.cache
def _options(cpu_threads: int) -> Any:
    return ctypes.byref(_library.make_options("permute", "accurate", cpu_threads))


def _as_bytes(array: _arrays.Array, shape: Sequence[int], byte_strides: Sequence[int]) -> Any:
    """With a last axis of bytes, which serves every dtype and alignment."""
    shape, byte_strides = (*shape, array.itemsize), (*byte_strides, 1)
    return _arrays.dltensor(array.address, array.cuda_index, "uint8", shape, byte_strides)


@uncompiled
def permute_memory(a: object, order: Iterable[SupportsIndex]) -> Any:
    source = _arrays.take_raw("permute", "a", a)
    axes = _read_order(order, len(source.shape))
    shape = [source.shape[axis] for axis in axes]
    result = source.empty(shape)
    status = _library.load().nearlight_strided_copy(
        _as_bytes(result, shape, result.byte_strides),
        _as_bytes(source, shape, [source.byte_strides[axis] for axis in axes]),
        _options(source.cpu_threads),
        ctypes.c_void_p(source.stream()),
    )
    _library.check(status)
    return result.native.conj() if source.conjugated else result.native


@functools.cache
def _differentiable_permute() -> Any:
    import torch

    class Permute(torch.autograd.Function):
        @staticmethod
        def forward(a: torch.Tensor, axes: tuple[int, ...]) -> Any:
            return permute_memory(a, axes)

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
    a = a.clone() if a._is_zerotensor() else a.resolve_neg()
    if torch._C._are_functorch_transforms_active() or _arrays.take_raw("permute", "a", a).needs_grad:
        return _differentiable_permute()(a.resolve_conj(), _read_order(order, a.ndim))
    return permute_memory(a, order)


def permute(a: AnyArray, order: Iterable[SupportsIndex]) -> AnyArray:
    """A new row-major array whose axis `i` is axis `order[i]` of `a`; negative axes count from the end.

    `a` is a PyTorch, NumPy, CuPy or `nearlight.runtime` array of any rank, strides and dtype. The result is
    of the same kind and on the same device, and autograd follows it.
    """
    torch = sys.modules.get("torch")
    is_tensor = torch is not None and isinstance(a, torch.Tensor)
    result: AnyArray = _permute_tensor(torch, a, order) if is_tensor else permute_memory(a, order)
    return result
