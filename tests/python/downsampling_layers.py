"""Stems and downsampling layers of every family, and the means to run them on the CPU as a GPU would."""

import contextlib
import copy

import torch
from blocks import autocast, image
from torch import nn

import nearlight
from nearlight._downsampling import fused


class WrittenOutNorm(nn.Module):
    """As in models that follow Meta's."""

    def __init__(self, channels):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(channels)), nn.Parameter(torch.zeros(channels))

    def forward(self, x):
        centred = x - x.mean(1, keepdim=True)
        deviation = torch.sqrt(centred.pow(2).mean(1, keepdim=True) + 1e-6)
        return self.weight[:, None, None] * (centred / deviation) + self.bias[:, None, None]


class PermutingNorm(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class CopyingNorm(PermutingNorm):
    def forward(self, x):
        return super().forward(x).contiguous()


class Stage(nn.Module):
    """As transformers arranges one."""

    def __init__(self, channels=16):
        super().__init__()
        self.first = nn.ModuleList(downsampling(channels, channels))
        self.rest = nn.ModuleList([nn.Conv2d(channels, channels, 1), nn.Tanh()])

    def forward(self, x):
        for layer in (*self.first, *self.rest):
            x = layer(x)
        return x


def stem(channels=16, norm=PermutingNorm, inputs=3, patch=4, **options):
    return nn.Sequential(nn.Conv2d(inputs, channels, patch, patch, **options), norm(channels))


def downsampling(channels=16, outputs=24, norm=PermutingNorm, patch=2, **options):
    return nn.Sequential(norm(channels), nn.Conv2d(channels, outputs, patch, patch, **options))


def channels_of(layer):
    return next(module for module in layer.modules() if isinstance(module, nn.Conv2d)).in_channels


def input_for(layer, device, size=(9, 14), batch=3, **options):
    return image((batch, channels_of(layer), *size), device, **options)


def randomise(layer):
    torch.manual_seed(0)
    with torch.no_grad():
        for name, parameter in layer.named_parameters():
            if parameter.dim() > 1:
                parameter.normal_(std=parameter[0].numel() ** -0.5)
            else:
                parameter.normal_(mean=float(name.endswith("weight")), std=0.5)
    return layer


def pair(layer, device):
    """The layer with random parameters, and a patched copy."""
    original = randomise(layer).to(device)
    patched = copy.deepcopy(original)
    report = nearlight.patch(patched)
    assert report.patched_downsampling, report
    assert not report.skipped_downsampling, report
    return original, patched


def ran_kernels(model):
    return [call.ran_kernels for call in nearlight.explain(model).downsampling.values()]


def step(layer, x, *, dtype=None, call=None, scales=1):
    """The output and every gradient. `scales` multiplies dy."""
    x = x.detach().requires_grad_()
    layer.zero_grad()
    with autocast(x.device, dtype):
        y = (layer if call is None else call)(x)
    dy = image(y.shape, y.device, seed=3, dtype=torch.bfloat16, memory_format=torch.contiguous_format)
    y.backward((dy * scales).to(y.dtype))
    return {"y": y.detach(), "dx": x.grad, **{name: p.grad for name, p in layer.named_parameters()}}


def exact_step(layer, x, **options):
    return step(copy.deepcopy(layer).double(), x.double(), **options)


def _in_float32(function):
    def widened(*arguments):
        with torch.autocast("cpu", enabled=False):
            return function(*(a.float() if isinstance(a, torch.Tensor) else a for a in arguments))

    return widened


@contextlib.contextmanager
def served_everywhere():
    """The kernels also take the CPU, and float32, whose errors hide nothing. Autocast acts as on a GPU."""
    before = fused.DEVICES, fused.PRODUCT_DTYPES
    fused.DEVICES, fused.PRODUCT_DTYPES = ("cpu", "cuda"), (*fused.PRODUCT_DTYPES, torch.float32)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("layer_norm", _in_float32(torch.layer_norm), "AutocastCPU")
        library.impl("pow.Tensor_Scalar", _in_float32(torch.pow), "AutocastCPU")
        try:
            yield
        finally:
            fused.DEVICES, fused.PRODUCT_DTYPES = before
