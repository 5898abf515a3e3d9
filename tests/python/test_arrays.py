import ctypes

import numpy as np
import pytest
import torch

from nearlight import _arrays, _library


def test_a_tensor_is_taken_without_a_copy(device):
    tensor = torch.zeros(4, 6, dtype=torch.complex128, device=device)[1:, ::2].mH
    array = _arrays.take("op", "a", tensor)
    assert (array.address, array.shape, array.strides) == (tensor.data_ptr(), (3, 3), (2, 6))
    assert (array.dtype, array.device, array.conjugated) == ("complex128", str(device), True)
    result = array.empty((10,), "float64")
    assert (result.native.device, result.native.dtype) == (device, torch.float64)
    assert result.part(4, (2, 3)).data_ptr() == result.address + 32


def test_a_numpy_array_becomes_a_dltensor():
    values = np.zeros((4, 6), np.float32)[::-1, 1::2]
    memory = _arrays.take("op", "a", values).dltensor()
    tensor = ctypes.cast(memory, ctypes.POINTER(_library.DLTensor)).contents
    assert (tensor.data, tensor.shape[:2], tensor.strides[:2]) == (values.ctypes.data, [4, 3], [-6, 2])
    assert (tensor.ndim, tensor.dtype_code, tensor.dtype_bits, tensor.dtype_lanes) == (2, 2, 32, 1)


@pytest.mark.parametrize(
    "values",
    [
        np.arange(3, dtype=">f8"),
        np.array([(9, 0), (9, 1), (9, 2)], dtype="u1,f8")["f1"],
        torch.tensor([0, -1j, -2j], dtype=torch.complex128).conj().imag,
    ],
    ids=["big-endian", "packed field", "lazily negated"],
)
def test_what_strides_cannot_describe_is_copied(values):
    array = _arrays.take("op", "a", values)
    read = [ctypes.c_double.from_address(array.address + 8 * i * array.strides[0]).value for i in range(3)]
    assert read == [0, 1, 2]


def test_both_directions_of_autograd_are_noticed():
    leaf = torch.zeros(2, requires_grad=True)
    assert _arrays.take("op", "a", leaf).needs_grad
    with torch.no_grad():
        assert not _arrays.take("op", "a", leaf).needs_grad
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(torch.zeros(2), torch.ones(2))
        assert _arrays.take("op", "a", dual).needs_grad


@pytest.mark.parametrize(
    ("value", "error", "text"),
    [
        ([1.0], TypeError, "op: a must be a PyTorch, NumPy or CuPy array, but is list"),
        (np.zeros(2, np.int32), TypeError, "must be one of float32, float64, but is int32"),
        (np.array([None]), TypeError, "must hold plain data"),
        (np.ma.zeros(2), TypeError, "masked"),
        (torch.eye(2).to_sparse(), TypeError, "dense"),
        (torch.eye(2, device="meta"), ValueError, "but is on meta"),
    ],
)
def test_refusals_name_the_cause(value, error, text):
    with pytest.raises(error, match=text):
        _arrays.take("op", "a", value, ("float32", "float64"))


def test_arguments_must_be_alike():
    a, b = _arrays.take("op", "a", np.zeros(1)), _arrays.take("op", "b", torch.zeros(1))
    with pytest.raises(TypeError, match=r"op: b must be a numpy\.ndarray like a, but is a torch\.Tensor"):
        _arrays.require_alike("op", "b", b, "a", a)
