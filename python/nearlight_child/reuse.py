"""Lets a child that has run one piece of code take on another, as if it were new."""

import contextlib
import gc
import json
import os
import site
import sys
from collections.abc import Iterator
from typing import Any

import torch

from nearlight_child import journal

_SOCKET = 3
_LIBRARIES_OWN_BYTES = 1 << 27  # such as cuBLAS's workspace
_LIBRARIES = (os.path.dirname(__file__), os.path.dirname(os.__file__), *site.getsitepackages())
_ATTENTION_KERNELS = ("flash", "mem_efficient", "cudnn", "math")
_SWITCHES: list[tuple[Any, str]] = [
    *((torch.backends.cudnn, name) for name in ("enabled", "allow_tf32", "benchmark", "deterministic")),
    (torch.backends.cuda.matmul, "allow_tf32"),
    (torch.backends.cuda.matmul, "allow_fp16_reduced_precision_reduction"),
    (torch.backends.cuda.matmul, "allow_bf16_reduced_precision_reduction"),
]


def _settings() -> list[Any]:
    return [
        torch.get_default_dtype(),
        torch.get_default_device(),
        torch.is_grad_enabled(),
        torch.are_deterministic_algorithms_enabled(),
        torch.get_num_threads(),
        *(getattr(torch.backends.cuda, f"{kernel}_sdp_enabled")() for kernel in _ATTENTION_KERNELS),
        torch.backends.cuda.preferred_linalg_library(),
    ]


def _is_a_tasks(module: Any, root: str) -> bool:
    file = vars(module).get("__file__") if hasattr(module, "__dict__") else None
    if not isinstance(file, str) or not os.path.isabs(file):
        return False
    return file.startswith(root + os.sep) or not (file.startswith(_LIBRARIES) or "-packages/" in file)


def report_compiler_errors() -> None:
    if dynamo := sys.modules.get("torch._dynamo"):
        dynamo.config.suppress_errors = False


@contextlib.contextmanager
def leaving_no_trace(root: str) -> Iterator[None]:
    """Forgets the code under `root` and what it set. The process ends if that cannot be undone."""
    modules, path, finders, environment = set(sys.modules), sys.path[:], sys.meta_path[:], dict(os.environ)
    switches, settings = [getattr(*place) for place in _SWITCHES], _settings()
    yield
    journal.stop()
    for name in set(sys.modules) - modules:
        if _is_a_tasks(sys.modules[name], root):
            del sys.modules[name]
    sys.path[:], sys.meta_path[:] = path, finders
    sys.path_importer_cache.pop(root, None)
    for name in os.environ.keys() - environment.keys():
        del os.environ[name]
    os.environ.update(environment)
    for (owner, name), value in zip(_SWITCHES, switches, strict=True):
        if getattr(owner, name) != value:
            setattr(owner, name, value)
    if _settings() != settings:
        sys.exit(0)
    report_compiler_errors()
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()
    if torch.cuda.is_initialized():
        if torch.cuda.memory_allocated() > _LIBRARIES_OWN_BYTES:
            gc.collect()
        torch.cuda.empty_cache()
    torch.seed()


def next_setup() -> str | None:
    """Tells the judge that this process is idle, and waits. None if the judge has gone."""
    line = b""
    with contextlib.suppress(OSError):
        os.write(_SOCKET, b"{}\n")
        while not line.endswith(b"\n") and (block := os.read(_SOCKET, 1 << 16)):
            line += block
    if not line.endswith(b"\n"):
        return None
    # Paths need not be UTF-8, so each field is in hexadecimal.
    folder, *settings = map(bytes.fromhex, json.loads(line))
    os.chdir(folder)
    os.environb.pop(b"NEARLIGHT_JOURNAL", None)
    for setting in settings:
        name, _, value = setting.partition(b"=")
        os.environb[name] = value
    return os.environ["NEARLIGHT_CHILD"]
