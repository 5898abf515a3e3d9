"""`nearlight task export`, with the exported scripts run as Harbor runs them."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from task_command import FOLDERS, nearlight

VALIDATOR = """
import pathlib, sys
from harbor.models.task.task import Task
for folder in pathlib.Path(sys.argv[1]).iterdir():
    assert Task.is_valid_dir(folder) and Task(folder).config.environment.gpus == 1, folder
"""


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


def test_every_task_is_complete_and_hides_its_solution(exported):
    assert len(list(exported.iterdir())) == len(FOLDERS)
    for task in exported.iterdir():
        assert "SYS_ADMIN" in (task / "environment/docker-compose.yaml").read_text()
        assert "@" not in (task / "environment/Dockerfile").read_text()
        assert (task / "environment/nearlight/bin/nearlight").is_file()
        solutions = [
            file.relative_to(task / "environment") for file in task.glob("environment/**/solution.*")
        ]
        assert [str(file) for file in solutions] in (["app/solution.cpp"], ["app/solution.cu"])
        assert f"--solution /{solutions[0]}\n" in (task / "instruction.md").read_text()


def test_harbor_accepts_every_task(exported):
    python = os.environ.get("NEARLIGHT_HARBOR_PYTHON", sys.executable)
    if subprocess.run([python, "-c", "import harbor"], capture_output=True, check=False).returncode != 0:
        pytest.skip("needs the package harbor, here or in the Python that NEARLIGHT_HARBOR_PYTHON names")
    subprocess.run([python, "-c", VALIDATOR, exported], check=True)


@pytest.mark.parametrize("name", ["row-gather", "prefix-sum"])
def test_the_tuned_solution_earns_a_reward(exported, tmp_path, name):
    assert reward(exported / name, tmp_path) == 0
    shutil.copytree(exported / name / "environment/app", tmp_path / "app")
    run_script(exported / name / "solution/solve.sh", tmp_path)
    assert 0 < reward(exported / name, tmp_path) <= 1


def test_the_starter_is_right_and_a_wrong_answer_earns_nothing(exported, tmp_path):
    task = exported / "row-gather"
    shutil.copytree(task / "environment/app", tmp_path / "app")
    assert reward(task, tmp_path) > 0
    starter = tmp_path / "app/solution.cpp"
    starter.write_text(starter.read_text().replace("rows[n]", "rows[0]"))
    shutil.copy(task / "solution/solution.cpu.so", tmp_path / "app/solution.so")  # as from an earlier build
    assert reward(task, tmp_path) == 0
    assert json.loads((tmp_path / "logs/evaluation.json").read_text())["cases"][0]["verdict"] == "wrong"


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
    assert reward(task, tmp_path) > 0
    assert not [*task.glob("environment/app/**/tuned.hpp"), *task.glob("environment/app/task/solution*")]


def test_without_a_solution_the_baseline_is_handed_in(own, tmp_path):
    (own / "solution.cpp").unlink()
    assert reward(export_of(own, tmp_path), tmp_path) > 0


def test_without_a_baseline_a_right_answer_still_earns(own, tmp_path):
    edit(own / "task.toml", '["N", "D"], widen = false', '["N", "D"]')
    edit(own / "reference.cpp", "output<float", "output<double")
    assert reward(export_of(own, tmp_path), tmp_path) > 0
    assert json.loads((tmp_path / "logs/evaluation.json").read_text())["summary"]["mean_sol_score"] is None


def test_a_task_in_python_gets_pytorch(own, tmp_path, monkeypatch):
    monkeypatch.setenv("NEARLIGHT_PYTHON", sys.executable)
    for source in own.glob("*.cpp"):
        source.unlink()
    (own / "reference.py").write_text("def run(x, scales):\n    return x * scales\n")
    task = export_of(own, tmp_path)
    assert "torch" in (task / "environment/Dockerfile").read_text()
    assert reward(task, tmp_path) > 0


@pytest.mark.parametrize(
    ("file", "old", "new", "cause"),
    [
        ("task.toml", "gpus = 1", "", "asks Harbor for no GPU"),
        ("task.toml", "gpus = 1", 'gpus = 1\ndocker_image = "ubuntu"', "docker_image: Harbor would take"),
        ("inputs.cpp", "#include", '#include "../up.hpp"\n#include', "'../up.hpp', which lies outside"),
    ],
)
def test_a_task_that_could_earn_nothing_is_refused(own, tmp_path, file, old, new, cause):
    (own.parent / "up.hpp").touch()
    edit(own / file, old, new)
    done = nearlight("task", "export", tmp_path / "out", "--task", own)
    assert (done.returncode, (tmp_path / "out").exists()) == (2, False)
    assert cause in done.stderr
