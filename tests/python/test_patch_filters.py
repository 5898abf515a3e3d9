"""Blocks with other filters and norms than 7×7 and LayerNorm."""

import functools

import pytest
import torch
from blocks import (
    ChannelNorm,
    MetaStyleBlock,
    assert_as_accurate_as_autocast,
    assert_close,
    assert_exact_in_every_way,
    image,
    pair,
    step,
    timm_block,
)
from torch import nn

import nearlight

SHAPE = (3, 16, 9, 11)


def with_filter(size, zeros=None, **options):
    block = MetaStyleBlock(16)
    block.dwconv = nn.Conv2d(16, 16, size, groups=16, **options)
    if zeros:
        block.dwconv = nn.Sequential(zeros, block.dwconv)
    return block


def with_norm(norm):
    block = MetaStyleBlock(16)
    block.norm = norm
    return block


def written_out(forward):
    return with_norm(type("Norm", (ChannelNorm,), {"forward": forward})(16))


def rms_in_float32(self, x):
    wide = x.to(torch.float32)
    return self.weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + self.eps)).type_as(x)


def with_timm_norm(name):
    from timm.layers import norm

    return timm_block(16, norm_layer=getattr(norm, name), conv_mlp="2d" in name)


FORMS = {
    "3x3": lambda: timm_block(16, kernel_size=3),
    "9x9 with convolutions": lambda: timm_block(16, kernel_size=9, conv_mlp=True),
    "dilated": lambda: timm_block(16, dilation=(4, 4)),
    "1x1": lambda: with_filter(1),
    "5x3, dilated across": lambda: with_filter((5, 3), padding=(2, 3), dilation=(1, 3)),
    "even": lambda: with_filter((4, 2), padding="same", dilation=(2, 1)),
    "padded on one side": lambda: with_filter(5, nn.ZeroPad2d((3, 1, 0, 2)), padding=(1, 0)),
    "PyTorch's RMSNorm": lambda: with_norm(nn.RMSNorm(16)),
    "RMSNorm in float32": lambda: written_out(rms_in_float32),
    "RMSNorm with bias": lambda: written_out(
        lambda self, x: x / (x.square().mean(-1, keepdim=True) + self.eps).sqrt() * self.weight + self.bias
    ),
    **{name: functools.partial(with_timm_norm, name) for name in ("RmsNorm", "RmsNorm2d", "SimpleNorm2d")},
}
pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


@pytest.mark.parametrize("form", FORMS)
def test_a_form_gives_its_twins_results_and_strides(device, form):
    original, patched = pair(FORMS[form](), device)
    assert_exact_in_every_way(original, patched, image(SHAPE, device), compiled=False)
    for layout in (torch.contiguous_format, torch.channels_last):
        x = image(SHAPE, device, memory_format=layout)
        assert patched(x).stride() == original(x).stride()


@pytest.mark.parametrize("name", ["RmsNormFp32", "RmsNorm2dFp32", "SimpleNorm", "SimpleNorm2dFp32"])
def test_timms_other_norms(device, name):
    original, patched = pair(with_timm_norm(name), device)
    x = image(SHAPE, device)
    assert_close(step(patched, x, fused=True), step(original, x))


def test_the_forms_compile(device):
    blocks = (FORMS[form]() for form in ("dilated", "padded on one side", "RmsNorm2d", "SimpleNorm2d"))
    original, patched = pair(nn.Sequential(*blocks), device)
    assert_exact_in_every_way(original, patched, image(SHAPE, device), compiled=True)


@pytest.mark.parametrize("form", ["even", "padded on one side", "RmsNorm", "SimpleNorm2d"])
def test_a_second_derivative_has_the_same_filter_and_norm(device, form):
    def penalty_gradients(block):
        x = image(SHAPE, device).requires_grad_()
        (slope,) = torch.autograd.grad(block(x).square().sum(), x, create_graph=True)
        return dict(enumerate(torch.autograd.grad(slope.square().sum(), [x, *block.parameters()])))

    original, patched = pair(FORMS[form](), device)
    assert_close(penalty_gradients(patched), penalty_gradients(original))


@pytest.mark.parametrize("form", ["3x3", "dilated", "RmsNorm2d", "SimpleNorm2d"])
def test_a_form_under_cuda_autocast(gpu, form):
    original, patched = pair(FORMS[form](), gpu)
    assert_as_accurate_as_autocast(original, patched, (8, 16, 14, 14), gpu)


@pytest.mark.parametrize("output_stride", [8, 16])
@pytest.mark.parametrize("name", ["convnext_zepto_rms", "convnext_atto_rms", "convnextv2_tiny"])
def test_timms_models_are_patched_at_any_output_stride(device, name, output_stride):
    import timm

    model = timm.create_model(name, depths=(1, 1, 2, 2), dims=(8, 16, 24, 32), output_stride=output_stride)
    original, patched = pair(model, device)
    x = image((2, 3, 64, 64), device)
    assert_close({"y": patched(x).detach()}, {"y": original.double()(x.double()).detach()})
    assert [last.ran_kernels for last in nearlight.explain(patched).values()] == [True] * 6


def test_a_changed_dilation_takes_effect():
    original, patched = pair(with_filter(3, padding=1), "cpu")
    for block in (original, patched):
        block.dwconv.dilation = block.dwconv.padding = (2, 2)
    x = image(SHAPE, "cpu")
    with pytest.warns(nearlight.FallbackWarning, match="changed since"):
        assert_close(step(patched, x, fused=False), step(original, x))


SKIPPED = {
    "more than 9": lambda: with_filter((3, 11), padding=(1, 5)),
    "changes the size": lambda: with_filter(3, padding=2),
    "not from 1 to 4096": lambda: with_filter(3, padding=5000, dilation=5000),
    "pads with reflect": lambda: with_filter(3, padding=1, padding_mode="reflect"),
    "pads with 1.0": lambda: with_filter(3, nn.ConstantPad2d(1, 1.0)),
    "more than put zeros": lambda: with_filter(3, nn.ZeroPad2d((3, -1, 1, 1))),
    "RMSNorm without weight": lambda: with_norm(nn.RMSNorm(16, elementwise_affine=False)),
    "other axes than the channels": lambda: with_norm(nn.RMSNorm((11, 16))),
    "correction": lambda: written_out(
        lambda self, x: x * (x.var(-1, keepdim=True, correction=0) + self.eps).rsqrt() * self.weight
    ),
}


@pytest.mark.parametrize("reason", SKIPPED)
def test_what_the_kernels_do_not_compute_is_skipped_with_its_reason(reason):
    assert reason in nearlight.patch(SKIPPED[reason]()).skipped[""]
