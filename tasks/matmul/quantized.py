"""Products of narrow or sparse operands."""

import torch
import torch.nn.functional as F
from torch import Tensor

from nearlight.spec import bf16, e2m1x2, e4m3, e8m0, f32, i8, i32, task, u8
from nearlight_child.draws import Draw

# PyTorch's 8-bit products on a GPU want more than 16 rows, and multiples of 16 for N and K.
SHAPES = [{"M": 67, "N": 144, "K": 48}, {"M": 37, "N": 80, "K": 272}]
PREFILL_AND_DECODING = [{"M": 4096, "N": 28672, "K": 4096}, {"M": 32, "N": 28672, "K": 4096}]  # Llama 3 8B


def fields(packed: Tensor, bits: int) -> Tensor:
    """The numbers of this many bits in a row of bytes, each byte's lowest first."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=packed.device)
    return (packed[..., None] >> shifts).flatten(-2) % 2**bits


def truncated(values: Tensor, largest: Tensor) -> Tensor:
    step = torch.exp2(largest.frexp()[1] - 14.0)
    return (values / step).trunc() * step


def fp8_product(x: Tensor, weight: Tensor) -> Tensor:
    """A model of Hopper's tensor cores, which add 32 fp8 products at a time and keep 14 bits."""
    total = x.new_zeros(len(x), len(weight), 1)
    for products in (x[:, None] * weight).split(32, -1):
        terms = torch.cat([total, products], -1)
        total = truncated(terms, terms.abs().amax(-1, keepdim=True)).sum(-1, keepdim=True)
        total = truncated(total, total)
    return total[..., 0]


def scaled_in_14_bits(x: Tensor, weight: Tensor, x_scales: Tensor, weight_scales: Tensor) -> Tensor:
    parts = list(map(fp8_product, x.split(128, 1), weight.split(128, 1)))
    return torch.stack(parts).sum(0) * x_scales[:, None] * weight_scales


def scaled_mm(x: Tensor, weight: Tensor, x_scales: Tensor, weight_scales: Tensor) -> Tensor:
    rows, columns = x_scales[:, None], weight_scales[None]
    if x.is_cpu:  # which takes only one scale for each operand
        one = x_scales.new_ones(())
        return torch._scaled_mm(x, weight.T, one, one, out_dtype=torch.float32) * rows * columns
    return torch._scaled_mm(x, weight.T, rows, columns, out_dtype=torch.bfloat16)


@task(
    inputs={
        "x": e4m3("M K", "normal() * 100"),
        "weight": e4m3("N K", "gaussian(100)"),
        "x_scales": f32("M", "uniform(0.005, 0.02)"),
        "weight_scales": f32("N", "uniform(1e-4, 4e-4)"),
    },
    outputs={"y": bf16("M N", limit=1.2e-3)},
    timed=PREFILL_AND_DECODING,
    small=SHAPES,
    regimes="small large zeros",
    flops="2*M*N*K",
    flops_dtype="float8",
    peers=[scaled_mm],
    also=[scaled_in_14_bits],
)
def gemm_scaled(x: Tensor, weight: Tensor, x_scales: Tensor, weight_scales: Tensor) -> Tensor:
    """Multiply fp8 operands that have a scale for each token and each output channel.

    N and K are multiples of 16. Hopper's fp8 sums keep few bits, so add them in float32 every 128 steps.
    """
    return x @ weight.T * x_scales[:, None] * weight_scales


def blocks_in_14_bits(x: Tensor, weight: Tensor, x_scales: Tensor, weight_scales: Tensor) -> Tensor:
    parts = torch.stack(list(map(fp8_product, x.unbind(1), weight.unbind(1))), -1)
    return (parts * x_scales[:, None] * weight_scales[torch.arange(len(weight)) // 128]).sum(-1)


@task(
    inputs={
        "x": e4m3("M G 128", "normal() * 100"),
        "weight": e4m3("N G 128", "gaussian(100)"),
        "x_scales": f32("M G", "uniform(0.005, 0.02)"),
        "weight_scales": f32("(N+127)/128 G", "uniform(1e-4, 4e-4)"),
    },
    outputs={"y": bf16("M N", limit=1.2e-3)},
    timed=[{"M": 4096, "N": 7168, "G": 128}, {"M": 64, "N": 24576, "G": 12}],  # DeepSeek-V3's attention
    small=[{"M": 67, "N": 40, "G": 1}, {"M": 17, "N": 136, "G": 3}],
    regimes="small large zeros",
    flops="2*M*N*G*128",
    flops_dtype="float8",
    also=[blocks_in_14_bits],
)
def gemm_block_scaled(x: Tensor, weight: Tensor, x_scales: Tensor, weight_scales: Tensor) -> Tensor:
    """Multiply fp8 operands whose scales change every 128 steps of the inner axis.

    A scale of the weight also covers 128 of its rows, or those that are left.
    """
    row_scales = weight_scales.repeat_interleave(128, 0)[: len(weight)]
    return (x * x_scales[..., None]).flatten(1) @ (weight * row_scales[..., None]).flatten(1).T


def row_sums(_: Draw, weight: Tensor) -> Tensor:
    return weight.sum(-1)


def int_mm(
    x: Tensor, weight: Tensor, x_scales: Tensor, x_zeros: Tensor, weight_scales: Tensor, weight_sums: Tensor
) -> Tensor:
    corrected = torch._int_mm(x, weight.T).sub_(x_zeros[:, None] * weight_sums)
    return (corrected * x_scales[:, None]).mul_(weight_scales)


@task(
    inputs={
        "x": i8("M K", "integers(256) - 128"),
        "weight": i8("N K", "integers(255) - 127"),
        "x_scales": f32("M", "uniform(0.01, 0.04)"),
        "x_zeros": i32("M", "integers(256) - 128"),
        "weight_scales": f32("N", "uniform(2e-4, 8e-4)"),
        "weight_sums": i32("N", "row_sums(weight)"),
    },
    outputs={"y": bf16("M N")},
    timed=PREFILL_AND_DECODING,
    small=SHAPES,
    regimes="sorted",
    flops="2*M*N*K",
    flops_dtype="int8",
    peers=[int_mm],
)
def gemm_zero_point(
    x: Tensor, weight: Tensor, x_scales: Tensor, x_zeros: Tensor, weight_scales: Tensor, weight_sums: Tensor
) -> Tensor:
    """Multiply int8 operands with scales, and correct for each token's zero point.

    N and K are multiples of 16. A zero point is from −128 to 127, and `weight_sums` holds each row's sum.
    """
    products = x.to(x_scales.dtype) @ weight.to(x_scales.dtype).T
    return (products - x_zeros[:, None] * weight_sums) * x_scales[:, None] * weight_scales


def rounded_weights(x: Tensor, codes: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
    levels = torch.stack([codes & 15, codes >> 4], -1).flatten(2).float() - zeros[..., None]
    return F.linear(x, (levels * scales[..., None]).flatten(1).bfloat16().float())


@task(
    inputs={
        "x": bf16("M 128*G"),
        "codes": u8("N G 64", "integers(256)"),
        "scales": bf16("N G", "uniform(0.002, 0.008)"),
        "zeros": u8("N G", "integers(16)"),
    },
    outputs={"y": bf16("M N", limit=4e-3)},
    timed=[{"M": 1, "N": 28672, "G": 32}, {"M": 16, "N": 57344, "G": 64}],  # Llama 3 8B and 70B
    small=[{"M": 67, "N": 40, "G": 1}, {"M": 13, "N": 131, "G": 3}],
    regimes="small large zeros",
    flops="2*M*N*G*128",
    also=[rounded_weights],
    harmless={"in 16 bits": "it rounds only the weights, as tensor cores need"},
)
def gemm_weight_int4(x: Tensor, codes: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
    """Multiply 16-bit rows by 4-bit weights that have a scale and a zero point for each 128.

    A zero point is from 0 to 15. The weights may be rounded to bfloat16.
    """
    weight = (fields(codes, 4).to(x.dtype) - zeros[..., None]) * scales[..., None]
    return x @ weight.flatten(1).T


def by_table(x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    table = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
    values = table[torch.stack([codes & 15, codes >> 4], -1).flatten(2).long()]
    return F.linear(x, (values * scales.view(torch.float8_e8m0fnu).float()[..., None]).flatten(1))


@task(
    inputs={
        "x": bf16("M 32*G"),
        "codes": e2m1x2("N G 16", "integers(256)"),
        "scales": e8m0("N G", "integers(6) + 116"),
    },
    outputs={"y": bf16("M N")},
    timed=[{"M": 1, "N": 23040, "G": 90}, {"M": 8, "N": 57344, "G": 256}],  # 4 gpt-oss experts; Llama 3 70B
    small=[{"M": 1, "N": 2053, "G": 1}, {"M": 7, "N": 301, "G": 9}],
    regimes="tiny huge shifted zeros",
    flops="2*M*N*G*32",
    also=[by_table],
    harmless={"in 16 bits": "the weights are exact in 16 bits, and the product still sums in float32"},
)
def gemv_microscaled(x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    """Multiply a few rows by fp4 weights, of which each 32 share a power of two: the MXFP4 format.

    M is at most 16. The scales are from 2⁻³² to 2³².
    """
    nibbles = fields(codes, 4).to(x.dtype)
    steps = nibbles % 8
    sizes = (steps / 2).maximum(steps - 2).maximum(2 * steps - 8)  # 0, 0.5, 1, 1.5, 2, 3, 4, 6
    weight = torch.where(nibbles == steps, sizes, -sizes) * torch.exp2(scales.to(x.dtype) - 127)[..., None]
    return x @ weight.flatten(1).T


def ternary_bytes(draw: Draw) -> Tensor:
    digits = draw.integers(81)
    return digits % 3 + digits // 3 % 3 * 4 + digits // 9 % 3 * 16 + digits // 27 * 64


def in_integers(x: Tensor, codes: Tensor) -> Tensor:
    return torch.stack([x[:, k::4].long() @ ((codes.long() >> 2 * k & 3) - 1).T for k in range(4)]).sum(0)


@task(
    inputs={"x": i8("M K", "integers(256) - 128"), "codes": u8("N K/4", "ternary_bytes()")},
    outputs={"y": i32("M N")},
    timed=[{"M": 1, "N": 13824, "K": 2560}, {"M": 8, "N": 57344, "K": 8192}],  # BitNet b1.58 at 2B and 70B
    small=[{"M": 1, "N": 131, "K": 20}, {"M": 7, "N": 37, "K": 1028}],
    regimes="lowest highest",
    flops="2*M*N*K",
    flops_dtype="int8",
    also=[in_integers],
)
def gemv_ternary(x: Tensor, codes: Tensor) -> Tensor:
    """Multiply a few int8 rows by weights of −1, 0 and 1, packed four to a byte.

    M is at most 16, and no field holds 3. The sums stay below 2²⁴, so the formula's floats are exact.
    """
    return x.float() @ (fields(codes, 2).float() - 1).T


def kept_positions(draw: Draw) -> Tensor:
    nibbles = torch.tensor([4, 8, 12, 9, 13, 14], device=draw.device)
    return nibbles[draw.integers(6)] + 16 * nibbles[draw.integers(6)]


def dense(values: Tensor, positions: Tensor) -> Tensor:
    pairs = values.unflatten(1, (-1, 2))
    fours = pairs.new_zeros(*pairs.shape[:2], 4)
    return fours.scatter(2, fields(positions, 2).view_as(pairs).long(), pairs).flatten(1)


def dense_product(x: Tensor, values: Tensor, positions: Tensor) -> Tensor:
    return F.linear(x, dense(values, positions))


@task(
    inputs={
        "x": bf16("M K"),
        "values": bf16("N K/2", "weights(K)"),
        "positions": u8("N K/8", "kept_positions()"),
    },
    outputs={"y": bf16("M N")},
    timed=PREFILL_AND_DECODING,
    small=[{"M": 67, "N": 131, "K": 40}, {"M": 129, "N": 40, "K": 264}],
    regimes="small large shifted zeros lowest highest",
    flops="M*N*K",
    peers=[dense_product],
    harmless={"in 16 bits": "a product of 16-bit operands still sums in float32, and rounds once"},
)
def gemm_2_4_sparse(x: Tensor, values: Tensor, positions: Tensor) -> Tensor:
    """Multiply by a weight that keeps two of every four entries.

    Each value has two bits for its position among its four. Of a pair, the first has the lower position.
    """
    return x @ dense(values, positions).T
