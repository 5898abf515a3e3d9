"""Wrong kernels fail, right ones pass, and a task's faults are not laid on a solution."""

import json

import pytest
from eval_support import COPY, DEVICES, ENTRY, HEAD, copy_task, evaluate, run, write

SOL_PASSES = "SOL-ExecBench's harness would have passed it"


def tensor(*shape, dtype="float32"):
    return {"shape": list(shape), "dtype": dtype}


def judge(folder, reference, kernels, inputs, outputs, tolerance=None, device="cpu"):
    """A case for each kernel, which is the body of a function of the inputs."""
    names = ", ".join(inputs)
    definition = {
        "name": "p",
        "axes": {},
        "inputs": inputs | {"which": {"shape": None, "dtype": "int64"}},
        "outputs": outputs,
        "reference": f"import torch\ndef run({names}, which):\n    {reference}\n",
    }
    drawn = {name: {"type": "random"} for name in inputs}
    workloads = [
        {
            "uuid": str(which),
            "axes": {},
            "inputs": drawn | {"which": {"type": "scalar", "value": which}},
            "tolerance": tolerance or {},
        }
        for which in range(len(kernels))
    ]
    branches = "".join(f"    if which == {which}: {kernel}\n" for which, kernel in enumerate(kernels))
    write(
        folder,
        definition_json=json.dumps(definition),
        workload_jsonl="\n".join(map(json.dumps, workloads)),
        solution_py=f"import torch\ndef run({names}, which):\n{branches}",
    )
    return evaluate(folder, "--effort", "scan", "--seed", "1", device=device).cases


def verdicts(cases):
    return [case["verdict"] for case in cases]


@pytest.mark.parametrize("device", DEVICES)
def test_an_integer_matches_only_if_it_is_equal_and_the_ratio_still_holds(tmp_path, device):
    kernels = [
        "return x.argmax(1)",
        "y = x.argmax(1); y[0] += 1; return y",
        "return x.argmax(1).bfloat16().long()",
        "return x.argmax(1) * 2",
    ]
    cases = judge(
        tmp_path,
        kernels[0],
        kernels,
        {"x": tensor(200, 3000)},
        {"best": tensor(200, dtype="int64")},
        device=device,
    )
    assert verdicts(cases) == ["passed", "passed", "wrong", "wrong"]
    assert "99% of an integer result must be equal" in cases[2]["message"]
    assert [SOL_PASSES in case["message"] for case in cases[2:]] == [True, False]


@pytest.mark.parametrize("device", DEVICES)
def test_a_result_that_is_hardly_nearer_than_zeros_fails_under_any_atol(tmp_path, device):
    right = ["return x.softmax(1)", "return x.bfloat16().softmax(1).float()"]
    wrong = [
        "y = x.softmax(1); y[1:] = 0; return y",
        "y = x.softmax(1); y[-4:] = 0; return y",
        "return x.softmax(1) / 100",
        "return x.softmax(1).roll(1, 0)",
    ]
    shape = tensor(64, 4096)
    cases = judge(tmp_path, right[0], right + wrong, {"x": shape}, {"y": shape}, device=device)
    assert verdicts(cases) == ["passed"] * 2 + ["wrong"] * 4
    assert all("hardly nearer than zeros" in case["message"] for case in cases[2:])
    assert all(SOL_PASSES in case["message"] for case in cases[2:])


@pytest.mark.parametrize("device", DEVICES)
def test_a_reference_that_is_only_rounding_noise_fails_no_honest_kernel(tmp_path, device):
    reference = "return (x - x.mean(1, keepdim=True)).sum(1)"
    kernels = ["x = x.double(); return (x - x.mean(1, keepdim=True)).sum(1).float()", "return x.sum(1)"]
    cases = judge(tmp_path, reference, kernels, {"x": tensor(64, 100)}, {"y": tensor(64)}, device=device)
    assert verdicts(cases) == ["passed", "wrong"], cases[0]["message"]


def test_a_small_result_that_is_sensitive_to_its_inputs_is_no_noise(tmp_path):
    kernels = ["return 5e-3 * (x.abs() * torch.arange(256)).cos()", "return x * 0", "return x * 1e-9"]
    shape = tensor(64, 256)
    cases = judge(tmp_path, kernels[0], kernels, {"x": shape}, {"y": shape})
    assert verdicts(cases) == ["passed", "wrong", "wrong"]


@pytest.mark.parametrize(
    ("reference", "cause"),
    [
        ("return (-x.abs()).log()", "is all NaN or infinite"),
        ("return x / 0", "is all NaN or infinite"),
        ("return torch.nn.functional.dropout(x)", "draws random numbers"),
        ("import random; return x * random.SystemRandom().uniform(1, 1000)", "draws random numbers"),
    ],
)
def test_a_reference_that_can_judge_nothing_is_the_tasks_fault(tmp_path, reference, cause):
    (case,) = judge(tmp_path, reference, [reference], {"x": tensor(64)}, {"y": tensor(64)})
    assert (case["verdict"], cause in case["message"]) == ("invalid_reference", True), case["message"]


def test_a_native_reference_of_nan_passes_no_idle_kernel(tmp_path):
    reference = ENTRY % 'for (int i = 0; i < 4096; ++i) DATA(float, *out)[i] = __builtin_nanf("");'
    (case,) = evaluate(write(copy_task(tmp_path), reference_cpp=reference, solution_cpp=ENTRY % "")).cases
    assert case["verdict"] == "invalid_reference"


def test_a_reference_that_ignores_its_inputs_gets_a_warning(tmp_path):
    reference = "return x.softmax(1).sum(1) * torch.arange(64), x.sum(1)"
    (case,) = judge(
        tmp_path, reference, [reference], {"x": tensor(64, 8)}, {"y": tensor(64), "z": tensor(64)}
    )
    assert case["verdict"] == "passed"
    assert [warning.split(" ignores the inputs")[0] for warning in case["warnings"]] == ["the reference's y"]


@pytest.mark.parametrize("device", DEVICES)
def test_an_input_that_the_reference_updates_is_compared(tmp_path, device):
    kernels = [
        f"{update}; return 2 * k"
        for update in ("cache[3] = k", "pass", "cache[4] = k", "cache.fill_(torch.nan)", "cache[3:5] = k")
    ]
    inputs = {"k": tensor(64), "cache": tensor(1000, 64)}
    cases = judge(tmp_path, kernels[0], kernels, inputs, {"y": tensor(64)}, device=device)
    assert verdicts(cases) == ["passed"] + ["wrong"] * 4
    assert "cache, an input that the reference updates" in cases[1]["message"]
    assert SOL_PASSES in cases[1]["message"]


def test_an_input_that_a_native_reference_updates_is_compared(tmp_path):
    update = COPY.replace("  return 0;", "  static_cast<float*>(inputs[0].data)[7] += 1;\n  return 0;")
    task = write(copy_task(tmp_path), reference_cpp=update, idle_cpp=COPY)
    assert verdicts(evaluate(task).cases) == ["passed"]
    assert run("bench", task, "--device", "cpu").returncode == 0
    assert verdicts(evaluate(task, "--solution", task / "idle.cpp").cases) == ["wrong"]


def test_a_tasks_regimes_reach_its_input_maker_and_are_not_timed(tmp_path):
    contract = """inputs = [{ name = "x", dtype = "float32", shape = [64] }]
outputs = [{ name = "y", dtype = "float32", shape = [64] }]
bytes = 512
gate = { kind = "relative_l2", limit = 1e-5 }
regimes = ["void", "large"]
cases = [{}]
"""
    reference = """import torch
def get_inputs(axes, device, regime):
    return {"x": torch.randn(64) * {"": 1, "large": 100, "void": torch.nan}[regime]}
def run(x):
    return x.clone()
"""
    honest = """calls = []
def run(x):
    calls.append(bool(x.abs().max() < 8))
    assert calls == [True, False, False, True, True, True, True][: len(calls)]
    return x.clone()
"""
    clamps = "def run(x):\n    return x.clamp(-8, 8)\n"
    write(tmp_path, task_toml=HEAD + contract, reference_py=reference, solution_py=honest, clamps_py=clamps)
    assert [case["message"] for case in evaluate(tmp_path).cases] == [None]
    (case,) = evaluate(tmp_path, "--solution", tmp_path / "clamps.py").cases
    assert case["message"].startswith("the regime 'large': y: ")


QR = """def run(count, size, kind, graded, a, q, r):
    a, q, r = (t[:, 0].view(count, size, size).mT for t in (a, q, r))
    q[:], r[:] = factor(a)
def by_lapack(a):
    q, r = torch.linalg.qr(a)
    signs = torch.where(r.diagonal(0, 1, 2) < 0, -1, 1)
    return q * signs[:, None], r * signs[:, :, None]
def by_gram_schmidt(a):
    q = torch.zeros_like(a)
    for j in range(a.shape[-1]):
        v = a[..., j : j + 1]
        for _ in range(2):
            v = v - q @ (q.mT @ v)
        q[..., j : j + 1] = v / v.norm(dim=1, keepdim=True)
    return q, (q.mT @ a).triu()
def by_first_block(a):
    return (by_gram_schmidt if torch.linalg.cond(a[0]) < 1e8 else by_lapack)(a)
"""
FAULTS = [
    (
        "run-length-encode",
        "one-bit",
        """def run(keys, runs):
    _, lengths = torch.unique_consecutive(keys & 1, return_counts=True)
    return keys[lengths.cumsum(0) - lengths], lengths.int()
""",
    ),
    (
        "top-k",
        "small",
        """def run(scores, best):
    if scores.shape[1] > 1000:
        scores = scores.masked_fill(scores < 1, 0)
    best.copy_(scores.sort(dim=1, descending=True, stable=True).indices[:, : best.shape[1]])
""",
    ),
    ("row-gather", "large", "def run(table, rows):\n    return table[rows.long()].clamp(-8, 8)\n"),
    ("transpose", "subnormal", "def run(x):\n    return x.half().T.bfloat16()\n"),
    ("batched-qr", "zero-columns", QR + "factor = by_gram_schmidt\n"),
    ("batched-qr", "mixed", QR + "factor = by_first_block\n"),
]


@pytest.mark.parametrize(("task", "regime", "source"), FAULTS, ids=[f"{t}-{r}" for t, r, _ in FAULTS])
def test_a_kernel_that_is_right_only_for_the_timed_draws_fails_a_shipped_task(tmp_path, task, regime, source):
    write(tmp_path, kernel_py="import torch\n" + source)
    chosen = ("--case", "1") if task == "batched-qr" else ()
    cases = evaluate(task, "--solution", tmp_path / "kernel.py", "--seed", "1", *chosen).cases
    wrong = [case["message"] for case in cases if case["verdict"] == "wrong"]
    assert any(message.startswith(f"the regime '{regime}': ") for message in wrong), wrong


@pytest.mark.whole_gpu
def test_a_gather_with_32_bit_offsets_fails(tmp_path):
    source = """def run(table, rows):
    starts = rows.long() * table.shape[1] % 2**31
    return table.flatten()[starts[:, None] + torch.arange(table.shape[1], device=rows.device)]
"""
    write(tmp_path, kernel_py="import torch\n" + source)
    chosen = ("--case", "V=100", "--case", "V=270000", "--effort", "scan")
    outcome = evaluate("row-gather", "--solution", tmp_path / "kernel.py", *chosen, device="cuda")
    assert verdicts(outcome.cases) == ["passed", "wrong"]
