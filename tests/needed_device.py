"""A test that lacks its GPU is skipped, or fails under NEARLIGHT_REQUIRE_GPU=1."""

import functools
import os

import pytest
from built_command import run_command


def give_up_without_gpu(reason):
    if os.environ.get("NEARLIGHT_REQUIRE_GPU") == "1":
        pytest.fail(f"a GPU is required: {reason}")
    pytest.skip(f"needs a GPU: {reason}")


@functools.cache
def _why_no_gpu():
    refusal = run_command("bench", "convnext-backward", "--device", "cuda", "--case", "0").stderr
    return refusal if "cannot use cuda" in refusal else ""


def require(device):
    """For tests of the command, which need no GPU in PyTorch."""
    if device == "cuda" and _why_no_gpu():
        give_up_without_gpu(_why_no_gpu())
