"""The forward method of a patched block: the kernels where they are exact, and else the block's own."""

import contextlib
import contextvars
import functools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from nearlight import _library
from nearlight._block import lora, operators, routes
from nearlight._block.calls import PARAMETERS, Settings, needs_expanded
from nearlight._block.checkpoints import as_in_forward_pass
from nearlight._block.layouts import as_given, as_image, as_result, output_layout
from nearlight._block.log import LOG, Log, Ran, new_warner, write_when_compiled
from nearlight._block.modes import has_dispatch_mode, has_function_mode
from nearlight._block.precision import float32_precision
from nearlight._block.recipe import ATTRIBUTE, Recipe, path_in, unchanged_layers
from nearlight._block.recognition import recognise
from nearlight._block.symbolic import Unsupported
from nearlight._block.worth import why_slower
from nearlight._torch import torch
from nearlight._uncompiled import constant_when_compiled

PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
_EXPORTED_TENSORS = (*PLAIN_TENSORS, FakeTensor, FunctionalTensor)
DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_OLDEST_GPU = (8, 0)
_TELLS_OF_EXPORT = hasattr(torch.compiler, "is_exporting")
_NORM_PARAMETERS = (PARAMETERS.index("norm_weight"), PARAMETERS.index("norm_bias"))
_EXPAND_WEIGHT = PARAMETERS.index("expand_weight")
_FLOAT32_EPS = torch.finfo(torch.float32).eps
OTHER_ARGUMENTS = "is called with keywords or with more than the image"
_every_module = torch.nn.modules.module
_kept_in_export = contextvars.ContextVar("nearlight_kept_in_export", default=False)

Choice = tuple[Recipe, list[Any], list[lora.Adapter]]
"""Here and below, a string in place of a result is the reason why the block's own code runs."""


@contextlib.contextmanager
def keep_in_export() -> Iterator[None]:
    """Inside it, `torch.export` records a block as the operator `nearlight::convnext_exported`.

    Whoever loads the program must `import nearlight.nn` first, which defines the operator.
    """
    token = _kept_in_export.set(True)
    try:
        yield
    finally:
        _kept_in_export.reset(token)


@constant_when_compiled
def _is_kept_in_export() -> bool:
    return _kept_in_export.get()


@constant_when_compiled
def _is_export_proxy(kind: type) -> bool:
    """Export hands out stand-ins for all of a model's modules if one of them has two names."""
    return hasattr(kind, "get_base") and any(base.__name__ == "AttrProxy" for base in kind.__mro__)


@functools.cache
def _look_at_gpu(index: int) -> str:
    if not _library.built_with_cuda():
        return "is on a GPU, and this installation was built without CUDA"
    if torch.cuda.get_device_capability(index) < _OLDEST_GPU:
        return f"is on cuda:{index}, a GPU older than sm_80"
    return ""


@constant_when_compiled
def _fault_of_gpu(index: int) -> str:
    return _look_at_gpu(index)


@constant_when_compiled
def _is_transformed() -> bool:
    return torch._C._are_functorch_transforms_active()


@constant_when_compiled
def is_exporting() -> bool:
    """Not traced, since some compilers take `is_exporting()` to be true under `torch.compile` too."""
    if _TELLS_OF_EXPORT:
        return torch.compiler.is_exporting()
    # Before 2.7, only export sets the flag behind `is_compiling`, and only once Dynamo is not at work.
    converter = sys.modules.get("torch._dynamo.symbolic_convert")
    translator = getattr(converter.tls, "current_tx", None) if converter else None
    return torch.compiler.is_compiling() or (translator is not None and translator.export)


def observer() -> str:
    """What is at work that must see PyTorch's own operators or the block's layers, if anything."""
    if _is_transformed():
        return "runs under a transform of torch.func"
    if torch.autograd.forward_ad._current_level >= 0:
        return "runs under forward-mode differentiation"
    if (
        _every_module._global_forward_hooks
        or _every_module._global_forward_pre_hooks
        or _every_module._global_backward_hooks
        or _every_module._global_backward_pre_hooks
    ):
        return "runs while a hook is registered for all modules"
    if has_function_mode(is_exporting()):
        return "runs under a TorchFunctionMode"
    if not torch.compiler.is_compiling() and has_dispatch_mode():
        return "runs under a TorchDispatchMode"
    return ""


def _choose(block: Any, weighed: torch.Tensor | None) -> Choice | str:
    """The block's recipe, layers and adapters, unless it has changed or someone is looking into it.

    `weighed` is the input, if the block's own code may take it for being the quicker.
    """
    recipe: Recipe | str = getattr(block, ATTRIBUTE)
    if isinstance(recipe, str):
        return recipe
    if weighed is not None and (reason := why_slower(block, recipe, weighed)):
        return reason
    found = observer() or unchanged_layers(block, recipe)
    return found if isinstance(found, str) else (recipe, *found)


def result_dtypes(
    recipe: Recipe, x: torch.dtype, branch: torch.dtype, layer_scale: torch.dtype | None
) -> tuple[torch.dtype, torch.dtype] | None:
    """The dtypes that the original block gives its scaled branch and its output; None if that narrows x."""
    scaled = branch if layer_scale in (None, branch) else torch.float32
    output = scaled if x == scaled else torch.float32
    return None if recipe.adds_in_place and output != scaled else (scaled, output)


def run_kernels(
    block: Any, args: Sequence[Any], kwargs: Mapping[str, Any], pixel_tokens: torch.Tensor | None = None
) -> Any:
    """The block's output, or None where the original must run, be it only to raise its usual error.

    With `pixel_tokens`, the input and the output are packed tokens, [B, N, C].
    """
    # Someone who wrapped the patched forward method still calls it after `unpatch`.
    log: Log | None = getattr(block, LOG, None)
    exporting, compiling = is_exporting(), torch.compiler.is_compiling()
    # A tracer is meant to get the block's own code, so that is no news.
    if log is None or (exporting and not _is_kept_in_export()) or torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        return None
    if exporting and _is_export_proxy(type(block)):
        block = block.get_base()
    result: tuple[Any, Ran] | str
    x = args[0] if args else next(iter(kwargs.values()), None)
    if not args:
        result = OTHER_ARGUMENTS
    elif type(x) not in (_EXPORTED_TENSORS if exporting else PLAIN_TENSORS):
        result = f"gets an input of type {type(x).__name__}, not a plain tensor"
    else:
        may_be_recomputed = torch.is_grad_enabled() and not compiling
        weighed = None if exporting or pixel_tokens is not None else x
        chosen = as_in_forward_pass(block, _choose, weighed) if may_be_recomputed else _choose(block, weighed)
        if isinstance(chosen, str):
            result = chosen
        else:
            eager_log = None if compiling or exporting else log
            result = _run(*chosen, args, kwargs, pixel_tokens, exporting, eager_log)
    if isinstance(result, str):
        if isinstance(x, torch.fx.Proxy):
            return None
        log.warn(result)
    y, outcome = (None, result) if isinstance(result, str) else result
    if not (compiling or exporting):
        log.last = outcome
    elif not exporting:
        write_when_compiled(log, outcome)
    return y


def _condition(recipe: Recipe, others: Sequence[Any], kwargs: Mapping[str, Any], exporting: bool) -> Any:
    """The index for an AdaLayerNorm, or None for another norm. Any further argument must be None."""
    if len(others) > len(recipe.optional) or any(
        name not in recipe.optional[len(others) :] for name in kwargs
    ):
        return OTHER_ARGUMENTS
    values = [*others, *[kwargs.get(name) for name in recipe.optional[len(others) :]]]
    index: Any = values.pop(0) if recipe.is_adaptive else None
    if any(value is not None for value in values):
        return OTHER_ARGUMENTS
    if recipe.is_adaptive and not (
        type(index) in (_EXPORTED_TENSORS if exporting else PLAIN_TENSORS)
        and index.numel() == 1
        and index.dim() < len(recipe.axes)
    ):
        return f"gets a {recipe.optional[0]} that is not one index for the whole batch"
    return index


def fault_of_image(x: torch.Tensor, axes: str, channels: int) -> str:
    if x.is_nested or x.layout != torch.strided:
        return "gets a nested or sparse tensor"
    shape = x.shape
    if len(axes) == 4:
        if len(shape) != 4 or shape[1] != channels or shape[2] * shape[3] == 0:
            return f"gets a tensor that is not [B, {channels}, H, W] with at least one pixel"
    elif len(shape) != 3 or shape[axes.index("c")] != channels or shape[axes.index("w")] == 0:
        expected = f"[B, {channels}, T]" if axes == "bcw" else f"[B, T, {channels}]"
        return f"gets a tensor that is not {expected} with at least one frame"
    if x.dtype not in DTYPES:
        return f"gets a tensor of {x.dtype}"
    if x.is_cuda:
        return _fault_of_gpu(x.device.index)
    return "" if x.is_cpu else f"is on the {x.device.type} device"


def parameters_of(
    recipe: Recipe,
    layers: list[Any],
    x: torch.Tensor,
    branch: torch.dtype,
    autocast: bool,
    plain: tuple[type, ...],
) -> list[Any] | str:
    """In the kernels' order."""
    if not torch.compiler.is_compiling():
        same: list[Any] | None = _library.native().same_parameters(
            layers, recipe.parameters, x, autocast, PLAIN_TENSORS
        )
        if same is not None:
            return same
    device = x.device
    parameters: list[Any] = []
    for place in recipe.parameters:
        parameter: Any = None
        if place is not None:
            layer, name, shape = place
            parameter = _parameter_of(layers[layer], name)
            if type(parameter) not in plain or parameter.shape != shape:
                return f"no longer has a plain tensor of its former shape as {_path_of(recipe, layer, name)}"
            if parameter.device != device:
                return f"has {_path_of(recipe, layer, name)} on another device than its input"
            dtype = parameter.dtype
            if dtype != branch and not (autocast and dtype in DTYPES):
                return f"has {_path_of(recipe, layer, name)} in {dtype}, but computes in {branch}"
        parameters.append(parameter)
    return parameters


def _drop_scale(drop_path: Any, x: torch.Tensor, rank: int, dtype: torch.dtype) -> Any:
    """The block's own module draws, in the dtype that it would have seen: the random stream is the same."""
    return drop_path(x.new_ones((x.shape[0], 1, 1, 1)[:rank], dtype=dtype)).float().flatten()


def _run(
    recipe: Recipe,
    layers: list[Any],
    adapters: list[lora.Adapter],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    pixel_tokens: torch.Tensor | None,
    exporting: bool,
    log: Log | None,
) -> tuple[Any, Ran] | str:
    """Only an eager call has a `log`, which keeps the route for the next."""
    x, condition = args[0], None
    if len(args) > 1 or len(kwargs) > 0 or recipe.is_adaptive:
        condition = _condition(recipe, args[1:], kwargs, exporting)
        if isinstance(condition, str):
            return condition
    on_gpu = x.is_cuda
    kind = "cuda" if on_gpu else "cpu"
    autocast = torch.is_autocast_enabled(kind)
    branch = torch.get_autocast_dtype(kind) if autocast else x.dtype
    precision = "accurate"
    if branch == torch.float32:
        precision = float32_precision(runs_on_cudnn=on_gpu and len(recipe.convolutions) == 3)
    drop_path: Any = None if recipe.drop_path is None else layers[recipe.drop_path]
    drops = drop_path is not None and drop_path.training
    axes = recipe.axes if pixel_tokens is None else "bwc"

    key, route, scale = None, None, None
    own: Any = None
    if log is not None and not (adapters or recipe.zeros or recipe.is_adaptive):
        own = _library.native().same_parameters(layers, recipe.parameters, x, autocast, PLAIN_TENSORS)
        key, route = own and routes.key_of(x, own, autocast, branch, precision, drops, axes), log.route
    if key is not None and route is not None and key == route.key:
        if drops:
            scale = _drop_scale(drop_path, x, len(recipe.axes), route.scaled_dtype)
        return route.run(x, own, scale, pixel_tokens), route.ran

    given, x = x, x if pixel_tokens is None else as_image(x, axes)
    if fault := fault_of_image(x, recipe.axes, recipe.channels):
        return fault
    device = x.device
    if branch != torch.float32 and (not on_gpu or branch not in DTYPES):
        return f"computes in {branch} on the {'GPU' if on_gpu else 'CPU'}"
    if recipe.norm_eps is None and branch != torch.float32:
        return "has an RMSNorm without an eps, whose default for 16 bits depends on PyTorch's version"

    plain = _EXPORTED_TENSORS if exporting else PLAIN_TENSORS
    parameters = parameters_of(recipe, layers, x, branch, autocast, plain)
    if isinstance(parameters, str):
        return parameters
    for adapter in adapters:
        for tensor in lora.tensors_of(adapter):
            if type(tensor) not in plain or tensor.device != device or tensor.dtype not in DTYPES:
                path = path_in(recipe.layers, adapter.layer)
                return f"has a LoRA adapter on {path} of a type, a dtype or a device that does not fit"
    dtypes = result_dtypes(recipe, x.dtype, branch, None if parameters[-1] is None else parameters[-1].dtype)
    if dtypes is None:
        return f"adds its input of {x.dtype} in place to a branch of {branch}"

    if drops:
        scale = _drop_scale(drop_path, x, len(recipe.axes), dtypes[0])
    if condition is not None:
        for index in _NORM_PARAMETERS:
            parameters[index] = torch.nn.functional.embedding(condition, parameters[index]).flatten()
    if len(recipe.axes) == 3:
        x, parameters[0] = as_image(x, recipe.axes), parameters[0].unsqueeze(2)
    weights = [parameters[index] for index in recipe.convolutions]
    layout = output_layout(recipe.steps, x, weights, drops=drops)
    for index, length in recipe.zeros:
        # Serving takes the parameters as they are only if all have one dtype. Training widens them.
        dtype = torch.float32 if torch.is_grad_enabled() else parameters[_EXPAND_WEIGHT].dtype
        parameters[index] = torch.zeros(length, dtype=dtype, device=device)
    if adapters:
        dropped = lora.dropped_bits(branch, tf32=on_gpu and precision == "fast")
        lora.fold(parameters, adapters, recipe.linear_layers, kind if autocast else None, dropped)
    if x.dtype != dtypes[1]:
        given = given.to(dtypes[1])
        x = given if len(axes) == 4 else as_image(given, axes)
    eps = _FLOAT32_EPS if recipe.norm_eps is None else recipe.norm_eps
    saves_expanded = True
    if branch != torch.float32 and torch.is_grad_enabled() and not exporting:
        hidden = int(parameters[_EXPAND_WEIGHT].shape[0])
        saves_expanded = needs_expanded(device.index, branch, recipe.channels, hidden, recipe.gelu)
    settings = Settings(
        branch,
        recipe.gelu,
        eps,
        recipe.grn_eps,
        precision,
        layout,
        recipe.norm,
        *recipe.placement,
        pixel_tokens,
        saves_expanded,
    )
    ran = branch, precision, len(adapters)
    if log is not None and key is not None:
        route = routes.Route(key, ran, x, parameters, settings, axes, dtypes[0])
        if route.is_open:
            log.route = route
            return route.run(given, own, scale, pixel_tokens), ran
    y = (operators.exported_block if exporting else operators.block)(x, parameters, scale, settings)
    return y if len(axes) == 4 else as_result(as_given(y, axes)), ran


def _parameter_of(module: Any, name: str) -> Any:
    """DataParallel's replicas keep theirs as attributes."""
    parameter = module._parameters.get(name)
    return getattr(module, name, None) if parameter is None else parameter


def _path_of(recipe: Recipe, layer: int, name: str) -> str:
    return f"{path_in(recipe.layers, layer)}.{name}" if layer else name


class Fused:
    """Goes in front of a block's class. The recipe is never pickled, but worked out again."""

    def __prepare_scriptable__(self) -> Any:
        raise RuntimeError(
            "TorchScript cannot hold Nearlight's blocks: use torch.export, or nearlight.unpatch first"
        )

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = dict(super().__getstate__())  # type: ignore[call-overload]
        state[ATTRIBUTE] = ATTRIBUTE in state
        state.pop(LOG, None)
        return state

    def __setstate__(self: Any, state: dict[str, Any]) -> None:
        super().__setstate__({name: value for name, value in state.items() if name != ATTRIBUTE})  # type: ignore[misc]
        if state.get(ATTRIBUTE):
            learn_if_possible(self)


def original_class(block: torch.nn.Module) -> type:
    classes = type(block).__mro__
    return classes[classes.index(Fused) + 1] if isinstance(block, Fused) else type(block)


def recipe_of(block: torch.nn.Module, *, allow_hooks: bool = False) -> Recipe | str:
    try:
        return recognise(block, original_class(block), allow_hooks=allow_hooks)
    except Unsupported as reason:
        return str(reason)


def teach(block: torch.nn.Module, recipe: tuple[Any, ...] | str, warn: Callable[[str], bool]) -> None:
    vars(block).update({ATTRIBUTE: recipe, LOG: Log(warn)})


def learn_if_possible(
    block: torch.nn.Module, find: Callable[..., Any] = recipe_of, subject: str = "block"
) -> None:
    """Hooks may be gone by the first call, which looks for them anyway."""
    try:
        recipe = find(block, allow_hooks=True)
    except AttributeError:  # in a copy with cycles, a layer may still be empty
        recipe = "was copied before its layers were, and needs `patch` again"
    teach(block, recipe, new_warner(subject))
