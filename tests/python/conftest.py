import os

import pytest
import torch
from needed_device import give_up_without_gpu

import nearlight
from nearlight._block import calls

# JAX would take three quarters of the GPU for good.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def require_gpu():
    if not nearlight.built_with_cuda():
        reason = "Nearlight was built without CUDA"
    elif not torch.cuda.is_available():
        reason = "PyTorch sees no GPU"
    elif torch.cuda.get_device_capability() < (8, 0):
        reason = "the GPU is older than sm_80"
    else:
        return torch.device("cuda", torch.cuda.current_device())
    give_up_without_gpu(reason)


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


@pytest.fixture
def set_tf32():
    yield lambda is_on: torch.set_float32_matmul_precision("high" if is_on else "highest")
    torch.set_float32_matmul_precision("highest")


@pytest.fixture(autouse=True)
def small_cache():
    """The workers of a parallel run share one GPU, and each would keep as much as its largest test took."""
    yield
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 1 << 30:
        torch.cuda.empty_cache()


@pytest.fixture(params=["portable", "cublaslt"])
def gpu_variant(request, gpu):
    calls.force_gpu_variant(request.param)
    yield request.param
    calls.force_gpu_variant(None)
