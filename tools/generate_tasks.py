"""Writes docs/task-list.md from what a built `nearlight` lists."""

import argparse
import itertools
import json
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
HEAD = """<!-- tools/generate_tasks.py writes this page. -->
# The tasks

`nearlight task show NAME` prints a task's contract and instruction. † marks a task with a solution of
Nearlight's own. Any other's solution is one of its [peers](tasks.md#peers), or its baseline.
"""


def source_of(task: dict[str, str], specs: dict[Path, str]) -> str:
    folder = ROOT / "tasks" / task["folder"]
    function = f"\ndef {task['name'].replace('-', '_')}("
    files = (file for file, text in specs.items() if file.parent == folder.parent and function in text)
    return next(files, folder / "instruction.md").relative_to(ROOT).as_posix()


def page_of(tasks: list[dict[str, str]]) -> str:
    specs = {file: file.read_text("utf-8") for file in sorted(ROOT.glob("tasks/*/*.py"))}
    page = HEAD
    for family, members in itertools.groupby(tasks, lambda task: task["family"]):
        page += f"\n## {family}\n\n| Task | What it is |\n|---|---|\n"
        for task in members:
            mark = " †" if task["solution"] == "own" else ""
            description = task["description"].replace("|", r"\|")
            page += f"| [`{task['name']}`](../{source_of(task, specs)}){mark} | {description} |\n"
    return page


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing, and fail if the page is stale")
    parser.add_argument("--command", default=ROOT / "build/bin/nearlight", help="the program to ask")
    options = parser.parse_args()
    try:
        page = page_of(json.loads(subprocess.check_output([options.command, "task", "list", "--json"])))
    except (OSError, subprocess.CalledProcessError) as error:
        parser.error(f"{error}; run `make build` first")
    file = ROOT / "docs/task-list.md"
    if not options.check:
        file.write_text(page, encoding="utf-8")
    elif page != file.read_text(encoding="utf-8"):
        print("docs/task-list.md is stale; run tools/generate_tasks.py.")
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
