"""Plans: blocks at offsets in a buffer, checked and scheduled once, and run in a few launches."""

import array
import ctypes
import itertools
import operator
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

from nearlight import _arrays, _library, runtime
from nearlight import _linalg_calls as calls
from nearlight._arrays import Array
from nearlight._uncompiled import uncompiled

_LARGEST_NUMBER = 2**62


def _whole_numbers(name: str, values: Any, count: int) -> tuple[int, ...]:
    try:
        numbers = tuple(map(operator.index, values))
    except TypeError:
        raise TypeError(f"Blocks: {name} must be {count} whole numbers, but is {values!r}") from None
    if len(numbers) != count or not all(0 <= number < _LARGEST_NUMBER for number in numbers):
        raise ValueError(f"Blocks: {name} must be {count} numbers from 0 to 2**62, but is {values!r}")
    return numbers


class Blocks:
    """Where matrices of the given (rows, columns) lie in a buffer, which is an array with one axis.

    Each is column-major for order "F" and row-major for "C". They are dense unless `leading` gives the
    distance between each one's columns (or rows), and follow one another unless `offsets` places them.
    """

    def __init__(
        self,
        shapes: Iterable[Sequence[int]],
        *,
        order: str = "F",
        offsets: Sequence[int] | None = None,
        leading: Sequence[int] | None = None,
    ) -> None:
        if order not in ("F", "C"):
            raise ValueError(f"Blocks: order must be 'F' or 'C', but is {order!r}")
        self._order = order
        self._shapes = tuple(
            _whole_numbers(f"shapes[{index}]", shape, 2) for index, shape in enumerate(shapes)
        )
        stored = [shape if order == "F" else shape[::-1] for shape in self._shapes]
        lengths = [length for length, _ in stored]
        self._leading = _whole_numbers("leading", lengths if leading is None else leading, len(self))
        extents = []
        for index, ((length, lines), step) in enumerate(zip(stored, self._leading, strict=True)):
            if step < length:
                raise ValueError(f"Blocks: leading[{index}] must be at least {length}, but is {step}")
            extents.append(step * (lines - 1) + length if length and lines else 0)
        if offsets is None:
            offsets = list(itertools.accumulate(extents, initial=0))[:-1]
        self._offsets = _whole_numbers("offsets", offsets, len(self))
        ends = [offset + extent for offset, extent in zip(self._offsets, extents, strict=True) if extent]
        self._size = max(ends, default=0)
        self._has_gaps = sum(rows * columns for rows, columns in self._shapes) != self._size

    @property
    def shapes(self) -> tuple[calls.Shape, ...]:
        return self._shapes

    @property
    def offsets(self) -> tuple[int, ...]:
        return self._offsets

    @property
    def order(self) -> str:
        return self._order

    @property
    def size(self) -> int:
        """The fewest elements that the buffer can have."""
        return self._size

    def __len__(self) -> int:
        return len(self._shapes)

    def __repr__(self) -> str:
        return f"<Blocks: {len(self)} in {self.size} elements, order {self.order!r}>"

    def split(self, buffer: Any) -> list[Any]:
        """The blocks, as views of the buffer."""
        memory = self._checked("split", "buffer", _arrays.take_raw("split", "buffer", buffer))
        views = []
        for shape, offset, step in zip(self._shapes, self._offsets, self._leading, strict=True):
            stored = shape[::-1] if self.order == "F" else shape
            if 0 in shape:
                view = memory.part(0, stored)
            elif step == stored[1]:
                view = memory.part(offset, stored)
            else:
                view = memory.padded_part(offset, stored, step)
            views.append(view.swapaxes(0, 1) if self.order == "F" else view)
        return views

    def join(self, matrices: Iterable[Any]) -> Any:
        """A new buffer with a copy of each matrix in its block."""
        return self._join(matrices, self._shapes)

    @uncompiled
    def _join(self, matrices: Iterable[Any], shapes: Sequence[calls.Shape]) -> Any:
        arrays = [
            _arrays.take_source("join", f"matrices[{index}]", value) for index, value in enumerate(matrices)
        ]
        if not arrays or len(arrays) != len(self):
            raise ValueError(
                f"join: needs a matrix for each of one or more blocks, but got {len(arrays)} for {len(self)}"
            )
        for index, (matrix, shape) in enumerate(zip(arrays, shapes, strict=True)):
            _arrays.require_alike("join", f"matrices[{index}]", matrix, "matrices[0]", arrays[0])
            if matrix.shape != shape:
                raise ValueError(
                    f"join: matrices[{index}] must have shape {list(shape)}, but has {list(matrix.shape)}"
                )
        buffer = self._new_buffer(arrays[0], arrays[0].dtype).native
        for view, matrix in zip(self.split(buffer), arrays, strict=True):
            runtime.transfer(view, matrix.native)
        return buffer

    def _checked(self, operation: str, name: str, buffer: Array) -> Array:
        if len(buffer.shape) != 1 or buffer.shape[0] < self.size:
            raise ValueError(
                f"{operation}: {name} must have one axis of at least {self.size} elements, "
                f"but has shape {list(buffer.shape)}"
            )
        if buffer.shape[0] > 1 and buffer.byte_strides[0] != buffer.itemsize:
            raise ValueError(f"{operation}: {name} must be contiguous")
        return buffer

    def _new_buffer(self, like: Array, dtype: str) -> Array:
        buffer = like.empty((self.size,), dtype)
        if self._has_gaps:
            runtime.fill(buffer.native, 0)
        return buffer

    def _argument(self) -> bytes:
        """A `const nearlight_block*`."""
        words = array.array("q")
        for shape, offset, step in zip(self._shapes, self._offsets, self._leading, strict=True):
            words.extend((*shape, offset, *((1, step) if self.order == "F" else (step, 1))))
        return words.tobytes()


def _as_blocks(blocks: Blocks | Iterable[Sequence[int]]) -> Blocks:
    return blocks if isinstance(blocks, Blocks) else Blocks(blocks)


class _Plan:
    """Keeps a plan of the library's for each dtype and device that it has been called with."""

    _operation: ClassVar[str]

    def __init__(self, a: Blocks | Iterable[Sequence[int]]) -> None:
        self.a = _as_blocks(a)
        self._handles: dict[tuple[Any, ...], ctypes.c_void_p] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_handles": {}}

    def _block_arguments(self, ops: tuple[int, ...]) -> tuple[Any, ...]:
        raise NotImplementedError

    def _handle(self, like: Array, *ops: int) -> ctypes.c_void_p:
        key = (like.dtype, like.cuda_index, ops)
        if (handle := self._handles.get(key)) is None:
            handle = ctypes.c_void_p()
            device = _library.DLDevice(*_library.dl_device(like.cuda_index))
            dtype = _library.DLDataType(*_arrays.DLPACK_TYPES[like.dtype], 1)
            make, count = calls.function(f"{self._operation}_plan"), ctypes.c_size_t(len(self.a))
            _library.check(make(device, dtype, count, *self._block_arguments(ops), ctypes.byref(handle)))
            weakref.finalize(self, calls.function("linalg_plan_destroy"), handle).atexit = False
            self._handles[key] = handle
        return handle

    def _take(self, name: str, value: object, blocks: Blocks) -> Array:
        operation = self._operation
        if isinstance(value, (list, tuple)):
            raise TypeError(
                f"{operation}: a plan takes a buffer, not a list; make one with plan.{name}.join({name})"
            )
        buffer = blocks._checked(operation, name, _arrays.take(operation, name, value, calls.DTYPES))
        if buffer.needs_grad:
            raise RuntimeError(
                f"{operation}: {name} requires grad, and a plan gives no gradients; "
                f"pass the list plan.{name}.split({name}) to nearlight.linalg.{operation} instead"
            )
        return buffer


class MatmulPlan(_Plan):
    """c[i] = alpha · op_a(a[i]) @ op_b(b[i]) + beta · c[i], for Blocks or lists of shapes.

    Unless `c` is given, the products follow one another in a's order; `plan.c` says where they lie.
    """

    _operation = "matmul"

    def __init__(
        self,
        a: Blocks | Iterable[Sequence[int]],
        b: Blocks | Iterable[Sequence[int]],
        c: Blocks | None = None,
        *,
        op_a: str = "none",
        op_b: str = "none",
    ) -> None:
        super().__init__(a)
        self.b = _as_blocks(b)
        self._ops = calls.read_op("matmul", "op_a", op_a), calls.read_op("matmul", "op_b", op_b)
        pairs = zip(self.a.shapes, self.b.shapes, strict=False)
        shapes = [calls.product_shape(left, self._ops[0], right, self._ops[1]) for left, right in pairs]
        self.c = Blocks(shapes, order=self.a.order) if c is None else _as_blocks(c)
        self._block_arguments(self._ops)

    def _block_arguments(self, ops: tuple[int, ...]) -> tuple[Any, ...]:
        for name, blocks in (("b", self.b), ("c", self.c)):
            if len(blocks) != len(self.a):
                raise ValueError(
                    f"matmul: {name} must have {len(self.a)} blocks like a, but has {len(blocks)}"
                )
        return self.a._argument(), ops[0], self.b._argument(), ops[1], self.c._argument()

    @uncompiled
    def __call__(self, a: Any, b: Any, *, alpha: complex = 1, beta: complex = 0, out: Any = None) -> Any:
        """The buffer of the products, which is `out` if that is given."""
        alpha, beta = calls.read_scalar("alpha", alpha), calls.read_scalar("beta", beta)
        left, right = self._take("a", a, self.a), self._take("b", b, self.b)
        _arrays.require_alike("matmul", "b", right, "a", left)
        if out is not None:
            result = self.c._checked("matmul", "out", calls.take_result("out", out, left))
        elif beta == 0:
            result = self.c._new_buffer(left, left.dtype)
        else:
            raise ValueError("matmul: beta scales out, so it must be 0 without it")
        handle = self._handle(left, calls.op_of(left, self._ops[0]), calls.op_of(right, self._ops[1]))
        buffers = left.dltensor(), right.dltensor(), result.dltensor()
        calls.call("matmul_run", left, handle, *buffers, *calls.scalars(alpha, beta))
        if out is not None:
            result.mark_written()
        return result.native


class _FactorPlan(_Plan):
    """The factors follow one another in their buffers, in a's order."""

    def __init__(self, a: Blocks | Iterable[Sequence[int]]) -> None:
        super().__init__(a)
        ranks = [min(shape) for shape in self.a.shapes]
        pairs = list(zip(self.a.shapes, ranks, strict=True))
        self._left = Blocks([(shape[0], rank) for shape, rank in pairs], order=self.a.order)
        self._right = Blocks([(rank, shape[1]) for shape, rank in pairs], order=self.a.order)
        self._values = _Vectors([(rank, 1) for rank in ranks])

    def _block_arguments(self, ops: tuple[int, ...]) -> tuple[Any, ...]:
        if self._operation == "svdvals":
            return (self.a._argument(),)
        return self.a._argument(), *ops, self._left._argument(), self._right._argument()

    @uncompiled
    def _run(self, a: Any, layouts: Sequence[Blocks], return_status: bool) -> tuple[Any, ...]:
        method, buffer = self._operation, self._take("a", a, self.a)
        handle = self._handle(buffer, *calls.op_argument(method, calls.op_of(buffer)))
        dtypes = calls.factor_dtypes(method, buffer.dtype)
        results = [blocks._new_buffer(buffer, dtype) for blocks, dtype in zip(layouts, dtypes, strict=True)]
        if return_status:
            results.append(buffer.empty((len(self.a),), "int32"))
        tensors = [result.dltensor() for result in results] + ([] if return_status else [None])
        calls.call(f"{method}_run", buffer, handle, buffer.dltensor(), *tensors)
        return tuple([result.native for result in results])


class _Vectors(Blocks):
    """The singular values of each block."""

    def split(self, buffer: Any) -> list[Any]:
        return [column[:, 0] for column in super().split(buffer)]

    def join(self, matrices: Iterable[Any]) -> Any:
        return self._join(matrices, [shape[:1] for shape in self.shapes])


class QrPlan(_FactorPlan):
    """`q, r = plan(a)` on buffers. `plan.q` and `plan.r` are the results' Blocks."""

    _operation = "qr"

    def __init__(self, a: Blocks | Iterable[Sequence[int]]) -> None:
        super().__init__(a)
        self.q, self.r = self._left, self._right

    def __call__(self, a: Any, *, return_status: bool = False) -> tuple[Any, ...]:
        return self._run(a, (self._left, self._right), return_status)


class SvdPlan(_FactorPlan):
    """`u, s, vh = plan(a)` on buffers. `plan.u`, `plan.s` and `plan.vh` are the results' Blocks."""

    _operation = "svd"

    def __init__(self, a: Blocks | Iterable[Sequence[int]]) -> None:
        super().__init__(a)
        self.u, self.s, self.vh = self._left, self._values, self._right

    def __call__(self, a: Any, *, return_status: bool = False) -> tuple[Any, ...]:
        return self._run(a, (self._left, self._values, self._right), return_status)


class SvdvalsPlan(_FactorPlan):
    """`s = plan(a)` on buffers. `plan.s` is the result's Blocks."""

    _operation = "svdvals"

    def __init__(self, a: Blocks | Iterable[Sequence[int]]) -> None:
        super().__init__(a)
        self.s = self._values

    def __call__(self, a: Any, *, return_status: bool = False) -> Any:
        results = self._run(a, (self._values,), return_status)
        return results if return_status else results[0]
