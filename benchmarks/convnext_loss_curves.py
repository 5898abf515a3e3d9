"""Trains a timm ConvNeXt from two seeds, without and with nearlight.patch, and compares the loss curves.

It exits with 1 unless every run learns, and the patch moves a curve less than the seed does. The data are
scikit-learn's digits, shifted at random, which need no download. On a GPU it trains under bf16 autocast.
"""

import argparse
import math
import sys
import warnings
from typing import Any

import timm
import torch
from sklearn.datasets import load_digits  # type: ignore[import-untyped]

import nearlight
from nearlight._block.calls import force_gpu_variant

SEEDS = (0, 1)
LEARNING_RATE = 2e-4
WARM_UP = 0.1  # of the steps
MOST_SHIFT = 0.2  # of half the image


def train(options: argparse.Namespace, seed: int, *, patch: bool) -> torch.Tensor:
    """The mean loss of each window of steps. The seed decides the weights, the batches and drop path."""
    device = torch.device(options.device)
    torch.manual_seed(seed)
    model: Any = timm.create_model(options.model, options.pretrained, num_classes=10, drop_path_rate=0.1)
    model = model.to(device, memory_format=torch.channels_last)
    if patch:
        report = nearlight.patch(model)
        if not report.patched or report.skipped or report.skipped_downsampling:
            sys.exit(f"{options.model} is not wholly patched: {report}")
    optimiser = torch.optim.AdamW(model.parameters(), LEARNING_RATE, weight_decay=0.05, fused=True)

    def rate(step: int) -> float:
        return min((step + 1) / (WARM_UP * options.steps), (1 + math.cos(math.pi * step / options.steps)) / 2)

    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, rate)
    digits = load_digits()
    images = torch.tensor(digits.images / 16, dtype=torch.float32, device=device)[:, None]
    labels = torch.tensor(digits.target, device=device)
    batches = torch.randint(len(labels), (options.steps, options.batch)).to(device)
    shifts = MOST_SHIFT * (2 * torch.rand(options.steps, options.batch, 1, 1, 2).to(device) - 1)
    axis = torch.linspace(-1, 1, options.size, device=device)
    grid = torch.stack(torch.meshgrid(axis, axis, indexing="xy"), -1)

    losses = []
    for batch, shift in zip(batches, shifts, strict=True):
        x = 2 * torch.nn.functional.grid_sample(images[batch], grid + shift, align_corners=False) - 1
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            logits = model(x.expand(-1, 3, -1, -1).contiguous(memory_format=torch.channels_last))
        loss = torch.nn.functional.cross_entropy(logits.float(), labels[batch], label_smoothing=0.1)
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
        losses.append(loss.detach())
    return torch.stack(losses).view(-1, options.window).mean(1).cpu()


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="convnextv2_tiny")
    parser.add_argument("--pretrained", action="store_true", help="fine-tune the model's published weights")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--window", type=int, default=25, help="steps that make one point of a curve")
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--variant", help="force one of the library's GPU variants")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU")
    if options.batch < 1 or options.size < 32:
        parser.error("--batch must be at least 1, and --size at least 32")
    if options.window < 1 or options.steps % options.window or options.steps < 2 * options.window:
        parser.error("--steps must be two or more whole times --window")
    return options


def main() -> int:
    options = parse_options()
    warnings.simplefilter("error", nearlight.FallbackWarning)
    force_gpu_variant(options.variant)
    eager, patched = (torch.stack([train(options, seed, patch=on) for seed in SEEDS]) for on in (False, True))
    names = [f"{mode}, seed {seed}" for mode in ("eager", "patched") for seed in SEEDS]
    curves = torch.cat([eager, patched])
    print(f"{'step':>5}" + "".join(f"{name:>17}" for name in names))
    for index, losses in enumerate(curves.T.tolist(), 1):
        print(f"{index * options.window:>5}" + "".join(f"{loss:>17.4f}" for loss in losses))

    gap, spread = (float(change.square().mean().sqrt()) for change in (patched - eager, eager[0] - eager[1]))
    print(f"In root mean square, the patch moves the loss by {gap:.2e} and the seed by {spread:.2e}")
    if not (curves[:, -1] < curves[:, 0]).all():
        print("FAILED: a run's loss did not fall")
        return 1
    print("passed" if gap <= spread else "FAILED: the patch matters more than the seed")
    return 0 if gap <= spread else 1


if __name__ == "__main__":
    sys.exit(main())
