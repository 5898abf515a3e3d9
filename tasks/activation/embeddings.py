"""Features made from one number."""

import math

import torch
from torch import Tensor

from nearlight.spec import bf16, f32, task
from nearlight_child.draws import Draw


def diffusion_times(draw: Draw) -> Tensor:
    times = draw.uniform(0, 1 if draw.regime == "early" else 1000)
    return times.round() if draw.regime == "whole" else times


@task(
    inputs={"times": f32("N", "diffusion_times()"), "frequencies": "D", "period": 10000.0},
    outputs={"embedding": bf16("N 2 D")},
    timed=[{"N": 109120, "D": 128}, {"N": 16, "D": 160}],  # a time for each token in Wan 2.2; SDXL
    small=[{"N": 331, "D": 12}, {"N": 37, "D": 131}],
    regimes="early whole",
)
def timestep_embedding(times: Tensor, frequencies: int, period: float) -> Tensor:
    """Give the cosines and sines of diffusion times, at frequencies that fall geometrically.

    The times are from 0 to 1000, and need not be whole.
    """
    steps = torch.arange(frequencies, dtype=times.dtype, device=times.device)
    angles = times[:, None] * (-math.log(period) / frequencies * steps).exp()
    return torch.stack([angles.cos(), angles.sin()], 1)
