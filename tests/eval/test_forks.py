"""Python children that are forked from one process, which has imported PyTorch."""

import json
import os
import select
import signal
import subprocess

import pytest
import torch
from built_command import COMMAND
from eval_support import DEVICES, ENVIRONMENT, copy_task, evaluate, write

from nearlight_child import reuse

COPY = "def run(x, kind):\n    return x.clone()\n"


def python_task(folder, solution, reference=COPY, **options):
    (copy_task(folder, name=folder.name, **options) / "reference.cpp").unlink()
    return write(folder, reference_py=reference, solution_py=solution)


@pytest.mark.parametrize("device", DEVICES)
def test_a_set_imports_pytorch_once_and_its_children_share_nothing(tmp_path, device):
    log = tmp_path / "log"
    probe = f"""import json, os, resource, signal, site, torch
facts = dict(
    started_as=site.started_as, own=os.getpid(), parent=os.getppid(), session=os.getsid(0),
    marked=hasattr(torch, "mark"), number=torch.rand(2).tolist(),
    blocked=len(signal.pthread_sigmask(signal.SIG_BLOCK, ())), core=resource.getrlimit(resource.RLIMIT_CORE),
    sockets=sum("socket:" in os.path.realpath(f"/proc/self/fd/{{n}}") for n in range(16)),
)
torch.mark = True
with open({str(log)!r}, "a") as file:
    file.write(json.dumps(facts) + "\\n")
"""
    site = write(tmp_path / "site", sitecustomize_py="import os, site\nsite.started_as = os.getpid()\n")
    for name in "ab":
        python_task(tmp_path / "set" / name, probe + COPY, probe + COPY)
    outcome = evaluate(tmp_path / "set", device=device, PYTHONPATH=str(site))
    assert outcome.code == 0, outcome.out + outcome.err
    children = [json.loads(line) for line in log.read_text().splitlines()]
    assert len({child["started_as"] for child in children}) == 1
    for key in ("own", "parent", "number"):
        assert len({str(child[key]) for child in children}) == 4
    for child in children:
        assert child["session"] == child["own"]
        assert (child["marked"], child["blocked"], child["core"]) == (False, 0, [0, 0])
        assert device == "cuda" or child["sockets"] == 1


def test_a_crash_or_a_hang_costs_one_case(tmp_path):
    solution = """import os, time
def run(x, kind):
    [lambda: 0, os.abort, lambda: os._exit(7), lambda: time.sleep(60)][kind]()
    return x.clone()
"""
    cases = ", ".join(f"{{ KIND = {kind}, timed = false }}" for kind in (1, 2, 3, 0))
    found = evaluate(python_task(tmp_path / "task", solution, cases=cases), "--timeout", 2).cases
    assert "was killed by signal 6" in found[0]["message"]
    assert "exited with status 7" in found[1]["message"]
    assert [case["verdict"] for case in found[2:]] == ["timeout", "passed"]


def test_a_pytorch_that_does_not_load_says_why(tmp_path):
    site = write(tmp_path / "site", torch_py="raise ImportError('a library is missing')\n")
    outcome = evaluate(python_task(tmp_path / "task", COPY), PYTHONPATH=str(site))
    assert outcome.code != 0
    assert "a library is missing" in outcome.cases[0]["log"]


@pytest.mark.parametrize("sent", [signal.SIGTERM, signal.SIGKILL])
def test_nothing_outlives_the_judge(tmp_path, sent):
    os.mkfifo(pipe := tmp_path / "pipe")
    # Every Python holds the pipe from its start, the one that forks the others too.
    held = f"import fcntl, os, site\nsite.end = fcntl.fcntl(os.open({str(pipe)!r}, os.O_WRONLY), 0, 100)\n"
    solution = """import os, site, time
def run(x, kind):
    if os.fork() == 0:
        os.setsid()
        os.write(site.end, b"!")
    time.sleep(60)
"""
    command = [COMMAND, "eval", python_task(tmp_path / "task", solution), "--device", "cpu"]
    environment = ENVIRONMENT | {"PYTHONPATH": str(write(tmp_path / "site", sitecustomize_py=held))}
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    with subprocess.Popen(command, env=environment) as process:
        with pipe.open("w"):
            assert select.select([reader], [], [], 60)[0]
        assert os.read(reader, 1) == b"!"
        process.send_signal(sent)
    assert select.select([reader], [], [], 20)[0], "a process still holds the pipe"
    os.close(reader)


PROBLEM = """import os, sys, torch
import helper
with open({log!r}, "a") as log:
    print(os.getpid(), helper.NAME, torch.backends.cudnn.allow_tf32, "MARK" in os.environ, file=log)
torch.backends.cudnn.allow_tf32, os.environ["MARK"] = False, "1"
class Model(torch.nn.Module):
    def forward(self, x):
        return x * 2
def get_inputs():
    return [torch.randn(64)]
def get_init_inputs():
    return []
"""


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_references_that_meet_only_themselves_share_processes_and_nothing_else(tmp_path, device):
    log = tmp_path / "log"
    (tmp_path / "set").mkdir()
    for name in "abc":
        write(tmp_path / "set" / name, problem_py=PROBLEM.format(log=str(log)), helper_py=f"NAME = {name!r}")
    outcome = evaluate(tmp_path / "set", "--effort=scan", device=device)
    assert outcome.code == 0, outcome.out + outcome.err
    loads = [line.split() for line in log.read_text().splitlines()]
    assert [facts for _, *facts in loads] == [[name, "True", "False"] for name in "aaabbbccc"]
    assert len({process for process, *_ in loads}) == 2


def test_a_child_that_has_lost_an_attention_kernel_is_not_used_again(tmp_path):
    try:
        with pytest.raises(SystemExit), reuse.leaving_no_trace(str(tmp_path)):
            torch.backends.cuda.enable_flash_sdp(False)
    finally:
        torch.backends.cuda.enable_flash_sdp(True)
