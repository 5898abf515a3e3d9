"""What was learnt about a block, and the check on every call that it still holds.

`torch.compile` traces the check, which becomes its guards.
"""

import copy
import types
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from nearlight._torch import torch

Module = torch.nn.Module

ATTRIBUTE = "_nearlight_recipe"
_BOOKKEEPING = {*vars(Module()), "_compiled_call_impl", ATTRIBUTE}
_NEVER_IN_FORWARD = {*dir(Module), "reset_parameters"} - {"forward"}


class Layer(NamedTuple):
    """One of a block's modules as it was. The first is the block itself."""

    parent: int
    name: str
    kind: type[Module]
    methods: tuple[tuple[str, Any], ...]  # the class's functions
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
    if isinstance(value, (tuple, list, set, dict)):
        items = value.items() if isinstance(value, dict) else value
        return all(item is None or _is_plain_data(item) for item in items)
    return isinstance(value, (int, float, str))


def _own_attributes(module: Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if name not in _BOOKKEEPING}


def _settings(attributes: Mapping[str, Any]) -> tuple[tuple[str, Any], ...]:
    return tuple((name, copy.deepcopy(value)) for name, value in attributes.items() if _is_plain_data(value))


def settings_of(module: Module) -> tuple[tuple[str, Any], ...]:
    return _settings(_own_attributes(module))


def _record(
    module: Module, kind: type[Module], parent: int, name: str, missed: Iterable[str], *, is_run: bool
) -> Layer:
    inherited = {
        member: getattr(kind, member, None)
        for member in dir(kind)
        if member not in _NEVER_IN_FORWARD and not member.startswith("__") and member not in vars(module)
    }
    methods = {
        member: value
        for member, value in inherited.items()
        if member == "forward" or isinstance(value, types.FunctionType)
    }
    defaults = {
        member: value for member, value in inherited.items() if value is None or _is_plain_data(value)
    }
    attributes = defaults | _own_attributes(module)
    # Functions, and the gaps where an optional layer, parameter or setting could arrive.
    objects = {member: value for member, value in attributes.items() if value is None or callable(value)}
    for slots in (module._parameters, module._buffers, module._modules, dict.fromkeys(missed)):
        objects |= {member: None for member, value in slots.items() if value is None}
    values = () if is_run else _settings(attributes)
    return Layer(
        parent, name, kind, tuple(methods.items()), len(module._modules), values, tuple(objects.items())
    )


def record_layers(
    block: Module, original: Any, drop_path: str | None, sought: Iterable[str]
) -> tuple[list[str], tuple[Layer, ...]]:
    """The layers' paths and records. `sought` has the paths of the attributes that forward looked for.

    The drop path's rate is free to change, since that module is run.
    """
    places = [place.rpartition(".") for place in sorted(sought)]
    paths: list[str] = []
    layers = []
    for path, module in block.named_modules(remove_duplicate=False):
        parent, _, name = path.rpartition(".")
        paths.append(path)
        kind = type(module) if path else original
        missed = [member for owner, _, member in places if owner == path and not hasattr(module, member)]
        layers.append(_record(module, kind, paths.index(parent), name, missed, is_run=path == drop_path))
    return paths, tuple(layers)


def _is_overridden(module: Module, method: str) -> bool:
    # `torch.compile` guards on an attribute that is fetched, but not on a look into __dict__.
    return getattr(module, method) is None or method in module.__dict__


def unchanged_layers(block: Module, recipe: Recipe) -> list[Any] | None:
    """The block's modules, or None if one was replaced, hooked or altered."""
    modules: list[Any] = []
    for parent, name, kind, methods, children, values, objects in recipe.layers:
        module = block
        if modules:
            module = modules[parent]._modules.get(name)
            if type(module) is not kind or has_hooks(module):
                return None
        if len(module._modules) != children:
            return None
        for method, function in methods:
            if getattr(kind, method, None) is not function:
                return None
            # Whoever wraps the block's own forward method has called it by now.
            if (modules or method != "forward") and _is_overridden(module, method):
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
