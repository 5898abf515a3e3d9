"""eigh, polar, the square factors and the solvers, on hard inputs and in each form of batch."""

import functools
import itertools
import mmap

import numpy as np
import pytest
import torch
from hard_matrices import (
    DTYPES,
    SIZES,
    adjoint,
    assert_in_gauge,
    assert_orthonormal,
    assert_small,
    extreme_scales,
    gaussian,
    hard_matrices,
    near_one,
    norm,
    wide,
    with_values,
)
from through_device import through

from nearlight import linalg

SQUARE = [(n, n) for n in SIZES]
ANY_SHAPES = SQUARE + [
    pair for step in (1, 5) for pair in zip(SIZES, np.roll(SIZES, step).tolist(), strict=True)
]
ANY_SHAPES += [(1, 2), (31, 33), (64, 65)]


def check_eigh(a, w, v):
    scale = near_one(a)
    assert (np.diff(w) >= 0).all()
    assert_small(
        wide(a) * scale - wide(v) * (wide(w) * scale) @ adjoint(v), len(a) * norm(a * scale), a.dtype, 50
    )
    assert_orthonormal(v, 50)
    assert_in_gauge(v)


def check_eigvalsh(a, w):
    scale = near_one(a)
    errors = wide(w) * scale - np.linalg.eigvalsh(wide(a) * scale)
    assert_small(errors[None], len(a) * norm(a * scale), a.dtype, 10)


def check_polar(a, u, h):
    scale = near_one(a)
    size = max(a.shape) * norm(a * scale)
    assert (u.shape, h.shape) == (a.shape, (a.shape[1],) * 2)
    np.testing.assert_array_equal(h, adjoint(h))
    assert_small(wide(a) * scale - u @ (wide(h) * scale), size, a.dtype, 50)
    assert_orthonormal(u if len(a) >= len(h) else adjoint(u), 50)
    values = np.pad(np.linalg.svdvals(wide(a) * scale), (0, len(h) - min(a.shape)))
    assert_small((np.linalg.eigvalsh(wide(h) * scale)[::-1] - values)[None], size, a.dtype, 50)


def check_complete_qr(a, q, r):
    scale = near_one(a)
    assert (q.shape, r.shape) == ((len(a),) * 2, a.shape)
    assert not np.tril(r, -1).any()
    np.testing.assert_array_equal(r.diagonal(), np.abs(r.diagonal().real))
    assert_small(wide(r) * scale - adjoint(q) @ (wide(a) * scale), len(a) * norm(a * scale), a.dtype, 15)
    assert_orthonormal(q, 15)
    assert_in_gauge(q[:, min(a.shape) :])


def check_svd(a, u, s, vh):
    scale, rank = near_one(a), min(a.shape)
    assert (np.diff(s, append=0) <= 0).all()
    residual = wide(a) * scale - u[:, :rank] * (wide(s) * scale) @ vh[:rank]
    assert_small(residual, max(a.shape) * norm(a * scale), a.dtype, 50)
    for vectors in (u, vh.T):
        assert_orthonormal(vectors, 50)
    assert_in_gauge(u)
    assert_in_gauge(vh[rank:].T)


def check_full_svd(a, u, s, vh):
    assert (u.shape, s.shape, vh.shape) == ((len(a),) * 2, (min(a.shape),), (a.shape[1],) * 2)
    check_svd(a, u, s, vh)


METHODS = {
    "eigh": (linalg.eigh, linalg.EighPlan, {}, "w v", check_eigh),
    "eigvalsh": (linalg.eigvalsh, linalg.EigvalshPlan, {}, "w", check_eigvalsh),
    "polar": (linalg.polar, linalg.PolarPlan, {}, "u h", check_polar),
    "qr": (linalg.qr, linalg.QrPlan, {"mode": "complete"}, "q r", check_complete_qr),
    "svd": (linalg.svd, linalg.SvdPlan, {"full_matrices": True}, "u s vh", check_full_svd),
}


def padded(shapes):
    """At odd offsets, with leading dimensions."""
    leading = [rows + 3 for rows, _ in shapes]
    sizes = [step * columns + 1 for step, (_, columns) in zip(leading, shapes, strict=True)]
    return linalg.Blocks(shapes, leading=leading, offsets=list(itertools.accumulate(sizes, initial=1))[:-1])


@pytest.mark.parametrize("shape", [(100, 64), (200, 64), (200, 65)])
def test_polar_is_finite_where_only_a_singular_value_overflows(shape, device):
    a = np.full(shape, 1e37, np.float32)
    u, h = linalg.polar(torch.from_numpy(a).to(device))
    check_polar(a, u.cpu().numpy(), h.cpu().numpy())


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", METHODS)
def test_hard_inputs_meet_lapacks_ratios_in_each_form(name, dtype, device):
    function, plan_type, options, result_names, check = METHODS[name]
    function = through(device, function)
    is_hermitian = name.startswith("eig")
    matrices = hard_matrices(SQUARE if is_hermitian else ANY_SHAPES, dtype, is_hermitian)
    *results, status = function(matrices, **options, return_status=True)
    assert not status.any()
    for matrix, *own in zip(matrices, *results, strict=True):
        check(matrix, *own)

    few = [at for at, matrix in enumerate(matrices) if matrix.size <= 100]
    plan = plan_type(padded([matrices[at].shape for at in few]), **options)
    *buffers, _ = through(device, plan)(plan.a.join(matrices[at] for at in few), return_status=True)
    planned = [
        getattr(plan, each).split(buffer) for each, buffer in zip(result_names.split(), buffers, strict=True)
    ]
    for at, *own in zip(few, *planned, strict=True):
        check(matrices[at], *own)
    for shape in {matrices[at].shape for at in few}:
        batch = np.stack([matrix for matrix in matrices if matrix.shape == shape][:8]).reshape(2, 4, *shape)
        *results, status = function(batch[::-1].swapaxes(0, 1), **options, return_status=True)
        np.testing.assert_array_equal(status, np.zeros((4, 2), "int32"), strict=True)
        for row, column in np.ndindex(4, 2):
            check(batch[1 - column, row], *(result[row, column] for result in results))


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
@pytest.mark.parametrize("name", METHODS)
def test_the_largest_small_matrices_beside_many_tiny_ones(name, dtype, device):
    """On a GPU, the first may outgrow shared memory, and the others share warps in a launch of their own."""
    function, _, options, _, check = METHODS[name]
    is_hermitian = name.startswith("eig")
    shapes = [(96, 96)] if is_hermitian else [(128, 70), (3, 128)]
    shapes += [(at % 5, at % 5 if is_hermitian else at % 7) for at in range(70)]
    matrices = [gaussian(shape, dtype, seed) for seed, shape in enumerate(shapes)]
    matrices = [a + adjoint(a) for a in matrices] if is_hermitian else matrices
    *results, status = through(device, function)(matrices, **options, return_status=True)
    assert not status.any()
    for matrix, *own in zip(matrices, *results, strict=True):
        check(matrix, *own)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("shape", [(1, 1), (2, 2), (3, 3), (4, 4), (3, 1), (2, 3), (4, 2), (3, 4)])
def test_a_very_large_batch_of_tiny_matrices(shape, dtype, gpu):
    """Each has a single thread. The batch repeats a few kinds, and does not fill its last warp."""
    integers = np.random.default_rng(0).integers(-1, 2, (40, *shape)).astype(dtype)
    good = [*hard_matrices([shape], dtype), *integers]
    kinds = np.stack([*good, np.full(shape, np.nan, dtype), np.full(shape, np.inf, dtype)])
    kind_of = np.arange(2**15 + 37) % len(kinds)

    def results_of(function):
        *results, status = through(gpu, function)(kinds[kind_of], return_status=True)
        np.testing.assert_array_equal(status, np.where(kind_of < len(good), linalg.OK, linalg.NOT_FINITE))
        for result in results:
            np.testing.assert_array_equal(result, result[kind_of])
            assert np.isnan(result[len(good) : len(kinds)]).all()
        return [result[: len(good)] for result in results]

    factors = results_of(linalg.svd)
    np.testing.assert_array_equal(results_of(linalg.svdvals)[0], factors[1])
    for a, *own in zip(good, *factors, strict=True):
        check_svd(a, *own)
    for a, *own in zip(good, *results_of(linalg.polar), strict=True):
        check_polar(a, *own)


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
@pytest.mark.parametrize("name", METHODS)
def test_hard_inputs_over_128(name, dtype, device):
    function, _, options, _, check = METHODS[name]
    is_hermitian = name.startswith("eig")
    shapes = [(130, 130)] if is_hermitian else [(131, 9), (3, 140), (129, 0), (0, 129)]
    matrices = hard_matrices(shapes, dtype, is_hermitian)
    matrices += [] if is_hermitian else [gaussian(shape, dtype) for shape in [(135, 70), (66, 129)]]
    spoilt = matrices[0].copy()
    spoilt[-1, 0] = np.nan
    *results, status = through(device, function)([*matrices, spoilt], **options, return_status=True)
    assert status.tolist() == [linalg.OK] * len(matrices) + [linalg.NOT_FINITE]
    assert all(np.isnan(result[-1]).all() for result in results)
    for at, matrix in enumerate(matrices):
        check(matrix, *(result[at] for result in results))


@pytest.mark.parametrize("dtype", DTYPES)
def test_very_tall_matrices_with_many_columns(dtype, gpu):
    """Their QR goes through windows of columns, and has no pivots."""
    plain = gaussian((8200, 83), dtype)
    repeated = np.hstack([plain[:, :20], 0 * plain[:, :20], plain[:, :40]])
    graded = plain * np.geomspace(1e-30, 1, 83).astype(dtype)
    scaled = [plain[:, :65] * scale for scale in extreme_scales(dtype)]
    matrices = [plain, repeated, graded, *scaled, 0 * plain, gaussian((8193, 300), dtype), plain[:200, :9]]
    spoilt = plain.copy()
    spoilt[-1, -1] = np.nan
    *results, status = through(gpu, linalg.svd)([*matrices, plain.T, spoilt], return_status=True)
    assert status.tolist() == [linalg.OK] * (len(matrices) + 1) + [linalg.NOT_FINITE]
    for a, *own in zip([*matrices, plain.T], *results, strict=False):
        check_svd(a, *own)

    pair = np.stack([plain, graded])
    for a, s, *own in zip(
        pair, through(gpu, linalg.svdvals)(pair), *through(gpu, linalg.polar)(pair), strict=True
    ):
        check_polar(a, *own)
        assert_small((s - np.linalg.svdvals(wide(a)))[None], norm(a), dtype, 50)

    plan = linalg.QrPlan([a.shape for a in matrices])
    qs, rs = through(gpu, plan)(plan.a.join(matrices))
    for a, q, r in zip(matrices, plan.q.split(qs), plan.r.split(rs), strict=True):
        scale = near_one(a)
        assert not np.tril(r, -1).any()
        assert_small(wide(a) * scale - q @ (wide(r) * scale), len(r) * norm(a * scale), dtype, 15)
        assert_orthonormal(q, 15)


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
@pytest.mark.parametrize("name", METHODS)
def test_hard_inputs_over_512(name, dtype, gpu):
    """These go to cuSOLVER, beside a small one."""
    function, _, options, _, check = METHODS[name]
    is_hermitian = name.startswith("eig")
    tall, wide_shape = [(513, 513)] * 2 if is_hermitian else [(520, 513), (513, 517)]
    huge, tiny = extreme_scales(dtype)
    matrices = [
        with_values(np.linspace(-1, 1, 513) * huge, tall, dtype, hermitian=is_hermitian),
        with_values(np.geomspace(1, 1e-3, 513) * tiny, wide_shape, dtype, hermitian=is_hermitian),
        np.zeros(tall, dtype),
        np.eye(3, dtype=dtype),
    ]
    given = [a + np.triu(np.full_like(a, np.nan), 1) if is_hermitian else a for a in matrices]
    spoilt = np.eye(513, dtype=dtype)
    spoilt[-1, 0] = np.nan
    *results, status = through(gpu, function)([*given, spoilt], **options, return_status=True)
    assert status.tolist() == [linalg.OK] * len(matrices) + [linalg.NOT_FINITE]
    assert all(np.isnan(result[-1]).all() for result in results)
    for at, matrix in enumerate(matrices):
        check(matrix, *(result[at] for result in results))


def tridiagonal(diagonal, coupling):
    couplings = np.broadcast_to(coupling, len(diagonal) - 1)
    return np.diag(diagonal) + np.diag(couplings, 1) + np.diag(couplings, -1)


@pytest.mark.parametrize("n", [21, 147])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_eigh_converges_where_shifts_stall_or_values_nearly_tie(dtype, n, device):
    graded, plain, eps = np.geomspace(1, 1e-30, n), gaussian((n, n)), np.finfo(dtype).eps
    wilkinson = np.abs(np.arange(n) - n // 2)
    glued = np.tile(np.abs(np.arange(-10.0, 11)), n // 21 + 1)
    matrices = [
        tridiagonal(wilkinson, 1),
        *(tridiagonal(glued, np.where(np.arange(n + 20) % 21 == 20, glue, 1)) for glue in (1e-7, 1e-14)),
        tridiagonal(np.ones(n), eps),
        with_values(np.arange(n) % 3 + 500 * eps * plain[0], (n, n), hermitian=True),
        np.ones((n, n)),
        np.eye(n)[::-1],
    ]
    for scales in (graded, graded[::-1], np.minimum(graded, graded[::-1]), graded[np.arange(n) * 8 % n]):
        matrices += [tridiagonal(scales, scales[1:]), tridiagonal(np.zeros(n), scales[1:])]
        matrices += [np.sqrt(np.outer(scales, scales)) * (plain + plain.T)]
    matrices = [a.astype(dtype) for a in matrices]
    for matrix, w, v in zip(matrices, *through(device, linalg.eigh)(matrices), strict=True):
        check_eigh(matrix, w, v)


@pytest.mark.parametrize("dtype", DTYPES)
def test_eigh_up_to_512(dtype, gpu):
    """Sizes that end a strip, a tile and a round of merges in each way, and outgrow shared memory."""
    matrices = [gaussian((n, n), dtype) for n in (97, 158, 128, 129, 192, 255, 256, 257, 387, 512)]
    matrices = [a + adjoint(a) for a in matrices]
    lower = [a + np.triu(np.full_like(a, np.nan), 1) for a in matrices]
    values, vectors = through(gpu, linalg.eigh)(lower)
    alone = through(gpu, linalg.eigvalsh)([adjoint(a) for a in lower], "U")
    for a, w, v, same in zip(matrices, values, vectors, alone, strict=True):
        check_eigh(a, w, v)
        np.testing.assert_array_equal(same, w)
    # More matrices than multiprocessors get smaller blocks.
    many = through(gpu, linalg.eigh)(np.stack([lower[1]] * 300))
    check_eigh(matrices[1], *(each[-1] for each in many))
    assert all((each == each[-1]).all() for each in many)


@pytest.mark.parametrize("more", [0, 130])
def test_eigh_keeps_a_diagonal_matrix_exact(more, device):
    diagonal = np.append([3, -1e-20, 0, 0.1, -7], gaussian((more,)))
    w, v = through(device, linalg.eigh)(np.diag(diagonal))
    np.testing.assert_array_equal(w, np.sort(diagonal))
    np.testing.assert_array_equal(v, np.eye(5 + more)[:, np.argsort(diagonal)])


@pytest.mark.parametrize("name", METHODS)
def test_empty_batches_conjugated_views_and_a_matrix_with_nan(name, device):
    function, _, options, _, check = METHODS[name]
    empty = through(device, function)(np.ones((0, 3, 3)), **options, return_status=True)
    assert all(len(result) == 0 for result in empty)
    a = gaussian((3, 4, 4), "complex128")
    a = {"qr": a[..., :3], "svd": a[:, :3], "polar": a[:, :3]}.get(name, a + adjoint(a))
    for bad in (np.nan, np.inf):
        a[1, 2, 1] = bad
        *results, status = (
            x.cpu().numpy()
            for x in function(torch.tensor(a, device=device).conj(), **options, return_status=True)
        )
        assert status.tolist() == [linalg.OK, linalg.NOT_FINITE, linalg.OK]
        assert all(np.isnan(result[1].view("float64")).all() for result in results)
        for at in (0, 2):
            check(a[at].conj(), *(result[at] for result in results))


@pytest.mark.parametrize("function", [linalg.eigvalsh, linalg.polar])
def test_a_result_that_overflows_has_a_status(function, device):
    *results, status = through(device, function)(
        np.full((4, 4), 3e38, "float32") * np.tri(4, dtype="float32"), return_status=True
    )
    assert status == linalg.NOT_FINITE
    assert all(np.isnan(result).all() for result in results)


@pytest.mark.parametrize("uplo", ["L", "U"])
def test_eigh_reads_one_triangle(uplo, device):
    a = gaussian((4, 4), "complex128")
    a = a + adjoint(a)
    unread = np.triu(np.full((4, 4), np.nan), 1) + 5j * np.eye(4)
    given = a + (unread if uplo == "L" else unread.T)
    found = through(device, linalg.eigh)(given, uplo)
    check_eigh(a, found.eigenvalues, found.eigenvectors)
    check_eigvalsh(a, through(device, linalg.eigvalsh)(given, UPLO=uplo))
    plan = linalg.EighPlan([(4, 4)], uplo)
    w, v = through(device, plan)(plan.a.join([given]))
    check_eigh(a, w, plan.v.split(v)[0])


def check_solution(a, b, x, left=True):
    """For each right-hand side, ‖b − A x‖ / (n‖A‖‖x‖ε) is under 30, with ε the unit roundoff."""
    assert (x.shape, x.dtype) == (b.shape, b.dtype)
    a, b, x = (a, b, x) if left else (a.T, b.T, x.T)
    scale = near_one(a)
    for side, found in zip(b.T, x.T, strict=True):
        residual = (wide(side) * scale - wide(a) * scale @ found)[:, None]
        assert_small(residual, len(a) * norm(a * scale) * norm(wide(found)[:, None]), a.dtype, 15)


TRIANGLES = [{"upper": upper, "unitriangular": unit} for upper in (False, True) for unit in (False, True)]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("left", [True, False])
@pytest.mark.parametrize("triangle", [None, *TRIANGLES], ids=str)
def test_solutions_meet_lapacks_ratio_in_each_form(triangle, left, dtype, device):
    matrices = given = hard_matrices(SQUARE, dtype, regular=True)
    function, plan_type, options = linalg.solve, linalg.SolvePlan, {"left": left}
    if triangle is not None:
        function, plan_type, options = linalg.solve_triangular, linalg.SolveTriangularPlan, options | triangle
        matrices = linalg.qr(matrices).R
        unread = [np.tril(np.full_like(r, np.nan), 0 if triangle["unitriangular"] else -1) for r in matrices]
        if triangle["unitriangular"]:
            matrices = [np.triu(r * near_one(r), 1) + np.eye(len(r), dtype=dtype) for r in matrices]
        given = [r + nans for r, nans in zip(matrices, unread, strict=True)]
        if not triangle["upper"]:
            matrices, given = ([r.T for r in each] for each in (matrices, given))
    sides = [gaussian((len(a), at % 4), dtype) / near_one(a) for at, a in enumerate(matrices)]
    sides = sides if left else [b.T for b in sides]

    function = through(device, function)
    plan = plan_type(padded([a.shape for a in given]), padded([b.shape for b in sides]), **options)
    buffer, planned_status = through(device, plan)(plan.a.join(given), plan.b.join(sides), return_status=True)
    listed, status = function(given, sides, **options, return_status=True)
    assert not status.any()
    assert not planned_status.any()
    for a, stored, b, x, planned in zip(matrices, given, sides, listed, plan.x.split(buffer), strict=True):
        check_solution(a, b, x, left)
        np.testing.assert_array_equal(planned, x)
        np.testing.assert_array_equal(function(stored, b, **options), x)


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
@pytest.mark.parametrize("upper", [None, False, True])
def test_large_systems_and_many_sides_beside_tiny_ones(upper, dtype, device):
    shapes = [(250, 2), (130, 37), (5, 1100), *((at % 6, at % 3) for at in range(40))]
    matrices = [gaussian((rows, rows), dtype, seed) for seed, (rows, _) in enumerate(shapes)]
    function = linalg.solve
    if upper is not None:
        matrices = [r if upper else r.T for r in (np.linalg.qr(a).R for a in matrices)]
        function = functools.partial(linalg.solve_triangular, upper=upper)
    sides = [gaussian(shape, dtype) for shape in shapes]
    for a, b, x in zip(matrices, sides, through(device, function)(matrices, sides), strict=True):
        check_solution(a, b, x)
    sides[2][0, -1] = np.nan
    x, status = through(device, function)(matrices[2], sides[2], return_status=True)
    assert status == linalg.NOT_FINITE
    assert np.isnan(x).all()


def test_the_methods_replay_in_a_cuda_graph(gpu):
    static = torch.eye(130, dtype=torch.complex128, device=gpu)
    plan = linalg.SolvePlan([(3, 3), (20, 20)], [(3, 1), (20, 2)])

    def run():
        small = [function(static[:9, :9], **options) for function, _, options, *_ in METHODS.values()]
        return (
            small,
            linalg.cholesky(static),
            linalg.solve(static, static[0]),
            plan(static[:4].flatten(), static[4]),
        )

    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = run()
    root = torch.tensor(gaussian((130, 130), "complex128"))
    static.copy_(root @ root.mH)
    graph.replay()
    torch.testing.assert_close(captured, run(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ((3, 3), (3,)),
        ((2, 3, 3), (3,)),
        ((3, 3, 3), (3, 3)),
        ((2, 3, 3), (3, 4)),
        ((3, 3), (2, 3, 1)),
        ((5, 1, 3, 3), (6, 3, 2)),
        ((0, 3, 3), (3, 2)),
    ],
)
def test_solve_broadcasts_and_takes_vectors_as_pytorch_does(a_shape, b_shape, device):
    a, b = (torch.tensor(gaussian(shape, "complex128"), device=device).conj() for shape in (a_shape, b_shape))
    expected = torch.linalg.solve(a.cpu(), b.cpu())
    for given in (a, a.clone().requires_grad_()):
        x, status = linalg.solve(given, b, return_status=True)
        torch.testing.assert_close(x.cpu(), expected)
        assert status.shape == (
            expected.shape[:-1] if b_shape in ((3,), a_shape[:-1]) else expected.shape[:-2]
        )


def test_vectors_in_lists_and_on_the_right(device):
    solve, solve_triangular = through(device, linalg.solve), through(device, linalg.solve_triangular)
    a, b = gaussian((3, 3)), gaussian((3,))
    np.testing.assert_allclose(a @ solve([a], [b])[0], b)
    np.testing.assert_allclose(solve(a, b, left=False) @ a, b)
    np.testing.assert_allclose(np.triu(a) @ solve_triangular(a, b, upper=True), b)
    assert linalg.solve([], [], return_status=True) == ([], [])


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize("function", [linalg.solve, functools.partial(linalg.solve_triangular, upper=False)])
def test_a_system_without_a_solution_has_a_status_and_nans(function, dtype, device):
    a = np.array(
        [np.eye(2), [[1, 0], [2, 0]], np.zeros((2, 2)), np.diag([1, np.inf]), np.eye(2), 1e-200 * np.eye(2)],
        dtype,
    )
    b = np.ones((6, 2, 1), dtype)
    b[4, 0], b[5] = np.nan, 1e200
    x, status = through(device, function)(a, b, return_status=True)
    assert status.tolist() == [linalg.OK, *[linalg.SINGULAR] * 2, *[linalg.NOT_FINITE] * 3]
    np.testing.assert_array_equal(x[0], b[0])
    assert np.isnan(x[1:].view("float64")).all()


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
@pytest.mark.parametrize(
    "scales", [(1e37, 1e-37), (2.0**125, 2.0**125), (2.0**-140, 1), (2.0**-145, 2.0**-140)]
)
def test_each_equation_may_have_any_scale(scales, dtype, device):
    a = (np.array(scales)[:, None] * [[2, 1], [-3, 4]]).astype(dtype)
    np.testing.assert_allclose(through(device, linalg.solve)(a, a.sum(1)), [1, 1], rtol=1e-6)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_slightly_smaller_equation_takes_no_pivot_at_any_scale(dtype, device):
    scales = 2.0 ** np.arange(-100, 126)[:, None, None]
    a = (scales * [[1.3, 1.7], [3e-7, 0.9]]).astype(dtype)
    b = (a @ [[1.1], [0.7]]).astype(dtype)
    for system in zip(a, b, through(device, linalg.solve)(a, b), strict=True):
        check_solution(*system)


def test_blocks_may_lie_over_two_billion_elements_apart():
    blocks = linalg.Blocks([(2, 2)] * 2, offsets=[2**31 + 5, 0])
    no_reserve = 0x4000
    memory = mmap.mmap(-1, 4 * blocks.size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | no_reserve)
    buffer = np.frombuffer(memory, "float32")
    for view, diagonal in zip(blocks.split(buffer), ([2, 4], [8, 16]), strict=True):
        view[...] = np.diag(diagonal)
    assert linalg.EigvalshPlan(blocks)(buffer).tolist() == [2, 4, 8, 16]
    assert linalg.SolvePlan(blocks, blocks)(buffer, buffer).tolist() == [1, 0, 0, 1] * 2
    assert linalg.TruncatedSvdPlan(blocks, max_rank=3)(buffer)[1].tolist() == [4, 0, 16, 8]
    terms = [linalg.Term(blocks.view(at), 0) for at in (0, 1)]
    assert linalg.CombinePlan(terms, [(2, 2)])(buffer).tolist() == [10, 0, 0, 20]


A = np.ones((2, 3))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: linalg.eigh(A), ValueError, "eigh: a must be square, but is 2 × 3"),
        (lambda: linalg.eigh(A, "upper"), ValueError, "UPLO must be 'L' or 'U'"),
        (lambda: linalg.qr(A, "r"), ValueError, "mode must be 'reduced' or 'complete'"),
        (lambda: linalg.solve(A, A), ValueError, "solve: a must be square, but is 2 × 3"),
        (lambda: linalg.solve(np.eye(3), A), ValueError, "as many rows as a, but a is 3 × 3 and b is 2 × 3"),
        (lambda: linalg.solve(np.eye(2), A, left=False), ValueError, "as many columns as a"),
        (lambda: linalg.solve(np.eye(2), A.astype("f")), TypeError, "b must be float64 like a"),
        (
            lambda: linalg.solve(np.eye(2), np.array(1.0)),
            ValueError,
            r"b must have shape \[..., m, n\] or \[n\]",
        ),
        (lambda: linalg.solve(np.ones((2, 1, 1)), np.ones((3, 1, 1))), ValueError, "solve: the batch axes"),
        (lambda: linalg.solve([np.eye(2)], A), TypeError, "b must be a list like a"),
        (lambda: linalg.SolvePlan([(2, 3)], [(2, 1)]), ValueError, "solve: a must be square"),
        (lambda: linalg.SolvePlan([(2, 2)], [(3, 1)]), ValueError, "as many rows as a"),
        (lambda: linalg.SolvePlan([(2, 2)], []), ValueError, "b must have 1 blocks"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
