"""FlashInfer-Bench's layout and binding, and the languages of a solution.json, on problems written here."""

import json
import sys

import pytest
from eval_support import evaluate, run, write

TWICE = """#include <tvm/ffi/c_api.h>
// The C interface, since the C++ headers take seconds to compile.
static DLTensor* tensor(const TVMFFIAny& any) {
  if (any.type_index == kTVMFFIDLTensorPtr) return static_cast<DLTensor*>(any.v_ptr);
  return reinterpret_cast<DLTensor*>(reinterpret_cast<char*>(any.v_obj) + sizeof(TVMFFIObject));
}
extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_twice(void*, const TVMFFIAny* given, int32_t, TVMFFIAny*) {
  const DLTensor *x = tensor(given[0]), *y = tensor(given[1]);
  for (int64_t i = 0; i < x->shape[0]; ++i)
    static_cast<float*>(y->data)[i] = 2 * static_cast<float*>(x->data)[i];
  return 0;
}
"""
REFERENCE = "import torch\ndef run(x):\n    assert x.min() < 0\n    return (x * 2).to(torch.%s)"
ONE_OFF = "def run(x, y):\n    y[:] = x * 2\n    y[0] += 1\n"


def definition(name, kind="scale", dtype="float32", given="x"):
    return {
        "name": name,
        "op_type": kind,
        "axes": {"n": {"type": "var"}},
        "inputs": {given: {"shape": ["n"], "dtype": "float32"}},
        "outputs": {"y": {"shape": ["n"], "dtype": dtype}},
        "reference": REFERENCE % dtype,
    }


def line(name, size, solution=None):
    workload = {"uuid": f"n{size}", "axes": {"n": size}, "inputs": {}}
    return json.dumps({"definition": name, "solution": solution, "workload": workload}) + "\n"


def solution(name, text, language="python", entry="main.py::run", **keys):
    spec = {"language": language, "target_hardware": ["cpu"], "entry_point": entry} | keys
    sources = [{"path": entry.partition("::")[0], "content": text}]
    return {"name": f"{name}_mine", "definition": name, "author": "test", "spec": spec, "sources": sources}


def put(file, content):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(content if isinstance(content, str) else json.dumps(content))
    return file


def test_a_data_set_is_joined_by_its_definitions_names(tmp_path):
    definitions = [
        definition("bound"),
        definition("codes", dtype="float8_e4m3fn"),
        definition("experts", kind="moe"),
        definition("named", dtype="float8_e4m3fn", given="norm_weight"),  # SOL-ExecBench would give ones
        definition("rivals"),
        definition("strict"),
    ]
    for one in [*definitions, definition("unused")]:
        put(tmp_path / "definitions" / one["op_type"] / f"{one['name']}.json", one)
    put(tmp_path / "workloads/all.jsonl", "".join(line(one["name"], 512) for one in definitions))
    put(tmp_path / "workloads/scale/bound.jsonl", line("bound", 512, "another") + line("bound", 100))
    solutions = [
        solution("bound", TWICE, "cpp", "src/twice.cc::twice"),
        solution("codes", "def run(x, y):\n    y[:] = (x * 2.5).to(y.dtype)\n"),
        *(solution(name, ONE_OFF) for name in ("experts", "strict", "rivals", "rivals")),
    ]
    for number, one in enumerate(solutions):
        put(tmp_path / f"solutions/author/{number}.json", one)
    outcome = evaluate(tmp_path)
    tasks = {task["task"]["name"]: task["cases"] for task in outcome.report["tasks"]}
    assert {name: [(case["label"], case["verdict"]) for case in cases] for name, cases in tasks.items()} == {
        "bound": [("n=512", "passed"), ("n=100", "passed")],
        "codes": [("n=512", "wrong")],
        "experts": [("n=512", "passed")],
        "named": [("n=512", "passed")],
        "strict": [("n=512", "wrong")],
    }, outcome.out + outcome.err
    assert "1 of 512 elements err" in tasks["strict"][0]["message"]
    assert "SOL-ExecBench" not in outcome.out
    assert "unused.json: not evaluated: no workload" in outcome.out
    assert "holds 4.json and 5.json" in outcome.err
    assert outcome.trace[0]["workload"] == {"uuid": "n512", "axes": {"n": 512}, "inputs": {}}


def test_a_definition_can_be_shown_and_not_checked(tmp_path):
    file = put(tmp_path / "definitions/twice.json", definition("twice"))
    put(tmp_path / "workloads/twice.jsonl", line("twice", 512))
    assert "n=512" in run("task", "show", file).stdout
    assert "is a FlashInfer-Bench problem" in run("task", "check", file).stderr


def test_a_fault_in_a_trace_line_has_its_file_and_line(tmp_path):
    file = put(tmp_path / "definitions/twice.json", definition("twice"))
    put(tmp_path / "workloads/twice.jsonl", line("other", 1) + line("twice", 1.5))
    done = run("eval", file, "--device", "cpu")
    assert done.returncode == 2
    assert "twice.jsonl:2: workload.axes.n: expected a whole number" in done.stderr


@pytest.fixture(scope="module")
def bare_python(tmp_path_factory):
    """It has only what the tests put beside its stand-in for PyTorch."""
    folder = tmp_path_factory.mktemp("python")
    put(folder / "packages/torch/__init__.py", "")
    put(folder / "packages/nvidia/cudnn/lib/libcudnn.so.9", "")
    python = put(
        folder / "python", f'#!/bin/sh\nPYTHONPATH={folder}/packages exec {sys.executable} -S "$@"\n'
    )
    python.chmod(0o755)
    return python


def judged_in(language, entry, python, folder, **keys):
    write(folder, definition_json=json.dumps(definition("twice")), workload_jsonl=line("twice", 8))
    put(folder / "solution.json", solution("twice", "-", language, entry, **keys))
    # Nor may the system's CUTLASS or cuDNN be found.
    absent = dict.fromkeys(["CUTLASS_DIR", "CUDACXX"], str(folder / "absent"))
    settings = absent | {"NEARLIGHT_PYTHON": str(python), "CXX": "false"}
    done = run("eval", folder, "--device", "cpu", **settings)
    assert done.returncode == 2
    return done.stderr


@pytest.mark.parametrize(
    ("language", "entry", "package", "brings"),
    [
        ("cute_dsl", "main.py::run", "nvidia-cutlass-dsl", "cutlass/cute/__init__.py"),
        ("cutile", "main.py::run", "cuda-tile", "cuda/tile/__init__.py"),
        ("cudnn_frontend", "main.py::run", "nvidia-cudnn-frontend", "cudnn/__init__.py"),
        ("tilelang", "main.py::run", "tilelang", "tilelang/__init__.py"),
        ("cutlass", "main.cu::run", "nvidia-cutlass", "cutlass_library/source/include/cutlass/cutlass.h"),
        ("cudnn", "main.cu::run", "nvidia-cudnn-cu13", "nvidia/cudnn/include/cudnn.h"),
        ("cuda", "main.cu::run", "apache-tvm-ffi", "tvm_ffi/__init__.py"),
    ],
    ids=range(7),
)
def test_a_missing_package_is_named(tmp_path, bare_python, language, entry, package, brings):
    keys = {"binding": "tvm-ffi"} if language == "cuda" else {}
    assert f"pip install {package}`" in judged_in(language, entry, bare_python, tmp_path, **keys)
    put(bare_python.parent / "packages" / brings, "")
    assert "needs a GPU" in judged_in(language, entry, bare_python, tmp_path, **keys)
