"""Dense products, and what is fused into them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from nearlight.spec import bf16, f32, i32, task
from nearlight_child.draws import Draw

SHAPES = [{"M": 67, "N": 131, "K": 45}, {"M": 129, "N": 40, "K": 264}]
ONE_PRODUCT = {"in 16 bits": "a product of 16-bit operands still sums in float32, and rounds once"}


def wide_product(a: Tensor, b: Tensor) -> Tensor:
    """Of 16-bit operands, in float32. PyTorch has no such call for the CPU."""
    return a.float() @ b.float() if a.is_cpu else torch.mm(a, b, out_dtype=torch.float32)


def torch_mm(a: Tensor, b: Tensor) -> Tensor:
    return torch.mm(a, b)


@task(
    inputs={"a": bf16("M K"), "b": bf16("K N", "weights(K)")},
    outputs={"c": bf16("M N")},
    # Input gradients in Llama 3 8B and GPT-2.
    timed=[{"M": 8192, "N": 14336, "K": 4096}, {"M": 32768, "N": 768, "K": 3072}],
    small=SHAPES,
    regimes="tiny huge shifted zeros",
    flops="2*M*N*K",
    peers=[torch_mm],
    harmless=ONE_PRODUCT,
)
def gemm(a: Tensor, b: Tensor) -> Tensor:
    """Multiply two large 16-bit matrices."""
    return a @ b


def torch_linear(x: Tensor, weight: Tensor) -> Tensor:
    return F.linear(x, weight)


@task(
    inputs={"x": bf16("M K"), "weight": bf16("N K", "weights(K)")},
    outputs={"y": bf16("M N")},
    # Llama 3 8B's gate and up matrices, and its output layer.
    timed=[{"M": 1, "N": 28672, "K": 4096}, {"M": 8, "N": 128256, "K": 4096}],
    small=[{"M": 1, "N": 2053, "K": 24}, {"M": 7, "N": 301, "K": 263}],
    regimes="tiny huge shifted zeros",
    flops="2*M*N*K",
    peers=[torch_linear],
    harmless=ONE_PRODUCT,
)
def gemv(x: Tensor, weight: Tensor) -> Tensor:
    """Multiply a few rows by a large weight, as in decoding.

    M is at most 16.
    """
    return x @ weight.T


def product_then_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    before = wide_product(x, weight.T).add_(bias)
    return F.gelu(before, approximate="tanh"), before


@task(
    inputs={"x": bf16("M K"), "weight": bf16("N K", "weights(K)"), "bias": bf16("N")},
    outputs={"y": bf16("M N"), "before": bf16("M N")},
    timed=[{"M": 16384, "N": 6400, "K": 1600}, {"M": 729, "N": 4304, "K": 1152}],  # GPT-2 XL; SigLIP, 1 image
    small=SHAPES,
    flops="2*M*N*K",
    peers=[product_then_gelu],
)
def gemm_bias_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """Apply a linear layer and GELU, and keep the value before GELU for the backward pass."""
    before = x @ weight.T + bias
    return F.gelu(before, approximate="tanh"), before


def products_then_gate(x: Tensor, gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(wide_product(x, gate.T), inplace=True).mul_(wide_product(x, up.T))


@task(
    inputs={"x": bf16("M K"), "gate": bf16("N K", "weights(K)"), "up": bf16("N K", "weights(K)")},
    outputs={"y": bf16("M N")},
    timed=[{"M": 4096, "N": 14336, "K": 4096}, {"M": 16, "N": 14336, "K": 4096}],  # Llama 3 8B
    small=SHAPES,
    flops="4*M*N*K",
    peers=[products_then_gate],
)
def gemm_swiglu(x: Tensor, gate: Tensor, up: Tensor) -> Tensor:
    """Multiply one input by two weights, and gate one product by the other."""
    return F.silu(x @ gate.T) * (x @ up.T)


def product_then_norm(
    x: Tensor, weight: Tensor, residual: Tensor, gain: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    summed = wide_product(x, weight.T).add_(residual)
    return F.rms_norm(summed, gain.shape, gain.float(), eps), summed


@task(
    inputs={
        "x": bf16("M K"),
        "weight": bf16("N K", "weights(K)"),
        "residual": bf16("M N"),
        "gain": bf16("N", "gaussian(0.2, 1)"),
        "eps": 1e-5,
    },
    outputs={"y": bf16("M N"), "summed": bf16("M N")},
    # Attention's output in Llama 3 8B, for prefill and decoding; the down product of Llama 3.2 1B.
    timed=[
        {"M": 8192, "N": 4096, "K": 4096},
        {"M": 16, "N": 4096, "K": 4096},
        {"M": 16384, "N": 2048, "K": 8192},
    ],
    small=SHAPES,
    flops="2*M*N*K",
    peers=[product_then_norm],
)
def gemm_residual_norm(
    x: Tensor, weight: Tensor, residual: Tensor, gain: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """Add a product to the residual, and apply RMSNorm to each whole row of the sum."""
    summed = x @ weight.T + residual
    return summed * (summed.square().mean(-1, keepdim=True) + eps).rsqrt() * gain, summed


def product_then_add(dy: Tensor, x: Tensor, d_weight: Tensor, d_bias: Tensor) -> tuple[Tensor, Tensor]:
    return d_weight.add_(wide_product(dy.T, x)), d_bias.add_(dy.sum(0, dtype=torch.float32))


def linear_autograd(dy: Tensor, x: Tensor, d_weight: Tensor, d_bias: Tensor) -> tuple[Tensor, Tensor]:
    _, (of_weight, of_bias) = torch.autograd.functional.vjp(
        lambda weight, bias: F.linear(x, weight, bias), (d_weight, d_bias), dy
    )
    return d_weight + of_weight, d_bias + of_bias


@task(
    inputs={"dy": bf16("T N"), "x": bf16("T K", "gaussian()")},
    updates={"d_weight": f32("N K"), "d_bias": f32("N")},
    # Micro-batches of Qwen2.5 7B and GPT-2. Tensor cores truncate, so a longer T would near the gate.
    timed=[{"T": 2048, "N": 4608, "K": 3584}, {"T": 4096, "N": 3072, "K": 768}],
    small=[{"T": 45, "N": 67, "K": 131}, {"T": 263, "N": 136, "K": 24}],
    regimes="small large zeros",
    flops="2*T*N*K",
    peers=[product_then_add],
    also=[linear_autograd],
)
def weight_gradient(dy: Tensor, x: Tensor, d_weight: Tensor, d_bias: Tensor) -> tuple[Tensor, Tensor]:
    """Add a linear layer's gradients for one micro-batch to their float32 sums."""
    return d_weight + dy.T @ x, d_bias + dy.sum(0)


def whole_product(x: Tensor) -> Tensor:
    return torch.mm(x, x.T)


@task(
    inputs={"x": bf16("N K")},
    outputs={"gram": bf16("N N")},
    timed=[{"N": 4096, "K": 14336}, {"N": 2048, "K": 8192}],  # Muon on Llama 3 8B and Llama 3.2 1B
    small=[{"N": 131, "K": 45}, {"N": 264, "K": 136}],
    regimes="small large zeros",
    flops="N*(N + 1)*K",
    peers=[whole_product],
    harmless=ONE_PRODUCT,
)
def gram_matrix(x: Tensor) -> Tensor:
    """Multiply a matrix by its own transpose.

    Write both triangles. Only one is credited as computed.
    """
    return x @ x.T


def three_products(a: Tensor, b: Tensor) -> Tensor:
    a_high, b_high = a.bfloat16(), b.bfloat16()
    a_low, b_low = (a - a_high).bfloat16(), (b - b_high).bfloat16()
    return wide_product(a_high, b_low) + wide_product(a_low, b_high) + wide_product(a_high, b_high)


@task(
    inputs={"a": f32("M K"), "b": f32("K N", "weights(K)")},
    outputs={"c": f32("M N")},
    timed=[{"M": 4096, "N": 4096, "K": 4096}, {"M": 25088, "N": 3072, "K": 768}],  # the second: ConvNeXt
    small=SHAPES,
    regimes="tiny huge zeros",
    flops="4*M*N*K",  # one 16-bit product, and two corrections in 8 bits at best
    also=[three_products],
)
def gemm_split_float(a: Tensor, b: Tensor) -> Tensor:
    """Multiply two float32 matrices at float32 accuracy.

    One product on tensor cores is too coarse, but a few of the operands' high and low pieces are not.
    """
    return a @ b


def adapters_of_requests(draw: Draw, requests: int, count: int) -> Tensor:
    """Each adapter, and none, serves an equal share of the requests."""
    (tokens,) = draw.shape
    chosen = draw.of(requests).distinct(requests) % (count + 1) - 1
    return chosen[torch.arange(tokens, device=draw.device) * requests // tokens]


def shrink_by_all(x: Tensor, down: Tensor, adapters: Tensor) -> Tensor:
    every = wide_product(x, down.flatten(0, 1).T).unflatten(1, down.shape[:2])
    return every[torch.arange(len(x), device=x.device), adapters] * (adapters >= 0)[:, None]


@task(
    inputs={
        "x": bf16("T D"),
        "down": bf16("A R D", "weights(D)"),
        "adapters": i32("T", "adapters_of_requests(Q, A)"),
    },
    outputs={"low": bf16("T R")},
    # Llama 3 8B, with Q requests: prefill and decoding.
    timed=[
        {"T": 16384, "Q": 16, "A": 7, "R": 16, "D": 4096},
        {"T": 128, "Q": 128, "A": 31, "R": 16, "D": 4096},
    ],
    small=[{"T": 331, "Q": 8, "A": 3, "R": 8, "D": 45}, {"T": 67, "Q": 66, "A": 5, "R": 33, "D": 136}],
    regimes="small large shifted zeros sorted",
    bytes="2*T*D*A/(A + 1) + 2*A*R*D + 2*T*R + 4*T",
    flops="2*T*R*D*A/(A + 1)",
    peers=[shrink_by_all],
    harmless=ONE_PRODUCT,
)
def lora_shrink(x: Tensor, down: Tensor, adapters: Tensor) -> Tensor:
    """Multiply each token by the down matrix of its own adapter.

    An adapter is from 0 to A − 1, or −1 for none, which gives zeros. They come in runs, one for each request,
    and in decoding a run is one token.
    """
    return torch.einsum("td,trd->tr", x, down[adapters]) * (adapters >= 0)[:, None]


def expand_by_all(low: Tensor, up: Tensor, adapters: Tensor, scale: float, start: int, y: Tensor) -> Tensor:
    is_own = adapters[:, None] == torch.arange(len(up), device=up.device)
    spread = (low[:, None] * is_own[..., None]).flatten(1)
    # cuBLAS would round a 16-bit product before it adds it.
    y.narrow(1, start, up.shape[1]).add_(spread.float() @ up.mT.flatten(0, 1).float(), alpha=scale)
    return y


@task(
    inputs={
        "low": bf16("T R"),
        "up": bf16("A N R", "weights(R)"),
        "adapters": i32("T", "adapters_of_requests(Q, A)"),
        "scale": 1.5,
        "start": "S",
    },
    updates={"y": bf16("T W")},
    # Llama 3 8B, with Q requests: the queries in prefill, and the up half of the MLP in decoding.
    timed=[
        {"T": 8192, "Q": 16, "A": 7, "R": 16, "N": 4096, "S": 0, "W": 6144},
        {"T": 128, "Q": 128, "A": 31, "R": 16, "N": 14336, "S": 14336, "W": 28672},
    ],
    small=[
        {"T": 131, "Q": 8, "A": 3, "R": 8, "N": 45, "S": 3, "W": 53},
        {"T": 37, "Q": 36, "A": 5, "R": 33, "N": 136, "S": 8, "W": 144},
    ],
    regimes="small large zeros sorted",
    bytes="(4*N + 2*R)*T*A/(A + 1) + 2*A*N*R + 4*T",
    flops="2*T*R*N*A/(A + 1)",
    peers=[expand_by_all],
)
def lora_expand(low: Tensor, up: Tensor, adapters: Tensor, scale: float, start: int, y: Tensor) -> Tensor:
    """Add each token's low-rank row, times the up matrix of its adapter, to N columns of the output.

    An adapter is from 0 to A − 1, or −1 for none, which leaves the row as it is. They come in runs, one for
    each request, and in decoding a run is one token.
    """
    change = torch.einsum("tr,tnr->tn", low, up[adapters]) * (adapters >= 0)[:, None]
    y[:, start : start + up.shape[1]] += scale * change
    return y
