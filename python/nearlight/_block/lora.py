"""PEFT's LoRA layers. Without dropout, one computes its base layer with W + s·B·A for a weight.

A block's recipe is that of its base layers, and each call looks at the adapters around them. So they may
come, go, be switched and be merged at any time.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from nearlight._block.calls import PARAMETERS
from nearlight._block.modes import has_hooks
from nearlight._block.operators import is_watched
from nearlight._block.registration import define
from nearlight._library import native
from nearlight._torch import torch
from nearlight._uncompiled import constant_when_compiled

Module = torch.nn.Module

BASE_LAYERS = (torch.nn.Linear, torch.nn.Conv2d)
_SOURCE = "peft.tuners.lora.layer"
_WEIGHTS = (PARAMETERS.index("expand_weight"), PARAMETERS.index("project_weight"))  # each bias follows


class Adapter(NamedTuple):
    layer: int  # in the recipe
    down: Any  # A
    up: Any  # B
    scale: float


@constant_when_compiled
def is_lora_class(kind: Any) -> bool:
    return (
        kind.__module__ == _SOURCE
        and kind.__name__ in ("Linear", "Conv2d")
        and getattr(kind.forward, "__globals__", {}).get("__name__") == _SOURCE
    )


def without_lora(module: Any) -> Any:
    """The base layer if the module is a LoRA layer around a plain one, and else the module."""
    if module is not None and is_lora_class(type(module)) and type(module.base_layer) in BASE_LAYERS:
        return module.base_layer
    return module


def base_layers(module: Module, path: str = "") -> Iterator[tuple[str, Module]]:
    """What `named_modules(remove_duplicate=False)` gave before LoRA was added."""
    yield path, module
    for name, child in module._modules.items():
        if child is not None:
            yield from base_layers(without_lora(child), f"{path}.{name}" if path else name)


def _is_altered(module: Module) -> bool:
    return has_hooks(module) or "forward" in module.__dict__


def _has_dropout(module: Any) -> bool:
    if type(module) is torch.nn.Dropout:
        return bool(module.training and module.p != 0)
    return type(module) is not torch.nn.Identity


def active_adapters(lora: Any, layer: int, path: str) -> list[Adapter] | str:
    """Those that a call of the LoRA layer would add, or why a sum of weights cannot stand for them."""
    if _is_altered(lora):
        return f"has a hook or a replaced forward method on {path}"
    if lora.merged and lora.disable_adapters:
        if torch.compiler.is_compiling():
            return f"has a disabled LoRA adapter on {path} that is still merged"
        lora.unmerge()  # as its forward method does
    adapters: list[Adapter] = []
    if lora.merged or lora.disable_adapters:
        return adapters
    kind = type(lora.base_layer)
    for name in lora.active_adapters:
        if name not in lora.lora_A:
            continue
        down, up, dropout = lora.lora_A[name], lora.lora_B[name], lora.lora_dropout[name]
        if lora.use_dora.get(name, False):
            return f"has a DoRA adapter on {path}"
        if (
            name in getattr(lora, "lora_variant", ())
            or type(down) is not kind
            or type(up) is not kind
            or down.bias is not None
        ):
            return f"has an adapter on {path} that is not plain LoRA"
        if _is_altered(down) or _is_altered(up) or _is_altered(dropout):
            return f"has a hook or a replaced forward method in the LoRA adapter on {path}"
        if _has_dropout(dropout):
            return f"has dropout in the LoRA adapter on {path}"
        adapters.append(Adapter(layer, down, up, lora.scaling[name]))
    return adapters


def tensors_of(adapter: Adapter) -> list[Any]:
    return [p for p in (adapter.down.weight, adapter.up.weight, adapter.up.bias) if p is not None]


def dropped_bits(branch: torch.dtype, *, tf32: bool) -> int:
    """How many of a float32 weight's bits the kernels may round away."""
    if branch == torch.bfloat16:
        return 16
    return 13 if branch == torch.float16 or tf32 else 0


def _copy(total: torch.Tensor, *_: Any) -> torch.Tensor:
    return total.clone(memory_format=torch.contiguous_format)


def _dithered_copy(total: torch.Tensor, weight: torch.Tensor, dropped: int) -> torch.Tensor:
    native().dither_in_place(total := _copy(total), weight, dropped)
    return total


define(
    "dithered(Tensor total, Tensor weight, int dropped_bits) -> Tensor",
    _dithered_copy,
    _copy,
    lambda _, gradient: (gradient, None, None),
    lambda ctx, inputs, output: None,
)


def _dithered(total: torch.Tensor, weight: torch.Tensor, dropped: int) -> Any:
    """src/ops/convert/dither.hpp has the rule. Gradients pass as if `total` had not moved."""
    if is_watched() or not total.is_contiguous():
        return torch.ops.nearlight.dithered(total, weight, dropped)
    native().dither_in_place(total, weight, dropped)  # nothing has saved it
    return total


def _matrix(weight: torch.Tensor) -> torch.Tensor:
    matrix = weight if weight.dim() == 2 else weight.flatten(1)
    return matrix if matrix.dtype == torch.float32 else matrix.float()


def _with_product(total: torch.Tensor, b: torch.Tensor, a: torch.Tensor, scale: Any) -> torch.Tensor:
    """`alpha` saves a launch, but takes no tensor, and the compiler would specialise on its value."""
    if torch.compiler.is_compiling() or type(scale) not in (int, float):
        return torch.addmm(total, b * scale, a)
    return torch.addmm(total, b, a, alpha=scale)


def fold(
    parameters: list[Any],
    adapters: Sequence[Adapter],
    layers: Sequence[int],
    autocast: str | None,
    dropped: int,
) -> None:
    """Adds the adapters to the kernels' parameters, in float32. Autograd takes the gradients on to A and B.

    `layers` are the two linear ones, `autocast` is the kind of device if autocast is on, and `dropped` is
    from `dropped_bits`.
    """
    with torch.autocast(autocast, enabled=False) if autocast else contextlib.nullcontext():
        for index, at in enumerate(_WEIGHTS):
            own = [adapter for adapter in adapters if adapter.layer == layers[index]]
            if not own:
                continue
            total = weight = _matrix(parameters[at])
            for _, down, up, scale in own:
                total = _with_product(total, _matrix(up.weight), _matrix(down.weight), scale)
                if up.bias is not None:
                    parameters[at + 1] = parameters[at + 1] + up.bias.float() * scale
            parameters[at] = _dithered(total, weight, dropped) if dropped else total
