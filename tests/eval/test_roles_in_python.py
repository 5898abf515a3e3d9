"""Quantized results, small updates, checks and peers, for tasks whose reference is Python."""

import json
import re

import pytest
from eval_support import COPY, DEVICES, HEAD, copy_task, evaluate, run, write

X = 'inputs = [{ name = "x", dtype = "float32", shape = ["N", 256] }]\n'
NORM = 'gate = { kind = "relative_l2", limit = 1e-5 }\n'
SMALL = 'bytes = "4*N"\ncases = [{ N = 64, timed = false }]\n'


def output(dtype="float32", more=""):
    return f'outputs = [{{ name = "y", dtype = "{dtype}", shape = ["N", 256]{more} }}]\n'


def returning(formula, arguments="x"):
    return f"import torch\ndef run({arguments}):\n    return {formula}\n"


INT8 = "(x {}).round().to(torch.int8)"
STEP = ("y + 1e-5 * x", "x, y")
CHECK = 'gate = { kind = "check", measures = [{ name = "residual", shape = ["N"], limit = 1e-6 }] }\n'
ONE_STEP = 'gate = { kind = "elementwise", atol = 1, rtol = 0 }\n'
IN_PLACE = ', in_place = true, gate = { kind = "change", limit = 1e-5 }'
SPARSE = output("bfloat16", IN_PLACE.replace("1e-5", "1e-3")) + NORM
PICKS = 'outputs = [{ name = "y", dtype = "int64", shape = ["N"], compare = false }]\n'
ROW = "(torch.arange(len(x), device=x.device)[:, None] == {})"


def adding(step, dtype="bfloat16"):
    return returning(f"(y.double() + {step}).to(torch.{dtype})", "x, y")


# The contract, the reference, an honest solution, a wrong one, and the cause that the wrong one is given.
KINDS = {
    "fp8": (
        output("float8_e4m3fn") + 'gate = { kind = "relative_l2", limit = 1e-3 }\n',
        *[returning("x.to(torch.float8_e4m3fn)")] * 2,
        returning("(1.01 * x).to(torch.float8_e4m3fn)"),
        "relative L2 error",
    ),
    "int8": (
        output("int8") + ONE_STEP,
        returning(INT8.format("* 20")),
        returning(INT8.format("* 20.001")),
        returning("(x * 20).to(torch.int8)"),
        "are codes one step off, and only 1% may be",
    ),
    "update": (
        output(more=IN_PLACE) + NORM,
        returning("y.double() + 1e-5 * x", STEP[1]),
        returning(*STEP),
        returning("y + 0.9e-5 * x", STEP[1]),
        "against a limit of 1.19209e-07",
    ),
    "sparse-update": (
        SPARSE,
        *[adding(f"0.1 * x * {ROW.format(3)}", dtype) for dtype in ("float64", "bfloat16")],
        adding(f"0.098 * x * {ROW.format(3)}"),
        "updated elements differ",
    ),
    "skipped-row": (
        output(more=IN_PLACE) + NORM,
        *[adding("6e-7 * y", dtype) for dtype in ("float64", "float32")],
        adding(f"6e-7 * y * ~{ROW.format(3)}", "float32"),
        "miss half or more of a change",
    ),
    "biased-row": (
        output("int8") + 'gate = { kind = "codes", share = 0.03 }\n',
        *[returning(INT8.format("* 20"))] * 2,
        returning(INT8.format(f"* 20 + {ROW.format(3)}")),
        "of one row or slice are codes one step off",
    ),
    "index": (
        PICKS + CHECK,
        *[returning("x.argmax(1)")] * 2,
        returning("x.argmax(1) + 256"),
        "the task's check cannot take these results: check.py:3: ",
    ),
    "check": (
        output(more=", compare = false") + CHECK,
        returning("x.abs()"),
        returning("-x"),
        returning("x.where(x < 3, 0)"),
        "residual: ",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_each_gate_passes_an_honest_kernel_and_fails_a_wrong_one(tmp_path, device):
    check = returning("(y.abs() - expected).abs().amax(1)", "x, y, expected")
    checks = {"index": returning("x.amax(1) - x.cpu().gather(1, y.cpu()[:, None])[:, 0].to(x)", "x, y, _")}
    # Both kernels are cases of one task, since each task starts CUDA in three new processes.
    cases = 'bytes = "4*N"\ncases = [{ N = 64, timed = false }, { N = 65, timed = false }]\n'
    for name, (contract, reference, honest, wrong, _) in KINDS.items():
        arguments = re.findall(r"run\((.*)\):", honest)[0]
        either = returning(f"(wrong if len(x) == 64 else honest)({arguments})", arguments)
        solution = honest.replace("def run", "def honest") + wrong.replace("def run", "def wrong") + either
        files = {"reference_py": reference, "solution_py": solution, "check_py": checks.get(name, check)}
        write(tmp_path / name, task_toml=HEAD + X + contract + cases, **files)
    done = evaluate(tmp_path, "--effort=scan", "--seed=1", device=device)
    for name, task in zip(sorted(KINDS), done.report["tasks"], strict=True):
        wrong, honest = task["cases"]
        assert (honest["verdict"], wrong["verdict"]) == ("passed", "wrong"), done.out
        assert KINDS[name][-1] in wrong["message"]


@pytest.mark.parametrize(
    ("contract", "cause"),
    [
        (output() + 'gate = { kind = "codes" }\n', "the kind 'codes' is for 8-bit and 4-bit types"),
        (output("int8") + 'gate = { kind = "codes", share = 0.5 }\n', "share: must be at most 0.1"),
        (output() + 'gate = { kind = "change", limit = 1e-5 }\n', "is for an output with 'in_place = true'"),
        (output(more=', limit = 1, gate = { kind = "exact" }') + NORM, "goes with neither 'limit' nor"),
        (output("float8_e9m9") + NORM, "float8_e9m9"),
        (output() + CHECK, "has no check; add check.py"),
    ],
)
def test_a_faulty_contract_is_named(tmp_path, contract, cause):
    task = write(tmp_path, task_toml=HEAD + X + contract + SMALL, reference_py=returning("x"))
    done = run("bench", task, "--device=cpu")
    assert done.returncode == 2
    assert cause in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_the_baseline_is_the_fastest_peer_that_passes(tmp_path, device):
    def slow(seconds):
        return "import time\n" + returning(f"(x + 0, time.sleep({seconds}))[0] * 2")

    contract = HEAD + X + output() + NORM + SMALL.replace(", timed = false", "")
    task = write(
        tmp_path / "task", task_toml=contract, reference_py=returning("x * 2"), baseline_py=slow(0.2)
    )
    other = "cuda" if device == "cpu" else "cpu"
    peers = {
        "absent": "import no_such_package",
        "quick": slow(0),
        "wrong": returning("x"),
        f"idle_{other}": "",
    }
    for name, text in peers.items():
        (task / f"peer_{name}.py").write_text(text)
    done = evaluate(task, "--effort=scan", "--record", f"{tmp_path}/records/", device=device)
    (case,) = done.cases
    assert (case["verdict"], done.report["task"]["baseline"].rpartition(": ")[2]) == (
        "passed",
        "absent, quick, wrong",
    )
    assert case["message"].startswith(
        "the fastest baseline is the peer quick; the peer absent gets no time: "
    )
    assert "no_such_package" in case["message"]
    assert "the peer wrong gets no time: y: " in case["message"]
    (record,) = (tmp_path / "records").glob("*.json")
    assert "the fastest baseline is the peer quick" in json.dumps(json.loads(record.read_text())["results"])


def test_a_hopeless_baseline_stops_early_and_a_peer_must_compile(tmp_path):
    calls = tmp_path / "calls"
    counted = returning(f"(open({str(calls)!r}, 'a').write('.'), time.sleep(0.04), x * 2)[2]")
    lenient = """
def fail(graph, inputs):
    raise TypeError("no code")

run = torch.compile(run, backend=fail)
torch._dynamo.config.suppress_errors = True
"""
    task = write(
        tmp_path / "task",
        task_toml=HEAD + X + output() + NORM + SMALL.replace(", timed = false", ""),
        reference_py=returning("x * 2"),
        baseline_py="import time\n" + counted,
    )
    (task / "peer_quick.py").write_text(returning("x * 2"))
    (task / "peer_compile.py").write_text(returning("x * 2") + lenient)
    (case,) = evaluate(task, "--effort=standard", device="cpu").cases
    assert case["message"].startswith("the fastest baseline is the peer quick; the peer compile gets no time")
    assert len(calls.read_text()) <= 3 + 3  # 0.2 s of timed calls would be five


def test_a_peer_that_leaves_threads_behind_gets_no_time(tmp_path):
    task = write(
        tmp_path / "task",
        task_toml=HEAD + X + output() + NORM + SMALL.replace(", timed = false", ""),
        reference_py=returning("x * 2"),
    )
    leaving = "(threading.Thread(target=time.sleep, args=[9], daemon=True).start(), x * 2)[1]"
    (task / "peer_late.py").write_text("import threading, time\n" + returning(leaving))
    (case,) = evaluate(task, "--effort=scan", device="cpu").cases
    assert "the peer late gets no time: it left threads running" in case["message"]


@pytest.mark.parametrize(("slow", "calls", "steady"), [(0.05, 3, 0.02), (0.008, 7, 0.002)])
def test_a_baseline_that_is_slow_only_at_first_is_still_the_fastest(tmp_path, slow, calls, steady):
    def sleeping(seconds):
        return "import time\ncalls = []\n" + returning(f"(calls.append(0), time.sleep({seconds}), x * 2)[2]")

    task = write(
        tmp_path / "task",
        task_toml=HEAD + X + output() + NORM + SMALL.replace(", timed = false", ""),
        reference_py=returning("x * 2"),
        baseline_py=sleeping(f"{slow} * (len(calls) <= {calls})"),
    )
    (task / "peer_steady.py").write_text(sleeping(steady))
    (case,) = evaluate(task, "--effort=standard", device="cpu").cases
    assert case["message"] == "the fastest baseline is the task's own"


def test_a_peer_may_be_native_and_on_request(tmp_path):
    task = copy_task(tmp_path / "task", "{ KIND = 0 }")
    (task / "peer_plain.cpp").write_text(COPY)
    (task / "peer_kernel.cu").write_text("not for the CPU")
    with (task / "task.toml").open("a") as contract:
        contract.write("peers_on_request = true\n")

    def printed(*flags):
        done = run("eval", task, "--device=cpu", "-o", tmp_path / "trace.jsonl", "--resume", *flags)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    assert "peer" not in printed()
    with_peers = printed("--peers")  # which resumes nothing of the run without them
    assert "a peer: plain\n" in with_peers
    assert "the fastest baseline is" in with_peers
    assert "no time" not in with_peers
