"""Batched matrix products, QR and SVD, made for many small matrices.

Each function takes one array [..., m, n], or a list of matrices of any sizes, for which it returns lists.
Arrays are PyTorch's, NumPy's, CuPy's or nearlight.runtime's, of float32, float64, complex64 or complex128.
They go in without a copy and come back as the same kind. Tensors that require grad get gradients. For blocks
that lie in one buffer and keep their shapes from call to call, a plan is faster than a list.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from nearlight import _arrays
from nearlight import _linalg_calls as calls
from nearlight._arrays import Array
from nearlight._linalg_plans import Blocks, MatmulPlan, QrPlan, SvdPlan, SvdvalsPlan
from nearlight._uncompiled import uncompiled

__all__ = [
    "NOT_CONVERGED",
    "NOT_FINITE",
    "OK",
    "QR",
    "SVD",
    "Blocks",
    "MatmulPlan",
    "QrPlan",
    "SvdPlan",
    "SvdvalsPlan",
    "matmul",
    "qr",
    "svd",
    "svdvals",
]

OK, NOT_FINITE, NOT_CONVERGED = 0, 1, 2
"""A matrix's status. One that holds NaN or Inf is NOT_FINITE, and all its results are NaN."""


class QR(NamedTuple):
    Q: Any
    R: Any


class SVD(NamedTuple):
    U: Any
    S: Any
    Vh: Any


@uncompiled
def matmul(
    a: Any,
    b: Any,
    *,
    op_a: str = "none",
    op_b: str = "none",
    alpha: complex = 1,
    beta: complex = 0,
    out: Any = None,
) -> Any:
    """alpha · op_a(a) @ op_b(b) + beta · out. Batch axes broadcast, and lists are multiplied pair by pair.

    An op is "none", "transpose", "conjugate" or "adjoint". The result goes into `out` if that is given; at
    beta = 0 its old values are not read.
    """
    ops = calls.read_op("matmul", "op_a", op_a), calls.read_op("matmul", "op_b", op_b)
    alpha, beta = calls.read_scalar("alpha", alpha), calls.read_scalar("beta", beta)
    if beta != 0 and out is None:
        raise ValueError("matmul: beta scales out, so it must be 0 without it")
    _require_same_form("b", b, a)
    if out is not None:
        _require_same_form("out", out, a)
    lefts = _take("matmul", "a", a)
    if not lefts:
        return [] if out is None else out
    rights = _take("matmul", "b", b, lefts[0])
    if any(matrix.needs_grad for matrix in (*lefts, *rights)):
        if out is not None:
            raise RuntimeError("matmul: out cannot be used with tensors that require grad")
        products = _gradients().matmul(_natives(a), _natives(b), ops, alpha, _is_list(a))
        return products if _is_list(a) else products[0]
    if _is_list(a):
        return _multiply_lists(lefts, rights, ops, alpha, beta, out)

    shape = calls.product_shape(lefts[0].shape, ops[0], rights[0].shape, ops[1])
    result = lefts[0].empty(shape) if out is None else calls.take_result("out", out, lefts[0])
    if result.shape != shape:
        raise ValueError(f"matmul: out must have shape {list(shape)}, but has {list(result.shape)}")
    calls.matmul(lefts[0], ops[0], rights[0], ops[1], result, alpha, beta)
    if out is not None:
        result.mark_written()
    return result.native


@uncompiled
def qr(a: Any, *, return_status: bool = False) -> Any:
    """(Q, R) with a = Q @ R. Both are thin, and R's diagonal is real and not negative.

    `return_status` appends an int32 array, on a's device, with the status of each matrix.
    """
    results = _factorize("qr", a, return_status)
    return tuple(results) if return_status else QR(*results)


@uncompiled
def svd(a: Any, *, return_status: bool = False) -> Any:
    """(U, S, Vh) with a = U @ diag(S) @ Vh. They are thin, and S descends.

    In each column of U, the first entry of the largest magnitude is real and positive.
    `return_status` appends an int32 array, on a's device, with the status of each matrix.
    """
    results = _factorize("svd", a, return_status)
    return tuple(results) if return_status else SVD(*results)


@uncompiled
def svdvals(a: Any, *, return_status: bool = False) -> Any:
    """The singular values, in descending order; with `return_status`, a pair of them and the statuses."""
    results = _factorize("svdvals", a, return_status)
    return tuple(results) if return_status else results[0]


def _gradients() -> Any:
    from nearlight import _linalg_gradients

    return _linalg_gradients


def _is_list(value: object) -> bool:
    return isinstance(value, (list, tuple))


def _natives(value: Any) -> list[Any]:
    return list(value) if _is_list(value) else [value]


def _require_same_form(name: str, value: Any, a: Any) -> None:
    if _is_list(value) != _is_list(a):
        form = "a list" if _is_list(a) else "an array"
        raise TypeError(f"matmul: {name} must be {form} like a, but is {type(value).__name__}")
    if _is_list(a) and len(value) != len(a):
        raise ValueError(f"matmul: {name} must have {len(a)} matrices like a, but has {len(value)}")


def _take(operation: str, name: str, value: Any, leader: Array | None = None) -> list[Array]:
    """An equal batch as one array, or a list's matrices, of which all or none are conjugated views."""
    is_list = _is_list(value)
    arrays = []
    for index, native in enumerate(_natives(value)):
        label = f"{name}[{index}]" if is_list else name
        array = _arrays.take(operation, label, native, calls.DTYPES)
        if len(array.shape) < 2 or (is_list and len(array.shape) > 2):
            axes = "[m, n]" if is_list else "[..., m, n]"
            raise ValueError(f"{operation}: {label} must have shape {axes}, but has {list(array.shape)}")
        if leader is None:
            leader = array
        else:
            _arrays.require_alike(operation, label, array, "a[0]" if is_list else "a", leader)
        arrays.append(array)
    if is_list and len({array.conjugated for array in arrays}) > 1:
        return [type(array)(array.native.resolve_conj()) for array in arrays]
    return arrays


def _multiply_lists(
    a: Sequence[Array], b: Sequence[Array], ops: tuple[int, int], alpha: complex, beta: complex, out: Any
) -> Any:
    shapes = [calls.product_shape(x.shape, ops[0], y.shape, ops[1]) for x, y in zip(a, b, strict=True)]
    if out is None:
        products, argument = calls.new_list(a[0], shapes, a[0].dtype)
        calls.matmul_list(a, ops[0], b, ops[1], argument, alpha, beta)
        return products
    results = [calls.take_result(f"out[{index}]", native, a[0]) for index, native in enumerate(out)]
    for index, (result, shape) in enumerate(zip(results, shapes, strict=True)):
        if result.shape != shape:
            raise ValueError(
                f"matmul: out[{index}] must have shape {list(shape)}, but has {list(result.shape)}"
            )
    calls.matmul_list(a, ops[0], b, ops[1], calls.list_argument(results), alpha, beta)
    for result in results:
        result.mark_written()
    return out


def _factorize(method: str, a: Any, return_status: bool) -> list[Any]:
    matrices = _take(method, "a", a)
    if not matrices:
        return [[] for _ in range(len(calls.factor_dtypes(method, "float64")) + bool(return_status))]
    is_list = _is_list(a)
    batch = (len(matrices),) if is_list else matrices[0].shape[:-2]
    status = matrices[0].empty(batch, "int32") if return_status else None

    def compute(chosen: str) -> list[Any]:
        if is_list:
            return calls.factorize_list(chosen, matrices, status)
        return calls.factorize(chosen, matrices[0], status)

    if any(matrix.needs_grad for matrix in matrices):
        results: list[Any] = _gradients().factorize(method, compute, _natives(a), is_list)
    else:
        results = compute(method)
    return results if status is None else [*results, status.native]
