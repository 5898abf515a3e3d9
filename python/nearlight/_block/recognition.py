"""Finds out whether a module is exactly a ConvNeXt block, by running a hollow copy of it on symbols."""

import contextlib
import copy
import functools
import inspect
import itertools
import json
import numbers
import random
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from nearlight._block.calls import PARAMETERS
from nearlight._block.formulas import ADAPTIVE, Bindings, norm_of, read_block
from nearlight._block.log import LOG
from nearlight._block.lora import BASE_LAYERS, base_layers, without_lora
from nearlight._block.modes import has_hooks, without_modes
from nearlight._block.reads import Reads
from nearlight._block.recipe import (
    LOOKS_INTO_LAYERS,
    UNWATCHED,
    Recipe,
    gathered,
    own_attributes,
    record_layers,
    record_members,
    settings_of,
)
from nearlight._block.state import Follower
from nearlight._block.symbolic import CONDITION, Formula, Symbol, Trace, Unsupported, WrongAxes
from nearlight._torch import torch

Module = torch.nn.Module

# Attributes that make a module worth a closer look, and a line in the report.
_FAMILIES = (
    ("conv_dw", "norm", "mlp"),
    ("dwconv", "pwconv1", "pwconv2"),
    ("depthwise_conv", "pointwise_conv1", "pointwise_conv2"),
    ("block", "layer_scale", "stochastic_depth"),
)
_WEIGHT_OF_BIAS = {role: role.replace("bias", "weight") for role in PARAMETERS if role.endswith("bias")}
_TYPE_TESTS = ("isinstance", "issubclass", "type")
_MOST_CHANNELS = 1 << 15
WIDTHS = f"a multiple of 8 from 8 to {_MOST_CHANNELS}"


def is_width(count: Any) -> bool:
    return isinstance(count, numbers.Integral) and count % 8 == 0 and 0 < int(count) <= _MOST_CHANNELS


def is_eps(value: object) -> bool:
    return isinstance(value, (int, float)) and 1e-37 < value < 1e37


def looks_like_block(module: Module) -> bool:
    own = {*module._modules, *module._parameters, *vars(module), *module._modules.get("parametrizations", ())}  # type: ignore[misc]
    return any(own.issuperset(names) for names in _FAMILIES)


def _is_drop_path(module: Module) -> bool:
    return any(
        re.search("drop_?path|stochastic_?depth", base.__name__, re.I) for base in type(module).__mro__
    )


def _rates(drop_path: Module) -> list[str]:
    return [
        name
        for name, value in own_attributes(drop_path).items()
        if type(value) in (int, float) and re.search("^p$|prob|rat(e|io)|^drop(_?path)?$", name)
    ]


def _check_drop_path(name: str, module: Module, reads: Reads, rank: int) -> None:
    """The kernels get what the module makes of ones, which is right only if it scales whole samples."""
    if module._modules or module._parameters or module._buffers:
        raise Unsupported(f"has a drop path, {name}, with layers or tensors of its own")
    probe = copy.copy(module)

    def run(x: torch.Tensor) -> Any:
        return reads.record(lambda: probe.forward(x))

    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        generator = torch.default_generator
        x = torch.logspace(-6, 6, 64 * 30, dtype=torch.float64).view(64, 3, 5, 2).permute(0, 3, 1, 2)
        x[:, 0] *= -1
        x = x if rank == 4 else x.flatten(2)
        # The rate may change later, and at zero most of the code does not run.
        for rates, probe.training in itertools.product(
            ({}, dict.fromkeys(_rates(module), 0.5)), (True, False)
        ):
            vars(probe).update(rates)
            generator.manual_seed(0)
            y, state = run(x.clone()), generator.get_state()
            generator.manual_seed(0)
            scale = run(x.new_ones((64, 1, 1, 1)[:rank])) if probe.training else 1
            if not (
                torch.allclose(y, x * scale, rtol=1e-12, atol=0)
                and y.stride() == x.stride()
                and torch.equal(state, generator.get_state())
            ):
                raise Unsupported(f"has a drop path, {name}, that does more than scale samples in training")


class _Parameters(dict[str, Any]):
    """A module looks here first for every attribute that it lacks, as in `hasattr(self, "adapter")`."""

    def __init__(self, parameters: dict[str, Any], path: str, sought: set[str]) -> None:
        super().__init__(parameters)
        self._path, self._sought = path, sought

    def __contains__(self, name: object) -> bool:
        self._sought.add(f"{self._path}{name}")
        return super().__contains__(name)


class _Sealed(Module):
    """Stands where an adapter may come to stand. It can be called, and nothing else."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        vars(self).update(_sealed_layer=layer, _compiled_call_impl=self.forward)

    def forward(self, x: Symbol) -> Any:
        y = self._sealed_layer(x)
        if y.formula[1] is not x.formula:
            raise Unsupported("has a layer that takes more than one step")
        return y

    def __getattr__(self, name: str) -> Any:
        raise Unsupported(f"reads a layer's {name}")


def _hollow_copy(module: Module, path: str, trace: Trace, *, training: bool, seals: bool) -> Any:
    """The module with symbols for its tensors. Nothing that the copy does to itself reaches the original."""
    hollow = object.__new__(type(module))
    state = vars(hollow)
    state.update(
        {
            name: copy.copy(value) if isinstance(value, (list, dict, set)) else value
            for name, value in vars(module).items()
        }
    )
    state.update({"training": training, LOG: None})
    state["_parameters"] = _Parameters(module._parameters, path, trace.sought)
    for kind, tensors in (("parameter", state["_parameters"]), ("buffer", state["_buffers"])):
        for name, tensor in tensors.items():
            if tensor is not None:
                tensors[name] = Symbol((kind, path + name), trace, size=tensor.shape)
    for name, child in module._modules.items():
        if child is not None:
            layer = _hollow_copy(without_lora(child), f"{path}{name}.", trace, training=training, seals=seals)
            state["_modules"][name] = _Sealed(layer) if seals and type(layer) in BASE_LAYERS else layer

    def drop_path(x: Symbol) -> Symbol:
        if not x.axes.startswith("b"):
            raise Unsupported("drops along another axis than the samples")
        return x.then("drop_path", x.formula, path[:-1]).laid_out("samples").viewing(x)

    def channel_norm(x: Any) -> Any:
        tokens = x.permute(0, 2, 3, 1)
        return torch.nn.LayerNorm.forward(hollow, tokens).permute(0, 3, 1, 2)  # type: ignore[arg-type]

    if path and _is_drop_path(module):
        state["forward"] = drop_path
    # timm chooses among equal forms of LayerNorm by device and strides, which symbols do not have.
    if type(module).__module__ == "timm.layers.norm":
        state["_fast_norm"] = False
        if type(module).__name__ == "LayerNormExp2d":
            state["forward"] = channel_norm
    # Calling it runs no hook, not even one for all modules.
    state["_compiled_call_impl"] = hollow.forward
    return hollow


class Call(NamedTuple):
    """How the block is taken to be called."""

    forward: Any
    axes: str
    has_condition: bool
    stride: int = 1  # of its convolutions
    channels: int | None = None  # of x, if forward may read them


class _Traced(NamedTuple):
    formula: Formula
    steps: str
    convolutions: list[Formula]
    measured: set[str]
    calls: list[tuple[str, int]]
    reads_length: bool


def _trace(
    block: Module, call: Call, sought: set[str], reads: Reads, *, training: bool, seals: bool = False
) -> _Traced:
    trace = Trace(sought, call.stride)
    hollow = _hollow_copy(block, "", trace, training=training, seals=seals)
    tensors = set(trace.alive)

    def state() -> Any:
        return random.getstate(), torch.get_rng_state().tolist(), [settings_of(m) for m in hollow.modules()]

    before, autograd_nodes = state(), torch._C._autograd._get_sequence_nr()
    is_sequence = len(call.axes) == 3
    inputs = [Symbol(("x",), trace, call.axes), *([Symbol(CONDITION, trace)] if call.has_condition else [])]
    inputs[0].channels = call.channels
    if is_sequence:
        inputs[0] = inputs[0].laid_out("sequence", call.axes)
    y = reads.record(lambda: call.forward(hollow, *inputs))
    if torch._C._autograd._get_sequence_nr() != autograd_nodes:
        raise Unsupported("calls an autograd function, whose backward could be anything")
    if not isinstance(y, Symbol) or y.axes != call.axes:
        raise Unsupported("does not return one image with its input's axes")
    if is_sequence:
        y = y.laid_out("image", call.axes)
    steps = json.dumps(trace.steps[: y.step])
    traced = _Traced(y.formula, steps, trace.convolutions, trace.measured, trace.calls, trace.reads_length)
    del y
    inputs.clear()
    if set(trace.alive) != tensors:
        raise Unsupported("keeps one of its tensors for later")
    if state() != before:
        raise Unsupported("changes its attributes or draws random numbers as it runs")
    return traced


def tests_types(reads: Reads) -> bool:
    return "__class__" in reads.names_outside_torch or any(path[0] in _TYPE_TESTS for _, path in reads.paths)


def _only_calls_layers(block: Module, call: Call, reads: Reads, traced: _Traced) -> bool:
    """A block that takes a layer's weight, say, would pass an adapter by."""
    if tests_types(reads):
        return False
    try:
        with torch.enable_grad():
            return _trace(block, call, set(), Reads(), training=True, seals=True) == traced
    except Exception:  # the forward method is anyone's code
        return False


def _has(block: Module, kind: type) -> bool:
    return any(isinstance(layer, kind) for layer in block.modules())


def _check_layers(block: Module, *, allow_hooks: bool) -> None:
    if _has(block, torch.nn.Conv3d) and not _has(block, torch.nn.Conv2d):
        raise Unsupported("is three-dimensional, and the kernels take only images and sequences")
    for name, layer in base_layers(block):
        if type(layer).__module__.startswith("peft."):
            raise Unsupported(f"has a layer of PEFT as {name} that is not LoRA around a plain layer")
    for name, layer in block.named_modules():
        if "forward" in vars(layer):
            raise Unsupported(f"has a replaced forward method on {name or 'itself'}")
        if "parametrizations" in layer._modules:
            raise Unsupported(f"has a parametrization on {name or 'itself'}")
        # Hooks on the block itself see nothing but its input and output, and run as before.
        if name and has_hooks(layer) and not allow_hooks:
            raise Unsupported(f"has a hook on {name}")
    for name, parameter in block.named_parameters():
        # FSDP2 turns its shards into plain parameters before the block runs.
        if type(parameter) is not torch.nn.Parameter and type(parameter).__name__ != "DTensor":
            raise Unsupported(f"has a parameter, {name}, of type {type(parameter).__name__}")


def _check_sizes(shapes: dict[str, torch.Size], found: Bindings, rank: int) -> None:
    c, k = shapes["dwconv_weight"][0], shapes["expand_weight"][0]
    for what, count in (("channels", c), ("hidden channels", k)):
        if not is_width(count):
            raise Unsupported(f"has {count} {what}, not {WIDTHS}")
    expected = {"expand_weight": [k, c], "project_weight": [c, k]}
    expected |= {role: [k] for role in ("expand_bias", "grn_weight", "grn_bias")}
    for role, shape in shapes.items():
        extents = shape[1:] if found["norm"] == ADAPTIVE and role.startswith("norm") else shape
        if role == "dwconv_weight":
            is_right = len(shape) == rank and shape[1] == 1
        else:
            is_right = [extent for extent in extents if extent != 1] == expected.get(role, [c])
        if not is_right:
            raise Unsupported(f"has {found[role]} of shape {list(shape)}, for {c} and {k} hidden channels")
    for name in ("norm_eps", "grn_eps"):
        if name in found and not is_eps(found[name]):
            raise Unsupported(f"has a {name} that is not a positive float32 constant")


def recognise(block: Module, original: Any, *, allow_hooks: bool) -> Recipe:
    """How the kernels compute `original.forward(block, x)`. Raises `Unsupported` if they cannot."""
    with examining(block, allow_hooks=allow_hooks):
        return _try_calls(block, original.forward)


@contextlib.contextmanager
def examining(block: Module, *, allow_hooks: bool) -> Iterator[None]:
    _check_layers(block, allow_hooks=allow_hooks)
    try:
        with without_modes():
            yield
    except Unsupported:
        raise
    except Exception as error:  # the forward method is anyone's code
        raise Unsupported(f"cannot be followed ({type(error).__name__}: {error})") from error


def _next_arguments(forward: Any) -> list[inspect.Parameter]:
    """Those after x that may be given by position or by name."""
    later = list(inspect.signature(forward, follow_wrapped=False).parameters.values())[2:]
    return list(itertools.takewhile(lambda given: given.kind is given.POSITIONAL_OR_KEYWORD, later))


def _try_calls(block: Module, forward: Any) -> Recipe:
    has_condition = _has(block, torch.nn.Embedding) and bool(_next_arguments(forward))
    if _has(block, torch.nn.Conv2d) or not _has(block, torch.nn.Conv1d):
        return _work_out(block, Call(forward, "bchw", has_condition))
    try:
        return _work_out(block, Call(forward, "bcw", has_condition))
    except WrongAxes:
        return _work_out(block, Call(forward, "bwc", has_condition))


def _optional_names(call: Call) -> tuple[str, ...]:
    later = _next_arguments(call.forward)
    optional = itertools.takewhile(lambda given: given.default is None, later[call.has_condition :])
    return tuple(given.name for given in (*later[: call.has_condition], *optional))


class Study:
    """A forward method, traced in every mode, and what it read."""

    def __init__(self, block: Module, call: Call) -> None:
        self.block, self.reads = block, Reads()
        self.sought: set[str] = set()
        self._run = functools.partial(_trace, block, call, self.sought, self.reads)
        self.traced = self._trace(True, True)
        if any(
            self._trace(*modes) != self.traced for modes in ((False, False), (True, False), (False, True))
        ):
            raise Unsupported("computes different things in training and evaluation")

    def _trace(self, training: bool, grad: bool) -> _Traced:
        with torch.set_grad_enabled(grad):
            return self._run(training=training)

    def record(self, exempt: set[str], drop_path_reads: Reads) -> tuple[list[str], dict[str, Any]]:
        """The layers' paths, and a recipe's fields that tell whether it still holds. `exempt` may change."""
        block, reads = self.block, self.reads
        if tables := UNWATCHED & reads.names_outside_torch:
            raise Unsupported(
                f"reads `{min(tables)}`, a module's bookkeeping, whose changes cannot be followed"
            )
        if others := self.traced.measured - exempt:
            raise Unsupported(f"reads the shape of {min(others)}, whose changes cannot be followed")
        if self.traced.reads_length and tests_types(reads):  # the length's stand-in is no int
            raise Unsupported("reads its input's size, and may branch on its type")
        follower = Follower(block.modules(), reads, drop_path_reads)
        paths, layers = record_layers(block, follower, self.sought, exempt)
        watch = follower.watch()
        if self._trace(True, True) != self.traced or not watch.holds:
            raise Unsupported("changes state outside itself as it runs")
        return paths, {
            "layers": layers,
            "members": record_members(block, follower.names),
            "watch": watch,
            "reads_outside_data": follower.has_data,
            "reads_training": "training" in reads.names_outside_torch,
        }


def _work_out(block: Module, call: Call) -> Recipe:
    study, drop_path_reads = Study(block, call), Reads()
    traced, reads = study.traced, study.reads
    found = read_block(traced.formula)
    if call.has_condition and found["norm"] != ADAPTIVE:
        raise Unsupported("has an embedding and a second argument, but no AdaLayerNorm")
    modules = dict(base_layers(block))
    owners = {role: found[role].rpartition(".")[::2] for role in PARAMETERS if role in found}
    shapes = {role: modules[path].get_parameter(name).shape for role, (path, name) in owners.items()}
    _check_sizes(shapes, found, len(call.axes))
    only_calls_layers = _only_calls_layers(block, call, reads, traced)
    if not only_calls_layers and any(without_lora(layer) is not layer for layer in block.modules()):
        raise Unsupported(LOOKS_INTO_LAYERS)
    # The kernels' parameters are checked in each call, and the drop path is run at whatever rate it has.
    exempt = {found[role] for role in PARAMETERS if role in found}
    if (drop_path := found.get("drop_path")) is not None:
        module = block.get_submodule(drop_path)
        _check_drop_path(drop_path, module, drop_path_reads, len(call.axes))
        exempt |= {f"{drop_path}.{name}" for name in _rates(module) if name not in reads.names_outside_torch}

    paths, checks = study.record(exempt, drop_path_reads)
    names = [found.get(role) for role in PARAMETERS]

    def place(role: str) -> tuple[int, str, tuple[int, ...]]:
        path, name = owners[role]
        return paths.index(path), name, tuple(shapes[role])

    def length(weight: str) -> int:
        return next(extent for extent in shapes[weight] if extent != 1)

    checks["layers"] = gathered(checks["layers"])
    return Recipe(
        **checks,
        steps=traced.steps,
        convolutions=tuple(names.index(name) for _, name in traced.convolutions),
        parameters=tuple(place(role) if role in found else None for role in PARAMETERS),
        zeros=tuple(
            (PARAMETERS.index(bias), length(weight))
            for bias, weight in _WEIGHT_OF_BIAS.items()
            if weight in found and bias not in found
        ),
        linear_layers=(place("expand_weight")[0], place("project_weight")[0]),
        only_calls_layers=only_calls_layers,
        channels=place("dwconv_weight")[2][0],
        drop_path=None if drop_path is None else paths.index(drop_path),
        adds_in_place=found["residual sum"] == "in place",
        gelu=found["GELU"].split()[0],
        norm_eps=found.get("norm_eps"),
        grn_eps=found.get("grn_eps", 1e-6),
        norm=norm_of(found),
        placement=found["placement"][1:],
        axes=call.axes,
        optional=_optional_names(call),
        is_adaptive=call.has_condition,
    )
