import os

import pytest
import torch

import nearlight
from nearlight import _block_calls


def require_gpu():
    """Skips the test without a GPU, or fails it under NEARLIGHT_REQUIRE_GPU=1."""
    if not nearlight.built_with_cuda():
        reason = "Nearlight was built without CUDA"
    elif not torch.cuda.is_available():
        reason = "PyTorch sees no GPU"
    elif torch.cuda.get_device_capability() < (8, 0):
        reason = "the GPU is older than sm_80"
    else:
        return torch.device("cuda", torch.cuda.current_device())
    if os.environ.get("NEARLIGHT_REQUIRE_GPU") == "1":
        pytest.fail(f"a GPU is required: {reason}")
    pytest.skip(f"needs a GPU: {reason}")


@pytest.fixture
def gpu():
    return require_gpu()


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    return torch.device("cpu") if request.param == "cpu" else require_gpu()


@pytest.fixture(autouse=True)
def full_float32(monkeypatch):
    """cuDNN rounds to TF32 by default, which is too coarse to compare with."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture(params=["portable", "cublaslt"])
def gpu_variant(request, gpu):
    _block_calls.force_gpu_variant(request.param)
    yield request.param
    _block_calls.force_gpu_variant(None)
