"""The SVD's gradient between singular values that tie.

Turning vectors i and j of both U and V together adds slope / (sⱼ − sᵢ) to the gradient. If the loss does not
depend on the basis inside a multiplet, that is rounding over rounding, and its limit is a Hermitian matrix G
whose diagonal is the slope in S. For a loss of U f(S) Vh, U f(S) Uᴴ or V f(S) Vh, G is f'/f times the
Hermitian part of the slopes in the vectors, and a function of S alone adds a multiple of the identity. The
diagonal tells both factors.
"""

import torch
from torch import Tensor

# Past this share of the vectors' slopes, a misfit is no rounding error, not even of a loss in 16 bits.
_EVIDENT = 0.01


def _diagonal(matrix: Tensor) -> Tensor:
    return matrix.diagonal(dim1=-2, dim2=-1).real


def _pair_sums(vector: Tensor) -> Tensor:
    return vector.unsqueeze(-2) + vector.unsqueeze(-1)


def close_pairs(s: Tensor) -> Tensor:
    """Which positive values are linked by steps so small that dividing by one would cost half the digits."""
    steps = s[..., :-1] - s[..., 1:] > torch.finfo(s.dtype).eps ** 0.5 * s[..., :-1]
    groups = torch.nn.functional.pad(steps.cumsum(-1), (1, 0))
    return (groups.unsqueeze(-2) == groups.unsqueeze(-1)) & (s > 0).unsqueeze(-1)


def _fit(left: Tensor, right: Tensor, grad_s: Tensor, close: Tensor) -> tuple[Tensor, Tensor]:
    """The mix of both sides' slopes and the identity whose diagonal is `grad_s`. All are about 1 in size.

    It starts from a loss that is linear in S, and takes in one term after another while the diagonal asks for
    more. It also tells where that took a term for every value, so that any loss would have fitted.
    """

    def dot(a: Tensor, b: Tensor) -> Tensor:
        return (close * (a * b).unsqueeze(-2)).sum(-1)

    has_left, has_right = ((close & (side != 0).any(-1).unsqueeze(-2)).any(-1) for side in (left, right))
    limit = (left + right) / (1 + (has_left & has_right)).unsqueeze(-1)
    squared_noise = torch.finfo(grad_s.dtype).eps ** (4 / 3)
    taken: list[Tensor] = []
    start, count = _diagonal(limit), close.sum(-1)
    spare = count
    for term in (left + right, left - right, torch.diag_embed(torch.ones_like(grad_s))):
        for unit in taken:
            term = term - dot(_diagonal(term), _diagonal(unit)).unsqueeze(-1) * unit
        size, misfit = dot(_diagonal(term), _diagonal(term)), grad_s - _diagonal(limit)
        is_needed = (size > squared_noise) & (dot(misfit, misfit) > squared_noise)
        taken.append(unit := term * torch.where(is_needed, size.rsqrt(), 0).unsqueeze(-1))
        limit = limit + dot(misfit, _diagonal(unit)).unsqueeze(-1) * unit
        spare = spare - is_needed.long()
    # A whole or half power of S, beside a projector or a function of S alone, is no coincidence.
    sides = torch.stack([grad_s, start, _diagonal(left), _diagonal(right)])
    sides = sides - dot(sides, torch.ones_like(sides)) / count.clamp(min=1)
    given, linear = sides[0], sides[1:]
    power = (4 * dot(given, linear) / dot(linear, linear)).nan_to_num(0, 0, 0).round() / 4
    is_power = (given - power * linear).abs() <= squared_noise**0.25 * linear.abs() + squared_noise**0.5
    return limit, (spare == 0) & (count > 1) & ~is_power.any(0)


@torch.no_grad()
def limits(
    s: Tensor,
    close: Tensor,
    slopes: tuple[Tensor, Tensor],
    grad_s: Tensor | None,
    sizes: Tensor,
    extent: int | Tensor,
) -> tuple[Tensor, Tensor]:
    """The limit of slope / (sⱼ − sᵢ), and the pairs where it is better than the quotient.

    `slopes` are Uᴴ·grad_U and Vᴴ·grad_V, `sizes` the norms of each value's vectors in grad_U and grad_V,
    and `extent` the matrix's longer side.
    """
    eps, largest, both = torch.finfo(s.dtype).eps, s[..., :1, None], _pair_sums(sizes)
    slope = (slopes[0] - slopes[0].mH) + (slopes[1] - slopes[1].mH)
    gap = s.unsqueeze(-2) - s.unsqueeze(-1)
    # A loss at its minimum has slopes that are nothing but rounding error, and so prove nothing.
    noise = eps**0.5 * largest.square().clamp(min=1)
    evident = torch.maximum(_EVIDENT * both, noise)
    is_tied = gap.abs() <= 16 * extent**0.5 * eps * largest
    limit, is_open = torch.zeros_like(slopes[0]), torch.zeros_like(close)
    if grad_s is not None:
        # In each multiplet's own units, or the squares in the fit could leave the dtype's range.
        natural = sizes / s + grad_s.abs()
        units = torch.where(close, natural.unsqueeze(-2), 0).amax(-1)
        units = torch.where(units > 0, units, 1)
        left, right = (
            torch.where(close, (side + side.mH) / _pair_sums(s) / units.unsqueeze(-1), 0) for side in slopes
        )
        limit, is_guess = _fit(left, right, torch.where(s > 0, grad_s / units, 0), close)
        limit = limit * units.unsqueeze(-1)
        doubts = torch.where(is_guess, natural, (grad_s - _diagonal(limit)).abs())
        is_open = _pair_sums(doubts * s) > torch.maximum(min(eps**0.25, _EVIDENT) * both, noise)
    is_used = sizes > 0
    across, down = is_used.unsqueeze(-2), is_used.unsqueeze(-1)
    agrees = (slope - 2 * limit * gap).abs() <= 8 * eps * both
    applies = agrees | (is_tied & across & down & (slope.abs() <= evident))
    is_open = is_open & is_tied & across & down
    if grad_s is not None:
        # A function of S alone has equal slopes at a tie. So a zero of f has hidden these vectors' slopes.
        differ = (grad_s.unsqueeze(-2) - grad_s.unsqueeze(-1)).abs() > _EVIDENT * _pair_sums(grad_s.abs())
        is_hidden = is_tied & ~across & ~down & differ & (_pair_sums(grad_s.abs() * s) > evident)
        is_open = is_open | is_hidden
    return torch.where(is_open, torch.nan, 2 * limit), close & applies & (across | down | is_tied)
