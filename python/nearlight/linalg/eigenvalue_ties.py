"""The gradient between eigenvalues that tie, or nearly do.

For a loss of V f(w) Vᴴ, the slopes X = Vᴴ·grad_V / 2 are Hᵢⱼ f(wⱼ) with a Hermitian H, and the gradient is
Hᵢⱼ times the difference quotient of f. Where rounding swamps that, its limit is f'/f times X. The slopes in w
tell the factor: they are f'/f times X's diagonal, plus a constant if a function of w alone has a part.

How close is close depends on f, and not on w alone: a logarithm tells 1e-15 from 2e-15, and exp does not.
"""

from typing import NamedTuple

import torch
from torch import Tensor

# Past this share of the vectors' slopes, a difference is no rounding error, not even of a loss in 16 bits.
_EVIDENT = 0.01
# How many times larger an error may be than the few samples of it that are at hand.
_MARGIN = 16


class Limits(NamedTuple):
    values: Tensor  # NaN where the slopes leave them open
    apply: Tensor  # the pairs where they are better than the quotient
    is_tie: Tensor  # the pairs where the quotient's own derivative has no digits


def _pair_sums(vector: Tensor) -> Tensor:
    return vector.unsqueeze(-2) + vector.unsqueeze(-1)


def _peak(rows: Tensor) -> Tensor:
    return rows.abs().amax(-1, keepdim=True)


def _or_one(size: Tensor) -> Tensor:
    return torch.where(size > 0, size, 1)


def _column_norms(x: Tensor) -> Tensor:
    unit = _or_one(_peak(x.mT))  # which keeps the squares in range
    norms: Tensor = torch.linalg.vector_norm(x.abs().mT / unit, dim=-1)
    return norms * unit.squeeze(-1)


def _local_peaks(slopes: Tensor) -> Tensor:
    """Of each with two on either side, since one alone may be small by chance."""
    return torch.nn.functional.pad(slopes.abs(), (2, 2)).unfold(-1, 5, 1).amax(-1)


def _factor(line: Tensor, given: Tensor) -> Tensor:
    """For each row, the multiple of `line` that is nearest to `given`."""
    return (line * given).sum(-1, keepdim=True) / _or_one(line.square().sum(-1, keepdim=True))


def may_need_limits(w: Tensor) -> Tensor:
    is_close: Tensor = w.diff() <= torch.finfo(w.dtype).eps ** 0.5 * _peak(w)
    return is_close


def _shows_one_function(x: Tensor, sizes: Tensor, near: Tensor, noise: Tensor) -> Tensor:
    """Whether most other values witness that one f weighs a value and its neighbour.

    Then Xᵢₖ / X̄ₖᵢ is f(wₖ) / f(wᵢ) for both of them.
    """
    rows, columns = x / _or_one(sizes).unsqueeze(-2), x.mH
    unit = _or_one(sizes[..., :-1] + sizes[..., 1:]).unsqueeze(-1)
    first = rows[..., :-1, :] * (columns[..., 1:, :] / unit)
    second = rows[..., 1:, :] * (columns[..., :-1, :] / unit)
    size, root = first.abs() + second.abs(), torch.finfo(sizes.dtype).eps ** 0.5
    is_witness = (size > root**1.5) & ~near[..., :-1, :] & ~near[..., 1:, :]
    agrees = (first - second).abs() <= (root + _MARGIN * noise[..., 1:, :]) * size
    has_majority = 2 * (is_witness & agrees).sum(-1) > is_witness.sum(-1)
    shows, pad = has_majority & near.diagonal(1, -2, -1), torch.nn.functional.pad
    return (pad(shows, (0, 1)) | pad(shows, (1, 0))).unsqueeze(-1)


def _fit(w: Tensor, x: Tensor, grad_w: Tensor, sizes: Tensor, near: Tensor) -> tuple[Tensor, Tensor]:
    """The limits, from a line through each value's near ones; and the values where no line can be trusted."""
    eps, largest = torch.finfo(w.dtype).eps, _or_one(_peak(w)).unsqueeze(-1)

    def nearby(vector: Tensor) -> Tensor:
        return torch.where(near, vector.unsqueeze(-2), 0)

    def centred(rows: Tensor) -> Tensor:
        return torch.where(near, rows - rows.sum(-1, keepdim=True) / near.sum(-1, keepdim=True), 0)

    # Each row has its own units, or the squares could leave the dtype's range.
    x_unit, w_unit = _or_one(_peak(nearby(sizes))), _or_one(_peak(nearby(grad_w)))
    line, given = nearby(x.diagonal(dim1=-2, dim2=-1).real) / x_unit, nearby(grad_w) / w_unit
    noise = eps + _peak(torch.where(near, x - x.mH, 0)) / x_unit
    spread = _peak(torch.where(near, w.unsqueeze(-2) - w.unsqueeze(-1), 0))

    plain, shifted = _factor(line, given), _factor(centred(line), centred(given))
    plain_misfit, shifted_misfit = _peak(given - plain * line), _peak(centred(given - shifted * line))
    error = _MARGIN * (noise + plain.abs() * (noise + spread * w_unit / x_unit))
    is_shifted = (plain_misfit > error) & (_peak(centred(line)) > _MARGIN * noise)
    factor = torch.where(is_shifted, shifted, plain)

    # A line goes through any two points, so a pair needs other evidence. A whole or half power is some.
    halves = 2 * factor * (w.unsqueeze(-1) * w_unit / x_unit)
    is_power = ((halves - halves.round()).abs() < eps ** (1 / 3)) & (halves.round() != 0)
    is_proven = (near.sum(-1, keepdim=True) > 2) | is_power | _shows_one_function(x, sizes, near, noise)
    misfit = torch.where(is_proven, shifted_misfit, torch.minimum(plain_misfit, _peak(centred(given))))
    scale = torch.maximum(_peak(given), _peak(line) * (x_unit / largest / w_unit))
    is_open = (misfit > (min(eps**0.25, _EVIDENT) + _MARGIN * noise) * scale) | (_peak(line) < eps ** (2 / 3))
    halfway = (x + x.mH) / x_unit * (factor * w_unit / 4)
    return halfway + halfway.mH, is_open.squeeze(-1)


def _hidden_pairs(w: Tensor, grad_w: Tensor) -> Tensor:
    """Those that a zero of f, and not a loss that ignores their vectors, has left without slopes in these.

    A function of w alone has equal slopes at a tie, and the usual functions have their zeros at 0 and 1.
    """
    across, down, both = grad_w.unsqueeze(-2), grad_w.unsqueeze(-1), _pair_sums(grad_w.abs())
    differ: Tensor = (across - down).abs() > torch.finfo(w.dtype).eps ** 0.5 * both
    return differ | (((w == 0) | (w == 1)).unsqueeze(-1) & (both != 0))


@torch.no_grad()
def limits(w: Tensor, x: Tensor, grad_w: Tensor | None, is_padding: Tensor | None) -> Limits:
    """Of (X − Xᴴ)ᵢⱼ / (wⱼ − wᵢ)."""
    eps, largest = torch.finfo(w.dtype).eps, _peak(w).unsqueeze(-1)
    is_padding = torch.zeros_like(w, dtype=torch.bool) if is_padding is None else is_padding
    may_tie = is_padding.unsqueeze(-2) == is_padding.unsqueeze(-1)
    rounding = _MARGIN * (~is_padding).sum(-1)[..., None, None].to(w.dtype).sqrt() * eps
    gap, skew, sizes = w.unsqueeze(-2) - w.unsqueeze(-1), x - x.mH, _column_norms(x)
    in_v = _pair_sums(sizes)
    in_w = torch.zeros_like(in_v) if grad_w is None else _pair_sums(_local_peaks(grad_w))
    # Between these, the quotient would lose half the digits.
    near = may_tie & (gap.abs() <= eps**0.5 * largest) & (gap.abs() * in_w <= eps**0.5 * in_v)
    is_tied = near & (gap.abs() <= rounding * largest)
    # A loss at its minimum has slopes that are nothing but rounding error, and so prove nothing.
    unit = largest.clamp(min=1)
    is_noise = (in_v + in_w * largest) / unit <= _MARGIN * rounding * unit

    values, is_open, is_hidden = torch.zeros_like(x), torch.zeros_like(near), torch.zeros_like(near)
    if grad_w is not None:
        values, has_no_line = _fit(w, x, grad_w, sizes, near)
        is_open = (_pair_sums(has_no_line.int()) > 0) & ((x + x.mH).abs() > eps**0.5 * in_v) & ~is_noise
        is_hidden = may_tie & (gap == 0) & (in_v == 0) & _hidden_pairs(w, grad_w)
    uses_basis = (is_tied & ~is_noise & (skew.abs() > _EVIDENT * in_v)).any(-1) | (sizes == 0)
    is_multiplet = is_tied & (_pair_sums(uses_basis.int()) == 0)
    agrees = (skew - values * gap).abs() <= 8 * eps * in_v
    has_digits = eps * in_v < _EVIDENT * gap.abs() * in_w
    is_unknown = is_hidden | (is_open & is_multiplet & ~has_digits)
    apply = is_unknown | (near & ~is_open & (is_multiplet | agrees) & (is_tied | (in_v > 0)))
    is_tie = is_tied | (gap.abs() <= eps**0.5 * w.abs().unsqueeze(-1))
    return Limits(torch.where(is_unknown, torch.nan, values), apply, is_tie)
