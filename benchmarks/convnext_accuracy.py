"""Prints the worst result's error against float64 on inputs that are harder than the task's own.

Exit codes: 0 all are within 1e-5; 1 one is not; 2 bad usage, or no such device.
"""

import argparse
import sys

import torch
from convnext_backward import CHANNELS, NEARLIGHT_LIMIT, choose_device, run_nearlight, worst_error
from convnext_torch import Inputs, backward, make_inputs

SHAPES = ((1, 14, 14), (3, 13, 17), (2, 57, 55))
LARGE_SHAPES = ((32, 56, 56), (31, 57, 55))
# γ's mean, and the factor on dy
SETTINGS = {"as the task": (0, 1), "γ near 1": (1, 1), "and dy·1e-12": (1, 1e-12), "and dy·1e12": (1, 1e12)}


def error_on(shape: tuple[int, int, int], gamma_mean: float, scale: float, device: torch.device) -> float:
    inputs = make_inputs(*shape, CHANNELS, device, gamma_mean)
    inputs = inputs._replace(grad_output=inputs.grad_output * scale)
    return worst_error(run_nearlight(inputs), backward(Inputs._make(tensor.double() for tensor in inputs)))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto", metavar="auto|cpu|cuda[:N]")
    device = choose_device(parser, parser.parse_args().device)
    on_gpu = device.type == "cuda"
    print(torch.cuda.get_device_name(device) if on_gpu else "CPU")
    print(f"{'B, H, W':<14}" + "".join(f"{name:>14}" for name in SETTINGS))
    worst = 0.0
    for shape in (*SHAPES, *(LARGE_SHAPES if on_gpu else ())):
        errors = [error_on(shape, *setting, device) for setting in SETTINGS.values()]
        print(
            f"{', '.join(map(str, shape)):<14}" + "".join(f"{error:>14.1e}" for error in errors), flush=True
        )
        worst = max(worst, *errors)
    return int(worst > NEARLIGHT_LIMIT)


if __name__ == "__main__":
    sys.exit(main())
