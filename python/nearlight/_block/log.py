"""What a block's last call ran, and the warning when that was not the kernels."""

import warnings
from collections.abc import Callable
from typing import Any

from nearlight._torch import torch
from nearlight._uncompiled import constant_when_compiled

LOG = "_nearlight_log"

Ran = tuple[torch.dtype, str, int]
"""A call of the kernels: the branch's dtype, the precision, and the number of adapters."""


class FallbackWarning(RuntimeWarning):
    """A patched block ran its own code, not Nearlight's kernels."""

    __module__ = "nearlight"


def new_warner(subject: str = "block") -> Callable[[str], bool]:
    """Warns once of each reason. The compiler calls it as it traces, and guards only its code."""
    said: set[str] = set()

    @constant_when_compiled
    def warn(reason: str) -> bool:
        if reason not in said:
            # The text names no block, so that Python's default filter folds the repeats too.
            warnings.warn(
                f"A ConvNeXt {subject} runs its own code, not Nearlight's kernels: it {reason}. "
                "nearlight.explain(model) tells what each block ran.",
                FallbackWarning,
                stacklevel=1,
            )
            said.add(reason)
        return True

    return warn


class Log:
    """Compiled code only writes to it, so it is in no guard, and is written again after each call."""

    def __init__(self, warn: Callable[[str], bool]) -> None:
        self.warn = warn
        self.route: Any = None  # of the last call that had one; compiled code never looks at it
        self.last: Ran | str | None = None  # a string is a reason, which continues "it …"


def _write(log: Log, outcome: Ran | str) -> None:
    log.last = outcome


def write_when_compiled(log: Log, outcome: Ran | str) -> None:
    """Inside a checkpoint a plain assignment would break the graph."""
    utilities: Any = torch._dynamo.utils
    if hasattr(utilities, "_disable_side_effect_safety_checks_for_current_subtracer"):
        utilities._disable_side_effect_safety_checks_for_current_subtracer(_write, log, outcome)
