"""Eager calls under PyTorch's autograd. They go straight to the native module, which costs the host least."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nearlight._arrays import is_watched
from nearlight._library import native
from nearlight._uncompiled import uncompiled
from nearlight.linalg import gradients, padding
from nearlight.linalg.gradients import ADJOINT, NONE, Form, ReverseModeOnly, as_matrices, without_vector_axes

Into = Sequence[int] | None


@uncompiled
def _multiply(
    a: Sequence[Tensor],
    op_a: int,
    b: Sequence[Tensor],
    op_b: int,
    alpha: complex,
    is_list: bool,
    into: Into = None,
) -> list[Tensor]:
    left, right = (a, b) if is_list else (a[0], b[0])
    if (products := native().matmul(left, op_a, right, op_b, alpha, 0j, None, into)) is None:
        products = matmul(left, op_a, right, op_b, alpha, into)
    return list(products) if is_list else [products]


class _Matmul(ReverseModeOnly):
    """Takes all the left operands, then all the right ones."""

    @staticmethod
    def forward(ctx: Any, alpha: complex, is_list: bool, into: Into, *operands: Tensor) -> tuple[Tensor, ...]:
        ctx.alpha, ctx.is_list, ctx.into = alpha, is_list, into
        ctx.save_for_backward(*operands)
        count = len(operands) // 2
        return tuple(_multiply(operands[:count], NONE, operands[count:], NONE, alpha, is_list, into))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.into is not None:
            grads = tuple(grads[result] for result in ctx.into)
        count, operands, needed = len(grads), ctx.saved_tensors, ctx.needs_input_grad[3:]
        alpha = ctx.alpha.conjugate()
        results: list[Tensor | None] = [None] * (2 * count)
        if any(needed[:count]):
            results[:count] = _multiply(grads, NONE, operands[count:], ADJOINT, alpha, ctx.is_list)
        if any(needed[count:]):
            results[count:] = _multiply(operands[:count], ADJOINT, grads, NONE, alpha, ctx.is_list)
        pairs = zip(results, operands, strict=True)
        return None, None, None, *[grad if grad is None else grad.sum_to_size(x.shape) for grad, x in pairs]


def matmul(a: Any, op_a: int, b: Any, op_b: int, alpha: complex, into: Into) -> Any:
    is_list = not isinstance(a, Tensor)
    lefts, rights = (a, b) if is_list else ([a], [b])
    given = list(zip(lefts, rights, strict=True))
    operands = [(as_matrices(left, op_a, -2), as_matrices(right, op_b, -1)) for left, right in given]
    for at, (left, right) in enumerate(given):
        if into is not None and left.ndim < right.ndim:  # as a column, like others that it may be added to
            given[at], operands[at] = (right, left), (operands[at][1].mT, operands[at][0].mT)
    flat = [pair[side] for side in (0, 1) for pair in operands]
    products = _Matmul.apply(alpha, is_list, into, *flat)  # type: ignore[no-untyped-call]
    pairs = dict(zip(into or range(len(given)), given, strict=True))
    results = [without_vector_axes(product, *pairs[index]) for index, product in enumerate(products)]
    return results if is_list else results[0]


class _Factorization(ReverseModeOnly):
    """Ties an equal batch to its factors, which are at hand."""

    @staticmethod
    def forward(ctx: Any, rule: gradients.Rule, factors: list[Tensor], a: Tensor) -> tuple[Tensor, ...]:
        ctx.rule = rule
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*factors)
        return tuple(factors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, ctx.rule.gradient(ctx.saved_tensors, grads)


class _Solution(ReverseModeOnly):
    """Ties an equal batch of systems to their solution, which is at hand in a list of one."""

    @staticmethod
    def forward(ctx: Any, method: str, form: Form, found: list[Tensor], a: Tensor, b: Tensor) -> Tensor:
        ctx.method, ctx.form, ctx.b_shape = method, form, b.shape
        ctx.save_for_backward(a, found[0])
        return found[0]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        grad_a, grad_b = gradients.solution_gradients(solve, ctx.method, ctx.form, saved, grads[0])
        return None, None, None, grad_a.sum_to_size(saved[0].shape), grad_b.sum_to_size(ctx.b_shape)


class _Item(NamedTuple):
    """One matrix or system of a list."""

    inputs: Sequence[Tensor]
    kept: Sequence[Tensor]  # the inputs that its gradient needs
    results: Sequence[Tensor]

    @property
    def parcel(self) -> list[Tensor]:
        """Tensors that are like the kept inputs, the results, and their slopes."""
        return [*self.kept, *self.results, *self.results]


Parcels = Sequence[Sequence[Any]]
Gradients = Callable[[Parcels, Sequence[Any]], Sequence[Sequence[Tensor | None]]]
"""Takes items' parcels and the shapes of their inputs, and gives those inputs' gradients."""


def _split(flat: Sequence[Any], count: int) -> list[Sequence[Any]]:
    size = len(flat) // count
    return [flat[start : start + size] for start in range(0, len(flat), size)]


class _List(ReverseModeOnly):
    """Works out all items' gradients at once. It gets their parcels as the slopes in its own outputs."""

    @staticmethod
    def forward(
        ctx: Any, gradients_of: Gradients, items: Sequence[_Item], *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.gradients_of, ctx.shapes = gradients_of, [[each.shape for each in item.inputs] for item in items]
        ctx.set_materialize_grads(False)
        return tuple(tensor.detach() for item in items for tensor in item.parcel)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        used = {
            at: parcel for at, parcel in enumerate(_split(grads, len(ctx.shapes))) if parcel[0] is not None
        }
        results: list[Sequence[Tensor | None]] = [[None] * len(shapes) for shapes in ctx.shapes]
        if used:
            for at, found in zip(
                used, ctx.gradients_of(list(used.values()), [ctx.shapes[at] for at in used]), strict=True
            ):
                results[at] = found
        return None, None, *itertools.chain.from_iterable(results)


class _Parcel(ReverseModeOnly):
    """Saves one item's tensors and hands them to `_List`. So a change to another's leaves these valid."""

    @staticmethod
    def forward(ctx: Any, item: _Item, *parcel: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*item.kept, *item.results)
        return tuple(item.results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if all(grad is None for grad in grads):
            return (None,) * len(ctx.needs_input_grad)
        return None, *ctx.saved_tensors, *grads


def _is_followed(tensor: Tensor) -> bool:
    has_tangent = torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None
    return has_tangent or (tensor.requires_grad and torch.is_grad_enabled())


def _tie(gradients_of: Gradients, items: Sequence[_Item]) -> list[Sequence[Tensor]]:
    """Each item's results, which now depend on its inputs."""
    tie_list: Any = _List.apply
    tie_item: Any = _Parcel.apply
    tied = {at: item for at, item in enumerate(items) if any(map(_is_followed, item.inputs))}
    if not tied:
        return [item.results for item in items]
    inputs = [tensor for item in tied.values() for tensor in item.inputs]
    parcels = dict(
        zip(tied, _split(tie_list(gradients_of, list(tied.values()), *inputs), len(tied)), strict=True)
    )
    return [tie_item(item, *parcels[at]) if at in tied else item.results for at, item in enumerate(items)]


def _can_share_batches(parcels: Parcels) -> bool:
    """Not for a further derivative, nor under vmap or a tracer."""
    if len(parcels) == 1 or torch.is_grad_enabled() or is_watched(parcels[0][0]):
        return False
    return not any(map(gradients.has_hidden_axis, parcels))


def _factor_gradients(rule: gradients.Rule, parcels: Parcels, shapes: Sequence[Any]) -> list[Any]:
    if not _can_share_batches(parcels):
        return [(rule.gradient(factors, grads),) for factors, grads in (_split(each, 2) for each in parcels)]

    def formula(batches: Sequence[Any], true_shapes: Tensor) -> list[Any]:
        factors, grads = _split(batches, 2)
        return [rule.gradient(factors, grads, true_shapes)]

    return padding.apply(formula, parcels, shapes, rule.kind_of)


def factorize(method: str, a: Any, op: int, return_status: bool) -> list[Any]:
    rule, is_list = gradients.RULES[method], not isinstance(a, Tensor)
    if op != NONE:
        a = [as_matrices(matrix, op, -1) for matrix in a] if is_list else as_matrices(a, op, -1)
    plain = [matrix.detach() for matrix in a] if is_list else a.detach()
    factors: list[Any] = native().factorize(rule.method, plain, NONE, return_status)
    statuses = [factors.pop()] if return_status else []
    if is_list:
        items = [_Item([matrix], [], own) for matrix, *own in zip(a, *factors, strict=True)]
        factors = [list(each) for each in zip(*_tie(partial(_factor_gradients, rule), items), strict=True)]
    else:
        factors = list(_Factorization.apply(rule, factors, a))  # type: ignore[no-untyped-call]
    return factors[rule.returned] + statuses


def _system_gradients(method: str, form: Form, parcels: Parcels, shapes: Sequence[Any]) -> list[Any]:
    if not _can_share_batches(parcels):
        return [gradients.solution_gradients(solve, method, form, (a, x), grad) for a, x, grad in parcels]
    matrices, solutions, grads = zip(*parcels, strict=True)
    solved = solve(method, [a.mH for a in matrices], grads, gradients.adjoint_form(method, form))[0]
    operands = list(zip(solutions, grads, solved, strict=True))
    return padding.apply(
        lambda batches, _: gradients.from_adjoint_solution(method, form, *batches),
        operands,
        shapes,
        lambda *_: None,
    )


@uncompiled
def solve(method: str, a: Any, b: Any, form: Form) -> tuple[Any, Any]:
    """X and the statuses."""
    is_list = not isinstance(a, Tensor)
    given = zip(a, b, strict=True) if is_list else [(a, b)]
    systems = [(matrix, *gradients.as_sides(method, matrix, side, form)) for matrix, side in given]
    matrices, sides = [each[0].detach() for each in systems], [each[1].detach() for each in systems]
    plain = (matrices, sides) if is_list else (matrices[0], sides[0])
    found, status = native().solve(method, *plain, form, True)
    if is_list:
        items = [_Item(system[:2], system[:1], [x]) for system, x in zip(systems, found, strict=True)]
        tied = [x for (x,) in _tie(partial(_system_gradients, method, form), items)]
    else:
        tied = [_Solution.apply(method, form, [found], *systems[0][:2])]  # type: ignore[no-untyped-call]
    solutions = [x if axis is None else x.squeeze(axis) for x, (*_, axis) in zip(tied, systems, strict=True)]
    return solutions if is_list else solutions[0], status


def discarded_shares(s: Sequence[Tensor], ranks: Sequence[int], groups: Sequence[int]) -> Tensor:
    members: list[list[int]] = [[] for _ in range(max(groups) + 1)]
    for index, group in enumerate(groups):
        members[group].append(index)
    shares, zero = [], s[0].new_zeros(1)
    for indices in members:
        values = torch.cat([zero, *(s[index] for index in indices)])
        dropped = torch.cat([zero, *(s[index][ranks[index] :] for index in indices)])
        largest = values.detach().max()
        unit = torch.where(largest == 0, 1, largest)  # which keeps the squares in range
        shares.append((dropped / unit).square().sum() / ((values / unit).square().sum() + (largest == 0)))
    return torch.stack(shares)
