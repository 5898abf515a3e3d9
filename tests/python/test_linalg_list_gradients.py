"""A list's gradients come from a few padded batches, and must be those of its matrices one by one."""

import numpy as np
import pytest
import torch
from hard_matrices import gaussian, with_values
from torch.autograd import gradcheck, gradgradcheck

from nearlight import linalg
from nearlight.linalg import Term

SQUARE = [(n, n) for n in (1, 4, 0, 7, 4, 2)]
ANY_SHAPES = [*SQUARE, (5, 2), (6, 5), (2, 5), (2, 3), (4, 6), (3, 0), (200, 3)]


def one_or_list(function):
    def call(a):
        return [function(each) for each in a] if isinstance(a, list) else function(a)

    return call


gram, sides = one_or_list(lambda a: a @ a.mH), one_or_list(lambda a: a[:, :3].sin())
FUNCTIONS = {
    "qr": (linalg.qr, ANY_SHAPES),
    "svd": (linalg.svd, ANY_SHAPES),
    "svdvals": (lambda a: [linalg.svdvals(a)], ANY_SHAPES),
    "polar": (linalg.polar, ANY_SHAPES),
    "complete qr": (lambda a: linalg.qr(a, "complete")[1:], ANY_SHAPES),
    "eigh": (lambda a: linalg.eigh(gram(a), "U"), SQUARE),
    "cholesky": (lambda a: [linalg.cholesky(gram(a))], SQUARE),
    "solve": (lambda a: [linalg.solve(a, sides(a))], SQUARE),
    "solve_triangular": (lambda a: [linalg.solve_triangular(a, sides(a), upper=True)], SQUARE),
}


def weighed(*results):
    weights = [torch.tensor(gaussian(each.shape, "complex128"), device=each.device) for each in results]
    return sum((weight * each).real.sum() for weight, each in zip(weights, results, strict=True))


def assert_as_one_by_one(function, loss, matrices, device):
    leaves = [torch.tensor(a, device=device, requires_grad=True) for a in matrices]
    together = torch.autograd.grad(sum(map(loss, *function(leaves))), leaves)
    alone = torch.autograd.grad(sum(loss(*function(a)) for a in leaves), leaves)
    for found, expected in zip(together, alone, strict=True):
        assert found.isfinite().all() == expected.isfinite().all()
        if expected.isfinite().all():
            torch.testing.assert_close(found, expected)
    return [bool(each.isfinite().all()) for each in together]


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_ragged_lists_beside_a_matrix_that_fails(name, dtype, device):
    function, shapes = FUNCTIONS[name]
    matrices = [gaussian(shape, dtype, seed) for seed, shape in enumerate(shapes)]
    finite = assert_as_one_by_one(function, weighed, [*matrices, np.full((3, 3), np.nan, dtype)], device)
    assert finite == [True] * len(shapes) + [False]


SPECTRA = [
    [3, 2, 2, 1],
    [2, 2],
    [1, 1, 1, 0.5, 0.25, 0.25, 0.1],
    [2, 1, 0],
    [1, 0, 0, 0],
    [0],
    [5, 4, 3, 2, 1],
]
LOSSES = {
    "whole": lambda u, s, vh: weighed(u * s @ vh),
    "power and values": lambda u, s, vh: weighed(u * s.square() @ vh) + s.exp().sum(),
    "first vector": lambda u, s, vh: weighed(u[:, :1] @ vh[:1]),
    "function": lambda u, s, vh: weighed(u * s.cos() @ u.mH),
}


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize("name", LOSSES)
def test_padding_ties_with_no_value(name, dtype, device):
    """The factors of diagonal matrices are exact, so both ways see the same ties and zeros."""
    loss, matrices = LOSSES[name], [np.diag(values).astype(dtype) for values in SPECTRA]
    assert any(assert_as_one_by_one(linalg.svd, loss, matrices, device))
    assert any(assert_as_one_by_one(linalg.eigh, lambda w, v: loss(v, w, v.mH), matrices, device))


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_padding_where_denormals_are_flushed(dtype):
    """Loading a library that was built with -ffast-math switches this on."""
    matrices = [gaussian((size, size), dtype, size) for size in (1, 3, 6)]
    torch.set_flush_denormal(True)
    try:
        assert all(assert_as_one_by_one(linalg.svd, LOSSES["whole"], matrices, "cpu"))
    finally:
        torch.set_flush_denormal(False)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_multiplets_that_rounding_parts(dtype, device):
    matrices = [
        with_values(np.array(values), (len(values) + 1, len(values)), dtype) for values in SPECTRA[:3]
    ]
    leaves = [torch.tensor(a, device=device, requires_grad=True) for a in matrices]
    found = torch.autograd.grad(sum(map(LOSSES["whole"], *linalg.svd(leaves))), leaves)
    torch.testing.assert_close(found, torch.autograd.grad(weighed(*leaves), leaves), rtol=1e-4, atol=1e-4)


def test_a_failed_matrix_that_the_loss_ignores_gets_zeros(device):
    leaves = [(sign * torch.eye(n, device=device)).requires_grad_() for sign, n in ((1, 3), (-1, 2))]
    good, failed = linalg.cholesky(leaves)
    found = torch.autograd.grad(
        [good, failed], leaves, [torch.eye(3).to(device), torch.zeros(2, 2).to(device)]
    )
    torch.testing.assert_close(found, (leaves[0] / 2, torch.zeros_like(leaves[1])))


def test_further_derivatives_and_batched_slopes():
    def factors(*matrices):
        q, r = linalg.qr([*matrices, torch.eye(2).double()])
        assert not q[-1].requires_grad
        return *q[:2], *linalg.svdvals(r[:2])

    leaves = [torch.tensor(gaussian(shape), requires_grad=True) for shape in ((3, 2), (4, 3))]
    assert gradcheck(factors, leaves, fast_mode=True)
    assert gradcheck(lambda *a: torch.cat(linalg.svdvals(a)), leaves, fast_mode=True, check_batched_grad=True)
    assert gradgradcheck(factors, leaves, fast_mode=True)


@pytest.mark.parametrize("name", ["qr", "svd", "eigh", "cholesky", "solve", "combine"])
def test_the_operations_do_not_grow_with_the_list(name):
    functions = {
        "solve": lambda a: [linalg.solve(a, [each.detach() for each in a])],
        "cholesky": lambda a: [linalg.cholesky(a)],
        "combine": lambda a: [linalg.combine(Term(each, at, 2, vectors[at]) for at, each in enumerate(a))],
    }
    function = functions.get(name) or getattr(linalg, name)
    vectors = [torch.ones(n, requires_grad=True) for n in range(2, 22)]

    def count(size):
        leaves = [torch.diag(torch.arange(1.0, n + 1)).requires_grad_() for n in range(2, 2 + size)]
        results = [each for factor in function(leaves) for each in factor]
        slopes = list(map(torch.ones_like, results))
        with torch.profiler.profile() as profile:
            torch.autograd.grad(results, leaves, slopes)
        arithmetic = {f"aten::{each}" for each in ("mul", "add", "matmul", "where", "sum")}
        return sum(event.name in arithmetic for event in profile.events())

    assert 0 < count(20) == count(3)
