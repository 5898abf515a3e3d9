"""Several tasks at once, and compiling ahead."""

import itertools
import json
import re

import pytest
from eval_support import COPY, DEVICES, HEAD, copy_task, evaluate, read_trace, run, write

CONTRACT = """inputs = [{ name = "x", dtype = "float32", shape = ["N"] }]
outputs = [{ name = "y", dtype = "float32", shape = ["N"] }]
bytes = "8*N"
gate = { kind = "exact" }
cases = [{ N = 64 }, { N = 96 }]
"""
DOUBLE = "def run(x):\n    return x * 2\n"
# Its calls in a case are one check, one warm-up call and then the three that are timed.
NOTING = """import os, time
def run(x):
    start = time.monotonic()
    y = x * 2
    time.sleep(0.02)
    with open({log!r}, "a") as log:
        print({name!r}, os.getpid(), start, time.monotonic(), file=log)
    return y
"""
# It fails a few times in a row, from when it first sees a result that is a little off.
FAILING_CHECK = """def run(x, y, expected):
    with open({log!r}, "a") as log:
        if (log.tell() or (y != expected).any()) and log.tell() < {times}:
            log.write(".")
            raise RuntimeError("no memory")
    return (y - expected).abs()
"""


def doubling(folder, **files):
    contract = HEAD.replace("own", folder.name) + CONTRACT
    folder.parent.mkdir(exist_ok=True)
    return write(folder, task_toml=contract, reference_py=DOUBLE, **files)


def noted(log):
    return [line.split() for line in log.read_text().splitlines()]


@pytest.mark.parametrize("device", DEVICES)
def test_nothing_runs_beside_a_timed_call(tmp_path, device):
    log = tmp_path / "log"
    for name in "abc":
        doubling(tmp_path / "set" / name, solution_py=NOTING.format(log=str(log), name=name))
    done = evaluate(
        tmp_path / "set", "--effort=scan", "--jobs=3", "--record", f"{tmp_path}/r/", device=device
    )
    assert (done.code, len(done.trace), len(list(tmp_path.glob("r/*.json")))) == (0, 6, 3), (
        done.out + done.err
    )
    assert [task["summary"]["timed"] for task in done.report["tasks"]] == [2] * 3
    assert "[3/3] " in done.out
    assert "[alone]" not in done.out
    calls = {name: [(float(a), float(b)) for who, _, a, b in noted(log) if who == name] for name in "abc"}
    for one, other in itertools.permutations("abc", 2):
        for first, last in ((1, 4), (6, 9)):
            start, end = calls[one][first][0], calls[one][last][1]
            assert all(b < start or a > end for a, b in calls[other])


def test_what_fails_beside_other_jobs_is_judged_again_alone(tmp_path):
    def once(name):
        flag = str(tmp_path / name)
        fault = f"if not os.path.exists({flag!r}): os.mkdir({flag!r}); raise RuntimeError('status 3')\n"
        return f"import os\n{fault}{DOUBLE}"

    doubling(tmp_path / "set/a", solution_py=once("solution"))
    (doubling(tmp_path / "set/b") / "peer_hungry.py").write_text(once("peer"))
    done = evaluate(tmp_path / "set", "--effort=scan", "--jobs=2", "--record", f"{tmp_path}/r/")
    assert (done.code, done.out.count("[alone]")) == (0, 2), done.out + done.err
    assert all("no time" not in case["message"] for case in done.report["tasks"][1]["cases"])
    statuses = [json.loads(file.read_text())["run"]["spec"]["status"] for file in tmp_path.glob("r/*.json")]
    assert statuses == ["passed"] * 2


@pytest.mark.parametrize(("culprit", "times"), [("solution", 1), ("peer_near", 1), ("peer_near", 2)])
def test_a_check_that_fails_beside_other_jobs_runs_again_alone(tmp_path, culprit, times):
    task = doubling(tmp_path / "set/a", solution_py=DOUBLE)
    (task / f"{culprit}.py").write_text(DOUBLE.replace("* 2", "* 2 + 0.5"))
    gate = '"check", measures = [{ name = "gap", shape = ["N"], limit = 1 }]'
    check = FAILING_CHECK.format(log=str(tmp_path / "log"), times=times)
    write(task, task_toml=(task / "task.toml").read_text().replace('"exact"', gate), check_py=check)
    done = evaluate(tmp_path / "set", "--effort=scan", "--jobs=2", "--case=1")
    assert (done.code, done.out.count("[alone]")) == (0, 1), done.out + done.err
    assert "no time" not in done.out.partition("[alone]")[2]


def test_a_peer_that_is_wrong_or_declines_is_not_tried_again_alone(tmp_path):
    task = doubling(tmp_path / "set/a")
    (task / "peer_narrow.py").write_text("def run(x):\n    raise NotImplementedError('too much memory')\n")
    (task / "peer_singular.py").write_text("def run(x):\n    return x.new_zeros(2, 2).inverse()\n")
    (task / "peer_wrong.py").write_text("def run(x):\n    return x * 3\n")
    done = evaluate(tmp_path / "set", "--effort=scan", "--jobs=2", "--case=1")
    assert (done.code, done.out.count("[alone]"), done.out.count("gets no time")) == (0, 0, 3), done.out


def test_jobs_resume_only_when_asked(tmp_path):
    for name in "ab":
        write(copy_task(tmp_path / "set" / name, name=name), solution_cpp=COPY)
    command = ("bench", tmp_path / "set", "--device=cpu", "--jobs=2", "-o", trace := tmp_path / "trace.jsonl")
    for flags, code, lines in (([], 0, 2), ([], 2, 2), (["--resume"], 0, 2), (["--force"], 0, 4)):
        assert (run(*command, *flags).returncode, len(read_trace(trace))) == (code, lines)


def test_preparing_calls_what_compiles_once_in_each_case(tmp_path):
    log = tmp_path / "log"
    task = doubling(tmp_path / "task", solution_py=NOTING.format(log=str(log), name="solution"))
    for name in ("compile", "eager"):
        (task / f"peer_{name}.py").write_text(NOTING.format(log=str(log), name=name))
    (task / "peer_broken.py").write_text("compile(")
    done = run("bench", task, "--device=cpu", "--prepare")
    assert done.returncode == 0, done.stderr
    assert "case 2: the peer broken gets no time: " in done.stdout
    assert [name for name, *_ in noted(log)] == ["compile", "solution"] * 2
    assert len({process for _, process, *_ in noted(log)}) == 2


def test_preparing_starts_with_what_has_the_most_to_compile(tmp_path):
    doubling(tmp_path / "set/a-plain")
    doubling(tmp_path / "set/b-long").joinpath("reference.py").write_text(DOUBLE + "# longer\n")
    contract = doubling(tmp_path / "set/c-solved", solution_py=DOUBLE) / "task.toml"
    small = "".join(f", {{ N = {size}, timed = false }}" for size in (3, 5))
    contract.write_text(contract.read_text().replace("{ N = 96 }", "{ N = 96 }" + small))
    done = run("bench", "set", "--device=cpu", "--prepare", "--jobs=1", cwd=tmp_path)
    assert re.findall(r"\] set/(\w)", done.stdout) == ["c", "c", "b", "a"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--jobs=0"], "--jobs: expected a number from 1"),
        (["--jobs=2", "-o", "/dev/stdout"], "-o must be a new file or a trace"),
        (["--jobs=2", "--device=cuda:99"], "cuda"),
        (["--prepare", "--device=tpu"], "expected auto, cpu"),
        (["--prepare", "--json=report.json"], "--prepare has no results"),
    ],
)
def test_bad_usage_is_named_once(tmp_path, flags, cause):
    done = run("bench", "roll", "transpose", *flags, cwd=tmp_path)
    assert (done.returncode, done.stderr.count("nearlight: ")) == (2, 1)
    assert cause in done.stderr.lower()
