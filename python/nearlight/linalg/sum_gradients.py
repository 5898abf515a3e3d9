"""`combine` under PyTorch's autograd. Its derivatives are sums of the same kind, in either mode."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nearlight._library import native
from nearlight.linalg import calls
from nearlight.linalg.blocks import Term
from nearlight.linalg.gradients import has_hidden_axis

_FIELDS = ("source", "row", "column")  # a term's tensors, in the order of the function's inputs


def _terms_of(bare: Sequence[Term], tensors: Sequence[Tensor | None]) -> list[Term]:
    triples = zip(bare, tensors[::3], tensors[1::3], tensors[2::3], strict=True)
    return [term._replace(source=source, row=row, column=column) for term, source, row, column in triples]


def _add_up(terms: Sequence[Term], shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    if not terms:
        return []
    if not any(map(has_hidden_axis, terms)):
        plain = native().combine(terms, shapes, 0j, None)
        return combine(terms, shapes) if plain is None else list(plain)
    results = [terms[0].source.new_zeros(shape) for shape in shapes]
    for source, into, factor, row, column, conjugate in terms:
        value = (source.conj() if conjugate else source).reshape(shapes[into])
        value = value if row is None else value * row.unsqueeze(-1)
        value = value if column is None else value * column
        results[into] = results[into] + value * (factor if value.is_complex() else factor.real)
    return results


def _each_alone(terms: Sequence[Term], shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    alone = [term._replace(into=at) for at, term in enumerate(terms)]
    return _add_up(alone, [shapes[term.into] for term in terms])


def _scale_gradients(terms: Sequence[Term], grads: Sequence[Any], shapes: Sequence[Any]) -> list[Any]:
    """For each term's row and then column. Both come from the product of its entries and their slopes."""
    values = _each_alone([term._replace(row=None, column=None) for term in terms], shapes)
    slopes = _each_alone(
        [Term(grads[term.into], term.into, 1 + 0j, conjugate=True) for term in terms], shapes
    )
    products = torch.mul(
        *(torch.cat([each.reshape(each.numel()) for each in side]) for side in (values, slopes))
    ).real
    parts = products.split([value.numel() for value in values])  # type: ignore[no-untyped-call]
    one, matrices, vectors = products.new_ones(()), [], []
    for term, value, part in zip(terms, values, parts, strict=True):
        for matrix, other in ((part.view(value.shape), term.column), (part.view(value.shape).t(), term.row)):
            matrices.append(matrix)
            vectors.append(one.expand(matrix.shape[1]) if other is None else other)
    if has_hidden_axis([products]):
        return [(matrix * vector).sum(-1) for matrix, vector in zip(matrices, vectors, strict=True)]
    return list(calls.matmul(matrices, vectors))


class _Sums(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, bare: Sequence[Term], shapes: Any, *tensors: Any) -> tuple[Tensor, ...]:
        ctx.bare, ctx.shapes, ctx.source_shapes = bare, shapes, [source.shape for source in tensors[::3]]
        ctx.set_materialize_grads(False)
        needed, saved = ctx.needs_input_grad[2:], list(tensors)
        for at in range(0, len(saved), 3):  # a source may change later, unless a scale's gradient needs it
            saved[at] = saved[at] if needed[at + 1] or needed[at + 2] else None
        ctx.save_for_backward(*saved)
        ctx.save_for_forward(*tensors)
        return tuple(native().combine(_terms_of(bare, tensors), shapes, 0j, None))

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> tuple[Tensor, ...]:
        terms = _terms_of(ctx.bare, ctx.saved_tensors)
        moved = [
            terms[at // 3]._replace(**{_FIELDS[at % 3]: tangent})
            for at, tangent in enumerate(tangents[2:])
            if tangent is not None
        ]
        return tuple(_add_up(moved, ctx.shapes))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        terms, needed = _terms_of(ctx.bare, ctx.saved_tensors), ctx.needs_input_grad[2:]
        used = {at: term for at, term in enumerate(terms) if grads[term.into] is not None}
        results: list[Tensor | None] = [None] * len(needed)
        turned = {
            at: term._replace(
                source=grads[term.into], factor=term.factor if term.conjugate else term.factor.conjugate()
            )
            for at, term in used.items()
            if needed[3 * at]
        }
        for at, grad in zip(turned, _each_alone(list(turned.values()), ctx.shapes), strict=True):
            results[3 * at] = grad.reshape(ctx.source_shapes[at])
        if scaled := {at: term for at, term in used.items() if term.source is not None}:
            places = [3 * at + field for at in scaled for field in (1, 2)]
            for place, grad in zip(
                places, _scale_gradients(list(scaled.values()), grads, ctx.shapes), strict=True
            ):
                results[place] = grad if needed[place] else None
        return None, None, *results


def combine(terms: Sequence[Term], shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    bare = [term._replace(source=None, row=None, column=None) for term in terms]
    tensors = [getattr(term, field) for term in terms for field in _FIELDS]
    return list(_Sums.apply(bare, shapes, *tensors))  # type: ignore[no-untyped-call]
