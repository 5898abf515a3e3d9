"""The ConvNeXt block's C entries, called on PyTorch's tensors and stream."""

import ctypes
import functools
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

from nearlight import _library
from nearlight._torch import current_stream, image_strides, row_major_strides, torch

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
_SAVED = ("normalized", "rstd", "expanded", "global_norm")
_GRADIENTS = tuple(f"grad_{name}" for name in PARAMETERS)
_GRN_WEIGHT, _EXPAND_WEIGHT = PARAMETERS.index("grn_weight"), PARAMETERS.index("expand_weight")

_DL_TYPES = {torch.float32: (2, 32, 1), torch.float16: (2, 16, 1), torch.bfloat16: (4, 16, 1)}
_GELUS = {"erf": 0, "tanh": 1}

Tensors = Sequence[torch.Tensor | None]


class Settings(NamedTuple):
    branch_dtype: torch.dtype
    gelu: str
    norm_eps: float
    grn_eps: float
    precision: str = "accurate"


def _pointers(*names: str) -> list[tuple[str, Any]]:
    return [(name, ctypes.c_void_p) for name in names]


# nearlight.h's structs, with the nested ones written out.
class _ForwardArguments(ctypes.Structure):
    _fields_ = (
        ("struct_size", ctypes.c_size_t),
        *_pointers("x", *PARAMETERS, "sample_scale", "y", *_SAVED),
        ("branch_code", ctypes.c_uint8),
        ("branch_bits", ctypes.c_uint8),
        ("branch_lanes", ctypes.c_uint16),
        ("gelu", ctypes.c_int32),
        ("grn_eps", ctypes.c_float),
        ("norm_eps", ctypes.c_float),
    )


class _BackwardArguments(ctypes.Structure):
    _fields_ = (
        ("struct_size", ctypes.c_size_t),
        *_pointers("grad_y", "x", *PARAMETERS[:-1], *_SAVED, "sample_scale", "grad_x", *_GRADIENTS[:-1]),
        ("gelu", ctypes.c_int32),
        ("grn_eps", ctypes.c_float),
        *_pointers("layer_scale", "grad_layer_scale"),
    )


_FORWARD_TENSORS = ("x", *PARAMETERS, "sample_scale", "y", *_SAVED)
_BACKWARD_TENSORS = ("grad_y", "x", *PARAMETERS, "sample_scale", *_SAVED, "grad_x", *_GRADIENTS)

_gpu_variant: bytes | None = None


def force_gpu_variant(name: str | None) -> None:
    """For tests and benchmarks. None leaves the choice to the library."""
    global _gpu_variant
    _gpu_variant = name.encode() if name else None


def _library_shape(name: str, tensor: torch.Tensor, pixels: torch.Size) -> tuple[int, ...]:
    if name == "expanded" and tensor.dim() == 3 and tensor.shape[1] == pixels.numel():
        return (tensor.shape[0], *pixels, tensor.shape[2])
    # Models keep vectors and matrices with extra axes of size 1, which the library does not want.
    if name.removeprefix("grad_") not in PARAMETERS or name.endswith("dwconv_weight"):
        return tuple(tensor.shape)
    return tuple(extent for extent in tensor.shape if extent != 1)


class _Call:
    """A C call without its addresses. Filling ctypes fields is slow, so each thread keeps its calls."""

    def __init__(
        self, entry: str, names: Sequence[str], tensors: Tensors, settings: Settings, threads: int
    ) -> None:
        operation = f"convnext::{entry}"
        self._arguments = _make_arguments(operation, entry, settings)
        present = [(name, tensor) for name, tensor in zip(names, tensors, strict=False) if tensor is not None]
        self._tensors = (_library.DLTensor * len(present))()  # owns the shapes and strides
        for index, (name, tensor) in enumerate(present):
            self._tensors[index] = _describe(operation, name, tensor, present[0][1].shape[2:])
            setattr(self._arguments, name, ctypes.addressof(self._tensors[index]))
        words = (ctypes.c_uint64 * (ctypes.sizeof(self._tensors) // 8)).from_buffer(self._tensors)
        self._words, self._data = words, slice(None, None, len(words) // len(present))

        self._device = present[0][1].device
        self._gpu = self._device.index if self._device.type == "cuda" else None
        self._options = _library.make_options(operation, settings.precision, threads)
        self._options.variant = None if self._gpu is None else _gpu_variant
        library, size = _library.load(), ctypes.c_size_t()
        given = ctypes.byref(self._arguments), ctypes.byref(self._options)
        _library.check(
            getattr(library, f"nearlight_convnext_{entry}_workspace_bytes")(*given, ctypes.byref(size))
        )
        self._workspace_bytes = size.value
        self._context = _library.Context(None, None, size.value)
        self._run = functools.partial(
            getattr(library, f"nearlight_convnext_{entry}"), *given, ctypes.byref(self._context)
        )

    def __call__(self, tensors: Tensors) -> None:
        self._words[self._data] = [tensor.data_ptr() for tensor in tensors if tensor is not None]
        # The allocator reuses this and any copies only in stream order, so they may be dropped on return.
        workspace = torch.empty(self._workspace_bytes, dtype=torch.uint8, device=self._device)
        self._context.workspace = workspace.data_ptr()
        if self._gpu is not None:
            self._context.stream = current_stream(self._gpu)
        _library.check(self._run())


def _make_arguments(operation: str, entry: str, settings: Settings) -> ctypes.Structure:
    if settings.gelu not in _GELUS:
        raise ValueError(f"{operation}: gelu must be 'erf' or 'tanh', but is {settings.gelu!r}")
    for name, eps in (("norm_eps", settings.norm_eps), ("grn_eps", settings.grn_eps)):
        if ctypes.c_float(eps).value == 0:  # which the C interface takes for its default
            raise ValueError(f"{operation}: {name} must be positive, but is {eps}")
    arguments = _ForwardArguments() if entry == "forward" else _BackwardArguments()
    arguments.struct_size = ctypes.sizeof(arguments)
    arguments.gelu, arguments.grn_eps = _GELUS[settings.gelu], settings.grn_eps
    if entry == "forward":
        arguments.norm_eps = settings.norm_eps
        arguments.branch_code, arguments.branch_bits, arguments.branch_lanes = _dl_type(
            operation, "branch_dtype", settings.branch_dtype
        )
    return arguments


def _dl_type(operation: str, name: str, dtype: torch.dtype) -> tuple[int, int, int]:
    if dtype not in _DL_TYPES:
        given = str(dtype).removeprefix("torch.")
        raise TypeError(f"{operation}: {name} must be float32, bfloat16 or float16, but is {given}")
    return _DL_TYPES[dtype]


def _describe(operation: str, name: str, tensor: torch.Tensor, pixels: torch.Size) -> _library.DLTensor:
    shape = _library_shape(name, tensor, pixels)
    strides = row_major_strides(shape) if tensor.is_contiguous() else image_strides(shape, channels_last=True)
    device = _library.dl_device(tensor.device.index if tensor.is_cuda else None)
    dims = ctypes.c_int64 * len(shape)
    dtype = _dl_type(operation, name, tensor.dtype)
    return _library.DLTensor(None, *device, len(shape), *dtype, dims(*shape), dims(*strides), 0)


class _Calls(threading.local):
    LIMIT = 1024

    def __init__(self) -> None:
        self.known: dict[object, _Call] = {}


_calls = _Calls()


def _launch(
    entry: str,
    names: Sequence[str],
    inputs: Tensors,
    results: Tensors,
    settings: Settings,
    images: Sequence[torch.Tensor],
) -> None:
    """All tensors are dense, and the results' shapes follow from the inputs'."""
    threads = 0 if images[0].is_cuda else torch.get_num_threads()
    key = (
        settings,
        threads,
        _gpu_variant,
        len(results),
        *[image.is_contiguous() for image in images],
        *[None if tensor is None else (tensor.shape, tensor.dtype, tensor.get_device()) for tensor in inputs],
    )
    tensors, known = [*inputs, *results], _calls.known
    if (call := known.get(key)) is None:
        if len(known) >= _Calls.LIMIT:
            known.clear()
        call = known[key] = _Call(entry, names, tensors, settings, threads)
    call(tensors)


def is_dense(image: torch.Tensor) -> bool:
    return image.is_contiguous(memory_format=torch.channels_last) or image.is_contiguous()


def nearest_format(image: torch.Tensor) -> torch.memory_format:
    return torch.channels_last if image.stride(1) == 1 else torch.contiguous_format


def readable(image: torch.Tensor, model: torch.Tensor | None = None) -> torch.Tensor:
    """The image if the library can read it, or else a copy, in the layout of `model` if there is one."""
    if is_dense(image) and image.data_ptr() % _library.ALIGNMENT == 0 and not image.is_neg():
        return image
    if model is None and is_dense(image):
        return image.clone()
    return image.clone(memory_format=nearest_format(image if model is None else model))


def _row_major(tensors: Tensors) -> list[torch.Tensor | None]:
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]


def _empty_image(x: torch.Tensor) -> torch.Tensor:
    return torch.empty_like(x) if is_dense(x) else torch.empty_like(x, memory_format=nearest_format(x))


def check_image(name: str, image: torch.Tensor) -> None:
    if image.dim() != 4:
        raise ValueError(f"convnext: {name} must have shape [B, C, H, W], but has {list(image.shape)}")


def forward_results(
    x: torch.Tensor, parameters: Tensors, branch_dtype: torch.dtype, *, save: bool
) -> list[Any]:
    """Room for y and, for training, x̂, r, Z and g. Without GRN, g is None."""
    if not save:
        return [_empty_image(x)]
    weight = parameters[_EXPAND_WEIGHT]
    assert weight is not None
    (b, _, h, w), k, device = x.shape, weight.shape[0], x.device
    has_grn = parameters[_GRN_WEIGHT] is not None
    return [
        _empty_image(x),
        torch.empty_like(x, dtype=branch_dtype, memory_format=torch.channels_last),
        torch.empty(b, h, w, dtype=torch.float32, device=device),
        # Inductor takes any saved 4-D tensor for an NCHW image, and would transpose Z and transpose it back.
        torch.empty(b, h * w, k, dtype=branch_dtype, device=device),
        torch.empty(b, k, dtype=torch.float32, device=device) if has_grn else None,
    ]


def backward_results(x: torch.Tensor, parameters: Tensors) -> list[Any]:
    """Room for the gradients. Each has its parameter's strides on axes of size 1 too, which DDP compares."""
    return [_empty_image(x), *[None if p is None else torch.empty_like(p) for p in _row_major(parameters)]]


def forward(
    x: torch.Tensor, parameters: Tensors, sample_scale: torch.Tensor | None, settings: Settings, *, save: bool
) -> list[Any]:
    x = readable(x)
    results = forward_results(x, parameters, settings.branch_dtype, save=save)
    _launch(
        "forward", _FORWARD_TENSORS, [x, *_row_major((*parameters, sample_scale))], results, settings, (x,)
    )
    return results


def backward(
    grad_y: torch.Tensor,
    x: torch.Tensor,
    parameters: Tensors,
    sample_scale: torch.Tensor | None,
    saved: Sequence[Any],
    settings: Settings,
) -> list[Any]:
    x = readable(x)
    grad_y, normalized = readable(grad_y, x), readable(saved[0])
    results = backward_results(x, parameters)
    inputs = [grad_y, x, *_row_major((*parameters, sample_scale)), normalized, *_row_major(saved[1:])]
    _launch("backward", _BACKWARD_TENSORS, inputs, results, settings, (x, grad_y, normalized))
    return results
