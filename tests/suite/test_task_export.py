"""`nearlight task export`, with the exported scripts run as Harbor runs them."""

import json
import math
import os
import re
import runpy
import shutil
import subprocess
import sys

import pytest
from built_command import COMMAND
from task_command import FOLDERS, INSTALLED, ROOT, SPECS, nearlight

VALIDATOR = """
import pathlib, sys
from harbor.models.task.task import Task
from harbor.models.task.verifier_mode import resolve_verifier_environment_definition
for folder in pathlib.Path(sys.argv[1]).iterdir():
    task = Task(folder)
    assert Task.is_valid_dir(folder) and task.config.environment.gpus == 1, folder
    verifier = resolve_verifier_environment_definition(task.config, task.paths)
    assert (verifier.directory.name, verifier.config.gpus) == ("environment", 1)
    assert not verifier.bundled_tests
    assert task.config.artifacts == ["/app"]
"""
TEMPLATES = ROOT / "harness/tools/suite/templates"


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("export") / "harbor tasks"
    done = nearlight("task", "export", folder)
    assert done.returncode == 0, done.stderr
    yield folder
    shutil.rmtree(folder)


def run_script(script, scratch):
    places = {"NEARLIGHT_APP": scratch / "app", "NEARLIGHT_LOGS": scratch / "logs", "XDG_CACHE_HOME": scratch}
    environment = os.environ | places | {"NEARLIGHT_DEVICE": "cpu"}
    subprocess.run([script], env=environment, cwd="/", check=True)


def reward(task, scratch):
    run_script(task / "tests/test.sh", scratch)
    value = float((scratch / "logs/reward.txt").read_text())
    assert json.loads((scratch / "logs/reward.json").read_text()) == {"reward": value}
    return value


def verdicts(scratch):
    """Of the last run of the verifier."""
    return {case["verdict"] for case in json.loads((scratch / "logs/evaluation.json").read_text())["cases"]}


def is_accepted(task, scratch):
    """A case that is timed may earn nothing."""
    earned = reward(task, scratch)
    cases = json.loads((scratch / "logs/evaluation.json").read_text())["cases"]
    return verdicts(scratch) == {"passed"} and (earned == 1 or any(case["time_us"] for case in cases))


def test_every_task_is_complete_and_hides_its_solution(exported):
    assert len(list(exported.iterdir())) == len(FOLDERS) + len(SPECS)
    for task in exported.iterdir():
        assert not (task / "environment/docker-compose.yaml").exists()
        assert (task / "instruction.md").read_text().count("ERR_NVGPUCTRPERM") == 1
        assert 'capabilities = ["SYS_ADMIN"]' in (task / "task.toml").read_text()
        assert (task / "task.toml").read_text().endswith("\ngpus = 1\n")
        assert "@" not in (task / "environment/Dockerfile").read_text()
        assert (task / "environment/nearlight/bin/nearlight").is_file()
        solutions = [
            file.relative_to(task / "environment") for file in task.glob("environment/**/solution.*")
        ]
        assert [str(file) for file in solutions] in [[f"app/solution.{end}"] for end in ("cpp", "cu", "py")]
        assert not list(task.rglob("peer*"))
        assert f"--solution /{solutions[0]}\n" in (task / "instruction.md").read_text()


def test_harbor_accepts_every_task(exported):
    python = os.environ.get("NEARLIGHT_HARBOR_PYTHON", sys.executable)
    if subprocess.run([python, "-c", "import harbor"], capture_output=True, check=False).returncode != 0:
        pytest.skip("needs the package harbor, here or in the Python that NEARLIGHT_HARBOR_PYTHON names")
    subprocess.run([python, "-c", VALIDATOR, exported], check=True)


def test_the_image_has_the_pytorch_that_the_project_tests(exported):
    release = (ROOT / "tools/requirements-torch.txt").read_text().split()[-1]
    assert f" {release} triton " in (exported / "roll/environment/Dockerfile").read_text()


def test_the_image_has_every_package_that_a_task_imports(exported):
    (line,) = re.findall(r"RUN pip install .*", (exported / "roll/environment/Dockerfile").read_text())
    files = [*exported.glob("*/solution/*.py"), *exported.glob("*/tests/task/*.py")]
    imported = {
        name for file in files for name in re.findall(r"^ *(?:from|import) (\w+)", file.read_text(), re.M)
    }
    own = {file.stem for file in files} | {"nearlight_child"}
    assert "torchvision" in imported
    assert imported - own - sys.stdlib_module_names <= set(re.findall(r"\w+", line))


def test_the_image_holds_none_of_the_operations(exported):
    names = [b"copy_rows", b"nearlight_permute", b"FactorPlan", b"convnextv2_backward"]
    assert all(name in (COMMAND.parent.parent / "lib/libnearlight.so").read_bytes() for name in names)
    for file in (exported / "row-gather/environment").rglob("*"):
        assert file.is_dir() or not any(name in file.read_bytes() for name in names), file
    assert not list(exported.glob("row-gather/environment/nearlight/**/python/nearlight"))
    skeletons = [
        file.relative_to(exported).parts[1] for file in exported.glob("row-gather/**/kit/gpu/row.cuh")
    ]
    assert skeletons == ["solution"]
    # Nor does the judge, or any task's own code, miss them.
    judge = exported / "row-gather/environment/nearlight"
    programs = [judge / "bin/nearlight", *judge.glob("lib/*.so"), *exported.glob("*/tests/task/*.so")]
    environment = os.environ | {"LD_LIBRARY_PATH": f"{judge}/lib"}
    listed = subprocess.run(["ldd", "-r", *programs], env=environment, capture_output=True, text=True)
    assert f"{judge}/lib/libnearlight.so " in listed.stdout
    assert not [line for line in (listed.stdout + listed.stderr).splitlines() if "symbol: _ZN" in line]


def test_only_the_oracle_reaches_the_operations(exported, tmp_path):
    task = exported / "row-gather"
    run_script(task / "solution/solve.sh", tmp_path)
    assert is_accepted(task, tmp_path)
    with (tmp_path / "app/nearlight-operations/lib/libnearlight.so").open("ab") as library:
        library.write(b"another")
    assert reward(task, tmp_path) == 0
    assert verdicts(tmp_path) == {"compile_error"}


@pytest.mark.parametrize("name", ["batched-qr", "rms-norm"])
def test_the_tuned_solution_is_accepted(exported, tmp_path, name):
    assert reward(exported / name, tmp_path) == 0
    shutil.copytree(exported / name / "environment/app", tmp_path / "app")
    run_script(exported / name / "solution/solve.sh", tmp_path)
    assert is_accepted(exported / name, tmp_path)


def test_the_starter_is_right_but_earns_nothing(exported, tmp_path):
    task = exported / "row-gather"
    shutil.copytree(task / "environment/app", tmp_path / "app")
    assert reward(task, tmp_path) == 0
    starter = tmp_path / "app/solution.cpp"
    edit(starter, "static", "// changed\nstatic")
    assert is_accepted(task, tmp_path)
    edit(starter, "rows[n]", "rows[0]")
    # As from an earlier build.
    shutil.copy(INSTALLED / "matmul/batched-matmul/solution.so", tmp_path / "app/solution.so")
    assert reward(task, tmp_path) == 0
    assert verdicts(tmp_path) == {"wrong"}


def test_an_answer_in_python_is_judged_beside_the_starter(exported, tmp_path):
    task = exported / "row-gather"
    assert "def run(table, rows):\n    ...\n    return picked\n" in (task / "instruction.md").read_text()
    shutil.copytree(task / "environment/app", tmp_path / "app")
    (tmp_path / "app/solution.py").write_text("def run(table, rows):\n    return table[rows]\n")
    assert is_accepted(task, tmp_path)
    assert json.loads((tmp_path / "logs/evaluation.json").read_text())["solution"]["name"] == "solution.py"


def test_the_reward_rises_from_the_baseline_to_the_bound():
    formula = runpy.run_path(TEMPLATES / "harbor/tests/reward.py")["reward"]

    def earned(*times, baseline=1050, bound=10, has_baseline=True):
        timing = baseline and {"median_us": baseline}
        cases = [
            {"time_us": time, "baseline": timing, "bound_us": bound, "share_of_bound": time and bound / time}
            for time in times
        ]
        return formula(cases, has_baseline)

    assert [earned(time) for time in (9000, 1050, 1010, 100, 10, 1)] == pytest.approx([0, 0, 0, 0.5, 1, 1])
    rising = [earned(time) for time in range(999, 9, -1)]
    assert rising == sorted(set(rising))
    assert earned(None) == 1
    assert earned(100, None) == pytest.approx(0.5)
    assert earned(1, 10000) == pytest.approx(0.25)  # a slow case costs, and none earns past its bound
    assert (earned(9, baseline=9), earned(8, baseline=9)) == (0, 1)  # a baseline under the bound
    assert earned(20, 80, baseline=None, has_baseline=False) == pytest.approx(0.25)
    assert earned(20, 80, baseline=None) == 0  # the baseline failed
    assert math.isfinite(earned(100, bound=0))


def test_an_export_overwrites_nothing_and_leaves_no_half(exported, tmp_path):
    assert "is not an empty folder" in nearlight("task", "export", exported).stderr
    done = nearlight("task", "export", tmp_path / "out", "--task", "roll", "--task", "roll")
    assert (done.returncode, list(tmp_path.iterdir())) == (2, [])
    assert "two tasks are named 'roll'" in done.stderr


@pytest.fixture
def own(tmp_path):
    folder = tmp_path / "tasks/family/own"
    assert nearlight("task", "new", folder).returncode == 0
    return folder


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new, 1))


def export_of(task, scratch):
    """With the solution handed in, and without the task's own folders."""
    done = nearlight("task", "export", scratch / "out", "--task", task)
    assert done.returncode == 0, done.stderr
    shutil.rmtree(scratch / "tasks")
    shutil.copytree(scratch / "out/own/environment/app", scratch / "app")
    run_script(scratch / "out/own/solution/solve.sh", scratch)
    return scratch / "out/own"


def test_headers_go_with_the_code_that_includes_them(own, tmp_path):
    (own / "parts").mkdir()
    for header in (own / "tuned.hpp", own / "parts/tuned.hpp", own / "parts/plain.hpp", own / "both.hpp"):
        header.write_text(f"// {header.relative_to(own)}\n")
    (own.parent / "shared.hpp").write_text('#include "deeper.hpp"\n')
    (own.parent / "deeper.hpp").write_text("// deeper\n")
    (own / "solution_old.cpp").write_text("// nearly as fast\n")
    for source, headers in {
        "solution.cpp": ("tuned.hpp", "parts/tuned.hpp", "both.hpp", "family/shared.hpp"),
        "reference.cpp": ("parts/plain.hpp", "both.hpp", "family/shared.hpp"),
    }.items():
        edit(own / source, "#include", "".join(f'#include "{name}"\n' for name in headers) + "#include")
    task = export_of(own, tmp_path)
    assert is_accepted(task, tmp_path)
    assert not [*task.glob("environment/app/**/tuned.hpp"), *task.glob("environment/app/task/solution*")]


def test_what_a_task_says_for_itself_is_not_added_again(own, tmp_path):
    edit(own / "task.toml", "[task]", "[agent]\ntimeout_sec = 5\n[task]")
    (own / "instruction.md").write_text("# Mine\r\n## The rules\r\nNone.")
    assert nearlight("task", "export", tmp_path / "out", "--task", own).returncode == 0
    contract = (tmp_path / "out/own/task.toml").read_text()
    assert [contract.count(table) for table in ("[agent]", "[verifier]", "[environment]")] == [1, 1, 1]
    assert (tmp_path / "out/own/instruction.md").read_text().count("## The rules") == 1


def test_a_compose_file_is_written_on_request(tmp_path):
    assert nearlight("task", "export", tmp_path, "--task", "roll", "--compose").returncode == 0
    assert "SYS_ADMIN" in (tmp_path / "roll/environment/docker-compose.yaml").read_text()


def test_the_agent_gets_only_what_the_task_needs(own, tmp_path):
    strays = ["run.json", "trace.jsonl", "notes.md", "best.cu", "reference.cpp.bak", "check.py"]
    for name in strays:
        (own / name).write_text("the tuned answer")
    done = nearlight("task", "export", tmp_path / "out", "--task", own)
    assert all(f"{name} is left out" in done.stderr for name in strays)
    for place in ("environment/app/task", "tests/task"):
        found = sorted(file.name for file in (tmp_path / "out/own" / place).iterdir())
        assert found == ["inputs.cpp", "instruction.md", "reference.cpp", "task.toml"]


def test_a_killed_export_does_not_block_the_next(tmp_path):
    with subprocess.Popen([COMMAND, "task", "export", tmp_path]) as process:
        while not any(tmp_path.iterdir()):
            assert process.poll() is None
        process.kill()
    assert nearlight("task", "export", tmp_path, "--task", "roll").returncode == 0
    assert [entry.name for entry in tmp_path.iterdir()] == ["roll"]


def test_without_a_solution_the_baseline_is_handed_in(own, tmp_path):
    (own / "solution.cpp").unlink()
    baseline = (own / "reference.cpp").read_text()
    assert reward(export_of(own, tmp_path), tmp_path) == 0
    assert (tmp_path / "app/solution.cpp").read_text() == baseline


def test_the_verifier_pays_for_speed_and_ends_a_hang(own, tmp_path):
    edit(own / "task.toml", "[task]", "[verifier] # mine\r\ntimeout_sec = 100\n[task]")
    edit(own / "reference.cpp", "#include", "#include <unistd.h>\n#include")
    edit(own / "reference.cpp", "  for_each", "  usleep(100000);\n  for_each")
    task = export_of(own, tmp_path)
    assert '# mine\nenvironment_mode = "separate"' in (task / "task.toml").read_text()
    assert 0 < reward(task, tmp_path) <= 1
    assert verdicts(tmp_path) == {"passed"}
    edit(task / "tests/test.sh", "timeout 90.000 ", "timeout 0.2 ")
    assert reward(task, tmp_path) == 0


def test_without_a_baseline_a_right_answer_still_earns(own, tmp_path):
    edit(own / "task.toml", '["N", "D"], widen = false', '["N", "D"]')
    edit(own / "reference.cpp", "output<float", "output<double")
    assert reward(export_of(own, tmp_path), tmp_path) > 0
    assert json.loads((tmp_path / "logs/evaluation.json").read_text())["summary"]["mean_sol_score"] is None


def test_a_task_in_python_gets_the_files_that_it_names(own, tmp_path, monkeypatch):
    monkeypatch.setenv("NEARLIGHT_PYTHON", sys.executable)
    for source in own.glob("*.cpp"):
        source.unlink()
    (own / "reference.py").write_text("from parts import run\nif __name__ == '__main__':\n    import tuned\n")
    (own / "parts.py").write_text("""import pathlib
def run(x, scales):
    return x * scales * int(pathlib.Path(__file__).with_name("by.txt").read_text())
""")
    for name in ("by.txt", "tuned.py"):
        (own / name).write_text("2")
    task = export_of(own, tmp_path)
    assert not list(task.rglob("tuned.py"))
    assert is_accepted(task, tmp_path)


def test_data_whose_path_is_built_goes_with_the_reference(own, tmp_path, monkeypatch):
    monkeypatch.setenv("NEARLIGHT_PYTHON", sys.executable)
    for source in own.glob("*.cpp"):
        source.unlink()
    (own / "reference.py").write_text("""import pathlib
HERE = pathlib.Path(__file__).parent
LABEL = f"{2}x{3}"
def run(x, scales):
    return x * scales * int((HERE / "data" / "by.txt").read_text() + (HERE / f"by_{x.dim()}.txt").read_text())
""")
    names = ["by_2.txt", "data/by.txt"]
    for name in [*names, "data/tuned.txt", "runs/best.json", "notes.txt"]:
        (own / name).parent.mkdir(exist_ok=True)
        (own / name).write_text("2")
    assert "runs is left out" in nearlight("task", "export", tmp_path / "out", "--task", own).stderr
    task = tmp_path / "out/own/tests/task"
    found = sorted(file.relative_to(task).as_posix() for file in task.rglob("*.*"))
    assert found == [*names, "instruction.md", "reference.py", "task.toml"]


@pytest.mark.parametrize(
    ("file", "old", "new", "cause"),
    [
        ("task.toml", "[task]", "[environment]\n[task]", "asks Harbor for no GPU"),
        (
            "task.toml",
            "[task]",
            '[environment]\ngpus = 1\ndocker_image = "a"\n[task]',
            "docker_image: Harbor",
        ),
        ("task.toml", "[task]", 'artifacts = ["/logs/mine"]\n[task]', 'add "/app"'),
        ("task.toml", "[task]", "verifier.timeout_sec = 9\n[task]", "under the line [verifier]"),
        (
            "reference.cpp",
            "#include",
            "# include <nearlight/permute.hpp>\n#include",
            "only the task's solution",
        ),
        ("inputs.cpp", "#include", '#include "../up.hpp"\n#include', "'../up.hpp', which lies outside"),
    ],
)
def test_a_task_that_could_earn_nothing_is_refused(own, tmp_path, file, old, new, cause):
    (own.parent / "up.hpp").touch()
    edit(own / file, old, new)
    done = nearlight("task", "export", tmp_path / "out", "--task", own)
    assert (done.returncode, (tmp_path / "out").exists()) == (2, False)
    assert cause in done.stderr
