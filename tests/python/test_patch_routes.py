"""A call that is like the block's last one takes a shorter way, which must notice every difference."""

import copy
import random

import pytest
import torch
from blocks import FAMILIES, MetaStyleBlock, assert_close, image, pair, randomise, step, timm_block
from test_masked_block import SHAPE, twins
from test_patch_sequences import FORMS, sequence
from torch.utils.flop_counter import FlopCounterMode

from nearlight._block import routes
from nearlight._block.log import LOG

pytestmark = pytest.mark.skipif(
    not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"), reason="routes need DLPack's exchange table"
)


def off_alignment(x):
    return torch.empty(x.numel() + 1, device=x.device)[1:].as_strided(x.shape, x.stride()).copy_(x)


INPUTS = (
    lambda x: x,
    lambda x: x.contiguous(),
    lambda x: x[:1],
    lambda x: x[:, :, ::2],
    lambda x: x[:0],
    lambda x: x._neg_view(),
    off_alignment,
)
CHANGES = (
    lambda _: None,
    lambda _: None,
    lambda block: block.train(not block.training),
    lambda block: block.requires_grad_(True),
    lambda block: block.requires_grad_(False),
    lambda block: block.conv_dw.requires_grad_(not block.conv_dw.weight.requires_grad),
    lambda block: block.to(memory_format=torch.channels_last),
    lambda block: block.to(memory_format=torch.contiguous_format),
    lambda block: setattr(block.norm, "weight", torch.nn.Parameter(-block.norm.weight.detach())),
)


@pytest.mark.parametrize("conv_mlp", [False, True])
def test_calls_in_any_order_give_the_bits_of_the_long_way(device, monkeypatch, conv_mlp):
    def results(block, x, dy_format, records):
        torch.manual_seed(2)
        with torch.set_grad_enabled(records):
            y = block(x)
        leaves = [leaf for leaf in (x, *block.parameters()) if leaf.requires_grad]
        dy = image(y.shape, device, seed=3, memory_format=dy_format)
        found = [y, *(torch.autograd.grad(y, leaves, dy) if y.requires_grad else ())]
        return [(each.tolist(), each.stride()) for each in found]

    _, block = pair(timm_block(8, conv_mlp=conv_mlp, drop_path=0.4), device)
    draw, x = random.Random(0), image((3, 8, 4, 3), device)
    for _ in range(60):
        if draw.random() < 0.5:
            draw.choice(CHANGES)(block)
        else:
            x = draw.choice(INPUTS)(image((3, 8, 4, 3), device)).detach().requires_grad_(draw.random() < 0.7)
        call = x, draw.choice([torch.channels_last, torch.contiguous_format]), draw.random() < 0.85
        with monkeypatch.context() as patch:
            patch.setattr(routes, "key_of", lambda *_: None)
            expected = results(block, *call)
        assert results(block, *call) == expected


def test_a_route_is_kept_while_only_values_change(device):
    _, block = pair(FAMILIES["meta_v2"](16), device)
    step(block, image((2, 16, 6, 5), device))
    route = getattr(block, LOG).route
    step(randomise(block.cpu()).to(device), image((2, 16, 6, 5), device, seed=2))
    assert route is not None
    assert getattr(block, LOG).route is route


def test_cuda_a_route_follows_autocast(gpu):
    _, block = pair(MetaStyleBlock(16, grn=False, layer_scale=True), gpu)
    fresh, x = copy.deepcopy(block), image((2, 16, 6, 5), gpu)
    for dtype, given in [(None, x), (torch.bfloat16, x), (torch.float16, x), (torch.float16, x.half())] * 2:
        for _ in range(2):
            assert_close(step(block, given, dtype=dtype), step(copy.deepcopy(fresh), given, dtype=dtype), 0)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("form", ["plain", "channels last", "masked"])
def test_a_sequence_has_second_derivatives_and_may_meet_a_mode_on_the_way_back(device, form, frozen):
    def gradients(model, x):
        leaves = [x.requires_grad_(), *(() if frozen else model.parameters())]
        total = model.requires_grad_(not frozen)(x).sin().sum()
        with FlopCounterMode(display=False):
            first = torch.autograd.grad(total, leaves, retain_graph=True)
        (slope,) = torch.autograd.grad(total, x, create_graph=True)
        return dict(enumerate(first + torch.autograd.grad(slope.square().sum(), leaves)))

    original, patched = twins(device) if form == "masked" else pair(FORMS[form](), device)
    x = image(SHAPE, device) if form == "masked" else sequence(device, channels_last=form != "plain")
    assert_close(gradients(patched, x.clone()), gradients(original.double(), x.double()), 1e-4)
