"""Mamba's scans and steps, and other recurrences of single numbers."""

import torch
import torch.nn.functional as F
from torch import Tensor

from nearlight.spec import bf16, f32, i32, task
from nearlight_child.draws import Draw

SCAN = {
    "x": bf16("B T D"),
    "dt": bf16("B T D", "uniform(-7, -2).exp()"),
    "a": f32("D N", "uniform(-16, -1)"),
    "b": bf16("B T N"),
    "c": bf16("B T N"),
    "skip": f32("D", "gaussian()"),
}
SCANS = [{"B": 3, "T": 37, "D": 24, "N": 19}, {"B": 1, "T": 261, "D": 11, "N": 16}]
CHUNKED = {"dt": f32("C H L", "uniform(-7, -2).exp()"), "logs": f32("C H L", "running_logs(dt)")}
CHUNKS = [
    {"C": 3, "L": 19, "H": 6, "G": 2, "P": 11, "N": 24},
    {"C": 1, "L": 139, "H": 2, "G": 1, "P": 64, "N": 32},
]
MAMBA_2 = [  # 2.7B, and 130M on a short prompt
    {"C": 64, "L": 256, "H": 80, "G": 1, "P": 64, "N": 128},
    {"C": 4, "L": 256, "H": 24, "G": 1, "P": 64, "N": 128},
]


def scanned(kept: Tensor, h: Tensor) -> Tensor:
    # h[:, t] += kept[:, t] * h[:, t - 1] for each t in turn. Each round doubles the steps that are covered.
    for level in range(h.shape[1].bit_length()):
        step = 2**level
        h = torch.cat([h[:, :step], h[:, step:] + kept[:, step:] * h[:, :-step]], 1)
        kept = torch.cat([kept[:, :step], kept[:, step:] * kept[:, :-step]], 1)
    return h


def gates(draw: Draw) -> Tensor:
    """Each channel forgets at a pace of its own, and some not at all."""
    return (-draw.of(draw.shape[-1]).uniform(-8, 1).exp() * draw.uniform()).exp()


def stepwise_recurrence(a: Tensor, x: Tensor, first: Tensor) -> Tensor:
    states = [first]
    for kept, added in zip(a.unbind(1), x.unbind(1), strict=True):
        states.append(kept * states[-1] + added)
    return torch.stack(states[1:], 1)


@task(
    inputs={"a": bf16("B T D", "gates()"), "x": bf16("B T D"), "first": f32("B D")},
    outputs={"h": bf16("B T D")},
    timed=[{"B": 8, "T": 4096, "D": 2560}, {"B": 1, "T": 512, "D": 2560}],  # RecurrentGemma 2B
    small=[{"B": 3, "T": 37, "D": 131}, {"B": 1, "T": 1031, "D": 11}],
    also=[stepwise_recurrence],
)
def linear_recurrence(a: Tensor, x: Tensor, first: Tensor) -> Tensor:
    """Run h = a·h + x along time in every channel, and keep each h.

    h starts as `first`, and `a` is from 0 to 1.
    """
    return scanned(a, torch.cat([x[:, :1] + a[:, :1] * first[:, None], x[:, 1:]], 1))


def stepwise_scan(x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, skip: Tensor) -> Tensor:
    h, y = torch.zeros(()), []
    for x_t, dt_t, b_t, c_t in zip(*(tensor.unbind(1) for tensor in (x, dt, b, c)), strict=True):
        h = (dt_t[..., None] * a).exp() * h + (dt_t * x_t)[..., None] * b_t[:, None]
        y.append((h * c_t[:, None]).sum(-1))
    return torch.stack(y, 1) + skip * x


@task(
    inputs=SCAN,
    outputs={"y": bf16("B T D")},
    timed=[
        {"B": 2, "T": 2048, "D": 5120, "N": 16},
        {"B": 1, "T": 512, "D": 1536, "N": 16},
    ],  # Mamba 2.8B, 130M
    small=SCANS,
    also=[stepwise_scan],
)
def selective_scan(x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, skip: Tensor) -> Tensor:
    """Run Mamba's scan, in which each channel has N states with decays of their own.

    The states start at zero. The steps `dt` are positive, and the rates `a` negative.
    """
    h = scanned((dt[..., None] * a).exp(), (dt * x)[..., None] * b[:, :, None])
    return (h * c[:, :, None]).sum(-1) + skip * x


def autograd(d_y: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
    leaves = [x.detach().requires_grad_() for x in tensors]
    with torch.enable_grad():
        loss = (stepwise_scan(*leaves) * d_y).sum()
    return torch.autograd.grad(loss, leaves)


@task(
    inputs={"d_y": bf16("B T D"), **SCAN},
    outputs={
        "d_x": bf16("B T D"),
        "d_dt": bf16("B T D"),
        "d_a": f32("D N"),
        "d_b": bf16("B T N"),
        "d_c": bf16("B T N"),
        "d_skip": f32("D"),
    },
    timed=[
        {"B": 1, "T": 2048, "D": 5120, "N": 16},
        {"B": 1, "T": 512, "D": 1536, "N": 16},
    ],  # Mamba 2.8B, 130M
    small=SCANS,
    regimes="small large zeros",
    also=[autograd],
)
def selective_scan_backward(
    d_y: Tensor, x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, skip: Tensor
) -> tuple[Tensor, ...]:
    """Give the gradients of Mamba's scan for all its inputs.

    The states h start at zero. For each token, `h = exp(dt * a) * h + dt * x * b`, and then
    `y = h @ c + skip * x`. The steps `dt` are positive, and the rates `a` negative.
    """
    kept, added = (dt[..., None] * a).exp(), (dt * x)[..., None] * b[:, :, None]
    h = scanned(kept, added)
    d_h = scanned(kept.roll(-1, 1).flip(1), (d_y[..., None] * c[:, :, None]).flip(1)).flip(1)
    d_exponent, d_input = d_h * (h - added), (d_h * b[:, :, None]).sum(-1)
    return (
        d_input * dt + d_y * skip,
        d_input * x + (d_exponent * a).sum(-1),
        (d_exponent * dt[..., None]).sum((0, 1)),
        (d_h * (dt * x)[..., None]).sum(2),
        (h * d_y[..., None]).sum(2),
        (d_y * x).sum((0, 1)),
    )


@task(
    inputs={
        "x": bf16("B H P"),
        "dt": bf16("B H", "gaussian()"),
        "dt_bias": f32("H", "uniform(-4, -1)"),
        "a": f32("H", "uniform(-16, -1)"),
        "b": bf16("B G N"),
        "c": bf16("B G N"),
        "skip": f32("H", "gaussian()"),
        "slots": i32("B", "distinct(S)"),
    },
    outputs={"y": bf16("B H P")},
    updates={"states": f32("S H P N", stored=True)},
    timed=[  # Nemotron-H 8B
        {"B": 64, "H": 128, "G": 8, "P": 64, "N": 128, "S": 80},
        {"B": 1, "H": 128, "G": 8, "P": 64, "N": 128, "S": 8},
    ],
    small=[
        {"B": 19, "H": 6, "G": 2, "P": 24, "N": 11, "S": 23},
        {"B": 3, "H": 11, "G": 1, "P": 64, "N": 37, "S": 3},
    ],
    bytes="B*(8*H*P*N + 4*H*P + 2*H + 4*G*N + 4) + 12*H",
)
def selective_state_step(
    x: Tensor,
    dt: Tensor,
    dt_bias: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    skip: Tensor,
    slots: Tensor,
    states: Tensor,
) -> tuple[Tensor, Tensor]:
    """Take one token of each sequence through Mamba 2's recurrence, on its slot in a pool of states.

    The slots are distinct, from 0 to S − 1. The rates `a` are negative, and H is a multiple of G.
    """
    b, c = (y.repeat_interleave(x.shape[1] // y.shape[1], 1)[:, :, None] for y in (b, c))
    dt = F.softplus(dt + dt_bias)
    state = (dt * a).exp()[..., None, None] * states[slots] + (dt[..., None] * x)[..., None] * b
    states[slots] = state.to(states.dtype)
    return (state * c).sum(-1) + skip[:, None] * x, states


def running_logs(draw: Draw, dt: Tensor) -> Tensor:
    return (-dt * draw.of(draw.shape[1], 1).uniform(-2, 2.7).exp()).cumsum(-1)


def by_head(x: Tensor, heads: int) -> Tensor:
    return x.transpose(1, 2).repeat_interleave(heads // x.shape[2], 1)  # heads in a row share a group


def stepwise_states(x: Tensor, b: Tensor, dt: Tensor, logs: Tensor, state: Tensor) -> Tensor:
    kept, states = logs.diff(prepend=torch.zeros_like(logs[..., :1])).exp(), []
    x, b = x.transpose(1, 2) * dt[..., None], by_head(b, x.shape[2])
    for t in range(x.shape[2]):
        state = kept[:, :, t, None, None] * state + x[:, :, t, :, None] * b[:, :, t, None]
        states.append(state)
    return torch.stack(states, 2)


def stepwise_state(x: Tensor, b: Tensor, dt: Tensor, logs: Tensor) -> Tensor:
    return stepwise_states(x, b, dt, logs, torch.zeros(()))[:, :, -1]


def rounding_state(x: Tensor, b: Tensor, dt: Tensor, logs: Tensor) -> Tensor:
    weighted = by_head(b, x.shape[2]) * (dt * (logs[..., -1:] - logs).exp())[..., None]
    return x.permute(0, 2, 3, 1) @ weighted.bfloat16().float()


@task(
    inputs={"x": bf16("C L H P"), "b": bf16("C L G N"), **CHUNKED},
    outputs={"states": bf16("C H P N", limit=3.9e-3)},
    timed=MAMBA_2,
    small=CHUNKS,
    regimes="small large zeros",
    # Up to half of the tokens have decayed away by a chunk's end, and need not be read.
    bytes="C*L*H*P + 2*C*L*G*N + 6*C*H*L + 2*C*H*P*N",
    flops="C*L*H*P*N",
    also=[stepwise_state, rounding_state],
)
def ssd_chunk_state(x: Tensor, b: Tensor, dt: Tensor, logs: Tensor) -> Tensor:
    """Give what each of C chunks of L tokens adds to Mamba 2's state.

    The steps `dt` are positive. `logs` holds a chunk's running sums of logarithmic decays, so it falls from 0
    by up to 2 for each token. H is a multiple of G.
    """
    weights = dt * (logs[..., -1:] - logs).exp()
    return (x.permute(0, 2, 3, 1) * weights[:, :, None]) @ by_head(b, x.shape[2])


def stepwise_output(
    x: Tensor, b: Tensor, c: Tensor, dt: Tensor, logs: Tensor, states: Tensor, skip: Tensor
) -> Tensor:
    y = torch.einsum("chlpn,chln->clhp", stepwise_states(x, b, dt, logs, states), by_head(c, len(skip)))
    return y + skip[:, None] * x


def rounding_output(
    x: Tensor, b: Tensor, c: Tensor, dt: Tensor, logs: Tensor, states: Tensor, skip: Tensor
) -> Tensor:
    b, c = by_head(b, len(skip)), by_head(c, len(skip))
    weights = (c @ b.mT * (logs[..., None] - logs[:, :, None]).exp() * dt[:, :, None]).tril()
    y = (
        weights.bfloat16().float() @ x.transpose(1, 2)
        + (c * logs.exp()[..., None]).bfloat16().float() @ states.mT
    )
    return y.transpose(1, 2) + skip[:, None] * x


@task(
    inputs={
        "x": bf16("C L H P"),
        "b": bf16("C L G N"),
        "c": bf16("C L G N"),
        **CHUNKED,
        "states": bf16("C H P N", "normal().div(4)"),
        "skip": f32("H", "gaussian()"),
    },
    outputs={"y": bf16("C L H P", limit=3.9e-3)},
    timed=MAMBA_2,
    small=CHUNKS,
    regimes="small large zeros",
    flops="2*C*L*H*P*N",
    also=[stepwise_output, rounding_output],
)
def ssd_chunk_output(
    x: Tensor, b: Tensor, c: Tensor, dt: Tensor, logs: Tensor, states: Tensor, skip: Tensor
) -> Tensor:
    """Give Mamba 2's outputs for C chunks of L tokens, from each chunk's entering state and its own tokens.

    The steps `dt` are positive. `logs` holds a chunk's running sums of logarithmic decays, so it falls from 0
    by up to 2 for each token. H is a multiple of G.
    """
    b, c = by_head(b, len(skip)), by_head(c, len(skip))
    weights = (c @ b.mT * (logs[..., None] - logs[:, :, None]).exp() * dt[:, :, None]).tril()
    y = weights @ x.transpose(1, 2) + c @ states.mT * logs.exp()[..., None]
    return y.transpose(1, 2) + skip[:, None] * x
