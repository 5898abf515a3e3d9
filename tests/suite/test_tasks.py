"""Every task in the suite, and its table."""

import json
import os
import re
import subprocess
import sys
import venv

import pytest
from built_command import COMMAND
from needed_device import require
from task_command import FOLDERS, INSTALLED, ROOT, SPECS, copy_of, nearlight

from nearlight import built_with_cuda


def script(path, *arguments):
    environment = os.environ | {"PYTHONPATH": str(ROOT / "python")}
    command = [sys.executable, ROOT / path, *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=environment, check=False)


def set_of(folders, place):
    for folder in folders:
        (place / folder.name).symlink_to(INSTALLED / folder)
    return place


def test_the_tasks_in_cpp_and_their_peers_pass_their_audit(tmp_path):
    """As one set, which imports PyTorch once."""
    done = nearlight("task", "check", set_of(FOLDERS, tmp_path))
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("the gate rejects zeros, the mean") == len(FOLDERS)
    assert "was not tried" not in done.stdout


def test_every_task_in_cpp_has_a_peer():
    assert [folder for folder in FOLDERS if not list((INSTALLED / folder).glob("peer_*.py"))] == []
    by_cub = {file.parent.name for file in INSTALLED.glob("*/*/peer_cub.cu")}
    assert by_cub == {"prefix-sum", "histogram", "radix-sort", "compaction", "run-length-encode"}


def test_without_pytorch_a_task_in_cpp_keeps_its_own_baseline_and_says_so(tmp_path, monkeypatch):
    venv.create(tmp_path / "bare")
    monkeypatch.setenv("NEARLIGHT_PYTHON", str(tmp_path / "bare/bin/python"))

    def message(*arguments):
        done = nearlight("bench", *arguments, "--case=1", "--json", tmp_path / "run.json", "--force")
        assert done.returncode == 0, done.stdout + done.stderr
        (case,) = json.loads((tmp_path / "run.json").read_text())["cases"]
        assert case["baseline"]["median_us"] > 0
        return case["message"] or ""

    missing = "the fastest baseline is the task's own; the peer {} gets no time: this needs PyTorch"
    assert message("batched-matmul").startswith(missing.format("bmm"))
    assert message("convnext-backward", "--peers").startswith(missing.format("eager"))
    assert message("convnext-backward") == message("batched-matmul", "--no-peers") == ""
    done = nearlight("task", "check", "batched-matmul")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "the peer bmm was not tried: this needs PyTorch" in done.stdout


@pytest.mark.parametrize(
    ("task", "peer", "case"),
    [
        ("varlen-pad", "compile", None),
        ("paged-kv-append", "compile", None),
        ("bit-pack", "compile", None),
        ("permute-shapes", "compile", 10),
        ("convnext-forward", "compile", 9),
        ("batched-svd", "gesvda", 2),
    ],
)
def test_a_spelling_that_is_only_for_cuda_passes_on_the_cpu(monkeypatch, task, peer, case):
    """The compiler would take minutes, so this checks what it is given."""
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    folder = next(one for one in FOLDERS if task in (one.name, f"{one.parent.name}-{one.name}"))
    options = [f"--case={case}"] if case else []
    done = nearlight(
        "eval", task, "--solution", INSTALLED / folder / f"peer_{peer}_cuda.py", "--no-peers", *options
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_every_spec_is_installed():
    assert len(SPECS) == sum(file.read_text().count("\n@task(") for file in ROOT.glob("tasks/*/*.py")) > 0


@pytest.mark.audit
@pytest.mark.parametrize("family", sorted({folder.parent.name for folder in SPECS}))
def test_the_tasks_in_python_pass_their_audit(tmp_path, family):
    folders = [folder for folder in SPECS if folder.parent.name == family]
    done = nearlight("task", "check", set_of(folders, tmp_path))
    assert done.returncode == 0, done.stdout + done.stderr
    assert len(re.findall(r"the gate rejects zeros, .* mutants?\n", done.stdout)) == len(folders)
    assert "was not tried" not in done.stdout


def test_every_task_has_regimes():
    contracts = {folder: (INSTALLED / folder / "task.toml").read_text() for folder in FOLDERS + SPECS}
    assert [folder for folder, text in contracts.items() if not re.search(r'\nregimes = \[\s*"', text)] == []


def test_a_gather_is_credited_with_each_row_that_it_reads_once():
    shown = nearlight("task", "show", "row-gather").stdout
    cases = re.findall(r"V=(\d+) D=(\d+) N=(\d+) +([\d.]+) +timed", shown)
    assert cases
    for rows, width, picks, megabytes in (map(float, case) for case in cases):
        met = rows * (1 - (1 - 1 / rows) ** picks)
        assert 0.98 < 1e6 * megabytes / (2 * width * (picks + met) + 4 * picks) < 1.0005  # of four digits


def test_the_audit_finds_more_credited_bytes_than_the_tensors_hold(tmp_path):
    task = copy_of("layout/transpose", tmp_path / "mine", ('"2 * 2*M*N"', '"3 * 2*M*N"'))
    assert "but its tensors hold only" in nearlight("task", "check", task).stdout


@pytest.mark.skipif(not built_with_cuda(), reason="Nearlight was built without CUDA")
def test_every_solution_is_there_for_the_gpu():
    names = {"solution.so", "solution.cuda.so", "solution.cpp", "solution.cu"}
    for folder in FOLDERS:
        assert names & {file.name for file in (INSTALLED / folder).iterdir()}, folder
        assert not (INSTALLED / folder / "inputs.cpp").exists() or (INSTALLED / folder / "inputs.cu").exists()


def test_a_record_of_a_small_task_is_nearlights_own(tmp_path):
    done = nearlight("bench", "roll", "--device=cpu", "--record", f"{tmp_path}/")
    assert done.returncode == 0, done.stdout + done.stderr
    (file,) = tmp_path.glob("*.json")
    record = json.loads(file.read_text())
    noted = (INSTALLED / "layout/roll/computation.sha256").read_text().strip()
    assert record["operation"]["spec"]["reference"]["artifact"]["digest"] == f"sha256:{noted}"
    assert record["implementation"]["spec"]["licensing"] == {"declared": "Apache-2.0"}


# One spec for each kind of gate, since each compiles its solution anew for every case.
@pytest.mark.parametrize(
    "group",
    [
        *sorted({folder.parent.name for folder in FOLDERS}),
        "adamw",
        "batched-cholesky",
        "graded-svd",
        "quantize-microscale",
    ],
)
def test_the_small_cases_pass_on_a_gpu(tmp_path, group):
    require("cuda")
    folders = [one for one in FOLDERS if one.parent.name == group] or [
        one for one in SPECS if one.name == group
    ]
    options = ("--device=cuda", "--coverage=quick", "--effort=scan")
    done = nearlight("bench", set_of(folders, tmp_path), *options, gpus=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_table_of_tasks_is_fresh():
    done = script("tools/generate_tasks.py", "--check", "--command", COMMAND)
    assert done.returncode == 0, done.stdout + done.stderr
