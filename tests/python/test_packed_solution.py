import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from convnext_reference import assert_same_bits, make_arguments
from torch.utils import cpp_extension

import nearlight
from nearlight.sol import convnextv2_backward

ROOT = Path(__file__).resolve().parents[2]
pytestmark = pytest.mark.slow


def pack(*flags):
    command = [sys.executable, ROOT / "tools/pack_solution.py", *flags]
    return subprocess.run(command, capture_output=True, text=True, cwd="/")


def load(folder, name, units, **options):
    sources = [str(unit) for unit in units]
    return cpp_extension.load(name, sources, build_directory=str(folder), **options).run


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    """Built as SOL-ExecBench builds it, from the file alone: for this GPU, or without one for a B200."""
    if not nearlight.built_with_cuda() or not torch.version.cuda or not cpp_extension.CUDA_HOME:
        pytest.skip("needs the CUDA toolkit, and a PyTorch that was built with it")
    folder = tmp_path_factory.mktemp("packed")
    on_hopper = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
    solution = json.loads(pack(*(["--hardware", "H100"] if on_hopper else [])).stdout)
    for source in solution["sources"]:
        (folder / source["path"]).parent.mkdir(parents=True, exist_ok=True)
        (folder / source["path"]).write_text(source["content"], encoding="utf-8")
    options = solution["spec"]["compile_options"]
    nvcc = Path(cpp_extension.CUDA_HOME, "bin/nvcc")
    known = subprocess.run([nvcc, "--list-gpu-code"], capture_output=True, text=True).stdout.split()
    target = "native" if torch.cuda.is_available() else "sm_100" if "sm_100" in known else "sm_90"
    return load(
        folder,
        "packed_solution",
        [*folder.glob("*.cpp"), *folder.glob("*.cu")],
        extra_cflags=options["cflags"],
        extra_cuda_cflags=options["cuda_cflags"] + ([] if on_hopper else [f"-arch={target}"]),
        extra_ldflags=options["ld_flags"],
        extra_include_paths=[str(folder)],
    )


@pytest.fixture(scope="module")
def binding(tmp_path_factory):
    """The same entry over the whole library, whose CPU back end lets it run anywhere."""
    library = Path(os.environ.get("NEARLIGHT_LIBRARY", ROOT / "build/lib/libnearlight.so")).resolve()
    return load(
        tmp_path_factory.mktemp("binding"),
        "bound_library",
        [ROOT / "tools/leaderboard/binding.cpp"],
        extra_cflags=["-std=c++20", "-DNEARLIGHT_HAS_CUDA=0"],
        extra_ldflags=[f"-L{library.parent}", "-lnearlight", f"-Wl,-rpath,{library.parent}"],
        extra_include_paths=[str(ROOT / "include")],
    )


def problem(*shape, device="cpu"):
    """The inputs, the package's results, and poisoned room for another's."""
    inputs = list(make_arguments(*shape, device=device, gamma=1.0).values())
    expected = convnextv2_backward(*inputs)
    return inputs, expected, [torch.full_like(result, torch.nan) for result in expected]


def test_the_binding_takes_the_arguments_in_the_problems_order(binding):
    inputs, expected, results = problem(3, 5, 7)
    binding(*inputs, *results)
    for result, wanted in zip(results, expected, strict=True):
        assert (result - wanted).norm() <= 1e-6 * wanted.norm()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda given: given[:-1], "but got 33 arguments"),
        (lambda given: [given[0].double(), *given[1:]], "argument 1 must be float32"),
        (lambda given: [*given[:-1], None], "argument 34 must be a tensor"),
        (lambda given: [*given[:-1], given[-1][1:]], "grad_pwconv2_bias"),
    ],
)
def test_the_binding_names_a_wrong_argument(binding, spoil, message):
    inputs, _, results = problem(1, 3, 3)
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        binding(*spoil([*inputs, *results]))


def test_the_packed_file_builds_and_loads_by_itself(packed):
    inputs, _, results = problem(1, 3, 3)
    with pytest.raises((ValueError, RuntimeError), match="on cpu"):
        packed(*inputs, *results)


def test_the_packed_kernels_give_the_librarys_bits(gpu, packed):
    with torch.cuda.stream(torch.cuda.Stream()):
        inputs, expected, results = problem(4, 28, 28, 128, 512, device=gpu)
        packed(*inputs, *results)
        assert_same_bits(results, expected)


def test_the_flags_reach_the_file(tmp_path):
    file = tmp_path / "my solution.json"
    assert pack("-o", file, "--author", 'Zoë "Z"', "--hardware", "LOCAL").returncode == 0
    solution = json.loads(file.read_text())
    assert (solution["author"], solution["spec"]["target_hardware"]) == ('Zoë "Z"', ["LOCAL"])
    assert solution["spec"]["entry_point"].split("::")[0] in [each["path"] for each in solution["sources"]]


@pytest.mark.parametrize(("flags", "precision"), [([], "accurate"), (["--precision", "fast"], "fast")])
def test_the_precision_reaches_the_entry(flags, precision):
    solution = json.loads(pack(*flags).stdout)
    sources = {each["path"]: each["content"] for each in solution["sources"]}
    entry = sources[solution["spec"]["entry_point"].split("::")[0]]
    assert entry.startswith(f"#define NEARLIGHT_PRECISION {precision}\n")


@pytest.mark.parametrize("hardware", ["B200", "H100", "LOCAL"])
def test_hoppers_kernels_go_only_to_a_target_that_has_their_instructions(hardware):
    solution = json.loads(pack("--hardware", hardware).stdout)
    has_kernels = any(each["path"].endswith("mlp_gradient.cu") for each in solution["sources"])
    has_target = any("sm_90a" in flag for flag in solution["spec"]["compile_options"]["cuda_cflags"])
    assert has_kernels == has_target == (hardware == "H100")


def test_a_file_that_cannot_be_written_is_named(tmp_path):
    done = pack("-o", tmp_path / "absent/solution.json")
    assert done.returncode == 2
    assert "absent/solution.json: No such file" in done.stderr
