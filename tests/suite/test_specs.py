"""Tasks that are written as one function: the writer, and what their gates refuse."""

import json
import os
import re
import runpy
import shutil
import subprocess
import sys

import pytest
import torch
from needed_device import require
from task_command import INSTALLED, ROOT, nearlight

from nearlight_child.draws import Draw

SCALE = '''import math

import torch

from nearlight.spec import f32, i32, task

ROOT = math.sqrt(2)


def doubled(x):
    return torch.add(x, x)


@task(inputs={"x": f32("N D/2"), "by": 0.5}, outputs={"y": f32("N D/2")}, timed=[], small=[{"N": 9, "D": 67}])
def scale_it(x, by):
    """Scale by a "number" \\\\ 😀.

    A promise.
    """
    return doubled(x) * by * ROOT
'''


def write_specs(folder, text, encoding="utf-8"):
    """With only the standard library, and without the native one."""
    (folder / "mine").mkdir(parents=True, exist_ok=True)
    (folder / "mine/tasks.py").write_bytes(text.encode(encoding))
    command = [sys.executable, "-S", "-m", "nearlight.spec", folder / "out", folder / "mine/tasks.py"]
    environment = os.environ | {"PYTHONPATH": str(ROOT / "python"), "NEARLIGHT_LIBRARY": "/absent"}
    return subprocess.run(command, capture_output=True, text=True, env=environment, check=False)


def test_a_function_becomes_a_task_that_passes_its_audit(tmp_path):
    assert write_specs(tmp_path, SCALE).stdout == "mine/scale-it\n"
    done = nearlight("task", "check", tmp_path / "out")
    assert done.returncode == 0, done.stdout + done.stderr
    shown = nearlight("task", "show", tmp_path / "out/mine/scale-it").stdout
    for part in ("local/scale-it", 'Scale by a "number" \\ 😀', "[9, 33]", "0.002376", "A promise."):
        assert part in shown
    assert "exists; nothing was written" in write_specs(tmp_path, SCALE).stderr


def test_a_reference_changes_only_with_what_it_computes(tmp_path):
    def reference(name, text, encoding="utf-8"):
        assert write_specs(tmp_path / name, text, encoding).returncode == 0
        return (tmp_path / name / "out/mine/scale-it/reference.py").read_bytes()

    other = SCALE[SCALE.index("@task") :].replace("scale_it", "other").replace("ROOT", "3")
    first = reference("first", SCALE)
    assert reference("more", SCALE.replace("A promise", "Other words") + other) == first
    assert reference("windows", SCALE.replace("\n", "\r\n"), "utf-8-sig") == first
    assert reference("helper", SCALE.replace("add(x, x)", "mul(x, x)")) != first


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("scale_it(x, by)", "scale_it(by, x)", ": scale_it: it takes (by, x), but its inputs are"),
        ('"x": f32', '"x": i32', "x is int32, so it needs a draw"),
        ('"y": f32("N D/2")', '"y": f32("M")', "no case sets the axis M"),
        ('"y": f32', '"x": f32', "x is both an input and an output"),
        ("timed=[]", 'timed=[{"N": 1}]', "every case must set the axes D, N"),
        ("timed=[]", 'timed=[], regimes="lrage"', "there is no regime 'lrage'"),
        ('"by": 0.5', '"by": math.inf', "by must be a tensor, a finite number or a string of axes"),
        ('"by": 0.5', '"by": True', "by must be a tensor"),
        ('"y": f32("N D/2")', '"y": 1.0', "y is a result, so it must be a tensor"),
        ('"y": f32', '"my y": f32', "'my y' is not a name in Python"),
        ('"x": f32("N D/2"', '"x": f32("N D/2", limit=1e-3', "only a result takes limit"),
        ('"y": f32("N D/2"', '"y": f32("N D/2", limit=0', "a limit is above 0"),
        ('"y": f32("N D/2"', '"y": f32("N D/2", compare=False', "nothing would judge y"),
        ('"N": 9', '"N": 9.5', "an axis is a whole number"),
        ('"N": 9', '"timed": 1, "N": 9', "the name timed is taken"),
        ("def doubled", "def scale_it", "two functions are named scale_it"),
        ("def scale_it", "def run", "the name run is taken"),
        ("return doubled", "return (doubled", "never closed"),
    ],
)
def test_a_faulty_spec_is_named(tmp_path, old, new, cause):
    done = write_specs(tmp_path, SCALE.replace(old, new))
    assert (done.returncode, (tmp_path / "out").exists()) == (2, False)
    assert cause in done.stderr
    assert not cause.startswith(":") or re.search(r"tasks.py:1[45]: ", done.stderr)  # as Python counts it


def test_a_convolution_of_the_baseline_keeps_all_of_float32(tmp_path):
    assert write_specs(tmp_path, SCALE.replace("torch.add(x, x)", "torch.conv1d(x, x)")).returncode == 0
    for name in ("baseline.py", "peer_compile_cuda.py"):
        assert "cudnn.allow_tf32 = False" in (tmp_path / "out/mine/scale-it" / name).read_text()


def test_bytes_count_each_tensor_once_but_not_what_need_not_be_read():
    def megabytes(task):
        lines = nearlight("task", "show", task).stdout.splitlines()
        return float(next(line for line in lines if line.endswith("timed")).split()[-2]) * 1e6

    assert megabytes("rms-norm") == pytest.approx(2 * 2 * 16384 * 4096, rel=1e-3)
    assert megabytes("rope") == pytest.approx(16384 * (2 * 2 * 40 * 128 + 4 * 128), rel=1e-3)
    read = (Draw([100_000], torch.device("cpu")).labels(10) >= 0).double().mean().item()
    assert megabytes("cross-entropy") == pytest.approx(2 * 1024 * 128256 * (1 + read), rel=3e-3)


@pytest.mark.parametrize("regime", ["", "zeros", "equal", "sorted", "reversed"])
@pytest.mark.parametrize("count", [2, 7, 64])
def test_offsets_rise_from_zero_to_the_total(regime, count):
    offsets = Draw([count], torch.device("cpu"), regime).offsets(23)
    assert (len(offsets), offsets[0], offsets[-1]) == (count, 0, 23)
    assert (offsets.diff() >= 0).all()


def test_the_audit_finds_a_mutant_that_the_inputs_cannot_tell(tmp_path):
    def audit(name, keys):
        text = SCALE.replace("doubled(x) *", "doubled(x).clamp(max=50) *").replace(
            "timed=[]", f"timed=[], {keys}"
        )
        assert write_specs(tmp_path / "set" / name, text.replace("scale_it", name)).returncode == 0

    audit("blind", 'regimes="small"')
    audit("excused", 'regimes="small", harmless={"without .clamp(max=50)": "it is never reached"}')
    audit("seeing", 'regimes="large"')
    audit("stale", 'regimes="large", harmless={"without .abs()": "it was there once"}')
    write_specs(tmp_path / "set/wide", SCALE.replace('"y": f32("N D/2")', '"y": f32("N D/2", limit=5e-5)'))
    reports = re.split(r"^(?=pass|FAIL)", nearlight("task", "check", tmp_path / "set").stdout, flags=re.M)[1:]
    assert [report[:4] for report in reports] == ["FAIL", "pass", "pass", "FAIL", "FAIL"], reports
    assert 'the gate accepts the mutant "without .clamp(max=50)" in every small case' in reports[0]
    assert "the baseline has no mutant of this name" in reports[3]
    assert "'y' has the limit 5e-05, but the baseline and the peers err by only" in reports[4]


# Each is a task, and an edit of its baseline that a hurried kernel might make.
FAULTS = {
    "no-epsilon": ("norm/rms-norm", " + eps", ""),
    "sum-in-16-bits": ("norm/rms-norm", "torch.float32", "torch.bfloat16"),
    "one-pass-variance": (
        "norm/layer-norm",
        "centred.square().mean(-1)",
        "x.square().mean(-1) - mean * mean",
    ),
    "no-maximum": ("norm/softmax", "x.softmax(-1)", "x.exp() / x.exp().sum(-1, keepdim=True)"),
    "overflowing-sigmoid": ("activation/swiglu", "gate.sigmoid()", "gate.exp() / (1 + gate.exp())"),
    "no-lower-clamp": ("activation/clamped-swiglu", "clamp(-limit, limit)", "clamp(max=limit)"),
    "label-0-ignored": ("loss/cross-entropy", "labels >= 0", "labels > 0"),
    "only-100-ignored": ("loss/cross-entropy", "labels >= 0", "labels != -100"),
    "keys-in-order": ("kv-cache/rope", "k, table[at]", "k, table[: len(at)]"),
    "lse-without-maximum": ("attention/merge-attention-states", "lse.logsumexp(0)", "lse.exp().sum(0).log()"),
    "last-of-equals": ("sampling/greedy-token", "logits.argmax(-1)", "(logits.cummax(-1).indices)[:, -1]"),
    "maximum-from-zero": ("sampling/greedy-token", "logits.argmax", "logits.clamp(min=0).argmax"),
    "empty-run-divides": ("indexing/segment-mean", ".clamp(min=1)", ""),
}


def test_the_gates_refuse_plausible_faults(tmp_path):
    for name, (task, old, new) in FAULTS.items():
        folder = shutil.copytree(INSTALLED / task, tmp_path / "set" / name)
        honest = (folder / "baseline.py").read_text()
        assert old in honest, name
        (folder / "solution.py").write_text(honest.replace(old, new))
    nearlight("eval", tmp_path / "set", "--device=cpu", "--seed=1", "--json", tmp_path / "set.json")
    evaluations = json.loads((tmp_path / "set.json").read_text())["tasks"]
    for name, evaluation in zip(sorted(FAULTS), evaluations, strict=True):
        assert {case["verdict"] for case in evaluation["cases"]} - {"passed"} == {"wrong"}, name


def test_a_baseline_in_python_answers_to_the_gate_and_is_timed(tmp_path):
    folder = shutil.copytree(INSTALLED / "norm/softmax", tmp_path / "task")
    contract = folder / "task.toml"
    contract.write_text(contract.read_text().replace("D = 24, timed = false", "D = 24"))
    baseline = folder / "baseline.py"
    baseline.write_text(baseline.read_text().replace("    return y", "    time.sleep(0.01)\n    return y"))
    baseline.write_text("import time\n" + baseline.read_text())
    assert nearlight("bench", folder, "--device=cpu", "--json", tmp_path / "run.json").returncode == 0
    assert json.loads((tmp_path / "run.json").read_text())["cases"][0]["baseline"]["median_us"] > 1e4
    baseline.write_text(baseline.read_text().replace("softmax(-1)", "softmax(0)"))
    assert "the baseline fails the gate" in nearlight("task", "check", folder).stdout


def test_a_solution_that_is_the_baseline_is_timed_once(tmp_path):
    done = nearlight(
        "bench", "nonzero", "--device=cpu", "--case=2", "--no-peers", "--json", tmp_path / "run.json"
    )
    assert done.returncode == 0, done.stdout + done.stderr
    (case,) = json.loads((tmp_path / "run.json").read_text())["cases"]
    assert (case["message"], case["speedup"]) == ("the fastest baseline is the solution itself", 1)


@pytest.mark.slow
def test_a_timed_case_passes_on_a_gpu(tmp_path):
    require("cuda")
    options = ("--device=cuda", "--case=1", "--effort=scan", "--json", tmp_path / "run.json")
    done = nearlight("bench", "rms-norm", *options, gpus=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert json.loads((tmp_path / "run.json").read_text())["cases"][0]["speedup"] > 0


KERNELS = sorted(ROOT.glob("tasks/*/solutions/*.cu"))


def test_every_kernel_is_its_tasks_own_solution():
    kinds = {
        task["name"]: task["solution"] for task in json.loads(nearlight("task", "list", "--json").stdout)
    }
    for kernel in KERNELS:
        assert kinds[kernel.stem] == "own"
        installed = INSTALLED / kernel.parent.parent.name / kernel.stem / "solution.cu"
        assert installed.read_text() == kernel.read_text()


def test_on_the_cpu_a_peer_stands_in_for_a_kernel():
    done = nearlight("eval", "softmax", "--device=cpu", "--coverage=quick")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "solution_cpu.py" in done.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["rope", "top-k-mask", "layer-norm-backward", "volume-render", "median-filter", "lamb"]
)
def test_a_kernel_of_each_skeleton_passes_on_a_gpu(name):
    require("cuda")
    done = nearlight("bench", name, "--device=cuda", "--effort=scan", "--no-peers", gpus=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_compiled_peer_of_an_update_leaves_nothing_to_copy():
    folder = INSTALLED / "optimizer/lion"
    gradient, w, m = torch.randn(67).bfloat16(), torch.randn(67), torch.randn(67)
    expected = runpy.run_path(folder / "baseline.py")["run"](gradient, 0.1, 0.5, w, m)
    results = runpy.run_path(folder / "peer_compile_cuda.py")["run"](gradient, 0.1, 0.5, w, m)
    assert [result.data_ptr() for result in results] == [w.data_ptr(), m.data_ptr()]
    assert all(map(torch.equal, results, expected))
