"""The gates and short convolutions around a recurrence, and the classic cells."""

import torch
import torch.nn.functional as F
from torch import Tensor

from nearlight.spec import bf16, f32, i32, task

CHUNK = 64
FILTER = {"weight": bf16("D W", "weights(W)"), "bias": bf16("D", "gaussian()")}
BATCHES = [{"B": 16384, "D": 1024}, {"B": 1, "D": 1024}]  # GNMT's width
CELLS = [{"B": 67, "D": 37}, {"B": 17, "D": 136}]


def chunk_by_chunk(gates: Tensor, scale: float) -> Tensor:
    return torch.cat(
        [-scale * F.softplus(-part, threshold=40).cumsum(1) for part in gates.split(CHUNK, 1)], 1
    )


@task(
    inputs={"gates": bf16("B T D"), "scale": 0.0625},
    outputs={"logs": f32("B T D")},
    timed=[{"B": 8, "T": 8192, "D": 1024}, {"B": 1, "T": 512, "D": 1024}],  # GLA 1.3B
    small=[{"B": 3, "T": 67, "D": 11}, {"B": 1, "T": 197, "D": 136}],
    regimes="small large shifted negative zeros",
    also=[chunk_by_chunk],
)
def gate_cumsum(gates: Tensor, scale: float) -> Tensor:
    """Give the running sums of the gates' scaled log-sigmoids, within chunks of 64 tokens."""
    logs = F.pad(F.logsigmoid(gates) * scale, (0, 0, 0, -gates.shape[1] % CHUNK))
    return logs.unflatten(1, (-1, CHUNK)).cumsum(2).flatten(1, 2)[:, : gates.shape[1]]


def convolved(rows: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.silu(F.conv1d(rows.mT, weight[:, None], bias, groups=len(bias))).mT


def conv1d_by_sequence(x: Tensor, weight: Tensor, bias: Tensor, offsets: Tensor) -> Tensor:
    sequences = [rows for rows in x.split(offsets.diff().tolist()) if len(rows)]
    return torch.cat(
        [convolved(F.pad(rows, (0, 0, weight.shape[1] - 1, 0)), weight, bias) for rows in sequences]
    )


@task(
    inputs={"x": bf16("T D"), **FILTER, "offsets": i32("B+1", "offsets(T)")},
    outputs={"y": bf16("T D")},
    timed=[
        {"T": 16384, "D": 5376, "W": 4, "B": 16},
        {"T": 512, "D": 1792, "W": 4, "B": 1},
    ],  # Mamba 2 2.7B, 130M
    small=[{"T": 131, "D": 24, "W": 4, "B": 19}, {"T": 37, "D": 131, "W": 3, "B": 1}],
    regimes="small large shifted zeros equal",
    also=[conv1d_by_sequence],
)
def causal_conv1d(x: Tensor, weight: Tensor, bias: Tensor, offsets: Tensor) -> Tensor:
    """Convolve each channel with its last few values within the sequence, and apply SiLU.

    The sequences lie end to end. `offsets` rises from 0 to T, and a sequence may be empty. W is at most 4.
    """
    tokens = torch.arange(len(x), dtype=offsets.dtype, device=x.device)
    position = tokens - offsets[torch.bucketize(tokens, offsets, right=True) - 1]
    y = bias
    for lag, tap in enumerate(weight.flip(1).unbind(1)):
        y = y + torch.where(position[:, None] >= lag, x.roll(lag, 0), 0) * tap
    return F.silu(y)


def conv1d_step(
    x: Tensor, weight: Tensor, bias: Tensor, slots: Tensor, windows: Tensor
) -> tuple[Tensor, Tensor]:
    rows = torch.cat([windows.index_select(0, slots), x[:, None]], 1)
    return convolved(rows, weight, bias)[:, 0], windows.index_copy_(0, slots.long(), rows[:, 1:].bfloat16())


@task(
    inputs={"x": bf16("B D"), **FILTER, "slots": i32("B", "distinct(S)")},
    outputs={"y": bf16("B D")},
    updates={"windows": bf16("S W-1 D", stored=True)},
    timed=[{"B": 1024, "D": 8192, "W": 4, "S": 2048}, {"B": 1, "D": 8192, "W": 4, "S": 256}],  # Qwen3-Next
    small=[{"B": 67, "D": 37, "W": 4, "S": 101}, {"B": 3, "D": 1031, "W": 2, "S": 3}],
    bytes="4*B*W*D + 2*D*(W + 1) + 4*B",
    also=[conv1d_step],
)
def causal_conv1d_step(
    x: Tensor, weight: Tensor, bias: Tensor, slots: Tensor, windows: Tensor
) -> tuple[Tensor, Tensor]:
    """Convolve one new token of each sequence with its window of earlier ones, apply SiLU, and shift it in.

    The slots are distinct, from 0 to S − 1. A window has its oldest token first. W is from 2 to 4.
    """
    rows = torch.cat([windows[slots], x[:, None]], 1)
    windows[slots] = rows[:, 1:].to(windows.dtype)
    return F.silu((rows * weight.mT).sum(1) + bias), windows


def lerp(x: Tensor, last: Tensor, ratios: Tensor) -> Tensor:
    before = x.roll(1, 1)
    before[:, 0] = last
    return torch.stack([x.lerp(before, ratio) for ratio in ratios])


@task(
    inputs={"x": bf16("B T D"), "last": bf16("B D"), "ratios": bf16("M D", "uniform()")},
    outputs={"mixed": bf16("M B T D")},
    timed=[{"B": 4, "T": 4096, "D": 2048, "M": 6}, {"B": 8, "T": 1, "D": 2048, "M": 6}],  # RWKV-7 1.5B
    small=[{"B": 3, "T": 37, "D": 24, "M": 5}, {"B": 3, "T": 1, "D": 1031, "M": 1}],
    also=[lerp],
)
def token_shift(x: Tensor, last: Tensor, ratios: Tensor) -> Tensor:
    """Mix each token with the one before it, by each of M learned ratios for every channel.

    `last` is the token before each sequence's first.
    """
    before = torch.cat([last[:, None], x[:, :-1]], 1)
    return x + (before - x) * ratios[:, None, None]


def torch_lstm(from_input: Tensor, from_hidden: Tensor, bias: Tensor, c: Tensor) -> tuple[Tensor, ...]:
    gates, width = (from_input + from_hidden).flatten(1), bias.numel()
    weights = torch.eye(width), torch.zeros(width, c.shape[1])
    return torch.lstm_cell(gates, (c, c), *weights, bias.flatten(), torch.zeros(width))


@task(
    inputs={"from_input": bf16("B 4 D"), "from_hidden": bf16("B 4 D"), "bias": bf16("4 D"), "c": bf16("B D")},
    outputs={"new_h": bf16("B D"), "new_c": bf16("B D")},
    timed=BATCHES,
    small=CELLS,
    also=[torch_lstm],
)
def lstm_cell(from_input: Tensor, from_hidden: Tensor, bias: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
    """Give an LSTM's output and new cell, from its input's and its hidden state's products with weights."""
    write, forget, candidate, read = (from_input + from_hidden + bias).unbind(1)
    c = forget.sigmoid() * c + write.sigmoid() * candidate.tanh()
    return read.sigmoid() * c.tanh(), c


def torch_gru(from_input: Tensor, from_hidden: Tensor, biases: Tensor, h: Tensor) -> Tensor:
    """With weights of zero, a row's products enter as its biases."""
    zero = torch.zeros(3 * h.shape[1], h.shape[1])
    rows = zip(
        h[:, None], (from_input + biases[0]).flatten(1), (from_hidden + biases[1]).flatten(1), strict=True
    )
    return torch.cat([torch.gru_cell(row, row, zero, zero, first, second) for row, first, second in rows])


@task(
    inputs={
        "from_input": bf16("B 3 D"),
        "from_hidden": bf16("B 3 D"),
        "biases": bf16("2 3 D"),
        "h": bf16("B D"),
    },
    outputs={"new_h": bf16("B D")},
    timed=BATCHES,
    small=CELLS,
    also=[torch_gru],
)
def gru_cell(from_input: Tensor, from_hidden: Tensor, biases: Tensor, h: Tensor) -> Tensor:
    """Give a GRU's new state, from its input's and its hidden state's products with weights."""
    from_input, from_hidden = from_input + biases[0], from_hidden + biases[1]
    reset, keep = (from_input[:, :2] + from_hidden[:, :2]).sigmoid().unbind(1)
    return (from_input[:, 2] + reset * from_hidden[:, 2]).tanh().lerp(h, keep)
