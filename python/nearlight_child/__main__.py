"""`nearlight` runs this folder, with a setup in JSON as the one argument or in NEARLIGHT_CHILD."""

import importlib
import importlib.util
import json
import os
import platform
import sys
from pathlib import Path
from typing import Any


def identify() -> dict[str, str]:
    """The versions that matter, found without the seconds that importing PyTorch takes."""
    from importlib import metadata

    versions = {"python": platform.python_version(), "programs": os.path.dirname(sys.executable)}
    for name in ("torch", "triton"):
        if importlib.util.find_spec(name) is not None:
            try:
                versions[name] = metadata.version(name)
            except metadata.PackageNotFoundError:
                versions[name] = "unknown"
    return versions


def describe_gpu_support() -> dict[str, Any]:
    import torch

    return {"cuda": torch.version.cuda, "sees_gpu": torch.cuda.is_available()}


def main() -> None:
    # A solution's own modules must not meet this folder's under their bare names.
    sys.path[0] = os.path.dirname(sys.path[0])
    # pip puts ninja beside the interpreter, whose environment need not be active.
    os.environ["PATH"] = os.environ.get("PATH", os.defpath) + os.pathsep + os.path.dirname(sys.executable)
    if keeper := os.environ.pop("NEARLIGHT_FORKS_UNDER", None):
        importlib.import_module("nearlight_child.forks").become_child(keeper)
    text = sys.argv[1] if len(sys.argv) > 1 else os.environ["NEARLIGHT_CHILD"]
    setup = json.loads(text)
    if "identify" in setup:
        print("\n" + json.dumps(identify() | (describe_gpu_support() if setup["identify"] == "gpu" else {})))
    elif "imports" in setup:
        files = importlib.import_module("nearlight_child.imports").files_beside(Path(setup["imports"]))
        print("\n" + json.dumps({"files": files}))
    elif "build" in setup:
        sys.exit(importlib.import_module("nearlight_child.extension").build(setup["build"]))
    else:
        sys.exit(importlib.import_module("nearlight_child.callee").serve(text))


if __name__ == "__main__":
    main()
