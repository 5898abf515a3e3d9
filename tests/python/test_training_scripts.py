import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def python(*arguments, **variables):
    environment = {
        **os.environ,
        **variables,
        "PYTHONPATH": os.pathsep.join(sys.path),
        "GLOO_SOCKET_IFNAME": "lo",
    }
    return subprocess.run(
        [sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True, timeout=600
    )


def test_the_example_trains_alike_with_and_without_the_patch():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    example = (
        "examples/finetune.py --device cpu --model convnextv2_atto --size 32 --batch 2 --steps 2 --warm-up 1"
    )
    done = python(*launcher.split(), *example.split())
    assert done.returncode == 0, done.stderr
    assert "patched 12 of 12" in done.stdout
    original, patched = map(float, re.findall(r"loss ([\d.]+), \d+ images/s", done.stdout))
    assert patched == pytest.approx(original, rel=1e-3)


def test_the_masked_autoencoder_learns_on_the_kernels():
    done = python("examples/fcmae.py", "--device=cpu", "--width=8", "--batch=16", "--steps=20")
    assert done.returncode == 0, done.stderr
    assert "FallbackWarning" not in done.stderr
    first, last = map(float, re.findall(r"loss ([\d.]+)", done.stdout))
    assert last < 0.7 * first


def test_the_benchmark_reports_each_run(tmp_path):
    file = tmp_path / "results.json"
    done = python(
        "benchmarks/convnext_training.py",
        "toy",
        "--device=cpu",
        "--no-compile",
        "--seconds=0",
        f"--json={file}",
    )
    assert done.returncode == 0, done.stderr
    results = json.loads(file.read_text())["results"]
    runs = [("toy-model", "eager"), ("toy-model", "patched"), ("toy-block", "patched")]
    assert [(result["case"], result["mode"]) for result in results] == runs
    assert all(f"{result['ms']:.3f}" in done.stdout for result in results)


def test_the_table_can_take_its_peer_from_an_earlier_run(tmp_path):
    earlier, file = tmp_path / "earlier.json", tmp_path / "results.json"
    peer = {"case": "toy-inference", "mode": "compiled", "ms": 1000.0, "gpu_ms": None, "peak_mib": None}
    earlier.write_text(json.dumps({"device": "CPU", "results": [peer]}))
    arguments = "toy-inference --device=cpu --seconds=0 --modes compiled patched"
    done = python(
        "benchmarks/convnext_training.py", *arguments.split(), f"--peer={earlier}", f"--json={file}"
    )
    assert done.returncode == 0, done.stderr
    (result,) = json.loads(file.read_text())["results"]
    ours = f"{result['ms']:.2f} ms ({1000 / result['ms']:.2f}×)"
    assert done.stdout.splitlines()[-1] == f"| toy-inference | 2 | 1000.00 ms | {ours} | - |"


def test_the_breakdown_lists_each_variants_steps_and_errors():
    done = python("benchmarks/convnext_training.py", "toy-block", "toy-stem", "--breakdown", "--device=cpu")
    assert done.returncode == 0, done.stderr
    assert re.search(r"toy-block, blas: [\d.]+ µs\n +forward +[\d.]+ +ConvNeXtBlock", done.stdout)
    assert re.search(r"backward +[\d.]+ .*ConvNeXtBlockBackward", done.stdout)
    assert "amax" not in done.stdout
    errors = [float(error) for error in re.findall(r"\d\.\de-\d\d", done.stdout)]
    assert len(errors) == 2 * (4 + 3)  # a stem has no dx
    assert max(errors) < 1e-4


def test_a_patched_model_follows_the_loss_curve():
    arguments = "--device=cpu --model=test_convnext --size=32 --batch=16 --steps=12 --window=6"
    done = python("benchmarks/convnext_loss_curves.py", *arguments.split())
    assert done.returncode == 0, done.stdout + done.stderr
    gap, spread = map(float, re.findall(r"by (\S+)", done.stdout.splitlines()[-2]))
    assert gap < spread / 100


def test_the_sweep_names_the_points_at_which_a_patched_block_loses():
    arguments = "sweep --device=cpu --forms V2 --widths 384 --batches 1 2 --seconds=0"
    done = python("benchmarks/convnext_uses.py", *arguments.split())
    assert done.returncode == 0, done.stderr
    rows = re.findall(r"\| V2 384×14×14 \| (\d) \| ([\d.]+) / ([\d.]+) \|", done.stdout)
    assert [batch for batch, _, _ in rows] == ["1", "2"]
    for batch, *gains in rows:
        for way, gain in zip(("training", "inference"), gains, strict=True):
            is_named = f"batch {batch}, float32 {way}" in done.stdout.splitlines()[-1]
            assert gain == "0.95" or is_named == (float(gain) < 0.95)


def test_only_the_tf32_cases_allow_tf32():
    script = """
import sys; sys.path.insert(0, "benchmarks")
import torch, training_cases, training_worker
for name in ("128x56x56-tf32", "128x56x56-fp32"):
    (case,) = training_cases.select(name)
    training_worker.Run(case, "eager", torch.device("cpu"))
    print(case.autocast, torch.get_float32_matmul_precision())
"""
    done = python("-c", script)
    assert done.stdout.splitlines() == ["False high", "False highest"], done.stderr


@pytest.mark.parametrize(
    "script",
    [
        "benchmarks/convnext_training.py toy --no-compile",
        "benchmarks/convnext_loss_curves.py",
        "benchmarks/convnext_uses.py",
        "examples/finetune.py",
    ],
)
def test_a_missing_gpu_is_bad_usage(script):
    done = python(*script.split(), "--device=cuda", CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 2
    assert "PyTorch sees no GPU" in done.stderr


def test_the_benchmark_names_an_unknown_case():
    done = python("benchmarks/convnext_training.py", "resnet")
    assert done.returncode == 2
    assert "no case or group is called 'resnet'" in done.stderr
