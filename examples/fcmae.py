"""Pre-trains a small ConvNeXt V2 as a masked autoencoder (FCMAE), on scikit-learn's digits.

    python examples/fcmae.py --steps 300

The encoder sees 6 of each image's 16 patches, and its blocks multiply only those tokens.
"""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import nn

from nearlight.nn import ConvNeXtV2Block, Mask

PATCH, PATCHES, VISIBLE = 8, 4, 6  # pixels along a patch, patches along an image, and patches kept


class Stage(nn.Module):
    """Halves the images, which mixes no two patches, and runs its blocks on the visible tokens."""

    def __init__(self, inputs: int, channels: int) -> None:
        super().__init__()
        self.down = nn.Conv2d(inputs, channels, 2, stride=2)
        self.blocks = nn.ModuleList(ConvNeXtV2Block(channels) for _ in range(2))

    def forward(self, x: torch.Tensor, patches: Mask) -> torch.Tensor:
        x = self.down(x)
        mask = patches.resized(x.shape[2], x.shape[3])
        tokens = mask.pack(x)
        for block in self.blocks:
            tokens = block(tokens, mask)
        return mask.unpack(tokens)


class Autoencoder(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.stages = nn.ModuleList([Stage(1, width), Stage(width, 2 * width), Stage(2 * width, 4 * width)])
        self.mask_token = nn.Parameter(torch.zeros(4 * width, 1, 1))
        self.decoder = nn.Sequential(ConvNeXtV2Block(4 * width), nn.Conv2d(4 * width, PATCH**2, 1))

    def forward(self, images: torch.Tensor, patches: Mask) -> torch.Tensor:
        """The mean squared error of the hidden patches."""
        x, visible = images, patches.visible
        for stage in self.stages:
            x = stage(x, patches)
        guesses = self.decoder(torch.where(visible[:, None], x, self.mask_token))
        errors: torch.Tensor = (guesses - nn.functional.pixel_unshuffle(images, PATCH)).square().mean(1)
        return errors[~visible].mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--batch", type=int, default=128)
    parser.add_argument("--width", type=int, default=32, help="the first stage's channels")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    device = torch.device(options.device)

    torch.manual_seed(0)
    digits = torch.tensor(load_digits().images, dtype=torch.float32, device=device)[:, None] / 8 - 1
    digits = nn.functional.interpolate(digits, size=PATCH * PATCHES, mode="bilinear")
    model = Autoencoder(options.width).to(device)
    optimiser = torch.optim.AdamW(model.parameters(), 2e-3)
    for step in range(1, options.steps + 1):
        images = digits[torch.randint(len(digits), (options.batch,), device=device)]
        patches = Mask.random(options.batch, PATCHES, PATCHES, kept=VISIBLE, device=device)
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            loss = model(images, patches)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        if step in (1, options.steps) or step % 50 == 0:
            print(f"step {step}: loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
