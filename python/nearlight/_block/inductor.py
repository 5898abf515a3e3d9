"""Lets the code that Inductor writes call an operator's kernel without the dispatcher.

That code has only plain tensors and records no gradients, so the dispatcher would just convert every argument
and result twice. Where Inductor lacks the registry that is used here, it calls the operator as usual.
"""

import sys
from collections.abc import Callable
from typing import Any

from nearlight._torch import torch

_REGISTRY = "torch._inductor.codegen.custom_extern_kernel_codegen"
_ENTRY = "undispatched"  # Inductor's cache keeps code that names it


def _write_call(node: Any, write_line: Callable[[Any], None]) -> None:
    from torch._inductor.codegen.wrapper import ExternKernelAllocLine
    from torch._inductor.virtualized import V

    if not (V.graph.cpp_wrapper or V.graph.fx_wrapper):
        node.python_kernel_name += f".{_ENTRY}"
    write_line(ExternKernelAllocLine(V.graph.wrapper_code, node))


def add_entry(operator: Any, kernel: Callable[..., Any]) -> None:
    defaults = [(argument.name, argument.default_value) for argument in operator._schema.arguments]
    count_modes, profiler = torch._C._len_torch_dispatch_stack, torch.autograd.profiler

    def call(*arguments: Any, **named: Any) -> Any:
        if count_modes() or profiler._is_profiler_enabled:
            return operator(*arguments, **named)
        return kernel(*arguments, *[named.get(name, value) for name, value in defaults[len(arguments) :]])

    setattr(operator, _ENTRY, call)


def announce_entry(name: str) -> None:
    """For a fake kernel, which Inductor calls before it writes code. Importing Inductor takes seconds."""
    if (registry := sys.modules.get(_REGISTRY)) is not None:
        call = f"torch.ops.nearlight.{name}.default"
        registry.CUSTOM_EXTERN_KERNEL_CODEGEN.setdefault(call, registry.CustomCodegen(python=_write_call))
