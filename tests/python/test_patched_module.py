"""A patched model is an ordinary module."""

import copy
import functools
import io
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from blocks import (
    MetaStyleBlock,
    assert_close,
    assert_same_bits,
    autocast,
    error,
    exact_step,
    image,
    is_fused,
    pair,
    small_model,
    step,
)
from torch.utils.checkpoint import checkpoint

import nearlight
from nearlight._block import calls

pytestmark = pytest.mark.filterwarnings("ignore::nearlight.FallbackWarning")
SHAPE = (4, 16, 6, 5)


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, saved_and_loaded, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_a_copy_is_patched_and_has_its_own_parameters(device, duplicate):
    original, patched = pair(small_model(0.3), device)
    twin, x = duplicate(patched), image(SHAPE, device)
    expected = step(patched, x)
    for parameter in patched.parameters():
        parameter.detach().zero_()
    assert_close(step(twin, x, fused=True), expected, limit=2e-6)
    original.load_state_dict(twin.state_dict())
    assert nearlight.unpatch(twin) == ["1", "2"]
    assert_close(step(twin, x, fused=False), step(original, x))
    assert is_fused(patched(x))


def test_a_model_that_an_earlier_release_saved_runs_on_the_kernels(device):
    """The file holds a patched block, one of `nearlight.nn`, an input and their output."""
    path = Path(__file__).with_name("patched_model.pt")
    model, x, y = torch.load(path, map_location=device, weights_only=False)
    assert error(model(x).detach(), y) < 2e-5
    results = [step(block, x, fused=True) for block in model]
    assert nearlight.unpatch(model) == ["0"]
    for block, result in zip(model, results, strict=True):
        assert_close(result, exact_step(block, x))


def test_a_copy_that_reaches_the_block_through_one_of_its_layers():
    original, patched = pair(MetaStyleBlock(16), "cpu")
    patched.act.owners = [patched]
    (twin,) = copy.deepcopy(patched.act).owners
    x = image(SHAPE, "cpu")
    assert_close(step(twin, x), step(original, x))


def test_a_wrapped_forward_method_works_before_and_after_unpatching():
    original, patched = pair(MetaStyleBlock(16), "cpu")
    patched.forward = functools.partial(patched.forward)
    x = image(SHAPE, "cpu")
    assert_close(step(patched, x, fused=True), step(original, x))
    nearlight.unpatch(patched)
    assert_close(step(patched, x, fused=False), step(original, x))


def test_only_x_and_four_results_are_saved(device):
    _, patched = pair(MetaStyleBlock(16).eval(), device)
    saved, parameters = [], {parameter.data_ptr() for parameter in patched.parameters()}
    dtype = torch.bfloat16 if device.type == "cuda" else None
    with (
        torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t),
        autocast(device, dtype),
    ):
        patched(image(SHAPE, device))
    full, branch = torch.float32, dtype or torch.float32
    expected = [(SHAPE, full), (SHAPE, branch), ((4, 6, 5), full), ((4, 30, 64), branch), ((4, 64), full)]
    if dtype and not calls.needs_expanded(0, dtype, 16, 64, "erf"):
        del expected[3]
    assert [(t.shape, t.dtype) for t in saved if t.data_ptr() not in parameters] == expected


def test_frozen_parameters_get_no_gradient(device):
    original, patched = pair(small_model(), device)
    for model in (original, patched):
        model[1].requires_grad_(False)
        model[2].norm.requires_grad_(False)
    x = image(SHAPE, device)
    assert_close(step(patched, x, fused=True), exact_step(original, x))
    assert not patched.requires_grad_(False)(x).requires_grad


def test_the_output_may_be_changed_in_place_and_the_graph_kept(device):
    gradients = []
    for model in pair(MetaStyleBlock(16), device):
        loss = model(image(SHAPE, device)).mul_(2).square().sum()
        loss.backward(retain_graph=True)
        loss.backward()
        gradients.append({name: parameter.grad for name, parameter in model.named_parameters()})
    assert_close(*gradients)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(device, reentrant):
    _, patched = pair(small_model(0.3), device)
    x = image(SHAPE, device)
    results = step(patched, x, call=lambda x: checkpoint(patched, x, use_reentrant=reentrant))
    assert_close(results, step(patched, x, fused=True), limit=2e-6)


def test_activations_may_be_kept_on_the_host(device):
    _, patched = pair(MetaStyleBlock(16), device)
    x = image(SHAPE, device)
    with torch.autograd.graph.save_on_cpu(pin_memory=device.type == "cuda"):
        results = step(patched, x, fused=True)
    assert_close(results, step(patched, x), limit=2e-6)


def test_a_gradient_penalty(device):
    """The block runs twice, so its weights also reach the second run through x."""
    gradients = []
    for block in pair(MetaStyleBlock(16, 0.3, layer_scale=True), device):
        torch.manual_seed(0)
        x = image(SHAPE, device).requires_grad_()
        first = torch.autograd.grad(block(block(x)).sum(), [x, *block.parameters()], create_graph=True)
        sum(gradient.square().sum() for gradient in first).backward()
        gradients.append(
            {"x": x.grad} | {name: parameter.grad for name, parameter in block.named_parameters()}
        )
    assert_close(*gradients, limit=1e-4)


def test_function_transforms_and_forward_mode(device):
    results = []
    x, tangent = image(SHAPE, device), image(SHAPE, device, seed=2)
    for block in pair(MetaStyleBlock(16), device):
        per_sample = torch.func.vmap(torch.func.grad(lambda x, block=block: block(x[None]).square().sum()))(x)
        with torch.autograd.forward_ad.dual_level():
            _, derivative = torch.autograd.forward_ad.unpack_dual(
                block(torch.autograd.forward_ad.make_dual(x, tangent))
            )
        leaf = x.clone().requires_grad_()
        (batched,) = torch.autograd.grad(block(leaf), leaf, torch.stack([x, tangent]), is_grads_batched=True)
        results.append(
            {"per sample": per_sample.detach(), "forward": derivative.detach(), "batched": batched}
        )
    assert_close(*results)


def test_several_threads_at_once(device):
    _, patched = pair(MetaStyleBlock(16), device)
    inputs = [image(SHAPE, device, seed=seed) for seed in range(32)]
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda x: patched(x).detach(), inputs))
    for x, y in zip(inputs, outputs, strict=True):
        assert error(y, patched(x).detach()) < 1e-6


@pytest.mark.parametrize("strict", [False, True])
def test_export_sees_the_original_block(device, strict):
    original, patched = (model.eval() for model in pair(small_model(), device))
    x = image(SHAPE, device)
    program = torch.export.export(patched, (x,), strict=strict)
    assert "nearlight" not in " ".join(str(node.target) for node in program.graph.nodes)
    torch.testing.assert_close(program.module()(x), original(x))


@pytest.mark.filterwarnings("error::nearlight.FallbackWarning")
@pytest.mark.parametrize("strict", [False, True])
def test_export_is_noticed_where_pytorch_does_not_tell_of_it(monkeypatch, strict):
    monkeypatch.setattr("nearlight._block.fused._TELLS_OF_EXPORT", False)
    _, patched = pair(MetaStyleBlock(16), "cpu")
    x = image(SHAPE, "cpu")
    assert "nearlight" not in " ".join(
        str(node.target) for node in torch.export.export(patched, (x,), strict=strict).graph.nodes
    )
    assert is_fused(patched(x))


@pytest.mark.parametrize("kind", ["patched", "new"])
def test_a_block_alone_keeps_its_signature_for_export_and_fx(kind):
    block = pair(MetaStyleBlock(16), "cpu")[1] if kind == "patched" else nearlight.nn.ConvNeXtV2Block(16)
    x = image(SHAPE, "cpu")
    program = torch.export.export(block, (x,), dynamic_shapes={"x": {0: torch.export.Dim("batch")}})
    for traced in (program.module(), torch.fx.symbolic_trace(block)):
        torch.testing.assert_close(traced(x[:3]), block(x[:3]))


def assert_traced_as_original(trace, device):
    original, patched = (model.eval() for model in pair(small_model(), device))
    x, traced = image(SHAPE, device), trace(patched)
    assert not is_fused(traced(x))
    torch.testing.assert_close(traced(x), original(x))


def test_fx_sees_the_original_block(device):
    assert_traced_as_original(torch.fx.symbolic_trace, device)


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no TorchScript")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript_traces_the_original_block_and_refuses_to_script_it(device):
    assert_traced_as_original(lambda model: torch.jit.trace(model, image(SHAPE, device, seed=2)), device)
    _, patched = pair(small_model(), device)
    with pytest.raises(RuntimeError, match="unpatch first"):
        torch.jit.script(patched)


def test_cuda_grad_scaler_skips_an_overflow_and_then_steps(gpu):
    _, patched = pair(small_model(), gpu)
    optimiser = torch.optim.SGD(patched.parameters(), lr=0.01)
    scaler = torch.amp.GradScaler(init_scale=2.0**40, backoff_factor=2.0**-32)
    start, moved = patched[1].pwconv1.weight.detach().clone(), []
    for _ in range(2):
        optimiser.zero_grad()
        with torch.autocast("cuda", torch.float16):
            loss = patched(image(SHAPE, gpu)).square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimiser)
        scaler.update()
        moved.append(not torch.equal(patched[1].pwconv1.weight, start))
    assert moved == [False, True]
    assert all(parameter.isfinite().all() for parameter in patched.parameters())


@pytest.mark.parametrize("channels", [16, 512])
def test_cuda_graph_on_a_side_stream(gpu, channels):
    _, patched = pair(MetaStyleBlock(channels), gpu)
    shape = (4, channels, 7, 7)
    x, dy = image(shape, gpu).requires_grad_(), image(shape, gpu, seed=2)

    def run():
        with torch.autocast("cuda", torch.bfloat16):
            y = patched(x)
        return dict(enumerate([y.detach(), *torch.autograd.grad(y, [x, *patched.parameters()], dy)]))

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run()
    with torch.cuda.graph(graph, stream=stream):
        results = run()
    x.detach().copy_(image(shape, gpu, seed=5))
    patched.pwconv1.weight.detach().mul_(2)
    graph.replay()
    assert_same_bits(results, run())


def test_replicas_keep_the_kernels(monkeypatch):
    """With DataParallel's broadcast to GPUs left out."""
    replication = sys.modules["torch.nn.parallel.replicate"]
    monkeypatch.setattr(
        replication, "_broadcast_coalesced_reshape", lambda tensors, *_, **__: [[t.clone() for t in tensors]]
    )
    x = image(SHAPE, "cpu")
    for block in (pair(MetaStyleBlock(16), "cpu")[1], nearlight.nn.ConvNeXtV2Block(16)):
        (replica,) = replication.replicate(block, [0])
        assert_close(step(block, x, call=replica, fused=True), step(block, x), limit=2e-6)


def test_cuda_data_parallel_replicas_use_their_own_parameters(gpu):
    original, patched = pair(small_model(), gpu)
    (replica,) = torch.nn.parallel.replicate(patched, [gpu])
    x = image(SHAPE, gpu)
    assert_close(step(patched, x, call=replica, fused=True), exact_step(original, x))
