"""Writes the text of tasks/shared/ into every task, and the table of tasks into docs/suite.md."""

import argparse
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path

GENERATED = "tools/generate_tasks.py writes what follows"
CAPABILITIES = 'capabilities = ["SYS_ADMIN"] # for ncu\'s counters'
TEMPLATE = Path("harness/suite/templates/new")


def read(file: Path) -> str:
    return file.read_text(encoding="utf-8")


def with_ending(text: str, marker: str, ending: str) -> str:
    """`text` with `ending` in place of whatever follows `marker`."""
    return f"{text.partition(marker)[0].rstrip()}\n\n{marker}\n{ending}"


def instruction(root: Path, file: Path) -> str:
    marker = f"<!-- {GENERATED}, from tasks/shared/instruction.md. -->"
    return with_ending(read(file), marker, read(root / "tasks/shared/instruction.md"))


def contract(root: Path, file: Path) -> str:
    marker = f"# {GENERATED}, from tasks/shared/environment.toml."
    own = read(file).partition(marker)[0]
    if shared := re.search(r"(?m)^\[(verifier|agent|environment)\]", own):
        raise ValueError(f"{file}: remove {shared[0]}, which comes from tasks/shared/environment.toml")
    if listed := re.search(r"(?m)^capabilities *=[^]]*", own):
        if "SYS_ADMIN" not in listed[0]:
            raise ValueError(f'{file}: add "SYS_ADMIN" to its capabilities')
    else:
        own, found = re.subn(
            r"(?m)^\[metadata\].*\n(?:[^\[\n].*\n)*", lambda table: f"{table[0]}{CAPABILITIES}\n", own
        )
        if not found:
            raise ValueError(f"{file}: the table [metadata] is missing")
    return with_ending(own, marker, read(root / "tasks/shared/environment.toml"))


def value_of(file: Path, key: str) -> str:
    if found := re.search(rf"""(?m)^{key} *= *(?:("(?:[^"\\\n]|\\.)+")|'(.+?)')""", read(file)):
        return found[2] or str(json.loads(found[1]))
    raise ValueError(f'{file}: the line {key} = "..." is missing')


def table(page: Path, folders: list[Path]) -> str:
    rows = ["| Family | Task | What it is |", "|---|---|---|"]
    for folder in folders:
        name = value_of(folder / "task.toml", "name").partition("/")[2]
        link = f"[`{name}`](../tasks/{folder.parent.name}/{folder.name}/instruction.md)"
        description = value_of(folder / "task.toml", "description").replace("|", r"\|")
        rows.append(f"| {folder.parent.name} | {link} | {description} |")
    return with_ending(read(page), f"<!-- {GENERATED}. -->", "\n".join(rows) + "\n")


def generated_files(root: Path) -> Iterator[tuple[Path, str]]:
    folders = sorted(file.parent for file in root.glob("tasks/*/*/task.toml"))
    for folder in [*folders, root / TEMPLATE]:
        yield folder / "instruction.md", instruction(root, folder / "instruction.md")
        yield folder / "task.toml", contract(root, folder / "task.toml")
    yield root / "docs/suite.md", table(root / "docs/suite.md", folders)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing, and fail if a file is stale")
    parser.add_argument(
        "--root", type=Path, default=Path(__file__).resolve().parent.parent, help="the checkout"
    )
    arguments = parser.parse_args()
    try:
        stale = [(file, text) for file, text in generated_files(arguments.root) if text != read(file)]
    except (OSError, ValueError) as error:
        print(f"generate_tasks.py: {error}", file=sys.stderr)
        return 2
    for file, text in stale:
        if not arguments.check:
            file.write_text(text, encoding="utf-8")
        print("stale" if arguments.check else "wrote", file.relative_to(arguments.root))
    if stale and arguments.check:
        print("Run tools/generate_tasks.py.")
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
