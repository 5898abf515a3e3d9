"""What a spare process loads while it waits: PyTorch's commonest kernels, and Triton's driver."""

import contextlib
from typing import Any

import torch


def _launch_a_triton_kernel(target: torch.Tensor) -> None:
    import triton  # type: ignore[import-untyped]
    import triton.language as tl  # type: ignore[import-untyped]

    @triton.jit  # type: ignore[untyped-decorator]
    def clear(pointer: Any) -> None:
        tl.store(pointer, 0)

    clear[(1,)](target)


def run() -> None:
    """A child wants a function."""


if torch.cuda.is_initialized():
    values = torch.ones(8, 8, dtype=torch.bfloat16, device="cuda").float()
    ((values + values) * values).square().mean(-1).rsqrt().sum()
    with contextlib.suppress(Exception):  # a solution that needs Triton will meet the fault itself
        _launch_a_triton_kernel(values)
    del values
