"""What the native module needs to know of each library of arrays. None is imported unless the caller has.

The module's `take` functions give an `Array`, which keeps the caller's array, `native`, alive.
"""

import functools
import importlib
import itertools
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from nearlight import _owned
from nearlight._uncompiled import is_imported

Array = Any
"""The native module's."""

Place = tuple[Sequence[int], Sequence[int], int]
"""A shape, its strides and an offset, in elements."""

KNOWN_DTYPES = tuple(_owned.ITEM_SIZES)

_MOST_CPU_THREADS = 64
_ON_GPU = (2, 13)  # DLPack's CUDA and managed memory


class Description(NamedTuple):
    address: int
    cuda_index: int | None
    dtype: str
    itemsize: int
    shape: Sequence[int]
    byte_strides: Sequence[int]
    is_writable: bool = True
    holds_its_values: bool = True


class Kind:
    """A library's arrays. They are read through `exchange_table` or `capsule_of`, or else `describe`."""

    name: str
    exchange_table: object = None
    capsule_of: Callable[[Any], object] | None = None
    is_torch = False
    is_foreign = False  # known only through DLPack
    has_own_stream = False  # or else its library has a current one

    def describe(self, subject: str, array: Any) -> Description:
        """Or refuses the array, with a message that begins with `subject`."""
        raise NotImplementedError

    def empty(self, like: Any, shape: Sequence[int], dtype: str | None) -> Any:
        """A new row-major array on the same device, usable on `stream`. The dtype defaults to the same."""
        raise NotImplementedError

    def stream(self, array: Any, cuda_index: int) -> int:
        """The `cudaStream_t` that the array is now computed on."""
        return 0

    def part(self, array: Any, shape: Sequence[int], strides: Sequence[int], offset: int) -> Any:
        """A view of a contiguous array with one axis. Everything counts elements."""
        raise NotImplementedError

    def separate_parts(self, array: Any, places: list[Place]) -> list[Any]:
        """Parts of a new array, each of which a change to another leaves valid."""
        return [self.part(array, *place) for place in places]

    def mark_written(self, array: Any) -> None:
        """Tells the library that the array's values have changed."""

    def empty_cache(self) -> None:
        """Gives the driver the memory that the library holds idle on the current GPU."""


@functools.cache
def dtype_name(dtype: Any) -> str:
    return str(getattr(dtype, "name", dtype)).removeprefix("torch.")


def torch_is_tracing() -> bool:
    """Whether torch.jit.trace or make_fx is recording operators, and so would miss the library's work."""
    core = sys.modules["torch"]._C
    if core._len_torch_dispatch_stack() and core._get_dispatch_mode(core._TorchDispatchModeKey.PROXY):
        return True
    return bool(core._is_tracing())


def is_watched(array: object) -> bool:
    """Whether it is a tensor, and the compiler, torch.func or a dispatch mode has to see its use."""
    if not is_imported("torch"):
        return False
    import torch

    if is_imported("torch._dynamo") and torch.compiler.is_compiling():
        return isinstance(array, torch.Tensor)
    if torch._C._are_functorch_transforms_active() or torch._C._len_torch_dispatch_stack():
        return isinstance(array, torch.Tensor)
    return False


class _Torch(Kind):
    name = "torch.Tensor"
    is_torch = True

    def __init__(self) -> None:
        self._torch = torch = sys.modules["torch"]
        self.exchange_table = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
        self.capsule_of = torch.utils.dlpack.to_dlpack
        self.workspace = importlib.import_module("nearlight._memory").workspace
        # Every call asks these, so they are looked up once.
        self._count_modes, self._is_jit_tracing = torch._C._len_torch_dispatch_stack, torch._C._is_tracing
        self._forward_ad, self._count_threads = torch.autograd.forward_ad, torch.get_num_threads

    def begin_call(self, operation: str) -> bool:
        """Whether a tensor that does not require grad may still have a tangent."""
        if (self._count_modes() or self._is_jit_tracing()) and torch_is_tracing():
            raise RuntimeError(f"{operation}: torch.jit.trace and make_fx cannot record this call")
        return bool(self._forward_ad._current_level >= 0)

    def needs_grad(self, array: Any) -> bool:
        if array.requires_grad and self._torch.is_grad_enabled():
            return True
        return self._forward_ad.unpack_dual(array).tangent is not None

    def describe(self, subject: str, array: Any) -> Description:
        if array.layout is not self._torch.strided or array.is_nested or array.is_quantized:
            raise TypeError(f"{subject} must be a dense tensor, not sparse, nested or quantized")
        if not (array.is_cuda or array.is_cpu):
            raise ValueError(f"{subject} must be on the CPU or a CUDA device, but is on {array.device}")
        # Autograd's zeros have no memory, such as the gradient that comes out of `sgn`.
        is_lazy_zero, size = array._is_zerotensor(), array.element_size()
        try:
            address = 0 if is_lazy_zero else array.data_ptr()
            if address in (0, array.storage_offset() * size) and array.numel() > 0 and not is_lazy_zero:
                raise RuntimeError(f"it is a {type(array).__name__} without data")
        except RuntimeError as error:
            raise TypeError(
                f"{subject} has no memory of its own, as under torch.vmap or torch.func: {error}"
            ) from error
        cuda_index, strides = (
            array.get_device() if array.is_cuda else None,
            [step * size for step in array.stride()],
        )
        dtype = dtype_name(array.dtype)
        return Description(address, cuda_index, dtype, size, array.shape, strides, True, not is_lazy_zero)

    def plain_copy(self, array: Any) -> Any:
        return array.clone()

    def empty(self, like: Any, shape: Sequence[int], dtype: str | None) -> Any:
        extents: Sequence[Any] = shape or [()]  # PyTorch reads separate numbers faster than a tuple
        if dtype is None:
            return like.new_empty(*extents)
        return like.new_empty(*extents, dtype=getattr(self._torch, dtype))

    def stream(self, array: Any, cuda_index: int) -> int:
        # The public function builds a Stream object, which takes microseconds.
        handle: int = self._torch._C._cuda_getCurrentRawStream(cuda_index)
        return handle

    def cpu_threads(self) -> int:
        threads: int = self._count_threads()
        return threads if threads < _MOST_CPU_THREADS else _MOST_CPU_THREADS

    def part(self, array: Any, shape: Sequence[int], strides: Sequence[int], offset: int) -> Any:
        return array.as_strided(shape, strides, array.storage_offset() + offset)

    def separate_parts(self, array: Any, places: list[Place]) -> list[Any]:
        # Autograd then does not know them as views, so each has a version counter of its own.
        with self._torch._C._AutoDispatchBelowADInplaceOrView():
            return list(itertools.starmap(array.as_strided, places))

    def mark_written(self, array: Any) -> None:
        if not array.is_inference():
            self._torch.autograd.graph.increment_version(array)

    def empty_cache(self) -> None:
        if not self._torch.cuda.is_current_stream_capturing():
            self._torch.cuda.empty_cache()


class _NumPy(Kind):
    name = "numpy.ndarray"
    capsule_of: Callable[[Any], object] | None = operator.methodcaller("__dlpack__")

    def _locate(self, array: Any) -> tuple[int, int | None]:
        return array.ctypes.data, None

    def describe(self, subject: str, array: Any) -> Description:
        if array.dtype.hasobject:
            raise TypeError(f"{subject} must hold plain data, but has dtype {array.dtype}")
        is_writable = getattr(array.flags, "writeable", True)  # CuPy has no such flag
        elements = dtype_name(array.dtype), array.itemsize, array.shape, array.strides
        address, cuda_index = self._locate(array)
        return Description(address, cuda_index, *elements, is_writable, array.dtype.isnative)

    def plain_copy(self, array: Any) -> Any:
        return array.astype(array.dtype.newbyteorder("="), order="C")

    def empty(self, like: Any, shape: Sequence[int], dtype: str | None) -> Any:
        return sys.modules["numpy"].empty(shape, dtype or like.dtype)

    def part(self, array: Any, shape: Sequence[int], strides: Sequence[int], offset: int) -> Any:
        size = array.itemsize
        steps = [stride * size for stride in strides]
        return sys.modules["numpy"].ndarray(shape, array.dtype, array, offset * size, steps)


class _Masked(_NumPy):
    capsule_of = None

    def describe(self, subject: str, array: Any) -> Description:
        raise TypeError(f"{subject} must not be a masked array, since its mask would be lost")


class _CuPy(_NumPy):
    name = "cupy.ndarray"
    capsule_of = None  # its `__dlpack__` would order streams, and we run on its own

    def _locate(self, array: Any) -> tuple[int, int | None]:
        return array.data.ptr, array.device.id

    def empty(self, like: Any, shape: Sequence[int], dtype: str | None) -> Any:
        with like.device:
            return sys.modules["cupy"].empty(shape, dtype or like.dtype)

    def stream(self, array: Any, cuda_index: int) -> int:
        return int(sys.modules["cupy"].cuda.get_current_stream(cuda_index).ptr)

    def part(self, array: Any, shape: Sequence[int], strides: Sequence[int], offset: int) -> Any:
        size = array.itemsize
        steps = tuple([stride * size for stride in strides])
        return sys.modules["cupy"].ndarray(shape, array.dtype, array.data + offset * size, steps)

    def empty_cache(self) -> None:
        cupy = sys.modules["cupy"]
        if not cupy.cuda.get_current_stream().is_capturing():
            cupy.get_default_memory_pool().free_all_blocks()


class _Owned(Kind):
    name = "nearlight.runtime.Array"
    has_own_stream = True

    def describe(self, subject: str, array: Any) -> Description:
        place = array._address, array._memory.cuda_index
        return Description(*place, array.dtype, array.itemsize, array.shape, array.strides)

    def empty(self, like: Any, shape: Sequence[int], dtype: str | None) -> Any:
        return _owned.allocate(shape, dtype or like.dtype, like._memory.cuda_index, like.stream)

    def stream(self, array: Any, cuda_index: int) -> int:
        return int(array._memory.stream_handle)

    def part(self, array: Any, shape: Sequence[int], strides: Sequence[int], offset: int) -> Any:
        size = array.itemsize
        return array._view(offset * size, shape, [stride * size for stride in strides])


def _cuda_index(array: Any) -> int | None:
    device, index = array.__dlpack_device__()
    return int(index) if device in _ON_GPU else None


def _capsule_of(array: Any) -> object:
    stream = None if _cuda_index(array) is None else _owned.DL_DEFAULT_STREAM
    try:
        return array.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:  # DLPack's way to find a producer from before 1.0
        return array.__dlpack__(stream=stream)


class _Foreign(Kind):
    """Work runs on the default stream, and results come from Nearlight's pool."""

    is_foreign = True
    capsule_of = staticmethod(_capsule_of)

    def __init__(self, array_type: type) -> None:
        self.name = f"{array_type.__module__}.{array_type.__qualname__}"

    def describe(self, subject: str, array: Any) -> Description:
        raise TypeError(
            f"{subject} must be on the CPU or a CUDA device, and one of {', '.join(KNOWN_DTYPES)}"
        )

    def empty(self, like: Any, shape: Sequence[int], dtype: str | None) -> Any:
        assert dtype is not None  # DLPack tells it only to the native module, which passes it on
        return _owned.allocate(shape, dtype, _cuda_index(like), None)

    def result(self, like: Any, made: _owned.Array) -> Any:
        """Of the same kind, if its library follows the array API."""
        return like.__array_namespace__().from_dlpack(made) if hasattr(like, "__array_namespace__") else made

    def mark_written(self, array: Any) -> None:
        _owned.wait(_cuda_index(array), 0)


_KINDS = {
    "torch.Tensor": _Torch,
    "numpy.ma.MaskedArray": _Masked,
    "numpy.ndarray": _NumPy,
    "cupy.ndarray": _CuPy,
    "nearlight._owned.Array": _Owned,
}


def kind_of(array_type: type) -> Kind | None:
    """The native module asks once for each type."""
    for name, kind in _KINDS.items():
        module, _, type_name = name.rpartition(".")
        if issubclass(array_type, getattr(sys.modules.get(module), type_name, ())):
            return kind()
    return _Foreign(array_type) if hasattr(array_type, "__dlpack__") else None
