"""The batched algebra's C interface (linalg.h), on arrays that have been taken and checked."""

import array
import ctypes
import functools
import itertools
import math
import numbers
import re
import struct
from collections.abc import Sequence
from typing import Any

from nearlight import _arrays, _library
from nearlight._arrays import Array

DTYPES = ("float32", "float64", "complex64", "complex128")
OPS = {"none": 0, "transpose": 1, "conjugate": 2, "adjoint": 3}
TRANSPOSE, CONJUGATE = OPS["transpose"], OPS["conjugate"]  # an op's two bits

Shape = tuple[int, ...]

_REAL_DTYPES = {"complex64": "float32", "complex128": "float64"}
_OUT_IN_C = re.compile(r"(?<=^matmul: )c\b|(?<=overlap )c\b")


@functools.cache
def function(name: str) -> Any:
    """The C function `nearlight_NAME`. Pointers go in as ctypes arrays or bytes, counts as `c_size_t`."""
    return getattr(_library.load(), f"nearlight_{name}")


@functools.cache
def _options(cpu_threads: int) -> Any:
    return ctypes.pointer(_library.make_options("linalg", "accurate", cpu_threads))


def call(name: str, leader: Array, *arguments: Any) -> None:
    """Runs on the leader's stream, or on as many threads as its library uses."""
    try:
        if leader.cuda_index is None:
            _library.check(function(name)(*arguments, _options(leader.cpu_threads), None))
        else:
            _library.check(function(name)(*arguments, None, ctypes.byref(_library.Context(leader.stream()))))
    except ValueError as error:
        raise ValueError(_OUT_IN_C.sub("out", str(error))) from None


def read_op(operation: str, name: str, op: object) -> int:
    if not isinstance(op, str) or op not in OPS:
        raise ValueError(f"{operation}: {name} must be one of {', '.join(map(repr, OPS))}, but is {op!r}")
    return OPS[op]


def read_scalar(name: str, value: object) -> complex:
    if not isinstance(value, numbers.Complex):
        raise TypeError(f"matmul: {name} must be a number, but is {type(value).__name__}")
    return complex(value)


def scalars(alpha: complex, beta: complex) -> tuple[bytes, bytes]:
    return struct.pack("dd", alpha.real, alpha.imag), struct.pack("dd", beta.real, beta.imag)


def op_of(matrices: Array, op: int = 0) -> int:
    return op ^ CONJUGATE if matrices.conjugated else op


def take_result(name: str, value: object, leader: Array) -> Array:
    """A caller's array that matmul writes to."""
    result = _arrays.take_raw("matmul", name, value)
    _arrays.require_alike("matmul", name, result, "a", leader)
    if result.needs_grad:
        raise RuntimeError(f"matmul: {name} must not require grad, since it is written in place")
    if not result.writable:
        raise ValueError(f"matmul: {name} must be writable, but is read-only")
    if result.conjugated or result.readable() is not result:
        raise ValueError(
            f"matmul: {name} must be plain memory: aligned, in native byte order, and no lazy view"
        )
    return result


def matrix_shape(shape: Shape, op: int) -> Shape:
    return (shape[-1], shape[-2]) if op & TRANSPOSE else shape[-2:]


def product_shape(a: Shape, op_a: int, b: Shape, op_b: int) -> Shape:
    batch = a[:-2]
    if b[:-2] != batch:
        pairs = list(itertools.zip_longest(a[-3::-1], b[-3::-1], fillvalue=1))
        if any(x != y and 1 not in (x, y) for x, y in pairs):
            raise ValueError(f"matmul: the batch axes of a, {list(a)}, and b, {list(b)}, must broadcast")
        batch = tuple(y if x == 1 else x for x, y in reversed(pairs))
    return (*batch, matrix_shape(a, op_a)[0], matrix_shape(b, op_b)[1])


def factor_shapes(method: str, shape: Shape) -> tuple[Shape, ...]:
    *batch, rows, columns = shape
    rank = min(rows, columns)
    left, values, right = (*batch, rows, rank), (*batch, rank), (*batch, rank, columns)
    return (left, right) if method == "qr" else (left, values, right) if method == "svd" else (values,)


def factor_dtypes(method: str, dtype: str) -> tuple[str, ...]:
    real = _REAL_DTYPES.get(dtype, dtype)
    return (dtype, dtype) if method == "qr" else (dtype, real, dtype) if method == "svd" else (real,)


def op_argument(method: str, op: int) -> tuple[int, ...]:
    """No op changes the singular values, so svdvals takes none."""
    return () if method == "svdvals" else (op,)


def matmul(a: Array, op_a: int, b: Array, op_b: int, c: Array, alpha: complex, beta: complex) -> None:
    operands = (a.dltensor(), op_of(a, op_a), b.dltensor(), op_of(b, op_b), c.dltensor())
    call("matmul", a, *operands, *scalars(alpha, beta))


def factorize(method: str, a: Array, status: Array | None) -> list[Any]:
    results = list(map(a.empty, factor_shapes(method, a.shape), factor_dtypes(method, a.dtype)))
    tensors = [result.dltensor() for result in results]
    call(method, a, a.dltensor(), *op_argument(method, op_of(a)), *tensors, status and status.dltensor())
    return [result.native for result in results]


def _dltensors(like: Array, addresses: Sequence[int], dims: Sequence[Shape]) -> Any:
    """A `const DLTensor*` to several tensors of one rank; each of `dims` is a shape and then its strides."""
    count, rank = len(dims), len(dims[0]) // 2
    template = array.array(
        "Q", bytes(_arrays.dltensor(0, like.cuda_index, like.dtype, dims[0][:rank], dims[0][rank:]))
    )
    width = ctypes.sizeof(_library.DLTensor) // 8
    words = template[:width] * count
    words.frombytes(array.array("q", itertools.chain.from_iterable(dims)).tobytes())
    start = words.buffer_info()[0] + 8 * width * count
    words[0 : width * count : width] = array.array("Q", addresses)
    for field, first in ((_library.DLTensor.shape, start), (_library.DLTensor.strides, start + 8 * rank)):
        pointers = range(first, first + 16 * rank * count, 16 * rank)
        words[field.offset // 8 : width * count : width] = array.array("Q", pointers)
    return (ctypes.c_uint64 * len(words)).from_buffer(words)


def list_argument(matrices: Sequence[Array]) -> Any:
    addresses = [matrix.address for matrix in matrices]
    return _dltensors(matrices[0], addresses, [matrix.shape + matrix.strides for matrix in matrices])


def new_list(like: Array, shapes: Sequence[Shape], dtype: str) -> tuple[list[Any], Any]:
    """Row-major arrays that share one allocation, and their argument."""
    *offsets, elements = itertools.accumulate(map(math.prod, shapes), initial=0)
    memory = like.empty((elements,), dtype)
    addresses = [memory.address + offset * memory.itemsize for offset in offsets]
    dims = [(*shape, *shape[1:], 1) for shape in shapes]
    return list(map(memory.part, offsets, shapes)), _dltensors(memory, addresses, dims)


def matmul_list(
    a: Sequence[Array], op_a: int, b: Sequence[Array], op_b: int, c: Any, alpha: complex, beta: complex
) -> None:
    """`c` is a list's argument."""
    operands = (list_argument(a), op_of(a[0], op_a), list_argument(b), op_of(b[0], op_b), c)
    call("matmul_list", a[0], ctypes.c_size_t(len(a)), *operands, *scalars(alpha, beta))


def factorize_list(method: str, a: Sequence[Array], status: Array | None) -> list[Any]:
    shapes = zip(*[factor_shapes(method, matrix.shape) for matrix in a], strict=True)
    results = list(map(functools.partial(new_list, a[0]), shapes, factor_dtypes(method, a[0].dtype)))
    inputs = (ctypes.c_size_t(len(a)), list_argument(a), *op_argument(method, op_of(a[0])))
    call(
        f"{method}_list", a[0], *inputs, *[argument for _, argument in results], status and status.dltensor()
    )
    return [natives for natives, _ in results]
