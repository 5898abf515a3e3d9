"""Counts the flops of a reference's products, convolutions and attention, by PyTorch's own formulas."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry


class FlopCounter(TorchDispatchMode):
    """Unlike FlopCounterMode it decomposes nothing."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.flops = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping it imports it, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if formula := flop_registry.get(getattr(func, "overloadpacket", None)):
            with contextlib.suppress(Exception):  # a count is not worth failing for
                self.flops += formula(*args, **(kwargs or {}), out_val=result)
        return result


def count_flops(function: Callable[..., Any], arguments: list[Any]) -> int:
    """In a call of its own, on copies. It is 0 where an operator, such as torch.cond, refuses the count."""
    flops = 0
    with contextlib.suppress(Exception):
        copies = [_copy_of(value) if isinstance(value, torch.Tensor) else value for value in arguments]
        with FlopCounter() as counter:
            function(*copies)
        flops = counter.flops
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()  # or it goes on skipping the frames that it met under the counter
    return flops


def _copy_of(tensor: torch.Tensor) -> torch.Tensor:
    """Unlike clone, it keeps any strides."""
    memory = tensor.untyped_storage().clone()
    return tensor.new_empty(0).set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())
