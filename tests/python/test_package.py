import ast
import ctypes
import graphlib
import os
import re
import subprocess
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest
from convnext_reference import make_arguments

import nearlight
from nearlight import _library


def python(*arguments, **environment):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **environment}
    return subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)


def test_importing_needs_no_torch_until_sol_is_used():
    script = "import sys; sys.modules['torch'] = None; import nearlight as n; print(n.__version__); n.sol"
    done = python("-c", script)
    assert re.fullmatch(r"\d+\.\d+\.\d+\n", done.stdout)
    assert "needs PyTorch" in done.stderr


def test_sol_is_there_after_a_plain_import():
    script = "import sys, nearlight as n; print('torch' in sys.modules, n.sol.convnextv2_backward.__name__)"
    assert python("-c", script).stdout == "False convnextv2_backward\n"


def test_numpys_users_load_no_torch():
    script = (
        "import sys, numpy, nearlight as n; a = numpy.eye(2); n.linalg.svd([a]); n.permute(a, (1, 0));"
        "n.linalg.QrPlan([(2, 2)])(a.ravel()); n.movement.concatenate([a]); print('torch' in sys.modules)"
    )
    assert python("-c", script).stdout == "False\n"


def imports_of(file, modules):
    """Those inside functions too."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{file} has a relative import"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in modules else node.module for name in names)


def test_no_modules_import_each_other():
    root = Path(nearlight.__file__).parents[1]
    modules = {
        ".".join(file.relative_to(root).with_suffix("").parts).removesuffix(".__init__"): file
        for file in root.glob("nearlight/**/*.py")
    }
    graph = {name: set(imports_of(file, modules)) & modules.keys() for name, file in modules.items()}
    order = list(graphlib.TopologicalSorter(graph).static_order())  # raises, and names the cycle
    assert order.index("nearlight.linalg.gradients") < order.index("nearlight.linalg")


def test_python_exits_while_a_daemon_thread_is_in_a_call():
    script = """
import numpy, threading, time
from nearlight import linalg
def work(a):
    while True:
        linalg.qr(a)
threading.Thread(target=work, args=[numpy.ones((8, 8))], daemon=True).start()
time.sleep(0.1)
"""
    done = python("-c", script)
    assert (done.returncode, done.stderr) == (0, "")


def test_python_exits_while_a_daemon_thread_is_in_python_code_under_a_call():
    """The thread wakes inside `__dlpack__` while the interpreter is being torn down."""
    script = """
import numpy, sys, threading, time
from nearlight import linalg
entered, array = threading.Event(), numpy.ones((8, 8))
class Slow:
    __dlpack_device__ = array.__dlpack_device__
    def __dlpack__(self, **options):
        entered.set()
        while True:
            time.sleep(0.001)
class Lingering:
    def __del__(self, sleep=time.sleep):
        sleep(0.2)
sys.modules["lingering"] = Lingering()
threading.Thread(target=linalg.qr, args=[Slow()], daemon=True).start()
assert entered.wait(60)
"""
    done = python("-c", script)
    assert (done.returncode, done.stderr) == (0, "")


def test_a_missing_module_is_named(tmp_path):
    (tmp_path / "libnearlight.so").touch()
    script = "import nearlight; nearlight.built_with_cuda()"
    done = python("-c", script, NEARLIGHT_LIBRARY=str(tmp_path / "libnearlight.so"))
    assert "_native.abi3.so is missing; `make build-python`" in done.stderr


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
    library = SimpleNamespace(built_with_cuda=lambda: built, machine_has_nvidia_gpu=lambda: gpu_present)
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
