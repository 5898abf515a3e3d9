"""A backward pass computes only the gradients that autograd needs."""

import weakref

import pytest
import torch
from blocks import FAMILIES, assert_close, image, pair, timm_block
from torch.utils.checkpoint import checkpoint

from nearlight import _library

CALLS = {
    "eager": lambda block: block,
    "checkpointed": lambda block: lambda x: checkpoint(block, x, use_reentrant=False),
    "compiled": lambda block: torch.compile(block, fullgraph=True, backend="aot_eager"),
}


@pytest.fixture
def asked(monkeypatch):
    """For each backward call of the library, whether it had room for dx, dWd and the other gradients."""
    seen, run = [], _library.native().convnext_backward

    def call(*arguments):
        grad_x, gradients = arguments[5], arguments[6] or [None] * 3
        seen.append(tuple(room is not None for room in (grad_x, gradients[0], gradients[2])))
        run(*arguments)

    monkeypatch.setattr(_library.native(), "convnext_backward", call)
    return seen


@pytest.mark.parametrize("way", CALLS)
@pytest.mark.parametrize("family", ["meta_v1", "meta_v2"])
@pytest.mark.parametrize("trained", ["x", "filter layers", "x layers", "layers"])
def test_the_library_is_asked_for_no_more(device, asked, trained, family, way):
    def gradients(block, call, dtype):
        x = image((2, 16, 6, 5), device, dtype=dtype).requires_grad_("x" in trained)
        block.to(dtype).requires_grad_("layers" in trained).dwconv.requires_grad_("filter" in trained)
        leaves = [leaf for leaf in (x, *block.parameters()) if leaf.requires_grad]
        return dict(enumerate(torch.autograd.grad(call(x).square().sum(), leaves)))

    torch.compiler.reset()
    original, patched = pair(FAMILIES[family](16), device)
    results = gradients(patched, CALLS[way](patched), torch.float32)
    assert_close(results, gradients(original, original, torch.float64))
    assert asked == [tuple(part in trained for part in ("x", "filter", "layers"))]


@pytest.mark.parametrize("way", ["eager", "compiled"])
@pytest.mark.parametrize("trains_layers", [False, True])
def test_a_block_with_a_frozen_filter_does_not_keep_its_input(device, trains_layers, way):
    torch.compiler.reset()
    _, patched = pair(FAMILIES["meta_v2"](16).requires_grad_(trains_layers), device)
    patched.dwconv.requires_grad_(False)
    leaf = image((2, 16, 6, 5), device).requires_grad_()
    x = leaf * 2
    memory, y = weakref.ref(x.untyped_storage()), CALLS[way](patched)(x)
    del x
    assert memory() is None
    assert torch.autograd.grad(y.sum(), leaf)[0].stride() == leaf.stride()


@pytest.mark.parametrize("norm", ["layernorm", "rmsnorm", "simplenorm"])
@pytest.mark.parametrize("way", ["eager", "checkpointed"])
def test_the_gradient_of_a_frozen_block_can_be_differentiated(device, norm, way):
    def penalty(call, dtype):
        x = image((2, 16, 6, 5), device, dtype=dtype).requires_grad_()
        (slope,) = torch.autograd.grad(call(call(x)).sin().sum(), x, create_graph=True)
        return {"dx": slope.detach(), "ddx": torch.autograd.grad(slope.square().sum(), x)[0]}

    block = timm_block(16, norm_layer=pytest.importorskip("timm.layers").get_norm_layer(norm), use_grn=True)
    original, patched = pair(block.requires_grad_(False), device)
    results = penalty(CALLS[way](patched), torch.float32)
    assert_close(results, penalty(original.double(), torch.float64), 1e-4)


def test_a_second_derivative_ignores_what_new_memory_holds(device):
    """Deterministic mode fills new memory with NaN."""
    _, patched = pair(FAMILIES["meta_v2"](16).requires_grad_(False), device)
    x = image((2, 16, 6, 5), device).requires_grad_()
    expected = torch.autograd.grad(patched(x).sum(), x)[0]
    torch.use_deterministic_algorithms(True)
    try:
        total = patched(x).sum()
    finally:
        torch.use_deterministic_algorithms(False)
    for _ in range(2):
        assert_close({"dx": torch.autograd.grad(total, x, create_graph=True)[0].detach()}, {"dx": expected})


@pytest.mark.parametrize("trains_x", [False, True])
def test_second_derivatives_behind_a_frozen_filter(device, trains_x):
    def penalty(block, dtype):
        x = image((2, 16, 6, 5), device, dtype=dtype).requires_grad_(trains_x)
        block.to(dtype).dwconv.requires_grad_(False)
        leaves = [leaf for leaf in (x, *block.parameters()) if leaf.requires_grad]
        slopes = torch.autograd.grad(block(block(x)).sin().sum(), leaves, create_graph=True)
        return dict(enumerate(torch.autograd.grad(sum(slope.square().sum() for slope in slopes), leaves)))

    original, patched = pair(FAMILIES["meta_v2"](16), device)
    assert_close(penalty(patched, torch.float32), penalty(original, torch.float64), 1e-4)


def test_batched_gradients_of_a_frozen_block(device):
    original, patched = pair(FAMILIES["meta_v2"](16).requires_grad_(False), device)
    x = image((2, 16, 6, 5), device).requires_grad_()
    dy = torch.stack([image(x.shape, device, seed=seed) for seed in (2, 3)])
    ours, theirs = (torch.autograd.grad(m(x), x, dy, is_grads_batched=True)[0] for m in (patched, original))
    assert_close({"dx": ours}, {"dx": theirs})
