"""PyTorch's, NumPy's and CuPy's arrays behind one face. None of them is imported unless the caller has."""

import abc
import ctypes
import functools
import importlib
import math
import struct
import sys
from collections.abc import Sequence
from typing import Any, ClassVar

from nearlight._library import DLTensor, dl_device

DLPACK_TYPES = {
    "float16": (2, 16),
    "bfloat16": (4, 16),
    "float32": (2, 32),
    "float64": (2, 64),
    "complex64": (5, 64),
    "complex128": (5, 128),
    "int8": (0, 8),
    "int16": (0, 16),
    "int32": (0, 32),
    "int64": (0, 64),
    "uint8": (1, 8),
    "bool": (6, 8),
}
"""DLPack's code and bits for each dtype that the library knows."""

KNOWN_DTYPES = tuple(DLPACK_TYPES)

_MOST_CPU_THREADS = 64


def device_name(cuda_index: int | None) -> str:
    return "cpu" if cuda_index is None else f"cuda:{cuda_index}"


@functools.cache
def _dltensor_layout(rank: int) -> tuple[struct.Struct, Any]:
    layout = struct.Struct(f"=QiiiBBHQQQ{2 * rank}q")
    return layout, ctypes.c_uint64 * (layout.size // 8)


def dltensor(
    address: int, cuda_index: int | None, dtype: str, shape: Sequence[int], strides: Sequence[int]
) -> Any:
    """A `const DLTensor*` argument that holds its own shape and strides. `ctypes.addressof` takes it too."""
    rank = len(shape)
    layout, memory_type = _dltensor_layout(rank)
    memory = memory_type()
    dims = ctypes.addressof(memory) + ctypes.sizeof(DLTensor)
    header = (address, *dl_device(cuda_index), rank, *DLPACK_TYPES[dtype], 1, dims, dims + 8 * rank, 0)
    layout.pack_into(memory, 0, *header, *shape, *strides)
    return memory


class Array(abc.ABC):
    """A caller's array, or a result for the caller. It keeps `native`, and so the memory, alive."""

    __slots__ = ("address", "byte_strides", "cuda_index", "dtype", "itemsize", "native", "shape")

    kind: ClassVar[str]  # the type's full name
    has_own_stream: ClassVar[bool] = False  # or else its library has a current one
    native: Any
    address: int
    shape: tuple[int, ...]
    byte_strides: tuple[int, ...]
    dtype: str  # as in "float64"
    itemsize: int
    cuda_index: int | None  # None on the CPU

    @abc.abstractmethod
    def __init__(self, native: Any) -> None: ...

    @classmethod
    @abc.abstractmethod
    def checked(cls, operation: str, name: str, native: Any) -> "Array":
        """Refuses an array whose values are not simply its memory."""

    @abc.abstractmethod
    def empty(self, shape: Sequence[int], dtype: str | None = None) -> "Array":
        """A new row-major array of this kind and device, usable on `stream()`. The dtype defaults to ours."""

    @abc.abstractmethod
    def stream(self) -> int:
        """The `cudaStream_t` that this kind of array is now computed on; 0 on the CPU."""

    def part(self, offset: int, shape: Sequence[int]) -> Any:
        """Of an array with one axis: a native row-major view of the elements from `offset` on."""
        return self.native[offset : offset + math.prod(shape)].reshape(shape)

    @abc.abstractmethod
    def padded_part(self, offset: int, shape: Sequence[int], step: int) -> Any:
        """The same for a matrix whose rows are `step` elements apart."""

    def readable(self) -> "Array":
        """Itself, or a copy in the rare case that strides and a conjugation cannot describe its values."""
        return self

    @property
    def strides(self) -> tuple[int, ...]:
        """In elements."""
        return tuple([stride // self.itemsize for stride in self.byte_strides])

    @property
    def device(self) -> str:
        return device_name(self.cuda_index)

    @property
    def conjugated(self) -> bool:
        """Whether the values are the conjugates of the memory."""
        return False

    @property
    def needs_grad(self) -> bool:
        """Whether autograd, in either direction, expects to see what is done with it."""
        return False

    @property
    def cpu_threads(self) -> int:
        """For `nearlight_options`."""
        return 0

    @property
    def writable(self) -> bool:
        return True

    def mark_written(self) -> None:  # noqa: B027
        """Tells the array's library that its values have changed."""

    def dltensor(self) -> Any:
        return dltensor(self.address, self.cuda_index, self.dtype, self.shape, self.strides)


@functools.cache
def _dtype_name(dtype: Any) -> str:
    return str(getattr(dtype, "name", dtype)).removeprefix("torch.")


def torch_is_tracing() -> bool:
    """Whether torch.jit.trace or make_fx is recording operators, and so would miss the library's work."""
    core = sys.modules["torch"]._C
    if core._len_torch_dispatch_stack() and core._get_dispatch_mode(core._TorchDispatchModeKey.PROXY):
        return True
    return bool(core._is_tracing())


class TorchArray(Array):
    __slots__ = ()
    kind = "torch.Tensor"

    def __init__(self, native: Any) -> None:
        self.native = native
        self.address = native.data_ptr()
        self.shape = tuple(native.shape)
        self.dtype = _dtype_name(native.dtype)
        self.itemsize = itemsize = native.element_size()
        self.byte_strides = tuple([stride * itemsize for stride in native.stride()])
        self.cuda_index = native.get_device() if native.is_cuda else None

    @classmethod
    def checked(cls, operation: str, name: str, native: Any) -> Array:
        if native.layout is not sys.modules["torch"].strided or native.is_nested or native.is_quantized:
            raise TypeError(f"{operation}: {name} must be a dense tensor, not sparse, nested or quantized")
        if not (native.is_cuda or native.is_cpu):
            raise ValueError(
                f"{operation}: {name} must be on the CPU or a CUDA device, but is on {native.device}"
            )
        if torch_is_tracing():
            raise RuntimeError(f"{operation}: torch.jit.trace and make_fx cannot record this call")
        try:
            array = cls(native)
            if array.address == 0 and native.numel() > 0 and not native._is_zerotensor():
                raise RuntimeError(f"it is a {type(native).__name__} without data")
        except RuntimeError as error:
            raise TypeError(
                f"{operation}: {name} has no memory of its own, as under torch.vmap or torch.func: {error}"
            ) from error
        return array

    def empty(self, shape: Sequence[int], dtype: str | None = None) -> Array:
        torch = sys.modules["torch"]
        chosen = self.native.dtype if dtype is None else getattr(torch, dtype)
        return TorchArray(torch.empty(shape, dtype=chosen, device=self.native.device))

    def stream(self) -> int:
        return 0 if self.cuda_index is None else int(_torch_front().current_stream(self.cuda_index))

    def part(self, offset: int, shape: Sequence[int]) -> Any:
        strides = _torch_front().row_major_strides(shape)
        return self.native.as_strided(shape, strides, self.native.storage_offset() + offset)

    def padded_part(self, offset: int, shape: Sequence[int], step: int) -> Any:
        return self.native.as_strided(shape, (step, 1), self.native.storage_offset() + offset)

    def readable(self) -> Array:
        # Autograd's zeros have no memory, such as the gradient that comes out of `sgn`.
        is_lazy_zero = self.address == 0 and self.native._is_zerotensor()
        if is_lazy_zero or self.native.is_neg() or self.address % self.itemsize:
            return TorchArray(self.native.clone())
        return self

    @property
    def conjugated(self) -> bool:
        return bool(self.native.is_conj())

    @property
    def needs_grad(self) -> bool:
        torch = sys.modules["torch"]
        if self.native.requires_grad and torch.is_grad_enabled():
            return True
        return torch.autograd.forward_ad.unpack_dual(self.native).tangent is not None

    @property
    def cpu_threads(self) -> int:
        return min(int(sys.modules["torch"].get_num_threads()), _MOST_CPU_THREADS)

    def mark_written(self) -> None:
        if not self.native.is_inference():
            sys.modules["torch"].autograd.graph.increment_version(self.native)


@functools.cache
def _torch_front() -> Any:
    from nearlight import _torch

    return _torch


class NumPyArray(Array):
    __slots__ = ()
    kind = "numpy.ndarray"

    def __init__(self, native: Any) -> None:
        self.native = native
        self.address, self.cuda_index = self._locate(native)
        self.shape = native.shape
        self.byte_strides = native.strides
        self.dtype = _dtype_name(native.dtype)
        self.itemsize = native.itemsize

    @staticmethod
    def _locate(native: Any) -> tuple[int, int | None]:
        return native.ctypes.data, None

    @classmethod
    def checked(cls, operation: str, name: str, native: Any) -> Array:
        if native.dtype.hasobject:
            raise TypeError(f"{operation}: {name} must hold plain data, but has dtype {native.dtype}")
        if isinstance(native, getattr(sys.modules.get("numpy.ma"), "MaskedArray", ())):
            raise TypeError(f"{operation}: {name} must not be a masked array, since its mask would be lost")
        return cls(native)

    def empty(self, shape: Sequence[int], dtype: str | None = None) -> Array:
        return NumPyArray(sys.modules["numpy"].empty(shape, dtype or self.native.dtype))

    def stream(self) -> int:
        return 0

    def padded_part(self, offset: int, shape: Sequence[int], step: int) -> Any:
        tricks = importlib.import_module(f"{self.kind.partition('.')[0]}.lib.stride_tricks")
        return tricks.as_strided(self.native[offset:], shape, (step * self.itemsize, self.itemsize))

    @property
    def writable(self) -> bool:
        return bool(getattr(self.native.flags, "writeable", True))  # CuPy has no such flag

    def readable(self) -> Array:
        whole_elements = math.gcd(self.address, *self.byte_strides) % max(self.itemsize, 1) == 0
        if whole_elements and self.native.dtype.isnative:
            return self
        return type(self)(self.native.astype(self.native.dtype.newbyteorder("="), order="C"))


class CuPyArray(NumPyArray):
    __slots__ = ()
    kind = "cupy.ndarray"

    @staticmethod
    def _locate(native: Any) -> tuple[int, int | None]:
        return native.data.ptr, native.device.id

    def empty(self, shape: Sequence[int], dtype: str | None = None) -> Array:
        cupy = sys.modules["cupy"]
        with cupy.cuda.Device(self.cuda_index):
            return CuPyArray(cupy.empty(tuple(shape), dtype or self.native.dtype))

    def stream(self) -> int:
        return int(sys.modules["cupy"].cuda.get_current_stream(self.cuda_index).ptr)


_KINDS: list[type[Array]] = [TorchArray, NumPyArray, CuPyArray]


def add_kind(kind: type[Array]) -> None:
    _KINDS.append(kind)


def _kind_of(value: object) -> type[Array] | None:
    for kind in _KINDS:
        module, _, type_name = kind.kind.rpartition(".")
        if isinstance(value, getattr(sys.modules.get(module), type_name, ())):
            return kind
    return None


def is_array(value: object) -> bool:
    return _kind_of(value) is not None


def take_raw(operation: str, name: str, value: object) -> Array:
    """The array's memory as it is, for an operation that only moves bytes."""
    kind = _kind_of(value)
    if kind is None:
        raise TypeError(
            f"{operation}: {name} must be a PyTorch, NumPy or CuPy array, but is {type(value).__name__}"
        )
    return kind.checked(operation, name, value)


def take(operation: str, name: str, value: object, dtypes: Sequence[str] = KNOWN_DTYPES) -> Array:
    """An argument of one of these dtypes, without a copy. The caller heeds `conjugated` and `needs_grad`."""
    array = take_raw(operation, name, value)
    if array.dtype not in dtypes:
        raise TypeError(f"{operation}: {name} must be one of {', '.join(dtypes)}, but is {array.dtype}")
    return array.readable()


def _take_without_grad(operation: str, name: str, value: object, dtypes: Sequence[str]) -> Array:
    array = take(operation, name, value, dtypes)
    if array.needs_grad:
        raise ValueError(
            f"{operation}: {name} requires grad, but {operation} has no gradient; detach it first"
        )
    return array


def take_source(operation: str, name: str, value: object, dtypes: Sequence[str] = KNOWN_DTYPES) -> Array:
    """For an operation without a gradient: an argument whose memory holds its values."""
    array = _take_without_grad(operation, name, value, dtypes)
    return take(operation, name, array.native.resolve_conj(), dtypes) if array.conjugated else array


def take_destination(operation: str, name: str, value: object, dtypes: Sequence[str] = KNOWN_DTYPES) -> Array:
    """The same for an argument that is written, which no copy can stand in for."""
    array = _take_without_grad(operation, name, value, dtypes)
    if not array.writable:
        raise ValueError(f"{operation}: {name} must be writable")
    if array.native is not value or array.conjugated:
        raise ValueError(
            f"{operation}: {name} must not be a conjugated, negated, byte-swapped or misaligned view"
        )
    return array


def require_alike(
    operation: str, name: str, array: Array, leader_name: str, leader: Array, *, any_dtype: bool = False
) -> None:
    """Raises unless both are of one kind and dtype, and on one device."""
    if array.kind != leader.kind:
        raise TypeError(
            f"{operation}: {name} must be a {leader.kind} like {leader_name}, but is a {array.kind}"
        )
    if array.dtype != leader.dtype and not any_dtype:
        raise TypeError(
            f"{operation}: {name} must be {leader.dtype} like {leader_name}, but is {array.dtype}"
        )
    if array.cuda_index != leader.cuda_index:
        raise ValueError(
            f"{operation}: {name} must be on {leader.device} like {leader_name}, but is on {array.device}"
        )
    if array.has_own_stream and array.stream() != leader.stream():
        raise ValueError(f"{operation}: {name} must belong to the same stream as {leader_name}")
