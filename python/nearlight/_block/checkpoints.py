"""Makes a checkpoint's recomputation take the path that its forward pass took.

Without reentrancy, `torch.utils.checkpoint` pairs the tensors that the two passes save, and the kernels save
other ones than PyTorch's operators do. A hook or a mode may cover only one of the passes.
"""

import inspect
import sys
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, TypeVar

from nearlight._torch import torch

Choice = TypeVar("Choice")
Pass = tuple[Any, Any]
"""A checkpoint's frame, and None in its forward pass or else what tells one recomputation from another."""

_CHECKPOINT = "torch.utils.checkpoint"
_top_hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)


def saves_plainly() -> bool:
    """Whether it is known that no hook packs what autograd saves."""
    return _top_hooks is not None and _top_hooks(False) is None


def _pass_from_hooks() -> Pass | None:
    hooks = _top_hooks(False)  # type: ignore[misc]
    if hooks is None or getattr(hooks[0], "__module__", None) != _CHECKPOINT:
        return None
    pack = inspect.unwrap(hooks[0])
    cells = dict(zip(pack.__code__.co_freevars, pack.__closure__ or (), strict=True))
    if "target_frame_ref" in cells:
        return cells["target_frame_ref"].cell_contents(), cells["gid"].cell_contents
    return (cells["frame"].cell_contents, None) if "frame" in cells else None


def _pass_from_callers() -> Pass | None:
    """Before 2.8, PyTorch does not tell which hooks are active."""
    caller: FrameType | None = sys._getframe()
    while caller is not None:
        name = caller.f_code.co_name
        if name in ("checkpoint", "unpack_hook") and caller.f_globals["__name__"] == _CHECKPOINT:
            variables = caller.f_locals
            if name == "unpack_hook":
                return variables["frame"], variables["gid"]
            if "gen" in variables:
                return variables["gen"].gi_frame.f_locals["new_frame"], None
        caller = caller.f_back
    return None


class _Choices:
    """Those of one block in one checkpoint, call by call."""

    def __init__(self) -> None:
        self.made: list[Any] = []
        self.replays: dict[Any, Iterator[Any]] = {}


_checkpoints: weakref.WeakKeyDictionary[Any, dict[int, _Choices]] = weakref.WeakKeyDictionary()


def as_in_forward_pass(block: torch.nn.Module, choose: Callable[..., Choice], *others: Any) -> Choice:
    """`choose(block, *others)`, but in a recomputation what that gave in the forward pass."""
    current = _pass_from_hooks() if _top_hooks else _pass_from_callers()
    if current is None:
        return choose(block, *others)
    frame, recomputation = current
    choices = _checkpoints.setdefault(frame, {}).setdefault(id(block), _Choices())
    if recomputation is None:
        choices.made.append(choice := choose(block, *others))
        return choice
    for choice in choices.replays.setdefault(recomputation, iter(choices.made)):
        return choice
    return choose(block, *others)
