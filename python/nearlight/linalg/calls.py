"""Equal batches and lists. The native module gives None for tensors that autograd has to see."""

import functools
import numbers
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

from nearlight._arrays import is_watched
from nearlight._library import native
from nearlight._uncompiled import is_imported
from nearlight.linalg.blocks import whole_number

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Form = tuple[bool, bool, bool]
"""Of a system: upper, left and unitriangular."""

_OPS = {"none": 0, "transpose": 1, "conjugate": 2, "adjoint": 3}


def read_op(name: str, op: object) -> int:
    """It has a bit for transposing, 1, and one for conjugating, 2."""
    if not isinstance(op, str) or op not in _OPS:
        raise ValueError(f"matmul: {name} must be one of {', '.join(map(repr, _OPS))}, but is {op!r}")
    return _OPS[op]


def read_scalar(operation: str, name: str, value: Any) -> complex:
    if not isinstance(value, (int, float, numbers.Complex)):
        raise TypeError(f"{operation}: {name} must be a number, but is {type(value).__name__}")
    return complex(value)


def read_beta(operation: str, beta: Any, out: object) -> complex:
    number = read_scalar(operation, "beta", beta)
    if number != 0 and out is None:
        raise ValueError(f"{operation}: beta scales out, so it must be 0 without it")
    return number


def read_into(into: Any) -> list[int]:
    if not hasattr(into, "__iter__"):
        raise TypeError(f"matmul: into must have a number for each product, but is {type(into).__name__}")
    return [whole_number(f"into[{index}]", value, "matmul") for index, value in enumerate(into)]


def _compiled_if_equal(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """As `uncompiled`, but the compiler follows a call on one tensor, which ends in an operator."""
    disabled: Callable[Arguments, Result] | None = None

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        nonlocal disabled
        if not is_imported("torch._dynamo"):
            return function(*args, **kwargs)
        import torch

        # Without the tag, the compiler's CUDA graphs would capture calls that wait.
        if torch.compiler.is_dynamo_compiling() and hasattr(torch.Tag, "cudagraph_unsafe"):
            a = args[0] if args else kwargs.get("a")
            if isinstance(a, torch.Tensor) and kwargs.get("out") is None:
                return function(*args, **kwargs)
        if disabled is None:
            disabled = torch.compiler.disable(function)
            torch._dynamo.eval_frame.skip_code(call.__code__)  # type: ignore[attr-defined]
        return disabled(*args, **kwargs)

    return call


@_compiled_if_equal
def matmul(
    a: Any,
    b: Any,
    *,
    op_a: str = "none",
    op_b: str = "none",
    alpha: complex = 1,
    beta: complex = 0,
    out: Any = None,
    into: Sequence[int] | None = None,
) -> Any:
    """alpha · op_a(a) @ op_b(b) + beta · out. Batch axes broadcast, and lists are multiplied pair by pair.

    An op is "none", "transpose", "conjugate" or "adjoint". An `a` with one axis is a row and such a `b` a
    column, and the result lacks that axis. The result goes into `out` if that is given; at beta = 0 its old
    values are not read. For lists, `into` has the result that each product is added into.
    """
    # The defaults skip their checks, which would be a tenth of a small call.
    read_a = 0 if op_a == "none" else read_op("op_a", op_a)
    read_b = 0 if op_b == "none" else read_op("op_b", op_b)
    if type(alpha) is not int and type(alpha) is not float:
        alpha = read_scalar("matmul", "alpha", alpha)
    if type(beta) is not int or beta != 0:
        beta = read_beta("matmul", beta, out)
    if into is not None:
        into = read_into(into)
    elif out is None and is_watched(a):
        from nearlight.linalg import operators

        return operators.matmul(a, read_a, b, read_b, alpha)
    if (product := native().matmul(a, read_a, b, read_b, alpha, beta, out, into)) is not None:
        return product
    if out is not None:
        raise RuntimeError("matmul: out cannot be used with tensors that require grad")
    from nearlight.linalg import autograd

    return autograd.matmul(a, read_a, b, read_b, alpha, into)


@_compiled_if_equal
def factorize(a: Any, method: str, return_status: bool, names: Any = None, op: int = 0) -> Any:
    """A tuple of the results and the statuses; without those, `names(*results)`, or the only result."""
    if is_watched(a):
        from nearlight.linalg import operators

        results = operators.factorize(method, a, op, bool(return_status))
    elif (results := native().factorize(method, a, op, bool(return_status))) is None:
        from nearlight.linalg import autograd

        results = autograd.factorize(method, a, op, bool(return_status))
    elif names is not None and not return_status:
        return tuple.__new__(names, results)  # without the named tuple's constructor, which is Python
    if return_status:
        return tuple(results)
    return results[0] if names is None else names(*results)


@_compiled_if_equal
def solve(a: Any, b: Any, method: str, form: Form, return_status: bool) -> Any:
    """X, or a pair of it and the statuses."""
    if is_watched(a):
        from nearlight.linalg import operators

        results = operators.solve(method, a, b, form)
    elif (results := native().solve(method, a, b, form, bool(return_status))) is None:
        from nearlight.linalg import autograd

        results = autograd.solve(method, a, b, form)
    return tuple(results) if return_status else results[0]
