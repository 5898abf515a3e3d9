"""What was learnt about a block, and the check on every call that it still holds.

`torch.compile` traces the check, which becomes its guards. Otherwise the native module answers if nothing
has changed.
"""

import copy
import inspect
import types
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from nearlight._block.log import LOG
from nearlight._block.lora import Adapter, active_adapters, base_layers, without_lora
from nearlight._block.modes import has_hooks
from nearlight._block.state import Follower, Watch, is_bare
from nearlight._library import native
from nearlight._torch import torch
from nearlight._uncompiled import constant_when_compiled

Module = torch.nn.Module

ATTRIBUTE = "_nearlight_recipe"
_BOOKKEEPING = {*vars(Module()), "_compiled_call_impl", ATTRIBUTE, LOG}
UNWATCHED = _BOOKKEEPING - {"training", "_modules"}
_INHERITED = {*dir(Module)}
_ABSENT = object()
_SINCE = "since `patch` saw it"
LOOKS_INTO_LAYERS = "has a LoRA adapter, but does more with its layers than call them"


class Layer(NamedTuple):
    """What the block's code can have read of one of its modules. The first is the block itself."""

    parent: int
    name: str
    path: str
    methods: tuple[str, ...]  # which the module must not override
    children: int
    values: tuple[tuple[str, Any], ...]  # attributes that must stay equal
    tensors: tuple[str, ...]  # parameters and buffers, other than the kernels', that must stay there
    absent: tuple[str, ...]
    kind: type[Module]
    objects: tuple[tuple[str, Any], ...]  # attributes that must stay the same object


class Layers(NamedTuple):
    """Their records, with the plain data apart, since the compiler needs only one guard for all of that.

    python/binding/layers.cpp reads these fields, and those of a record, by their order.
    """

    data: tuple[tuple[Any, ...], ...]
    kinds: tuple[type[Module], ...]
    objects: tuple[tuple[tuple[str, Any], ...], ...]


def gathered(layers: Iterable[Layer]) -> Layers:
    return Layers(*zip(*((layer[:-2], layer.kind, layer.objects) for layer in layers), strict=True))


def path_in(layers: Layers, index: int) -> str:
    path: str = layers.data[index][2]
    return path


class Recipe(NamedTuple):
    layers: Layers
    members: tuple[tuple[str, Any], ...]  # the block's functions and properties, as its class may be swapped
    watch: Watch
    reads_outside_data: bool
    reads_training: bool
    steps: str  # for nearlight._block.layouts
    convolutions: tuple[int, ...]  # their weights, among the parameters
    parameters: tuple[
        tuple[int, str, tuple[int, ...]] | None, ...
    ]  # layer, name and shape, in the kernels' order
    zeros: tuple[tuple[int, int], ...]  # the missing biases: position among the parameters, and length
    linear_layers: tuple[int, ...]  # the first and the second, which may be one and the same
    only_calls_layers: bool  # so that an adapter around one takes effect, and changes nothing else
    channels: int
    drop_path: int | None  # a layer
    adds_in_place: bool
    gelu: str
    norm_eps: float | None  # None leaves it to PyTorch
    grn_eps: float
    norm: str
    placement: tuple[int, int, int, int]  # of the filter, as in `Settings`
    axes: str  # of x: "bchw", "bcw" or "bwc"
    optional: tuple[str, ...]  # forward's next arguments, which may be given as None
    is_adaptive: bool  # the first of those must be given, and picks the rows that the norm's parameters are


def _is_plain_data(value: Any) -> bool:
    if type(value) in (tuple, list, set, dict, torch.Size):
        items = value.items() if isinstance(value, dict) else value
        return all(item is None or _is_plain_data(item) for item in items)
    return is_bare(value, (int, float, str))


def own_attributes(module: Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if name not in _BOOKKEEPING}


def settings_of(module: Module) -> list[tuple[str, Any]]:
    """Equal again only if no attribute has changed."""
    return [
        (name, copy.deepcopy(value) if _is_plain_data(value) else id(value))
        for name, value in own_attributes(module).items()
    ]


def _class_members(module: Module, names: Iterable[str]) -> dict[str, Any]:
    members = {
        name: inspect.getattr_static(type(module), name, _ABSENT)
        for name in sorted(names)
        if name not in _INHERITED
    }
    return {name: member for name, member in members.items() if member is not _ABSENT}


def record_members(block: Module, names: Iterable[str]) -> tuple[tuple[str, Any], ...]:
    members = _class_members(block, names).items()
    return tuple(pair for pair in members if isinstance(pair[1], (types.FunctionType, property)))


def _record(
    module: Module, path: str, parent: int, follower: Follower, missed: Iterable[str], exempt: Collection[str]
) -> Layer:
    prefix = f"{path}." if path else ""
    names = {name for name in follower.names if prefix + name not in exempt}
    members = _class_members(module, names)
    attributes = {name: member for name, member in members.items() if not hasattr(member, "__get__")}
    attributes |= {name: value for name, value in own_attributes(module).items() if name in names}
    methods = [
        name
        for name, member in members.items()
        if name not in attributes and not inspect.isdatadescriptor(member)
    ]
    values = {name: copy.deepcopy(value) for name, value in attributes.items() if _is_plain_data(value)}
    objects = {name: value for name, value in attributes.items() if name not in values}
    follower.follow_class(type(module), path or "self", is_data=False)
    for name, value in objects.items():
        follower.follow(value, prefix + name, is_data=False)
    slots = {**module._parameters, **module._buffers, **module._modules}
    objects |= {name: None for name, value in slots.items() if value is None}
    tensors = [name for name in sorted(names) if isinstance(slots.get(name), torch.Tensor)]
    return Layer(
        parent=parent,
        name=path.rpartition(".")[2],
        path=path,
        kind=type(module) if path else Module,
        # Whoever wraps the block's own forward method has called it by the time of the check.
        methods=("forward", *methods) if path else tuple(methods),
        children=len(module._modules),
        values=tuple(values.items()),
        objects=tuple(objects.items()),
        tensors=tuple(tensors),
        absent=tuple(missed),
    )


def record_layers(
    block: Module, follower: Follower, sought: Iterable[str], exempt: Collection[str]
) -> tuple[list[str], tuple[Layer, ...]]:
    """The layers' paths and records, with their classes and the objects in them handed to the follower.

    `sought` has the paths of the attributes that forward looked for, and `exempt` of those that may change.
    """
    places = [place.rpartition(".") for place in sorted(sought)]
    paths: list[str] = []
    layers = []
    for path, module in base_layers(block):
        paths.append(path)
        missed = [member for owner, _, member in places if owner == path and not hasattr(module, member)]
        layers.append(_record(module, path, paths.index(path.rpartition(".")[0]), follower, missed, exempt))
    return paths, tuple(layers)


def _changed(path: str, attribute: str) -> str:
    return f"has had `{path}{'.' if path else ''}{attribute}` changed {_SINCE}"


@constant_when_compiled
def _depth_of(kind: type, name: str) -> int:
    return next((depth for depth, base in enumerate(kind.__mro__) if name in vars(base)), 0)


def _inherited(kind: type, name: str) -> Any:
    """PyTorch 2.4's compiler finds a function only in the class that defines it."""
    return getattr(kind.__mro__[_depth_of(kind, name)], name, None)


def unchanged_layers(block: Module, recipe: Recipe) -> tuple[list[Any], list[Adapter]] | str:
    """The block's modules and LoRA adapters, or else what was replaced, hooked or altered."""
    compiling, reads_training = torch.compiler.is_compiling(), recipe.reads_training
    # Compiled code puts its own writes off until it ends, so the watch could miss a change.
    if compiling and recipe.reads_outside_data:
        return "reads a setting outside its own attributes, which cannot be followed in compiled code"
    if not recipe.watch.holds:
        return f"reads a function, a class or a setting that has changed {_SINCE}"
    for name, member in recipe.members:
        if getattr(type(block), name, None) is not member and _inherited(type(block), name) is not member:
            return _changed("", name)
    if not compiling and (same := native().same_layers(block, *recipe.layers, reads_training)) is not None:
        return same, []
    modules: list[Any] = []
    adapters: list[Adapter] = []
    for parent, name, path, methods, children, values, tensors, absent in recipe.layers.data:
        module, kind, objects = block, recipe.layers.kinds[len(modules)], recipe.layers.objects[len(modules)]
        if modules:
            module = modules[parent]._modules.get(name)
            if type(module) is not kind:
                lora, module = module, without_lora(module)
                if type(module) is not kind:
                    return f"has had its layer {path} replaced {_SINCE}"
                if not recipe.only_calls_layers:
                    return LOOKS_INTO_LAYERS
                active = active_adapters(lora, len(modules), path)
                if isinstance(active, str):
                    return active
                if active and len(modules) not in recipe.linear_layers:
                    return f"has a LoRA adapter on {path}, which is not one of its two linear layers"
                adapters += active
            if has_hooks(module):
                return f"has a hook on {path}"
        if len(module._modules) != children:
            return f"has gained or lost a layer {_SINCE}"
        if reads_training and module.training != block.training:
            return f"differs from its layer {path} in `training`"
        for method in methods:
            # `torch.compile` guards on an attribute that is fetched, but not on a look into __dict__.
            if (compiling and getattr(module, method) is None) or method in module.__dict__:
                return _changed(path, method)
        for attribute, value in values:
            now = getattr(module, attribute, None)
            if type(now) is not type(value) or now != value:
                return _changed(path, attribute)
        for attribute, value in objects:
            if getattr(module, attribute, False) is not value:
                return _changed(path, attribute)
        for attribute in tensors:
            if getattr(module, attribute, None) is None:
                return _changed(path, attribute)
        for attribute in absent:
            if hasattr(module, attribute):
                return _changed(path, attribute)
        modules.append(module)
    return modules, adapters
