"""Kernels near the hardware's speed of light. Submodules that need PyTorch import it when first used."""

import importlib
from typing import TYPE_CHECKING, Any

from nearlight._library import built_with_cuda

if TYPE_CHECKING:
    from nearlight import sol

__all__ = ["built_with_cuda", "sol"]

_SUBMODULES = ("sol",)


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name == "__version__":
        return importlib.import_module(f"{__name__}._library").version()
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *_SUBMODULES, "__version__"})
