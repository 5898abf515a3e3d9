"""The ways to write each task of the suite in PyTorch.

A function here takes a task's inputs and outputs, and returns its spellings by name. What it does before it
returns is not timed, such as widening indices to int64. A spelling returns the results, which may be new.
"""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

Spellings = dict[str, Callable[[], Tensor | Sequence[Tensor]]]

BY_TASK: dict[str, Callable[..., Spellings]] = {}


def task(function: Callable[..., Spellings]) -> Callable[..., Spellings]:
    BY_TASK[function.__name__.replace("_", "-")] = function
    return function


def _assign(target: Tensor, index: object, values: Tensor) -> Tensor:
    target[index] = values  # type: ignore[index]
    return target


@task
def row_gather(table: Tensor, rows: Tensor, picked: Tensor) -> Spellings:
    wide = rows.long()
    return {
        "index_select": lambda: torch.index_select(table, 0, wide, out=picked),
        "embedding": lambda: F.embedding(rows, table),
        "table[rows]": lambda: table[wide],
    }


@task
def row_scatter(values: Tensor, rows: Tensor, table: Tensor) -> Spellings:
    wide = rows.long()
    return {
        "index_copy_": lambda: table.index_copy_(0, wide, values),
        "index_put_": lambda: _assign(table, wide, values),
    }


@task
def paged_kv_append(fresh: Tensor, slots: Tensor, cache: Tensor) -> Spellings:
    by_slot, wide, halves = cache.flatten(1, 2), slots.long(), fresh.transpose(0, 1)
    return {
        "index_copy_": lambda: by_slot.index_copy_(1, wide, halves),
        "index_put_": lambda: _assign(by_slot, (slice(None), wide), halves),
    }


@task
def kv_gather(cache: Tensor, pages: Tensor, dense: Tensor) -> Spellings:
    wide = pages.flatten().long()
    by_page = dense.view(2, len(wide), *cache.shape[2:])

    def each_half() -> Tensor:
        for half in range(2):
            torch.index_select(cache[half], 0, wide, out=by_page[half])
        return dense

    return {"index_select twice": each_half, "cache[:, pages]": lambda: cache[:, wide]}


@task
def kv_block_copy(sources: Tensor, targets: Tensor, cache: Tensor) -> Spellings:
    sources, targets = sources.long(), targets.long()
    return {
        "index, index_put_": lambda: _assign(
            cache, (slice(None), slice(None), targets), cache[:, :, sources]
        ),
        "index_select, index_copy_": lambda: cache.index_copy_(2, targets, cache.index_select(2, sources)),
    }


def _joins(pieces: Sequence[Tensor], joined: Tensor) -> Spellings:
    parts = joined.split([piece.shape[-1] for piece in pieces], -1)

    def copies() -> Tensor:
        for part, piece in zip(parts, pieces, strict=True):
            part.copy_(piece)
        return joined

    def foreach() -> Tensor:
        torch._foreach_copy_(list(parts), list(pieces))
        return joined

    return {
        "cat": lambda: torch.cat(list(pieces), -1, out=joined),
        "copy_": copies,
        "_foreach_copy_": foreach,
    }


@task
def mla_concat(content: Tensor, rotary: Tensor, keys: Tensor) -> Spellings:
    return _joins([content, rotary[:, None].expand(-1, content.shape[1], -1)], keys)


@task
def concatenate(*tensors: Tensor) -> Spellings:
    return _joins(tensors[:-1], tensors[-1])


@task
def multi_tensor_pack(*tensors: Tensor) -> Spellings:
    return _joins([gradient.flatten() for gradient in tensors[:-1]], tensors[-1])


@task
def moe_permute(tokens: Tensor, places: Tensor, routed: Tensor) -> Spellings:
    wide = places.long()
    owners = wide.flatten().argsort() // places.shape[1]
    return {
        "index_select, inverse given": lambda: torch.index_select(tokens, 0, owners, out=routed),
        "index_put_": lambda: _assign(routed, wide, tokens[:, None]),
    }


@task
def moe_combine(results: Tensor, places: Tensor, weights: Tensor, combined: Tensor) -> Spellings:
    wide, narrow = places.long(), weights.to(results.dtype)
    # The first two round the weights, which the task's gate would refuse.
    return {
        "embedding_bag": lambda: F.embedding_bag(wide, results, mode="sum", per_sample_weights=narrow),
        "index, bmm": lambda: torch.bmm(narrow[:, None], results[wide]),
        "index, mul, sum": lambda: (results[wide] * weights[..., None]).sum(1).to(combined.dtype),
    }


@task
def roll(images: Tensor, shift: Tensor, rolled: Tensor) -> Spellings:
    by = int(shift)
    pixels = torch.arange(images.shape[1] * images.shape[2], device=images.device).view(images.shape[1:3])
    sources = pixels.roll((-by, -by), (0, 1)).flatten()
    up, left = by % images.shape[1], by % images.shape[2]

    def copies() -> Tensor:
        for to_rows, rows in (
            (slice(0, -up or None), slice(up, None)),
            (slice(images.shape[1] - up, None), slice(0, up)),
        ):
            rolled[:, to_rows, : images.shape[2] - left] = images[:, rows, left:]
            rolled[:, to_rows, images.shape[2] - left :] = images[:, rows, :left]
        return rolled

    return {
        "roll": lambda: images.roll((-by, -by), (1, 2)),
        "four copy_": copies,
        "index_select": lambda: images.flatten(1, 2).index_select(1, sources),
    }


def _real_rows(offsets: Tensor, longest: int) -> Tensor:
    """Of the padded batch, with its first two axes as one."""
    return (torch.arange(longest, device=offsets.device) < offsets.diff()[:, None]).flatten().nonzero()[:, 0]


@task
def varlen_pad(packed: Tensor, offsets: Tensor, longest: Tensor, padded: Tensor) -> Spellings:
    rows, wide, lengths = _real_rows(offsets, int(longest)), offsets.long(), [int(longest)]
    return {
        "zero_, index_copy_, rows given": lambda: padded.flatten(0, 1).zero_().index_copy_(0, rows, packed),
        "jagged to padded": lambda: torch.ops.aten._jagged_to_padded_dense_forward(packed, [wide], lengths),
    }


@task
def varlen_unpad(padded: Tensor, offsets: Tensor, total: Tensor, packed: Tensor) -> Spellings:
    rows, wide, count = _real_rows(offsets, padded.shape[1]), offsets.long(), int(total)
    return {
        "index_select, rows given": lambda: torch.index_select(padded.flatten(0, 1), 0, rows, out=packed),
        "padded to jagged": lambda: torch.ops.aten._padded_dense_to_jagged_forward(padded, [wide], count),
    }


@task
def transpose(matrix: Tensor, transposed: Tensor) -> Spellings:
    return {"copy_": lambda: transposed.copy_(matrix.T)}


@task
def permute_nd(images: Tensor, patches: Tensor) -> Spellings:
    return {"copy_": lambda: patches.copy_(images.permute(0, 2, 4, 1, 3, 5))}


@task
def aos_to_soa(records: Tensor, fields: Tensor) -> Spellings:
    return {"copy_": lambda: fields.copy_(records.mT)}


@task
def prefix_sum(counts: Tensor, offsets: Tensor) -> Spellings:
    def cumsum() -> Tensor:
        offsets[:1].zero_()
        torch.cumsum(counts[:-1], 0, dtype=torch.int32, out=offsets[1:])
        return offsets

    return {"cumsum": cumsum}


@task
def run_length_encode(keys: Tensor, *_: Tensor) -> Spellings:
    return {"unique_consecutive": lambda: torch.unique_consecutive(keys, return_counts=True)}


@task
def histogram(samples: Tensor, _: Tensor) -> Spellings:
    return {"bincount": lambda: torch.bincount(samples, minlength=256)}


@task
def radix_sort(keys: Tensor, values: Tensor, *_: Tensor) -> Spellings:
    def sort() -> Sequence[Tensor]:
        sorted_keys, order = keys.sort(stable=True)
        return sorted_keys, values[order]

    return {"sort, index": sort}


@task
def compaction(values: Tensor, keep: Tensor, *_: Tensor) -> Spellings:
    return {"masked_select": lambda: values.masked_select(keep)}


@task
def top_k(scores: Tensor, best: Tensor) -> Spellings:
    return {"topk": lambda: scores.topk(best.shape[1]).indices}


@task
def bit_pack(flags: Tensor, _: Tensor) -> Spellings:
    groups = F.pad(flags, (0, -len(flags) % 8)).view(torch.uint8).view(-1, 8)
    powers = (2 ** torch.arange(8, device=flags.device)).to(torch.uint8)
    return {
        "mul, sum": lambda: (groups * powers).sum(1, dtype=torch.uint8),
        "int64 product": lambda: (
            (groups.view(torch.int64) * 0x0102040810204080).view(torch.uint8)[:, 7].clone()
        ),
    }


@task
def int4_repack(by_rows: Tensor, _: Tensor) -> Spellings:
    shifts = torch.arange(0, 32, 4, dtype=torch.int32, device=by_rows.device)
    places = shifts[[0, 4, 1, 5, 2, 6, 3, 7]]
    words = by_rows.view(len(by_rows), 1, -1, 8)
    return {
        "shift, sum": lambda: (((words >> shifts[:, None, None]) & 15) << places).sum(-1, dtype=torch.int32)
    }


@task
def ragged_positions(offsets: Tensor, total: Tensor, *_: Tensor) -> Spellings:
    count = int(total)
    tokens = torch.arange(count, dtype=torch.int32, device=offsets.device)

    def numbered(sequences: Tensor) -> Sequence[Tensor]:
        return sequences, tokens - offsets.index_select(0, sequences)

    return {
        "repeat_interleave": lambda: numbered(torch.repeat_interleave(offsets.diff(), output_size=count)),
        "searchsorted": lambda: numbered(torch.searchsorted(offsets[1:], tokens, right=True, out_int32=True)),
    }


@task
def moe_align(experts: Tensor, expert_count: Tensor, blocks: Tensor, *_: Tensor) -> Spellings:
    count, size, device = int(expert_count), blocks.shape[1], experts.device
    narrow = torch.uint8 if count < 256 else torch.int16
    bounds = torch.arange(count + 1, device=device).to(narrow)
    ranks = torch.arange(experts.numel(), device=device)
    block_starts = torch.arange(len(blocks), device=device) * size

    def sort() -> Sequence[Tensor]:
        chosen, order = experts.flatten().to(narrow).sort(stable=True)
        unpadded = torch.searchsorted(chosen, bounds)
        starts = F.pad(((unpadded.diff() + size - 1) // size * size).cumsum(0), (1, 0))
        places = ranks + (starts - unpadded).index_select(0, chosen.int())
        blocks.view(-1).fill_(len(ranks)).index_copy_(0, places, order.int())
        owners = torch.searchsorted(starts[1:], block_starts, right=True)
        return blocks, owners.masked_fill(owners == count, -1), starts

    return {"sort, index_copy_": sort}
