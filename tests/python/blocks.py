"""Blocks of every family, and the means to compare a patched one with its original."""

import contextlib
import copy
import functools

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import nearlight


class ChannelNorm(nn.Module):
    """A LayerNorm that is no subclass of PyTorch's, as in models that follow Meta's."""

    def __init__(self, channels):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(channels)), nn.Parameter(torch.zeros(channels))
        self.extents, self.eps = (channels,), 1e-6

    def forward(self, x):
        return nn.functional.layer_norm(x, self.extents, self.weight, self.bias, self.eps)


class ResponseNorm(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.gamma, self.beta = (nn.Parameter(torch.zeros(1, 1, 1, channels)) for _ in range(2))

    def forward(self, x):
        size = torch.norm(x, p=2, dim=(1, 2), keepdim=True)
        share = size / (size.mean(dim=-1, keepdim=True) + 1e-6)
        return self.gamma * (x * share) + self.beta + x


class DropPath(nn.Module):
    def __init__(self, drop_prob):
        super().__init__()
        self.drop_prob = drop_prob

    def forward(self, x):
        if not self.training or not self.drop_prob:
            return x
        return x * nn.functional.dropout(x.new_ones(len(x), 1, 1, 1), self.drop_prob)


class MetaStyleBlock(nn.Module):
    def __init__(self, channels, drop_path=0.0, *, grn=True, layer_scale=False, hidden=None):
        super().__init__()
        hidden = hidden or 4 * channels
        self.dwconv = nn.Conv2d(channels, channels, 7, padding=3, groups=channels)
        self.norm = ChannelNorm(channels)
        self.pwconv1, self.act = nn.Linear(channels, hidden), nn.GELU()
        self.grn = ResponseNorm(hidden) if grn else nn.Identity()
        self.pwconv2 = nn.Linear(hidden, channels)
        self.gamma = nn.Parameter(torch.full((channels,), 1e-6)) if layer_scale else None
        self.drop_path = DropPath(drop_path)

    def forward(self, x):
        branch = self.norm(self.dwconv(x).permute(0, 2, 3, 1))
        branch = self.pwconv2(self.grn(self.act(self.pwconv1(branch))))
        if self.gamma is not None:
            branch = self.gamma * branch
        return x + self.drop_path(branch.permute(0, 3, 1, 2))


class AssertingBlock(MetaStyleBlock):
    """It is here since pytest rewrites the assertions in a test's own file."""

    def forward(self, x):
        assert self.dwconv is not None, f"{self} has no convolution"
        return super().forward(x)


class BlockWithOptions(MetaStyleBlock):
    """A plain block until one of `SWITCHES` is applied to it."""

    doubles = False

    def __init__(self, channels):
        super().__init__(channels)
        self.adapters, self.active, self.slots = {}, set(), [None]

    def finish(self, y):
        return y

    def forward(self, x):
        y = self.finish(super().forward(x))
        if self.doubles or self.adapters or self.active or self.slots[0] or hasattr(self, "prompt"):
            return 2 * y
        return y


SWITCHES = {
    "class default": lambda block: setattr(block, "doubles", True),
    "method": lambda block: setattr(block, "finish", torch.tanh),
    "dict": lambda block: block.adapters.update(first=1),
    "set": lambda block: block.active.add("first"),
    "list": lambda block: block.slots.__setitem__(0, 1),
    "new buffer": lambda block: block.register_buffer("prompt", torch.ones(1)),
}


# The libraries take seconds to import, so each is imported by the first test that needs it.
def timm_block(channels, drop_path=0.0, **options):
    from timm.models.convnext import ConvNeXtBlock

    return ConvNeXtBlock(channels, drop_path=drop_path, **{"use_grn": True, "ls_init_value": None, **options})


def transformers_v2_block(channels, drop_path=0.0, **options):
    from transformers.models.convnextv2.modeling_convnextv2 import ConvNextV2Config, ConvNextV2Layer

    return ConvNextV2Layer(ConvNextV2Config(**options), channels, drop_path)


def transformers_v1_block(channels, drop_path=0.0):
    from transformers.models.convnext.modeling_convnext import ConvNextConfig, ConvNextLayer

    return ConvNextLayer(ConvNextConfig(), channels, drop_path)


def torchvision_block(channels, drop_path=0.0):
    from torchvision.models.convnext import CNBlock

    return CNBlock(channels, 1e-6, drop_path)


FAMILIES = {
    "timm_v2": timm_block,
    "timm_v2_conv": functools.partial(timm_block, conv_mlp=True),
    "timm_v1": functools.partial(timm_block, use_grn=False, ls_init_value=1e-6),
    "timm_v1_conv": functools.partial(timm_block, use_grn=False, ls_init_value=1e-6, conv_mlp=True),
    "timm_both_tanh": functools.partial(timm_block, ls_init_value=1e-6, act_layer="gelu_tanh", mlp_ratio=2),
    "transformers_v2": transformers_v2_block,
    "transformers_v1": transformers_v1_block,
    "torchvision": torchvision_block,
    "meta_v2": MetaStyleBlock,
    "meta_v1": functools.partial(MetaStyleBlock, grn=False, layer_scale=True),
    "meta_neither": functools.partial(MetaStyleBlock, grn=False),
}


def randomise(model):
    """GRN starts as the identity and layer scale near zero, which would hide most faults."""
    torch.manual_seed(0)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.squeeze().dim() > 1:
                parameter.normal_(std=parameter[0].numel() ** -0.5)
            else:
                parameter.normal_(mean=float(name.endswith("norm.weight")), std=0.5)
    return model


def patched_copy(model):
    twin = copy.deepcopy(model)
    report = nearlight.patch(twin)
    assert report.patched, report
    assert not report.skipped, report
    return twin


def pair(block, device):
    """The block with random parameters, and a patched copy."""
    original = randomise(block).to(device)
    return original, patched_copy(original)


def image(shape, device, *, seed=1, dtype=torch.float32, memory_format=torch.channels_last):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    values = values.to(device, dtype)
    return values.contiguous(memory_format=memory_format) if len(shape) == 4 else values


def autocast(device, dtype):
    return contextlib.nullcontext() if dtype is None else torch.autocast(device.type, dtype)


def is_fused(y):
    """Whether autograd recorded Nearlight's block as the last step."""
    return "ConvNeXtBlock" in y.grad_fn.name() or "nearlight" in y.grad_fn.name()


def step(model, x, dy=None, *, dtype=None, fused=None, call=None):
    """The branch's share of the output and of dx, and every parameter's gradient."""
    x = x.detach().requires_grad_()
    model.zero_grad()
    torch.manual_seed(2)
    with autocast(x.device, dtype):
        y = (model if call is None else call)(x)
    if fused is not None:
        assert is_fused(y) == fused
    if dy is None:
        dy = image(y.shape, y.device, seed=3).bfloat16()  # the same numbers in every dtype
    y.backward(dy.to(y.dtype))
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    return {
        "y - x": y.detach().double() - x.detach().double(),
        "dx - dy": x.grad.double() - dy.double(),
        **gradients,
    }


def exact_step(model, x, dy=None):
    return step(copy.deepcopy(model).double(), x.double(), dy, fused=False)


def error(value, reference):
    size = reference.double().norm()
    return float((value.double() - reference).norm() / (size if size else 1))


def assert_close(results, references, limit=2e-5):
    assert results.keys() == references.keys()
    for name, reference in references.items():
        if reference is None:
            assert results[name] is None, name
        else:
            assert results[name].shape == reference.shape, name
            assert error(results[name], reference) <= limit, name


def assert_exact(results, references):
    """Each tensor as a whole, and each sample's output and dx against its own size."""
    assert_close(results, references)
    for name in ("y - x", "dx - dy"):
        assert max(map(error, results[name], references[name])) <= 2e-5, name


def assert_exact_in_every_way(original, patched, x, *, compiled):
    """Called plainly and in both kinds of checkpoint, or else compiled with and without one."""
    calls = [patched, *(functools.partial(checkpoint, patched, use_reentrant=kind) for kind in (False, True))]
    if compiled:
        torch.compiler.reset()
        calls = [torch.compile(lambda x, c=c: c(x), fullgraph=True, backend="aot_eager") for c in calls[:2]]
    references = exact_step(original, x)
    for call in calls:
        assert nearlight.patch(patched).patched  # which forgets the last call
        assert_exact(step(patched, x, call=call), references)
        if not compiled or torch.__version__ >= "2.8":  # earlier compilers' calls are not noted
            assert all(last.ran_kernels for last in nearlight.explain(patched).values())


def assert_as_accurate(results, eager, references):
    """At most 1.5 times eager's error; where that is nil, float32's rounding."""
    given = {name: reference for name, reference in references.items() if reference is not None}
    assert all(results[name] is None for name in references.keys() - given.keys())
    errors = {name: (error(results[name], r), error(eager[name], r)) for name, r in given.items()}
    assert {name: both for name, both in errors.items() if not both[0] <= max(1.5 * both[1], 1e-6)} == {}


def assert_as_accurate_as_autocast(original, patched, shape, device):
    """Over eight inputs together: on one, the ratio of two errors of a 16-entry gradient often passes 1.5."""
    draws = []
    for seed in range(0, 16, 2):
        x, dy = image(shape, device, seed=seed), image(shape, device, seed=seed + 1).bfloat16()
        ours, eager = (step(model, x, dy, dtype=torch.bfloat16) for model in (patched, original))
        assert all(last.ran_kernels for last in nearlight.explain(patched).values())
        draws.append((ours, eager, exact_step(original, x, dy)))

    def stacked(steps):
        first = steps[0]
        return {
            name: None if first[name] is None else torch.stack([s[name] for s in steps]) for name in first
        }

    assert_as_accurate(*map(stacked, zip(*draws, strict=True)))


def assert_same_bits(results, references):
    for name, reference in references.items():
        assert torch.equal(results[name], reference), name


def small_model(drop_path=0.0):
    """Two blocks behind a convolution, from [B, 16, H, W] to the same."""
    blocks = MetaStyleBlock(16, drop_path), MetaStyleBlock(16, drop_path, grn=False, layer_scale=True)
    return nn.Sequential(nn.Conv2d(16, 16, 1), *blocks)
