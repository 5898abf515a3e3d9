"""The static site, read from its files by headless Chromium."""

import contextlib
import copy
import json
import os
import re
import resource
import shutil
import signal
import subprocess
from statistics import geometric_mean

import pytest
from built_command import COMMAND
from record_support import (
    HOSTILE,
    ROOT,
    failed,
    hostile,
    invented,
    on_device,
    record,
    save,
    seal,
)

HOSTILE_AS_SHOWN = HOSTILE.replace("\x1b[2J\x9b\u202e", r"\x1b[2J\x9b\u202e")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    store = tmp_path_factory.mktemp("store")
    runs = [invented("quick", 10, 40, spread=1), invented("slow", 30, 80, spread=1), invented("false", 1)]
    for document in (*runs, failed("wrong"), on_device(invented("elsewhere", 5), "Another GPU")):
        save(document, store)
    slower = hostile()
    slower["run"]["spec"]["measurements"][0]["value"] *= 2
    save(seal(slower), store, "slower")
    record("attest", save(hostile(), store, "hostile"), "reproduced", "--note", HOSTILE, "--by", HOSTILE)
    record("attest", store / "slow.json", "reproduced", "--note", "the same here")
    record("revoke", store / "false.json", "--reason", HOSTILE)
    folder = tmp_path_factory.mktemp("a site")
    record("site", store, "-o", folder)
    return folder


@pytest.fixture(scope="module")
def page():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        pytest.skip("needs Chromium")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program).new_context(offline=True).new_page()


def page_of(site, document):
    return (site / "runs" / f"{document['digest'][7:23]}.html").as_uri()


def test_a_reader_goes_from_the_index_to_a_comparison(site, page):
    page.goto((site / "index.html").as_uri())
    page.locator("tr", has_text="quick").locator("a").first.click()
    assert page.locator("#ranking td.rank").all_inner_texts() == ["1", "2"]
    assert page.locator("#not-ranked .chip").count() == 2
    assert "Another GPU" in page.inner_text("#the-same-task-in-other-groups")
    page.locator("#ranking a", has_text="slow").click()
    assert page.locator(".tile b").all_inner_texts()[:2] == ["49.0", "2"]
    page.click("text=compare with the first")
    assert page.locator(".tile b").all_inner_texts() == ["2.450", "49.0", "20.0"]
    assert page.locator("#cases .figures div").all_inner_texts() == ["3.00×", "2.00×"]


def test_a_runs_page_has_every_part(site, page):
    document = invented("slow", 30, 80, spread=1)
    page.goto(page_of(site, document))
    assert set(page.locator("h2").all_inner_texts()) >= {
        *("Latency", "Rank", "Speed-up", "SOL score", "Cases faster", "Cases", "Roofline", "Identity"),
        *("Correctness", "Workload", "Measurements", "Protocol", "Environment", "Artifacts", "Attestations"),
        *("Manifests", "Citation"),
    }
    assert "the same here" in page.inner_text("#attestations")
    assert document["digest"] in page.inner_text(".citation")
    assert json.loads(page.locator("#manifests pre").first.text_content()) == document["run"]
    assert json.loads((site / "runs" / page.get_attribute("text=the JSON", "href")).read_text()) == document


def test_the_charts_put_each_mark_where_its_time_says(site, page):
    document = invented("slow", 30, 80)
    for case in document["results"]["cases"]:
        case.update(bound_ns=3_000, baseline_ns=300_000, bytes=3_000, flops=3_000)
    document["results"]["ceilings"].update(bytes_per_second=1e9, flops_per_second=1e10)
    record("site", save(seal(document), site.parent / "one run").parent, "-o", site.parent / "one site")
    page.goto(page_of(site.parent / "one site", document))

    def middles(selector, axis):
        script = (
            "(marks, axis) => marks.map(mark => mark.getBBox()).map(box => box[axis[0]] + box[axis[1]] / 2)"
        )
        return page.eval_on_selector_all(selector, script, axis)

    bound, own, other = (
        middles(f"#cases {mark}", ["x", "width"])[0] for mark in ("line.bound", "circle.own", "circle.other")
    )
    assert own - bound == pytest.approx(other - own, abs=1)
    assert own - bound > 50
    own, other = (middles(f"#roofline {mark}", ["y", "height"])[0] for mark in ("circle.own", "circle.other"))
    roof = middles("#roofline line.bound", ["y", "height"])[-1]
    assert own - roof == pytest.approx(2 * (other - own), abs=1)  # two decades, and one
    assert other > own


@pytest.mark.parametrize(("width", "scheme"), [(1280, "light"), (360, "dark")])
def test_every_page_stands_alone_fits_the_screen_and_keeps_text_as_text(site, page, width, scheme):
    pages = sorted(site.rglob("*.html"))
    assert len(pages) == 2 + 3 + 7 + 2
    require_sound_pages(site, pages, page, width, scheme)
    page.goto(page_of(site, hostile()))
    assert page.inner_text("h1").startswith(HOSTILE_AS_SHOWN)


def require_sound_pages(site, pages, page, width, scheme):
    page.set_viewport_size({"width": width, "height": 800})
    page.emulate_media(color_scheme=scheme)
    files = {path.as_uri() for path in site.rglob("*")}
    for path in pages:
        page.goto(path.as_uri())
        found = page.evaluate(
            """() => ({
              width: document.documentElement.scrollWidth,
              links: [...document.links].filter(link => !document.getElementById(link.hash.slice(1)))
                .map(link => link.href),
              foreign: document.querySelectorAll("script, img, iframe, [onerror], [src]").length,
              ink: getComputedStyle(document.body).color.match(/\\d+/)[0],
              charts: [...document.querySelectorAll("svg")].map(chart => chart.outerHTML).join(),
            })"""
        )
        assert found["width"] <= width, path
        assert set(found["links"]) <= files, path
        assert found["foreign"] == 0, path
        assert (int(found["ink"]) > 128) == (scheme == "dark")
        assert not re.search(r"\b(nan|inf)\b", found["charts"]), path


def test_a_revoked_or_failed_run_says_so(site, page):
    page.goto(page_of(site, invented("false", 1)))
    assert "Revoked" in page.inner_text(".alarm")
    assert page.locator(".tile b").all_inner_texts()[1] == "-"
    page.goto(page_of(site, failed("wrong")))
    assert "3 elements are NaN" in page.inner_text("#what-went-wrong")
    assert page.locator(".tile b").all_inner_texts() == ["-"] * 5


def places_in(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places_in(value[key])


def test_no_value_of_the_wrong_kind_stops_a_site(tmp_path):
    text = json.dumps(invented("odd", 10, 40, spread=1))
    count = len(list(places_in(json.loads(text))))
    for number in range(count):
        document = json.loads(text)
        document["run"]["spec"]["observedAt"] = f"2026-01-01T00:00:00.{number}Z"
        parent, key = list(places_in(document))[number]
        parent[key] = 1e300 if isinstance(parent[key], str) else "text"
        with contextlib.suppress(TypeError, KeyError):
            seal(document)
        save(document, tmp_path / "store", f"run{number}")
    skipped = record("site", tmp_path / "store", "-o", tmp_path / "site").stderr.count("skipped")
    assert 0 < skipped < count
    assert len(list(tmp_path.glob("site/runs/*.html"))) == count - skipped


def test_a_site_is_renewed_and_nothing_else_is_touched(tmp_path):
    save(invented("kept", 10), tmp_path)
    dropped = save(invented("dropped", 20), tmp_path)
    site = tmp_path / "site"
    record("site", tmp_path, "-o", site)
    (site / "runs" / "mine.html").write_text("mine")
    dropped.unlink()
    record("site", tmp_path, "-o", site)
    name = invented("kept", 10)["digest"][7:23]
    assert {path.name for path in (site / "runs").iterdir()} == {"mine.html", f"{name}.html", f"{name}.json"}
    assert not list((site / "comparisons").iterdir())

    (tmp_path / "home").mkdir()
    (tmp_path / "home" / "index.html").write_text("mine")
    assert (
        "no site that Nearlight wrote" in record("site", tmp_path, "-o", tmp_path / "home", expect=2).stderr
    )
    assert (tmp_path / "home" / "index.html").read_text() == "mine"


@pytest.mark.parametrize("is_first", [True, False])
def test_nothing_of_a_killed_site_blocks_or_outlives_the_next(tmp_path, is_first):
    store, site = tmp_path / "store", tmp_path / "site"
    save(invented("kept", 10), store)
    if not is_first:
        record("site", store, "-o", site)
    secret = invented("secret", 5)
    secret["source"][0]["content"] = "// secret <>\n" * 20_000
    withdrawn = save(seal(secret), store)

    def die_in_the_runs_page():
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (withdrawn.stat().st_size,) * 2)

    def files_with_the_secret():
        return [path for path in site.rglob("*") if path.is_file() and b"secret" in path.read_bytes()]

    record("site", store, "-o", site, expect=-signal.SIGXFSZ, preexec_fn=die_in_the_runs_page)
    assert len(files_with_the_secret()) == 2
    withdrawn.unlink()
    record("site", store, "-o", site)
    assert files_with_the_secret() == []


CONTRACT = """schema_version = "1.1"
[task]
name = "nearlight/{name}"
description = "Copy <b>N</b> numbers"
[metadata.kernel]
inputs = [{{ name = "x", dtype = "float32", shape = ["N"] }}]
outputs = [{{ name = "y", dtype = "float32", shape = ["N"], widen = false }}]
bytes = "8 * N"
gate = {{ kind = "relative_l2", limit = 1e-6, fast_limit = 1e-4 }}
cases = [{{ N = 1024 }}, {{ N = 4096 }}, {{ N = 3, timed = false }}]
"""


class Installation:
    """The command under test, with tasks of the test's own."""

    def __init__(self, root, *tasks):
        self.root, self.tasks = root, root / "lib/nearlight/tasks"
        self.tasks.mkdir(parents=True)
        (root / "bin").mkdir()
        shutil.copy(COMMAND, root / "bin")
        for folder in ("lib", "lib/nearlight"):
            for path in (COMMAND.parents[1] / folder).iterdir():
                if not (root / folder / path.name).exists():
                    (root / folder / path.name).symlink_to(path)
        for task in tasks:
            folder = self.tasks / task
            folder.mkdir(parents=True)
            (folder / "task.toml").write_text(CONTRACT.format(name=folder.name))
            (folder / "computation.sha256").write_text("a" * 64)
            shutil.copy(ROOT / "examples/spin/reference.cpp", folder)

    def run(self, *arguments, expect=0):
        command = [self.root / "bin/nearlight", *arguments]
        environment = os.environ | {"NEARLIGHT_CACHE": str(self.root / "cache"), "OMP_NUM_THREADS": "1"}
        done = subprocess.run(command, capture_output=True, text=True, env=environment, check=False)
        assert done.returncode == expect, done.stdout + done.stderr
        return done

    def save(self, *documents):
        return [save(document, self.root / "store", document["digest"][7:]) for document in documents]

    def write_site(self, expect=0):
        return self.run("record", "site", self.root / "store", "-o", self.root / "site", expect=expect)

    def show_suite(self, page):
        self.write_site()
        page.set_viewport_size({"width": 1280, "height": 800})
        page.goto((self.root / "site/index.html").as_uri())
        page.get_by_role("link", name="The suite").click()


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    """Real records, so that the page is held to what the recorder writes."""
    installation = Installation(tmp_path_factory.mktemp("measured"), "moves/copy")
    kinds = {
        "whole": ("--coverage", "full"),
        "fast": ("--coverage", "full", "--precision", "fast"),
        "timed cases": ("--case", "1", "--case", "2"),
    }
    for kind, options in kinds.items():
        file = installation.root / f"{kind}.json"
        installation.run("bench", "copy", "--device", "cpu", "--record", file, *options)
    return {kind: json.loads((installation.root / f"{kind}.json").read_text()) for kind in kinds}


def run_at(original, *shares, task="copy", solution="mine", device="A GPU", bound=1000):
    """`original` as a run whose two timed cases reach these shares of their bounds."""
    document = copy.deepcopy(original)
    operation = document["operation"]
    operation["metadata"]["title"] = operation["metadata"]["title"].replace("copy", task)
    operation["spec"]["family"], operation["spec"]["semantics"]["expression"] = task, f"nearlight/{task}"
    document["implementation"]["metadata"]["title"] = solution
    document["environment"]["spec"]["hardware"].update(product=device, architecture="sm_90")
    times = [bound / share for share in (shares * 2)[:2]]
    for case, time in zip(document["results"]["cases"], times, strict=False):
        case.update(time_ns=time, bound_ns=bound, baseline_ns=50 * bound, disturbances=[])
    document["run"]["spec"]["measurements"][0]["value"] = geometric_mean(times)
    return seal(document)


def figures_in(page, card):
    rows = page.locator(f"#{card} tbody tr").all()
    return [(row.locator("a").first.inner_text(), row.locator(".share").inner_text()) for row in rows]


def reasons_in(page, card):
    return page.locator(f"#{card} .without").all_inner_texts()


def test_the_suite_shows_each_tasks_fastest_run_and_leads_to_it(tmp_path, measured, page):
    installation = Installation(tmp_path, "moves/copy", "moves/far", "moves/new", "sums/add", "sums/past")
    whole = measured["whole"]
    best = run_at(whole, 0.9, 0.4, solution="best")
    # In another group, with a greater share only because its ceilings came out lower.
    throttled = run_at(whole, 0.95, solution="throttled", bound=2000)
    throttled["environment"]["spec"]["software"]["driver"] = "another"
    installation.save(best, run_at(whole, 0.3), seal(throttled), run_at(whole, 1.1, task="past"))
    installation.save(run_at(whole, 0.01, task="far"))
    installation.show_suite(page)
    assert figures_in(page, "moves") == [("far", "2.0%"), ("copy", "60.0%")]  # 2% is its baseline's
    assert figures_in(page, "sums") == [("past", "110.0%")]
    assert figures_in(page, "furthest-from-the-bound") == [("far", "2.0%")]
    assert reasons_in(page, "moves") + reasons_in(page, "sums") == ["No record: new", "No record: add"]
    assert page.locator(".tile p").all_inner_texts() == ["3 of 5 tasks", "60.0%", "1 of 3"]
    assert page.locator("#task-copy td").nth(2).inner_text().split() == ["40.0%", "N=4096"]
    assert "Copy <b>N</b> numbers" in page.inner_text("#task-copy")
    assert "slower than the baseline" in page.inner_text("#task-far")
    assert "slower than the baseline" not in page.inner_text("#task-copy")
    filled = "marks => marks.map(mark => mark.offsetHeight / mark.parentNode.offsetHeight)"
    assert page.eval_on_selector_all(".columns i", filled) == pytest.approx([0.02, 0.6, 1], abs=0.03)

    page.locator(".columns a").nth(1).click()
    page.click("tr:target a:text-is('best')")
    assert page.url == page_of(tmp_path / "site", best)
    page.go_back()
    page.click("#task-copy a:text-is('copy')")
    assert page.locator("#ranking tbody tr").count() == 2


def test_only_a_passed_unrevoked_run_of_every_case_gives_a_figure(tmp_path, measured, page):
    names = ("copy", "part", "revoked", "unbounded", "wrong")
    installation = Installation(tmp_path, *(f"moves/{name}" for name in names))
    whole = measured["whole"]
    for task in ("copy", "wrong"):
        wrong = run_at(whole, 0.8, task=task)
        wrong["run"]["spec"]["status"] = "incorrect_numerical"
        installation.save(seal(wrong))
    for task in ("copy", "part"):
        installation.save(run_at(measured["timed cases"], 0.7, task=task))
    for task in ("copy", "revoked"):
        record("revoke", *installation.save(run_at(whole, 0.6, task=task)), "--reason", "a stale cache")
    unbounded = run_at(whole, 0.5, task="unbounded")
    del unbounded["results"]["cases"][1]["bound_ns"]
    retitled = run_at(whole, 0.9, task="other")
    retitled["operation"]["metadata"]["title"] = "nearlight/copy"
    installation.save(seal(unbounded), retitled, run_at(whole, 0.2))
    installation.show_suite(page)
    assert figures_in(page, "moves") == [("copy", "20.0%")]
    assert reasons_in(page, "moves") == [
        "Its runs of all cases failed or were revoked: revoked wrong",
        "No run of all its cases: part",
        "Passed, but has no time or no bound: unbounded",
    ]
    page.click(".without a:text-is('revoked')")
    assert "a stale cache" in page.inner_text("#not-ranked")


def test_a_run_of_another_contract_under_the_same_name_gives_no_figure(tmp_path, measured, page):
    edits = {
        "bytes": ("task.toml", '"8 * N"', '"4 * N"'),
        "cases": ("task.toml", "4096", "8192"),
        "code": ("computation.sha256", "a", "b"),
        "dtype": ("task.toml", "float32", "float64"),
        "flops": ("task.toml", "bytes =", "flops = 1\nbytes ="),
        "gate": ("task.toml", "1e-6", "1e-7"),
        "regimes": ("task.toml", "bytes =", 'regimes = ["large"]\nbytes ='),
        "words": ("task.toml", "Copy", "Move"),
    }
    installation = Installation(tmp_path, *(f"moves/{name}" for name in edits))
    for task, (name, old, new) in edits.items():
        file = installation.tasks / "moves" / task / name
        file.write_text(file.read_text().replace(old, new))
        installation.save(run_at(measured["whole"], 0.5, task=task))
    installation.show_suite(page)
    assert figures_in(page, "moves") == [("words", "50.0%")]
    assert page.locator(".tile, #map").count() == 0  # of a single family
    assert reasons_in(page, "moves") == ["Recorded only under another contract: " + " ".join([*edits][:-1])]


def test_the_suite_keeps_devices_and_precisions_apart(tmp_path, measured, page):
    installation = Installation(tmp_path, "moves/copy", "sums/add")
    whole = measured["whole"]
    installation.save(run_at(whole, 0.2, device="Z"), run_at(whole, 0.4, task="add", device="Z"))
    installation.save(run_at(measured["fast"], 0.9, device="Z"))
    for threads in (1, 2):
        on_cpu = run_at(whole, 0.7 / threads, device="A CPU")
        on_cpu["environment"]["spec"]["hardware"].update(architecture="x86_64", count=threads)
        installation.save(seal(on_cpu))
    odd = run_at(whole, 0.3, solution=HOSTILE, device=HOSTILE)
    odd["results"]["cases"][0]["label"] = HOSTILE
    (withdrawn,) = installation.save(seal(odd))
    installation.show_suite(page)
    assert page.inner_text("[aria-current]") == "Z"
    assert figures_in(page, "moves") == [("copy", "20.0%")]
    assert figures_in(page, "fast-modes") == [("copy", "90.0%")]
    assert page.locator(".tile b").all_inner_texts() == ["2", "30.0%", "2"]
    for device, share in (("A CPU, 1 thread", "70.0%"), ("A CPU, 2 threads", "35.0%"), ("onerror", "30.0%")):
        page.locator("a.chip", has_text=device).click()
        assert figures_in(page, "moves") == [("copy", share)]
        assert reasons_in(page, "sums") == ["No record: add"]
        assert page.locator("#fast-modes").count() == 0
    assert page.inner_text("#task-copy").count(HOSTILE_AS_SHOWN) == 2

    site = tmp_path / "site"
    require_sound_pages(site, sorted(site.glob("suite/*")), page, 360, "dark")
    withdrawn.unlink()
    installation.write_site()
    assert len(list(site.glob("suite/*"))) == 3


def test_a_store_with_none_of_the_tasks_says_so(tmp_path, page):
    installation = Installation(tmp_path, "moves/copy", "moves/broken")
    (installation.tasks / "moves/broken/task.toml").write_text("[task")
    installation.save(invented("mine", 10))
    assert re.search("skipped .*broken", installation.write_site().stderr)
    installation.show_suite(page)
    assert "No task has a run that counts in this store" in page.inner_text("#no-figures-yet")
    assert reasons_in(page, "moves") == ["No record: copy"]
    assert page.locator(".tile, table").count() == 0


def test_without_tasks_there_is_no_page_of_the_suite_and_another_file_there_is_kept(tmp_path):
    installation = Installation(tmp_path)
    installation.save(invented("mine", 10))
    installation.write_site()
    assert "suite/" not in (tmp_path / "site/index.html").read_text()
    mine = tmp_path / "site/suite/index.html"
    assert not mine.exists()
    mine.write_text("mine")
    assert "that Nearlight did not write" in installation.write_site(expect=2).stderr
    assert mine.read_text() == "mine"
