"""Builds a C++ or CUDA solution that is bound to PyTorch, in the current folder."""

import os
from typing import Any

from torch.utils import cpp_extension


def build(options: dict[str, Any]) -> int:
    try:
        cpp_extension.load(
            name=options["name"],
            sources=options["sources"],
            extra_cflags=options["cflags"],
            extra_cuda_cflags=options["cuda_cflags"],
            extra_ldflags=options["ld_flags"],
            extra_include_paths=options["includes"],
            build_directory=os.getcwd(),
        )
    except (RuntimeError, ImportError, OSError) as error:
        print(error)
        return 1
    return 0
