"""Prints the worst result's error against float64 on inputs that are harder than the task's own.

Each cell has the accurate mode's error, then the fast mode's.

Exit codes: 0 all are within their limit, 1e-5 or 7e-4; 1 one is not; 2 bad usage, or no such device.
"""

import argparse
import sys

import torch
from convnext_backward import (
    CHANNELS,
    NEARLIGHT_LIMITS,
    choose_device,
    in_float64,
    run_nearlight,
    worst_error,
)
from convnext_torch import make_inputs

SHAPES = ((1, 14, 14), (3, 13, 17), (2, 57, 55))
LARGE_SHAPES = ((32, 56, 56), (31, 57, 55))
# γ's mean, and the factor on dy
SETTINGS = {"as the task": (0, 1), "γ near 1": (1, 1), "and dy·1e-12": (1, 1e-12), "and dy·1e12": (1, 1e12)}


def errors_on(
    shape: tuple[int, int, int], gamma_mean: float, scale: float, device: torch.device
) -> dict[str, float]:
    inputs = make_inputs(*shape, CHANNELS, device, gamma_mean)
    inputs = inputs._replace(grad_output=inputs.grad_output * scale)
    expected = in_float64(inputs)
    return {mode: worst_error(run_nearlight(inputs, mode), expected) for mode in NEARLIGHT_LIMITS}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto", metavar="auto|cpu|cuda[:N]")
    device = choose_device(parser, parser.parse_args().device)
    on_gpu = device.type == "cuda"
    print(torch.cuda.get_device_name(device) if on_gpu else "CPU")
    print(f"{'B, H, W':<14}" + "".join(f"{name:>20}" for name in SETTINGS))
    failed = False
    for shape in (*SHAPES, *(LARGE_SHAPES if on_gpu else ())):
        row = [errors_on(shape, *setting, device) for setting in SETTINGS.values()]
        cells = [" / ".join(f"{error:.1e}" for error in errors.values()) for errors in row]
        print(f"{', '.join(map(str, shape)):<14}" + "".join(f"{cell:>20}" for cell in cells), flush=True)
        failed |= any(errors[mode] > limit for errors in row for mode, limit in NEARLIGHT_LIMITS.items())
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
