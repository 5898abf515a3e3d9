"""`nearlight task list`, `show`, `new` and `check`."""

import json

import pytest
from task_command import FOLDERS, INSTALLED, SPECS, copy_of, nearlight

GATE = 'gate = { kind = "relative_l2", limit = 1e-3 }'


def test_list_has_every_task_or_one_family():
    assert len(nearlight("task", "list").stdout.splitlines()) == 1 + len(FOLDERS) + len(SPECS)
    names = [line.split()[1] for line in nearlight("task", "list", "sort").stdout.splitlines()[1:]]
    assert names[:2] == ["histogram", "radix-sort"]
    done = nearlight("task", "list", "sorts")
    assert done.returncode == 2
    assert "there is no family or keyword 'sorts'; the families are activation, " in done.stderr


def test_list_filters_by_family_or_keyword_and_prints_json():
    def listed(word):
        return {task["name"]: task for task in json.loads(nearlight("task", "list", word, "--json").stdout)}

    assert {task["family"] for task in listed("sampling").values()} == {"sampling"}
    assert list(listed("select")) == ["compaction", "top-k"]
    assert "convnext-forward" in listed("inference")
    assert (listed("rms")["rms-norm"]["solution"], listed("sampling")["top-k"]["solution"]) == ("peer", "own")
    assert listed("sort")["radix-sort"]["solution"] == "peer"


def test_show_prints_the_contract_and_the_instruction():
    lines = [" ".join(line.split()) for line in nearlight("task", "show", "row-scatter").stdout.splitlines()]
    assert "gate relative L2 error up to 1e-05" in lines
    assert "in place table float32 [50257, 1600]" in lines
    assert "1 V=50257 D=1600 N=32768 419.6 timed" in lines
    assert "# Row scatter" in lines
    assert lines.count("## The rules") == 1


def test_show_leaves_out_nothing_that_a_solution_must_meet(tmp_path):
    folder = copy_of(
        "layout/transpose",
        tmp_path / "task",
        ("widen = false", "order = [1, 0], limit = 1e-4"),
        (
            GATE,
            'gate = [{ kind = "relative_l2", limit = 1 }, { kind = "elementwise", atol = 0.5, rtol = 0 }]',
        ),
    )
    (folder / "instruction.md").write_text("<!-- hidden -->\n<!-- why --> Shown.\n\tcode\n")
    shown = nearlight("task", "show", folder).stdout
    assert "strides [1, 28672], relative L2 error up to 0.0001" in shown
    assert "atol 0.5" in shown
    assert shown.endswith("\n\n<!-- why --> Shown.\n\tcode\n")


def test_a_folder_comes_before_an_installed_task_of_its_name(tmp_path):
    copy_of("sort/histogram", tmp_path / "roll")
    assert "nearlight/histogram" in nearlight("task", "show", "roll", cwd=tmp_path).stdout
    assert "nearlight/roll" in nearlight("task", "show", "nearlight/roll", cwd=tmp_path).stdout


def test_show_keeps_a_task_from_commanding_the_terminal(tmp_path):
    folder = copy_of("sort/histogram", tmp_path / "task", ("Count how", r"\u001b[2J"))
    (folder / "instruction.md").write_text("\x1b]0;title\x07")
    shown = nearlight("task", "show", folder).stdout
    assert "\x1b" not in shown
    assert shown.count(r"\x1b") == 2


def test_a_new_task_evaluates_at_once(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    folder = tmp_path / "deep" / "my kernel"
    assert "me/my-kernel" in nearlight("task", "new", f"{folder}/", "--org", "me").stdout
    for command in (["bench"], ["task", "check"]):
        done = nearlight(*command, folder)
        assert done.returncode == 0, done.stdout + done.stderr
    assert "a narrowed payload" in done.stdout


def test_new_overwrites_nothing(tmp_path):
    (tmp_path / "task.toml").write_text("mine")
    done = nearlight("task", "new", tmp_path)
    assert done.returncode == 2
    assert "is not an empty folder" in done.stderr
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("task.toml", "mine")]
    assert nearlight("task", "new", tmp_path / "other", "--org", 'a"b').returncode == 2


@pytest.mark.parametrize(
    ("task", "old", "new", "problem"),
    [
        (
            "layout/roll",
            "memory_mb",
            "memroy_mb",
            "environment.memroy_mb: unknown key; did you mean 'memory_mb'?",
        ),
        ("layout/roll", "[verifier]", "[verifer]", "verifer: unknown key; did you mean 'verifier'?"),
        ("layout/roll", "capabilities", "capabilites", "did you mean 'capabilities'?"),
        ("layout/roll", "bytes =", "btyes =", "btyes: unknown key"),
        ("layout/roll", "gpus = 1", 'gpus = "1"', "environment.gpus: expected a whole number"),
        ("layout/roll", "gpus = 1", "env = { THREADS = 8 }", "environment.env: expected a table of strings"),
        ("layout/roll", "gpus = 1", 'cap_add = ["SYS_ADMIN"]', "Harbor ignores it"),
        ("layout/roll", "memory_mb = 32768", 'memory = "2G"', "run `nearlight task migrate`"),
        ("layout/roll", "nearlight/roll", "near light/roll", 'task.name: expected "org/name"'),
        ("layout/roll", GATE, 'gate = { kind = "exact" }', "the float result 'rolled' is gated at zero"),
        ("layout/roll", "1e-3", "0", "the float result 'rolled' is gated at zero"),
        ("layout/roll", "1e-3", "0.05", "the gate accepts a narrowed payload"),
        ("layout/aos-to-soa", "1e-5", "1e-3", "the gate accepts a narrowed payload"),
        ("layout/roll", "1e-3", "1.5", "the gate accepts zeros for 'rolled'"),
        (
            "layout/roll",
            GATE,
            'gate = { kind = "elementwise", atol = 9, rtol = 0 }',
            "tolerance is too loose for rolled",
        ),
        ("indexing/row-scatter", "1e-5", "2", "a solution that does nothing passes the gate"),
        ("moe/moe-combine", ", rounded = true", "", "the reference fails the gate"),
        (
            "sort/histogram",
            'gate = { kind = "exact" }',
            GATE,
            "the integer result 'counts' is gated above zero",
        ),
        ("sort/histogram", '"int32"', '"int64"', "cannot be run"),
    ],
)
def test_check_names_what_is_wrong(tmp_path, task, old, new, problem):
    done = nearlight("task", "check", copy_of(task, tmp_path / "task", (old, new)))
    assert done.returncode == 1
    assert problem in done.stdout


def test_check_runs_the_solution_and_wants_an_instruction(tmp_path):
    folder = copy_of("indexing/row-gather", tmp_path / "task")
    (folder / "instruction.md").unlink()
    (solution,) = folder.glob("solution.*")
    solution.unlink()
    solution.symlink_to(INSTALLED / "moe/moe-permute" / solution.name)
    done = nearlight("task", "check", folder / "task.toml")
    assert done.returncode == 1
    assert "instruction.md: is missing" in done.stdout
    assert "the solution fails the gate" in done.stdout
    assert nearlight("task", "check", tmp_path / "nothing").returncode == 2


def test_check_takes_a_task_in_python(tmp_path):
    folder = tmp_path / "task"
    nearlight("task", "new", folder)
    for source in folder.glob("*.cpp"):
        source.unlink()
    (folder / "reference.py").write_text("def run(x, scales):\n    return x * scales\n")
    done = nearlight("task", "check", folder)
    assert done.returncode == 0, done.stdout
    assert "2 cases; the gate rejects zeros, the mean, a narrowed payload" in done.stdout


def test_check_takes_a_folder_of_tasks_and_goes_on_after_a_broken_one(tmp_path):
    copy_of("sort/histogram", tmp_path / "a", ("[task]", "[task"))
    copy_of("sort/histogram", tmp_path / "b", ("[metadata]", '[metadata]\nkernels = ["free", "text"]'))
    done = nearlight("task", "check", tmp_path)
    assert done.returncode == 1
    assert f"FAIL  {tmp_path / 'a'}" in done.stdout
    assert f"pass  {tmp_path / 'b'}" in done.stdout


@pytest.mark.parametrize(
    ("task", "old", "new", "problem"),
    [
        ("sort/histogram", '"uint8"', '"bool"', "its dtype cannot hold the values up to its bound"),
        ("indexing/row-scatter", '"int32"', '"uint8"', "its dtype cannot hold the values up to its bound"),
        ("sort/radix-sort", '"keys", dtype = "int32"', '"keys", dtype = "bool"', "it must be int32 or uint8"),
    ],
)
def test_a_draw_that_its_dtype_cannot_hold_is_refused(tmp_path, task, old, new, problem):
    assert problem in nearlight("task", "check", copy_of(task, tmp_path / "task", (old, new))).stdout
