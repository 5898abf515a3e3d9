"""The formulas of the gradients, in PyTorch's operations, so that each can itself be differentiated."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nearlight._arrays import is_watched
from nearlight.linalg import eigenvalue_ties, multiplets

Form = tuple[bool, bool, bool]  # of a system: upper, left and unitriangular

NONE, TRANSPOSE, CONJUGATE, ADJOINT = range(4)


class ReverseModeOnly(torch.autograd.Function):
    @staticmethod
    def jvp(ctx: Any, *grad_inputs: Any) -> Any:
        raise NotImplementedError("nearlight.linalg has gradients in reverse mode only, not in forward mode")


def has_hidden_axis(tensors: Iterable[object]) -> bool:
    """Under `vectorize=True` or `is_grads_batched=True`, slopes have no memory of their own."""
    return any(
        isinstance(each, Tensor) and torch._C._functorch.is_legacy_batchedtensor(each) for each in tensors
    )


def as_matrices(tensor: Tensor, op: int, vector_axis: int) -> Tensor:
    """A view of what the op reads. A vector gets the axis that it lacks."""
    if tensor.ndim == 1:
        tensor = tensor.unsqueeze(vector_axis)
    elif op & TRANSPOSE:
        tensor = tensor.mT
    return tensor.conj() if op & CONJUGATE else tensor


def without_vector_axes(product: Tensor, a: Tensor, b: Tensor) -> Tensor:
    product = product.squeeze(-2) if a.ndim == 1 else product
    return product.squeeze(-1) if b.ndim == 1 else product


def with_rank(tensor: Tensor, rank: int) -> Tensor:
    return tensor[(None,) * (rank - tensor.ndim)] if tensor.ndim < rank else tensor


def as_sides(method: str, a: Tensor, b: Tensor, form: Form) -> tuple[Tensor, int | None]:
    """Right-hand sides that cannot be taken for vectors, and the axis that was added if they were."""
    is_vector = b.ndim == 1 or (method == "solve" and b.ndim == a.ndim - 1 and b.shape == a.shape[:-1])
    axis = (-1 if form[1] else -2) if is_vector else None
    return with_rank(b if axis is None else b.unsqueeze(axis), a.ndim), axis


def _is_set_aside(result: Tensor, grad: Tensor) -> Tensor:
    """The matrices that failed and that the loss ignores. Their NaNs must not reach what they share."""
    return result.isnan().any((-2, -1), keepdim=True) & (grad == 0).all((-2, -1), keepdim=True)


def adjoint_form(method: str, form: Form) -> Form:
    upper, left, unitriangular = form
    return method == "solve_triangular" and not upper, left, unitriangular


def from_adjoint_solution(
    method: str, form: Form, x: Tensor, grad: Tensor, grad_b: Tensor
) -> tuple[Tensor, Tensor]:
    upper, left, unitriangular = form
    with torch.autocast(x.device.type, enabled=False):
        grad_a = -(grad_b @ x.mH if left else x.mH @ grad_b)
    if method == "solve_triangular":
        grad_a = grad_a.triu(int(unitriangular)) if upper else grad_a.tril(-int(unitriangular))
    is_set_aside = _is_set_aside(x, grad)
    return torch.where(is_set_aside, 0, grad_a), torch.where(is_set_aside, 0, grad_b)


def solution_gradients(
    solve: Callable[..., Sequence[Tensor]], method: str, form: Form, saved: Sequence[Tensor], grad: Tensor
) -> tuple[Tensor, Tensor]:
    """For a and b, with x's batch axes. `saved` is a and x."""
    a, x = saved
    return from_adjoint_solution(
        method, form, x, grad, solve(method, a.mH, grad, adjoint_form(method, form))[0]
    )


def _is_padding(factor: Tensor, shapes: Tensor) -> Tensor:
    """Along its last axis, which counts values."""
    return torch.arange(factor.shape[-1], device=factor.device) >= shapes.amin(-1, keepdim=True)


def _diagonal_part(matrix: Tensor) -> Tensor:
    return torch.diag_embed(matrix.diagonal(dim1=-2, dim2=-1))


def _or_zeros(grad: Tensor | None, like: Tensor) -> Tensor:
    return torch.zeros_like(like) if grad is None else grad


def _may_have(cases: Tensor) -> bool:
    """On a GPU, asking would mean a wait, and a tracer has no answer."""
    return cases.is_cuda or is_watched(cases) or bool(cases.any())


def _ignored_columns(grad_q: Tensor, grad_r: Tensor) -> Tensor:
    """Those past the last with a slope. No factors before them depend on them, so they need no pivots."""
    rank, columns = grad_r.shape[-2:]
    in_q = grad_q.any(-2) if rank == columns else torch.nn.functional.pad(grad_q.any(-2), (0, columns - rank))
    return ((in_q | grad_r.any(-2)).flip(-1).cumsum(-1).flip(-1) == 0)[..., :rank]


def _qr_gradient(factors: Sequence[Tensor], grads: Sequence[Tensor | None]) -> Tensor:
    """A wide matrix is a square one, which fixes Q, and further columns Q R₂."""
    q, r = factors
    grad_q, grad_r = map(_or_zeros, grads, factors)
    rank = q.shape[-1]
    square, grad_rest = r[..., :rank], grad_r[..., rank:]
    if _may_have(is_zero := square.diagonal(dim1=-2, dim2=-1).real < torch.finfo(r.dtype).tiny):
        square = square + torch.diag_embed(is_zero & _ignored_columns(grad_q, grad_r))
    grad_q = grad_q + q @ (r[..., rank:] @ grad_rest.mH)
    upper = (grad_r[..., :rank] @ square.mH - q.mH @ grad_q).triu()
    hermitian = upper + upper.mH
    hermitian = hermitian - _diagonal_part(hermitian) / 2
    grad_square = torch.linalg.solve_triangular(square.mH, grad_q + q @ hermitian, upper=False, left=False)
    return torch.cat([grad_square, q @ grad_rest], dim=-1)


def _cholesky_gradient(
    factors: Sequence[Tensor], grads: Sequence[Tensor | None], shapes: Tensor | None = None
) -> Tensor:
    """For changes that keep the matrix Hermitian."""
    (lower,) = factors
    if shapes is not None:
        lower = lower + torch.diag_embed(_is_padding(lower, shapes))
    grad_lower = _or_zeros(grads[0], lower)
    inner = (lower.mH @ grad_lower).tril()
    inner = inner + inner.mH
    left_solved = torch.linalg.solve_triangular(lower.mH, (inner - _diagonal_part(inner) / 2) / 2, upper=True)
    grad = torch.linalg.solve_triangular(lower, left_solved, upper=False, left=False)
    return torch.where(_is_set_aside(lower, grad_lower), 0, grad)


def _divide(numerator: Tensor, denominator: Tensor, is_open: Tensor) -> Tensor:
    """Zero or equal singular values give 0 / 0, which is 0 unless the limit is open."""
    return numerator / torch.where((denominator == 0) & (numerator == 0) & ~is_open, 1, denominator)


def _open_limits(s: Tensor, grads: Sequence[Tensor | None]) -> Tensor:
    """The values that the loss may weigh their own vectors with, as U S Vh does.

    At zero, how it weighs them decides the gradient, and the slopes in the factors no longer tell.
    """
    grad_u, grad_s, grad_vh = grads
    if grad_s is None:
        return torch.zeros_like(s, dtype=torch.bool)
    is_open = (s == 0) & (grad_s != 0)  # a zero value hides the slope in its vectors
    for grad, axis in ((grad_u, -2), (grad_vh, -1)):
        is_open = is_open if grad is None else is_open | (grad != 0).any(axis)
    return is_open


def _without_derivative(s: Tensor, where: Tensor) -> Tensor:
    """Zeros, whose own derivative is NaN for the matrices with a pair in `where`."""
    return 0 * torch.where(where, (s - s.detach()).unsqueeze(-1), 1).sqrt()


def _phase_slope(vectors: Tensor, grad: Tensor) -> Tensor:
    return (vectors.conj() * grad).sum(-2).imag


def _with_gauge_term(u: Tensor, grad_u: Tensor, slope: Tensor) -> Tensor:
    """A vector's phase follows its largest entry, which so takes the loss's slope in that phase."""
    peak, row = u.real.max(dim=-2, keepdim=True)
    return grad_u - 1j * torch.zeros_like(u.real).scatter(-2, row, slope.unsqueeze(-2) / (peak + (peak == 0)))


def _svd_gradient(
    factors: Sequence[Tensor], grads: Sequence[Tensor | None], shapes: Tensor | None = None
) -> Tensor:
    u, s, vh = factors
    grad_s = _or_zeros(grads[1], s)
    if s.numel() == 0 or (grads[0] is None and grads[2] is None):
        return (u * grad_s.unsqueeze(-2)) @ vh
    grad_u, grad_vh = _or_zeros(grads[0], u), _or_zeros(grads[2], vh)
    if shapes is not None:  # a zero would tie with true values, and 1 / (2 s) must be no denormal
        s = torch.where(_is_padding(s, shapes), -torch.finfo(s.dtype).max / (4 * torch.pi), s)
    if u.is_complex():
        grad_u = _with_gauge_term(u, grad_u, _phase_slope(u, grad_u) - _phase_slope(vh.mT, grad_vh.mT))

    in_u, in_v = u.mH @ grad_u, vh @ grad_vh.mH
    skew_u, skew_v = in_u - in_u.mH, in_v - in_v.mH
    across, down = s.unsqueeze(-2), s.unsqueeze(-1)
    is_open = _open_limits(s, grads)
    open_across, open_down = is_open.unsqueeze(-2), is_open.unsqueeze(-1)
    open_pairs = open_across | open_down
    off_diagonal = ~torch.eye(s.shape[-1], dtype=torch.bool, device=s.device)
    slope = (skew_u + skew_v) * off_diagonal
    together = _divide(slope, across - down, open_pairs & off_diagonal)
    close = multiplets.close_pairs(s.detach())
    if _may_have(close & off_diagonal):
        sizes = torch.linalg.vector_norm(grad_u, dim=-2) + torch.linalg.vector_norm(grad_vh, dim=-1)
        extent = max(u.shape[-2], vh.shape[-1]) if shapes is None else shapes.amax(-1)[:, None, None]
        limit, applies = multiplets.limits(s, close, (in_u, in_v), grads[1], sizes, extent)
        applies = applies & off_diagonal
        together = torch.where(applies, limit, together)
        if torch.is_grad_enabled():  # the limit holds for the first derivative only
            together = together + _without_derivative(s, applies)
    apart = _divide(skew_u - skew_v, across + down, open_pairs & (off_diagonal | u.is_complex()))
    grad = u @ ((together + apart) / 2 + torch.diag_embed(grad_s)) @ vh
    if u.shape[-2] > vh.shape[-1]:
        return grad + _divide(grad_u - u @ in_u, across, open_across) @ vh
    if u.shape[-2] < vh.shape[-1]:
        return grad + u @ _divide(grad_vh - in_v.mH @ vh, down, open_down)
    return grad


def _eigh_gradient(
    factors: Sequence[Tensor], grads: Sequence[Tensor | None], shapes: Tensor | None = None
) -> Tensor:
    """For changes that keep the matrix Hermitian."""
    w, v = factors
    grad_w, grad_v = _or_zeros(grads[0], w), grads[1]
    if w.numel() == 0 or grad_v is None:
        return (v * grad_w.unsqueeze(-2)) @ v.mH
    if v.is_complex():
        grad_v = _with_gauge_term(v, grad_v, _phase_slope(v, grad_v))
    inner, gap = v.mH @ grad_v / 2, w.unsqueeze(-2) - w.unsqueeze(-1)
    off_diagonal = ~torch.eye(w.shape[-1], dtype=torch.bool, device=w.device)
    turning = _divide((inner - inner.mH) * off_diagonal, gap, torch.zeros_like(off_diagonal))
    if w.shape[-1] > 1 and _may_have(eigenvalue_ties.may_need_limits(w.detach())):
        is_padding = None if shapes is None else _is_padding(w, shapes)
        limits, apply, is_tie = eigenvalue_ties.limits(w, inner, grads[0], is_padding)
        apply = apply & off_diagonal
        # Short of a tie, the quotient still gives the next derivative.
        limits = torch.where(is_tie, limits, limits + (turning - turning.detach()))
        turning = torch.where(apply, limits, turning)
        if torch.is_grad_enabled():
            turning = turning + _without_derivative(w, apply & is_tie)
    return v @ (turning + torch.diag_embed(grad_w)) @ v.mH


def _semidefinite_eigh(h: Tensor) -> tuple[Tensor, Tensor]:
    w, v = torch.linalg.eigh(torch.where(h.isfinite(), h, 0))  # a failed matrix's NaNs are in U too
    return w.abs(), v


class _Lyapunov(ReverseModeOnly):
    """X with H X + X H = (C − Cᴴ) / 2. Unlike H's eigenvectors, it has a derivative where eigenvalues tie."""

    generate_vmap_rule = True

    @staticmethod
    def forward(h: Tensor, c: Tensor) -> Tensor:
        w, v = _semidefinite_eigh(h)
        inner, sums = v.mH @ c @ v, w.unsqueeze(-2) + w.unsqueeze(-1)
        if not h.is_complex():  # then the diagonal is zero, so one eigenvalue may be
            sums = torch.where(torch.eye(w.shape[-1], dtype=torch.bool, device=w.device), 1, sums)
        return v @ ((inner - inner.mH) / sums / 2) @ v.mH

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.save_for_backward(inputs[0], output)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor]:
        h, x = ctx.saved_tensors
        grad_c = _solve_lyapunov(h, grads[0])
        return -(grad_c @ x.mH + x.mH @ grad_c), grad_c


_solve_lyapunov: Callable[[Tensor, Tensor], Tensor] = _Lyapunov.apply


def _polar_gradient(factors: Sequence[Tensor], grads: Sequence[Tensor | None]) -> Tensor:
    """A wide matrix's adjoint has the factors Uᴴ and U H Uᴴ."""
    u, h = factors
    grad_u, grad_h = map(_or_zeros, grads, factors)
    grad_h = (grad_h + grad_h.mH) / 2
    if grads[0] is None and not torch.is_grad_enabled():
        # These weights stay between 0 and 2 at any rank, but have no derivative where eigenvalues tie.
        w, v = _semidefinite_eigh(h)
        sums = w.unsqueeze(-2) + w.unsqueeze(-1)
        return u @ v @ (torch.where(sums > 0, 2 * w.unsqueeze(-1) / sums, 1) * (v.mH @ grad_h @ v)) @ v.mH
    if u.shape[-2] < u.shape[-1]:
        turned = (grad_u + 2 * u @ h @ grad_h).mH, u @ grad_h @ u.mH
        return _polar_gradient((u.mH, u @ h @ u.mH), turned).mH
    inner = u.mH @ grad_u
    grad = u @ (2 * _solve_lyapunov(h, inner - grad_h @ h) + grad_h)
    if u.shape[-2] > u.shape[-1] and grads[0] is not None:
        grad = grad + torch.linalg.solve_ex(h.mT, (grad_u - u @ inner).mT)[0].mT
    return grad


def _through_first_columns(vectors: Tensor, grad: Tensor | None, rank: int) -> Tensor | None:
    """The slope in the first columns of a unitary matrix, which move the space that the others span.

    It is NaN if the loss depends on the basis of that space.
    """
    if grad is None or vectors.shape[-1] == rank:
        return grad
    first, rest, grad_rest = vectors[..., :rank], vectors[..., rank:], grad[..., rank:]
    if rest.is_complex():
        grad_rest = _with_gauge_term(rest, grad_rest, _phase_slope(rest, grad_rest))
    inner = (rest.mH @ grad_rest).detach()
    noise = torch.finfo(grad.dtype).eps ** (1 / 3) * grad[..., rank:].detach().abs().amax(
        (-2, -1), keepdim=True
    )
    uses_basis = (inner - inner.mH).abs().amax((-2, -1), keepdim=True) > noise
    return torch.where(uses_basis, torch.nan, grad[..., :rank] - rest @ (grad_rest.mH @ first))


def _complete_qr_gradient(factors: Sequence[Tensor], grads: Sequence[Tensor | None]) -> Tensor:
    (q, r), (grad_q, grad_r) = factors, grads
    rank = min(r.shape[-2:])
    thin = _through_first_columns(q, grad_q, rank), None if grad_r is None else grad_r[..., :rank, :]
    return _qr_gradient((q[..., :rank], r[..., :rank, :]), thin)


def _full_svd_gradient(factors: Sequence[Tensor], grads: Sequence[Tensor | None]) -> Tensor:
    (u, s, vh), (grad_u, grad_s, grad_vh) = factors, grads
    rank = s.shape[-1]
    grad_v = _through_first_columns(vh.mT, None if grad_vh is None else grad_vh.mT, rank)
    thin = _through_first_columns(u, grad_u, rank), grad_s, None if grad_v is None else grad_v.mT
    return _svd_gradient((u[..., :rank], s, vh[..., :rank, :]), thin)


def _whole_shape(rows: int, columns: int) -> Hashable:
    return rows, columns


def _longer_side(rows: int, columns: int) -> Hashable:
    return rows < columns, rows > columns


def _rank_if_wide(rows: int, columns: int) -> Hashable:
    return rows if rows < columns else None


class Rule(NamedTuple):
    method: str  # whose results `formula` takes
    formula: Callable[..., Tensor]
    kind_of: Callable[[int, int], Hashable]  # what matrices must share to be filled up to one shape
    takes_shapes: bool = False  # the true ones, if they were
    returned: slice = slice(None)  # of those results

    def gradient(
        self, factors: Sequence[Tensor], grads: Sequence[Tensor | None], shapes: Tensor | None = None
    ) -> Tensor | None:
        if all(grad is None for grad in grads):
            return None
        with torch.autocast(factors[0].device.type, enabled=False):
            return self.formula(factors, grads, shapes) if self.takes_shapes else self.formula(factors, grads)


RULES = {
    "qr": Rule("qr", _qr_gradient, _rank_if_wide),
    "qr_complete": Rule("qr_complete", _complete_qr_gradient, _whole_shape),
    "svd": Rule("svd", _svd_gradient, _longer_side, True),
    "svd_full": Rule("svd_full", _full_svd_gradient, _whole_shape),
    "svdvals": Rule("svd", _svd_gradient, _longer_side, True, slice(1, 2)),
    "cholesky": Rule("cholesky", _cholesky_gradient, _longer_side, True),
    "eigh": Rule("eigh", _eigh_gradient, _longer_side, True),
    "eigvalsh": Rule("eigh", _eigh_gradient, _longer_side, True, slice(0, 1)),
    "polar": Rule("polar", _polar_gradient, _whole_shape),
}
