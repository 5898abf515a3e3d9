"""GPU MODE's format, on problems written here."""

import json
import re

import pytest
import torch
from eval_support import evaluate, run, write

from nearlight_child import gpu_mode, packing, placement

TASK = """files:
  - {"name": "submission.py", "source": "@SUBMISSION@"}
  - {"name": "task.py", "source": "task.py"}
  - {"name": "utils.py", "source": "../common.py"}
  - {"name": "reference.py", "source": "reference.py"}
  - {"name": "eval.py", "source": "../eval.py"}
lang: "py"
description: |
  Running sums.
tests:
  - {"sizes": [5, 7], "kind": "plain", "seed": 1}
benchmarks:
  - {"sizes": [64], "scale": 2, "seed": 1}
"""
REFERENCE = """import dataclasses, torch
from task import input_t
from utils import mismatch
@dataclasses.dataclass
class Config:
    scale: int
    shift: torch.Tensor
def generate_input(sizes, seed, scale=1, kind=""):
    generator = torch.Generator(device="cuda")
    generator.manual_seed(seed)
    if torch.ones(1).is_meta:
        raise NotImplementedError  # a real run of so small a problem is the quicker one
    rows = [torch.randn(size, device="cuda", generator=generator) for size in sizes]
    return rows, Config(scale, torch.ones(1).cuda()), torch.empty(len(sizes), device="cuda")
def ref_kernel(data):
    rows, config, totals = data
    totals[:] = torch.stack([row.sum() for row in rows])
    return [row.double().cumsum(0) * config.scale + config.shift for row in rows], totals
def check_implementation(data, output):
    assert (type(output), type(output[0])) == (tuple, list)
    sums, totals = ref_kernel(data)
    message = " ".join(filter(None, map(mismatch, [*output[0], output[1]], [*sums, totals])))
    return %s
"""
COMMON = "def mismatch(a, b):\n    return '' if (a - b).abs().max() < 1e-4 else f'{len(a)} sums are off'\n"
# Its sums are float32, which only the problem's own check may object to.
SUBMISSION = """import torch
from task import input_t
kept = {}
def custom_kernel(data: input_t):
    rows, config, totals = data
    assert totals.isnan().all()
    totals.copy_(torch.tensor([row.sum() for row in rows], device="cuda"))
    sums = [row.cumsum_(0) * config.scale + config.shift for row in rows]
    %s
    return sums, totals
"""


def problem(root, name, ending="pass", answer="not message, message", task=TASK):
    write(root, common_py=COMMON)
    return write(
        root / name,
        task_yml=task,
        task_py="input_t = tuple",
        reference_py=REFERENCE % answer,
        submission_py=SUBMISSION % ending,
    )


@pytest.fixture(scope="module")
def contest(tmp_path_factory):
    root = tmp_path_factory.mktemp("problems") / "contest"
    root.with_suffix(".yaml").write_text("name: A contest\n")
    problem(root, "honest")
    problem(root, "old_check", "sums[0][-1] += len(rows) - 1", answer="message")
    problem(root, "remembers", "sums = kept.setdefault(len(rows), sums)")
    problem(root, "strict", answer="False, 'never'")
    (problem(root, "unsolved") / "submission.py").unlink()
    problem(root, "wide", task=TASK + "multi_gpu: true\n")
    flags = ["--coverage", "full", "--draws", 2, "--record", f"{root.parent}/records/"]
    outcome = evaluate(root, *flags)
    return root, outcome, {task["task"]["name"]: task for task in outcome.report["tasks"]}


def test_the_problems_own_check_decides(contest):
    _, outcome, tasks = contest
    assert {name: [case["verdict"] for case in task["cases"]] for name, task in tasks.items()} == {
        "contest/honest": ["passed", "passed"],
        "contest/old_check": ["wrong", "passed"],
        "contest/remembers": ["wrong", "wrong"],
        "contest/strict": ["invalid_reference", "invalid_reference"],
        "contest/unsolved": ["passed", "passed"],
    }, outcome.out
    assert tasks["contest/old_check"]["cases"][0]["message"] == "draw 1: check_implementation: 5 sums are off"
    assert "the reference itself fails check_implementation: never" in outcome.out
    assert tasks["contest/unsolved"]["solution"]["name"] == "the reference"
    assert "wide/task.yml: multi_gpu: a problem for several GPUs is not supported" in outcome.err
    assert "fast_p" not in outcome.report


def test_tests_are_checked_and_benchmarks_timed_too(contest):
    root, outcome, tasks = contest
    test, benchmark = tasks["contest/honest"]["cases"]
    assert (test["label"], test["time_us"]) == ("sizes=[5,7] kind=plain", None)
    assert (benchmark["axes"], benchmark["bytes"]) == ({"scale": 2}, 64 * 4 + 4 + 4 + 64 * 8)
    assert len(benchmark["baseline"]["samples_us"]) == 3
    assert [line["workload"]["uuid"] for line in outcome.trace[:2]] == ["test-1", "benchmark-1"]
    records = sorted((root.parent / "records").rglob("*.json"))
    assert [run("record", "verify", record).returncode for record in records] == [0] * 5


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "expected the keys files"),
        (TASK.replace('"seed": 1}', '"seed": 1', 1), "line 12 is not YAML"),
        ("[" * 600, "not YAML"),
        (TASK + " " * 2**20, "at most 1 MiB"),
        (TASK.replace("../common.py", "absent.py"), "files: there is no absent.py"),
        (TASK.replace('"name": "reference.py"', '"name": "other.py"'), "none is named reference.py"),
        (TASK.replace("[5, 7]", "[[5], 7]"), "tests: entry 1 may hold only numbers"),
        (
            TASK.replace('"scale": 2', '"scale": .inf'),
            "benchmarks: entry 1 holds a number that is not finite",
        ),
        (TASK.replace('"seed": 1', '"seed": x'), "the seed of entry 1 is not a whole number"),
        (TASK.replace('"py"', '"cu"'), 'only "py" is supported'),
        (TASK.partition("tests:")[0], "neither tests nor benchmarks"),
    ],
    ids=range(11),
)
def test_a_malformed_task_file_gets_its_cause(tmp_path, text, cause):
    with pytest.raises(ValueError, match=re.escape(cause)):
        gpu_mode.GpuMode(problem(tmp_path, "one", task=text) / "task.yml")


def test_code_that_names_its_device_runs_on_the_meta_device():
    with placement.everything_on(torch.device("meta")):
        generator = torch.Generator(device="cuda").manual_seed(1)
        made = [torch.empty(2).cuda(), torch.rand(2, device="cuda", generator=generator).cpu()]
        made += torch.nn.Embedding(2, 2, _weight=torch.empty(2, 2)).to("cuda:1").parameters()
    assert [tensor.device.type for tensor in made] == ["meta"] * 3
    assert torch.Generator is torch._C.Generator


def test_results_are_taken_without_calling_a_subclass():
    class Lazy(list):
        def __iter__(self):
            raise AssertionError

    assert packing.unnested(Lazy([{"b": 2, "a": 1}, 3]), ({"a": 0, "b": 1}, 2)) == [1, 2, 3]
    with pytest.raises(TypeError, match="expected 2 results, but 1 came"):
        packing.unnested(torch.ones(2), (0, 1))


@pytest.mark.slow
def test_gpu_a_submission_passes(tmp_path):
    outcome = evaluate(problem(tmp_path, "one", "assert totals.is_cuda"), device="cuda")
    assert [case["verdict"] for case in outcome.cases] == ["passed", "passed"], json.dumps(outcome.cases)
