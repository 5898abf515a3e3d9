"""The ConvNeXt block as PyTorch operators, with fake kernels and autograd.

Each forward operator takes x, the eleven parameters, the drop-path scale and the settings.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

from nearlight._block import calls, masks
from nearlight._block.calls import FILTER_PARAMETERS, PARAMETERS, Settings, Tensors
from nearlight._block.modes import has_dispatch_mode, without_modes
from nearlight._block.registration import define, plain_apply
from nearlight._memory import allocator
from nearlight._torch import torch

_OPTIONAL = ("grn_weight", "grn_bias", "layer_scale")
_INPUTS = ", ".join(
    [
        "Tensor x",
        *(f"Tensor{'?' * (name in _OPTIONAL)} {name}" for name in PARAMETERS),
        "Tensor? sample_scale",
    ]
)
_SETTINGS = (
    'ScalarType branch_dtype, str gelu, float norm_eps, float grn_eps, str precision="accurate", '
    'str layout="", str norm="layer", int dilation_h=1, int dilation_w=1, int padding_top=-1, '
    "int padding_left=-1, Tensor? pixel_tokens=None, bool saves_expanded=True"
)
# AOTInductor hands an operator another dtype than was exported (float64 for float32), so it goes by name.
_OTHER_SETTINGS = {
    "convnext_exported": _SETTINGS.replace("ScalarType", "str"),
    "convnext_backward": f'{_SETTINGS}, str wanted="all"',
}
_DTYPE_NAMES = {torch.float32: "float32", torch.bfloat16: "bfloat16", torch.float16: "float16"}
_DTYPES_BY_NAME = {name: dtype for dtype, name in _DTYPE_NAMES.items()}
_SAVED = "Tensor normalized, Tensor rstd, Tensor? expanded, Tensor? global_norm"
_INPUT_COUNT = len(PARAMETERS) + 2
_ARGUMENT_COUNT = _INPUT_COUNT + len(Settings._fields)
_GRN_WEIGHT = PARAMETERS.index("grn_weight")


def _plain_depthwise(x: torch.Tensor, weight: torch.Tensor, bias: Any, settings: Settings) -> Any:
    if (mask := settings.pixel_tokens) is not None:
        pixels = masks.pixels_of(mask, x.shape[2] * x.shape[3])
        pictures = masks.unpack(x.flatten(2).mT, pixels, *mask.shape[1:])
        pictures = _plain_depthwise(pictures, weight, bias, settings._replace(pixel_tokens=None))
        return masks.pack(pictures, pixels).mT.reshape(x.shape)
    dilation = settings.dilation_h, settings.dilation_w
    down, across = ((taps - 1) * step for taps, step in zip(weight.shape[2:], dilation, strict=True))
    top = down // 2 if settings.padding_top < 0 else settings.padding_top
    left = across // 2 if settings.padding_left < 0 else settings.padding_left
    if (2 * top, 2 * left) != (down, across):
        x, top, left = torch.nn.functional.pad(x, (left, across - left, top, down - top)), 0, 0
    return torch.nn.functional.conv2d(x, weight, bias, 1, (top, left), dilation, x.shape[1])


def _plain_norm(tokens: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, settings: Settings) -> Any:
    if settings.norm == "layer":
        return torch.nn.functional.layer_norm(tokens, weight.shape, weight, bias, settings.norm_eps)
    tokens = tokens.float()
    spread = (
        tokens.square().mean(-1, keepdim=True) if settings.norm == "rms" else tokens.var(-1, keepdim=True)
    )
    return tokens * (spread + settings.norm_eps).rsqrt() * weight + bias


def plain_block(
    x: torch.Tensor,
    parameters: Sequence[Any],
    scale: torch.Tensor | None,
    settings: Settings,
    filtered: torch.Tensor | None = None,
) -> torch.Tensor:
    """The same function from PyTorch's own operators, which can be differentiated any number of times.

    With `filtered`, the filter's result for some input, x is the difference from that input.
    """
    functional = torch.nn.functional
    wd, bd, wl, bl, w1, b1, gamma, beta, w2, b2, layer_scale = parameters
    reduced = settings.branch_dtype != torch.float32
    with torch.autocast(x.device.type, settings.branch_dtype if reduced else None, enabled=reduced):
        branch = _plain_depthwise(x, wd, bd if filtered is None else None, settings)
        branch = branch if filtered is None else branch + filtered
        branch = _plain_norm(branch.permute(0, 2, 3, 1), wl.flatten(), bl.flatten(), settings)
        branch = functional.linear(branch, w1.flatten(1), b1)
        branch = functional.gelu(branch, approximate="tanh" if settings.gelu == "tanh" else "none")
        if gamma is not None:
            norm = torch.linalg.vector_norm(branch, dim=(1, 2), keepdim=True, dtype=torch.float32)
            kappa = 1 + gamma.flatten() * norm / (norm.mean(-1, keepdim=True) + settings.grn_eps)
            branch = branch * kappa + beta.flatten()
        branch = functional.linear(branch, w2.flatten(1), b2)
    if layer_scale is not None:
        branch = branch * layer_scale.flatten()
    if scale is not None:
        branch = branch * scale.view(-1, 1, 1, 1)
    return torch.add(x, branch.permute(0, 3, 1, 2)).to(x.dtype)


def _plain_gradients(
    settings: Settings,
    tensors: Sequence[Any],
    grad_y: torch.Tensor,
    needed: Sequence[bool],
    *,
    keeps_x: bool,
    in_mode: bool,
) -> list[torch.Tensor | None]:
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), without_modes() if in_mode else contextlib.nullcontext():
        if not keeps_x:
            tensors[0].data.zero_()  # unseen by the version counter, which another backward pass checks
        # Fresh views, or a weight that also went into x would have that path counted twice.
        views: list[Any] = [None if t is None else t.view_as(t) for t in tensors[:_INPUT_COUNT]]
        parameters = [None if p is None else p.float() for p in views[1:-1]]
        # x̂ / r lacks LayerNorm's mean, which LayerNorm does not see.
        filtered = None if keeps_x else tensors[_INPUT_COUNT] / tensors[_INPUT_COUNT + 1].unsqueeze(1)
        y = plain_block(views[0], parameters, views[-1], settings, filtered)
    wanted = [view for view, is_needed in zip(views, needed, strict=True) if is_needed]
    gradients = iter(torch.autograd.grad(y, wanted, grad_y, create_graph=create_graph))
    return [next(gradients) if is_needed else None for is_needed in needed]


def is_watched() -> bool:
    """Whether a compiler or a dispatch mode must see the block as an operator."""
    return torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() > 0


def _in_format(image: torch.Tensor, form: torch.memory_format) -> torch.Tensor:
    """`contiguous` cannot do this to a batch of gradients."""
    if form == torch.contiguous_format:
        return image.contiguous()
    return image.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)


def is_plain_backward(grad_y: torch.Tensor) -> bool:
    """Whether the kernels may be called on it without the dispatcher, and need give no second derivative."""
    return (
        not (is_watched() or torch.is_grad_enabled())
        and type(grad_y) is torch.Tensor
        and torch._C._has_storage(grad_y)
    )


def wanted_of(needed: Sequence[bool]) -> str:
    """`needed` tells of x and the parameters."""
    if not any(needed[1:]):
        return "input"
    wanted = "all" if needed[0] else "parameters"
    return wanted if any(needed[1 : 1 + FILTER_PARAMETERS]) else f"{wanted} but filter"


class Way:
    """How a recorded call runs its passes. `inputs` are x, the parameters and the drop-path scale."""

    def __init__(self, keeps_x: bool, x_format: torch.memory_format, *, is_operator: bool = False) -> None:
        self.keeps_x, self.x_format, self.is_operator = keeps_x, x_format, is_operator

    def forward(self, settings: Settings, inputs: Sequence[Any]) -> Sequence[Any]:
        """y, and what is saved."""
        x, parameters, scale = inputs[0], inputs[1:-1], inputs[-1]
        if not is_watched():
            return calls.forward(x, parameters, scale, settings, save=True)
        *results, global_norm = torch.ops.nearlight.convnext_forward(*inputs, *settings)
        return *results, None if parameters[_GRN_WEIGHT] is None else global_norm

    def backward(
        self, settings: Settings, tensors: Sequence[Any], grad_y: torch.Tensor, needed: Sequence[bool]
    ) -> list[Any]:
        """`tensors` are the inputs, and then what was saved."""
        saved = tensors[_INPUT_COUNT:]
        direct = not self.is_operator and type(grad_y) is torch.Tensor and not torch.compiler.is_compiling()
        # A mode that came after the forward pass sees PyTorch's own backward operators.
        in_mode = direct and has_dispatch_mode()
        # The kernels give neither a differentiable result nor the drop-path scale's gradient.
        if in_mode or torch.is_grad_enabled() or needed[-1] or not saved:
            return _plain_gradients(settings, tensors, grad_y, needed, keeps_x=self.keeps_x, in_mode=in_mode)
        x, parameters, scale = tensors[0], tensors[1 : _INPUT_COUNT - 1], tensors[_INPUT_COUNT - 1]
        wanted, direct = wanted_of(needed), direct and is_plain_backward(grad_y)
        if not any(needed[1 : 1 + FILTER_PARAMETERS]):
            # The kernels then read only x's layout, so the compiler need not keep it.
            if not (direct and grad_y.is_contiguous(memory_format=self.x_format)):
                grad_y = _in_format(grad_y, self.x_format)
            x = grad_y
        if direct:
            gradients = calls.backward(grad_y, x, parameters, scale, saved, settings, wanted)
        else:
            gradients = torch.ops.nearlight.convnext_backward(
                grad_y, *saved, x, *parameters, scale, *settings, wanted
            )
        return [
            gradient if is_needed else None
            for gradient, is_needed in zip((*gradients, None), needed, strict=True)
        ]


def _settings(arguments: Sequence[Any]) -> Settings:
    dtype, *others = arguments[_INPUT_COUNT:_ARGUMENT_COUNT]
    return Settings(_DTYPES_BY_NAME.get(dtype, dtype), *others)


def _split(arguments: Sequence[Any]) -> tuple[torch.Tensor, Tensors, torch.Tensor | None, Settings]:
    calls.check_image("x", arguments[0])
    return arguments[0], arguments[1 : _INPUT_COUNT - 1], arguments[_INPUT_COUNT - 1], _settings(arguments)


def without_gaps(results: Sequence[Any]) -> tuple[torch.Tensor, ...]:
    """An operator cannot return None, so an empty tensor stands for it."""
    allocate = allocator(next(result for result in results if result is not None))
    return tuple([allocate((0,), (1,), torch.float32) if r is None else r for r in results])


def _run(arguments: Sequence[Any], *, save: bool) -> list[Any]:
    x, parameters, scale, settings = _split(arguments)
    return calls.forward(calls.readable(x), parameters, scale, settings, save=save)


def _inference(*arguments: Any) -> Any:
    return _run(arguments, save=False)[0]


def _fake_inference(*arguments: Any) -> Any:
    x, parameters, _, settings = _split(arguments)
    return calls.allocated(x, calls.forward_rooms(x, parameters, settings, save=False))[0]


def _forward(*arguments: Any) -> Any:
    return without_gaps(_run(arguments, save=True))


def _fake_forward(*arguments: Any) -> Any:
    x, parameters, _, settings = _split(arguments)
    return without_gaps(calls.allocated(x, calls.forward_rooms(x, parameters, settings, save=True)))


def _wanted(arguments: Sequence[Any]) -> Any:
    return arguments[-1] if len(arguments) > _ARGUMENT_COUNT else "all"


def _backward(grad_y: torch.Tensor, *arguments: Any) -> Any:
    calls.check_image("grad_y", grad_y)
    x, parameters, scale, settings = _split(arguments[4:])
    return without_gaps(
        calls.backward(grad_y, x, parameters, scale, arguments[:4], settings, _wanted(arguments[4:]))
    )


def _fake_backward(grad_y: torch.Tensor, *arguments: Any) -> Any:
    x, parameters, _, _ = _split(arguments[4:])
    rooms = calls.backward_rooms(x, calls.row_major(parameters), _wanted(arguments[4:]))
    return without_gaps(calls.allocated(x, rooms))


def _set_up_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    saved = list(output[1:]) if isinstance(output, tuple) else []
    ctx.mark_non_differentiable(*saved)
    ctx.set_materialize_grads(False)
    if saved and inputs[1 + _GRN_WEIGHT] is None:
        saved[-1] = None
    ctx.save_for_backward(*inputs[:_INPUT_COUNT], *saved)
    ctx.settings, ctx.way = _settings(inputs), Way(True, calls.nearest_format(inputs[0]), is_operator=True)


def _differentiate(ctx: Any, grad_y: torch.Tensor | None, *_: Any) -> tuple[Any, ...]:
    if grad_y is None:
        return (None,) * len(ctx.needs_input_grad)
    gradients = ctx.way.backward(ctx.settings, ctx.saved_tensors, grad_y, ctx.needs_input_grad[:_INPUT_COUNT])
    # The dispatcher leaves out a setting that is at its default.
    return (*gradients, *(None for _ in ctx.needs_input_grad[_INPUT_COUNT:]))


def _define(name: str, inputs: str, results: int, *parts: Any) -> None:
    returns = "Tensor" if results == 1 else f"({', '.join(['Tensor'] * results)})"
    define(f"{name}({inputs}, {_OTHER_SETTINGS.get(name, _SETTINGS)}) -> {returns}", *parts)


_define("convnext_inference", _INPUTS, 1, _inference, _fake_inference, _differentiate, _set_up_context)
_define("convnext_exported", _INPUTS, 1, _inference, _fake_inference, _differentiate, _set_up_context)
_define("convnext_forward", _INPUTS, 5, _forward, _fake_forward, _differentiate, _set_up_context)
_define(
    "convnext_backward", f"Tensor grad_y, {_SAVED}, {_INPUTS}", 1 + len(PARAMETERS), _backward, _fake_backward
)


class ConvNeXtBlock(torch.autograd.Function):
    """The operators without the dispatcher, whose round trips through Python cost host time.

    Where x is not kept, double backward reaches it through a second result: x less its own value.
    """

    @staticmethod
    def forward(ctx: Any, way: Way, settings: Settings, *inputs: Any) -> Any:
        y, *saved = way.forward(settings, inputs)
        ctx.way, ctx.settings = way, settings
        if way.keeps_x:
            ctx.save_for_backward(*inputs, *saved)
            return y
        x = inputs[0]
        difference = allocator(x)(tuple(x.shape), (0,) * x.dim(), x.dtype)  # whoever reads it zeroes it first
        ctx.save_for_backward(difference, *inputs[1:], *saved)
        ctx.set_materialize_grads(False)
        return y, difference

    @staticmethod
    def backward(ctx: Any, grad_y: torch.Tensor | None, grad_x: torch.Tensor | None = None) -> Any:
        gradients: list[Any] = [None] * _INPUT_COUNT
        if grad_y is not None:
            gradients = ctx.way.backward(ctx.settings, ctx.saved_tensors, grad_y, ctx.needs_input_grad[2:])
        if grad_x is not None:
            gradients[0] = grad_x if gradients[0] is None else grad_x + gradients[0]
        return None, None, *gradients


_apply_block = plain_apply(ConvNeXtBlock)


def record(way: Way, settings: Settings, x: torch.Tensor, parameters: Tensors, scale: Any) -> Any:
    """y, as a node of autograd's graph."""
    results = _apply_block(way, settings, x, *parameters, scale)
    return results if way.keeps_x else results[0]


def _dense(x: torch.Tensor) -> torch.Tensor:
    return x if calls.is_dense(x) else x.contiguous(memory_format=calls.nearest_format(x))


def exported_block(
    x: torch.Tensor, parameters: Tensors, scale: torch.Tensor | None, settings: Settings
) -> Any:
    """Programs are exported with gradients on and then served, so the operator saves nothing."""
    named = _DTYPE_NAMES[settings.branch_dtype], *settings[1:]
    return torch.ops.nearlight.convnext_exported(_dense(x), *parameters, scale, *named)


def _any_requires_grad(tensors: Tensors) -> bool:
    return any(tensor is not None and tensor.requires_grad for tensor in tensors)


def block(x: torch.Tensor, parameters: Tensors, scale: torch.Tensor | None, settings: Settings) -> Any:
    """The block's output, recorded by autograd if need be."""
    records = torch.is_grad_enabled()
    trains_filter = records and _any_requires_grad(parameters[:FILTER_PARAMETERS])
    trains = trains_filter or (records and _any_requires_grad((x, *parameters, scale)))
    # A copy of x is made out here, so that the backward pass needs no second one.
    if torch.compiler.is_compiling() or (not trains and is_watched()):
        if trains:
            return torch.ops.nearlight.convnext_forward(_dense(x), *parameters, scale, *settings)[0]
        return torch.ops.nearlight.convnext_inference(_dense(x), *parameters, scale, *settings)
    x = calls.readable(x)
    if not trains:
        return calls.forward(x, parameters, scale, settings, save=False)[0]
    return record(Way(trains_filter, calls.nearest_format(x)), settings, x, parameters, scale)
