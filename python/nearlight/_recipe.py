"""What was learnt about a block, and the check on every call that it still holds.

`torch.compile` traces the check, which becomes its guards.
"""

import copy
from typing import Any, NamedTuple

from nearlight._torch import torch

Module = torch.nn.Module

ATTRIBUTE = "_nearlight_recipe"
_BOOKKEEPING = {*vars(Module()), "_compiled_call_impl", ATTRIBUTE}


class Layer(NamedTuple):
    """One of a block's modules as it was. The first is the block itself."""

    parent: int
    name: str
    kind: type[Module]
    forward: Any
    children: int
    values: tuple[tuple[str, Any], ...]  # attributes that must stay equal
    objects: tuple[tuple[str, Any], ...]  # attributes that must stay the same object


class Recipe(NamedTuple):
    layers: tuple[Layer, ...]
    parameters: tuple[
        tuple[int, str, tuple[int, ...]] | None, ...
    ]  # layer, name and shape, in the kernels' order
    channels: int
    drop_path: int | None  # a layer
    adds_in_place: bool
    gelu: str
    norm_eps: float
    grn_eps: float


def has_hooks(module: Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def _is_plain_data(value: Any) -> bool:
    if isinstance(value, (tuple, list)):
        return all(map(_is_plain_data, value))
    return isinstance(value, (int, float, str))


def settings_of(module: Module) -> tuple[tuple[str, Any], ...]:
    return tuple(
        (name, copy.deepcopy(value))
        for name, value in vars(module).items()
        if name not in _BOOKKEEPING and _is_plain_data(value)
    )


def _objects_of(module: Module) -> tuple[tuple[str, Any], ...]:
    """Functions, and the gaps where an optional layer or parameter could arrive."""
    attributes = [(name, value) for name, value in vars(module).items() if name not in _BOOKKEEPING]
    gaps = [
        (name, value)
        for slots in (module._parameters, module._buffers, module._modules)
        for name, value in slots.items()
        if value is None
    ]
    return (*gaps, *((name, value) for name, value in attributes if value is None or callable(value)))


def record_layers(block: Module, original: Any, drop_path: str | None) -> tuple[list[str], tuple[Layer, ...]]:
    """The layers' paths and records. The drop path's rate is free to change, since that module is run."""
    paths: list[str] = []
    layers = []
    for path, module in block.named_modules(remove_duplicate=False):
        parent, _, name = path.rpartition(".")
        paths.append(path)
        values = () if path == drop_path else settings_of(module)
        kind = type(module) if path else original
        layers.append(
            Layer(
                paths.index(parent),
                name,
                kind,
                kind.forward,
                len(module._modules),
                values,
                _objects_of(module),
            )
        )
    return paths, tuple(layers)


def unchanged_layers(block: Module, recipe: Recipe) -> list[Any] | None:
    """The block's modules, or None if one was replaced, hooked or altered."""
    modules: list[Any] = []
    for parent, name, kind, forward, children, values, objects in recipe.layers:
        module = block
        if modules:
            module = modules[parent]._modules.get(name)
            if type(module) is not kind or "forward" in module.__dict__ or has_hooks(module):
                return None
        if kind.forward is not forward or len(module._modules) != children:
            return None
        for attribute, value in values:
            now = getattr(module, attribute, None)
            if type(now) is not type(value) or now != value:
                return None
        for attribute, value in objects:
            if getattr(module, attribute, None) is not value:
                return None
        modules.append(module)
    return modules
