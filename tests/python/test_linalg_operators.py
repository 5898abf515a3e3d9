"""Equal batches under torch.compile, torch.export and torch.func, against eager calls."""

import importlib
import os
import subprocess
import sys
import types

import pytest
import torch
from hard_matrices import gaussian
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

from nearlight import linalg

FUNCTIONS = {
    "matmul": lambda a: (
        linalg.matmul(a, a, op_a="adjoint", alpha=2.5),
        linalg.matmul(a, a.flatten()[:2]),
        linalg.matmul(a=a, b=a.mT, alpha=0),
    ),
    "qr": linalg.qr,
    "svd": linalg.svd,
    "svdvals": lambda a: linalg.svdvals(a, return_status=True),
    "cholesky": lambda a: (linalg.cholesky(a.mH @ a), linalg.cholesky(a.mH @ a, upper=True)),
    "eigh": lambda a: (*linalg.eigh(a @ a.mH, "U"), linalg.eigvalsh(a.mH @ a)),
    "polar": linalg.polar,
    "square factors": lambda a: (*linalg.qr(a, "complete"), *linalg.svd(a.mT, True)),
    "solve": lambda a: (
        *linalg.solve(a[..., :2, :], a[..., 2, :], return_status=True),
        linalg.solve_triangular(a[..., 1:, :], a, upper=True, left=False),
    ),
}
every_function = pytest.mark.parametrize("name", FUNCTIONS)

needs_the_tag = pytest.mark.skipif(
    not hasattr(torch.Tag, "cudagraph_unsafe"), reason="this compiler breaks its graph at each call"
)


def batch(device="cpu", dtype="complex128", shape=(4, 3, 2)):
    return torch.tensor(gaussian(shape, dtype), device=device)


def loss_of(results):
    return sum(
        (result.real + result.abs().square()).sin().sum() for result in results if result.dtype != torch.int32
    )


def with_gradient(function, a):
    a = a.detach().requires_grad_()
    results = function(a)
    return tuple(results), torch.autograd.grad(loss_of(results), a)[0]


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="aot_eager", **options)


@needs_the_tag
@every_function
def test_compile(name, device):
    function, a = (
        FUNCTIONS[name],
        batch(device, "float64" if "square" in name else "complex128"),
    )
    torch.testing.assert_close(with_gradient(compiled(function), a), with_gradient(function, a))


@every_function
def test_vmap_and_grad(name, device):
    function, a = FUNCTIONS[name], batch(device, shape=(2, 3, 5, 2))
    results, gradients = zip(*(with_gradient(function, each) for each in a.unbind(2)), strict=True)
    expected = tuple(map(torch.stack, zip(*results, strict=True))), torch.stack(gradients, 2)
    torch.testing.assert_close(with_gradient(torch.vmap(function, 2), a), expected)
    gradient = torch.func.grad(lambda a: loss_of(function(a)))
    torch.testing.assert_close(torch.vmap(gradient, 2, 2)(a), expected[1])


@every_function
def test_a_dispatch_mode_sees_complex_gradients_through(name, device):
    function, a = FUNCTIONS[name], batch(device)
    with FlopCounterMode(display=False):
        found = with_gradient(function, a)
    torch.testing.assert_close(found, with_gradient(function, a))


@needs_the_tag
@pytest.mark.parametrize("name", ["qr", "svd"])
def test_a_backward_pass_is_one_operator_that_no_cuda_graph_captures(name):
    """Inductor gets the strides of a complex QR's formula wrong, and is slow to compile an SVD's."""

    def backward(a):
        results = FUNCTIONS[name](a)
        return torch.autograd.grad(results, a, results)

    nodes = make_fx(backward)(batch().requires_grad_()).graph.nodes
    called = [node.target for node in nodes if hasattr(node.target, "tags") and not node.target.is_view]
    assert list(map(str, called)) == [f"nearlight.linalg_{name}{end}.default" for end in ("", "_gradient")]
    assert all(torch.Tag.cudagraph_unsafe in operator.tags for operator in called)


@pytest.mark.parametrize("size", [8, 130])
def test_inductor_with_cuda_graphs(size, gpu):
    def function(a):
        q, r = linalg.qr(2 * a)
        return linalg.matmul(q, r), linalg.svdvals(r)

    torch.compiler.reset()
    graphed, a = torch.compile(function, mode="reduce-overhead"), batch(gpu, shape=(2, size, size))
    for step in range(1, 5):
        torch.testing.assert_close(with_gradient(graphed, a / step), with_gradient(function, a / step))


def test_a_pytorch_that_cannot_keep_operators_out_of_cuda_graphs_gets_none(monkeypatch):
    def backend(graph, inputs):
        assert "nearlight" not in graph.code
        return graph.forward

    a = batch()
    torch.compiler.reset()
    compiled_function = torch.compile(lambda a: linalg.svdvals(2 * a), backend=backend)
    tags = {name: tag for name, tag in torch.Tag.__members__.items() if name != "cudagraph_unsafe"}
    monkeypatch.setattr(torch, "Tag", types.SimpleNamespace(**tags))
    torch.testing.assert_close(compiled_function(a), 2 * linalg.svdvals(a))


@needs_the_tag
def test_alpha_may_change_between_compiled_calls():
    function, a = compiled(lambda a, alpha: linalg.matmul(a, a.mH, alpha=alpha)), batch()
    for alpha in (0.5, 0.25, 0.0, 1.0, 3.0, 2j):
        torch.testing.assert_close(function(a, alpha), alpha * a @ a.mH)


def test_vmap_over_one_operand_of_a_lower_rank():
    a, b = batch(shape=(3, 3, 3)), batch(shape=(3, 3))
    for function in (linalg.matmul, linalg.solve):
        torch.testing.assert_close(
            torch.vmap(function, (None, 0))(a, b), torch.stack([function(a, x) for x in b])
        )
        torch.testing.assert_close(
            torch.vmap(function, (0, None))(a, b), torch.stack([function(x, b) for x in a])
        )


def test_jacobians_and_second_derivatives():
    def function(a):
        return linalg.polar(a).U.sum() * linalg.svdvals(a)[0]

    a = batch(dtype="float64")[0]
    found = torch.func.jacrev(torch.func.grad(function))(a)
    torch.testing.assert_close(found, torch.autograd.functional.hessian(function, a))


@needs_the_tag
def test_ties_have_their_limit_under_each_transform():
    def loss(a):
        (u, s, vh), (w, v) = linalg.svd(a), linalg.eigh(a + a.mT)
        return (u * s @ vh + v * w @ v.mT).sin().sum()

    a = torch.diag(torch.tensor([2.0, 2, 2, 1], dtype=torch.float64))
    expected = 3 * (3 * a).cos()
    torch.testing.assert_close(torch.func.grad(loss)(a), expected)
    torch.testing.assert_close(torch.autograd.grad(compiled(loss)(a.requires_grad_()), a)[0], expected)


@needs_the_tag
def test_transforms_inside_a_compiled_function():
    function = torch.vmap(torch.func.grad(lambda a: linalg.solve(a[:2], linalg.svdvals(a)).sum()))
    a = batch(dtype="float64")
    torch.testing.assert_close(compiled(function)(a), function(a))


@needs_the_tag
def test_one_graph_serves_all_sizes():
    def function(a):
        q, r = linalg.qr(a)
        return linalg.solve(r[..., : r.shape[-2]], linalg.matmul(q, a, op_a="adjoint"))

    dynamic = compiled(function, dynamic=True)
    dynamic(batch(shape=(4, 5, 3)))
    with torch._dynamo.config.patch(error_on_recompile=True):
        torch.testing.assert_close(dynamic(a := batch(shape=(2, 7, 6))), function(a))


@needs_the_tag
def test_export_and_make_fx_record_the_operators():
    class Model(torch.nn.Module):
        def forward(self, a):
            return tuple(linalg.polar(a))

    a = batch(dtype="float64")
    for recorded in (torch.export.export(Model(), (a,)).module(), make_fx(Model())(a)):
        assert "nearlight.linalg_polar" in recorded.code
        torch.testing.assert_close(with_gradient(recorded, a.flip(1)), with_gradient(Model(), a.flip(1)))


@pytest.mark.parametrize("name", ["qr", "svd_full", "eigvalsh", "polar", "matmul", "solve"])
def test_the_fakes_tell_the_results(name):
    importlib.import_module("nearlight.linalg.operators")
    a = batch(dtype="complex64", shape=(2, 3, 3) if name in ("eigvalsh", "matmul", "solve") else (2, 3, 4))
    arguments = {"matmul": (a, a[0]), "solve": (a, a[0], False, True, False)}.get(name, (a,))
    torch.library.opcheck(
        getattr(torch.ops.nearlight, f"linalg_{name}"),
        arguments,
        test_utils=("test_schema", "test_faketensor"),
    )


def test_what_the_operators_refuse():
    a = batch(dtype="float64")
    with pytest.raises(ValueError, match=r"qr: a must have shape \[..., m, n\], but has \[2\]"):
        torch.vmap(linalg.qr)(a[0])
    with pytest.raises(ValueError, match="eigh: a must be square"):
        torch.vmap(linalg.eigh)(a)
    with pytest.raises(TypeError, match="matmul: b must be float64 like a, but is float32"):
        torch.vmap(linalg.matmul)(a, a.mT.float())
    with pytest.raises(NotImplementedError, match="reverse mode only"):
        torch.func.jvp(linalg.svdvals, (a,), (a,))


@needs_the_tag
def test_the_first_call_in_a_process_may_be_compiled():
    script = (
        "import torch; from nearlight import linalg;"
        "print(torch.compile(linalg.svdvals, fullgraph=True, backend='eager')(torch.eye(2)).tolist())"
    )
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    output = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert output.stdout.strip() == "[1.0, 1.0]", output.stderr
