"""The ceiling at which a task's flops are charged."""

import pytest
from eval_support import DEVICES, copy_task, evaluate, run

DTYPES = ["bfloat16", "float32", "float64", "float8", "int8", "tf32"]


def charged(folder, dtype):
    with (copy_task(folder, "{ KIND = 0 }", name=dtype) / "task.toml").open("a") as contract:
        contract.write(f'flops = "1000*N"\nflops_dtype = "{dtype}"\n')
    return folder


@pytest.mark.parametrize("device", DEVICES)
def test_each_task_of_a_set_is_charged_at_its_own_ceiling(tmp_path, device):
    for dtype in DTYPES:
        (charged(tmp_path / dtype, dtype) / "solution.py").write_text(
            "def run(x, kind):\n    return x.clone()"
        )
    done = evaluate(tmp_path, "--effort=scan", device=device)
    assert done.code == 0, done.out + done.err
    for dtype, task in zip(DTYPES, done.report["tasks"], strict=True):
        if device == "cpu" and dtype != "float64":
            dtype = "float32"
        elif dtype == "float8" and task["device"]["compute_capability"] < 89:
            dtype = "bfloat16"
        assert task["ceilings"]["flops_dtype"] == dtype
        assert task["cases"][0]["bound_us"] >= 1e6 * 4096_000 / task["ceilings"]["flops_per_second"] * 0.999
    ceilings = {
        (one["ceilings"]["flops_dtype"], one["ceilings"]["flops_per_second"]) for one in done.report["tasks"]
    }
    assert len(ceilings) == len(dict(ceilings)) == len({rate for _, rate in ceilings})


def test_an_unknown_ceiling_is_named(tmp_path):
    done = run("bench", charged(tmp_path, "fp8"), "--device=cpu")
    assert done.returncode == 2
    assert "flops_dtype: expected one of bfloat16, float8, int8, tf32, float32, float64" in done.stderr
