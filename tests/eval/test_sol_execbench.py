"""SOL-ExecBench's formats, on problems written here."""

import json
import subprocess

import pytest
import torch
from built_command import COMMAND
from eval_support import DEVICES, ENTRY, evaluate, native_solution, run, write
from needed_device import require

from nearlight_child import inputs

INCLUDE = COMMAND.parent.parent / "lib/nearlight/include"
REFERENCE = """import torch
def make(axes, device):
    x = torch.randn(axes["width"], axes["rows"], device=device).T
    scales = torch.full((1,), 2.0, device=device).to(torch.float8_e4m3fn).expand(axes["width"])
    return {"x": x, "scales": scales, "eps": float("inf")}
def run(x, scales, eps):
    y = (x * scales.float()).clamp(max=eps)
    return y @ y.T, y[:, ::2]
"""
DEFINITION = {
    "name": "gram",
    "axes": {
        "rows": {"type": "var"},
        "width": {"type": "const", "value": 8},
        "half": {"type": "expr", "expression": "width // 2"},
    },
    "inputs": {
        "x": {"shape": ["rows", "width"], "dtype": "float32"},
        "scales": {"shape": ["8"], "dtype": "float8_e4m3fn"},
        "eps": {"shape": None, "dtype": "float32"},
    },
    "outputs": {
        "gram": {"shape": ["rows", "rows"], "dtype": "float32"},
        "even": {"shape": ["rows", "half"], "dtype": "float32"},
    },
    "custom_inputs_entrypoint": "make",
    "reference": REFERENCE,
}
RANDOM = {"x": {"type": "random"}, "scales": {"type": "random"}, "eps": {"type": "scalar", "value": 0.5}}
WORKLOAD = {"uuid": "random", "axes": {"rows": 5}, "inputs": RANDOM}
KERNEL = """from parts.product import gram_of
def solve(x, scales, eps, gram, even):
    if eps > 1:
        assert (x.stride(), scales.stride()) == ((1, 6), (0,))
    y = (x * scales.float()).clamp(max=eps)
    gram[:] = gram_of(y) * (1.1 if len(x) == 7 else 1)
    even[:] = y[:, ::2]
"""
SOLUTION = {
    "name": "mine",
    "definition": "gram",
    "author": "test",
    "spec": {"languages": ["pytorch"], "target_hardware": ["LOCAL"], "entry_point": "kernel.py::solve"},
    "sources": [
        {"path": "kernel.py", "content": KERNEL},
        {"path": "parts/product.py", "content": "def gram_of(y):\n    return y @ y.T\n"},
    ],
}


def problem(folder, workloads=(WORKLOAD,), definition=DEFINITION, solution=SOLUTION, save=str):
    folder.mkdir(exist_ok=True)
    (folder / "definition.json").write_text(save(json.dumps(definition, indent=1)))
    (folder / "workload.jsonl").write_text(save("\n".join(map(json.dumps, workloads))))
    (folder / "solution.json").write_text(save(json.dumps(solution, indent=1)))
    return folder


def as_windows_saves(text):
    return "\ufeff" + text.replace("\n", "\r\n\r\n") + "\r\n \r\n"


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_every_kind_of_input_reaches_a_solution_and_its_tolerance_decides(tmp_path, device):
    safetensors = pytest.importorskip("safetensors.torch")
    stored = {"type": "safetensors", "path": "data/blob/x.safetensors", "tensor_key": "x"}
    workloads = [
        WORKLOAD,
        {"uuid": "custom", "axes": {"rows": 6}, "inputs": {name: {"type": "custom"} for name in RANDOM}},
        {"uuid": "stored", "axes": {"rows": 2}, "inputs": RANDOM | {"x": stored}},
        WORKLOAD | {"axes": {"rows": 7}, "tolerance": {"required_match_ratio": 0.0}},
        WORKLOAD | {"axes": {"rows": 7}, "tolerance": {"max_rtol": 0.2}},
    ]
    folder = problem(tmp_path / "a problem", workloads, save=as_windows_saves)
    (tmp_path / "blob").mkdir()
    safetensors.save_file({"x": torch.randn(2, 8)}, tmp_path / "blob/x.safetensors")
    outcome = evaluate(folder, "--solution", folder / "solution.json", "--effort", "scan", device=device)
    statuses = [line["evaluation"]["status"] for line in outcome.trace]
    assert statuses == ["PASSED"] * 3 + ["INCORRECT_NUMERICAL", "PASSED"], outcome.out + outcome.err
    assert [line["workload"] for line in outcome.trace] == workloads
    assert outcome.trace[0]["evaluation"]["environment"]["libs"]["torch"] in torch.__version__
    assert outcome.trace[3]["evaluation"]["correctness"]["max_relative_error"] == pytest.approx(0.1, abs=1e-3)
    assert (outcome.cases[0]["flops"], outcome.cases[0]["bytes"]) == (2 * 5 * 5 * 8, 4 * (40 + 25 + 20) + 8)
    assert outcome.err.count("'required_match_ratio' is ignored") == 1


def test_a_solution_may_change_what_the_reference_changes(tmp_path):
    reference = "def run(x, scales, eps):\n    x.mul_(2)\n    return x @ x.T, x[:, ::2]\n"
    problem(tmp_path, definition=DEFINITION | {"reference": reference, "custom_inputs_entrypoint": None})
    (tmp_path / "solution.json").unlink()
    outcome = evaluate(
        "--definition", tmp_path / "definition.json", "--workload", tmp_path / "workload.jsonl"
    )
    assert (outcome.code, outcome.trace[0]["solution"]) == (0, "the reference"), outcome.out


def test_a_reference_whose_flops_cannot_be_counted_still_serves(tmp_path):
    reference = """import torch
def run(x, scales, eps):
    return torch.cond(x.sum() > 0, lambda x, y: x @ y, lambda x, y: -x @ y, [x, x.T.clone()]), x[:, ::2]
"""
    problem(tmp_path, definition=DEFINITION | {"reference": reference, "custom_inputs_entrypoint": None})
    (tmp_path / "solution.json").unlink()
    (case,) = evaluate(tmp_path).cases
    assert (case["verdict"], case["flops"]) == ("passed", 0), case["message"]


def test_workload_files_that_were_joined_read_like_one(tmp_path):
    (problem(tmp_path) / "workload.jsonl").write_text(as_windows_saves(json.dumps(WORKLOAD)) * 2)
    outcome = evaluate(tmp_path)
    assert (outcome.code, [line["workload"] for line in outcome.trace]) == (0, [WORKLOAD] * 2), outcome.out


@pytest.mark.parametrize("late", [False, True])
def test_late_work_is_a_foul_where_results_must_be_laid_out_anew(tmp_path, late):
    require("cuda")
    library = tmp_path / "late.so"
    flags = ["-shared", "-Xcompiler=-fPIC", "--extended-lambda", "-std=c++20", "-arch=native"]
    source = native_solution(tmp_path, "cuda")
    subprocess.run(["nvcc", *flags, f"-I{INCLUDE}", "-o", library, source], check=True)
    kernel = f"""import ctypes
start, calls = ctypes.CDLL({str(library)!r}).keep_launching, []
def run(x, scales, eps):
    calls.append(1)
    if {late} and len(calls) == 2:
        start()
    y = (x * scales.float()).clamp(max=eps)
    return y @ y.T, y[:, ::2]
"""
    write(problem(tmp_path), mine_py=kernel)
    (case,) = evaluate(tmp_path, "--solution", tmp_path / "mine.py", "--effort", "scan", device="cuda").cases
    assert case["verdict"] in (("foul", "error") if late else ("passed",)), case["message"]
    assert ("a thread" in (case["message"] or "")) == late


def test_a_syntax_error_is_a_compile_error(tmp_path):
    problem(tmp_path, solution=SOLUTION | {"sources": [{"path": "kernel.py", "content": "\ndef solve(:"}]})
    (case,) = evaluate(tmp_path).cases
    assert case["verdict"] == "compile_error"
    assert case["message"].startswith("kernel.py:2: ")


def test_inputs_in_another_order_than_the_references_are_refused(tmp_path):
    problem(tmp_path, definition=DEFINITION | {"inputs": dict(sorted(DEFINITION["inputs"].items()))})
    (case,) = evaluate(tmp_path).cases
    assert case["verdict"] == "invalid_reference"
    assert "run takes (x, scales, eps), but the inputs are listed as (eps, scales, x)" in case["message"]


def test_a_problems_solution_json_goes_before_its_sources(tmp_path):
    spec = SOLUTION["spec"] | {"entry_point": "solution.py::solve"}
    problem(
        tmp_path,
        solution=SOLUTION | {"spec": spec, "sources": [{"path": "solution.py"}, SOLUTION["sources"][1]]},
    )
    outcome = evaluate(write(tmp_path, solution_py=KERNEL))
    assert (outcome.code, outcome.trace[0]["solution"]) == (0, "mine"), outcome.out


def test_a_c_entry_point_gets_a_scalar_in_the_definitions_dtype(tmp_path):
    vector = {"shape": ["rows"], "dtype": "float32"}
    definition = DEFINITION | {
        "inputs": {"x": vector, "by": {"dtype": "float32"}, "plus": {"dtype": "int32"}},
        "outputs": {"y": vector},
        "custom_inputs_entrypoint": None,
        "reference": "def run(x, by, plus):\n    return x * by + plus\n",
    }
    given = {
        "by": {"type": "scalar", "value": 2},
        "plus": {"type": "scalar", "value": 3.0},
        "xx": RANDOM["x"],
    }
    loop = """for (int i = 0; i < 5; ++i)
      DATA(float, *out)[i] = DATA(float, *in)[i] * *DATA(double, in[1]) + *DATA(int64_t, in[2]);"""
    write(problem(tmp_path, [WORKLOAD | {"inputs": given}], definition), mine_cpp=ENTRY % loop)
    outcome = evaluate(tmp_path, "--solution", tmp_path / "mine.cpp")
    assert outcome.code == 0, outcome.out
    assert "input 'xx' is ignored" in outcome.err


def test_a_missing_ninja_is_not_the_solutions_fault(tmp_path):
    python = tmp_path / "bare/python"
    write(
        python.parent, python=f'#!/bin/sh\necho; echo \'{{"torch": "2", "programs": "{python.parent}"}}\'\n'
    )
    python.chmod(0o755)
    problem(tmp_path, **with_spec(languages=["cuda_cpp"]))
    outcome = evaluate(tmp_path, NEARLIGHT_PYTHON=str(python), PATH=str(python.parent))
    assert (outcome.code, outcome.trace) == (2, [])
    assert "pip install ninja" in outcome.err


def with_spec(**keys):
    return {"solution": SOLUTION | {"spec": SOLUTION["spec"] | keys}}


def with_source(path):
    return {"solution": SOLUTION | {"sources": [*SOLUTION["sources"], {"path": path, "content": "x"}]}}


def with_workload(**keys):
    return {"workloads": [WORKLOAD, WORKLOAD | keys]}


def with_half(expression):
    axes = DEFINITION["axes"] | {"half": {"type": "expr", "expression": expression}}
    return {"definition": DEFINITION | {"axes": axes}}


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (
            with_spec(languages=["fortran"]),
            "solution.json:7: spec.languages: the language 'fortran' is not supported",
        ),
        (with_spec(languages=["triton"]), "Triton needs a GPU"),
        (with_spec(languages=["pytorch", "cuda_cpp"]), "cannot be mixed"),
        (with_spec(entry_point="other.py::run"), "'other.py' is not among the sources"),
        (
            with_spec(languages=["cuda_cpp"], compile_options={"cflags": ["-O3;reboot"]}),
            "a flag may hold only",
        ),
        (with_source("../escape.py"), "would leave the build folder"),
        (with_source("/tmp/escape.py"), "would leave the build folder"),
        (with_source("./kernel.py"), "clashes with 'kernel.py'"),
        (with_source("kernel.py/below.py"), "clashes with 'kernel.py'"),
        (with_workload(axes={}), "workload.jsonl:2: axes: the axis 'rows' has no value"),
        (with_workload(axes={"rows": 1.5}), "workload.jsonl:2: axes.rows: expected a whole number"),
        (with_workload(axes={"rows": 2**30}), "has over 2^40 elements"),
        (with_workload(inputs={"x": {"type": "file"}}), "the kind of input 'file' is not supported"),
        (with_workload(tolerance={"max_atol": -1}), "tolerance.max_atol: must not be negative"),
        ({"workloads": []}, "workload.jsonl: holds no workload"),
        (
            with_half("width / 3"),
            "definition.json:13: axes.half.expression: in 'width / 3': '/' leaves a remainder",
        ),
        (with_half("__import__('os')"), "there is no axis '__import__'"),
        ({"save": lambda text: text.replace('"var"', "var")}, "definition.json:5: not JSON"),
        ({"save": lambda text: text.replace('"rows": 5', '"rows": 5,')}, "workload.jsonl:1: not JSON"),
        ({"save": lambda text: text.replace("float8_e4m3fn", "uint4")}, "the dtype 'uint4' is not supported"),
        ({"save": lambda text: "[" * 100_000}, "nested deeper than"),
        ({"save": lambda text: "[\n" * 200}, "definition.json:101: nested deeper than"),
        (
            {"save": lambda text: text.replace('"value": 8', '"type": 8')},
            'definition.json:10: duplicate key "type" in the object that ends here',
        ),
        ({"workloads": [{}] * 10_001}, "workload.jsonl:10001: a problem has at most 10000 workloads"),
        ({"save": lambda text: text + " " * 2**24}, "at most 16 MiB"),
        ({"save": lambda text: "\0".join(text)}, "save it as UTF-8"),
    ],
)
def test_a_malformed_file_gets_its_name_line_and_cause(tmp_path, files, cause):
    done = run("eval", problem(tmp_path, **files), "--device", "cpu")
    assert (done.returncode, done.stdout) == (2, "")
    assert cause in done.stderr


@pytest.mark.parametrize(
    ("name", "holds"),
    [
        ("input_layernorm_weight", lambda x: (x == 1).all()),
        ("norm2_bias", lambda x: (x == 0).all()),
        ("causal_mask", lambda x: (x.tril() == 0).all() and x[0, 1] == torch.finfo(x.dtype).min),
        ("drop_mask", lambda x: set(x.flatten().tolist()) == {0, 1}),
        ("rope_cos", lambda x: x.abs().max() <= 1 and x.mean() > 0.5),
        ("running_var", lambda x: x.min() >= 0.1),
        ("A_log", lambda x: x.min() >= -5 and x.max() <= -1),
        ("attn_weights", lambda x: torch.allclose(x.sum(-1), torch.ones(64))),
        ("q_proj_weight", lambda x: 0.11 < x.std() < 0.14),
        ("hidden_states", lambda x: 0.9 < x.std() < 1.1),
    ],
)
def test_a_random_inputs_values_follow_its_name(name, holds):
    torch.manual_seed(1)
    case = {"workload": {"inputs": {}}, "drawn": [{"name": name, "dtype": "float32", "shape": [64, 64]}]}
    definition = {"inputs": {name: {"shape": ["n", "n"]}}}
    assert holds(*inputs.draw_for_problem(case, definition, None, torch.device("cpu")))
