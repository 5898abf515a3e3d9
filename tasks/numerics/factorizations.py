"""Factorizations of many small matrices, judged by LAPACK's test ratios."""

import torch
from reflectors import batched_qr
from torch import Tensor
from vendor_batched import getrf_and_getrs, syev_batched, syevj_batched

from nearlight.spec import f32, f64, i32, task
from nearlight_child.draws import Draw

SINGLE, DOUBLE = 2.0**-24, 2.0**-53  # the roundings of float32 and float64
SIZES = [{"B": 67, "N": 5}, {"B": 3, "N": 37}]
BATCHES = [{"B": 65536, "N": 16}, {"B": 1024, "N": 128}, {"B": 64, "N": 32}]
TALL = [{"B": 256, "M": 129, "N": 9}, {"B": 256, "M": 2000, "N": 9}, {"B": 1, "M": 40000, "N": 256}]
SMALL_TALL = [{"B": 5, "M": 131, "N": 9}, {"B": 19, "M": 5, "N": 3}]
SPECTRAL_LIMITS = {"residual": 100, "orthogonality": 100, "unordered": 0}  # LAPACK's 50, in ulps


def precise(draw: Draw) -> Tensor:
    """With digits that float32 lacks."""
    return draw.normal().double() * (1 + draw.uniform().double() * SINGLE)


def definite(draw: Draw) -> Tensor:
    x = precise(draw)
    gram = x @ x.mT
    return (gram + gram.mT) / 2 + torch.diag_embed(gram.diagonal(dim1=1, dim2=2)) / 1000


def ratio(error: Tensor, scale: Tensor, unit: float = DOUBLE) -> Tensor:
    """LAPACK's test ratio, for the worst matrix of a batch."""
    norm = torch.linalg.matrix_norm
    return torch.max(norm(error, 1) / (norm(scale, 1) * error.shape[1] * unit))


def identity_like(a: Tensor) -> Tensor:
    return torch.eye(a.shape[-1], dtype=a.dtype, device=a.device)


def skew(vectors: Tensor, unit: float = DOUBLE) -> Tensor:
    """The ratio for how far the columns are from orthonormal."""
    error = torch.linalg.matrix_norm(vectors.mT @ vectors - identity_like(vectors), 1)
    return error.max() / (vectors.shape[1] * unit)


def cholesky_residual(a: Tensor, lower: Tensor) -> tuple[Tensor, Tensor]:
    misplaced = lower.triu(1).count_nonzero() + (lower.diagonal(dim1=1, dim2=2) <= 0).sum()
    return ratio(lower @ lower.mT - a, a), misplaced


@task(
    inputs={"a": f64("B N N", "definite()")},
    outputs={"lower": f64("B N N", compare=False)},
    timed=[*BATCHES, {"B": 65536, "N": 4}, {"B": 4096, "N": 64}],
    small=SIZES,
    regimes="small large",
    bytes="8*B*N*(N + 1)/2 + 8*B*N*N",  # one triangle of a is enough
    flops="B*N*N*N/3",
    flops_dtype="float64",
    compiles=False,
    check=cholesky_residual,
    measures={"residual": 30, "misplaced": 0},
)
def batched_cholesky(a: Tensor) -> Tensor:
    """Give the Cholesky factors of many small matrices.

    Each is symmetric and positive definite. Above the diagonal a factor is zero.
    """
    return torch.linalg.cholesky_ex(a).L


def lu_residual(a: Tensor, factors: Tensor, pivots: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    size = a.shape[1]
    allowed = pivots.clamp(max=size).maximum(torch.arange(1, size + 1, device=a.device)).int().contiguous()
    permutation, lower, upper = torch.lu_unpack(factors, allowed)
    return ratio(permutation @ lower @ upper - a, a, SINGLE), lower.abs().max(), (pivots != allowed).sum()


@task(
    inputs={"a": f32("B N N")},
    outputs={"factors": f32("B N N", compare=False), "pivots": i32("B N", compare=False)},
    timed=BATCHES,
    small=SIZES,
    regimes="small large shifted",
    flops="2*B*N*N*N/3",
    compiles=False,
    check=lu_residual,
    measures={"residual": 30, "multiplier": 1.00001, "misplaced": 0},
)
def batched_lu(a: Tensor) -> tuple[Tensor, Tensor]:
    """Give the LU factors of many small matrices, with partial pivoting.

    As in LAPACK, `factors` holds U, and below the diagonal L, whose own diagonal is one. Step k swaps row k
    with row `pivots[k] - 1`.
    """
    factors, pivots, _ = torch.linalg.lu_factor_ex(a)
    return factors.contiguous(), pivots


def symmetric(draw: Draw) -> Tensor:
    x = precise(draw)
    if draw.regime == "repeated":  # all eigenvalues but two are one
        x = x[..., :2] @ x[..., :2].mT + identity_like(x)
    return (x + x.mT) / 2


def eigen_residual(a: Tensor, values: Tensor, vectors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    residual = ratio(a @ vectors - vectors * values[:, None], a)
    return residual, skew(vectors), (values.diff() < 0).sum()


def syev(a: Tensor) -> tuple[Tensor, Tensor]:
    return syev_batched(a)


def syevj(a: Tensor) -> tuple[Tensor, Tensor]:
    return syevj_batched(a)


@task(
    inputs={"a": f64("B N N", "symmetric()")},
    outputs={"values": f64("B N", compare=False), "vectors": f64("B N N", compare=False)},
    timed=[
        {"B": 4096, "N": 8},
        {"B": 256, "N": 32},
        {"B": 256, "N": 64},
        {"B": 64, "N": 128},
        {"B": 16, "N": 256},
        {"B": 128, "N": 256},
    ],
    small=SIZES,
    regimes="small large shifted repeated",
    bytes="8*B*N*(N + 1)/2 + 8*B*N*(N + 1)",  # one triangle of a is enough
    flops="4*B*N*N*N/3",
    flops_dtype="float64",
    peers=[syev, syevj],
    compiles=False,
    check=eigen_residual,
    measures=SPECTRAL_LIMITS,
)
def batched_eigh(a: Tensor) -> tuple[Tensor, Tensor]:
    """Give the eigenvalues and eigenvectors of many small symmetric matrices.

    The values ascend, and may repeat. The vectors are orthonormal columns.
    """
    values, vectors = torch.linalg.eigh(a)
    return values, vectors.contiguous()


def system_residual(a: Tensor, b: Tensor, x: Tensor) -> Tensor:
    return ratio(a @ x - b, a.abs() @ x.abs())


def pivoted(draw: Draw) -> Tensor:
    x = precise(draw)
    return x - x.diagonal(dim1=1, dim2=2).diag_embed() if draw.regime == "hollow" else x


def getrs(a: Tensor, b: Tensor) -> Tensor:
    return getrf_and_getrs(a, b)


@task(
    inputs={"a": f64("B N N", "pivoted()"), "b": f64("B N K", "precise()")},
    outputs={"x": f64("B N K", compare=False)},
    timed=[
        {"B": 65536, "N": 4, "K": 1},
        {"B": 65536, "N": 16, "K": 1},
        {"B": 256, "N": 32, "K": 32},
        {"B": 4096, "N": 64, "K": 1},
        {"B": 1024, "N": 128, "K": 16},
    ],
    small=[{"B": 67, "N": 5, "K": 1}, {"B": 3, "N": 37, "K": 3}],
    regimes="tiny huge hollow",
    peers=[getrs],
    compiles=False,
    check=system_residual,
    measures={"residual": 30},
)
def batched_solve(a: Tensor, b: Tensor) -> Tensor:
    """Solve many small linear systems.

    No matrix is singular, but its diagonal may be zero.
    """
    return torch.linalg.solve_ex(a, b).result.contiguous()


def columns(draw: Draw) -> Tensor:
    x = precise(draw)
    if draw.regime == "deficient":
        x[..., 1], x[..., -1] = x[..., 0], 0
    return x


def qr_residual(a: Tensor, q: Tensor, r: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    misplaced = r.tril(-1).count_nonzero() + (r.diagonal(dim1=1, dim2=2) < 0).sum()
    return ratio(q @ r - a, a), skew(q), misplaced


def by_batched_calls(a: Tensor) -> tuple[Tensor, Tensor]:
    return batched_qr(a)


@task(
    inputs={"a": f64("B M N", "columns()")},
    outputs={"q": f64("B M N", compare=False), "r": f64("B N N", compare=False)},
    timed=TALL,
    small=SMALL_TALL,
    regimes="tiny huge shifted deficient",
    peers=[by_batched_calls],
    compiles=False,
    check=qr_residual,
    measures={"residual": 30, "orthogonality": 30, "misplaced": 0},
    harmless={"<= in r.diagonal(dim1=1, dim2=2) < 0": "a diagonal entry of zero may take either sign"},
)
def tall_qr(a: Tensor) -> tuple[Tensor, Tensor]:
    """Give the thin QR factors of many tall matrices.

    Columns may repeat, or be zero. R is upper triangular, and its diagonal is not negative.
    """
    q, r = torch.linalg.qr(a)
    signs = torch.where(r.diagonal(dim1=1, dim2=2) < 0, -1, 1)
    return q * signs[:, None], r * signs[..., None]


def svd_residual(
    a: Tensor, u: Tensor, s: Tensor, vh: Tensor, unit: float = DOUBLE
) -> tuple[Tensor, Tensor, Tensor]:
    unordered = (s.diff() > 0).sum() + (s < 0).sum()
    return ratio((u * s[:, None]) @ vh - a, a, unit), skew(u, unit).maximum(skew(vh.mT, unit)), unordered


def gesvda(a: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """cuSOLVER's batched call for tall matrices. It is approximate, so the gate may refuse it."""
    return torch.linalg.svd(a, full_matrices=False, driver="gesvda" if a.is_cuda else None)


def through_qr(a: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """R is small enough for cuSOLVER's batched Jacobi."""
    q, r = batched_qr(a)
    u, s, vh = torch.linalg.svd(r)
    return q @ u, s, vh


@task(
    inputs={"a": f64("B M N", "columns()")},
    outputs={
        "u": f64("B M N", compare=False),
        "s": f64("B N", compare=False),
        "vh": f64("B N N", compare=False),
    },
    timed=TALL,
    small=SMALL_TALL,
    regimes="tiny huge shifted deficient",
    peers=[gesvda, through_qr],
    compiles=False,
    check=svd_residual,
    measures=SPECTRAL_LIMITS,
)
def tall_svd(a: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Give the thin SVDs of many tall matrices.

    Columns may repeat, or be zero. The values descend.
    """
    return torch.linalg.svd(a, full_matrices=False)


def single_svd_residual(a: Tensor, u: Tensor, s: Tensor, vh: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return svd_residual(a, u, s, vh, SINGLE)


@task(
    inputs={"a": f32("B 3 3", "columns()")},
    outputs={
        "u": f32("B 3 3", compare=False),
        "s": f32("B 3", compare=False),
        "vh": f32("B 3 3", compare=False),
    },
    timed=[{"B": 1000000}],  # the deformation gradients of a simulation's particles
    small=[{"B": 1031}],
    regimes="small large shifted deficient",
    compiles=False,
    check=single_svd_residual,
    measures=SPECTRAL_LIMITS,
)
def tiny_svd(a: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Give the SVDs of very many 3 × 3 matrices.

    Columns may repeat, or be zero. The values descend.
    """
    return torch.linalg.svd(a)


def graded(draw: Draw) -> Tensor:
    left, right = (torch.linalg.qr(precise(draw.usual())).Q for _ in range(2))
    values = torch.logspace(0, -10, len(left), dtype=torch.float64, device=draw.device)
    return (left * values * precise(draw).norm()) @ right


def joined_svds(sectors: list[Tensor], driver: str | None) -> tuple[Tensor, Tensor, Tensor]:
    factors = zip(*(torch.linalg.svd(sector, driver=driver) for sector in sectors), strict=True)
    u, s, vh = (torch.cat([part.flatten() for part in parts]) for parts in factors)
    return u, s, vh


def gesvd(*sectors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return joined_svds(list(sectors), "gesvd" if sectors[0].is_cuda else None)


def sector_residual(*given: Tensor) -> tuple[Tensor, ...]:
    *sectors, u, s, vh = given
    areas = [sector.numel() for sector in sectors]
    parts = zip(sectors, u.split(areas), s.split([len(one) for one in sectors]), vh.split(areas), strict=True)
    measures = [
        torch.stack(svd_residual(a[None], left.view(1, *a.shape), values[None], right.view(1, *a.shape)))
        for a, left, values, right in parts
    ]
    return torch.stack(measures).amax(0).unbind()


@task(
    inputs={name.lower(): f64(f"{name} {name}", "graded()") for name in "ABCDE"},
    outputs={
        "u": f64("A*A+B*B+C*C+D*D+E*E", compare=False),
        "s": f64("A+B+C+D+E", compare=False),
        "vh": f64("A*A+B*B+C*C+D*D+E*E", compare=False),
    },
    timed=[{"A": 105, "B": 224, "C": 184, "D": 80, "E": 16}],  # the sectors of one bond in a spin chain
    small=[{"A": 14, "B": 37, "C": 20, "D": 7, "E": 1}],
    regimes="tiny huge",
    peers=[gesvd],
    compiles=False,
    check=sector_residual,
    measures=SPECTRAL_LIMITS,
)
def graded_svd(a: Tensor, b: Tensor, c: Tensor, d: Tensor, e: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Give the SVDs of five matrices of different sizes, whose singular values span ten decades.

    Each matrix's values descend. In each result the five follow one another, row by row.
    """
    return joined_svds([a, b, c, d, e], None)
