"""Blocks without biases, with norms that assert or work in place, and as mmpretrain and MONAI write them."""

import functools

import pytest
import torch
from blocks import (
    ChannelNorm,
    DropPath,
    MetaStyleBlock,
    ResponseNorm,
    assert_as_accurate_as_autocast,
    assert_close,
    assert_exact_in_every_way,
    image,
    is_fused,
    pair,
    step,
    timm_block,
)
from torch import nn
from torch.nn import functional

import nearlight

SHAPE = (3, 16, 6, 5)
BIASED = ("dwconv", "norm", "pwconv1", "pwconv2")


def without_biases(*layers, block=None):
    block = block or MetaStyleBlock(16)
    for name in layers:
        block.get_submodule(name).bias = None
    return block


def with_norm(forward, *, bias=True):
    block = MetaStyleBlock(16)
    block.norm = type("Norm", (ChannelNorm,), {"forward": forward})(16)
    return block if bias else without_biases("norm", block=block)


def with_grn(forward):
    block = MetaStyleBlock(16)
    block.grn = type("Grn", (ResponseNorm,), {"forward": forward})(64)
    return block


def share(x, axes=(1, 2), channels=-1):
    size = torch.norm(x, p=2, dim=axes, keepdim=True)
    return size / (size.mean(dim=channels, keepdim=True) + 1e-6)


def asserting(self, x):
    assert x.dim() == x.ndim == len(x.shape) == 4, f"{self} got {x.shape}"
    assert x.size(-1) == self.extents[0]
    if x.shape[-1:] != self.weight.shape:
        raise ValueError(f"{self} got {x.shape}")
    return functional.layer_norm(x, x.shape[-1:], self.weight, self.bias, self.eps)


def with_operators_in_place(self, x):
    centred = x - x.mean(-1, keepdim=True)
    variance = centred.square().mean(-1, keepdim=True)
    variance += self.eps
    y = centred * variance.rsqrt_() * self.weight
    if self.bias is not None:
        y.add_(self.bias)  # its result is not used
    return y


class EitherLayoutNorm(nn.LayerNorm):
    def forward(self, x, tokens):
        assert x.dim() == 4, f"expected an image, and got {x.shape}"
        if tokens:
            return super().forward(x)
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2).contiguous()


class EitherLayoutGrn(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.gamma, self.beta = (nn.Parameter(torch.zeros(channels)) for _ in range(2))

    def forward(self, x, tokens):
        if tokens:
            return self.gamma * (x * share(x)) + self.beta + x
        return self.gamma.view(1, -1, 1, 1) * (x * share(x, (2, 3), 1)) + self.beta.view(1, -1, 1, 1) + x


class MmpretrainStyleBlock(nn.Module):
    """Its norms are told the layout, and its body is a closure, for the sake of a checkpoint."""

    def __init__(self, *, tokens, grn, checkpoints=False):
        super().__init__()
        layer = nn.Linear if tokens else functools.partial(nn.Conv2d, kernel_size=1)
        self.tokens, self.checkpoints = tokens, checkpoints
        self.depthwise_conv, self.norm = nn.Conv2d(16, 16, 7, padding=3, groups=16), EitherLayoutNorm(16)
        self.pointwise_conv1, self.act, self.pointwise_conv2 = layer(16, 64), nn.GELU(), layer(64, 16)
        self.grn = EitherLayoutGrn(64) if grn else None
        self.gamma = None if grn else nn.Parameter(torch.ones(16))
        self.drop_path = nn.Identity()

    def forward(self, x):
        def body(x):
            y = self.depthwise_conv(x)
            y = self.norm(y.permute(0, 2, 3, 1) if self.tokens else y, tokens=self.tokens)
            y = self.act(self.pointwise_conv1(y))
            y = self.pointwise_conv2(y if self.grn is None else self.grn(y, tokens=self.tokens))
            y = y.permute(0, 3, 1, 2) if self.tokens else y
            return x + self.drop_path(y if self.gamma is None else y.mul(self.gamma.view(1, -1, 1, 1)))

        if self.checkpoints and x.requires_grad:
            return torch.utils.checkpoint.checkpoint(body, x)
        return body(x)


class InPlaceNorm(ChannelNorm):
    def __init__(self, channels, dimensions):
        super().__init__(channels)
        self.extents = [1, channels] + [1] * dimensions

    def forward(self, x):
        centred = x - x.mean(dim=1, keepdim=True)
        normal = centred / centred.pow(2).mean(dim=1, keepdim=True).add_(self.eps).sqrt_()
        return self.weight.view(self.extents).mul(normal).add_(self.bias.view(self.extents))


class MonaiStyleBlock(nn.Module):
    """Convolutions only, in any number of dimensions."""

    def __init__(self, dimensions=2):
        super().__init__()
        convolution = getattr(nn, f"Conv{dimensions}d")
        self.dwconv, self.norm = convolution(16, 16, 7, padding=3, groups=16), InPlaceNorm(16, dimensions)
        self.pwconv1, self.act, self.pwconv2 = convolution(16, 64, 1), nn.GELU(), convolution(64, 16, 1)
        self.gamma, self.drop_path = nn.Parameter(torch.ones(16)), nn.Identity()

    def forward(self, x):
        branch = self.pwconv2(self.act(self.pwconv1(self.norm(self.dwconv(x)))))
        return x + self.drop_path(self.gamma.view(self.norm.extents) * branch)


def timm_norm_without_bias():
    from timm.layers import LayerNormFp32

    return without_biases("norm", block=timm_block(16, norm_layer=LayerNormFp32))


FORMS = {
    "no bias at all": lambda: without_biases(*BIASED),
    "GRN without bias": lambda: with_grn(lambda self, x: x + self.gamma * x * share(x)),
    "GRN in place": lambda: with_grn(lambda self, x: (x * share(x) * self.gamma).add_(x).add_(self.beta)),
    "asserting norm": lambda: with_norm(asserting),
    "norm in place": lambda: with_norm(with_operators_in_place),
    "norm in place without bias": lambda: with_norm(with_operators_in_place, bias=False),
    "mmpretrain V1": lambda: MmpretrainStyleBlock(tokens=True, grn=False),
    "mmpretrain V2": lambda: MmpretrainStyleBlock(tokens=True, grn=True),
    "mmpretrain V2 with convolutions": lambda: MmpretrainStyleBlock(tokens=False, grn=True),
    "MONAI": MonaiStyleBlock,
}
VARIATIONS = {
    **{f"{name} without bias": functools.partial(without_biases, name) for name in BIASED},
    "timm without bias": lambda: timm_block(16, conv_bias=False),
    "float32 norm without bias": timm_norm_without_bias,
}


@pytest.mark.parametrize("form", FORMS | VARIATIONS)
def test_a_form_gives_its_twins_results_and_strides(device, form):
    original, patched = pair((FORMS | VARIATIONS)[form](), device)
    assert_exact_in_every_way(original, patched, image(SHAPE, device), compiled=False)
    for layout in (torch.contiguous_format, torch.channels_last):
        x = image(SHAPE, device, memory_format=layout)
        assert patched(x).stride() == original(x).stride()


def test_convolutions_alone_in_one_dimension(device):
    original, patched = pair(MonaiStyleBlock(1), device)
    x = image((3, 16, 20), device)
    assert_exact_in_every_way(original, patched, x, compiled=False)
    for given in (x, x.mT.contiguous().mT):
        assert patched(given).stride() == original(given).stride()


def test_the_forms_compile(device):
    original, patched = pair(nn.Sequential(*(make() for make in FORMS.values())), device)
    assert_exact_in_every_way(original, patched, image(SHAPE, device), compiled=True)


@pytest.mark.parametrize("form", FORMS)
def test_a_form_under_cuda_autocast(gpu, form):
    original, patched = pair(FORMS[form](), gpu)
    assert_as_accurate_as_autocast(original, patched, (8, 16, 14, 14), gpu)
    x = image((8, 16, 14, 14), gpu)
    with torch.autocast("cuda", torch.bfloat16):
        assert patched(x.bfloat16()).dtype == original(x.bfloat16()).dtype


@pytest.mark.parametrize("form", ["mmpretrain V1", "MONAI"])
def test_a_form_drops_the_same_samples(device, form):
    block = FORMS[form]()
    block.drop_path = DropPath(0.5)
    original, patched = pair(block, device)
    x = image((8, 16, 4, 4), device)
    assert_close(step(patched, x, fused=True), step(original, x))


@pytest.mark.filterwarnings("ignore::nearlight.FallbackWarning")
def test_a_bias_that_is_added_later_takes_effect():
    original, patched = pair(without_biases("pwconv2"), "cpu")
    for block in (original, patched):
        block.pwconv2.bias = nn.Parameter(torch.ones(16))
    x = image(SHAPE, "cpu")
    assert_close(step(patched, x, fused=False), step(original, x))


@pytest.mark.filterwarnings("ignore::nearlight.FallbackWarning")
def test_an_assertion_that_comes_to_fail_is_raised():
    _, patched = pair(with_norm(asserting), "cpu")
    assert is_fused(patched(image(SHAPE, "cpu")))
    patched.norm.extents = (8,)
    with pytest.raises(AssertionError):
        patched(image(SHAPE, "cpu"))


def after(change):
    """A norm that is plain, but for what `change` does to the tensors that it then uses."""

    def forward(self, x):
        change(self, x)
        return ChannelNorm.forward(self, x)

    return with_norm(forward)


def add_to_alias(_, x):
    x += 1


def scaling_in_place():
    block = MetaStyleBlock(16)
    block.pwconv2 = type(
        "Scaled", (nn.Linear,), {"forward": lambda s, x: nn.Linear.forward(s, x).mul_(s.bias)}
    )(64, 16)
    return block


def fail(layer):
    raise KeyError(layer.table[0])


def catching(self, x):
    try:
        fail(self)
    except KeyError as error:
        return ChannelNorm.forward(self, x) if error.args[0] else x


def trying(extra_step):
    def forward(self, x):
        try:
            return ChannelNorm.forward(self, extra_step(x))
        except Exception:
            return ChannelNorm.forward(self, x)

    return with_norm(forward)


def reading_state_as_it_raises():
    import numpy

    block = with_norm(catching)
    block.norm.table = numpy.ones(1)
    return block


def measuring_another_parameter():
    block = after(lambda self, _: self.extra.shape)
    block.norm.extra = nn.Parameter(torch.ones(3))
    return block


class MaskedBlock(MetaStyleBlock):
    def forward(self, x, mask):
        return super().forward(x * mask) * mask


SKIPPED = {
    "unused sum": (lambda: after(add_to_alias), "`add`"),
    "unused product": (lambda: after(lambda _, x: x.mul_(2)), "`mul`"),
    "through a view": (lambda: after(lambda _, x: x.permute(0, 3, 1, 2).mul_(2)), "may be a view"),
    "through contiguous": (lambda: after(lambda _, x: x.contiguous().mul_(2)), "may be a view"),
    "through a cast": (lambda: after(lambda _, x: x.float().mul_(2)), "may be a view"),
    "on a parameter": (lambda: after(lambda self, x: self.bias.view(1, -1).add_(x)), "or a parameter"),
    "layer scale in place": (scaling_in_place, "`mul_in_place`"),
    "size of the image": (lambda: after(lambda _, x: x.size(1)), "its input's size"),
    "whole shape": (lambda: after(lambda _, x: x.shape == (1, 7, 7, 16)), "its input's size"),
    "shape of another parameter": (measuring_another_parameter, "the shape of norm.extra"),
    "state in an exception": (reading_state_as_it_raises, "ndarray"),
    "another step, in a try": (lambda: trying(lambda x: x.clamp(-1, 1)), "`clamp`"),
    "another operator, in a try": (lambda: trying(lambda x: -x), "catches the error"),
    "own checkpoint": (
        lambda: MmpretrainStyleBlock(tokens=True, grn=True, checkpoints=True),
        "`requires_grad`",
    ),
    "three dimensions": (lambda: MonaiStyleBlock(3), "three-dimensional"),
    "mask": (lambda: MaskedBlock(16), "'mask'"),
}


@pytest.mark.parametrize("kind", SKIPPED)
def test_what_the_kernels_do_not_compute_is_skipped_with_its_reason(kind):
    make, reason = SKIPPED[kind]
    report = nearlight.patch(make())
    assert not report.patched
    assert reason in report.skipped[""]
