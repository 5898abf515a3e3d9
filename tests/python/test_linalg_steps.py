"""What joins products and factorizations into a block-sparse step: truncation, sums and `combine`."""

import itertools
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hard_matrices import DTYPES, extreme_scales, gaussian, with_values
from through_device import through
from torch.autograd import gradcheck, gradgradcheck

from nearlight import linalg, runtime
from nearlight.linalg import Term, View

SPECTRA = [[5, 3, 1], [4, 3, 3, 0.5], [2]]
SHAPES = [(3, 6), (7, 4), (1, 1)]
WEIGHT = 25 + 16 + 3 * 9 + 4 + 1 + 0.25


def blocks_with(spectra=SPECTRA, shapes=SHAPES, dtype="float64"):
    pairs = enumerate(zip(spectra, shapes, strict=True))
    return [with_values(np.array(values), shape, dtype, seed) for seed, (values, shape) in pairs]


def assert_close(actual, expected, dtype="float64"):
    actual = np.asarray(runtime.download(actual))
    assert actual.shape == np.shape(expected)
    limit = 100 * np.finfo(dtype).eps * np.abs(expected).max(initial=0)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=limit)


def truncated(device, blocks, **options):
    """The ranks and the discarded shares, once a plan has agreed with the list."""
    u, s, vh, discarded = through(device, linalg.truncated_svd)(blocks, **options)
    plan = linalg.TruncatedSvdPlan([block.shape for block in blocks], **options)
    *buffers, planned_discarded, ranks = through(device, plan)(through(device, plan.a.join)(blocks))
    np.testing.assert_array_equal(planned_discarded, discarded, strict=True)
    assert ranks.tolist() == [len(values) for values in s]
    for layout, buffer, listed in zip((plan.u, plan.s, plan.vh), buffers, (u, s, vh), strict=True):
        for found, kept in zip(layout.split(buffer), listed, strict=True):
            zeros = [(0, room - used) for room, used in zip(found.shape, kept.shape, strict=True)]
            np.testing.assert_array_equal(found, np.pad(kept, zeros), strict=True)
    return ranks.tolist(), discarded


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("options", "ranks"),
    [
        ({}, [3, 4, 1]),
        ({"max_rank": 0}, [0, 0, 0]),
        ({"max_rank": 2}, [1, 1, 0]),
        ({"max_rank": 4}, [1, 1, 0]),
        ({"max_rank": 5}, [2, 3, 0]),
        ({"max_rank": 99}, [3, 4, 1]),
        ({"max_discarded": 1.26 / WEIGHT}, [2, 3, 1]),
        ({"max_discarded": 1.24 / WEIGHT}, [3, 3, 1]),
        ({"max_discarded": 24 / WEIGHT}, [2, 3, 0]),
        ({"max_discarded": 0.01, "max_rank": 3}, [1, 1, 0]),
        ({"max_rank": 2, "tolerance": 0.21}, [1, 1, 0]),
        ({"max_rank": 1, "tolerance": 0.21}, [0, 0, 0]),
    ],
    ids=str,
)
def test_the_largest_values_of_all_blocks_are_kept_in_whole_multiplets(options, ranks, dtype, device):
    dropped = sum(value**2 for values, rank in zip(SPECTRA, ranks, strict=True) for value in values[rank:])
    blocks = blocks_with(dtype=dtype)
    for scale in (1, *extreme_scales(dtype)):
        found, discarded = truncated(device, [block * scale for block in blocks], **options)
        assert found == ranks
        assert discarded == pytest.approx(dropped / WEIGHT, rel=1e-5)
    u, s, vh, _ = through(device, linalg.truncated_svd)(blocks, **options)
    errors = [np.linalg.norm(blocks[at] - u[at] * s[at] @ vh[at]) ** 2 for at in range(3)]
    assert sum(errors) == pytest.approx(dropped, rel=1e-5, abs=1e-9)


@pytest.mark.parametrize("dtype", DTYPES)
def test_rounding_parts_no_multiplet_of_large_blocks(dtype):
    values = np.geomspace(1, 1e-3, 60)
    s = linalg.svd(blocks := blocks_with([values] * 2, [(60, 70), (130, 60)], dtype)).S
    assert (s[0] != s[1]).any()
    for rank in (0, 1, 2, 5, 30, 59):
        assert [len(kept) for kept in linalg.truncated_svd(blocks, max_rank=2 * rank + 1).S] == [rank, rank]


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_a_multiplet_across_blocks_of_unlike_sizes_stays_whole(dtype, device):
    spectra = [np.geomspace(1, 1e-3, size) for size in (2, 128, 136)]
    blocks = blocks_with(spectra, [(len(values),) * 2 for values in spectra], dtype)
    assert truncated(device, blocks, max_rank=2)[0] == [0, 0, 0]


def test_rotations_do_not_stretch_the_values_of_a_medium_block(gpu):
    values = np.linspace(1, 0.5, 136)
    s = through(gpu, linalg.svd)(with_values(values, (136, 136), "float64", 1)).S
    np.testing.assert_allclose(s, values, rtol=0, atol=16 * np.finfo("float64").eps)


def test_groups_are_cut_apart(device):
    ranks, discarded = truncated(device, blocks_with(), max_rank=2, groups=[2, 0, 2])
    assert ranks == [2, 1, 0]
    assert_close(discarded, [18.25 / 34.25, 0, 5 / 39])


def test_many_blocks_with_equal_values_in_a_few_groups(device):
    rng = np.random.default_rng(0)
    spectra = [np.sort(rng.integers(1, 30, size))[::-1] for size in [70, *rng.integers(0, 6, 20)]]
    groups = rng.integers(0, 3, len(spectra)).tolist()
    blocks = [np.diag(values.astype("float64")) for values in spectra]
    ranks, _ = truncated(device, blocks, max_rank=12, groups=groups)
    for values, group, rank in zip(spectra, groups, ranks, strict=True):
        rivals = np.concatenate([each for each, other in zip(spectra, groups, strict=True) if other == group])
        assert rank == sum((rivals >= value).sum() <= 12 for value in values)


def test_zeros_empty_blocks_and_one_matrix(device):
    assert truncated(device, [np.zeros((2, 3)), np.ones((0, 2))]) == ([0, 0], 0)
    assert truncated(device, [np.diag([1.0, 0]), np.ones((3, 0))]) == ([1, 0], 0)
    least = 1e-200 if device.type == "cpu" else 1e-120  # that the device's SVD tells from zero
    assert truncated(device, [np.diag([1.0, least])]) == ([2], 0)
    assert linalg.truncated_svd([]) == ([], [], [], 0)
    u, s, vh, discarded, status = linalg.truncated_svd(np.diag([3.0, 4]), max_rank=1, return_status=True)
    assert [x.tolist() for x in (u, s, vh, discarded, status)] == [[[0], [1]], [4], [[0, 1]], 0.36, linalg.OK]


def test_a_block_with_nan_is_nan_and_so_is_its_groups_share(device):
    blocks = blocks_with()
    blocks[2][0, 0] = np.nan
    ranks, discarded = truncated(device, blocks, max_rank=1, groups=[0, 1, 1])
    assert (ranks, np.isnan(discarded).tolist()) == ([1, 1, 1], [False, True])
    plan = linalg.TruncatedSvdPlan(SHAPES)
    _, s, *_, status = through(device, plan)(plan.a.join(blocks), return_status=True)
    assert (np.isnan(s).tolist(), status.tolist()) == ([False] * 7 + [True], [0, 0, linalg.NOT_FINITE])


def test_a_multiplet_beyond_a_capacity_is_dropped_and_other_blocks_go_on(device):
    plan = linalg.TruncatedSvdPlan(linalg.Blocks(SHAPES, order="C"), capacities=[3, 2, 1])
    _, s, _, discarded, ranks = through(device, plan)(plan.a.join(blocks_with()))
    assert ranks.tolist() == [1, 1, 1]
    assert_close(s, [5, 0, 0, 4, 0, 2])
    assert_close(discarded, 28.25 / WEIGHT)


@pytest.mark.parametrize("kind", ["torch", "own"])
def test_truncating_a_list_on_each_device(kind, device):
    def put(block):
        return (
            torch.tensor(block, device=device)
            if kind == "torch"
            else runtime.upload(block, device=device.type)
        )

    _, s, _, discarded = linalg.truncated_svd([put(block) for block in blocks_with()], max_rank=6)
    for found, expected in zip(s, ([5, 3], [4, 3, 3], [2]), strict=True):
        assert_close(found, expected)
    assert_close(discarded, 1.25 / WEIGHT)


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_the_gradient_of_a_truncation_that_keeps_a_multiplet(dtype, device):
    def approximations(*blocks):
        u, s, vh, discarded = linalg.truncated_svd(blocks, max_rank=5, groups=[0, 0, 1])
        return discarded, *(u[at] * s[at] @ vh[at] for at in range(3))

    leaves = [torch.tensor(block, device=device, requires_grad=True) for block in blocks_with(dtype=dtype)]
    assert_close(approximations(*leaves)[0].detach(), [1.25 / (WEIGHT - 4), 0])
    assert gradcheck(approximations, leaves, fast_mode=True)


@pytest.mark.parametrize(
    ("a_shape", "b_shape"), [((3,), (3,)), ((3,), (2, 3, 4)), ((5, 2, 3), (3,)), ((0,), (0, 2))]
)
def test_matmul_takes_vectors(a_shape, b_shape, device):
    a, b = (torch.tensor(gaussian(shape, "complex128"), device=device) for shape in (a_shape, b_shape))
    stored_a, stored_b = (x.conj() if x.ndim == 1 else x.mH for x in (a, b))
    torch.testing.assert_close(linalg.matmul(stored_a, stored_b, op_a="adjoint", op_b="adjoint"), a @ b)
    out = torch.ones_like(a @ b)
    torch.testing.assert_close(linalg.matmul(a, b, beta=2, out=out), a @ b + 2)
    a, b = a[(0,) * (a.ndim - 2)], b[(0,) * (b.ndim - 2)]
    torch.testing.assert_close(linalg.matmul([a, a], [b, 2 * b]), [a @ b, 2 * a @ b])
    torch.testing.assert_close(linalg.matmul(a.requires_grad_(), b.requires_grad_()), a @ b)
    assert a.numel() == 0 or gradcheck(linalg.matmul, (a, b), fast_mode=True)


@pytest.mark.parametrize("dtype", DTYPES)
def test_products_that_sum(dtype, device):
    into, sizes = (
        [1, 0, 1, 1, 2, 3, 0, 3],
        [(9, 3, 4), (2, 5, 140), (9, 20, 4), (9, 0, 4), (0, 2, 2), (35, 1, 17), (2, 1, 140), (35, 33, 17)],
    )
    a, b = ([gaussian(size[at : at + 2], dtype, at) for size in sizes] for at in (0, 1))
    sums = [sum(a[at] @ b[at] for at in range(8) if into[at] == result) for result in range(4)]
    lefts, rights = ([torch.tensor(x, device=device) for x in each] for each in (a, b))
    listed = linalg.matmul(lefts, rights, into=into)
    linalg.matmul(lefts, rights, into=into, alpha=3, beta=-1, out=listed)
    plan = linalg.MatmulPlan([x.shape for x in a], [x.shape for x in b], into=into)
    buffers = plan.a.join(lefts), plan.b.join(rights)
    planned = plan.c.split(plan(*buffers, alpha=3, beta=-1, out=plan(*buffers)))
    for found, expected in zip([*listed, *planned], sums * 2, strict=True):
        assert_close(found, 2 * expected, dtype)


def test_a_vector_sums_products_that_are_rows_and_columns(device):
    a, x = (torch.tensor(gaussian(shape), device=device) for shape in ((5, 5), (5,)))
    torch.testing.assert_close(linalg.matmul([a, x], [x, a], into=[0, 0]), [a @ x + x @ a])


def test_a_block_that_no_product_names_is_only_scaled(device):
    plan = linalg.MatmulPlan([(1, 1)], [(1, 1)], [(2, 1), (1, 1)], into=[1])
    two = torch.full((1,), 2.0, device=device)
    assert plan(two, two, out=torch.full((3,), torch.nan, device=device)).tolist() == [0, 0, 4]
    assert plan(two, two, beta=3, out=torch.ones(3, device=device)).tolist() == [3, 3, 7]


def test_the_gradients_of_products_that_sum(device):
    a, b = (
        torch.tensor(gaussian((3, 2, 2), "complex128", seed), device=device, requires_grad=True)
        for seed in (0, 1)
    )

    def sums(a, b):
        return tuple(linalg.matmul(list(a), list(b), op_a="adjoint", into=[1, 0, 1]))

    torch.testing.assert_close(sums(a, b), (a[1].mH @ b[1], a[0].mH @ b[0] + a[2].mH @ b[2]))
    assert gradcheck(sums, (a, b), fast_mode=True)
    assert gradgradcheck(sums, (a, b), fast_mode=True)


@pytest.mark.parametrize("order", ["F", "C"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_combine_scales_adds_and_permutes(dtype, order, device):
    blocks, factor = (
        linalg.Blocks([(6, 20), (8, 15)], order=order),
        2 - 1j if dtype.startswith("complex") else 2,
    )
    source, scales = gaussian((blocks.size,), dtype), gaussian((30,), np.finfo(dtype).dtype.name)
    first, second = blocks.split(source)
    legs = first.reshape(2, 3, 4, 5).transpose(2, 0, 3, 1)
    expected = [
        np.zeros((2, 2)),
        factor * scales[3:11, None] * legs.reshape(8, 15) + second.conj() * scales[15:],
        first[::-1],
    ]
    shapes = [x.shape for x in expected]
    source, scales = torch.tensor(source, device=device), torch.tensor(scales, device=device)
    first, second = blocks.split(source)
    terms = [
        Term(
            first.unflatten(1, (4, 5)).unflatten(0, (2, 3)).permute(2, 0, 3, 1), 1, factor, row=scales[3:11]
        ),
        Term(first.flip(0), 2),
        Term(second, 1, column=scales[15:], conjugate=True),
    ]
    (down, across), view = blocks.view(0).strides, blocks.view(0).unflatten(1, (4, 5)).unflatten(0, (2, 3))
    plan = linalg.CombinePlan(
        [
            Term(view.permute((2, 0, 3, 1)), 1, factor, row=3),
            Term(View((6, 20), (-down, across), 5 * down), 2),
            Term(blocks.view(1), 1, column=15, conjugate=True),
        ],
        linalg.Blocks(shapes, order=order),
    )
    listed = linalg.combine(terms, out=plan.out.split(source.new_full((plan.out.size,), torch.nan)))
    assert linalg.combine(terms, beta=2, out=listed) is listed
    buffer = plan(source, rows=scales, columns=scales)
    assert plan(source, rows=scales, columns=scales, beta=2, out=buffer) is buffer
    for at, wanted in enumerate(expected):
        assert_close(linalg.combine(terms, shapes)[at], wanted, dtype)
        assert_close(listed[at], 3 * wanted, dtype)
        assert_close(plan.out.split(buffer)[at], 3 * wanted, dtype)


@pytest.mark.parametrize("order", ["F", "C"])
def test_join_fills_blocks_of_any_size_and_zeroes_the_gaps(order, device):
    shapes = [(0, 3), (70, 19), (1, 100), (3, 0), (33, 1)]
    blocks = linalg.Blocks(shapes, order=order, leading=[101] * 5)
    for dtype in ("complex64", "int32"):
        matrices = [(9 * gaussian(shape)).astype(dtype) for shape in shapes]
        expected = np.zeros(blocks.size, dtype)
        for view, matrix in zip(blocks.split(expected), matrices, strict=True):
            view[...] = matrix
        np.testing.assert_array_equal(through(device, blocks.join)(matrices), expected, strict=True)


def test_join_takes_blocks_that_share_their_place(device):
    a = gaussian((2, 3))
    blocks = linalg.Blocks([a.shape] * 2, order="C", offsets=[0, 0])
    np.testing.assert_array_equal(through(device, blocks.join)([a, a]), a.ravel())


def test_combine_copies_exactly_and_follows_conjugated_views(device):
    a = torch.tensor([[complex("inf"), 1j], [2, 3]], device=device)
    torch.testing.assert_close(linalg.combine([Term(a.mH, 0)])[0], a.mH, rtol=0, atol=0)
    plan = linalg.CombinePlan([Term(View((4,), (1,)), 0)], [(4, 1)])
    for buffer in (a.flatten(), a.flatten().conj()):
        torch.testing.assert_close(plan(buffer), buffer, rtol=0, atol=0)
    assert linalg.combine([]) == []


def test_the_gradients_of_combine(device):
    def sums(source, row, column):
        terms = [Term(source.permute(1, 2, 0), 0, 1j, row, column), Term(source, 1, conjugate=True)]
        terms += [Term(source, 1, 2, row=column), Term(source.detach() * 0 + 1j, 2, 1 - 2j, None, row, True)]
        terms += [Term(source, 3, 1 + 2j, column, conjugate=True)]
        return tuple(linalg.combine(terms, [(12, 2), (2, 12), (2, 12), (2, 12)]))

    given = gaussian((2, 3, 4), "complex128"), gaussian((12,)), gaussian((2,))
    leaves = [torch.tensor(x, device=device, requires_grad=True) for x in given]
    torch.testing.assert_close(sums(*leaves), sums(*(leaf.detach() for leaf in leaves)))
    assert gradcheck(
        sums,
        leaves,
        fast_mode=True,
        check_forward_ad=True,
        check_batched_grad=True,
        check_batched_forward_grad=True,
    )
    assert torch.autograd.gradgradcheck(sums, leaves, fast_mode=True)

    def scaled(source, row):
        return linalg.combine([Term(source, 0, 2, row)], [(2, 12)])[0]

    real, jacobian = (leaves[0].real, leaves[2]), torch.autograd.functional.jacobian
    torch.testing.assert_close(jacobian(scaled, real, vectorize=True), jacobian(scaled, real))


A = np.ones((2, 3))
WHOLE = View((2, 3), (3, 1))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: linalg.truncated_svd([A], max_rank=-1), ValueError, "max_rank must be from 0"),
        (lambda: linalg.truncated_svd([A], max_rank=2.5), TypeError, "max_rank must be a whole number"),
        (
            lambda: linalg.truncated_svd([A], max_discarded=np.nan),
            ValueError,
            "max_discarded must be from 0 to 1",
        ),
        (lambda: linalg.truncated_svd([A], groups=[1]), ValueError, "groups must be below 1"),
        (lambda: linalg.truncated_svd([A], groups=[0, 0]), ValueError, "groups must be 1 numbers"),
        (lambda: linalg.truncated_svd(A[None]), ValueError, "blocks must be a list or one matrix"),
        (
            lambda: linalg.TruncatedSvdPlan([(2, 3)], capacities=[3]),
            ValueError,
            r"capacities\[0\] must be at most 2",
        ),
        (lambda: linalg.matmul(A, A.T, into=[0]), TypeError, "into is for lists"),
        (lambda: linalg.matmul([A], [A.T], into=[1]), ValueError, "into must name every result, but lacks 0"),
        (lambda: linalg.matmul([A], [A.T], into=[0, 0]), ValueError, "into must have 1 entries"),
        (lambda: linalg.matmul([A], [A.T], into=[0], out=[]), ValueError, "out must have the 1 matrices"),
        (
            lambda: linalg.matmul([A, A.T], [A.T, A], into=[0, 0]),
            ValueError,
            r"shape \[3, 3\].* \(at index 1\)",
        ),
        (lambda: linalg.matmul(A, A[:, 0]), ValueError, "as many rows as a has columns"),
        (lambda: linalg.MatmulPlan([(1, 1)], [(1, 1)], into=[1]), ValueError, "lacks 0"),
        (
            lambda: linalg.MatmulPlan([(1, 1)], [(1, 1)], [(1, 1)], into=[1]),
            ValueError,
            "some of c's 1 blocks",
        ),
        (lambda: linalg.combine([A]), TypeError, r"terms\[0\] must be a Term"),
        (lambda: linalg.combine([Term(A[None], 0)]), ValueError, "shapes must be given"),
        (lambda: linalg.combine([Term(A, 1)], [(2, 3)]), ValueError, "into must be at least 0 and below 1"),
        (lambda: linalg.combine([Term(A, 0)], [(3, 2)]), ValueError, "first axes that count 3 rows"),
        (lambda: linalg.combine([Term(A, 0, 1j)]), ValueError, "factor must be real"),
        (lambda: linalg.combine([Term(A, 0, row=A[0])]), ValueError, r"row must have shape \[2\]"),
        (lambda: linalg.combine([Term(A, 0, column=1j * A[0])]), TypeError, r"column\[0\] must be float64"),
        (lambda: linalg.combine([Term(A, 0)], out=[A]), ValueError, "out must not overlap source"),
        (lambda: linalg.combine([Term(A, 0)], beta=1), ValueError, "beta scales out"),
        (lambda: linalg.CombinePlan([Term(A, 0)], [(2, 3)]), TypeError, "source must be a View"),
        (
            lambda: linalg.CombinePlan([Term(WHOLE, 0)], [(2, 3)])(np.ones(5)),
            ValueError,
            "at least 6 elements",
        ),
        (
            lambda: linalg.CombinePlan([Term(WHOLE, 0, row=0)], [(2, 3)])(A.ravel()),
            ValueError,
            "rows must be given",
        ),
        (
            lambda: linalg.CombinePlan([Term(WHOLE, 0)], [(2, 3)])(A.ravel(), rows=A[0]),
            ValueError,
            "must not be given",
        ),
        (
            lambda: linalg.CombinePlan([Term(WHOLE, 0, row=2)], [(2, 3)])(A.ravel(), rows=A[0]),
            ValueError,
            "rows must have at least 4",
        ),
        (
            lambda: linalg.CombinePlan([Term(View((2,), (-1,)), 0)], [(2, 1)])(A[0]),
            ValueError,
            "must lie within a buffer",
        ),
        (
            lambda: linalg.CombinePlan([Term(WHOLE, 0)], [(2, 3)])(A.ravel(), out=A.ravel()),
            ValueError,
            "must not overlap",
        ),
        (lambda: WHOLE.unflatten(1, (2, 2)), ValueError, "must multiply to 3"),
        (lambda: WHOLE.permute((0, 0)), ValueError, "each of the 2 axes once"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


def exact_energy(sites):
    """Of the Heisenberg chain, among the states with half of the spins up."""
    states = {
        ups: at for at, ups in enumerate(map(frozenset, itertools.combinations(range(sites), sites // 2)))
    }
    hamiltonian = np.zeros((len(states),) * 2)
    for (ups, at), site in itertools.product(states.items(), range(sites - 1)):
        flipped = states.get(ups ^ {site, site + 1})
        hamiltonian[at, at] += 0.25 if flipped is None else -0.25
        if flipped is not None:
            hamiltonian[flipped, at] += 0.5
    return np.linalg.eigvalsh(hamiltonian)[0]


@pytest.mark.parametrize(("options", "least", "most"), [([], -1e-10, 1e-9), (["--chi", "12"], 1e-8, 1e-3)])
def test_the_heisenberg_example_agrees_with_exact_diagonalisation(
    options, least, most, device, monkeypatch, capsys
):
    monkeypatch.setattr("sys.argv", ["heisenberg.py", "--device", device.type, *options])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "heisenberg.py"), run_name="__main__")
    assert least < float(capsys.readouterr().out.split()[-1]) - exact_energy(10) < most


def test_the_heisenberg_layer_agrees_with_its_numpy_peer(monkeypatch, capsys):
    """The benchmark raises an error unless the Schmidt values agree."""
    options = ["--device", "cpu", "--sites", "12", "--chi", "16", "--steps", "5", "--peers", "numpy"]
    monkeypatch.setattr("sys.argv", ["heisenberg_layer.py", *options])
    monkeypatch.setattr("sys.path", [*sys.path])
    runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "heisenberg_layer.py"), run_name="__main__")
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()[1:]] == ["Nearlight", "NumPy"]
