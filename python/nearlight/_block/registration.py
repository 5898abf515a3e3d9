"""Defines operators whose kernels are Python functions."""

from collections.abc import Callable
from typing import Any

from torch._library import autograd

from nearlight._block import inductor
from nearlight._torch import torch

_library = torch.library.Library("nearlight", "FRAGMENT")
_core: Any = torch._C
_KEYS = _core.DispatchKey


def _keys_of_plain_tensors() -> frozenset[int]:
    """Those with which nothing lies between autograd and a kernel."""
    found = set()
    for back_end, its_autograd in ((_KEYS.CPU, _KEYS.AutogradCPU), (_KEYS.CUDA, _KEYS.AutogradCUDA)):
        found.add((_core.DispatchKeySet(back_end) | _core.DispatchKeySet(its_autograd)).raw_repr())
    return frozenset(found)


_PLAIN_KEYS = _keys_of_plain_tensors() if hasattr(_core.DispatchKeySet, "raw_repr") else frozenset()


def define(
    schema: str,
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
    gradient: Callable[..., Any] | None = None,
    set_up: Callable[..., Any] | None = None,
) -> None:
    """Without a `gradient`, differentiating the operator raises."""
    name = schema.partition("(")[0]

    def refuse(*_: Any) -> None:
        raise RuntimeError(f"nearlight::{name} has no gradient; differentiate the forward operator twice")

    def announcing_fake(*arguments: Any) -> Any:
        inductor.announce_entry(name)
        return fake(*arguments)

    _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    for back_end in ("CPU", "CUDA"):
        _library.impl(name, kernel, back_end)
    torch.library.register_fake(f"nearlight::{name}", announcing_fake, lib=_library)
    operator = getattr(torch.ops.nearlight, name).default
    inductor.add_entry(operator, kernel)
    record = autograd.make_autograd_impl(operator, autograd.Info(gradient or refuse, set_up))

    def through_autograd(keys: Any, *arguments: Any) -> Any:
        """What `register_autograd` registers, but compiled code is spared a second trip into Python."""
        if _PLAIN_KEYS and not _core.is_grad_enabled() and keys.raw_repr() in _PLAIN_KEYS:
            return kernel(*arguments)
        return record(keys, *arguments)

    _library.impl(name, through_autograd, "Autograd", with_keyset=True)


def plain_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`apply`, without its search of the arguments for what `torch.func` has wrapped."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc, no-any-return]
