"""Which of PyTorch's settings let a float32 branch round its operands."""

import types

from nearlight._torch import torch
from nearlight._uncompiled import constant_when_compiled

_HAS_FP32_PRECISION = hasattr(torch._C, "_get_fp32_precision_getter")


@constant_when_compiled
def _products_may_round() -> bool:
    """The compiler guards every graph on this setting, so a change of it compiles again."""
    if _HAS_FP32_PRECISION:  # the older getter raises once the newer setter has been used
        return torch._C._get_fp32_precision_getter("cuda", "matmul") == "tf32"
    return torch.get_float32_matmul_precision() != "highest"


class _Convolutions(types.ModuleType):
    """The compiler has no guard on cuDNN's settings, but fetches a module's attribute before each call."""

    @property
    def may_round(self) -> bool:
        if not torch._C._get_cudnn_enabled():
            return False
        if not _HAS_FP32_PRECISION:
            return torch._C._get_cudnn_allow_tf32()
        # Whoever has asked for exact products gets them. Until someone asks, that setting is "none".
        setting = torch._C._get_fp32_precision_getter
        return setting("cuda", "conv") == "tf32" and setting("cuda", "matmul") != "ieee"


_convolutions = _Convolutions("nearlight_convolutions")


def float32_precision(*, runs_on_cudnn: bool) -> str:
    """`runs_on_cudnn` says that the original's two linear layers are convolutions on a GPU."""
    return "fast" if _products_may_round() or (runs_on_cudnn and _convolutions.may_round) else "accurate"
