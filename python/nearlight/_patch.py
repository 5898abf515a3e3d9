"""`patch`, `unpatch` and `explain`.

A patched block's class is swapped for a subclass, as FSDP2 and parametrizations do. A bound method on the
instance would still point at the original in DataParallel's replicas.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, NamedTuple

from nearlight import _library
from nearlight._block.fused import Fused, learn_if_possible, recipe_of, run_kernels, teach
from nearlight._block.fused import keep_in_export as keep_in_export
from nearlight._block.log import LOG, new_warner
from nearlight._block.log import FallbackWarning as FallbackWarning
from nearlight._block.recipe import ATTRIBUTE
from nearlight._block.recognition import looks_like_block
from nearlight._downsampling.fused import run_layer
from nearlight._downsampling.recognition import layer_recipe_of, looks_like_layer
from nearlight._torch import torch

_BLOCKS, _LAYERS = "ConvNeXt blocks", "stems and downsampling layers"


@dataclass(frozen=True)
class PatchReport:
    """What `patch` did. Names are those of `model.named_modules()`."""

    patched: list[str]
    skipped: dict[str, str]
    """Why each other ConvNeXt-like block stays as it is."""
    patched_downsampling: list[str] = field(default_factory=list)
    skipped_downsampling: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        lines = _report_lines(self.patched, self.skipped, _BLOCKS)
        if self.patched_downsampling or self.skipped_downsampling:
            lines += _report_lines(self.patched_downsampling, self.skipped_downsampling, _LAYERS)
        return "\n".join(lines)


def _report_lines(patched: list[str], skipped: dict[str, str], what: str) -> list[str]:
    lines = [f"  skipped {name or 'the model'}: {reason}" for name, reason in skipped.items()]
    return [f"patched {len(patched)} of {len(patched) + len(skipped)} {what}", *lines]


class LastCall(NamedTuple):
    ran_kernels: bool
    description: str


class Explanation(dict[str, LastCall]):
    """The last call of each ConvNeXt-like block, by its name in `model.named_modules()`."""

    downsampling: Mapping[str, LastCall] = MappingProxyType({})
    """The same for the stem and the downsampling layers, if any of them is patched."""

    def __str__(self) -> str:
        layers = _explanation_lines(self.downsampling, _LAYERS) if self.downsampling else []
        return "\n".join(_explanation_lines(self, _BLOCKS) + layers)


def _explanation_lines(calls: Mapping[str, LastCall], what: str) -> list[str]:
    count = sum(call.ran_kernels for call in calls.values())
    lines = [f"  {name or 'the model'} {call.description}" for name, call in calls.items()]
    return [f"{count} of {len(calls)} {what} last ran the kernels", *lines]


class _Patched(Fused):
    _nearlight_original: type

    def __reduce_ex__(self, protocol: Any) -> Any:
        if not _is_outermost(self):
            return super().__reduce_ex__(protocol)
        new = new_patched_layer if isinstance(self, _PatchedLayer) else new_patched_block
        return new, (self._nearlight_original,), self.__getstate__()


class _PatchedLayer(_Patched):
    """A stem or a downsampling layer."""

    def __prepare_scriptable__(self) -> Any:
        """A model without patched blocks can be scripted, with its own layers."""
        _restore(self)
        return self

    def __setstate__(self: Any, state: dict[str, Any]) -> None:
        super().__setstate__({**state, ATTRIBUTE: False})
        if state.get(ATTRIBUTE):
            learn_if_possible(self, layer_recipe_of, "layer")


def _is_outermost(block: Any) -> bool:
    """False once someone else has put a class of theirs in front."""
    return "_nearlight_original" in vars(type(block))


@functools.cache
def _patched_class(original: Any, kind: type) -> Any:
    run: Any = run_layer if kind is _PatchedLayer else run_kernels

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        y = run(self, args, kwargs)
        return original.forward(self, *args, **kwargs) if y is None else y

    forward.__wrapped__ = original.forward  # type: ignore[attr-defined]  # export and fx read its signature
    members = {"forward": forward, "_nearlight_original": original, "__module__": __name__}
    return type(original)(original.__name__, (kind, original), members)


def new_patched_block(original: type) -> Any:
    """Saved models name this function, so it stays where it is."""
    return object.__new__(_patched_class(original, _Patched))


def new_patched_layer(original: type) -> Any:
    """Saved models name this function too."""
    return object.__new__(_patched_class(original, _PatchedLayer))


def _modules_of(function: str, model: torch.nn.Module) -> list[tuple[str, Any]]:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"{function}: model must be a torch.nn.Module, but is {type(model).__name__}")
    return list(model.named_modules())


def _restore(block: Any) -> None:
    vars(block).pop(ATTRIBUTE, None)
    vars(block).pop(LOG, None)
    if _is_outermost(block):
        block.__class__ = block._nearlight_original


def _is_layer(module: torch.nn.Module) -> bool:
    if isinstance(module, Fused):
        return isinstance(module, _PatchedLayer) and (LOG in vars(module) or looks_like_layer(module))
    return not looks_like_block(module) and looks_like_layer(module)


def _patch_each(modules: list[tuple[str, Any]], kind: type) -> tuple[list[str], dict[str, str]]:
    recognise: Any = layer_recipe_of if kind is _PatchedLayer else recipe_of
    patched, skipped, warn = [], {}, new_warner("layer" if kind is _PatchedLayer else "block")
    for name, block in modules:
        recipe = recognise(block)
        if isinstance(recipe, str):
            skipped[name] = f"it {recipe}"
            if isinstance(block, _Patched):
                _restore(block)
            continue
        teach(block, recipe, warn)
        if not isinstance(block, Fused):
            block.__class__ = _patched_class(block.__class__, kind)
        patched.append(name)
    return patched, skipped


def patch(model: torch.nn.Module, *, downsampling: bool = True) -> PatchReport:
    """Makes the ConvNeXt blocks in `model` run on Nearlight's kernels, in place.

    It handles timm's, transformers', torchvision's, mmpretrain's, MONAI's and Meta-style blocks, V1 and V2,
    and the one-dimensional blocks of audio models, with or without PEFT's LoRA. It keeps every parameter,
    name and state_dict key. A block that the kernels cannot compute exactly as written is skipped, and one
    that later gains a hook, say, runs its own code and warns. A second call looks at each block afresh.

    With `downsampling`, it also takes the stem and the downsampling layers, for 16-bit work on a GPU.
    """
    modules = _modules_of("patch", model)
    if not isinstance(downsampling, bool):
        raise TypeError(f"patch: downsampling must be True or False, but is {downsampling!r}")
    _library.native()  # a broken installation fails here, with the model untouched
    blocks = [(name, module) for name, module in modules if looks_like_block(module)]
    layers = [(name, module) for name, module in modules if downsampling and _is_layer(module)]
    for _, module in modules:
        if isinstance(module, _PatchedLayer):
            _restore(module)
    return PatchReport(*_patch_each(blocks, _Patched), *_patch_each(layers, _PatchedLayer))


def unpatch(model: torch.nn.Module) -> list[str]:
    """Undoes all that `patch` did, and returns the names of the blocks that were patched."""
    blocks = [
        (name, block)
        for name, block in _modules_of("unpatch", model)
        if isinstance(block, _Patched) and ATTRIBUTE in vars(block)
    ]
    names = [name for name, block in blocks if not isinstance(block, _PatchedLayer)]
    for _, block in blocks:
        _restore(block)
    return names


def _last_call(block: torch.nn.Module) -> LastCall:
    log = vars(block).get(LOG)
    if log is None:
        recipe = layer_recipe_of(block) if _is_layer(block) else recipe_of(block)
        return LastCall(
            False, f"cannot be patched: it {recipe}" if isinstance(recipe, str) else "is not patched"
        )
    if log.last is None:
        if isinstance(reason := vars(block)[ATTRIBUTE], str):
            return LastCall(False, f"will run its own code: it {reason}")
        return LastCall(False, "is patched, and has not been called since")
    if isinstance(log.last, str):
        return LastCall(False, f"ran its own code: it {log.last}")
    branch, precision, adapters = log.last
    description = f"ran the kernels in {str(branch).removeprefix('torch.')}"
    if branch == torch.float32:
        description += f" ({precision})"
    if adapters:
        description += f", with {adapters} LoRA adapter{'s' * (adapters > 1)}"
    return LastCall(True, description)


def explain(model: torch.nn.Module) -> Explanation:
    """Tells for each ConvNeXt block in `model` whether its last call ran the kernels, and if not, why."""
    modules = _modules_of("explain", model)
    has_layers = any(isinstance(module, _PatchedLayer) and LOG in vars(module) for _, module in modules)
    layers = {name: module for name, module in modules if has_layers and _is_layer(module)}
    blocks = [(name, block) for name, block in modules if looks_like_block(block) or LOG in vars(block)]
    explanation = Explanation({name: _last_call(block) for name, block in blocks if name not in layers})
    explanation.downsampling = {name: _last_call(layer) for name, layer in layers.items()}
    return explanation
