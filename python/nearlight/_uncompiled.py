"""Keeps torch.compile out of functions that call the native module, which it cannot follow."""

import functools
import sys
from collections.abc import Callable
from types import CodeType
from typing import Any, ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Function = TypeVar("Function", bound=Callable[..., Any])


@functools.cache  # closures must keep sharing their code, which the compiler guards
def _renamed(code: CodeType) -> CodeType:
    """PyTorch 2.4 stores a constant's result under its name, among the globals of the code that calls it."""
    return code.replace(co_name=f"_nearlight_constant_{code.co_name}")


def constant_when_compiled(function: Function) -> Function:
    """What torch.compiler.assume_constant_result does, without its seconds of importing the compiler."""
    function.__code__ = _renamed(function.__code__)
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@constant_when_compiled
def is_imported(module: str) -> bool:
    """The compiler would copy all of `sys.modules`, and fails if anything is imported meanwhile."""
    return sys.modules.get(module) is not None


def uncompiled(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """What torch.compiler.disable does, without importing PyTorch or its compiler."""
    disabled: Callable[Arguments, Result] | None = None

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        nonlocal disabled
        if not is_imported("torch._dynamo"):
            return function(*args, **kwargs)
        if disabled is None:
            import torch

            disabled = torch.compiler.disable(function)
            # All wrappers share this code, so compiling it for each would soon pass the limit on recompiles.
            torch._dynamo.eval_frame.skip_code(call.__code__)  # type: ignore[attr-defined]
        return disabled(*args, **kwargs)

    return call
