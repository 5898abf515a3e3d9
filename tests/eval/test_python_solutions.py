"""Solutions and references in Python, in the forms that people write them."""

import json

import pytest
from eval_support import DEVICES, HEAD, copy_task, evaluate, write

APPEND = """inputs = [
  { name = "x", dtype = "float32", shape = [64] },
  { name = "how", dtype = "int64", value = "HOW" },
]
outputs = [%s{ name = "total", dtype = "float32", shape = [64], in_place = true }]
bytes = 768
gate = { kind = "relative_l2", limit = 1e-5 }
cases = [{ HOW = 0, timed = false }, { HOW = 1, timed = false }, { HOW = 2, timed = false }]
"""
UPDATE = """def update(x, how, total):
    if how == 2:
        total += x
        x.zero_()
        return total
    return total.add_(x) if how else total + x
"""


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("output", "result"), [("", ""), ('{ name = "y", dtype = "float32", shape = [64] }, ', "-x, ")]
)
def test_an_output_in_place_may_be_updated_or_returned_anew(tmp_path, device, output, result):
    write(
        tmp_path,
        task_toml=HEAD + APPEND % output,
        reference_py=f"def run(x, how, total):\n    return {result}total + x\n",
        solution_py=UPDATE + f"def run(x, how, total):\n    return {result}update(x, how, total)\n",
    )
    cases = evaluate(tmp_path, device=device).cases
    assert [case["message"] for case in cases] == [None, None, "it changed its input x"]


def test_a_widened_reference_serves_as_the_solution_and_a_fixed_seed_fixes_only_its_own_inputs(tmp_path):
    reference = """import torch
def get_inputs(axes, device):
    torch.manual_seed(0)
    return {}
def run(x, kind):
    return x.double()
"""
    (case,) = evaluate(write(copy_task(tmp_path, "{ KIND = 0 }"), reference_py=reference)).cases
    assert (case["verdict"], case["warnings"]) == ("passed", [])


def test_a_thread_is_seen_however_the_path_is_spelt(tmp_path):
    kernel = """import threading, time
threading.Thread(target=lambda: time.sleep(60), daemon=True).start()
def run(x, kind):
    return x.clone()
"""
    (case,) = evaluate(
        write(copy_task(tmp_path), mine_py=kernel), "--solution", "./mine.py", cwd=tmp_path
    ).cases
    assert case["message"] == "it left a thread running in mine.py"


def test_an_entry_point_may_lie_in_a_package_that_imports_it(tmp_path):
    sources = {
        "ops/__init__.py": "from .main import run\n",
        "ops/main.py": "from .parts import copy\ndef run(x, kind, y):\n    copy(x, y)\n",
        "ops/parts.py": "def copy(x, y):\n    y[:] = x\n",
    }
    solution = {
        "name": "package",
        "spec": {"languages": ["pytorch"], "entry_point": "ops/main.py::run"},
        "sources": [{"path": path, "content": content} for path, content in sources.items()],
    }
    outcome = evaluate(write(copy_task(tmp_path), solution_json=json.dumps(solution)))
    assert outcome.code == 0, outcome.out


def test_a_syntax_error_names_the_module_that_has_it(tmp_path):
    write(copy_task(tmp_path), solution_py="import parts\n", parts_py="\n\ndef broken(:\n")
    assert evaluate(tmp_path).cases[0]["message"].startswith("parts.py:3: ")


def test_triton_on_the_cpu_is_named_as_the_cause(tmp_path):
    kernel = """import triton
@triton.jit
def idle(x):
    pass
def run(x, kind):
    idle[(1,)](x)
"""
    outcome = evaluate(write(copy_task(tmp_path), solution_py=kernel))
    assert "Triton needs a GPU" in outcome.cases[0]["message"]
