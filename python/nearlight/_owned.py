"""Streams and arrays that the library itself makes; `nearlight.runtime` shows them."""

import ctypes
import functools
import math
import operator
import re
import weakref
from collections.abc import Sequence
from typing import Any, SupportsIndex

from nearlight import _arrays, _library
from nearlight._library import DLDataType, DLDevice

Shape = SupportsIndex | Sequence[SupportsIndex]

_TYPE_LETTERS = {0: "i", 1: "u", 2: "f", 5: "c", 6: "b"}  # by DLPack's code


@functools.cache
def c_interface() -> ctypes.CDLL:
    """The library, with runtime.h declared."""
    library, pointer = _library.load(), ctypes.c_void_p
    allocation = [DLDataType, DLDevice, ctypes.c_int32, pointer, pointer, pointer]
    library.nearlight_stream_create.argtypes = [DLDevice, pointer]
    library.nearlight_stream_synchronize.argtypes = [DLDevice, pointer]
    library.nearlight_stream_destroy.argtypes = [pointer]
    library.nearlight_empty.argtypes = library.nearlight_zeros.argtypes = allocation
    library.nearlight_free.argtypes, library.nearlight_free.restype = [pointer], None
    library.nearlight_transfer.argtypes = library.nearlight_fill.argtypes = [pointer] * 3
    library.nearlight_release_unused_memory.argtypes = [DLDevice]
    return library


def c_device(cuda_index: int | None) -> ctypes.Structure:
    return DLDevice(*_library.dl_device(cuda_index))


def read_device(operation: str, device: object) -> int | None:
    """The GPU's index, or None for the CPU."""
    match = re.fullmatch(r"cpu|cuda(?::([0-9]{1,9}))?", str(device))
    if match is None:
        raise ValueError(f"{operation}: device must be 'cpu', 'cuda' or 'cuda:N', but is {device!r}")
    return None if match[0] == "cpu" else int(match[1] or 0)


def read_shape(operation: str, shape: Shape) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, shape if isinstance(shape, Sequence) else [shape]))
    except TypeError:
        raise TypeError(f"{operation}: shape must be an integer or several, but is {shape!r}") from None


def wait(cuda_index: int | None, stream: int) -> None:
    _library.check(c_interface().nearlight_stream_synchronize(c_device(cuda_index), stream))


def _row_major_strides(shape: Sequence[int], itemsize: int) -> tuple[int, ...]:
    return tuple([itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape))])


class Stream:
    """A queue of work on a device, which runs beside the others. On the CPU work is done at once."""

    def __init__(self, device: str = "cuda") -> None:
        self._cuda_index = read_device("Stream", device)
        handle = ctypes.c_void_p()
        _library.check(
            c_interface().nearlight_stream_create(c_device(self._cuda_index), ctypes.byref(handle))
        )
        self._handle = handle.value or 0
        weakref.finalize(self, c_interface().nearlight_stream_destroy, handle).atexit = False

    @property
    def device(self) -> str:
        return _arrays.device_name(self._cuda_index)

    @property
    def handle(self) -> int:
        """The `cudaStream_t`."""
        return self._handle

    def synchronize(self) -> None:
        wait(self._cuda_index, self._handle)

    def __reduce__(self) -> Any:
        raise TypeError("a Stream cannot be copied or pickled")


def _free(managed: ctypes.c_void_p, stream_that_outlives_it: Stream | None) -> None:
    c_interface().nearlight_free(managed)


class _Memory:
    """Goes back to the pool when its last view is gone."""

    def __init__(self, managed: ctypes.c_void_p, cuda_index: int | None, stream: Stream | None) -> None:
        weakref.finalize(self, _free, managed, stream).atexit = False
        self.address: int = ctypes.cast(managed, ctypes.POINTER(_library.DLTensor)).contents.data or 0
        self.cuda_index = cuda_index
        self.stream = stream
        self.stream_handle = 0 if stream is None else stream.handle


class Array:
    """Memory from Nearlight's pool, or a view of it. All work on it runs on the stream that it was made on.

    `numpy.asarray` on the CPU, and `cupy.asarray` or `torch.as_tensor` on a GPU, take it without a copy.
    """

    __slots__ = ("__weakref__", "_address", "_dtype", "_memory", "_shape", "_strides")
    __module__ = "nearlight.runtime"

    _memory: _Memory
    _address: int
    _dtype: str
    _shape: tuple[int, ...]
    _strides: tuple[int, ...]

    def __init__(self) -> None:
        raise TypeError("an Array comes from empty, zeros, full, upload or download")

    @staticmethod
    def _of(
        memory: _Memory, address: int, dtype: str, shape: Sequence[int], strides: Sequence[int]
    ) -> "Array":
        array = object.__new__(Array)
        array._memory, array._address, array._dtype = memory, address, dtype
        array._shape, array._strides = tuple(shape), tuple(strides)
        return array

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def strides(self) -> tuple[int, ...]:
        """In bytes."""
        return self._strides

    @property
    def ndim(self) -> int:
        return len(self._shape)

    @property
    def dtype(self) -> str:
        return self._dtype

    @property
    def itemsize(self) -> int:
        return _arrays.DLPACK_TYPES[self._dtype][1] // 8

    @property
    def device(self) -> str:
        return _arrays.device_name(self._memory.cuda_index)

    @property
    def stream(self) -> Stream | None:
        """None for the default stream."""
        return self._memory.stream

    def __repr__(self) -> str:
        return f"nearlight.runtime.Array(shape={self.shape}, dtype={self.dtype!r}, device={self.device!r})"

    def __reduce__(self) -> Any:
        raise TypeError("an Array cannot be copied or pickled this way; use upload or download")

    def __bool__(self) -> bool:
        """Or `if status[0]:` would always hold."""
        raise TypeError("an Array has no truth value; look at numpy.asarray(download(array))")

    def __getitem__(self, key: Any) -> "Array":
        """A view, by integers, slices and one `...`."""
        parts = list(key) if isinstance(key, tuple) else [key]
        dots = next((place for place, part in enumerate(parts) if part is Ellipsis), len(parts))
        before, after = parts[:dots], parts[dots + 1 :]
        if (whole := self.ndim - len(before) - len(after)) < 0:
            raise IndexError(f"too many indices for an array of shape {self.shape}")
        address, shape, strides = self._address, [], []
        for part, extent, stride in zip(
            before + [slice(None)] * whole + after, self.shape, self.strides, strict=True
        ):
            if isinstance(part, slice):
                chosen = range(extent)[part]
                address += chosen.start * stride if chosen else 0
                shape.append(len(chosen))
                strides.append(stride * chosen.step if len(chosen) > 1 else stride)
            elif isinstance(part, bool) or not isinstance(part, SupportsIndex):
                raise TypeError(f"an index must be an integer, a slice or one '...', but is {part!r}")
            elif -extent <= operator.index(part) < extent:
                address += operator.index(part) % extent * stride
            else:
                raise IndexError(f"index {part} is beyond an axis of extent {extent}")
        return self._of(self._memory, address, self.dtype, shape, strides)

    def swapaxes(self, first: int, second: int) -> "Array":
        """A view."""
        if not all(-self.ndim <= axis < self.ndim for axis in (first, second)):
            raise IndexError(f"swapaxes: {first} and {second} must be axes of shape {self.shape}")
        shape, strides = list(self.shape), list(self.strides)
        for dims in (shape, strides):
            dims[first], dims[second] = dims[second], dims[first]
        return self._of(self._memory, self._address, self.dtype, shape, strides)

    def reshape(self, shape: Shape) -> "Array":
        """A view of a dense row-major array."""
        shape = read_shape("reshape", shape)
        if min(shape, default=0) < 0 or math.prod(shape) != math.prod(self.shape):
            raise ValueError(f"reshape: an array of shape {self.shape} cannot have shape {shape}")
        pairs = zip(self.shape, self.strides, _row_major_strides(self.shape, self.itemsize), strict=True)
        if 0 not in shape and any(extent > 1 and stride != dense for extent, stride, dense in pairs):
            raise ValueError(
                f"reshape: the array must be dense and row-major, but has strides {self.strides}"
            )
        return self._of(
            self._memory, self._address, self.dtype, shape, _row_major_strides(shape, self.itemsize)
        )

    def _interface(self) -> dict[str, Any]:
        letter = _TYPE_LETTERS.get(_arrays.DLPACK_TYPES[self.dtype][0])
        if letter is None:
            raise TypeError(f"the array interfaces have no {self.dtype}; use transfer to copy it to a tensor")
        typestr = f"{'|' if self.itemsize == 1 else '<'}{letter}{self.itemsize}"
        data = (self._address, False)
        return {"version": 3, "shape": self.shape, "strides": self.strides, "typestr": typestr, "data": data}

    @property
    def __array_interface__(self) -> dict[str, Any]:
        if self._memory.cuda_index is not None:
            raise AttributeError("an array on a GPU has no __array_interface__")
        return self._interface()

    def __array__(self, dtype: object = None, copy: bool | None = None) -> Any:
        """NumPy comes here only if there is no `__array_interface__`."""
        raise TypeError(f"the array is on {self.device}; download it first")

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if self._memory.cuda_index is None:
            raise AttributeError("an array on the CPU has no __cuda_array_interface__")
        wait(self._memory.cuda_index, self._memory.stream_handle)  # not every consumer heeds a "stream" entry
        return self._interface()


def allocate(
    shape: Sequence[int], dtype: str, cuda_index: int | None, stream: Stream | None, *, zeroed: bool = False
) -> Array:
    if any(abs(extent) >> 63 for extent in shape):
        raise ValueError(f"shape must have extents from 0 to 2**63 - 1, but is {tuple(shape)}")
    make = c_interface().nearlight_zeros if zeroed else c_interface().nearlight_empty
    code, bits = _arrays.DLPACK_TYPES[dtype]
    extents, managed = (ctypes.c_int64 * len(shape))(*shape), ctypes.c_void_p()
    handle = None if stream is None else stream.handle
    _library.check(
        make(
            DLDataType(code, bits, 1),
            c_device(cuda_index),
            len(shape),
            extents,
            handle,
            ctypes.byref(managed),
        )
    )
    memory = _Memory(managed, cuda_index, stream)
    return Array._of(memory, memory.address, dtype, shape, _row_major_strides(shape, bits // 8))


class _OwnedArray(_arrays.Array):
    __slots__ = ()
    kind = "nearlight.runtime.Array"
    has_own_stream = True

    def __init__(self, native: Array) -> None:
        self.native, self.address, self.cuda_index = native, native._address, native._memory.cuda_index
        self.shape, self.byte_strides = native.shape, native.strides
        self.dtype, self.itemsize = native.dtype, native.itemsize

    @classmethod
    def checked(cls, operation: str, name: str, native: Any) -> _arrays.Array:
        return cls(native)

    def empty(self, shape: Sequence[int], dtype: str | None = None) -> _arrays.Array:
        return _OwnedArray(allocate(shape, dtype or self.dtype, self.cuda_index, self.native.stream))

    def stream(self) -> int:
        return int(self.native._memory.stream_handle)

    def padded_part(self, offset: int, shape: Sequence[int], step: int) -> Any:
        address, strides = self.address + offset * self.itemsize, (step * self.itemsize, self.itemsize)
        return Array._of(self.native._memory, address, self.dtype, shape, strides)


_arrays.add_kind(_OwnedArray)
