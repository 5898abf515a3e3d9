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
    """For each backward call of the library, whether it had room for dx and for the parameters' gradients."""
    seen, run = [], _library.native().convnext_backward

    def call(*arguments):
        seen.append((arguments[5] is not None, arguments[6] is not None))
        run(*arguments)

    monkeypatch.setattr(_library.native(), "convnext_backward", call)
    return seen


@pytest.mark.parametrize("way", CALLS)
@pytest.mark.parametrize("family", ["meta_v1", "meta_v2"])
@pytest.mark.parametrize("is_frozen", [True, False], ids=["input", "parameters"])
def test_the_library_is_asked_for_no_more(device, asked, is_frozen, family, way):
    def gradients(block, call, dtype):
        x = image((2, 16, 6, 5), device, dtype=dtype).requires_grad_(is_frozen)
        block.to(dtype).requires_grad_(not is_frozen)
        return dict(
            enumerate(
                torch.autograd.grad(call(x).square().sum(), [x] if is_frozen else [*block.parameters()])
            )
        )

    torch.compiler.reset()
    original, patched = pair(FAMILIES[family](16), device)
    results = gradients(patched, CALLS[way](patched), torch.float32)
    assert_close(results, gradients(original, original, torch.float64))
    assert asked == [(is_frozen, not is_frozen)]


@pytest.mark.parametrize("way", ["eager", "compiled"])
def test_a_frozen_block_does_not_keep_its_input(device, way):
    torch.compiler.reset()
    _, patched = pair(FAMILIES["meta_v2"](16).requires_grad_(False), device)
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


def test_batched_gradients_of_a_frozen_block(device):
    original, patched = pair(FAMILIES["meta_v2"](16).requires_grad_(False), device)
    x = image((2, 16, 6, 5), device).requires_grad_()
    dy = torch.stack([image(x.shape, device, seed=seed) for seed in (2, 3)])
    ours, theirs = (torch.autograd.grad(m(x), x, dy, is_grads_batched=True)[0] for m in (patched, original))
    assert_close({"dx": ours}, {"dx": theirs})
