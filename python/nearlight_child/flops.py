"""Counts the flops of a reference's products, convolutions and attention, by PyTorch's own formulas."""

import contextlib
from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry


class FlopCounter(TorchDispatchMode):
    """Unlike FlopCounterMode it decomposes nothing, so the reference's results stay as they are."""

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
