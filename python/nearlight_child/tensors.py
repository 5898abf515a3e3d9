"""Between the harness's descriptions of arguments and PyTorch's tensors."""

import ctypes
from typing import Any

import torch
from torch.utils.dlpack import from_dlpack

Spec = dict[str, Any]


class VerdictError(Exception):
    """Ends the case with a verdict other than a plain error."""

    def __init__(self, verdict: str, cause: str) -> None:
        super().__init__(cause)
        self.verdict = verdict


class _ManagedBytes(ctypes.Structure):
    """DLPack's DLManagedTensor for a row of bytes, followed by its one extent."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("dtype", ctypes.c_uint8 * 2),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.c_void_p),
        ("strides", ctypes.c_void_p),
        ("byte_offset", ctypes.c_uint64),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("extent", ctypes.c_int64),
    )


_libc = ctypes.CDLL(None)
_calloc = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)(("calloc", _libc))
_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
_CAPSULE_NAME = b"dltensor"


def _bytes_at(address: int, count: int, device: torch.device) -> torch.Tensor:
    start = _calloc(1, ctypes.sizeof(_ManagedBytes))
    managed = _ManagedBytes.from_address(start)
    managed.data, managed.ndim, managed.lanes, managed.extent = address, 1, 1, count
    managed.device[:] = (2, device.index) if device.type == "cuda" else (1, 0)
    managed.dtype[:] = (1, 8)
    managed.shape = start + _ManagedBytes.extent.offset
    managed.deleter = ctypes.cast(_libc.free, ctypes.c_void_p).value
    return from_dlpack(_new_capsule(start, _CAPSULE_NAME, None))


def dtype_of(spec: Spec) -> torch.dtype:
    dtype = getattr(torch, spec["dtype"], None)
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"{spec['name']}: PyTorch {torch.__version__} does not support {spec['dtype']}")
    return dtype


def scalar_of(spec: Spec) -> float | int | bool:
    value = float(spec["value"])
    return {"int64": int, "bool": bool}.get(spec["dtype"], float)(value)  # type: ignore[no-any-return]


def borrow(spec: Spec, device: torch.device) -> Any:
    """A tensor in the harness's memory, or a scalar."""
    if "value" in spec:
        return scalar_of(spec)
    if spec["bytes"] == 0:
        return torch.empty_strided(spec["shape"], spec["strides"], dtype=dtype_of(spec), device=device)
    row = _bytes_at(int(spec["address"]), spec["bytes"], device).view(dtype_of(spec))
    return row.as_strided(spec["shape"], spec["strides"]).detach()


def describe(name: str, value: Any) -> Spec:
    """The caller keeps `value` alive for as long as the harness uses its address."""
    if isinstance(value, torch.Tensor):
        return {
            "name": name,
            "dtype": str(value.dtype).removeprefix("torch."),
            "shape": list(value.shape),
            "strides": list(value.stride()),
            "address": str(value.data_ptr()),
        }
    for kind, dtype in ((bool, "bool"), (int, "int64"), (float, "float64")):
        if isinstance(value, kind):
            if kind is int and abs(value) >= 2**53:
                raise TypeError(f"{name}: a whole number of 2^53 or more is not supported")
            return {"name": name, "dtype": dtype, "value": repr(float(value))}
    raise TypeError(f"{name}: an input of type {type(value).__name__} is not supported")


def plain(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """With its values in memory as they read."""
    return tensor.detach().to(device).resolve_conj().resolve_neg()


def has_strides(tensor: torch.Tensor, strides: list[int]) -> bool:
    return all(n <= 1 or a == b for n, a, b in zip(tensor.shape, tensor.stride(), strides, strict=True))


def laid_out(tensor: torch.Tensor, strides: list[int], device: torch.device) -> torch.Tensor:
    """A copy with these strides."""
    return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=device).copy_(
        tensor.detach()
    )


def row_major(shape: torch.Size) -> list[int]:
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * max(shape[axis], 1)
    return strides


def as_list(returned: Any, outputs: list[Spec]) -> list[Any]:
    """What a function returned, in the order of the task's outputs."""
    names = [spec["name"] for spec in outputs]
    if isinstance(returned, dict):
        if missing := [name for name in names if name not in returned]:
            raise TypeError(f"the returned dict lacks {', '.join(missing)}")
        return [returned[name] for name in names]
    values = list(returned) if isinstance(returned, tuple | list) else [returned]
    if len(values) != len(names):
        raise TypeError(f"expected {len(names)} results ({', '.join(names)}), but {len(values)} came")
    return values
