"""Fine-tunes a timm ConvNeXt on scikit-learn's digits, without and then with nearlight.patch.

torchrun --standalone --nproc-per-node gpu examples/finetune.py --pretrained
"""

import argparse
import gc
import os
import time
from typing import Any

import timm
import torch
from sklearn.datasets import load_digits  # type: ignore[import-untyped]
from torch import distributed

import nearlight


def train(options: argparse.Namespace, device: torch.device, *, patch: bool) -> str:
    on_gpu = device.type == "cuda"
    gc.collect()  # or what is left of the run before would count in this one's peak
    torch.manual_seed(0)
    model: Any = timm.create_model(options.model, options.pretrained, num_classes=10, drop_path_rate=0.1)
    model = model.to(device, memory_format=torch.channels_last)
    if patch:
        report = nearlight.patch(model)  # the one line
        say(str(report))
    model = torch.nn.parallel.DistributedDataParallel(model)
    optimiser = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

    digits = load_digits()
    images = torch.tensor(digits.images / 8 - 1, dtype=torch.float32, device=device)[:, None]
    labels = torch.tensor(digits.target, device=device)
    torch.manual_seed(distributed.get_rank())
    batches = torch.randint(len(labels), (options.warm_up + options.steps, options.batch)).to(device)

    def step(batch: torch.Tensor) -> torch.Tensor:
        x = torch.nn.functional.interpolate(images[batch], options.size, mode="bilinear")
        x = x.expand(-1, 3, -1, -1).contiguous(memory_format=torch.channels_last)
        with torch.autocast(device.type, torch.bfloat16, enabled=on_gpu):
            loss = torch.nn.functional.cross_entropy(model(x), labels[batch])
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        return loss.detach()

    for batch in batches[: options.warm_up]:
        step(batch).item()
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    losses = [step(batch) for batch in batches[options.warm_up :]]
    loss = torch.stack(losses[-10:]).mean().item()  # waits for the GPU
    speed = options.steps * options.batch * distributed.get_world_size() / (time.perf_counter() - start)
    memory = f", peak {torch.cuda.max_memory_allocated() / 2**20:.0f} MiB" if on_gpu else ""
    return f"loss {loss:.4f}, {speed:.0f} images/s{memory}"


def say(text: str) -> None:
    if distributed.get_rank() == 0:
        print(text, flush=True)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, but is {text}")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="convnextv2_tiny")
    parser.add_argument(
        "--pretrained", action="store_true", help="download weights instead of starting afresh"
    )
    parser.add_argument("--batch", type=positive, default=64, help="images a process")
    parser.add_argument("--size", type=positive, default=224)
    parser.add_argument("--steps", type=positive, default=50)
    parser.add_argument("--warm-up", type=positive, default=3, help="steps before the clock starts")
    parser.add_argument(
        "--device", choices=("cuda", "cpu"), default="cuda" if torch.cuda.is_available() else "cpu"
    )
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU")
    if "LOCAL_RANK" not in os.environ:
        parser.error("start it with torchrun --standalone")

    device = torch.device(options.device)
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    say(f"original: {train(options, device, patch=False)}")
    say(f"patched:  {train(options, device, patch=True)}")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
