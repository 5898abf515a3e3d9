"""The forward method of a patched stem or downsampling layer."""

from collections.abc import Mapping, Sequence
from typing import Any

from nearlight._block.checkpoints import as_in_forward_pass
from nearlight._block.fused import (
    DTYPES,
    OTHER_ARGUMENTS,
    PLAIN_TENSORS,
    fault_of_image,
    is_exporting,
    observer,
    parameters_of,
)
from nearlight._block.layouts import strided_output_layout
from nearlight._block.log import LOG, Log, Ran, write_when_compiled
from nearlight._block.recipe import ATTRIBUTE, LOOKS_INTO_LAYERS, unchanged_layers
from nearlight._downsampling import operators
from nearlight._downsampling.calls import Settings
from nearlight._downsampling.recognition import HAS_ADAPTER, LayerRecipe
from nearlight._torch import torch

# The passes run on the CPU too, but there PyTorch's own operators lose nothing.
DEVICES = ("cuda",)
PRODUCT_DTYPES = (torch.bfloat16, torch.float16)

Choice = tuple[LayerRecipe, list[Any], list[Any]]
"""The recipe, its layers and the modules to call afterwards. A string is the reason why there is none."""


def _choose(module: Any) -> Choice | str:
    known: LayerRecipe | str = getattr(module, ATTRIBUTE)
    if isinstance(known, str):
        return known
    found = observer() or unchanged_layers(module, known.recipe)
    if isinstance(found, str):
        return HAS_ADAPTER if found == LOOKS_INTO_LAYERS else found
    later = [found[0][parent]._modules.get(name) for parent, name in known.later_calls]
    if any(each is None for each in later):
        return "has lost a layer since `patch` saw it"
    return known, found[0], later


def _product_dtype(x: torch.Tensor) -> tuple[torch.dtype, bool] | str:
    """With whether autocast chose it, or else why the kernels have nothing to offer."""
    kind = "cuda" if x.is_cuda else x.device.type
    if kind not in DEVICES:
        return "is not on a GPU"
    autocast = torch.is_autocast_enabled(kind)
    dtype = torch.get_autocast_dtype(kind) if autocast and x.dtype in DTYPES else x.dtype
    return (dtype, autocast) if dtype in PRODUCT_DTYPES else f"computes in {dtype}"


def _run(known: LayerRecipe, layers: list[Any], x: torch.Tensor, dtype: torch.dtype, autocast: bool) -> Any:
    recipe = known.recipe
    assert recipe.norm_eps is not None
    if fault := fault_of_image(x, recipe.axes, recipe.channels):
        return fault
    parameters = parameters_of(recipe, layers, x, dtype, autocast, PLAIN_TENSORS)
    if isinstance(parameters, str):
        return parameters
    parameters[1:] = [p if p is None or p.dim() == 1 else p.flatten() for p in parameters[1:]]
    patch = parameters[0].shape[2]
    if x.shape[2] < patch or x.shape[3] < patch:
        return "gets an image that is smaller than its filter"
    # Autocast gives a convolution's result in 16 bits, and LayerNorm's in float32.
    y_dtype = torch.float32 if autocast and known.is_stem else dtype
    layout = strided_output_layout(recipe.steps, x, parameters[0])
    settings = Settings(known.is_stem, dtype, y_dtype, recipe.norm_eps, layout, torch.is_grad_enabled())
    return operators.layer(x, parameters, settings)


def _note(log: Log, outcome: Ran | str) -> None:
    if torch.compiler.is_compiling():
        write_when_compiled(log, outcome)
    else:
        log.last = outcome


def run_layer(module: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The module's output, or None where the original must run, be it only to raise its usual error."""
    log: Log | None = getattr(module, LOG, None)
    x = args[0] if args else next(iter(kwargs.values()), None)
    if log is None or is_exporting() or torch.jit.is_tracing() or not isinstance(x, torch.Tensor):  # type: ignore[attr-defined, no-untyped-call]
        return None
    precision = _product_dtype(x)
    if isinstance(precision, str):
        _note(log, precision)
        return None
    chosen: Choice | str
    if len(args) != 1 or len(kwargs) > 0:
        chosen = OTHER_ARGUMENTS
    elif type(x) not in PLAIN_TENSORS:
        chosen = f"gets an input of type {type(x).__name__}, not a plain tensor"
    elif torch.is_grad_enabled() and not torch.compiler.is_compiling():
        chosen = as_in_forward_pass(module, _choose)
    else:
        chosen = _choose(module)
    y = chosen if isinstance(chosen, str) else _run(chosen[0], chosen[1], x, *precision)
    if isinstance(y, str):
        log.warn(y)
        _note(log, y)
        return None
    _note(log, (precision[0], "accurate", 0))
    for later in chosen[2]:
        y = later(y)  # type: ignore[operator]
    return y
