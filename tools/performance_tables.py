"""Writes the docs' tables and the README's chart from the records under records/.

A region runs from `<!-- records: KIND WORDS -->` to `<!-- end -->`:

    cases TASK       a row for each timed case of one task
    tasks PATTERN..  a row for each task whose name matches a pattern, and none that starts with !
    summary PATTERN..  how many of those beat their peers, and their median shares of the bound
    families PATTERN..  how near the best known solutions of each family come to their bounds
    chart TASK       a picture of one task's cases, kept as docs/TASK.svg

The pattern @kit matches the tasks that have a kernel of the kit's, and @peer those that a peer solves.
With `fast` as the last of its words, a region takes the runs of `--precision fast`, and else never.
"""

import argparse
import json
import re
import sys
from collections import Counter
from dataclasses import dataclass
from fnmatch import fnmatch
from html import escape
from math import inf
from pathlib import Path
from statistics import fmean, geometric_mean, median
from typing import Any

REGION = re.compile(r"(<!-- records: (\w+) ([^>]*?) -->\n).*?(<!-- end -->)", re.DOTALL)
FAST = " (fast)"  # ends the title of a run in that mode
PEERS = "; or, where one is faster, a peer: "  # in a record's baseline
CLEAR_SPEEDUP = 1.2
FAR_SHARE = 0.5
CHART_STYLE = """
text { font: 12px system-ui, -apple-system, "Segoe UI", Roboto, sans-serif; fill: #5c6675 }
.strong { font-weight: 600; fill: #161b24 } .title { font-size: 15px }
.page { fill: #fff; stroke: #e2e5ea } .baseline { fill: #dfe3ea }
.own { fill: #1f5fd6 } .bound { fill: #f08c1a }
@media (prefers-color-scheme: dark) {
  text { fill: #9aa4b2 } .strong { fill: #e8ebf0 }
  .page { fill: #161b22; stroke: #29303b } .baseline { fill: #2c3440 } .own { fill: #6ea8ff }
}
"""


def baseline_of(case: Any) -> str:
    message = case.get("message", "")
    if message.startswith("the fastest baseline is the solution itself"):
        return "itself"
    peer = re.match(r"the fastest baseline is the peer ([^;]+)", message)
    return f"`{peer[1]}`" if peer else "own"


@dataclass(frozen=True)
class Run:
    path: Path
    record: Any

    @property
    def title(self) -> str:
        return str(self.record["operation"]["metadata"]["title"]).split("/")[-1]

    @property
    def task(self) -> str:
        return self.title.removesuffix(FAST)

    @property
    def fast(self) -> bool:
        return self.title.endswith(FAST)

    @property
    def device(self) -> str:
        return str(self.record["environment"]["spec"]["hardware"]["product"])

    @property
    def cases(self) -> list[Any]:
        return [case for case in self.record["results"]["cases"] if "time_ns" in case]

    @property
    def arithmetic_mean(self) -> float:
        return fmean(case["time_ns"] for case in self.cases)

    @property
    def speedup(self) -> float | None:
        if not all("baseline_ns" in case for case in self.cases):
            return None
        return geometric_mean([float(case["baseline_ns"] / case["time_ns"]) for case in self.cases])

    @property
    def bounded_cases(self) -> list[Any]:
        """The largest first."""
        return sorted(
            (case for case in self.cases if case.get("bound_ns")), key=lambda case: -case["bound_ns"]
        )

    @property
    def shares(self) -> list[float]:
        return [case["bound_ns"] / case["time_ns"] for case in self.bounded_cases]

    @property
    def best_shares(self) -> list[float]:
        """Like `shares`, but of the baseline where that is faster."""
        return [
            case["bound_ns"] / min(case["time_ns"], case.get("baseline_ns", inf))
            for case in self.bounded_cases
        ]

    @property
    def has_peers(self) -> bool:
        return PEERS in self.record["results"].get("baseline", "")

    @property
    def fastest_baselines(self) -> str:
        """Those that won a case, the commonest first."""
        if not self.has_peers:
            return "own; no peer timed"
        winners = Counter(baseline_of(case) for case in self.cases if "baseline_ns" in case)
        return ", ".join(name for name, _ in winners.most_common())

    def figure(self, metric: str) -> float | None:
        measurements = self.record["run"]["spec"]["measurements"]
        return next((float(found["value"]) for found in measurements if found["metric"] == metric), None)


def current_runs(root: Path) -> dict[str, Run]:
    """For each task and mode, the newest run that has a time and was not revoked."""
    files = {path: json.loads(path.read_text("utf-8")) for path in sorted(root.glob("records/**/*.json"))}
    notes = [file["note"] for file in files.values() if file["format"] == "nearlight-note"]
    # A revocation's name still says which run it is of when its text has been damaged.
    named = (path.name.split("-")[1] for path in files if fnmatch(path.name, "note-*-revoked-*"))
    revoked = (
        *(note["run"] for note in notes if note["kind"] == "revoked"),
        *(f"sha256:{digits}" for digits in named),
    )
    runs = [
        Run(path.relative_to(root), file)
        for path, file in files.items()
        if file["format"] == "nearlight-record"
        and "timing" in file["run"]["spec"]
        and not file["digest"].startswith(revoked)
    ]
    return {run.title: run for run in sorted(runs, key=lambda run: run.record["run"]["spec"]["observedAt"])}


def cell(value: float | None, form: str) -> str:
    return "" if value is None else form.format(value)


def micro(ns: float | None) -> str:
    return "" if ns is None else f"{ns / 1000:.{2 if ns < 995 else 1}f}"


def over_time(case: Any, key: str) -> float | None:
    return float(case[key] / case["time_ns"]) if key in case else None


def table(header: list[str], rows: list[list[str]]) -> str:
    def line(cells: list[str]) -> str:
        return "| " + " | ".join(text.replace("|", "\\|") for text in cells) + " |\n"

    return line(header) + "|---" + "|---:" * (len(header) - 1) + "|\n" + "".join(map(line, rows))


def case_table(run: Run) -> str:
    rows = [
        [
            case["label"],
            micro(case["time_ns"]),
            micro(case.get("bound_ns")),
            cell(over_time(case, "bound_ns"), "{:.1%}"),
            micro(case.get("baseline_ns")),
            cell(over_time(case, "baseline_ns"), "{:.2f}×"),
        ]
        for case in run.cases
    ]
    figures = [
        f"Geometric mean {micro(run.figure('latency'))} µs",
        f"arithmetic mean {micro(run.arithmetic_mean)} µs",
        cell(run.speedup, "mean speed-up {:.2f}×"),
        cell(run.figure("sol_score"), "SOL score {:.3f}"),
        cell(
            max((case["relative_l2"] for case in run.cases if case.get("relative_l2")), default=None),
            "largest relative L2 error {:.1e}",
        ),
    ]
    header = ["Case", "µs", "Bound µs", "Of bound", "Baseline µs", "Speed-up"]
    results = run.record["results"]
    calls = run.record["protocol"]["spec"]["measurement"]["measuredIterations"]
    source = (
        f"[The record](../{run.path.as_posix()}) has {len(results['cases'])} of the task's "
        f"{results['task_cases']} cases, timed over {calls} calls. Baseline: {results['baseline']}."
    )
    return f"{table(header, rows)}\n{', '.join(filter(None, figures))}.\n{source}\n"


def task_table(runs: list[Run]) -> str:
    rows = []
    for run in runs:
        shares = run.shares
        rows.append(
            [
                f"[`{run.task}`{FAST * run.fast}](../{run.path.as_posix()})",
                str(len(run.cases)),
                micro(run.figure("latency")),
                f"{geometric_mean(shares):.0%}" if shares else "",
                cell(min(shares, default=None), "{:.0%}"),
                f"{shares[0]:.0%}" if shares else "",
                cell(run.speedup, "{:.2f}×"),
                run.fastest_baselines,
                cell(run.figure("sol_score"), "{:.3f}"),
            ]
        )
    header = [
        "Task",
        "Timed cases",
        "µs",
        "Of bound",
        "Worst case",
        "Largest case",
        "Speed-up",
        "Over",
        "SOL score",
    ]
    return table(header, rows)


def summary(runs: list[Run]) -> str:
    ahead = [run for run in runs if (run.speedup or 0) >= CLEAR_SPEEDUP]
    groups = {"All": runs, f"At least {CLEAR_SPEEDUP}× as fast as the best peer": ahead}
    rows = [
        [
            name,
            str(len(group)),
            f"{median(run.speedup or 0 for run in group):.2f}×",
            f"{median(run.shares[0] for run in group):.0%}",
            f"{median(geometric_mean(run.shares) for run in group):.0%}",
        ]
        for name, group in groups.items()
        if group
    ]
    return table(["Medians", "Tasks", "Speed-up", "Of bound, largest case", "Of bound, all cases"], rows)


def family_table(runs: list[Run], task_list: str) -> str:
    sections = re.findall(r"^## (.+)\n((?:(?!## ).*\n)*)", task_list, re.MULTILINE)
    families = {name: re.findall(r"^\| \[`(.+?)`", text, re.MULTILINE) for name, text in sections}
    rows = []
    for family, tasks in (families | {"All": [task for some in families.values() for task in some]}).items():
        if shares := [run.best_shares for run in runs if run.task in tasks and run.bounded_cases]:
            rows.append(
                [
                    family,
                    str(len(shares)),
                    f"{median(one[0] for one in shares):.0%}",
                    f"{median(map(geometric_mean, shares)):.0%}",
                    str(sum(one[0] < FAR_SHARE for one in shares)),
                ]
            )
    header = ["Medians", "Tasks", "Of bound, largest case", "Of bound, all cases"]
    return table([*header, f"Tasks under {FAR_SHARE:.0%} in the largest case"], rows)


def chart(run: Run) -> str:
    """A bar for each case, on the scale of its baseline."""
    width, left, span, top, step = 760, 150, 450, 96, 23
    cases = [case for case in run.cases if "baseline_ns" in case]
    height = top + step * len(cases) + 14

    def text(x: float, y: float, words: str, look: str = "", anchor: str = "start") -> str:
        return f'<text x="{x:.0f}" y="{y:.0f}" class="{look}" text-anchor="{anchor}">{escape(words)}</text>'

    def box(x: float, y: float, length: float, look: str, thickness: int = 15) -> str:
        return (
            f'<rect x="{x:.0f}" y="{y:.0f}" width="{length:.1f}" height="{thickness}" rx="2" class="{look}"/>'
        )

    title = f"{run.title} on an {run.device}"
    marks = [text(20, 31, title, "strong title")]
    own, _, peers = run.record["results"]["baseline"].partition(PEERS)
    rivals = f"the fastest of {own} and the peers {peers}" if peers else own
    keys = {"bound": "speed of light", "own": "Nearlight", "baseline": rivals}
    for index, (look, name) in enumerate(keys.items()):
        marks += [box(20 + 120 * index, 45, 11, look, 11), text(37 + 120 * index, 55, name)]
    marks += [
        text(left, top - 9, "time, as a share of the baseline's"),
        text(width - 92, top - 9, "baseline", anchor="end"),
    ]
    marks.append(text(width - 20, top - 9, "speed-up", anchor="end"))
    for index, case in enumerate(cases):
        y, scale = top + step * index, span / max(case["baseline_ns"], case["time_ns"])
        marks += [
            text(20, y + 12, case["label"]),
            box(left, y, scale * case["baseline_ns"], "baseline"),
            box(left, y, scale * case["time_ns"], "own"),
            box(left, y, scale * case.get("bound_ns", 0), "bound"),
            text(left + scale * case["time_ns"] + 7, y + 12, f"{micro(case['time_ns'])} µs", "strong"),
            text(width - 92, y + 12, f"{case['baseline_ns'] / 1000:.0f} µs", anchor="end"),
            text(width - 20, y + 12, f"{case['baseline_ns'] / case['time_ns']:.1f}×", "strong", "end"),
        ]
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}">',
            f"<title>{escape(title)}</title><style>{CHART_STYLE}</style>",
            f'<rect x="0.5" y="0.5" width="{width - 1}" height="{height - 1}" rx="10" class="page"/>',
            *marks,
            "</svg>\n",
        ]
    )


def kinds_of_tasks(root: Path) -> dict[str, str]:
    code = "".join(file.read_text("utf-8") for file in root.glob("tasks/*/*.py"))
    functions = re.findall(r"^@task\(.*?^def (\w+)", code, re.DOTALL | re.MULTILINE)
    solutions = root.glob("tasks/*/solutions/*")
    return {name.replace("_", "-"): "@peer" for name in functions} | {
        file.stem: "@kit" if file.suffix == ".cu" else "" for file in solutions
    }


def is_chosen(task: str, kind: str | None, patterns: list[str]) -> bool:
    matching = [one for one in patterns if (bare := one.removeprefix("!")) == kind or fnmatch(task, bare)]
    return bool(matching) and not any(pattern.startswith("!") for pattern in matching)


def generate(root: Path) -> dict[Path, str]:
    runs, kinds = current_runs(root), kinds_of_tasks(root)
    files: dict[Path, str] = {}

    def fill(region: re.Match[str]) -> str:
        start, kind, words, end = region.groups()
        patterns, fast = words.removesuffix(" fast").split(), words.endswith(" fast")
        chosen = [
            run
            for _, run in sorted(runs.items())
            if run.fast == fast and is_chosen(run.task, kinds.get(run.task), patterns)
        ]
        if not chosen:
            raise SystemExit(f"records/ has no timed run for '{words}'")
        if kind == "cases":
            return f"{start}{case_table(chosen[0])}{end}"
        if kind == "tasks":
            return f"{start}{task_table(chosen)}\n{end}"
        if kind == "summary":
            return f"{start}{summary(chosen)}\n{end}"
        if kind == "families":
            return f"{start}{family_table(chosen, (root / 'docs/task-list.md').read_text('utf-8'))}\n{end}"
        if kind != "chart":
            raise SystemExit(
                f"'{kind}' is no kind of region; expected cases, tasks, summary, families or chart"
            )
        picture = f"docs/{chosen[0].task}{'-fast' * fast}.svg"
        files[root / picture] = chart(chosen[0])
        return f"{start}![Each case of {chosen[0].title}, beside its baseline and bound]({picture})\n{end}"

    for page in (root / "README.md", *root.glob("docs/*.md")):
        files[page] = REGION.sub(fill, page.read_text("utf-8"))
    return files


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--check", action="store_true", help="write nothing, and exit 1 if a file is stale")
    parser.add_argument("--root", type=Path, default=Path(__file__).resolve().parent.parent)
    arguments = parser.parse_args()
    files = generate(arguments.root)
    stale = [path for path, text in files.items() if not path.exists() or path.read_text("utf-8") != text]
    for path in stale:
        if arguments.check:
            print(f"{path} is stale; run tools/performance_tables.py", file=sys.stderr)
        else:
            path.write_text(files[path], "utf-8")
            print(f"wrote {path}")
    return 1 if stale and arguments.check else 0


if __name__ == "__main__":
    sys.exit(main())
