"""Rotary positions. A head is two halves of D channels, and each channel turns with its twin."""

import math

import torch
from torch import Tensor

from nearlight.spec import bf16, f32, i32, task
from nearlight_child.draws import Draw


def rotated(heads: Tensor, angles: Tensor) -> Tensor:
    (first, second), (cos, sin) = heads.unbind(2), angles[:, None].unbind(2)
    return torch.stack([first * cos - second * sin, second * cos + first * sin], 2)


def turned(heads: Tensor, turns: Tensor) -> Tensor:
    product = torch.complex(*heads.unbind(-2)) * turns
    return torch.stack([product.real, product.imag], -2)


def complex_rope(q: Tensor, k: Tensor, table: Tensor, at: Tensor) -> tuple[Tensor, Tensor]:
    turns = torch.complex(*table.unbind(1))[at, None]
    return turned(q, turns), turned(k, turns)


@task(
    inputs={"q": bf16("T H 2 D"), "k": bf16("T K 2 D"), "table": f32("P 2 D"), "at": i32("T", "distinct(P)")},
    outputs={"new_q": bf16("T H 2 D"), "new_k": bf16("T K 2 D")},
    timed=[  # Llama 3.1 8B
        {"T": 16384, "H": 32, "K": 8, "D": 64, "P": 131072},
        {"T": 8, "H": 32, "K": 8, "D": 64, "P": 131072},
    ],
    small=[{"T": 67, "H": 6, "K": 3, "D": 11, "P": 101}, {"T": 33, "H": 2, "K": 1, "D": 64, "P": 300}],
    regimes="small large shifted zeros sorted reversed",
    bytes="2 * 2*T*(H + K)*2*D + 4*T*2*D + 4*T",  # of the table, only the T rows that are used
    also=[complex_rope],
)
def rope(q: Tensor, k: Tensor, table: Tensor, at: Tensor) -> tuple[Tensor, Tensor]:
    """Rotate queries and keys by the tabulated cosines and sines of their positions.

    The positions in `at` are distinct, from 0 to P − 1. The table may hold any values, so it must be read.
    """
    return rotated(q, table[at]), rotated(k, table[at])


def complex_sections(
    q: Tensor, k: Tensor, table: Tensor, at: Tensor, times: int, rows: int
) -> tuple[Tensor, Tensor]:
    axis = [0] * times + [1] * rows + [2] * (q.shape[-1] - times - rows)
    turns = torch.complex(*table.unbind(1)).gather(0, at[axis].mT.long())[:, None]
    return turned(q, turns), turned(k, turns)


@task(
    inputs={
        "q": bf16("T H 2 D"),
        "k": bf16("T K 2 D"),
        "table": f32("P 2 D"),
        "at": i32("3 T", "integers(P)"),
        "times": "A",
        "rows": "R",
    },
    outputs={"new_q": bf16("T H 2 D"), "new_k": bf16("T K 2 D")},
    timed=[  # Qwen2.5-VL 7B
        {"T": 16384, "H": 28, "K": 4, "D": 64, "A": 16, "R": 24, "P": 128000},
        {"T": 8, "H": 28, "K": 4, "D": 64, "A": 16, "R": 24, "P": 128000},
    ],
    small=[
        {"T": 67, "H": 6, "K": 3, "D": 11, "A": 1, "R": 7, "P": 101},
        {"T": 33, "H": 2, "K": 1, "D": 64, "A": 16, "R": 24, "P": 300},
    ],
    regimes="small large shifted zeros hot highest",
    bytes="2 * 2*T*(H + K)*2*D + 4*T*2*D*15/16 + 4*3*T",  # a few positions repeat
    also=[complex_sections],
)
def rope_multimodal(
    q: Tensor, k: Tensor, table: Tensor, at: Tensor, times: int, rows: int
) -> tuple[Tensor, Tensor]:
    """Rotate three sections of each head by a token's time, its row and its column.

    The sections have `times`, `rows` and the remaining channels. The positions in `at` are from 0 to P − 1.
    The table of cosines and sines may hold any values, so it must be read.
    """
    sections = table.tensor_split([times, times + rows], 2)
    angles = torch.cat([section[at[axis]] for axis, section in enumerate(sections)], 2)
    return rotated(q, angles), rotated(k, angles)


@task(
    inputs={
        "qkv": bf16("T H+2*K 2 D"),
        "table": f32("P 2 D"),
        "at": i32("T", "distinct(P)"),
        "slots": i32("T", "distinct(S)"),
    },
    outputs={"new_q": bf16("T H 2 D")},
    updates={"cache": bf16("2 S K 2 D", stored=True)},
    timed=[  # Llama 3.1 8B
        {"T": 16384, "H": 32, "K": 8, "D": 64, "P": 131072, "S": 65536},
        {"T": 8, "H": 32, "K": 8, "D": 64, "P": 131072, "S": 16384},
    ],
    small=[
        {"T": 67, "H": 6, "K": 3, "D": 11, "P": 101, "S": 67},
        {"T": 33, "H": 2, "K": 1, "D": 64, "P": 300, "S": 71},
    ],
    regimes="small large shifted zeros sorted",
    bytes="2 * 2*T*(H + 2*K)*2*D + 4*T*2*D + 8*T",
)
def rope_append(
    qkv: Tensor, table: Tensor, at: Tensor, slots: Tensor, cache: Tensor
) -> tuple[Tensor, Tensor]:
    """Split a packed projection, rotate its queries and keys, and write its keys and values to a cache.

    The positions in `at` are distinct, from 0 to P − 1, and so are the slots, from 0 to S − 1. The table of
    cosines and sines may hold any values, so it must be read.
    """
    heads = cache.shape[2]
    q, k, v = qkv.tensor_split([-2 * heads, -heads], 1)
    cache[:, slots] = torch.stack([rotated(k, table[at]), v]).to(cache.dtype)
    return rotated(q, table[at]), cache


def falling(draw: Draw) -> Tensor:
    (count,) = draw.shape
    return 10000 ** (-(torch.arange(count, device=draw.device) + draw.uniform()) / count)


def complex_shift(pages: Tensor, shifts: Tensor, frequencies: Tensor, keys: Tensor) -> Tensor:
    for page, shift in zip(pages.tolist(), shifts.tolist(), strict=True):
        keys[page] = turned(keys[page].float(), (1j * shift * frequencies).exp())
    return keys


@task(
    inputs={
        "pages": i32("N", "distinct(P)"),
        "shifts": i32("N", "integers(2049).sub(1024)"),
        "frequencies": f32("D", "falling()"),
    },
    updates={"keys": bf16("P S H 2 D", stored=True)},
    timed=[  # Llama 3 8B: 4,096 tokens in all layers, and 512 in one
        {"N": 8192, "P": 12288, "S": 16, "H": 8, "D": 64},
        {"N": 32, "P": 1024, "S": 16, "H": 8, "D": 64},
    ],
    small=[{"N": 37, "P": 41, "S": 3, "H": 3, "D": 11}, {"N": 3, "P": 3, "S": 16, "H": 1, "D": 64}],
    regimes="small large shifted zeros lowest",
    bytes="2 * 2*N*S*H*2*D + 8*N + 4*D",
    also=[complex_shift],
)
def kv_shift(pages: Tensor, shifts: Tensor, frequencies: Tensor, keys: Tensor) -> Tensor:
    """Rotate the keys of some cached pages again, by the distance that each page has moved.

    The pages are distinct, from 0 to P − 1. A shift is from −1,024 to 1,024, and a frequency from 0 to 1.
    """
    angles = shifts[:, None] * frequencies
    moved = rotated(keys[pages].flatten(1, 2), torch.stack([angles.cos(), angles.sin()], 1))
    keys[pages] = moved.unflatten(1, keys.shape[1:3]).to(keys.dtype)
    return keys


@task(
    inputs={
        "at": i32("T", "integers(131072)"),
        "pairs": "D",
        "base": 150000.0,
        "stretch": 32.0,
        "trained": 4096,
    },
    outputs={"table": f32("T 2 D")},
    timed=[{"T": 131072, "D": 32}, {"T": 8, "D": 32}],  # gpt-oss: its whole context, and one step
    small=[{"T": 131, "D": 11}, {"T": 37, "D": 64}],
    regimes="sorted highest",
)
def rope_table(at: Tensor, pairs: int, base: float, stretch: float, trained: int) -> Tensor:
    """Give the cosines and sines of positions, with YaRN's blend of trained and stretched frequencies.

    A position is from 0 to 131,071, so an angle needs more digits than float32 has until it is reduced.
    As in gpt-oss, the blend's ends are not rounded to whole pairs.
    """
    pair = torch.arange(pairs, dtype=torch.float64, device=at.device)
    # The blend runs from the pair that turns 32 times within the trained length to the one that turns once.
    first, last = (pairs * math.log(trained / (math.tau * turns)) / math.log(base) for turns in (32, 1))
    blend = ((pair - first) / (last - first)).clamp(0, 1)
    angles = at[:, None] * base ** (-pair / pairs) * (1 - blend + blend / stretch)
    return torch.stack([angles.cos(), angles.sin()], 1) * (1 + math.log(stretch) / 10)
