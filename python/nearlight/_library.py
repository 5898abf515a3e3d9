"""libnearlight.so and its C interface (nearlight.h), through ctypes."""

import array
import ctypes
import functools
import operator
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

ALIGNMENT = 16
"""The strictest alignment, in bytes, that the library asks of a tensor."""

Geometry = tuple[tuple[int, ...], tuple[int, ...]]
"""A shape and its strides."""

_PRECISIONS = {"accurate": 0, "fast": 1}
_EXCEPTIONS: dict[int, type[Exception]] = {1: ValueError, 3: MemoryError}
_DL_CPU, _DL_CUDA, _DL_FLOAT = 1, 2, 2


class Context(ctypes.Structure):
    _fields_ = (
        ("stream", ctypes.c_void_p),
        ("workspace", ctypes.c_void_p),
        ("workspace_bytes", ctypes.c_size_t),
    )


class Options(ctypes.Structure):
    _fields_ = (
        ("struct_size", ctypes.c_size_t),
        ("precision", ctypes.c_int32),
        ("cpu_threads", ctypes.c_int32),
        ("variant", ctypes.c_char_p),
    )


class DLDevice(ctypes.Structure):
    _fields_ = (("device_type", ctypes.c_int32), ("device_id", ctypes.c_int32))


class DLDataType(ctypes.Structure):
    _fields_ = (("code", ctypes.c_uint8), ("bits", ctypes.c_uint8), ("lanes", ctypes.c_uint16))


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("dtype_code", ctypes.c_uint8),
        ("dtype_bits", ctypes.c_uint8),
        ("dtype_lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


def dl_device(cuda_index: int | None) -> tuple[int, int]:
    return (_DL_CPU, 0) if cuda_index is None else (_DL_CUDA, cuda_index)


class TensorArray:
    """An array of float32 DLTensors without their addresses. Filling ctypes fields is slow, so it is kept."""

    _WORDS_PER_TENSOR = ctypes.sizeof(DLTensor) // 8

    def __init__(self, geometry: Sequence[Geometry], cuda_index: int | None) -> None:
        self.geometry = tuple(geometry)
        device = dl_device(cuda_index)
        self._tensors = (DLTensor * len(geometry))()  # owns the shapes and strides
        for index, (shape, strides) in enumerate(geometry):
            dims = ctypes.c_int64 * len(shape)
            self._tensors[index] = DLTensor(
                None, *device, len(shape), _DL_FLOAT, 32, 1, dims(*shape), dims(*strides), 0
            )
        self._words = array.array("Q", bytes(self._tensors))

    def at(self, addresses: Sequence[int]) -> bytes:
        """A `const DLTensor*` argument with these data pointers, valid while this object lives."""
        words = self._words[:]
        words[:: self._WORDS_PER_TENSOR] = array.array("Q", addresses)
        return words.tobytes()

    def without_data(self) -> bytes:
        return self._words.tobytes()


def all_aligned(addresses: Sequence[int]) -> bool:
    return functools.reduce(operator.or_, addresses) % ALIGNMENT == 0


def library_path() -> Path:
    """Where libnearlight.so is: in the package, or where NEARLIGHT_LIBRARY says, for a build tree."""
    if override := os.environ.get("NEARLIGHT_LIBRARY"):
        if not Path(override).is_file():
            raise ImportError(f"NEARLIGHT_LIBRARY is {override!r}, which is not a file")
        return Path(override).absolute()
    # An editable install spreads the package over two folders.
    import nearlight

    for folder in nearlight.__path__:
        if (bundled := Path(folder, "lib", "libnearlight.so")).is_file():
            return bundled.absolute()
    raise ImportError(
        f"{Path(__file__).parent} holds no lib/libnearlight.so; install the package with `pip install .`, "
        "or set NEARLIGHT_LIBRARY to build/lib/libnearlight.so"
    )


def _declare(library: ctypes.CDLL) -> None:
    sol_arguments: list[Any] = [
        ctypes.c_void_p,
        ctypes.c_double,
        ctypes.c_double,
        ctypes.c_void_p,
        ctypes.POINTER(Options),
    ]
    library.nearlight_last_error.restype = ctypes.c_char_p
    library.nearlight_version.restype = ctypes.c_char_p
    library.nearlight_sol_convnextv2_backward.argtypes = [*sol_arguments, ctypes.POINTER(Context)]
    library.nearlight_sol_convnextv2_backward_workspace_bytes.argtypes = [
        *sol_arguments,
        ctypes.POINTER(ctypes.c_size_t),
    ]


def warn_if_gpu_is_unusable(library: ctypes.CDLL) -> None:
    if not library.nearlight_built_with_cuda() and library.nearlight_machine_has_nvidia_gpu():
        warnings.warn(
            "Nearlight was built WITHOUT CUDA, although this machine has an NVIDIA GPU, so it runs on the "
            "CPU only. Install the CUDA toolkit (12.0 or later), put nvcc on PATH, and install it again "
            "with `pip install --force-reinstall --no-cache-dir`.",
            RuntimeWarning,
            stacklevel=3,
        )


@functools.cache
def load() -> ctypes.CDLL:
    path = library_path()
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise ImportError(f"cannot load {path}: {error}") from error
    _declare(library)
    warn_if_gpu_is_unusable(library)
    return library


def check(status: int) -> None:
    """Raises the exception that goes with a C function's status, if any."""
    if status != 0:
        raise _EXCEPTIONS.get(status, RuntimeError)(load().nearlight_last_error().decode(errors="replace"))


def version() -> str:
    return str(load().nearlight_version().decode())


def built_with_cuda() -> bool:
    """Whether this installation holds the CUDA back end."""
    return bool(load().nearlight_built_with_cuda())


def make_options(operation: str, precision: str, cpu_threads: int) -> Options:
    if precision not in _PRECISIONS:
        known = " or ".join(map(repr, _PRECISIONS))
        raise ValueError(f"{operation}: precision must be {known}, but is {precision!r}")
    return Options(ctypes.sizeof(Options), _PRECISIONS[precision], cpu_threads, None)


def sol_convnextv2_backward_workspace_bytes(
    inputs: TensorArray, gradients: TensorArray, options: Options
) -> int:
    size = ctypes.c_size_t()
    query = load().nearlight_sol_convnextv2_backward_workspace_bytes
    # The size does not depend on the two scalars.
    check(query(inputs.without_data(), 0.5, 1e-6, gradients.without_data(), options, size))
    return size.value
