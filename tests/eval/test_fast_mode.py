"""`--precision fast` and `--draws`: who is told, which gate holds, and what is kept apart."""

import json

import pytest
from eval_support import DEVICES, ENTRY, copy_task, evaluate, read_trace, run, write
from needed_device import require

GATE = '{ kind = "relative_l2", limit = 1e-5, fast_limit = 7e-4 }'
FAST = ("--precision", "fast")
SCALED = ENTRY % "for (int i = 0; i < 4096; ++i) DATA(float, *out)[i] = DATA(float, *in)[i] * (%s);"
ROUGH_IF_ASKED = SCALED % "nearlight_task_is_fast(context) ? 1.0003F : 1.0F"


@pytest.fixture
def task(tmp_path):
    folder = copy_task(tmp_path / "task", "{ KIND = 0 }", gate=GATE)
    (folder / "instruction.md").write_text("Copy.\n")
    return write(folder, solution_cpp=ROUGH_IF_ASKED)


@pytest.mark.parametrize("command", ["bench", "eval"])
@pytest.mark.parametrize(("mode", "error"), [("accurate", 0), ("fast", 3e-4)])
def test_the_solution_is_told_and_the_reports_say(task, tmp_path, command, mode, error):
    # This baseline would fail its gate if it were told too.
    write(task, baseline_cpp=SCALED % "nearlight_task_is_fast(context) ? 2.0F : 1.0F")
    done = run(command, task, "--device", "cpu", "--precision", mode, "--json", tmp_path / "run.json")
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"\nprecision {mode}: " in done.stdout
    report = json.loads((tmp_path / "run.json").read_text())
    assert report["protocol"]["precision"] == mode
    assert report["cases"][0]["error"] == pytest.approx(error, rel=0.01)
    assert report["cases"][0]["baseline"]


def test_each_mode_has_its_limit(task, tmp_path):
    write(tmp_path, rough_cpp=SCALED % "1.0003F", rougher_cpp=SCALED % "1.0008F")
    assert "limit of 1e-05" in evaluate(task, "--solution", tmp_path / "rough.cpp").out
    assert "limit of 0.0007" in evaluate(task, "--solution", tmp_path / "rougher.cpp", *FAST).out


def test_an_older_callers_context_never_asks_for_fast(task, tmp_path):
    older = "[&] { auto older = *context; older.struct_bytes = 64; return nearlight_task_is_fast(&older); }()"
    write(tmp_path, older_cpp=SCALED % f"{older} ? 2.0F : 1.0F")
    assert evaluate(task, "--solution", tmp_path / "older.cpp", *FAST).code == 0


@pytest.mark.parametrize("command", ["bench", "eval", "profile"])
def test_a_task_without_a_fast_mode_refuses(tmp_path, command):
    done = run(command, copy_task(tmp_path), *FAST)
    assert (done.returncode, done.stdout) == (2, "")
    assert "test/copy has no fast mode" in done.stderr


def test_a_set_runs_the_tasks_that_have_one_and_names_the_rest(task, tmp_path):
    done = run("bench", task, copy_task(tmp_path / "other", name="other"), "--device", "cpu", *FAST)
    assert done.returncode == 2
    assert "test/copy (fast)" in done.stdout
    assert "not evaluated: test/other has no fast mode" in done.stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("convnext-backward", "--precision", "rough"), "accurate,fast"),
        (("convnext-backward", "--draws", "0"), "from 1 to 4000"),
        (("convnext-backward", "--draws", "4001"), "from 1 to 4000"),
        (("perf-issues", *FAST), "no fast mode"),
        (("perf-issues", "--draws", "3"), "no --draws"),
    ],
)
def test_bad_flags_exit_2(arguments, cause):
    done = run("bench", *arguments, "--device", "cpu")
    assert (done.returncode, done.stdout) == (2, "")
    assert cause in done.stderr


def test_a_fast_limit_must_be_the_looser(tmp_path):
    done = run("eval", copy_task(tmp_path, gate=GATE.replace("7e-4", "1e-6")))
    assert done.returncode == 2
    assert "fast_limit: must be above 'limit'" in done.stderr


def test_no_run_is_resumed_or_imported_as_another(task, tmp_path):
    trace = tmp_path / "trace.jsonl"
    for flags, lines in [((), 1), (FAST, 2), ((), 2), (FAST, 2)]:
        assert run("eval", task, "--device", "cpu", "-o", trace, "--resume", *flags).returncode == 0
        assert len(read_trace(trace)) == lines
    assert [line["definition"] for line in read_trace(trace)] == ["test/copy", "test/copy (fast)"]
    done = run("record", "import", trace, "-o", f"{tmp_path}/records/")
    assert done.returncode == 0, done.stderr
    assert run("record", "rank", tmp_path / "records").stdout.count("\ngroup ") == 2

    run("eval", task, "--device", "cpu", "-o", trace, "--resume", "--draws", "7")
    assert [line["nearlight"]["draws_passed"] for line in read_trace(trace)] == [1, 1, 7]


def test_records_of_the_two_modes_are_neither_ranked_nor_compared_together(task, tmp_path):
    files = [tmp_path / f"{mode}.json" for mode in ("accurate", "fast")]
    for file in files:
        assert (
            run("bench", task, "--device", "cpu", "--precision", file.stem, "--record", file).returncode == 0
        )
        assert run("record", "verify", file).returncode == 0
    assert [json.loads(file.read_text())["results"].get("precision") for file in files] == [None, "fast"]
    ranking = run("record", "rank", tmp_path).stdout
    assert ranking.count("\ngroup ") == 2
    assert "test/copy (fast) on " in ranking
    comparison = run("record", "compare", *files)
    assert comparison.returncode == 2
    assert "Task: test/copy in A; test/copy (fast) in B" in comparison.stdout


def test_the_audit_covers_the_fast_gate(task):
    assert "with --precision fast, relative L2 error up to 0.0007" in run("task", "show", task).stdout
    done = run("task", "check", task)
    assert done.returncode == 0, done.stdout
    copy_task(task, gate=GATE.replace("7e-4", "2"))
    done = run("task", "check", task)
    assert done.returncode == 1
    assert "fast: the gate accepts zeros" in done.stdout


@pytest.mark.parametrize("device", DEVICES)
def test_our_backward_pass_passes_in_the_fast_mode(device):
    outcome = evaluate("convnext-backward", "--case", "1", "--draws", "2", *FAST, device=device)
    assert outcome.code == 0, outcome.out + outcome.err
    assert outcome.cases[0]["draws_passed"] == 2


def test_profile_takes_the_fast_mode():
    require("cuda")
    done = run("profile", "convnext-backward", "--case", "1", *FAST)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "\nprecision fast: " in done.stdout
