"""nearlight.linalg on each kind of array. The kernels' hard inputs are in tests/linalg."""

import copy
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from conftest import require_gpu
from torch.fx.experimental.proxy_tensor import make_fx

from nearlight import linalg, runtime

DTYPES = ["float32", "float64", "complex64", "complex128"]
SHAPES = [(14, 14), (28, 9), (0, 3), (7, 20), (1, 1)]
OPS = {
    "none": lambda x: x,
    "transpose": lambda x: x.swapaxes(-1, -2),
    "conjugate": np.conj,
    "adjoint": lambda x: x.swapaxes(-1, -2).conj(),
}


@pytest.fixture(params=["numpy", "torch-cpu", "own-cpu", "torch-cuda", "own-cuda", "cupy-cuda"])
def put(request):
    """Turns a NumPy array into the kind under test."""
    kind, _, device = request.param.partition("-")
    if device == "cuda":
        require_gpu()
    if kind == "cupy":
        return pytest.importorskip("cupy").asarray
    if kind == "own":
        return lambda array: runtime.upload(array, device=device)
    return np.array if kind == "numpy" else lambda array: torch.tensor(array, device=device)


def host(array):
    return np.asarray(runtime.download(array))


def gaussian(shape, dtype="float64", seed=0):
    parts = np.random.default_rng([seed, *shape]).standard_normal((2, *shape))
    return (parts[0] + 1j * parts[1] if dtype.startswith("complex") else parts[0]).astype(dtype)


def with_even_spectrum(a):
    u, s, vh = np.linalg.svd(a, full_matrices=False)
    return u * np.arange(s.shape[-1], 0, -1, dtype=s.dtype) @ vh


def assert_close(actual, expected):
    actual = host(actual)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    limit = 2000 * np.finfo(expected.dtype).eps * np.abs(expected).max(initial=0)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=limit)


def numpy_qr(a):
    q, r = np.linalg.qr(a)
    signs = np.sign(np.diagonal(r, axis1=-2, axis2=-1).real)
    return q * signs[..., None, :], r * signs[..., None]


def numpy_svd(a):
    u, s, vh = np.linalg.svd(a, full_matrices=False)
    if s.size == 0:
        return u, s, vh
    assert (-np.diff(s) > s[..., :1] / 200).all(), (
        "values this close leave the vectors too uncertain to compare"
    )
    peak = np.take_along_axis(u, np.abs(u).argmax(-2, keepdims=True), -2)
    phase = peak / np.abs(peak)
    return u * phase.conj(), s, vh * phase.swapaxes(-1, -2)


REFERENCES = {"qr": numpy_qr, "svd": numpy_svd, "svdvals": lambda a: numpy_svd(a)[1:2]}
PLANS = {
    "qr": (linalg.QrPlan, "q r"),
    "svd": (linalg.SvdPlan, "u s vh"),
    "svdvals": (linalg.SvdvalsPlan, "s"),
}


@pytest.mark.parametrize("dtype", DTYPES)
def test_factorizations_agree_with_numpy(put, dtype):
    for shape in [(6, 4), (2, 3, 4, 7), (0, 3, 3), (2, 0, 3), (2, 130, 3)]:
        a = with_even_spectrum(gaussian(shape, dtype))
        given = put(a)
        for method, reference in REFERENCES.items():
            *results, status = getattr(linalg, method)(given, return_status=True)
            for result, expected in zip(results, reference(a), strict=True):
                assert type(result) is type(given)
                assert_close(result, expected)
            np.testing.assert_array_equal(host(status), np.zeros(shape[:-2], "int32"), strict=True)


def test_results_have_numpys_names():
    a = gaussian((3, 2))
    assert linalg.qr(a)._fields == ("Q", "R")
    assert linalg.svd(a)._fields == ("U", "S", "Vh")
    assert linalg.svdvals(a).shape == (2,)


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_lists(put, dtype):
    matrices = [with_even_spectrum(gaussian(shape, dtype)) for shape in [*SHAPES, (5, 140)]]
    given = [put(matrix) for matrix in matrices]
    for method, reference in REFERENCES.items():
        *results, status = getattr(linalg, method)(given, return_status=True)
        assert host(status).tolist() == [linalg.OK] * len(matrices)
        for index, matrix in enumerate(matrices):
            for result, expected in zip(results, reference(matrix), strict=True):
                assert_close(result[index], expected)
    for product, matrix in zip(linalg.matmul(given, given, op_b="adjoint"), matrices, strict=True):
        assert_close(product, matrix @ matrix.conj().T)


def test_empty_lists():
    assert linalg.matmul([], []) == []
    assert linalg.qr([]) == ([], [])
    assert linalg.svdvals([], return_status=True) == ([], [])


def test_lists_that_end_in_or_hold_only_empty_matrices(put):
    for shapes in ([(2, 2), (3, 0)], [(0, 3), (0, 0)]):
        u, s, _ = linalg.svd([put(np.ones(shape)) for shape in shapes])
        assert [tuple(x.shape) for x in (*u, *s)] == [(m, min(m, n)) for m, n in shapes] + [
            (min(x),) for x in shapes
        ]


def test_a_matrix_with_nan_has_a_status(put):
    a = gaussian((3, 4, 4))
    a[1, 2, 3] = np.nan
    s, status = linalg.svdvals(put(a), return_status=True)
    assert host(status).tolist() == [linalg.OK, linalg.NOT_FINITE, linalg.OK]
    assert np.isnan(host(s)).all(axis=1).tolist() == [False, True, False]


def test_matmul_broadcasts_and_applies_ops(put):
    a, b = gaussian((5, 1, 3, 4), "complex128"), gaussian((6, 4, 2), "complex128")
    for op_a, op_b in zip(OPS, [*list(OPS)[1:], "none"], strict=True):
        stored_a, stored_b = put(OPS[op_a](a).copy()), put(OPS[op_b](b).copy())
        assert_close(linalg.matmul(stored_a, stored_b, op_a=op_a, op_b=op_b, alpha=2j), 2j * a @ b)


def test_matmul_into_out(put):
    a, c = gaussian((2, 3, 3)), gaussian((2, 3, 3), seed=1)
    out = put(c)
    assert linalg.matmul(put(a), put(a), alpha=2, beta=-1, out=out) is out
    assert_close(out, 2 * a @ a - c)
    outs = [put(np.full((3, 3), np.nan))]
    linalg.matmul([put(a[0])], [put(a[1])], out=outs)
    assert_close(outs[0], a[0] @ a[1])


def test_numpy_views():
    a = gaussian((4, 9, 8))
    read_only = np.broadcast_to(a[0], (2, 9, 8))
    for view in (a[::-1, ::-2, 1::3], np.asfortranarray(a), read_only, a.astype(">f8")):
        assert_close(linalg.svd(view).U, numpy_svd(view.astype("float64"))[0])


def test_complex_numbers_on_the_cpu_need_only_the_alignment_of_their_parts():
    a = gaussian((3, 3), "complex128")
    doubles, records = np.zeros(40), np.zeros((3, 3), "f8,c16")
    even, odd = (doubles[start : start + 18].view(complex).reshape(3, 3) for start in (0, 19))
    for out in (even, odd, records["f1"]):
        assert linalg.matmul(a, a, out=out) is out
        assert_close(out, a @ a)
    linalg.matmul([a, a], [a, 2 * a], out=[even, odd])
    assert_close(odd, 2 * a @ a)
    for values, matrix in zip(linalg.svdvals([even, odd]), (even, odd), strict=True):
        assert_close(values, np.linalg.svdvals(matrix))


def test_changing_one_result_of_a_list_leaves_the_others_to_autograd(device):
    q, _ = linalg.qr([torch.tensor(gaussian((4, 4), seed=seed), device=device) for seed in range(2)])
    weight = torch.ones_like(q[0], requires_grad=True)
    first, second = ((each * weight).sum() for each in q)
    q[1].mul_(2)
    assert torch.equal(torch.autograd.grad(first, weight)[0], q[0])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        second.backward()


def test_the_results_of_a_list_are_ordinary_tensors(device):
    matrices = [torch.eye(3, device=device)] * 2
    product = linalg.matmul(matrices, matrices)[1].requires_grad_()
    assert torch.equal(torch.autograd.grad(product.square().sum(), product)[0], 2 * matrices[0])
    with torch.inference_mode():
        assert linalg.matmul(matrices, matrices)[1].mul_(2).trace() == 6


def test_torchs_lazy_views(device):
    a = gaussian((2, 5, 5), "complex128")
    tensor = torch.tensor(a, device=device)
    assert_close(linalg.qr(tensor.mH).R, numpy_qr(OPS["adjoint"](a))[1])
    assert_close(linalg.qr(tensor.conj().imag).Q, numpy_qr(-a.imag)[0])
    assert_close(linalg.matmul(tensor.conj(), tensor, op_a="adjoint"), OPS["transpose"](a) @ a)
    mixed = linalg.qr([tensor[0], tensor[1].conj()]).Q
    assert_close(torch.stack(mixed), numpy_qr(np.stack([a[0], a[1].conj()]))[0])
    plan = linalg.QrPlan([(5, 5)])
    for buffer in (tensor[0].flatten(), tensor[0].flatten().conj()):
        assert_close(plan.q.split(plan(buffer)[0])[0], numpy_qr(host(buffer).reshape(5, 5).T)[0])


@pytest.mark.parametrize("order", ["F", "C"])
def test_plans_are_reused(put, order):
    blocks = linalg.Blocks(SHAPES, order=order)
    product_plan = linalg.MatmulPlan(blocks, blocks, op_a="adjoint")
    plans = {method: kind(blocks) for method, (kind, _) in PLANS.items()}
    for seed, dtype in enumerate(["float64", "complex128", "float64"]):
        matrices = [with_even_spectrum(gaussian(shape, dtype, seed)) for shape in SHAPES]
        buffer = put(np.concatenate([matrix.ravel(order) for matrix in matrices]))
        out = product_plan(buffer, buffer)
        assert product_plan(buffer, buffer, alpha=2, beta=1, out=out) is out
        for product, matrix in zip(product_plan.c.split(out), matrices, strict=True):
            assert_close(product, 3 * matrix.conj().T @ matrix)
        for method, plan in plans.items():
            *results, status = plan(buffer, return_status=True)
            assert not host(status).any()
            for at, (name, result) in enumerate(zip(PLANS[method][1].split(), results, strict=True)):
                for part, matrix in zip(getattr(plan, name).split(result), matrices, strict=True):
                    assert_close(part, REFERENCES[method](matrix)[at])


def test_blocks_with_offsets_and_leading_dimensions(device):
    blocks = linalg.Blocks([(2, 3), (3, 2)], offsets=[13, 1], leading=[5, 4])
    matrices = [gaussian(shape) for shape in blocks.shapes]
    buffer = blocks.join([torch.tensor(matrix, device=device) for matrix in matrices])
    expected = np.zeros(25)
    expected[[13, 14, 18, 19, 23, 24, 1, 2, 3, 5, 6, 7]] = np.concatenate([x.ravel("F") for x in matrices])
    np.testing.assert_array_equal(host(buffer), expected)
    np.testing.assert_array_equal(blocks.join(matrices), expected)
    plan = linalg.SvdvalsPlan(blocks)
    values = [np.linalg.svdvals(matrix) for matrix in matrices]
    assert_close(plan(buffer), plan.s.join(values))
    duplicate = copy.deepcopy(plan)
    del plan
    assert_close(duplicate(buffer), np.concatenate(values))


def test_every_kind_of_array_joins_and_splits(put):
    blocks = linalg.Blocks([(2, 3), (3, 2)], offsets=[13, 1], leading=[5, 4])
    matrices = [gaussian(shape) for shape in blocks.shapes]
    buffer = blocks.join(put(matrix) for matrix in matrices)
    np.testing.assert_array_equal(host(buffer), blocks.join(matrices))
    for view, matrix in zip(blocks.split(buffer), matrices, strict=True):
        np.testing.assert_array_equal(host(view), matrix)
    values = linalg.SvdvalsPlan(blocks).s.join([put(np.array([2.0, 1.0])), put(np.array([4.0, 3.0]))])
    assert host(values).tolist() == [2, 1, 4, 3]


TRACERS = [
    lambda function, a: make_fx(function)(a),
    pytest.param(
        lambda function, a: torch.jit.trace(function, a),
        marks=pytest.mark.skipif(
            not hasattr(torch.jit, "trace"), reason="this PyTorch has no torch.jit.trace"
        ),
    ),
]


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("trace", TRACERS)
@pytest.mark.parametrize(
    "function", [lambda a: linalg.svdvals([a]), linalg.SvdvalsPlan([(2, 2)]), runtime.download]
)
def test_a_tracer_that_would_miss_the_call_is_refused(trace, function):
    with pytest.raises(RuntimeError, match="cannot record this call"):
        trace(lambda a: function(a), torch.ones(2, 2))


def test_a_tensor_without_data_is_refused():
    with pytest.raises(TypeError, match=r"qr: a\[0\] has no memory of its own"):
        torch.func.functionalize(lambda a: linalg.qr([a]))(torch.eye(2))


A = np.ones((2, 3))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: linalg.qr(A.astype(int)), TypeError, "qr: a must be one of float32, float64"),
        (lambda: linalg.qr([[1.0, 2.0]]), TypeError, r"a\[0\] must be a PyTorch"),
        (lambda: linalg.svd(A[0]), ValueError, r"svd: a must have shape \[..., m, n\], but has \[3\]"),
        (lambda: linalg.svd([A, A[None]]), ValueError, r"a\[1\] must have shape \[m, n\]"),
        (lambda: linalg.svd([A, A.astype("f")]), TypeError, r"a\[1\] must be float64 like a\[0\]"),
        (lambda: linalg.matmul(A, A), ValueError, "a is 2 × 3 and b is 2 × 3"),
        (lambda: linalg.matmul([A, A], [A.T, A]), ValueError, r"a is 2 × 3 and b is 2 × 3 \(at index 1\)"),
        (lambda: linalg.matmul(np.ones((2, 1, 1)), np.ones((3, 1, 1))), ValueError, "must broadcast"),
        (lambda: linalg.matmul(A, torch.ones(3, 2)), TypeError, "b must be a numpy.ndarray like a"),
        (lambda: linalg.matmul([A], A.T), TypeError, "b must be a list like a"),
        (lambda: linalg.matmul([A], []), ValueError, "b must have 1 matrices"),
        (lambda: linalg.matmul(A, A, op_b="T"), ValueError, "op_b must be one of 'none'"),
        (lambda: linalg.matmul(A, A.T, alpha="2"), TypeError, "alpha must be a number"),
        (lambda: linalg.matmul(A, A.T, alpha=1j), ValueError, "alpha must be real"),
        (lambda: linalg.matmul(A, A.T, beta=1), ValueError, "beta scales out"),
        (lambda: linalg.matmul(A, A.T, out=np.ones((1, 2, 2))), ValueError, r"out must have shape \[2, 2\]"),
        (lambda: linalg.matmul(A, A.T, out=A[:, :2]), ValueError, "matmul: out must not overlap"),
        (
            lambda: linalg.matmul([A, A], [A.T, A.T], out=[A @ A.T] * 2),
            ValueError,
            r"out\[.\] must not overlap out\[",
        ),
        (lambda: linalg.matmul(A, A.T, out=np.broadcast_to(1.0, (2, 2))), ValueError, "out must be writable"),
        (lambda: linalg.matmul(A, A.T, out=np.ones((2, 2), ">f8")), ValueError, "out must be plain memory"),
        (lambda: linalg.Blocks([(2, -1)]), ValueError, r"shapes\[0\] must be 2 numbers"),
        (lambda: linalg.Blocks([2, 2]), TypeError, r"shapes\[0\] must be 2 whole numbers"),
        (lambda: linalg.Blocks([(3, 2)], leading=[2]), ValueError, r"leading\[0\] must be at least 3"),
        (lambda: linalg.SvdPlan([(2, 3)]).s.join([A[0]]), ValueError, r"shape \[2\], but has \[3\]"),
        (lambda: linalg.SvdPlan([(2, 3)]).s.join([1]), TypeError, r"join: matrices\[0\] must be a PyTorch"),
        (lambda: linalg.Blocks([(2, 3)]).join([A.astype("u2")]), TypeError, r"join: matrices\[0\] must be"),
        (lambda: linalg.QrPlan([(3, 3)])(np.ones(8)), ValueError, "a must have one axis of at least 9"),
        (lambda: linalg.QrPlan([(2, 2)])(np.ones(8)[::2]), ValueError, "a must be contiguous"),
        (lambda: linalg.QrPlan([(2, 3)])([A]), TypeError, "a plan takes a buffer"),
        (lambda: linalg.MatmulPlan([(2, 3)], []), ValueError, "b must have 1 blocks"),
        (lambda: linalg.MatmulPlan([(2, 3)], [(2, 3)]), ValueError, "as many rows"),
        (lambda: linalg.MatmulPlan([(2, 3)], [(3, 4)], op_a="adjoint"), ValueError, "a is 3 × 2 and b is 3"),
        (lambda: linalg.MatmulPlan([(2, 3)], [(3, 4)], [(4, 2)]), ValueError, r"c must have shape \[2, 4\]"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_pytorch_is_not_needed():
    script = (
        "import sys; sys.modules['torch'] = None; import numpy, nearlight; "
        "print(nearlight.linalg.svdvals([numpy.diag([3.0, -4.0])])[0].tolist())"
    )
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    output = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert output.stdout.strip() == "[4.0, 3.0]", output.stderr


def test_small_matrices_run_on_the_current_stream_without_a_wait(gpu):
    a = gaussian((3, 40, 40))
    source, late = torch.tensor(a, device=gpu), torch.zeros(3, 40, 40, dtype=torch.float64, device=gpu)
    plan = linalg.SvdvalsPlan([(40, 40)] * 3)

    def run():
        return linalg.qr(late).R, linalg.svd(list(late)).S, plan(late.flatten()), linalg.matmul(late, late)

    with torch.cuda.stream(torch.cuda.Stream()):
        run()  # CUDA may wait while it loads a kernel, and PyTorch while it allocates
        linalg.svd([late[0]] * 1500)
        torch.cuda.synchronize()
        torch.cuda._sleep(2 * 10**9)
        late.copy_(source)
        r, listed, planned, product = run()
        assert not torch.cuda.current_stream().query()
        long_list = linalg.svd([late[0]] * 1500).S
        assert not torch.cuda.current_stream().query()
    torch.cuda.synchronize()
    assert_close(r, numpy_qr(a)[1])
    assert_close(torch.stack(listed), np.linalg.svdvals(a))
    assert_close(long_list[-1], np.linalg.svdvals(a[0]))
    assert_close(planned, np.linalg.svdvals(a).ravel())
    assert_close(product, a @ a)


def test_a_step_with_matrices_over_128_replays_in_a_cuda_graph(gpu):
    shapes = [(140, 130), (2000, 9), (5, 5)]
    truncate = linalg.TruncatedSvdPlan(shapes, max_rank=20)
    weigh = linalg.CombinePlan([linalg.Term(truncate.u.view(0), 0, column=0)], truncate.u.shapes[:1])
    static = torch.zeros(truncate.a.size, dtype=torch.float64, device=gpu)

    def run():
        u, s, *rest = truncate(static)
        return weigh(u, columns=s), rest, linalg.qr(static[:30000].view(2, 500, 30))

    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = run()
    static.copy_(torch.tensor(gaussian(static.shape)))
    graph.replay()
    torch.testing.assert_close(captured, run(), rtol=0, atol=0)


def test_plans_come_and_go_while_the_gpu_is_busy(gpu):
    """A plan that is gone before its kernel starts leaves its table as it was."""
    a = gaussian((6, 8, 8))
    flat = torch.tensor(a, device=gpu).flatten()
    results, waits = [], 0
    for count in range(1, 7):
        torch.cuda._sleep(10**8)
        earlier = torch.cuda.current_stream().record_event()
        results.append(linalg.SvdvalsPlan([(8, 8)] * count)(flat))
        waits += count > 1 and earlier.query()  # the first loads the kernel
    assert waits <= 1  # when a slab of tables is full
    for count, values in enumerate(results, 1):
        assert_close(values, np.linalg.svdvals(a[:count]).ravel())


def test_cuda_graphs(gpu):
    a = gaussian((5, 6, 8, 8))
    static = torch.zeros(a.shape, dtype=torch.float64, device=gpu)
    large = torch.eye(513, device=gpu)
    plan = linalg.SvdvalsPlan([(8, 8)] * 30)

    def run():
        return linalg.qr(static.transpose(0, 1)).R, plan(static.flatten()), linalg.matmul(static, static)

    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        r, values, product = run()
        with pytest.raises(ValueError, match="a CUDA graph cannot capture"):
            linalg.qr([static[0, 0]])
        with pytest.raises(ValueError, match="a CUDA graph cannot capture"):
            linalg.qr(large)
    static.copy_(torch.tensor(a))
    graph.replay()
    assert_close(r, numpy_qr(a.swapaxes(0, 1))[1])
    assert_close(values, np.linalg.svdvals(a).ravel())
    assert_close(product, a @ a)
