"""A server's tables of pages. A page holds S tokens, and a sequence has at most M pages."""

import torch
import torch.nn.functional as F
from torch import Tensor

from nearlight.spec import i32, i64, task
from nearlight_child.draws import Draw

MULTIPLIER, PRIME = 950706376, 2**31 - 1


def running(draw: Draw, capacity: int) -> Tensor:
    if draw.regime == "hot":
        return draw.integers(capacity)
    return (torch.arange(draw.shape[0], device=draw.device) + draw.of(1).integers(capacity)) % capacity


def slots_by_sequence(table: Tensor, offsets: Tensor, at: Tensor, size: int) -> Tensor:
    rows, starts, slots = table.tolist(), offsets.tolist(), [-1] * len(at)
    for b, row in enumerate(rows):
        for token in range(starts[b], starts[b + 1]):
            page, within = divmod(int(at[token]), size)
            slots[token] = row[page] * size + within
    return torch.tensor(slots)


@task(
    inputs={
        "table": i32("B M", "distinct(B*M)"),
        "offsets": i32("B+1", "offsets(T - T // 16)"),
        "at": i32("T", "running(M*S)"),
        "size": "S",
    },
    outputs={"slots": i64("T")},
    timed=[  # a long prefill, and a step of decoding
        {"T": 1048576, "B": 256, "M": 2048, "S": 16},
        {"T": 256, "B": 240, "M": 512, "S": 16},
    ],
    small=[{"T": 37, "B": 11, "M": 5, "S": 3}, {"T": 1031, "B": 1, "M": 67, "S": 16}],
    regimes="zeros equal hot highest",
    bytes="8*T + 4*(T + T/S)*15/16 + 4*B",
    also=[slots_by_sequence],
)
def slot_mapping(table: Tensor, offsets: Tensor, at: Tensor, size: int) -> Tensor:
    """Give each new token its slot in a paged cache, from its position and its sequence's pages.

    Sequence b has the tokens from `offsets[b]` up to `offsets[b + 1]`, and may have none. The offsets rise
    from 0; the tokens from the last on are padding, and get −1. A position in `at` is from 0 to M·S − 1.
    """
    tokens = torch.arange(len(at), dtype=offsets.dtype, device=at.device)
    sequence = torch.bucketize(tokens, offsets[:-1], right=True) - 1
    return torch.where(tokens < offsets[-1], table[sequence, at // size].long() * size + at % size, -1)


def masked_select(table: Tensor, lengths: Tensor, size: int) -> tuple[Tensor, ...]:
    counts = (lengths / size).ceil().long()
    pages = table.masked_select(torch.arange(table.shape[1]) < counts[:, None])
    padded = F.pad(pages, (0, table.numel() - len(pages)), value=-1)
    return F.pad(counts.cumsum(0), (1, 0)), padded, lengths - (counts - 1) * size


@task(
    inputs={"table": i32("B M", "distinct(B*M)"), "lengths": i32("B", "integers(M*S).add(1)"), "size": "S"},
    outputs={"offsets": i32("B+1"), "pages": i32("B*M"), "last_lengths": i32("B")},
    timed=[{"B": 1024, "M": 8192, "S": 16}, {"B": 8, "M": 512, "S": 16}],  # contexts of 128k and 8k tokens
    small=[{"B": 1031, "M": 3, "S": 3}, {"B": 1, "M": 67, "S": 128}, {"B": 37, "M": 131, "S": 2}],
    regimes="lowest highest hot",
    bytes="4*B*M + 2*B*M + 12*B",  # half of the table is in use
    also=[masked_select],
)
def page_table_to_csr(table: Tensor, lengths: Tensor, size: int) -> tuple[Tensor, ...]:
    """Put the pages that sequences use end to end, and give their offsets and the tokens in each last page.

    A length is from 1 to M·S. After the pages in use, `pages` holds −1.
    """
    counts = (lengths + size - 1) // size
    offsets = F.pad(counts.cumsum(0), (1, 0))
    column = torch.arange(table.shape[1], device=table.device)
    places = torch.where(column < counts[:, None], offsets[:-1, None] + column, table.numel())
    pages = table.new_full((table.numel() + 1,), -1)  # the last place takes what is not in use
    pages[places] = table
    return offsets, pages[:-1], (lengths - 1) % size + 1


def page_by_page(
    lengths: Tensor, added: Tensor, free: Tensor, size: int, table: Tensor
) -> tuple[Tensor, Tensor]:
    taken = 0
    for b, (length, more) in enumerate(zip(lengths.tolist(), added.tolist(), strict=True)):
        for position in range(length, length + more):
            if position % size == 0:
                table[b, position // size], taken = free[taken], taken + 1
    return torch.tensor([taken]), table


@task(
    inputs={
        "lengths": i32("B", "integers(M*S - A + 1)"),
        "added": i32("B", "integers(A + 1)"),
        "free": i32("B*(A/S+1)", "distinct(B*M)"),
        "size": "S",
    },
    outputs={"taken": i32("1")},
    updates={"table": i32("B M", "integers(B*M)")},
    timed=[  # chunks of prefill, and a step of speculative decoding
        {"B": 1024, "M": 2048, "S": 16, "A": 8192},
        {"B": 256, "M": 512, "S": 16, "A": 4},
    ],
    small=[{"B": 1031, "M": 5, "S": 3, "A": 4}, {"B": 3, "M": 131, "S": 16, "A": 1500}],
    regimes="lowest highest hot",
    bytes="8*B + 8*B*A/(2*S) + 4",
    also=[page_by_page],
)
def page_allocate(
    lengths: Tensor, added: Tensor, free: Tensor, size: int, table: Tensor
) -> tuple[Tensor, Tensor]:
    """Hand free pages, in their order, to the sequences that outgrow their last one, and count them.

    A sequence has just the pages that its length needs, and grows by 0 to A tokens, to at most M·S. The
    sequences are served in their order, and `free` is long enough.
    """
    starts = torch.arange(table.shape[1], device=table.device) * size
    is_new = (starts >= lengths[:, None]) & (starts < (lengths + added)[:, None])
    return is_new.sum().view(1), table.masked_scatter_(is_new, free)


def token_by_token(tokens: Tensor, salts: Tensor) -> Tensor:
    hashes = []
    for blocks, value in zip(tokens.tolist(), salts.tolist(), strict=True):
        for block in blocks:
            for token in block:
                value = (value * MULTIPLIER + token) % PRIME
            hashes.append(value)
    return torch.tensor(hashes).view(tokens.shape[:2])


@task(
    inputs={"tokens": i32("B N S", "integers(262144)"), "salts": i32("B", "integers(2**31 - 1)")},
    outputs={"hashes": i32("B N")},
    timed=[{"B": 256, "N": 8192, "S": 16}, {"B": 1, "N": 512, "S": 16}],  # prompts of 128k and 8k tokens
    small=[{"B": 3, "N": 37, "S": 3}, {"B": 1, "N": 1031, "S": 16}, {"B": 67, "N": 1, "S": 5}],
    regimes="lowest highest hot",
    also=[token_by_token],
)
def prefix_block_hash(tokens: Tensor, salts: Tensor) -> Tensor:
    """Hash every prefix of whole blocks of a prompt, as a prefix cache does.

    A hash starts as the prompt's salt, and each token makes it `(hash * MULTIPLIER + token) % PRIME`. It is
    kept after each block of S tokens. A salt is from 0 to `PRIME` − 1, and a token from 0 to 2¹⁸ − 1.
    """
    blocks = torch.zeros_like(tokens[..., 0], dtype=torch.int64)
    for token in tokens.unbind(2):
        blocks = (blocks * MULTIPLIER + token) % PRIME
    hashes = torch.cat([salts[:, None], blocks], 1)
    weight = MULTIPLIER ** tokens.shape[2]
    for level in range(tokens.shape[1].bit_length()):  # each round doubles the blocks that a hash covers
        weight %= PRIME
        earlier = F.pad(hashes[:, : -(2**level)], (2**level, 0))
        hashes, weight = (earlier * weight + hashes) % PRIME, weight * weight
    return hashes[:, 1:]
