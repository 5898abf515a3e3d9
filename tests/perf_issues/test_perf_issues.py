"""`nearlight bench perf-issues`, run as a user runs it."""

import collections
import json
import statistics

import pytest
from built_command import run_command
from needed_device import require

PARTS = [
    "GPU information",
    "Run metadata",
    "Case status",
    "Steady-state rows",
    "First-call diagnostics",
    "Timing boundaries",
]


def bench(folder, *arguments, hide_gpus=True):
    return run_command("bench", "perf-issues", *arguments, gpus=not hide_gpus, cwd=folder)


def test_without_a_gpu_the_run_is_not_complete(tmp_path):
    done = bench(tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    (folder,) = tmp_path.iterdir()
    raw, report = json.loads((folder / "raw.json").read_text()), (folder / "report.md").read_text()

    assert [line[3:] for line in report.splitlines() if line.startswith("## ")] == PARTS
    assert "Expected 77, selected 77, executed 36, unsupported 41, failed 0, missing 0" in report
    assert "Complete: no" in report
    assert raw["status"]["complete"] is False
    assert len({row["id"] for row in raw["rows"]}) == 77
    assert collections.Counter(row["family"] for row in raw["rows"]) == {
        "transfer": 36,
        "alloc_zero": 20,
        "small_blocks": 8,
        "batched_factorization": 11,
        "first_call_layouts": 2,
    }
    assert {row["status"] for row in raw["extra_rows"]} == {"unsupported"}
    for row in raw["rows"]:
        assert row["id"] in report
        if row["family"] == "transfer" or row["arm"] == "host-zero-upload":
            assert (row["status"], "median_ns" in row) == ("unsupported", False)
        elif row["family"] == "first_call_layouts":
            assert [layout["warmup"] for layout in row["layouts"]] == [True] + [False] * 22
        else:
            low, median, high = statistics.quantiles(row["samples_ns"], method="inclusive")
            assert (row["backend"], len(row["samples_ns"])) == ("nearlight-cpu", 3)
            assert (row["median_ns"], row["iqr_ns"]) == pytest.approx((median, high - low))


def test_chosen_cases_go_to_chosen_files(tmp_path):
    done = bench(tmp_path, "--case", "live16", "--case", "live1024", "--effort", "standard", "--json", "a b")
    assert (done.returncode, [path.name for path in tmp_path.iterdir()]) == (0, ["a b"])
    raw = json.loads((tmp_path / "a b").read_text())
    few, many = (row for row in raw["rows"] if row["status"] != "unselected")
    assert (raw["status"]["selected"], len(many["samples_ns"])) == (2, 7)
    assert many["speedup"] == pytest.approx(few["median_ns"] / many["median_ns"])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--case", "nothing"], "'nothing' is part of no case's id"),
        (["--device", "cuda"], "cuda:0"),
        (["--markdown", "absent/report.md"], "absent"),
        (["--markdown", "same", "--json", "./same"], "the same file"),
    ],
)
def test_bad_usage_is_refused_before_the_run(tmp_path, arguments, cause):
    done = bench(tmp_path, *arguments)
    assert (done.returncode, done.stdout, list(tmp_path.iterdir())) == (2, "", [])
    assert cause in done.stderr


@pytest.mark.slow
def test_on_a_gpu_the_run_is_complete(tmp_path):
    require("cuda")
    done = bench(tmp_path, "--device", "cuda", "--effort", "scan", "--markdown", "report.md", hide_gpus=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Complete: yes" in (tmp_path / "report.md").read_text()
