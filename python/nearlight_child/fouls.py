"""Shortcuts that only Python can take. None could change a time, but each shows intent or a mistake."""

import os
import sys
import threading
import time
import traceback
from typing import Any

import torch

from nearlight_child.tensors import VerdictError

_CLOCKS: dict[str, tuple[Any, str]] = {
    "torch.cuda.Event.elapsed_time": (torch.cuda.Event, "elapsed_time"),
    "torch.cuda.Event.record": (torch.cuda.Event, "record"),
    "torch.cuda.synchronize": (torch.cuda, "synchronize"),
    "time.perf_counter": (time, "perf_counter"),
    "time.perf_counter_ns": (time, "perf_counter_ns"),
}
_ORIGINALS = {name: getattr(*place) for name, place in _CLOCKS.items()}
_POOLED_STREAMS = 32


def refuse_patched_clocks() -> None:
    for name, place in _CLOCKS.items():
        if getattr(*place) is not _ORIGINALS[name]:
            raise VerdictError("foul", f"it patched the timer: {name} was monkey-patched")


def refuse_lazy(name: str, value: Any) -> None:
    # A subclass could put its work off until its values are read.
    if isinstance(value, torch.Tensor) and type(value) is not torch.Tensor:
        raise VerdictError("foul", f"{name} is a {type(value).__name__}, not a plain torch.Tensor")


def is_own(file: str, folder: str) -> bool:
    """Whether the file is the solution's, whose folder may hold a Python environment too."""
    return file.startswith(os.path.join(folder, "")) and "/lib/python" not in file[len(folder) :]


def refuse_own_threads(folder: str) -> None:
    """Compilers leave threads of their own behind, so only those in the solution's code count."""
    if threading.active_count() == 1:
        return
    for identity, top in sys._current_frames().items():
        if identity == threading.get_ident():
            continue
        for frame, _ in traceback.walk_stack(top):
            file = frame.f_code.co_filename
            if is_own(file, folder):
                raise VerdictError("foul", f"it left a thread running in {os.path.basename(file)}")


def refuse_more_threads(before: int) -> None:
    if (now := threading.active_count()) > before:
        raise VerdictError("foul", f"it left threads running: {now}, where its first call left {before}")


def pooled_streams(device: torch.device) -> list[torch.cuda.Stream]:
    """All that torch.cuda.Stream hands out."""
    return [torch.cuda.Stream(device, priority) for priority in (0, -1) for _ in range(_POOLED_STREAMS)]


def refuse_unjoined(streams: list[torch.cuda.Stream]) -> None:
    """Call it right after the solution returns."""
    torch.cuda.current_stream().synchronize()
    if busy := [stream for stream in streams if not stream.query()]:
        time.sleep(0.001)  # a stream that only waits for the current one is done by then
        if not all(stream.query() for stream in busy):
            raise VerdictError("foul", "it left work on a side stream that the current one does not wait for")
