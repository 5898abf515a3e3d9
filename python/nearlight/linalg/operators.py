"""Equal batches as PyTorch's operators, for torch.compile, torch.export, torch.func and dispatch modes.

`nearlight::linalg_NAME` takes matrices. Those that factorize or solve give the statuses as their last result.
A factorization's backward pass is `nearlight::linalg_NAME_gradient`, of its results and their slopes.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from nearlight._arrays import dtype_name
from nearlight._library import native
from nearlight.linalg import gradients
from nearlight.linalg.gradients import NONE, Form, as_matrices, with_rank

_DTYPES = (torch.float32, torch.float64, torch.complex64, torch.complex128)

_library = torch.library.Library("nearlight", "FRAGMENT")
_functions: dict[str, Callable[..., Any]] = {}


def _through_function(name: str, *arguments: Any) -> Any:
    return _functions[name](*arguments)


torch.compiler.allow_in_graph(_through_function)


def _call(name: str, *arguments: Any) -> Any:
    # torch.func takes no gradient from torch.library, and forward mode would take it for zero.
    if torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0:
        return _through_function(name, *arguments)
    return getattr(torch.ops.nearlight, "linalg_" + name)(*arguments)


def _batched(name: str, info: Any, in_dims: Sequence[int | None], *arguments: Any) -> Any:
    """vmap's axis becomes the first batch axis."""
    given = list(zip(arguments, in_dims, strict=True))
    rank = max(each.ndim - (axis is not None) for each, axis in given if isinstance(each, Tensor))

    def moved(tensor: Tensor, axis: int | None) -> Tensor:
        if axis is None:
            return with_rank(tensor, rank + 1)
        return with_rank(tensor.movedim(axis, -1), rank + 1).movedim(-1, 0)

    results = _call(name, *(moved(each, axis) if isinstance(each, Tensor) else each for each, axis in given))
    return results, 0 if isinstance(results, Tensor) else (0,) * len(results)


def _all_batched(name: str, info: Any, in_dims: Sequence[int | None], *tensors: Tensor | None) -> Any:
    """The same, for an operator that does not broadcast."""

    def moved(tensor: Tensor, axis: int | None) -> Tensor:
        return tensor.expand(info.batch_size, *tensor.shape) if axis is None else tensor.movedim(axis, 0)

    given = zip(tensors, in_dims, strict=True)
    return _call(name, *(each if each is None else moved(each, axis) for each, axis in given)), 0


def _define(
    name: str, inputs: str, results: int, *parts: Callable[..., Any], batched: Callable[..., Any] = _batched
) -> None:
    """`parts` are the kernel, its fake, what saves the backward pass's tensors, and that pass."""
    kernel, fake, save, differentiate = parts
    full_name, returns = (
        f"linalg_{name}",
        "Tensor" if results == 1 else f"({', '.join(['Tensor'] * results)})",
    )
    tags = [torch.Tag.pt2_compliant_tag]
    # A CUDA graph cannot capture the factorization of a large matrix. Older PyTorch lacks the tag.
    if name != "matmul" and hasattr(torch.Tag, "cudagraph_unsafe"):
        tags.append(torch.Tag.cudagraph_unsafe)
    # Any strides will do. Inductor would copy a tensor that it has padded, and cannot if that is complex.
    if hasattr(torch.Tag, "flexible_layout"):
        tags.append(torch.Tag.flexible_layout)
    _library.define(f"{full_name}({inputs}) -> {returns}", tags=tags)
    for back_end in ("CPU", "CUDA"):
        _library.impl(full_name, kernel, back_end)
    torch.library.register_fake(f"nearlight::{full_name}", fake, lib=_library)
    torch.library.register_autograd(
        f"nearlight::{full_name}", differentiate, setup_context=save, lib=_library
    )

    class Transformable(gradients.ReverseModeOnly):
        @staticmethod
        def forward(*arguments: Any) -> Any:
            return getattr(torch.ops.nearlight, full_name)(*arguments)

        setup_context = staticmethod(save)
        backward = staticmethod(differentiate)
        vmap = staticmethod(functools.partial(batched, name))

    _functions[name] = Transformable.apply


def _check(operation: str, name: str, tensor: Any, leader: Tensor, least_rank: int = 2) -> None:
    """What the native module would check, before vmap adds an axis."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{operation}: {name} must be a torch.Tensor like a, but is {type(tensor).__name__}")
    if tensor.dtype != leader.dtype or tensor.dtype not in _DTYPES:
        wanted = (
            f"one of {', '.join(map(dtype_name, _DTYPES))}"
            if name == "a"
            else f"{dtype_name(leader.dtype)} like a"
        )
        raise TypeError(f"{operation}: {name} must be {wanted}, but is {dtype_name(tensor.dtype)}")
    if tensor.ndim < least_rank:
        raise ValueError(f"{operation}: {name} must have shape [..., m, n], but has {list(tensor.shape)}")


def _check_square(operation: str, a: Tensor) -> None:
    torch._check_value(
        a.shape[-2] == a.shape[-1], lambda: f"{operation}: a must be square, but has shape {list(a.shape)}"
    )


def _multiply(a: Tensor, b: Tensor) -> Any:
    return native().matmul(a.detach(), NONE, b.detach(), NONE, 1, 0, None, None)


def _fake_product(a: Tensor, b: Tensor) -> Tensor:
    torch._check_value(
        a.shape[-1] == b.shape[-2], lambda: "matmul: b must have as many rows as a has columns"
    )
    return a.new_empty((*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]))


def _save_inputs(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    ctx.save_for_backward(*inputs)


def _product_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (a, b), needed = ctx.saved_tensors, ctx.needs_input_grad
    return (
        _call("matmul", grad, b.mH).sum_to_size(a.shape) if needed[0] else None,
        _call("matmul", a.mH, grad).sum_to_size(b.shape) if needed[1] else None,
    )


@contextlib.contextmanager
def _lazy_views() -> Iterator[None]:
    """Under a dispatch mode, a kernel's operations would take a conjugated view for a plain one."""
    keys, excluded = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with excluded(keys.Conjugate, False), excluded(keys.Negative, False):
        yield


def _define_gradient(method: str, count: int) -> None:
    """Inductor takes most of a minute over a formula's hundreds of operations, and fails on complex ones."""

    def formula(*tensors: Any) -> Any:
        return gradients.RULES[method].gradient(tensors[:count], tensors[count:])

    def kernel(*tensors: Tensor | None) -> Any:
        with torch.no_grad(), _lazy_views():
            return formula(*tensors).resolve_conj().contiguous()

    def fake(*tensors: Tensor) -> Tensor:
        rank = max(factor.ndim for factor in tensors[:count])
        matrices = [factor for factor in tensors[:count] if factor.ndim == rank]
        return matrices[0].new_empty((*matrices[0].shape[:-1], matrices[-1].shape[-1]))

    def differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved, places = ctx.saved_tensors, range(2 * count)
        given = {at: tensor for at, tensor in enumerate(saved) if tensor is not None}
        pull_back = torch.func.vjp(lambda tensors: formula(*map(tensors.get, places)), given)[1]
        return tuple(map(pull_back(grad)[0].get, places))

    inputs = [f"Tensor factor{at}" for at in range(count)] + [f"Tensor? slope{at}" for at in range(count)]
    parts = kernel, fake, _save_inputs, differentiate
    _define(f"{method}_gradient", ", ".join(inputs), 1, *parts, batched=_all_batched)


def _define_factorization(method: str, needs_square: bool, results: Sequence[tuple[str, str]]) -> None:
    rule = gradients.RULES[method]

    def kernel(a: Tensor) -> Any:
        return tuple(native().factorize(method, a.detach(), NONE, True))

    def fake(a: Tensor) -> Any:
        if needs_square:
            _check_square(method, a)
        *batch, m, n = a.shape
        extents = {"m": m, "n": n, "k": torch.sym_min(m, n)}
        factors = [
            a.new_empty(
                (*batch, *(extents[axis] for axis in axes)),
                dtype=a.dtype if len(axes) == 2 else a.dtype.to_real(),
            )
            for _, axes in results
        ]
        return *factors, a.new_empty(batch, dtype=torch.int32)

    def save(ctx: Any, inputs: Sequence[Tensor], output: Sequence[Tensor]) -> None:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*(output[:-1] if rule.method == method else inputs))

    def differentiate(ctx: Any, *grads: Tensor | None) -> Tensor | None:
        if all(grad is None for grad in grads[:-1]):
            return None
        # The gradient of the values alone needs the vectors too.
        factors = ctx.saved_tensors if rule.method == method else _call(rule.method, *ctx.saved_tensors)[:-1]
        slopes: list[Tensor | None] = [None] * len(factors)
        slopes[rule.returned] = grads[:-1]
        gradient: Tensor = _call(f"{rule.method}_gradient", *factors, *slopes)
        return gradient

    if rule.method == method:
        _define_gradient(method, len(results))
    _define(method, "Tensor a", len(results) + 1, kernel, fake, save, differentiate)


def _define_solver(method: str) -> None:
    def kernel(a: Tensor, b: Tensor, *form: bool) -> Any:
        return tuple(native().solve(method, a.detach(), with_rank(b.detach(), a.ndim), form, True))

    def fake(a: Tensor, b: Tensor, upper: bool, left: bool, unitriangular: bool) -> Any:
        _check_square(method, a)
        axis, lines = (-2, "rows") if left else (-1, "columns")
        torch._check_value(
            b.shape[axis] == a.shape[-1], lambda: f"{method}: b must have as many {lines} as a"
        )
        batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        return b.new_empty((*batch, *b.shape[-2:])), b.new_empty(batch, dtype=torch.int32)

    def save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        ctx.b_shape, ctx.form = inputs[1].shape, tuple(inputs[2:])
        ctx.save_for_backward(inputs[0], output[0])

    def differentiate(ctx: Any, grad: Tensor, _: Any) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        grad_a, grad_b = gradients.solution_gradients(solve, method, ctx.form, saved, grad)
        return grad_a.sum_to_size(saved[0].shape), grad_b.sum_to_size(ctx.b_shape), None, None, None

    inputs = "Tensor a, Tensor b, bool upper, bool left, bool unitriangular"
    _define(method, inputs, 2, kernel, fake, save, differentiate)


def matmul(a: Tensor, op_a: int, b: Any, op_b: int, alpha: complex) -> Tensor:
    _check("matmul", "a", a, a, least_rank=1)
    _check("matmul", "b", b, a, least_rank=1)
    if isinstance(alpha, complex) and not a.is_complex():
        if alpha.imag != 0:
            raise ValueError(f"matmul: alpha must be real for {dtype_name(a.dtype)}, but is {alpha}")
        alpha = alpha.real
    left, right = as_matrices(a, op_a, -2), as_matrices(b, op_b, -1)
    if alpha == 0:  # then they are not read
        left, right = left[..., :0], right[..., :0, :]
    product = gradients.without_vector_axes(_call("matmul", left, right), a, b)
    return product if alpha == 1 else product * alpha


def factorize(method: str, a: Tensor, op: int, return_status: bool) -> Any:
    _check(method, "a", a, a)
    results = _call(method, as_matrices(a, op, -1))
    return results if return_status else results[:-1]


def solve(method: str, a: Tensor, b: Any, form: Form) -> tuple[Tensor, Tensor]:
    _check(method, "a", a, a)
    _check(method, "b", b, a, least_rank=1)
    sides, vector_axis = gradients.as_sides(method, a, b, form)
    x, status = _call(method, a, sides, *form)
    return x if vector_axis is None else x.squeeze(vector_axis), status


_define("matmul", "Tensor a, Tensor b", 1, _multiply, _fake_product, _save_inputs, _product_gradients)
for _method, _description in native().FACTORIZATIONS.items():
    _define_factorization(_method, *_description)
for _method in ("solve", "solve_triangular"):
    _define_solver(_method)
