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
    assert reward(task, tmp_path) == 0
    assert json.loads((tmp_path / "logs/evaluation.json").read_text())["cases"][0]["verdict"] == "wrong"


def test_an_export_overwrites_nothing_and_leaves_no_half(exported, tmp_path):
    assert "is not an empty folder" in nearlight("task", "export", exported).stderr
    done = nearlight("task", "export", tmp_path / "out", "--task", "roll", "--task", "roll")
    assert (done.returncode, list(tmp_path.iterdir())) == (2, [])
    assert "two tasks are named 'roll'" in done.stderr
