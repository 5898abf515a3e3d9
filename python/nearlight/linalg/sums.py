"""Scaling, adding and permuting blocks in one call."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

from nearlight._arrays import Array
from nearlight._library import native
from nearlight._uncompiled import uncompiled
from nearlight.linalg import calls
from nearlight.linalg.blocks import Shape, Term, View, whole_number, whole_numbers
from nearlight.linalg.plans import Operand, Plan, as_blocks, real_dtype

__all__ = ["CombinePlan", "Term", "combine"]

_OPERATION = "combine"


def _read_terms(terms: Iterable[Term]) -> list[Term]:
    read = []
    for index, term in enumerate(terms):
        if not isinstance(term, Term):
            raise TypeError(f"{_OPERATION}: terms[{index}] must be a Term, but is {type(term).__name__}")
        into = whole_number(f"terms[{index}].into", term.into, _OPERATION)
        factor = calls.read_scalar(_OPERATION, f"terms[{index}].factor", term.factor)
        read.append(Term(term.source, into, factor, term.row, term.column, bool(term.conjugate)))
    return read


def _shapes_of_sums(terms: Sequence[Term]) -> list[Shape]:
    named = {}
    for index, term in enumerate(terms):
        if term.into not in named:
            shape = native().take_raw(_OPERATION, f"source[{index}]", term.source).shape
            if len(shape) == 2:
                named[term.into] = shape
    for result in range(max(term.into for term in terms) + 1):
        if result not in named:
            raise ValueError(f"{_OPERATION}: shapes must be given, since no matrix goes into result {result}")
    return [named[result] for result in range(len(named))]


@uncompiled
def combine(
    terms: Iterable[Term],
    shapes: Iterable[Sequence[int]] | None = None,
    *,
    beta: complex = 0,
    out: Any = None,
) -> Any:
    """A list of matrices, each the sum of its terms in their order, plus beta times its entry of `out`.

    They are `out` if that is given. Otherwise they have `shapes`, or else the shapes of their sources.
    """
    read, beta = _read_terms(terms), calls.read_beta(_OPERATION, beta, out)
    if out is not None and shapes is not None:
        raise ValueError(f"{_OPERATION}: shapes must not be given with out, which has its own")
    if out is not None and not isinstance(out, (list, tuple)):
        raise TypeError(f"{_OPERATION}: out must be a list, but is {type(out).__name__}")
    sizes = [
        whole_numbers(f"shapes[{at}]", shape, 2, _OPERATION)
        for at, shape in enumerate(() if shapes is None else shapes)
    ]
    if not read:
        if sizes or out:
            raise ValueError(f"{_OPERATION}: terms must not be empty")
        return []
    if out is None and shapes is None:
        sizes = _shapes_of_sums(read)
    if (results := native().combine(read, sizes, beta, out)) is not None:
        return results
    if out is not None:
        raise RuntimeError(f"{_OPERATION}: out cannot be used with tensors that require grad")
    from nearlight.linalg import sum_gradients

    return sum_gradients.combine(read, sizes)


def _fields_of(name: str, term: Term) -> tuple[Any, ...]:
    if not isinstance(term.source, View):
        raise TypeError(f"{_OPERATION}: {name}.source must be a View, but is {type(term.source).__name__}")
    shape, strides, offset = term.source
    shape = whole_numbers(f"{name}.source.shape", shape, len(strides), _OPERATION)
    steps = [operator.index(step) for step in strides]
    whole_numbers(
        f"the sizes of {name}.source.strides", [abs(step) for step in steps], len(steps), _OPERATION
    )
    row, column = (
        None if start is None else whole_number(f"{name}.{field}", start, _OPERATION)
        for field, start in (("row", term.row), ("column", term.column))
    )
    offset = whole_number(f"{name}.source.offset", offset, _OPERATION)
    return shape, steps, offset, term.into, term.factor, term.conjugate, row, column


class CombinePlan(Plan):
    """`out = plan(source, rows=..., columns=...)` on buffers. `plan.out` says where the results lie."""

    _operation = _OPERATION

    def __init__(self, terms: Iterable[Term], out: Operand) -> None:
        super().__init__()
        self.out = as_blocks(out)
        self._terms = [_fields_of(f"terms[{index}]", term) for index, term in enumerate(_read_terms(terms))]

    def _make(self, *inputs: Array) -> Any:
        return native().CombinePlan(inputs[0], self._terms, self.out._fields())

    def _take_scales(self, name: str, value: Any, source: Array) -> Array | None:
        if value is None:
            return None
        scales = self._take(name, value, None, (real_dtype(source),))
        native().require_alike(_OPERATION, name, scales, "source", source, any_dtype=True)
        return scales

    @uncompiled
    def __call__(
        self, source: Any, *, rows: Any = None, columns: Any = None, beta: complex = 0, out: Any = None
    ) -> Any:
        """The buffer of the sums, which is `out` if that is given."""
        beta = calls.read_beta(_OPERATION, beta, out)
        buffer = self._take("source", source, None)
        scales = self._take_scales("rows", rows, buffer), self._take_scales("columns", columns, buffer)
        result = self._result(self.out, out, "source", buffer)
        self._for(buffer).run(buffer, *scales, result, beta)
        if out is None:
            return buffer.result(result)
        result.mark_written()
        return out
