"""The runtime in a process that PyTorch's allocator, streams and graphs share."""

import os
import subprocess
import sys

import pytest
import torch

from nearlight import linalg, movement, runtime


def run_alone(script):
    """For what only a process's first call shows, or what changes the process for good."""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("elements", [1 << 10, 1 << 25])
def test_an_array_is_not_reused_while_pytorch_reads_it(gpu, elements):
    stream = runtime.Stream()
    for _ in range(3):  # in the first round, loading the kernels waits
        ones = torch.as_tensor(runtime.full(elements, 1.0, "float32", stream=stream), device=gpu)
        torch.cuda._sleep(100_000_000)
        twos = ones * 2
        del ones
        sevens = runtime.full(elements, 7.0, "float32", stream=stream)
        assert (twos == 2).all()
        del sevens


@pytest.mark.whole_gpu
def test_dropped_shared_arrays_do_not_pile_up(gpu):
    def used():
        free, total = torch.cuda.mem_get_info(gpu)
        return total - free

    before = used()
    for _ in range(100):
        torch.as_tensor(runtime.empty(1 << 26, "uint8"), device=gpu)
    assert used() - before < 1 << 30


def test_arrays_plans_and_streams_can_be_freed_during_a_capture(gpu):
    plan = linalg.QrPlan([(4, 4)])
    plan(torch.ones(16, device=gpu))
    owned = [runtime.empty(1 << 24), runtime.empty(8), runtime.empty(8, stream=runtime.Stream()), plan]
    owned.append(torch.as_tensor(runtime.empty(1 << 24), device=gpu))
    del plan
    x = torch.ones(8, device=gpu)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = x + 1
        owned.clear()
        z = y + 1
    graph.replay()
    assert z.tolist() == [3] * 8


@pytest.mark.parametrize("kind", ["qr", "matmul"])
def test_a_graph_outlives_its_plan(gpu, kind):
    def plan_of(shapes):
        return linalg.QrPlan(shapes) if kind == "qr" else linalg.MatmulPlan(shapes, shapes)

    def run(plan):
        return plan(a)[0] if kind == "qr" else plan(a, a)

    plan = plan_of([(8 + i % 20,) * 2 for i in range(200)])
    a = torch.randn(plan.a.size, dtype=torch.float64, device=gpu)
    expected = run(plan)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = run(plan)
    del plan
    others = [plan_of([(2, 2)] * 200) for _ in range(8)]
    for other in others:
        run(other)
    graph.replay()
    assert torch.equal(found, expected)


def test_rows_move_within_one_array_in_a_graph(gpu):
    cache, order = torch.arange(40.0, device=gpu).view(5, 8), torch.tensor([1, 2, 0, 4, 3], device=gpu)
    fault = torch.zeros(1, dtype=torch.int64, device=gpu)
    expected = cache[order][order]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        movement.copy_rows(cache, from_rows=order, out=cache, fault=fault)
    graph.replay()
    graph.replay()
    assert torch.equal(cache, expected)


def test_the_first_large_product_can_be_captured(gpu):
    run_alone("""
import torch
from nearlight import linalg
a = torch.randn(2, 200, 400, dtype=torch.float64, device="cuda")[..., ::2]
expected = a @ a
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    found = linalg.matmul(a, a)
graph.replay()
torch.testing.assert_close(found, expected)
""")


def test_the_block_runs_on_a_share_of_the_multiprocessors(gpu):
    pytest.importorskip("torch.cuda.green_contexts")
    run_alone("""
import nearlight, torch
from torch.cuda.green_contexts import GreenContext
block = nearlight.nn.ConvNeXtV2Block(128).cuda()
x = torch.randn(16, 128, 28, 28, device="cuda", requires_grad=True)
def grad_x():
    with torch.autograd.set_multithreading_enabled(False):
        return torch.autograd.grad(block(x).square().sum(), x)[0].cpu()
expected = grad_x()
for count in (32, 8):
    share = GreenContext.create(num_sms=count, device_id=0)
    share.set_context()
    assert (grad_x() - expected).norm() < 1e-5 * expected.norm()
    share.pop_context()
""")


@pytest.mark.whole_gpu
def test_scratch_memory_comes_from_pytorchs_cache(gpu):
    small, large = torch.randn(4096, 128, 128, device=gpu).cdouble(), torch.randn(2, 900, 900, device=gpu)
    # cuSOLVER, which takes matrices over 512, makes its handles from the driver's memory.
    (
        linalg.svd(large[:, :520, :520]),
        linalg.qr(large[:, :520, :520]),
        linalg.qr(small[:1]),
        linalg.svd(small[:1]),
    )
    runtime.release_unused_memory()
    cache = torch.empty(torch.cuda.mem_get_info(gpu)[0] - (24 << 20), dtype=torch.uint8, device=gpu)
    del cache
    try:
        found = [(linalg.qr(a), linalg.svd(a), a[-1].clone()) for a in (small, large)]
        found = [((q[-1].cpu(), r[-1].cpu()), s[-1].cpu(), a.cpu()) for (q, r), (_, s, _), a in found]
    finally:
        torch.cuda.empty_cache()
    for (q, r), s, a in found:
        torch.testing.assert_close(q @ r, a, atol=1e-3, rtol=0)
        torch.testing.assert_close(s, torch.linalg.svdvals(a), atol=2e-2, rtol=0)


@pytest.mark.whole_gpu
@pytest.mark.parametrize("product", ["torch.mul(*linalg.eigvalsh(a))", "linalg.matmul(a, a)[0].diagonal()"])
def test_a_first_call_of_a_vendors_library_beside_a_full_cache(gpu, product):
    run_alone(f"""
import torch
from nearlight import linalg
a = torch.diag(torch.arange(520.0)).repeat(2, 1, 1).cuda()
linalg.svdvals(a[:, :2, :2])
cache = torch.empty(torch.cuda.mem_get_info()[0] - (24 << 20), dtype=torch.uint8, device="cuda")
del cache
torch.testing.assert_close({product}.cpu(), torch.arange(520.0).square(), atol=1, rtol=1e-5)
""")


def test_an_empty_view_has_a_null_pointer(gpu):
    assert runtime.zeros((4, 3))[2:2].__cuda_array_interface__["data"] == (0, False)


def test_a_call_starts_no_other_gpu(gpu):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    run_alone("""
import ctypes
from nearlight import linalg, runtime
runtime.download(linalg.svdvals(runtime.zeros((3, 3), device="cuda:1")))
flags, active = ctypes.c_uint(), ctypes.c_int()
ctypes.CDLL("libcuda.so.1").cuDevicePrimaryCtxGetState(0, ctypes.byref(flags), ctypes.byref(active))
assert not active.value
""")


def test_a_fork_while_another_thread_multiplies():
    run_alone("""
import os, signal, threading
import numpy as np
from nearlight import linalg
large, batch, done = np.ones((400, 400)), np.ones((64, 40, 40)), threading.Event()
def is_right():
    return (linalg.matmul(large, large) == 400).all() and (linalg.matmul(batch, batch) == 40).all()
def multiply():
    while not done.is_set():
        if not is_right():
            os._exit(3)
threading.Thread(target=multiply, daemon=True).start()
for _ in range(12):
    if (child := os.fork()) == 0:
        signal.alarm(30)
        os._exit(0 if is_right() else 1)
    assert os.waitpid(child, 0)[1] == 0
done.set()
os._exit(0)
""")
