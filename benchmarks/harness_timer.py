"""The timer of `nearlight bench`, for any Python callable."""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass

import torch

from nearlight._library import library_path

_Callback = ctypes.CFUNCTYPE(ctypes.c_int)


@dataclass(frozen=True)
class Timing:
    median_us: float
    timer: str


def measure(
    device: torch.device, prepare: Callable[[], object], call: Callable[[], object], warmup: int, calls: int
) -> Timing:
    """Times `call`, each time after `prepare` and a flush of the last-level cache."""
    raised: list[BaseException] = []

    def guarded(action: Callable[[], object]) -> Callable[[], int]:
        # ctypes would print an exception and carry on.
        def run() -> int:
            try:
                action()
            except BaseException as error:
                raised.append(error)
                return 1
            return 0

        return run

    on_gpu = device.type == "cuda"
    median = ctypes.c_double()
    text = ctypes.create_string_buffer(1024)
    status = ctypes.CDLL(str(library_path().with_name("libnearlight_timing.so"))).nearlight_timing_measure(
        device.index if on_gpu else -1,
        ctypes.c_void_p(torch.cuda.current_stream(device).cuda_stream if on_gpu else None),
        warmup,
        calls,
        _Callback(guarded(prepare)),
        _Callback(guarded(call)),
        ctypes.byref(median),
        text,
        ctypes.c_size_t(len(text)),
    )
    if raised:
        raise raised[0]
    if status != 0:
        raise RuntimeError(text.value.decode(errors="replace"))
    return Timing(median.value, text.value.decode())
