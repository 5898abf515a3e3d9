"""Filters that keep channels apart, and the correlation of two maps."""

import torch
import torch.nn.functional as F
from torch import Tensor

from nearlight.spec import bf16, f16, f32, task

DEPTHWISE = [  # ConvNeXt-T; RepLKNet-31B; one image in ConvNeXt-T
    {"B": 256, "H": 56, "W": 56, "C": 96, "R": 7},
    {"B": 64, "H": 56, "W": 56, "C": 128, "R": 31},
    {"B": 1, "H": 14, "W": 14, "C": 384, "R": 7},
]
MAPS = [{"B": 2, "H": 9, "W": 19, "C": 37, "R": 7}, {"B": 1, "H": 2, "W": 37, "C": 72, "R": 5}]
DEPTHWISE_FLOPS = "2*B*C*(R*H - R*R/4)*(R*W - R*R/4)"  # without the taps that fall on the padding


def library_depthwise(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    y = F.conv2d(x.movedim(3, 1), weight[:, None], bias, padding=weight.shape[-1] // 2, groups=len(weight))
    return y.movedim(1, 3).contiguous()


@task(
    inputs={"x": f16("B H W C"), "weight": f16("C R R", "weights(R * R)"), "bias": f16("C")},
    outputs={"y": f16("B H W C")},
    timed=DEPTHWISE,
    small=MAPS,
    flops=DEPTHWISE_FLOPS,
    peers=[library_depthwise],
)
def depthwise_conv(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Apply one large filter and a bias to each channel.

    R is odd.
    """
    y = F.conv2d(x.movedim(3, 1), weight[:, None], padding=weight.shape[-1] // 2, groups=len(weight))
    return y.movedim(1, 3).contiguous() + bias


def library_depthwise_gradient(x: Tensor, dy: Tensor, size: int) -> Tensor:
    channels = x.shape[-1]
    weight = x.new_empty(channels, 1, size, size)
    options = (None, (1, 1), (size // 2,) * 2, (1, 1), False, (0, 0), channels, (False, True, False))
    return torch.ops.aten.convolution_backward(dy.movedim(3, 1), x.movedim(3, 1), weight, *options)[1][:, 0]


def widened_depthwise_gradient(x: Tensor, dy: Tensor, size: int) -> Tensor:
    """For some shapes cuDNN's float16 kernel errs by more than the gate allows."""
    return library_depthwise_gradient(x.float(), dy.float(), size)


@task(
    inputs={"x": f16("B H W C"), "dy": f16("B H W C", "weights(B * H * W)"), "size": "R"},
    outputs={"dweight": f16("C R R")},
    timed=[DEPTHWISE[0], {"B": 256, "H": 14, "W": 14, "C": 672, "R": 5}],  # and EfficientNet-B0
    small=MAPS,
    flops=DEPTHWISE_FLOPS,
    peers=[widened_depthwise_gradient, library_depthwise_gradient],
)
def depthwise_weight_gradient(x: Tensor, dy: Tensor, size: int) -> Tensor:
    """Give the gradient of a depthwise convolution's filters.

    `size` is odd.
    """
    _, height, width, _ = x.shape
    reach = size // 2
    padded = F.pad(x, (0, 0, reach, reach, reach, reach))
    shifted = (padded[:, i : i + height, j : j + width] for i in range(size) for j in range(size))
    return torch.stack([(dy * one).sum((0, 1, 2)) for one in shifted], 1).unflatten(1, (size, size))


def direct_sums(x: Tensor, response: Tensor, skip: Tensor, gate: Tensor) -> Tensor:
    channels, length = response.shape
    y = F.conv1d(F.pad(x, (length - 1, 0)), response.flip(-1)[:, None], groups=channels)
    return gate * (y + skip[:, None] * x)


@task(
    inputs={
        "x": bf16("B D L"),
        "response": f32("D L", "weights(L)"),
        "skip": f32("D", "gaussian()"),
        "gate": bf16("B D L"),
    },
    outputs={"y": bf16("B D L")},
    timed=[{"B": 8, "D": 768, "L": 8192}, {"B": 1, "D": 256, "L": 32768}],  # M2-BERT; HyenaDNA
    small=[{"B": 3, "D": 37, "L": 67}, {"B": 1, "D": 9, "L": 512}],
    also=[direct_sums],
)
def fft_conv(x: Tensor, response: Tensor, skip: Tensor, gate: Tensor) -> Tensor:
    """Convolve each channel with a causal filter as long as the sequence, and gate the result.

    The convolution at t is the sum of `response[d, s] * x[b, d, t - s]` for s from 0 to t.
    """
    length = x.shape[-1]
    spectrum = torch.fft.rfft(x, 2 * length) * torch.fft.rfft(response, 2 * length)
    return gate * (torch.fft.irfft(spectrum)[..., :length] + skip[:, None] * x)


def library_upfirdn(x: Tensor, taps: Tensor, up: int, down: int) -> Tensor:
    return upfirdn(x, taps, up, down)


def scipy_upfirdn(x: Tensor, taps: Tensor, up: int, down: int) -> Tensor:
    from scipy.signal import convolve

    spread = x.new_zeros(*x.shape[:2], x.shape[2] * up, x.shape[3] * up)
    spread[..., ::up, ::up] = x
    first = len(taps) - 1 - (len(taps) + up - down) // 2
    full = torch.from_numpy(convolve(spread.double().numpy(), taps.double().numpy()[None, None]))
    return full[..., first::down, first::down][..., : spread.shape[2] // down, : spread.shape[3] // down]


@task(
    inputs={"x": f16("B C H W"), "taps": f16("R R", "weights(R * R)"), "up": "U", "down": "D"},
    outputs={"y": f16("B C H*U/D W*U/D")},
    timed=[  # StyleGAN2's generator and discriminator; one image's colours
        {"B": 8, "C": 64, "H": 256, "W": 256, "R": 4, "U": 2, "D": 1},
        {"B": 8, "C": 64, "H": 512, "W": 512, "R": 4, "U": 1, "D": 2},
        {"B": 1, "C": 3, "H": 512, "W": 512, "R": 4, "U": 2, "D": 1},
    ],
    small=[
        {"B": 2, "C": 3, "H": 7, "W": 19, "R": 4, "U": 2, "D": 1},
        {"B": 1, "C": 5, "H": 37, "W": 67, "R": 4, "U": 1, "D": 2},
        {"B": 3, "C": 1, "H": 13, "W": 23, "R": 7, "U": 3, "D": 2},
    ],
    peers=[library_upfirdn],
    also=[scipy_upfirdn],
)
def upfirdn(x: Tensor, taps: Tensor, up: int, down: int) -> Tensor:
    """Put zeros between the pixels, convolve with a small filter, and keep every few pixels.

    The filter need not be symmetric or separable.
    """
    batch, channels, height, width = x.shape
    spread = x.new_zeros(batch, channels, height * up, width * up)
    spread[..., ::up, ::up] = x
    before = (len(taps) + up - down) // 2
    after = len(taps) - down - before
    filters = taps.flip(0, 1).repeat(channels, 1, 1, 1)
    return F.conv2d(F.pad(spread, (before, after, before, after)), filters, stride=down, groups=channels)


def by_unfolding(first: Tensor, second: Tensor, reach: int) -> Tensor:
    windows = F.unfold(second, 2 * reach + 1, padding=reach).view(*first.shape[:2], -1, *first.shape[2:])
    return (first[:, :, None] * windows).mean(1).unflatten(1, (2 * reach + 1, -1))


@task(
    inputs={"first": f16("B C H W"), "second": f16("B C H W", "gaussian()"), "reach": "R"},
    outputs={"costs": f16("B 2*R+1 2*R+1 H W")},
    timed=[  # PWC-Net on Sintel
        {"B": 16, "C": 32, "H": 112, "W": 256, "R": 4},
        {"B": 1, "C": 96, "H": 28, "W": 64, "R": 4},
    ],
    small=[{"B": 2, "C": 11, "H": 7, "W": 19, "R": 4}, {"B": 1, "C": 37, "H": 5, "W": 67, "R": 1}],
    flops="2*B*C*((2*R + 1)*H - R*(R + 1))*((2*R + 1)*W - R*(R + 1))",
    also=[by_unfolding],
)
def cost_volume(first: Tensor, second: Tensor, reach: int) -> Tensor:
    """Correlate two feature maps at every displacement within a window.

    `costs[b, i, j, h, w]` pairs the pixel (h, w) of `first` with (h + i − reach, w + j − reach) of `second`.
    """
    _, _, height, width = first.shape
    shifted = F.pad(second, (reach, reach, reach, reach)).unfold(2, height, 1).unfold(3, width, 1)
    return torch.stack([(first[:, :, None] * row).mean(1) for row in shifted.unbind(2)], 1)
