import json
import subprocess
import sys

import pytest
from record_support import ROOT, invented, save, seal

SOLUTIONS = {"gather": "copy_rows(to, from);", "turn": "permute(to, from);", "own": "kernel<<<1, 1>>>();"}


def git(root, *arguments):
    command = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.com", *arguments]
    return subprocess.run(command, cwd=root, check=True, capture_output=True, text=True).stdout.strip()


def put(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def record_as_they_are(root, tasks):
    git(root, "init")
    git(root, "add", ".")
    git(root, "commit", "-m", "Measured")
    for task in tasks:
        document = invented(task, 1)
        document["operation"]["metadata"]["title"] = f"nearlight/{task}"
        document["results"]["nearlight"]["commit"] = git(root, "rev-parse", "HEAD")
        if task == "own":
            document["results"]["baseline"] += "; or, where one is faster, a peer: eager"
        save(seal(document), root / "records")


def due(root):
    command = [sys.executable, ROOT / "tools/refresh_records.py", "--root", root]
    return sorted(subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines())


@pytest.mark.parametrize(
    ("changed", "stale"),
    [
        ("tasks/layout/own/task.toml", ["own"]),
        ("tasks/layout/own/peer_eager.py", ["own"]),
        ("tasks/layout/own/instruction.md", []),
        ("tasks/layout/turn/peer_notes.md", ["turn"]),  # unchanged code, but its record timed no peer
        ("tasks/layout/shared.hpp", ["gather", "own", "turn"]),
        ("tasks/layout/tasks.py", []),
        ("src/ops/movement/cuda/copies.cu", ["gather"]),
        ("src/ops/movement/cpu.cpp", []),
        ("src/cuda/launch.cuh", ["gather", "turn"]),
        ("harness/table.cpp", []),
    ],
)
def test_only_the_runs_behind_a_change_are_stale(tmp_path, changed, stale):
    for task, code in SOLUTIONS.items():
        put(tmp_path / f"tasks/layout/{task}/solution.cpp", code)
    put(tmp_path / changed, "before")
    record_as_they_are(tmp_path, SOLUTIONS)
    put(tmp_path / changed, "after")
    assert due(tmp_path) == [f"{task} has changed" for task in stale]


@pytest.mark.parametrize(
    ("changed", "stale"), [("block/train", ["block-train has changed"]), ("layout/turn", [])]
)
def test_a_task_may_take_half_its_name_from_the_folder_above(tmp_path, changed, stale):
    for folder in ("block/train", "layout/turn"):
        put(tmp_path / "tasks" / folder / "solution.cpp", "before")
    record_as_they_are(tmp_path, ["block-train"])
    put(tmp_path / "tasks" / changed / "solution.cpp", "after")
    assert due(tmp_path) == stale


@pytest.mark.parametrize(
    ("changed", "stale"),
    [
        ("x + 1", ["inner", "outer"]),
        ("x + 2", ["outer"]),
        ("size=2", ["outer"]),
        ("from shared", ["outer"]),
        ("# peer", ["outer"]),
        ("LIMIT = 3", ["inner", "outer"]),
        ("Why", []),
    ],
)
def test_a_spec_does_not_follow_the_other_tasks_of_its_file(tmp_path, changed, stale):
    specs = """from shared import solve_it
LIMIT = 3
def drawn():
    return LIMIT
@task(size=1, x="drawn()")
def inner(x):
    'Why'
    return x + 1
@task(size=2)
def outer(x):
    return solve_it(inner(x + 2))
"""
    files = {tmp_path / "tasks/layout/tasks.py": specs, tmp_path / "tasks/shared/peers/shared.py": "# peer"}
    for file, text in files.items():
        put(file, text)
    record_as_they_are(tmp_path, ["inner", "outer"])
    for file, text in files.items():
        put(file, text.replace(changed, changed + "0"))
    assert due(tmp_path) == [f"{task} has changed" for task in stale]


def test_only_a_sound_new_record_takes_the_old_ones_place(tmp_path):
    put(tmp_path / "tasks/layout/own/solution.cpp", "")
    git(tmp_path, "init")
    git(tmp_path, "add", ".")
    git(tmp_path, "commit", "-m", "Changed")
    for task in ("sound", "disturbed", "elsewhere", "added"):
        document = invented(task, 1)
        document["operation"]["metadata"]["title"] = f"nearlight/{task}"
        document["results"]["nearlight"]["commit"] = "0" * 40
        if task != "added":
            put(tmp_path / f"records/h100/old-{task}.json", json.dumps(document))
        document["results"]["nearlight"]["commit"] = git(tmp_path, "rev-parse", "HEAD")
        if task == "disturbed":
            next(case for case in document["results"]["cases"] if "time_ns" in case)["disturbances"] = [
                "heat"
            ]
        if task == "elsewhere":
            document["environment"]["spec"]["hardware"]["product"] = "A100"
        put(tmp_path / f"measured/new-{task}.json", json.dumps(document))
    stand_in = tmp_path / "build/bin/nearlight"
    put(stand_in, '#!/bin/sh\necho "$@"\ncase "$*" in *--record*) cp -r measured build/new-records;; esac\n')
    stand_in.chmod(0o755)
    command = [sys.executable, ROOT / "tools/refresh_records.py", "--root=.", "--command", stand_in, "added"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    prepared, measured = done.stdout.splitlines()
    assert ("--prepare" in prepared, "--jobs" in measured, done.returncode) == (True, True, 1)
    assert "disturbed is still due: heat" in done.stderr
    assert "elsewhere is still due: it is from an A100" in done.stderr
    kept = sorted(file.stem for file in tmp_path.glob("records/h100/*"))
    assert kept == ["new-added", "new-sound", "old-disturbed", "old-elsewhere"]
