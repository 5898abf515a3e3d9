"""Finds out whether a module is exactly a stem or a downsampling layer, in the way of `_block.recognition`.

transformers keeps the two layers in a list, which the stage runs before its blocks. There the stage is what
gets patched: its forward may go on to call other modules in turn, and nothing else.
"""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn

from nearlight._block.formulas import NORM_STEP, Bindings, Steps, norm_of, read_block
from nearlight._block.fused import original_class
from nearlight._block.lora import base_layers, without_lora
from nearlight._block.reads import Reads
from nearlight._block.recipe import Layer, Recipe, gathered
from nearlight._block.recognition import WIDTHS, Call, Study, examining, is_eps, is_width, tests_types
from nearlight._block.symbolic import Formula, Symbol, Unsupported
from nearlight._torch import torch

Module = torch.nn.Module

HAS_ADAPTER = "has a LoRA adapter"
_PARAMETERS = ("conv_weight", "conv_bias", "norm_weight", "norm_bias")
_LISTS = (torch.nn.ModuleList, torch.nn.ModuleDict)
_DOES_MORE = "does more with its other layers than call them in turn"

_PATCHES = ("patches", "rest", ("parameter", "conv_weight"), ("parameter", "conv_bias"))
_CONVOLUTION_STEP = ("strided convolution", True, {"plain": _PATCHES})
_INPUT_STEP = ("input", True, {"plain": ("x",)})
_STEM: Steps = (NORM_STEP, _CONVOLUTION_STEP, _INPUT_STEP)
_DOWNSAMPLING: Steps = (_CONVOLUTION_STEP, NORM_STEP, _INPUT_STEP)
# A recipe's fields that only a block has a use for.
_AS_NO_BLOCK: dict[str, Any] = {
    "convolutions": (0,),
    "zeros": (),
    "linear_layers": (),
    "only_calls_layers": False,
    "drop_path": None,
    "adds_in_place": False,
    "gelu": "",
    "grn_eps": 0.0,
    "norm": "layer",
    "placement": (1, 1, 0, 0),
    "axes": "bchw",
    "optional": (),
    "is_adaptive": False,
}


class LayerRecipe(NamedTuple):
    recipe: Recipe
    is_stem: bool
    later_calls: tuple[tuple[int, str], ...]  # each module's parent among the recipe's layers, and its name


def _children(module: Module) -> list[Any]:
    return [without_lora(child) for child in module._modules.values() if child is not None]


def _is_vector(parameter: torch.Tensor) -> bool:
    return not torch.nn.parameter.is_lazy(parameter) and parameter.numel() in parameter.shape


def _convolution_in(module: Module) -> torch.nn.Conv2d | None:
    """If the module's layers with weights are just a strided convolution and a norm without statistics."""
    weighted = [child for child in _children(module) if next(child.parameters(), None) is not None]
    for convolution, norm in (weighted, weighted[::-1]) if len(weighted) == 2 else ():
        if (
            isinstance(convolution, torch.nn.Conv2d)
            and convolution.stride != (1, 1)
            and all(map(_is_vector, norm.parameters()))
            and not norm._buffers
        ):
            return convolution
    return None


def _pair_in(module: Module) -> Module | None:
    """What holds the two layers: the module, or one of its lists."""
    if isinstance(module, _LISTS):
        return None
    holders = module, *(child for child in _children(module) if isinstance(child, _LISTS))
    return next((holder for holder in holders if _convolution_in(holder) is not None), None)


def looks_like_layer(module: Module) -> bool:
    return _pair_in(module) is not None


class _Later(Module):
    """Stands for a module that runs as it is, whatever it is."""

    def __init__(self, path: str) -> None:
        super().__init__()
        self.stands_for = path

    def __call__(self, x: Symbol) -> Symbol:
        if x.axes != "bchw":
            raise Unsupported(_DOES_MORE)
        x.trace.calls.append((self.stands_for, x.step))
        y = x.then("call", x.formula, self.stands_for)
        y.channels = None
        return y

    def forward(self, *_: Any) -> NoReturn:
        raise Unsupported(_DOES_MORE)


def _pruned(module: Module, pair: Module, path: str = "") -> Module:
    """A shallow copy with stand-ins for all that lies outside the pair."""
    if module is pair:
        return module
    if path and not isinstance(module, _LISTS):
        return _Later(path)
    copy = object.__new__(type(module))
    vars(copy).update(vars(module))
    vars(copy)["_modules"] = {
        name: None if child is None else _pruned(child, pair, f"{path}.{name}".lstrip("."))
        for name, child in module._modules.items()
    }
    return copy


def _before_later_calls(study: Study, stand_ins: set[str]) -> Formula:
    formula, calls = study.traced.formula, study.traced.calls
    steps = len(json.loads(study.traced.steps))
    for path, step in reversed(calls):
        if formula[0] != "call" or formula[2] != path or step != steps:
            raise Unsupported(_DOES_MORE)
        formula = formula[1]
    # A stand-in would answer such questions differently.
    if stand_ins and (
        tests_types(study.reads)
        or study.reads.names_outside_torch & {*dir(Module())} - {"forward"}
        or any(place.rpartition(".")[0] in stand_ins for place in study.sought)
    ):
        raise Unsupported(_DOES_MORE)
    return formula


def _check_sizes(shapes: dict[str, torch.Size], found: Bindings, *, is_stem: bool) -> None:
    outputs, inputs = shapes["conv_weight"][:2]
    channels = outputs if is_stem else inputs
    if not is_width(channels):
        raise Unsupported(f"normalises {channels} channels, not {WIDTHS}")
    for role, count in (("conv_bias", outputs), ("norm_weight", channels), ("norm_bias", channels)):
        if role in shapes and (shapes[role].numel() != count or count not in shapes[role]):
            raise Unsupported(f"has {found[role]} of shape {list(shapes[role])}, for {count} channels")
    if not is_eps(found["norm_eps"]):
        raise Unsupported("has a norm_eps that is not a positive float32 constant")


def _without(layers: tuple[Layer, ...], stand_ins: set[str]) -> Iterator[Layer]:
    kept = [layer.path for layer in layers if layer.path not in stand_ins]
    for layer in layers:
        if layer.path not in stand_ins:
            yield layer._replace(parent=kept.index(layers[layer.parent].path))


def _work_out(module: Module, original: Any, convolution: torch.nn.Conv2d) -> LayerRecipe:
    if any(without_lora(layer) is not layer for layer in module.modules()):
        raise Unsupported(HAS_ADAPTER)
    modules = dict(base_layers(module))
    stand_ins = {path for path, layer in modules.items() if isinstance(layer, _Later)}
    study = Study(
        module, Call(original.forward, "bchw", False, max(convolution.stride), convolution.in_channels)
    )
    formula = _before_later_calls(study, stand_ins)
    is_stem = formula[0] != "patches"
    found = read_block(formula, *((_STEM, "a stem") if is_stem else (_DOWNSAMPLING, "a downsampling layer")))
    if norm_of(found) != "layer":
        raise Unsupported("has another norm than LayerNorm")
    # timm's fast norm gives 16 bits under autocast, and a trace does not tell one cast from another.
    if is_stem and ("float32" in found["norm"] or any(vars(m).get("_fast_norm") for m in modules.values())):
        raise Unsupported("ends in a LayerNorm that chooses its own dtype")
    owners = {role: found[role].rpartition(".")[::2] for role in _PARAMETERS if role in found}
    shapes = {role: modules[path].get_parameter(name).shape for role, (path, name) in owners.items()}
    _check_sizes(shapes, found, is_stem=is_stem)
    if len(study.traced.convolutions) != 1 or shapes["conv_weight"][1] != convolution.in_channels:
        raise Unsupported("has a second convolution, or one whose weight does not fit it")

    _, checks = study.record({found[role] for role in owners}, Reads())
    layers = tuple(_without(checks["layers"], stand_ins))
    checks["layers"], paths = gathered(layers), [layer.path for layer in layers]
    places = {role: (paths.index(path), name, tuple(shapes[role])) for role, (path, name) in owners.items()}
    recipe = Recipe(
        **checks,
        steps=study.traced.steps,
        parameters=tuple(map(places.get, _PARAMETERS)),
        channels=convolution.in_channels,
        norm_eps=found["norm_eps"],
        **_AS_NO_BLOCK,
    )
    later = [path.rpartition(".") for path, _ in study.traced.calls]
    return LayerRecipe(recipe, is_stem, tuple((paths.index(parent), name) for parent, _, name in later))


def layer_recipe_of(module: Module, *, allow_hooks: bool = False) -> LayerRecipe | str:
    """How the kernels compute the module, or why they cannot."""
    pair = _pair_in(module)
    if pair is None or (convolution := _convolution_in(pair)) is None:
        return "no longer consists of a strided convolution and a norm"
    pruned = _pruned(module, pair)
    try:
        with examining(pruned, allow_hooks=allow_hooks):
            return _work_out(pruned, original_class(module), convolution)
    except Unsupported as reason:
        return str(reason)
