import itertools
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import nearlight


@pytest.mark.parametrize("dtype", ["u1", "f2", "u4", ">f8", "c16", "V3", "u1,f8", "U5", "M8[s]"])
def test_numpy_arrays_of_any_dtype_and_strides(dtype):
    raw = np.random.default_rng(0).bytes(1 + 6 * 50 * 7 * np.dtype(dtype).itemsize)
    a = np.frombuffer(raw, dtype, offset=1).reshape(6, 50, 7)[::-2, 1:]
    for order in itertools.permutations(range(3)):
        found = nearlight.permute(a, order)
        assert (type(found), found.dtype, found.flags.c_contiguous) == (np.ndarray, a.dtype, True)
        assert (found.shape, found.tobytes()) == (a.transpose(order).shape, a.transpose(order).tobytes())


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float32, torch.int64, torch.complex128])
@pytest.mark.parametrize("shape", [(), (0, 3), (515, 257), (4, 24, 19, 21), (2,) * 16])
def test_tensors_come_back_as_tensors(device, dtype, shape):
    a = torch.randint(0, 2 if dtype is torch.bool else 99, shape, device=device).to(dtype)
    order = tuple(reversed(range(a.ndim)))
    found = nearlight.permute(a, order)
    assert (found.device, found.dtype, found.is_contiguous()) == (device, dtype, True)
    assert torch.equal(found, a.permute(order))


def test_lazy_and_broadcast_views_keep_their_values(device):
    z = torch.randn(3, 1, dtype=torch.complex64, device=device).expand(3, 4)
    for a in (z, z.conj(), z.conj().imag):
        assert torch.equal(nearlight.permute(a, (-1, 0)), a.T)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_gradients_of_every_kind(device):
    a = torch.randn(2, 3, 2, dtype=torch.complex128, device=device, requires_grad=True)

    def rotate(x):
        return nearlight.permute(x.conj(), (1, 2, 0))

    assert torch.autograd.gradcheck(rotate, a, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(rotate, a)


def test_it_works_under_transforms_and_compilers(device):
    a = torch.randn(2, 3, 4, device=device)

    def transpose(x):
        return nearlight.permute(x, (1, 0))

    assert torch.equal(torch.vmap(transpose, in_dims=1)(a), a.permute(1, 2, 0))
    assert torch.equal(torch.func.grad(lambda x: (transpose(x) * a[1].T).sum())(a[0]), a[1])
    assert torch.equal(torch.compile(transpose, backend="eager", fullgraph=True)(a[0]), a[0].T)
    assert torch.equal(make_fx(transpose)(a[0])(a[1]), a[1].T)


def test_the_compiler_never_copies_the_table_of_modules(monkeypatch):
    """An import in another thread would change it meanwhile."""
    from torch._dynamo.variables.builder import VariableBuilder

    seen, wrap = [], VariableBuilder._wrap
    monkeypatch.setattr(VariableBuilder, "_wrap", lambda self, value: seen.append(value) or wrap(self, value))
    torch.compiler.reset()
    a = torch.randn(3, 4)
    compiled = torch.compile(
        lambda x: nearlight.linalg.svdvals(nearlight.permute(x, (1, 0))), backend="eager"
    )
    torch.testing.assert_close(compiled(a), torch.linalg.svdvals(a))
    assert seen
    assert not any(value is sys.modules for value in seen)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_autograds_zeros_without_memory(device):
    a = torch.randn(2, 3, device=device, requires_grad=True)
    (zeros,) = torch.autograd.grad(a.sgn().sum(), a)
    assert torch.equal(nearlight.permute(zeros, (1, 0)), torch.zeros(3, 2, device=device))


def test_it_runs_on_the_current_stream_and_in_a_graph(gpu):
    a = torch.zeros(300, 200, device=gpu)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = nearlight.permute(a, (1, 0))
    a.normal_()
    graph.replay()
    assert torch.equal(found, a.T)


def test_cupy_arrays_come_back_as_cupy_arrays(gpu):
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True):
        a = cupy.arange(300 * 400, dtype="u4").reshape(300, 400)[::-1, 3:]
        found = nearlight.permute(a, (1, 0))
        assert isinstance(found, cupy.ndarray)
        assert bool((found == a.T).all())


def test_pytorch_is_not_needed():
    script = (
        "import sys; sys.modules['torch'] = None; import nearlight, numpy;"
        "print(nearlight.permute(nearlight.runtime.upload(numpy.eye(2, 3), device='cpu'), [1, 0]).shape,"
        "nearlight.permute(numpy.eye(1, 2), [1, 0]).tolist())"
    )
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert done.stdout == "(3, 2) [[1.0], [0.0]]\n", done.stderr


@pytest.mark.parametrize("order", [(0,), (0, 0), (0, 2), (0, -3), (0, 1, 2), 1, "10", (0.0, 1.0)])
def test_a_bad_order_is_refused(order):
    with pytest.raises((TypeError, ValueError), match="permute: order must"):
        nearlight.permute(np.eye(2), order)
