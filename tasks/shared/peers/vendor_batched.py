"""The batched routines of cuSOLVER and cuBLAS that PyTorch calls only at some sizes, or never, in float64.

They overwrite their input and are column-major, so each function copies. On the CPU it is PyTorch's.
"""

import ctypes
import functools
from ctypes import byref, c_int64, c_size_t, c_void_p
from typing import Any

import torch
from torch import Tensor

WITH_VECTORS, LOWER, TRANSPOSED, FLOAT64 = 1, 0, 1, 1


@functools.cache
def _library(name: str) -> ctypes.CDLL:
    """PyTorch's own copy. cuSOLVER's major version is one under the toolkit's."""
    torch.linalg.cholesky_ex(torch.ones(1, 1, device="cuda"))  # which loads it
    major = int(str(torch.version.cuda).split(".")[0])
    return ctypes.CDLL(f"lib{name}.so.{major - (name == 'cusolver')}")


def _call(routine: str, *arguments: Any) -> None:
    function = getattr(_library("cublas" if routine.startswith("cublas") else "cusolver"), routine)
    if status := function(
        *(c_void_p(each.data_ptr()) if isinstance(each, Tensor) else each for each in arguments)
    ):
        raise RuntimeError(f"{routine} failed with status {status}")


@functools.cache
def _made_by(routine: str) -> c_void_p:
    handle = c_void_p()
    _call(routine, byref(handle))
    return handle


def _solver() -> c_void_p:
    _call(
        "cusolverDnSetStream", _made_by("cusolverDnCreate"), c_void_p(torch.cuda.current_stream().cuda_stream)
    )
    return _made_by("cusolverDnCreate")


def _room_for_eigh(a: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return a.clone(), a.new_empty(a.shape[:2]), a.new_empty(len(a), dtype=torch.int32)


def syev_batched(a: Tensor) -> tuple[Tensor, Tensor]:
    """The vectors are a column-major view."""
    if not a.is_cuda:
        return torch.linalg.eigh(a)  # type: ignore[no-any-return]
    vectors, values, info = _room_for_eigh(a)
    size, count, on_device, on_host = c_int64(a.shape[1]), c_int64(len(a)), c_size_t(), c_size_t()
    head = _solver(), _made_by("cusolverDnCreateParams"), WITH_VECTORS, LOWER, size
    problem = *head, FLOAT64, vectors, size, FLOAT64, values, FLOAT64
    _call("cusolverDnXsyevBatched_bufferSize", *problem, byref(on_device), byref(on_host), count)
    work, host_work = (
        a.new_empty(on_device.value, dtype=torch.uint8),
        ctypes.create_string_buffer(on_host.value),
    )
    _call("cusolverDnXsyevBatched", *problem, work, on_device, host_work, on_host, info, count)
    return values, vectors.mT


def syevj_batched(a: Tensor) -> tuple[Tensor, Tensor]:
    if not a.is_cuda:
        return torch.linalg.eigh(a)  # type: ignore[no-any-return]
    count, size, _ = a.shape
    if size > 32:
        raise NotImplementedError("over 32 × 32, XsyevBatched is the faster one")
    vectors, values, info = _room_for_eigh(a)
    problem = _solver(), WITH_VECTORS, LOWER, size, vectors, size, values
    length, settings = ctypes.c_int(), _made_by("cusolverDnCreateSyevjInfo")
    _call("cusolverDnDsyevjBatched_bufferSize", *problem, byref(length), settings, count)
    _call("cusolverDnDsyevjBatched", *problem, a.new_empty(length.value), length, info, settings, count)
    return values, vectors.mT


def _addresses(batch: Tensor) -> Tensor:
    start = batch.data_ptr()
    return torch.arange(start, start + batch.nbytes, batch[0].nbytes, device=batch.device)


def getrf_and_getrs(a: Tensor, b: Tensor) -> Tensor:
    """It factorizes Aᵀ, which is A as it lies."""
    if not a.is_cuda:
        return torch.linalg.solve(a, b)  # type: ignore[no-any-return]
    count, size, sides = b.shape
    factors, x = a.clone(), b.mT.clone(memory_format=torch.contiguous_format)
    pivots, info = (a.new_empty(count, length, dtype=torch.int32) for length in (size, 1))
    handle = c_void_p(torch.cuda.current_blas_handle())  # type: ignore[no-untyped-call]
    lu = _addresses(factors), size, pivots
    _call("cublasDgetrfBatched", handle, size, *lu, info, count)
    _call(
        "cublasDgetrsBatched",
        handle,
        TRANSPOSED,
        size,
        sides,
        *lu,
        _addresses(x),
        size,
        byref(ctypes.c_int()),
        count,
    )
    return x.mT
