"""The visible pixels of masked images, and the packing of those into tokens."""

from nearlight._torch import torch


def _rows(pixels: torch.Tensor, sample_pixels: int) -> torch.Tensor:
    return (pixels + sample_pixels * torch.arange(pixels.shape[0], device=pixels.device)[:, None]).flatten()


def pack(image: torch.Tensor, pixels: torch.Tensor) -> torch.Tensor:
    """From [B, C, H, W] to [B, N, C]. `pixels` is [B, N], and counts through a sample's H·W."""
    _, c, h, w = image.shape
    return (
        image.permute(0, 2, 3, 1).reshape(-1, c).index_select(0, _rows(pixels, h * w)).view(*pixels.shape, c)
    )


def unpack(tokens: torch.Tensor, pixels: torch.Tensor, h: int, w: int) -> torch.Tensor:
    b, _, c = tokens.shape
    rows = tokens.new_zeros(b * h * w, c).index_copy_(0, _rows(pixels, h * w), tokens.reshape(-1, c))
    return rows.view(b, h, w, c).permute(0, 3, 1, 2)


def pixels_of(pixel_tokens: torch.Tensor, count: int) -> torch.Tensor:
    """Inverts a map that gives each pixel its token, or -1."""
    order = pixel_tokens.flatten(1).argsort(1)
    return order[:, order.shape[1] - count :]


class Mask:
    """Which pixels of a batch of images are visible. Every sample must keep the same number.

    Making one waits for the GPU, to count them. Its methods do not, nor does `Mask.random`.

    Args:
        visible: bool [B, H, W], True where a pixel is visible.
    """

    __module__ = "nearlight.nn"

    def __init__(self, visible: torch.Tensor) -> None:
        if not isinstance(visible, torch.Tensor) or visible.dtype != torch.bool:
            given = visible.dtype if isinstance(visible, torch.Tensor) else type(visible).__name__
            raise TypeError(f"Mask: visible must be a tensor of bool, True where visible, but is {given}")
        if visible.dim() != 3 or 0 in visible.shape[1:]:
            raise ValueError(f"Mask: visible must have shape [B, H, W], but has {list(visible.shape)}")
        counts = visible.sum((1, 2)).tolist() or [0]
        if min(counts) != max(counts):
            raise ValueError(
                f"Mask: every sample must keep as many pixels, but they keep {min(counts)} to {max(counts)}"
            )
        self._index(visible, counts[0])

    @staticmethod
    def random(
        batch: int, height: int, width: int, *, kept: int, device: torch.device | str | None = None
    ) -> "Mask":
        """Each sample keeps `kept` pixels, drawn evenly from PyTorch's random numbers on `device`."""
        for name, value, least in (("batch", batch, 0), ("height", height, 1), ("width", width, 1)):
            if type(value) is not int or value < least:
                raise ValueError(f"Mask: {name} must be an integer of at least {least}, but is {value!r}")
        if type(kept) is not int or not 0 <= kept <= height * width:
            raise ValueError(f"Mask: kept must be an integer from 0 to {height * width}, but is {kept!r}")
        ranks = torch.rand(batch, height * width, device=device).argsort(1)
        return _CountedMask((ranks < kept).view(batch, height, width), kept)

    @property
    def visible(self) -> torch.Tensor:
        """bool [B, H, W]."""
        return self.pixel_tokens >= 0

    def _index(self, visible: torch.Tensor, count: int) -> None:
        tokens = visible.flatten(1).cumsum(1, dtype=torch.int32).view(visible.shape) - 1
        self.pixel_tokens = tokens.masked_fill(~visible, -1)
        self.pixels = pixels_of(self.pixel_tokens, count)

    def resized(self, height: int, width: int) -> "Mask":
        """The same patches, on images that are a whole multiple of its size."""
        b, h, w = self.pixel_tokens.shape
        if height == h and width == w:
            return self
        if height % h or width % w or min(height, width) < 1:
            raise ValueError(f"Mask: {height}×{width} pixels are no multiple of its {h}×{w}")
        down, across = height // h, width // w
        visible = self.visible[:, :, None, :, None].expand(-1, h, down, w, across).reshape(b, height, width)
        return _CountedMask(visible, self.pixels.shape[1] * down * across)

    def pack(self, images: torch.Tensor) -> torch.Tensor:
        """The visible pixels of [B, C, H, W], as [B, N, C]."""
        b, h, w = self.pixel_tokens.shape
        if images.dim() != 4 or (images.shape[0], *images.shape[2:]) != (b, h, w):
            raise ValueError(
                f"Mask: images must have shape [{b}, C, {h}, {w}], but have {list(images.shape)}"
            )
        return pack(images, self.pixels)

    def unpack(self, tokens: torch.Tensor) -> torch.Tensor:
        """From [B, N, C] to [B, C, H, W] in `channels_last`, with zeros at the hidden pixels."""
        self.check_tokens(tokens)
        return unpack(tokens, self.pixels, *self.pixel_tokens.shape[1:])

    def check_tokens(self, tokens: torch.Tensor) -> None:
        b, n = self.pixels.shape
        if tokens.dim() != 3 or tokens.shape[:2] != (b, n):
            raise ValueError(f"Mask: tokens must have shape [{b}, {n}, C], but have {list(tokens.shape)}")


class _CountedMask(Mask):
    """Its count is known, so making it does not wait."""

    def __init__(self, visible: torch.Tensor, count: int) -> None:
        self._index(visible, count)
