import json
import re
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from built_command import run_command
from record_support import (
    ROOT,
    failed,
    fixture,
    invented,
    ranked_by_kernelindex,
    record,
    require_schemas,
    save,
    seal,
)


def generate(*arguments):
    command = [sys.executable, ROOT / "tools/performance_tables.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_tables_and_chart_follow_the_newest_run_that_stands(tmp_path):
    task = fixture()["operation"]["metadata"]["title"].split("/")[-1]
    runs = [invented("old", 1), invented("current", 10, 40), invented("revoked", 2), failed("failed")]
    for year, document in enumerate(runs, 2020):
        document["run"]["spec"]["observedAt"] = f"{year}-01-01T00:00:00Z"
        for case in document["results"]["cases"]:
            case.update(label="a<b|c", baseline_ns=80_000, bound_ns=5_000)
        save(seal(document), tmp_path / "records")
    note = Path(record("revoke", tmp_path / "records/revoked.json", "--reason", "wrong").stdout.strip())
    note.write_text(note.read_text().replace("revoked", "damaged"))
    (tmp_path / "docs").mkdir()
    (tmp_path / "README.md").write_text(f"<!-- records: chart {task} -->\n<!-- end -->\n")
    page = tmp_path / "docs/performance.md"
    regions = (f"<!-- records: {words} -->\nstale\n<!-- end -->\n" for words in (f"cases {task}", "tasks *"))
    page.write_text("before\n" + "between\n".join(regions))

    assert generate("--root", tmp_path, "--check").returncode == 1
    assert "stale" in page.read_text()
    assert generate("--root", tmp_path).returncode == 0
    assert generate("--root", tmp_path, "--check").returncode == 0
    text = page.read_text()
    assert "| a<b\\|c | 40.0 | 5.0 | 12.5% | 80.0 | 2.00× |" in text
    assert "Geometric mean 20.0 µs, arithmetic mean 25.0 µs" in text
    assert "(../records/current.json) | 2 | 20.0 | 25% | 12% |" in text
    assert ("stale" in text, "before" in text, "between" in text) == (False, True, True)
    bars = ElementTree.parse(tmp_path / f"docs/{task}.svg").iterfind("*[@class='own'][@height='15']")
    first, second = (float(bar.get("width")) for bar in bars)
    assert second == pytest.approx(4 * first, abs=0.3)

    page.write_text("<!-- records: cases another -->\n<!-- end -->\n")
    assert "no timed run for 'another'" in generate("--root", tmp_path).stderr


def test_tasks_are_chosen_by_what_solves_them(tmp_path):
    folder = tmp_path / "tasks/family/solutions"
    folder.mkdir(parents=True)
    times = {"quick-one": (10, 40), "slow-one": (80, 80), "plain-one": (5, 5)}
    specs = (f"@task(\n)\ndef {name.replace('-', '_')}():\n" for name in times)
    (folder.parent / "tasks.py").write_text("".join(specs))
    for name, microseconds in times.items():
        document = invented(name, *microseconds)
        document["operation"]["metadata"]["title"] = f"nearlight/{name}"
        for case, bound in zip(document["results"]["cases"], (1_000, 36_000), strict=True):
            case.update(baseline_ns=80_000, bound_ns=bound)
        save(seal(document), tmp_path / "records")
        if name != "plain-one":
            (folder / f"{name}.cu").touch()
    page = tmp_path / "README.md"
    page.write_text(
        "".join(f"<!-- records: {words} -->\n<!-- end -->\n" for words in ("summary @kit", "tasks @peer"))
    )
    assert generate("--root", tmp_path).returncode == 0
    summary, peers, _ = page.read_text().split("<!-- end -->")
    assert "| All | 2 |" in summary
    assert "best peer | 1 | 4.00× | 90% | 30% |" in summary
    assert re.findall(r"`(\w+)-one`", peers) == ["plain"]


def test_a_family_is_as_near_its_bounds_as_the_faster_of_solution_and_baseline(tmp_path):
    for name, microseconds in {"ahead": (10, 40), "behind": (160, 160)}.items():
        document = invented(name, *microseconds)
        document["operation"]["metadata"]["title"] = f"nearlight/{name}"
        for case, bound in zip(document["results"]["cases"], (1_000, 36_000), strict=True):
            case.update(baseline_ns=80_000, bound_ns=bound)
        save(seal(document), tmp_path / "records")
    (tmp_path / "docs").mkdir()
    listed = "## near\n\n| [`ahead`](a) | |\n| [`untimed`](a) | |\n\n## far\n\n| [`behind`](b) | |\n"
    (tmp_path / "docs/task-list.md").write_text(listed)
    (tmp_path / "README.md").write_text("<!-- records: families * -->\n<!-- end -->\n")
    assert generate("--root", tmp_path).returncode == 0
    assert (tmp_path / "README.md").read_text().splitlines()[3:6] == [
        "| near | 1 | 90% | 30% | 0 |",
        "| far | 1 | 45% | 8% | 1 |",
        "| All | 2 | 68% | 19% | 1 |",
    ]


def test_each_mode_fills_its_own_table(tmp_path):
    task = fixture()["operation"]["metadata"]["title"].split("/")[-1]
    fast = invented("quick", 10)
    fast["operation"]["metadata"]["title"] += " (fast)"
    for document in (invented("careful", 30), fast):
        save(seal(document), tmp_path / "records")
    (tmp_path / "docs").mkdir()
    (tmp_path / "README.md").write_text("")
    page = tmp_path / "docs/performance.md"
    regions = (f"cases {task}", f"cases {task} fast", "tasks *")
    page.write_text("".join(f"<!-- records: {words} -->\n<!-- end -->\n" for words in regions))
    assert generate("--root", tmp_path).returncode == 0
    filled = page.read_text().split("<!-- end -->")[:-1]
    found = [("careful.json" in text, "quick.json" in text) for text in filled]
    assert found == [(True, False), (False, True), (True, False)]


def test_a_new_record_takes_the_place_of_one_of_version_1(tmp_path):
    shutil.copytree(ROOT / "records", tmp_path / "records")
    options = ("--device", "cpu", "--case", "1", "--case", "2", "--record", tmp_path / "records/new.json")
    assert run_command("bench", "convnext-backward", *options).returncode == 0
    document = json.loads((tmp_path / "records/new.json").read_text())
    document["run"]["spec"]["observedAt"] = "9999-01-01T00:00:00Z"
    save(seal(document), tmp_path / "records", "new")
    save(fixture(), tmp_path / "records", "old")
    (tmp_path / "docs").mkdir()
    for page in ("README.md", "docs/cases.md"):
        shutil.copy(ROOT / page, tmp_path / page)
    assert generate("--root", tmp_path).returncode == 0
    text = (tmp_path / "docs/cases.md").read_text()
    mean_us = sum(case["time_ns"] for case in document["results"]["cases"]) / 2000
    assert re.search(rf"arithmetic mean {mean_us:.1f} µs.*\n\[The record\]\(../records/new.json", text)
    assert record("rank", tmp_path / "records").stderr == ""


def test_the_docs_are_what_the_committed_records_give():
    done = generate("--check")
    assert done.returncode == 0, done.stderr


def test_the_committed_records_are_intact_and_reproducible():
    paths = sorted(ROOT.glob("records/**/nearlight-*.json"))
    assert paths
    for path in paths:
        record("verify", path)
    ranking = record("rank", ROOT / "records")
    assert (ranking.stdout.count(" reproducible "), ranking.stderr) == (len(paths), "")


def test_the_committed_records_fit_the_schemas():
    for path in ROOT.glob("records/**/nearlight-*.json"):
        document = json.loads(path.read_text())
        if document["format_version"] > 1:
            assert ranked_by_kernelindex(document) == document["run"]["spec"]["measurements"][0]["value"]
        require_schemas(document)
