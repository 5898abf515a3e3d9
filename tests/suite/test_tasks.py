"""Every task in the suite, its generated text, and the benchmark beside PyTorch."""

import importlib
import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from needed_device import require
from task_command import FOLDERS, INSTALLED, ROOT, nearlight

from nearlight import built_with_cuda


def script(path, *arguments):
    environment = os.environ | {"PYTHONPATH": str(ROOT / "python")}
    command = [sys.executable, ROOT / path, *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=environment, check=False)


@pytest.mark.parametrize("folder", FOLDERS, ids=str)
def test_a_task_passes_its_audit(folder):
    done = nearlight("task", "check", INSTALLED / folder)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "the gate rejects zeros, the mean" in done.stdout


@pytest.mark.skipif(not built_with_cuda(), reason="Nearlight was built without CUDA")
def test_every_solution_is_compiled_for_the_gpu():
    for folder in FOLDERS:
        assert any((INSTALLED / folder / name).exists() for name in ("solution.so", "solution.cuda.so")), (
            folder
        )


@pytest.mark.parametrize("family", sorted({folder.parent.name for folder in FOLDERS}))
def test_the_small_cases_pass_on_a_gpu(family):
    require("cuda")
    done = nearlight(
        "bench", INSTALLED / family, "--device=cuda", "--coverage=quick", "--effort=scan", gpus=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_pytorch_agrees_with_the_solutions(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    benchmark = importlib.import_module("suite")

    def run_once(call):
        call()
        return 1.0

    assert len(benchmark.BY_TASK) >= 26
    for task in map(benchmark.Task, benchmark.BY_TASK):
        for case in (case for case in task.cases if not case.timed):
            row = benchmark.run_case(task, case, torch.device("cpu"), run_once, None, False)
            assert row.pytorch_us
            assert not row.failures, row


def test_the_benchmark_writes_its_times(tmp_path):
    options = ("--device=cpu", "--small", "--warmup=0", "--calls=1", "--json", tmp_path / "times.json")
    done = script("benchmarks/suite.py", "histogram", *options)
    assert done.returncode == 0, done.stdout + done.stderr
    row = json.loads((tmp_path / "times.json").read_text())["rows"][0]
    assert (row["task"], row["credited_bytes"], list(row["pytorch_us"])) == (
        "histogram",
        7 + 1024,
        ["bincount"],
    )


def test_the_generated_text_is_fresh():
    done = script("tools/generate_tasks.py", "--check")
    assert done.returncode == 0, done.stdout + done.stderr
    for folder in FOLDERS:
        instruction = (ROOT / "tasks" / folder / "instruction.md").read_text()
        assert "ERR_NVGPUCTRPERM" in instruction
        assert "nsys" in instruction
        assert 'capabilities = ["SYS_ADMIN"]' in (ROOT / "tasks" / folder / "task.toml").read_text()


def test_a_change_to_the_shared_text_makes_tasks_stale(tmp_path):
    for folder in ("tasks/shared", "tasks/sort", "harness/suite/templates/new", "docs"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    with (tmp_path / "tasks/shared/instruction.md").open("a") as shared:
        shared.write("One more rule.\n")
    instruction = tmp_path / "tasks/sort/histogram/instruction.md"
    before = instruction.read_text()

    done = script("tools/generate_tasks.py", "--root", tmp_path, "--check")
    assert (done.returncode, instruction.read_text()) == (1, before)
    assert "stale tasks/sort/histogram/instruction.md" in done.stdout
    assert script("tools/generate_tasks.py", "--root", tmp_path).returncode == 0
    assert instruction.read_text() == before + "One more rule.\n"
    assert script("tools/generate_tasks.py", "--root", tmp_path, "--check").returncode == 0


def test_the_generator_keeps_what_a_task_says_for_itself(tmp_path):
    for folder in ("tasks/shared", "tasks/sort", "harness/suite/templates/new", "docs"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    contract = tmp_path / "tasks/sort/histogram/task.toml"
    text = contract.read_text().replace('["SYS_ADMIN"]', '[\n  "IPC_LOCK",\n  "SYS_ADMIN",\n]')
    text = text.replace('byte value occurs"', r'\"byte\" occurs" # not "word"')
    contract.write_text(text)
    assert script("tools/generate_tasks.py", "--root", tmp_path).returncode == 0
    assert contract.read_text() == text
    assert '| Count how often each "byte" occurs |' in (tmp_path / "docs/suite.md").read_text()

    contract.write_text(text.replace('"SYS_ADMIN",', ""))
    assert 'add "SYS_ADMIN"' in script("tools/generate_tasks.py", "--root", tmp_path).stderr
