"""Modules for new models."""

import math
import numbers
import operator
from typing import Any

from nearlight._block.filters import LONGEST_FILTER, MOST_DILATION
from nearlight._block.fused import Fused, learn_if_possible, run_kernels
from nearlight._block.layouts import as_given, as_image, as_result
from nearlight._block.masks import Mask
from nearlight._block.recipe import ATTRIBUTE
from nearlight._block.recognition import WIDTHS, is_eps, is_width
from nearlight._torch import torch

__all__ = ["ConvNeXtBlock1d", "ConvNeXtV2Block", "Mask"]


class _GlobalResponseNorm(torch.nn.Module):
    axes: tuple[int, ...] = (1, 2)

    def __init__(self, channels: int, eps: float, **placement: Any) -> None:
        super().__init__()
        shape = (1,) * (1 + len(self.axes)) + (channels,)
        self.eps = eps
        self.gamma = torch.nn.Parameter(torch.zeros(shape, **placement))
        self.beta = torch.nn.Parameter(torch.zeros(shape, **placement))

    def reset_parameters(self) -> None:
        torch.nn.init.zeros_(self.gamma)
        torch.nn.init.zeros_(self.beta)

    def forward(self, x: torch.Tensor) -> Any:
        norm = torch.linalg.vector_norm(x, dim=self.axes, keepdim=True)
        return x + self.beta + self.gamma * (x * (norm / (norm.mean(-1, keepdim=True) + self.eps)))


class _GlobalResponseNorm1d(_GlobalResponseNorm):
    axes = (1,)


class _DropPath(torch.nn.Module):
    def __init__(self, drop_prob: float) -> None:
        super().__init__()
        self.drop_prob = drop_prob

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.drop_prob == 0 or not self.training:
            return x
        keep = 1 - self.drop_prob
        return x * (x.new_empty((x.shape[0],) + (1,) * (x.dim() - 1)).bernoulli_(keep) / (keep or 1))

    def extra_repr(self) -> str:
        return f"drop_prob={self.drop_prob}"


class _PlainBlock(torch.nn.Module):
    """What runs where the kernels do not: in float64, under a hook, or for export."""

    def forward(self: Any, x: torch.Tensor) -> Any:
        return self._after_filter(x, self.dwconv(x))

    def _after_filter(self: Any, x: torch.Tensor, filtered: torch.Tensor) -> Any:
        hidden = self.act(self.pwconv1(self.norm(filtered.permute(0, 2, 3, 1))))
        return x + self.drop_path(self.pwconv2(self.grn(hidden)).permute(0, 3, 1, 2))


class _PlainBlock1d(torch.nn.Module):
    def forward(self: Any, x: torch.Tensor) -> Any:
        frames = x.transpose(1, 2) if self.channels_last else x
        if self.zeros != (0, 0):
            frames = torch.nn.functional.pad(frames, self.zeros)
        hidden = self.act(self.pwconv1(self.norm(self.dwconv(frames).transpose(1, 2))))
        branch = self.pwconv2(self.grn(hidden))
        if self.gamma is not None:
            branch = self.gamma * branch
        return x + self.drop_path(branch if self.channels_last else branch.transpose(1, 2))


def _check(owner: str, *options: tuple[str, Any, bool, str]) -> None:
    for name, value, is_right, expected in options:
        if not is_right:
            raise ValueError(f"{owner}: {name} must be {expected}, but is {value!r}")


def _checked_hidden(
    owner: str, channels: int, hidden: int | None, drop_path: float, gelu: str, eps: float
) -> int:
    """Checks the options that all blocks have, and returns the number of hidden channels."""
    hidden = 4 * channels if hidden is None and is_width(channels) else hidden or 0
    _check(
        owner,
        ("channels", channels, is_width(channels), WIDTHS),
        ("hidden_channels", hidden, is_width(hidden), WIDTHS),
        ("drop_path", drop_path, isinstance(drop_path, numbers.Real) and 0 <= drop_path <= 1, "from 0 to 1"),
        ("gelu", gelu, gelu in ("erf", "tanh"), "'erf' or 'tanh'"),
        ("eps", eps, is_eps(eps), "positive and within float32's range"),
    )
    return hidden


def _count(name: str, value: Any, most: int) -> tuple[str, Any, bool, str]:
    return name, value, type(value) is int and 1 <= value <= most, f"an integer from 1 to {most}"


class _NeedsNoPatch(Fused):
    def __setattr__(self: Any, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        # A subclass that adds or swaps a layer should not have to call `patch`. DataParallel's replicas
        # get their layers before their parameters, and keep the original's recipe.
        if isinstance(value, torch.nn.Module) and ATTRIBUTE in vars(self) and "_is_replica" not in vars(self):
            learn_if_possible(self)

    def forward(self, x: torch.Tensor) -> Any:
        y = run_kernels(self, (x,), {})
        return super().forward(x) if y is None else y  # type: ignore[misc]


class ConvNeXtV2Block(_NeedsNoPatch, _PlainBlock):
    """A ConvNeXt V2 block on Nearlight's kernels, from [B, C, H, W] to the same shape and memory format.

    Its parameters have the names and shapes of those in Meta's `Block`, and PyTorch's default initialisation.

    Args:
        channels: C, a multiple of 8.
        hidden_channels: K, a multiple of 8; 4·C by default.
        drop_path: the probability that a sample skips the branch in training.
        gelu: "erf" or "tanh".
        eps: of both LayerNorm and GRN.
    """

    def __init__(
        self,
        channels: int,
        *,
        hidden_channels: int | None = None,
        drop_path: float = 0.0,
        gelu: str = "erf",
        eps: float = 1e-6,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        hidden = _checked_hidden("ConvNeXtV2Block", channels, hidden_channels, drop_path, gelu, eps)
        placement: dict[str, Any] = {"device": device, "dtype": dtype}
        self.dwconv = torch.nn.Conv2d(channels, channels, 7, padding=3, groups=channels, **placement)
        self.norm = torch.nn.LayerNorm(channels, eps, **placement)
        self.pwconv1 = torch.nn.Linear(channels, hidden, **placement)
        self.act = torch.nn.GELU("tanh" if gelu == "tanh" else "none")
        self.grn = _GlobalResponseNorm(hidden, eps, **placement)
        self.pwconv2 = torch.nn.Linear(hidden, channels, **placement)
        self.drop_path = _DropPath(drop_path) if drop_path > 0 else torch.nn.Identity()
        learn_if_possible(self)

    def forward(self, x: torch.Tensor, mask: Mask | torch.Tensor | None = None) -> Any:
        """With a mask, hidden pixels count as zero, come out as zero, and take no part in the products.

        Args:
            x: [B, C, H, W]; or with a mask, the [B, N, C] from its `pack`, and then the result is packed too.
            mask: a `Mask`, or the tensor to make one of. H and W may be multiples of its size.
        """
        if isinstance(mask, torch.fx.Proxy):  # which stands for the default too
            torch._assert(operator.eq(mask, None), "ConvNeXtV2Block: a graph from torch.fx takes no mask")
            mask = None
        if mask is None:
            return super().forward(x)
        mask = mask if isinstance(mask, Mask) else Mask(mask)
        if x.dim() != 4:
            mask.check_tokens(x)
            return self._on_tokens(x, mask)
        mask = mask.resized(x.shape[2], x.shape[3])
        return as_result(mask.unpack(self._on_tokens(mask.pack(x), mask)))

    def _on_tokens(self, tokens: torch.Tensor, mask: Mask) -> Any:
        y = run_kernels(self, (tokens,), {}, mask.pixel_tokens)
        if y is not None:
            return y
        filtered = mask.pack(self.dwconv(mask.unpack(tokens)))
        y = self._after_filter(as_image(tokens, "bwc"), as_image(filtered, "bwc"))
        return as_result(as_given(y, "bwc"))


class ConvNeXtBlock1d(_NeedsNoPatch, _PlainBlock1d):
    """A one-dimensional ConvNeXt block on Nearlight's kernels, from [B, C, T] to the same shape.

    Its parameters have the names and shapes of those in Vocos's block or, with `grn`, in F5-TTS's.

    Args:
        channels: C, a multiple of 8.
        hidden_channels: K, a multiple of 8; 4·C by default.
        kernel_size: the depthwise filter's taps, from 1 to 9.
        dilation: the frames from one tap to the next.
        causal: whether the filter reads no later frame. It is centred otherwise.
        layer_scale: the layer scale's first value, or None for a block without one.
        grn: whether it has GRN over time, which looks at all frames.
        channels_last: whether the input and the output are [B, T, C].
        drop_path: the probability that a sample skips the branch in training.
        gelu: "erf" or "tanh".
        eps: of both LayerNorm and GRN.
    """

    def __init__(
        self,
        channels: int,
        *,
        hidden_channels: int | None = None,
        kernel_size: int = 7,
        dilation: int = 1,
        causal: bool = False,
        layer_scale: float | None = 1e-6,
        grn: bool = False,
        channels_last: bool = False,
        drop_path: float = 0.0,
        gelu: str = "erf",
        eps: float = 1e-6,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        hidden = _checked_hidden("ConvNeXtBlock1d", channels, hidden_channels, drop_path, gelu, eps)
        is_scale = layer_scale is None or (
            isinstance(layer_scale, numbers.Real) and math.isfinite(layer_scale)
        )
        _check(
            "ConvNeXtBlock1d",
            _count("kernel_size", kernel_size, LONGEST_FILTER),
            _count("dilation", dilation, MOST_DILATION),
            ("layer_scale", layer_scale, is_scale, "a finite number or None"),
            ("grn", grn, not (grn and causal), "False in a causal block, since GRN looks at all frames"),
        )
        placement: dict[str, Any] = {"device": device, "dtype": dtype}
        span = (kernel_size - 1) * dilation
        each_side = 0 if causal else span // 2
        self.channels_last = channels_last
        self.zeros = (span, 0) if causal else (0, span % 2)  # those that the convolution does not add
        self.dwconv = torch.nn.Conv1d(
            channels,
            channels,
            kernel_size,
            padding=each_side,
            dilation=dilation,
            groups=channels,
            **placement,
        )
        self.norm = torch.nn.LayerNorm(channels, eps, **placement)
        self.pwconv1 = torch.nn.Linear(channels, hidden, **placement)
        self.act = torch.nn.GELU("tanh" if gelu == "tanh" else "none")
        self.grn = _GlobalResponseNorm1d(hidden, eps, **placement) if grn else torch.nn.Identity()
        self.pwconv2 = torch.nn.Linear(hidden, channels, **placement)
        self.gamma = None
        if layer_scale is not None:
            self.gamma = torch.nn.Parameter(torch.full((channels,), float(layer_scale), **placement))
        self.drop_path = _DropPath(drop_path) if drop_path > 0 else torch.nn.Identity()
        learn_if_possible(self)
