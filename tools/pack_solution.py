"""Packs the ConvNeXt V2 backward kernels into a self-contained solution.json for SOL-ExecBench L2/036."""

import argparse
import json
import re
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
DEFINITION = "036_convnextv2_layer_with_nhwc_persistence_backward"
BINDING = "tools/leaderboard/binding.cpp"
SHARED_UNITS = (
    BINDING,
    "tools/leaderboard/variants.cpp",
    *(f"src/core/{file.name}" for file in sorted(ROOT.glob("src/core/*.cpp")) if file.name != "version.cpp"),
    *(f"src/runtime/{name}.cpp" for name in ("devices", "gpu_cuda", "memory", "pool", "staging")),
    *(
        f"src/ops/convnext/{name}.cpp"
        for name in ("dispatch", "plan", "sol", "validate", "portable/backward")
    ),
    "src/cuda/float_product.cu",
    "src/cuda/library_product.cpp",
)
# fmt comes with PyTorch's headers.
FLAGS = ("-O3", "-std=c++20", "-DNDEBUG", "-DNEARLIGHT_HAS_CUDA=1", "-DFMT_HEADER_ONLY=1")
HOPPER_TARGET = "-gencode=arch=compute_90a,code=sm_90a"
# PyTorch's build hides the conversions of the 16-bit floats.
WITH_CONVERSIONS = ("-U__CUDA_NO_HALF_CONVERSIONS__", "-U__CUDA_NO_BFLOAT16_CONVERSIONS__")


def read(file: Path) -> str:
    return file.read_text(encoding="utf-8")


def included(text: str) -> list[str]:
    return re.findall(r'(?m)^#include "([^"]+)"', text)


def units(hardware: str) -> list[str]:
    kernels = sorted((ROOT / "src/ops/convnext/portable").rglob("*.cu"))
    backward = [
        file for file in kernels if "ops/convnext/portable/backward_steps.hpp" in included(read(file))
    ]
    hopper = sorted((ROOT / "src/ops/convnext/hopper").glob("*.c[pu]*")) if hardware == "H100" else []
    files = [file for file in backward + hopper if file.suffix != ".cuh"]
    return [*SHARED_UNITS, *(file.relative_to(ROOT).as_posix() for file in files)]


def packed_name(unit: str) -> str:
    """SOL-ExecBench compiles only the files at the top of a solution."""
    return unit.replace("/", "-")


def sources(hardware: str) -> dict[str, str]:
    """A folder's files are compiled as one, as in the library, since most of the time goes into headers."""
    found: dict[str, str] = {}
    for unit in map(Path, units(hardware)):
        if unit.parts[0] != "src":
            found[packed_name(unit.as_posix())] = read(ROOT / unit)
            continue
        name = packed_name(unit.parent.as_posix()) + unit.suffix
        found[name] = found.get(name, "") + f'#include "{unit.relative_to("src").as_posix()}"\n'
    wanted = [name for text in found.values() for name in included(text)]
    while wanted:
        name = wanted.pop()
        if name not in found:
            found[name] = read(ROOT / ("include" if name.startswith("nearlight/") else "src") / name)
            wanted += included(found[name])
    return found | {"LICENSE": read(ROOT / "LICENSE")}


def solution(name: str, author: str, hardware: str, precision: str) -> dict[str, Any]:
    on_hopper = hardware == "H100"
    files = sources(hardware)
    files[packed_name(BINDING)] = f"#define NEARLIGHT_PRECISION {precision}\n" + files[packed_name(BINDING)]
    return {
        "name": name,
        "definition": DEFINITION,
        "author": author,
        "description": "Nearlight's fused backward pass on tensor cores.",
        "spec": {
            "languages": ["cuda_cpp"],
            "target_hardware": ["LOCAL" if on_hopper else hardware],  # the format has no name for an H100
            "entry_point": f"{packed_name(BINDING)}::run",
            "dependencies": [],
            "destination_passing_style": True,
            "compile_options": {
                "cflags": [*FLAGS, "-fopenmp", *(["-DNEARLIGHT_HAS_HOPPER"] if on_hopper else [])],
                # Without --use_fast_math, the format's default, which would change the results.
                "cuda_cflags": [
                    *FLAGS,
                    *WITH_CONVERSIONS,
                    "--expt-relaxed-constexpr",
                    *([HOPPER_TARGET] if on_hopper else []),
                ],
                "ld_flags": ["-fopenmp"],
            },
        },
        "sources": [{"path": path, "content": text} for path, text in sorted(files.items())],
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", type=Path, help="the file to write; standard output without it")
    parser.add_argument("--name", default="nearlight")
    parser.add_argument("--author", default="Nearlight")
    parser.add_argument(
        "--hardware", choices=["B200", "H100", "LOCAL"], default="B200", help="what to compile for"
    )
    parser.add_argument("--precision", choices=["accurate", "fast"], default="accurate")
    arguments = parser.parse_args()
    if not arguments.name.strip() or not arguments.author.strip():
        parser.error("--name and --author must not be empty")
    packed = solution(arguments.name, arguments.author, arguments.hardware, arguments.precision)
    text = json.dumps(packed, indent=1) + "\n"
    if arguments.output is None:
        sys.stdout.write(text)
        return 0
    try:
        arguments.output.write_text(text, encoding="utf-8")
    except OSError as error:
        parser.error(f"cannot write {arguments.output}: {error.strerror}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
