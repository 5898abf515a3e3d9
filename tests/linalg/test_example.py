"""examples/block_sparse, built as its own project against an installation."""

import re
import subprocess
from pathlib import Path

import pytest

from nearlight._library import library_path

EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "block_sparse"
BUILD = library_path().parent.parent


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_example_builds_against_an_installation_that_has_moved(tmp_path):
    cache = BUILD / "CMakeCache.txt"
    if not cache.is_file():
        pytest.skip("needs NEARLIGHT_LIBRARY to be in a build tree")
    settings = dict(re.findall(r"^(\w+):\w+=(.*)$", cache.read_text(), re.MULTILINE))
    cmake, prefix, build = settings["CMAKE_COMMAND"], tmp_path / "moved prefix", tmp_path / "build"
    run(cmake, "--install", BUILD / "src", "--prefix", tmp_path / "prefix")
    (tmp_path / "prefix").rename(prefix)

    options = [f"-G{settings['CMAKE_GENERATOR']}", f"-DCMAKE_PREFIX_PATH={prefix}"]
    options += [f"-D{name}={settings[name]}" for name in ("CMAKE_CXX_COMPILER", "CMAKE_MAKE_PROGRAM")]
    if settings["NEARLIGHT_SANITIZE"] == "ON":
        options.append("-DCMAKE_CXX_FLAGS=-fsanitize=address,undefined")
    run(cmake, "-S", EXAMPLE, "-B", build, *options)
    run(cmake, "--build", build)

    output = run(build / "block_sparse")
    assert sum(map(int, re.findall(r"keeps +(\d+)", output))) == 32
    error, dropped = map(float, re.search(r"error ([\d.]+), dropped ([\d.]+)", output).groups())
    assert error == pytest.approx(dropped, rel=1e-8)
    assert dropped > 1
