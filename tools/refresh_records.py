"""Measures again each run under records/ whose task or code has changed since the commit that it names.

The new record takes the old one's place. Commit first: a build with uncommitted changes names no commit.
A run that was cut off loses only the tasks that it was in.
"""

import argparse
import ast
import functools
import json
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

from performance_tables import Run, current_runs

# The library's folders behind the names that a solution calls.
OPERATIONS = {
    r"convnext|sol::": ("convnext",),
    r"linalg": ("linalg",),
    r"copy_rows|copy_segments|sum_rows": ("movement",),
    r"concatenate": ("movement", "permute"),
    r"permute\(|strided_copy": ("permute",),
}
FOLDER = "records/h100"
UNTIMED = (":!*.md", ":!*/CMakeLists.txt", ":!*/cpu/*", ":!*/cpu.cpp")


def library_behind(solutions: Iterable[Path]) -> list[str]:
    code = "".join(file.read_text("utf-8") for file in solutions)
    used = [name for calls, names in OPERATIONS.items() if re.search(calls, code) for name in names]
    return [f"src/ops/{name}" for name in used] + (["src/cuda"] if used else [])


@functools.cache
def folders_of(root: Path, task: str) -> list[Path]:
    """A folder's name may leave out that of the folder above, as in convnext/backward."""
    return [
        folder
        for folder in root.glob("tasks/*/*/")
        if task in (folder.name, f"{folder.parent.name}-{folder.name}")
    ]


@functools.cache
def files_with_spec(root: Path, task: str) -> list[Path]:
    function = f"\ndef {task.replace('-', '_')}("
    return [file for file in root.glob("tasks/*/*.py") if function in file.read_text("utf-8")]


def definitions_behind(code: bytes, task: str) -> set[str]:
    """The task's function and all that it names, in its draws' strings too, without docstrings."""
    definitions = {}
    for node in ast.parse(code).body:
        if isinstance(node, ast.FunctionDef):
            node.body = node.body[1:] if ast.get_docstring(node) else node.body
            definitions[node.name] = ast.unparse(node)
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            text = ast.unparse(node)
            definitions |= dict.fromkeys(re.findall(r"\w+", text.partition("=")[0]), text)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            for one in node.names:
                definitions[one.asname or one.name] = f"{getattr(node, 'module', '')} {one.name}"
    found, names = set(), [task.replace("-", "_"), "Draw"]  # every reference makes one
    for name in names:
        if text := definitions.pop(name, ""):
            found.add(text)
            names += re.findall(r"\w+", text)
    return found


def spec_has_changed(root: Path, file: Path, task: str, commit: str) -> bool:
    command = ["git", "show", "--end-of-options", f"{commit}:./{file.relative_to(root)}"]
    before = subprocess.run(command, cwd=root, capture_output=True).stdout
    return definitions_behind(before, task) != definitions_behind(file.read_bytes(), task)


def sources_of(root: Path, task: str) -> list[str]:
    """What a GPU's time for the task depends on besides its spec, as git's pathspecs."""
    paths = []
    for folder in folders_of(root, task):
        paths += [str(folder), f":(glob){folder.parent.relative_to(root)}/*"]
        paths += library_behind(folder.glob("solution.*"))
    if paths:
        return [*paths, ":(exclude,glob)tasks/*/*.py"]
    if not files_with_spec(root, task):
        return ["tasks"]
    own = list(root.glob(f"tasks/*/solutions/{task}.cpp"))
    paths = [*map(str, own), *library_behind(own)]
    for kernel in root.glob(f"tasks/*/solutions/{task}.cu"):
        paths += [str(kernel), "tasks/kit/gpu"]
    return [*paths, "python/nearlight/spec", "python/nearlight_child/draws.py"]


def shared_peer_code(root: Path, task: str) -> list[str]:
    code = [file.read_text("utf-8") for folder in folders_of(root, task) for file in folder.glob("peer_*.py")]
    for file in files_with_spec(root, task):
        code += definitions_behind(file.read_bytes(), task)
    return [str(file) for file in root.glob("tasks/shared/peers/*.py") if file.stem in "".join(code)]


def is_stale(root: Path, run: Run) -> bool:
    """Also if the repository does not know the run's commit, or the run left out the task's peers."""
    if not run.has_peers and any(any(folder.glob("peer_*")) for folder in folders_of(root, run.task)):
        return True
    commit = str(run.record["results"]["nearlight"].get("commit"))
    if any(spec_has_changed(root, file, run.task, commit) for file in files_with_spec(root, run.task)):
        return True
    command = [
        "git",
        "diff",
        "--quiet",
        "--end-of-options",
        commit,
        "--",
        *sources_of(root, run.task),
        *shared_peer_code(root, run.task),
        *UNTIMED,
    ]
    return subprocess.run(command, cwd=root, capture_output=True).returncode != 0


def objection_to(new: Run, device: str) -> str:
    if new.device != device:
        return f"it is from an {new.device}, and the others from an {device}"
    if "timing" not in new.record["run"]["spec"]:
        return "it has no time"
    return "; ".join(sorted({cause for case in new.cases for cause in case.get("disturbances", [])}))


def adopt(root: Path, waiting: Path) -> dict[str, str]:
    """Moves the new records that are fit to keep under records/. Returns each other title's fault."""
    current = current_runs(root)
    refused = {}
    for file in sorted(waiting.glob("*.json"), key=lambda file: file.stat().st_mtime):
        new = Run(file, json.loads(file.read_text("utf-8")))
        old = current.get(new.title)
        if objection := objection_to(new, (old or next(iter(current.values()), new)).device):
            refused[new.title] = f"{objection} ({file})"
            continue
        place = (old.path.parent if old else Path(FOLDER)) / file.name
        (root / place).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(file, root / place)
        if old and old.path != place:
            (root / old.path).unlink()
        current[new.title] = Run(place, new.record)
    return refused


def due_titles(root: Path, more: list[str]) -> list[str]:
    current = current_runs(root)
    stale = [title for title, run in current.items() if is_stale(root, run)]
    return [*stale, *(title for title in dict.fromkeys(more) if title not in current)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "tasks", nargs="*", metavar="TASK", help="also record these, unless they have a record"
    )
    parser.add_argument("--root", type=Path, default=Path(__file__).resolve().parent.parent)
    parser.add_argument(
        "--command", type=Path, help="the `nearlight` to run; without it, the runs are only named"
    )
    parser.add_argument(
        "--jobs", type=int, default=6, help="tasks on the GPU at once; they are timed in turn"
    )
    parser.add_argument("--only", choices=("prepare", "measure"), help="preparing needs no quiet machine")
    arguments = parser.parse_args()
    root = arguments.root.resolve()
    if not arguments.command:
        for title in due_titles(root, arguments.tasks):
            print(f"{title} has changed")
        return 0

    waiting = arguments.command.resolve().parent.parent / "new-records"
    adopt(root, waiting)
    if not (titles := due_titles(root, arguments.tasks)):
        return 0
    bench = [arguments.command, "bench", *titles, "--device=cuda", "--peers"]
    if arguments.only != "measure" and (status := subprocess.run([*bench, "--prepare"]).returncode):
        return status
    if arguments.only == "prepare":
        return 0
    subprocess.run([*bench, f"--jobs={arguments.jobs}", "--record", f"{waiting}/"])
    refused = adopt(root, waiting)
    left = due_titles(root, arguments.tasks)
    for title in left:
        cause = refused.get(title, "it was not measured, or the build's commit lacks a change")
        print(f"{title} is still due: {cause}", file=sys.stderr)
    return 1 if left else 0


if __name__ == "__main__":
    sys.exit(main())
