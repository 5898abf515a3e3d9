"""Masks, random numbers, and the pointwise steps of diffusion."""

import math

import torch
from torch import Tensor

from nearlight.spec import bf16, boolean, f32, i64, task, u8

WORD = 0xFFFFFFFF
GENERATOR = {"seed": i64("1", "integers(2**62)"), "offset": i64("1", "integers(2**40)")}


def packed_bits(flags: Tensor) -> Tensor:
    """Eight to a byte, the first in its lowest bit."""
    return (flags.view(-1, 8).int() << torch.arange(8, dtype=torch.int32, device=flags.device)).sum(-1)


@task(
    inputs={"x": bf16("N"), "residual": bf16("N")},
    outputs={"y": bf16("N"), "mask": u8("N/8")},
    timed=[{"N": 128 * 256 * 56 * 56}, {"N": 128 * 2048 * 7 * 7}],  # ResNet-50's first and last stages
    small=[{"N": 4104}, {"N": 20008}],
    regimes="tiny large shifted zeros",
)
def relu_with_mask(x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
    """Add a residual, apply ReLU, and keep one bit of each element for the backward pass.

    N is a multiple of 8. A byte of the mask holds eight elements, the first in its lowest bit.
    """
    total = x + residual
    return total.relu(), packed_bits(total > 0)


def philox(seed: Tensor, offset: Tensor, count: int) -> Tensor:
    """Philox4x32-10: four 32-bit words for each 64-bit counter from `offset` on."""
    counters = offset + torch.arange(count, device=offset.device)
    low_key, high_key = seed & WORD, seed >> 32
    a, b, c, d = counters & WORD, counters >> 32, torch.zeros_like(counters), torch.zeros_like(counters)
    for _ in range(10):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57  # int64 keeps all 64 bits
        a, b = ((second >> 32) & WORD) ^ b ^ low_key, second & WORD
        c, d = ((first >> 32) & WORD) ^ d ^ high_key, first & WORD
        low_key, high_key = (low_key + 0x9E3779B9) & WORD, (high_key + 0xBB67AE85) & WORD
    return torch.stack([a, b, c, d], -1)


@task(
    inputs={"x": bf16("N"), **GENERATOR, "threshold": 6554},
    outputs={"y": bf16("N"), "mask": u8("N/8")},
    timed=[{"N": 16384 * 4096}, {"N": 4096 * 768}],  # GPT-3 6.7B; 8 sequences in BERT
    small=[{"N": 4104}, {"N": 131080}],
    regimes="large lowest highest",
)
def philox_dropout(x: Tensor, seed: Tensor, offset: Tensor, threshold: int) -> tuple[Tensor, Tensor]:
    """Drop elements by the generator Philox4x32-10, and keep one bit of each for the backward pass.

    N is a multiple of 8. Each element takes 16 random bits, so one counter serves one byte of the mask. The
    seed is from 0 to 2⁶² − 1, and the offset from 0 to 2⁴⁰ − 1.
    """
    words = philox(seed, offset, len(x) // 8)
    keep = torch.stack([words & 0xFFFF, words >> 16], -1).flatten() >= threshold
    return x * keep * (65536 / (65536 - threshold)), packed_bits(keep)


@task(
    inputs={**GENERATOR, "deviation": f32("1", "uniform(0.5, 2)"), "count": "N"},
    outputs={"noise": f32("N")},
    timed=[{"N": 14336 * 4096}, {"N": 16 * 128 * 128}],  # a weight of Llama 3 8B; one image's latents in FLUX
    small=[{"N": 4100}, {"N": 20012}],
    regimes="lowest highest",
)
def philox_normal(seed: Tensor, offset: Tensor, deviation: Tensor, count: int) -> Tensor:
    """Make Gaussian noise from the generator Philox4x32-10, by the Box-Muller transform.

    N is a multiple of 4. The seed is from 0 to 2⁶² − 1, and the offset from 0 to 2⁴⁰ − 1.
    """
    uniforms = (philox(seed, offset, count // 4) >> 8).view(-1, 2).to(deviation.dtype) / 2**24
    radius, angle = deviation * (-2 * (1 - uniforms[:, 0]).log()).sqrt(), 2 * math.pi * uniforms[:, 1]
    return torch.stack([radius * angle.cos(), radius * angle.sin()], -1).flatten()


@task(
    inputs={
        "x": bf16("B T D"),
        "branch": bf16("B T D"),
        "gamma": f32("D", "gaussian()"),
        "keep": boolean("B", "flags(0.75)"),
        "p": 0.25,
    },
    outputs={"y": bf16("B T D")},
    timed=[{"B": 256, "T": 257, "D": 1024}, {"B": 128, "T": 3136, "D": 128}],  # DINOv2's ViT-L; ConvNeXt-B
    small=[{"B": 23, "T": 17, "D": 24}, {"B": 5, "T": 1, "D": 1031}],
    regimes="small large shifted zeros lowest highest",
    bytes="2 * 2*B*T*D + 2*B*T*D * 3/4 + 4*D + B",  # a dropped branch need not be read
)
def layer_scale_drop_path(x: Tensor, branch: Tensor, gamma: Tensor, keep: Tensor, p: float) -> Tensor:
    """Add a residual branch that is scaled by channel and dropped by sample."""
    return x + branch * gamma * keep[:, None, None] / (1 - p)


@task(
    inputs={"prompted": bf16("B D"), "plain": bf16("B D"), "guidance": 7.5, "rescale": 0.7, "dt": -0.04},
    updates={"latents": f32("B D", "gaussian()")},
    timed=[
        {"B": 4, "D": 16 * 21 * 90 * 160},
        {"B": 1, "D": 16 * 128 * 128},
    ],  # Wan 2.1's videos; one image in SD3
    small=[{"B": 67, "D": 24}, {"B": 1, "D": 8209}],
    regimes="small large",
)
def guided_euler_step(
    prompted: Tensor, plain: Tensor, guidance: float, rescale: float, dt: float, latents: Tensor
) -> Tensor:
    """Apply classifier-free guidance, rescale it toward the prompted deviation, and take one Euler step.

    `prompted` and `plain` are the model's velocities with and without the prompt. No row is constant.
    """
    guided = plain + guidance * (prompted - plain)
    ratio = prompted.std(-1, keepdim=True) / guided.std(-1, keepdim=True)
    return latents + dt * guided * (rescale * ratio + (1 - rescale))
