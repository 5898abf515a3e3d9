"""`ConvNeXtV2Block` with a mask, against the dense masked equations in float64."""

import copy

import pytest
import torch
from blocks import (
    assert_as_accurate,
    assert_close,
    assert_exact,
    assert_exact_in_every_way,
    exact_step,
    image,
    randomise,
    step,
)
from torch import nn

import nearlight
from nearlight.nn import ConvNeXtV2Block, Mask

SHAPE = (3, 16, 12, 18)


def patches(device, kept=4):
    ranks = torch.rand(3, 9, generator=torch.Generator().manual_seed(4)).argsort(1)
    return (ranks < kept).view(3, 3, 3).to(device)


class Masked(nn.Module):
    def __init__(self, block, mask):
        super().__init__()
        self.block, self.mask = block, mask

    def forward(self, x):
        return self.block(x, self.mask)


class Dense(Masked):
    def forward(self, x):
        block, v = self.block, nn.functional.interpolate(self.mask[:, None].to(x.dtype), x.shape[2:])
        a = block.act(block.pwconv1(block.norm((v * block.dwconv(v * x)).permute(0, 2, 3, 1))))
        g = torch.linalg.vector_norm(v.permute(0, 2, 3, 1) * a, dim=(1, 2), keepdim=True)
        a = a * (1 + block.grn.gamma * g / (g.mean(-1, keepdim=True) + 1e-6)) + block.grn.beta
        return v * (x + block.pwconv2(a).permute(0, 3, 1, 2))


def twins(device, kept=4, prepare=Mask):
    block, visible = randomise(ConvNeXtV2Block(16)).to(device), patches(device, kept)
    return Dense(copy.deepcopy(block), visible), Masked(block, prepare(visible))


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_it_gives_the_dense_equations_results(device, compiled):
    assert_exact_in_every_way(*twins(device), image(SHAPE, device), compiled=compiled)


@pytest.mark.parametrize("is_packed", [False, True], ids=["images", "tokens"])
def test_a_result_from_no_grad_takes_a_trained_term_in_place(is_packed):
    mask, x = Mask(patches("cpu")).resized(*SHAPE[2:]), image(SHAPE, "cpu")
    with torch.no_grad():
        y = ConvNeXtV2Block(16)(mask.pack(x) if is_packed else x, mask)
    term = torch.zeros((), requires_grad=True)
    y.add_(term).sum().backward()
    assert term.grad == y.numel()


@pytest.mark.parametrize("kept", [1, 9])
def test_it_takes_a_plain_tensor_and_either_layout(device, kept):
    dense, masked = twins(device, kept, prepare=lambda visible: visible)
    x = image(SHAPE, device, memory_format=torch.contiguous_format)
    assert_exact(step(masked, x), exact_step(dense, x))


def test_its_products_get_only_the_visible_tokens(device):
    _, masked = twins(device)
    shapes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: shapes.append(t.shape), lambda _: None):
        masked(image(SHAPE, device))
    assert (3, 4 * 4 * 6, 64) in shapes
    assert (3, 12 * 18, 64) not in shapes


def test_hidden_pixels_are_never_read(device):
    _, masked = twins(device)
    x = image(SHAPE, device)
    hidden = masked.mask.resized(12, 18).pixel_tokens[:, None] < 0
    assert torch.equal(masked(x.masked_fill(hidden, torch.nan)), masked(x))


def test_tokens_may_stay_packed_between_blocks(device):
    _, masked = twins(device)
    block, mask, x = masked.block, masked.mask.resized(12, 18), image(SHAPE, device)
    assert torch.equal(mask.unpack(block(block(mask.pack(x), mask), mask)), masked(masked(x)))


@pytest.mark.filterwarnings("ignore::nearlight.FallbackWarning")
def test_its_own_code_computes_the_same(device):
    dense, masked = twins(device)
    x = image(SHAPE, device)
    assert_close(exact_step(masked, x), exact_step(dense, x), limit=1e-12)
    assert not twins(device, kept=0)[1](x).any()


def test_a_second_derivative_keeps_the_mask(device):
    def penalty_gradients(model, x):
        (slope,) = torch.autograd.grad(model(x.requires_grad_()).square().sum(), x, create_graph=True)
        return dict(enumerate(torch.autograd.grad(slope.square().sum(), [x, *model.parameters()])))

    dense, masked = twins(device)
    x = image(SHAPE, device)
    assert_close(penalty_gradients(masked, x.clone()), penalty_gradients(dense.double(), x.double()))


def test_it_is_as_accurate_as_autocast(gpu):
    dense, masked = twins(gpu)
    x = image((3, 16, 24, 24), gpu)
    results = step(masked, x, dtype=torch.bfloat16)
    assert nearlight.explain(masked)["block"].ran_kernels
    assert_as_accurate(results, step(dense, x, dtype=torch.bfloat16), exact_step(dense, x))


def test_a_random_mask_keeps_its_count_and_favours_no_pixel(device):
    torch.manual_seed(0)
    mask = Mask.random(2000, 2, 3, kept=2, device=device)
    assert torch.equal(mask.pixels, Mask(mask.visible).pixels)
    assert (mask.visible.float().mean(0) - 1 / 3).abs().max() < 0.05


@pytest.mark.parametrize(("name", "value"), [("batch", -1), ("height", 0), ("width", 2.0), ("kept", 7)])
def test_a_bad_size_of_a_random_mask_is_named(name, value):
    with pytest.raises(ValueError, match=f"Mask: {name} must be an integer .*, but is {value}"):
        Mask.random(**{"batch": 1, "height": 2, "width": 3, "kept": 2, name: value})


def test_a_graph_that_fx_traced_refuses_a_mask():
    traced = torch.fx.symbolic_trace(ConvNeXtV2Block(16))
    with pytest.raises(AssertionError, match="mask"):
        traced(image(SHAPE, "cpu"), patches("cpu"))


@pytest.mark.parametrize(
    ("shape", "mask", "kind", "words"),
    [
        (SHAPE, lambda visible: visible.float(), TypeError, "must be a tensor of bool"),
        (SHAPE, lambda visible: visible.flatten(1), ValueError, r"must have shape \[B, H, W\]"),
        (SHAPE, lambda visible: visible.index_fill(0, torch.tensor(0), True), ValueError, "keep 4 to 9"),
        (SHAPE, lambda visible: visible[:2], ValueError, r"images must have shape \[2, C, 12, 18\]"),
        ((3, 16, 12, 16), Mask, ValueError, "12×16 pixels are no multiple of its 3×3"),
        ((3, 5, 16), Mask, ValueError, r"tokens must have shape \[3, 4, C\]"),
    ],
)
def test_a_mask_that_does_not_fit_is_named(shape, mask, kind, words):
    with pytest.raises(kind, match=words):
        ConvNeXtV2Block(16)(image(shape, "cpu"), mask(patches("cpu")))
