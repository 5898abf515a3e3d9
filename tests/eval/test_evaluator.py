"""nearlight.evaluate and nearlight.Evaluator."""

import contextlib
import json
import os
import pickle
import select
import signal
import subprocess
import sys
import time
import typing
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from eval_support import DEVICES, ENTRY, ENVIRONMENT, ROOT, copy_task, write
from needed_device import require

import nearlight

COPY = "def run(x, kind):\n    return x.clone()\n"
COPY_IN_C = "for (int at = 0; at < 4096; ++at) ((float*)out[0].data)[at] = ((float*)in[0].data)[at];"


def in_c(body):
    entry = ENTRY.replace("size_t,", "size_t ins,", 1).replace("size_t,", "size_t outs,")
    return "#include <fcntl.h>\n#include <unistd.h>\n" + entry % (body + COPY_IN_C)


def python_task(folder, reference=COPY, **options):
    (copy_task(folder, **options) / "reference.cpp").unlink()
    return write(folder, reference_py=reference)


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    return python_task(tmp_path_factory.mktemp("python") / "a task")


@pytest.fixture(scope="module")
def native_task(tmp_path_factory):
    """It needs no PyTorch, so a new worker costs little."""
    return copy_task(tmp_path_factory.mktemp("native") / "task")


@pytest.fixture(scope="module")
def warm():
    with nearlight.Evaluator("cpu", ENVIRONMENT) as evaluator:
        yield evaluator


def processes_of(mark):
    """By their ids, the command lines of all that descend from one whose environment has this MARK."""
    found = {}
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if f"MARK={mark}".encode() in (folder / "environ").read_bytes().split(b"\0"):
                found[int(folder.name)] = (folder / "cmdline").read_text().split("\0")
    return found


def await_end_of(mark):
    deadline = time.monotonic() + 20
    while left := processes_of(mark):
        assert time.monotonic() < deadline, left
        time.sleep(0.05)


def kill_worker(mark):
    [worker] = [number for number, words in processes_of(mark).items() if words[1] == "worker"]
    os.kill(worker, signal.SIGKILL)


class Hang:
    """A solution that starts a daemon and hangs, the first `times` times that it is called."""

    def __init__(self, folder, times=9):
        os.mkfifo(folder / "pipe")
        self.pipe = os.open(folder / "pipe", os.O_RDWR)
        (folder / "calls").touch()
        self.source = in_c(f"""int calls = open("{folder}/calls", O_WRONLY | O_APPEND);
          if (write(calls, "!", 1) && lseek(calls, 0, SEEK_CUR) <= {times}) {{
            if (fork() == 0 && setsid() && write(open("{folder}/pipe", O_WRONLY), "!", 1)) sleep(60);
            sleep(60);
          }}""")

    def await_start(self):
        assert select.select([self.pipe], [], [], 60)[0]
        os.read(self.pipe, 1)


@pytest.fixture
def marked(tmp_path):
    with nearlight.Evaluator("cpu", ENVIRONMENT | {"MARK": str(tmp_path)}) as evaluator:
        yield evaluator


VERDICTS = [
    ("passed", COPY, ""),
    ("passed", "\ufeff" + COPY.replace("\n", "\r\n"), ""),
    ("wrong", "def run(x, kind): return x + 1", "elements differ"),
    ("wrong_shape", "def run(x, kind): return x[1:]", "expected the shape"),
    ("wrong_dtype", "def run(x, kind): return x.double()", "expected float32"),
    ("foul", "def run(x, kind): y = x.clone(); x.zero_(); return y", "changed its input"),
    ("error", "def run(x, kind): __import__('os').abort()", "signal 6"),
    ("error", "raise SystemExit(0)", "SystemExit"),
    ("compile_error", "def run(", "never closed"),
    ("compile_error", "", "no function 'run'"),
    ("compile_error", "x = '\ud800'", "solution.py"),
    ("compile_error", COPY + "\0", "zero byte"),
    ("compile_error", COPY + "#" * (16 << 20), "over 16 MiB"),
]


@pytest.mark.parametrize(("verdict", "source", "cause"), VERDICTS, ids=range(len(VERDICTS)))
def test_whatever_a_solution_does_is_a_verdict(warm, task, verdict, source, cause):
    result = warm.evaluate(task, source)
    assert (result.verdict, result.passed, bool(result)) == (verdict, *[verdict == "passed"] * 2)
    assert cause in result.message
    assert cause in str(result)
    assert pickle.loads(pickle.dumps(result)) == result


def test_a_hang_and_a_broken_reference_are_verdicts_too(warm, task, tmp_path):
    assert warm.evaluate(task, "import time; time.sleep(60)", timeout=1).verdict == "timeout"
    broken = python_task(tmp_path / "task", "def run(x, kind): raise KeyError")
    assert warm.evaluate(broken, COPY).verdict == "invalid_reference"
    (copy_task(tmp_path / "native") / "reference.cpp").write_text(in_c("__builtin_trap();"))
    assert warm.evaluate(tmp_path / "native", in_c(""), language="c").verdict == "invalid_reference"


def test_the_verdicts_are_those_of_the_command():
    table = (ROOT / "docs/eval.md").read_text().partition("## Verdicts")[2].split("\n\n")[1]
    words = [word.strip("` ") for row in table.splitlines()[2:] for word in row.split("|")[2].split(",")]
    assert sorted(words) == sorted(typing.get_args(nearlight.Verdict))


@pytest.mark.parametrize("device", DEVICES)
def test_a_result_has_the_figures_of_its_cases(warm, tmp_path, device):
    require(device)
    task = python_task(tmp_path / "task", cases="{ KIND = 0 }, { KIND = 1, timed = false }")
    with nearlight.Evaluator(device, ENVIRONMENT) as own:
        evaluator = warm if device == "cpu" else own
        result = evaluator.evaluate(task, COPY, seed=7, draws=2)
        failed = evaluator.evaluate(task, "def run(x, kind):\n    print('hello')\n    return x + kind")
    timed, untimed = result.cases
    assert (result.seed, result.report["protocol"]["checked_draws"]) == (7, 2)
    assert result.device.startswith(device)
    assert (timed.axes["KIND"], timed.error, untimed.number, untimed.time_us) == (0, 0, 2, None)
    assert result.time_us == pytest.approx(timed.time_us)
    assert result.speedup == pytest.approx(timed.baseline_us / timed.time_us)
    assert timed.share_of_bound == pytest.approx(timed.bound_us / timed.time_us)
    assert [case.verdict for case in failed.cases] == ["passed", "wrong"]
    assert (failed.verdict, failed.time_us, failed.speedup) == ("wrong", None, None)
    assert "hello" in failed.log
    assert failed.seed != 7
    assert failed.report["protocol"]["checked_draws"] != 2
    assert failed.report["ceilings"] == result.report["ceilings"]


def test_peers_may_be_left_out(warm, tmp_path):
    task = write(python_task(tmp_path / "task", cases="{ KIND = 0 }"), baseline_py=COPY)
    (task / "peer_broken.py").write_text("raise KeyError")
    assert "the peer broken" in warm.evaluate(task, COPY).cases[0].message
    assert warm.evaluate(task, COPY, peers=False).cases[0].message == ""


def test_solutions_share_an_import_of_pytorch_and_nothing_else(warm, task):
    probe = "import os, torch\nprint(os.getpid(), id(torch), hasattr(torch, 'mark'))\ntorch.mark = 1\n"
    first, second = (warm.evaluate(task, probe + COPY).cases[0].log.split() for _ in range(2))
    assert first[0] != second[0]
    assert first[1:] == second[1:] == [first[1], "False"]


def test_files_and_tasks_are_found_from_the_current_folder(warm, task, tmp_path, monkeypatch):
    write(tmp_path, mine_py="from part import run\nopen('part.py').close()", part_py=COPY)
    (tmp_path / "-task").symlink_to(task)
    monkeypatch.chdir(tmp_path)
    assert warm.evaluate("-task", Path("mine.py")).passed
    with pytest.raises(ValueError, match=r"pass Path\('mine.py'\)"):
        warm.evaluate(task, "mine.py")


@pytest.mark.parametrize(
    ("change", "error", "cause"),
    [
        ({"task": "no-such-task"}, ValueError, "neither a task's name.*-Bench; `nearlight task list` names"),
        ({"task": "Row_Gahter"}, ValueError, r"-Bench; did you mean row-gather\? `nearlight task list`"),
        ({"task": ROOT / "tasks"}, ValueError, "a folder of them"),
        ({"task": ""}, ValueError, "empty"),
        ({"task": None}, TypeError, "task must be"),
        ({"source": b"x"}, TypeError, "source must be"),
        ({"source": Path("absent.py")}, ValueError, "absent.py"),
        ({"source": Path("absent.py"), "language": "c"}, ValueError, "language is for"),
        ({"language": "rust"}, ValueError, "language must be"),
        ({"language": "cuda"}, ValueError, "needs a GPU"),
        ({"cases": 9}, ValueError, "matches no case"),
        ({"effort": "most"}, ValueError, "effort"),
        ({"timeout": 0}, ValueError, "above 0"),
        ({"seed": -1}, ValueError, "seed"),
        ({"precision": "fast"}, ValueError, "fast"),
    ],
)
def test_bad_usage_raises(warm, task, change, error, cause):
    with pytest.raises(error, match=cause):
        warm.evaluate(**{"task": task, "source": COPY} | change)


def test_a_gpu_that_is_hidden_is_not_used(native_task, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    evaluator = nearlight.Evaluator("cuda")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    with pytest.raises(RuntimeError, match=r"(?i)cuda|gpu"):
        evaluator.evaluate(native_task, COPY)


def test_a_killed_worker_costs_no_verdict(marked, native_task, tmp_path):
    assert marked.evaluate(native_task, in_c(""), language="c").passed
    kill_worker(tmp_path)
    await_end_of(tmp_path)
    hang = Hang(tmp_path, times=3)
    with ThreadPoolExecutor() as threads:
        for kills, verdict in ((2, "error"), (1, "passed")):
            call = threads.submit(marked.evaluate, native_task, hang.source, language="c")
            for _ in range(kills):
                hang.await_start()
                kill_worker(tmp_path)
            assert call.result().verdict == verdict
            assert ("the worker ended twice" in call.result().message) == (kills == 2)


def test_closing_ends_everything_at_once(marked, native_task, tmp_path):
    hang = Hang(tmp_path)
    with ThreadPoolExecutor() as threads:
        call = threads.submit(marked.evaluate, native_task, hang.source, language="c")
        hang.await_start()
        marked.close()
        assert not processes_of(tmp_path)
        assert "closed" in str(call.exception())
    with pytest.raises(ValueError, match="closed"):
        marked.evaluate(native_task, COPY)


def test_a_worker_outlives_its_first_thread_but_not_its_evaluator(native_task, tmp_path):
    evaluator = nearlight.Evaluator("cpu", ENVIRONMENT | {"MARK": str(tmp_path)})
    with ThreadPoolExecutor() as threads:
        assert threads.submit(evaluator.evaluate, native_task, in_c(""), language="c").result().passed
    before = processes_of(tmp_path)
    assert evaluator.evaluate(native_task, in_c(""), language="c").passed
    assert processes_of(tmp_path) == before != {}
    del evaluator
    assert not processes_of(tmp_path)


OWNER = """import os, signal, sys, nearlight
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
task, right, hang = sys.argv[1:]
os.environ["MARK"] = os.environ["MARK_OF_WORKER"]
def judge(source):
    return nearlight.evaluate(task, source, language="c", device="cpu").verdict
print(judge(right), "torch" in sys.modules, "ray" in sys.modules, flush=True)
if os.fork() == 0:  # it outlives the owner, with copies of its descriptors
    os._exit(len(sys.stdin.read()))
try:
    judge(hang)
except KeyboardInterrupt:
    print(judge(right.replace("= ((", "= -((")), flush=True)
judge(hang)
"""


def test_an_owner_may_be_interrupted_and_killed(native_task, tmp_path):
    hang = Hang(tmp_path)
    command = [sys.executable, "-c", OWNER, native_task, in_c(""), hang.source]
    environment = ENVIRONMENT | {"MARK_OF_WORKER": str(tmp_path), "PYTHONPATH": str(ROOT / "python")}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=environment, **pipes) as owner:
        assert owner.stdout.readline() == "passed False False\n"
        hang.await_start()
        owner.send_signal(signal.SIGINT)
        assert owner.stdout.readline() == "wrong\n"
        hang.await_start()
        assert processes_of(tmp_path)
        owner.kill()
        await_end_of(tmp_path)


def test_on_ray_no_verdict_is_lost(tmp_path):
    output = tmp_path / "verdicts.jsonl"
    output.write_text('{"candidate": 0, "verdict": "earlier"}\n{"candidate": 1, "ver')
    command = [sys.executable, ROOT / "examples/judge_candidates.py", output, "--count=7", "--kill-after=5"]
    environment = ENVIRONMENT | {"MARK": str(tmp_path), "PYTHONPATH": str(ROOT / "python"), "SPT_NOENV": "1"}
    done = subprocess.run(
        [*command, "--device=cpu", "--timeout=3"],
        env=environment,
        capture_output=True,
        text=True,
        timeout=170,
    )
    assert done.returncode == 0, done.stderr
    assert "killing an actor" in done.stdout
    verdicts = ["earlier", "wrong", "error", "timeout", "compile_error", "wrong_shape", "passed"]
    lines = map(json.loads, output.read_text().splitlines())
    assert [(line["candidate"], line["verdict"]) for line in lines] == list(enumerate(verdicts))
    await_end_of(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_a_spare_process_serves_one_solution_and_a_dead_one_none(tmp_path, device):
    require(device)
    probe = """import os, torch
print(os.getpid(), hasattr(torch, "mark"))
torch.mark = 1
def run(x, weight, eps):
    return torch.nn.functional.rms_norm(x.float(), weight.shape, weight.float(), eps).to(x.dtype)
"""
    with nearlight.Evaluator(device, {"TRITON_INTERPRET": "1", "MARK": str(tmp_path)}) as evaluator:

        def judged():
            result = evaluator.evaluate("rms-norm", probe, coverage="quick", effort="scan")
            assert result.passed, result.text
            return result.cases[0].log.split()

        first = judged()
        waiting = processes_of(tmp_path)
        second = judged()
        assert int(second[0]) in waiting.keys() - {int(first[0])}
        for process, command in processes_of(tmp_path).items():
            if any(word.endswith("nearlight_child") for word in command):
                os.kill(process, signal.SIGKILL)
        assert [first[1], second[1], judged()[1]] == ["False"] * 3
