import ctypes
import os
import re
import subprocess
import sys
import warnings
from types import SimpleNamespace

import pytest
from convnext_reference import make_arguments

import nearlight
from nearlight import _library


def python(*arguments, **environment):
    environment = {**os.environ, "PYTHONPATH": os.path.dirname(nearlight.__path__[0]), **environment}
    return subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)


def test_importing_needs_no_torch_until_sol_is_used():
    script = "import sys; sys.modules['torch'] = None; import nearlight as n; print(n.__version__); n.sol"
    done = python("-c", script)
    assert re.fullmatch(r"\d+\.\d+\.\d+\n", done.stdout)
    assert "needs PyTorch" in done.stderr


def test_sol_is_there_after_a_plain_import():
    script = "import sys, nearlight as n; print('torch' in sys.modules, n.sol.convnextv2_backward.__name__)"
    assert python("-c", script).stdout == "False convnextv2_backward\n"


def test_a_missing_library_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("NEARLIGHT_LIBRARY", str(tmp_path / "absent.so"))
    with pytest.raises(ImportError, match=r"NEARLIGHT_LIBRARY is .*absent\.so"):
        _library.library_path()


def test_the_command_becomes_the_program_beside_the_library(tmp_path):
    library, program = tmp_path / "lib" / "libnearlight.so", tmp_path / "bin" / "nearlight"
    library.parent.mkdir()
    library.touch()
    done = python("-m", "nearlight", NEARLIGHT_LIBRARY=str(library))
    assert done.returncode == 2
    assert f"cannot start {program}" in done.stderr

    program.parent.mkdir()
    program.write_text('#!/bin/sh\nprintf "%s|" "$@"\nexit 1\n')
    program.chmod(0o755)
    done = python("-m", "nearlight", "bench", "a $b", NEARLIGHT_LIBRARY=str(library))
    assert (done.returncode, done.stdout) == (1, "bench|a $b|")


@pytest.mark.parametrize(("built", "gpu_present", "count"), [(0, 1, 1), (0, 0, 0), (1, 1, 0), (1, 0, 0)])
def test_a_build_without_cuda_warns_beside_a_gpu(built, gpu_present, count):
    library = SimpleNamespace(
        nearlight_built_with_cuda=lambda: built, nearlight_machine_has_nvidia_gpu=lambda: gpu_present
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        _library.warn_if_gpu_is_unusable(library)
    assert sum("WITHOUT CUDA" in str(warning.message) for warning in caught) == count


def test_the_thread_counts_of_blas_and_openmp_are_left_alone():
    library = ctypes.CDLL(str(_library.library_path()))  # finds its dependencies' symbols too
    if not hasattr(library, "openblas_get_num_threads"):
        pytest.skip("this build has a private copy of OpenBLAS")
    arguments = make_arguments(2, 4, 4)
    before = library.openblas_get_num_threads(), library.omp_get_max_threads()
    nearlight.sol.convnextv2_backward(**arguments)
    assert (library.openblas_get_num_threads(), library.omp_get_max_threads()) == before
