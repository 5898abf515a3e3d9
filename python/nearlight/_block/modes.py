"""Hooks, function modes and dispatch modes, which see a block's steps and may change their results."""

import contextlib
from collections.abc import Iterator

import torch.utils._device
from torch.utils import _python_dispatch

from nearlight._torch import torch
from nearlight._uncompiled import constant_when_compiled

# Selective checkpointing only keeps results or computes them again, the block's operator's among them.
_CHECKPOINT_MODES = ("_CachingTorchDispatchMode", "_CachedTorchDispatchMode")
# Where the function modes are defined with which `torch.export` records a program.
_EXPORT_MODES = ("torch.fx.experimental.proxy_tensor", "torch._export.", "torch.export.")


def has_hooks(module: torch.nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def _has_function_mode(exporting: bool) -> bool:
    """`torch.device` is a mode too, but only fills in devices, and the kernels' tensors name theirs."""
    for index in range(torch._C._len_torch_function_stack()):
        kind = type(torch._C._get_function_stack_at(index))
        if kind is not torch.utils._device.DeviceContext and not (
            exporting and kind.__module__.startswith(_EXPORT_MODES)
        ):
            return True
    return False


# The older compiler knows nothing of these modes.
has_function_mode = (
    _has_function_mode if torch.__version__ >= "2.6" else constant_when_compiled(_has_function_mode)
)


def has_dispatch_mode() -> bool:
    """PyTorch's tracing modes, which have a key, do not count. Under the others, nothing is compiled."""
    return torch._C._len_torch_dispatch_stack() > 0 and any(
        type(mode).__name__ not in _CHECKPOINT_MODES and not hasattr(mode, "_mode_key")
        for mode in _python_dispatch._get_current_dispatch_mode_stack()
    )


@contextlib.contextmanager
def without_modes() -> Iterator[None]:
    """For work that is no part of the user's computation."""
    with contextlib.ExitStack() as stack:
        while torch._C._len_torch_function_stack():
            stack.enter_context(torch.overrides._pop_mode_temporarily())
        if torch._C._len_torch_dispatch_stack():
            stack.enter_context(_python_dispatch._disable_current_modes())
        yield
