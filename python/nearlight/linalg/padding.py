"""Applies a formula for equal batches to a list, whose matrices it fills up with zeros to a few shapes."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from nearlight._library import native
from nearlight.linalg.blocks import Term

Shape = Sequence[int]
Formula = Callable[[Sequence[Any], Tensor], Sequence[Tensor]]
"""Takes a batch for each operand, and the true shapes of the first result as a [count, 2] tensor."""

# So many entries cost about as much as a further batch's calls.
_FREE_ENTRIES = {"cpu": 1 << 14, "cuda": 1 << 20}


def _batches(shapes: dict[int, Shape], free_entries: int) -> Iterator[list[int]]:
    """Smaller matrices join larger ones while about half of the batch is their own."""
    batch: list[int] = []
    rows = columns = entries = 0
    for at in sorted(shapes, key=lambda at: -max(shapes[at])):
        m, n = shapes[at]
        if batch and (len(batch) + 1) * max(rows, m) * max(columns, n) > 2 * (entries + m * n) + free_entries:
            yield batch
            batch, rows, columns, entries = [], 0, 0, 0
        batch.append(at)
        rows, columns, entries = max(rows, m), max(columns, n), entries + m * n
    yield batch


def _corners(batch: Tensor, shapes: Sequence[Shape]) -> list[Tensor]:
    step, *strides = batch.stride()
    start = batch.storage_offset()
    return [batch.as_strided(shape, strides, start + at * step) for at, shape in enumerate(shapes)]


def _padded(tensors: Sequence[Tensor]) -> Tensor:
    if tensors[0].ndim == 1:
        return _padded([vector.unsqueeze(0) for vector in tensors]).squeeze(1)
    shapes = [matrix.shape for matrix in tensors]
    batch = tensors[0].new_zeros(len(tensors), *map(max, zip(*shapes, strict=True)))
    native().combine([Term(matrix, at) for at, matrix in enumerate(tensors)], [], 0j, _corners(batch, shapes))
    return batch


def apply(
    formula: Formula,
    operands: Sequence[Sequence[Tensor | None]],
    results: Sequence[Sequence[Shape]],
    kind_of: Callable[[int, int], Hashable],
) -> list[tuple[Tensor, ...]]:
    """For each item's operands, its results of the given shapes. It is not differentiable.

    Only items that lack the same operands, and whose first results' shapes are of one kind, share a batch.
    """
    kinds: dict[Hashable, list[int]] = {}
    for at, (own, shapes) in enumerate(zip(operands, results, strict=True)):
        lacks = tuple(operand is None for operand in own)
        kinds.setdefault((lacks, 0 in shapes[0], kind_of(*shapes[0])), []).append(at)
    found: dict[int, tuple[Tensor, ...]] = {}
    for kin in kinds.values():
        device = next(operand.device for operand in operands[kin[0]] if operand is not None)
        extents: dict[int, Shape] = {at: [max(each) for each in zip(*results[at], strict=True)] for at in kin}
        for members in _batches(extents, _FREE_ENTRIES[device.type]):
            given: Any = zip(*(operands[at] for at in members), strict=True)
            wanted = list(zip(*(results[at] for at in members), strict=True))
            batches = formula(
                [None if each[0] is None else _padded(each) for each in given],
                torch.tensor(wanted[0]).to(device, non_blocking=True),
            )
            parts = [
                native().combine(
                    [Term(part, at) for at, part in enumerate(_corners(batch, shapes))], shapes, 0j, None
                )
                for batch, shapes in zip(batches, wanted, strict=True)
            ]
            found.update(zip(members, zip(*parts, strict=True), strict=True))
    return [found[at] for at in range(len(operands))]
