"""The stem and the downsampling layer as PyTorch operators, with fake kernels and autograd.

x is not saved. Double backward reaches it through the patches and rstd, which are differentiable results.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

from nearlight._block.modes import has_dispatch_mode, without_modes
from nearlight._block.operators import is_watched, without_gaps
from nearlight._block.registration import define, plain_apply
from nearlight._downsampling import calls
from nearlight._downsampling.calls import Parameters, Saved, Settings, Wanted
from nearlight._torch import torch

Tensor = torch.Tensor

_PARAMETERS = "Tensor conv_weight, Tensor? conv_bias, Tensor norm_weight, Tensor? norm_bias"
_SETTINGS = (
    "bool is_stem, ScalarType product_dtype, ScalarType y_dtype, float eps, str layout, bool trains=True"
)
_SAVED = "Tensor patches, Tensor rstd, Tensor? convolved, Tensor? mean"
_WANTED = (
    "SymInt height, SymInt width, ScalarType x_dtype, bool grad_x, bool grad_conv_weight, "
    "bool grad_conv_bias=True"
)
_RESULTS = "(Tensor, Tensor, Tensor, Tensor, Tensor)"
_INPUT_COUNT = 1 + len(Parameters._fields)


def _plain_rows(patches: Tensor, parameters: Sequence[Any], settings: Settings) -> Any:
    """y from PyTorch's own operators, which can be differentiated any number of times."""
    floats: list[Any] = [None if p is None else p.float() for p in parameters]
    weight, bias, gamma, beta = floats
    matrix = weight.permute(0, 2, 3, 1).flatten(1)

    def affine(xhat: Tensor) -> Any:
        return xhat * gamma if beta is None else xhat * gamma + beta

    if not settings.is_stem:
        return torch.nn.functional.linear(
            affine(patches.unflatten(1, (-1, len(gamma)))).flatten(1), matrix, bias
        )
    convolved = torch.nn.functional.linear(patches, matrix, bias)
    centred = convolved - convolved.mean(1, keepdim=True)  # `layer_norm` has a wrong third derivative
    return affine(centred * (centred.square().mean(1, keepdim=True) + settings.eps).rsqrt())


def _through_norm(grad: Tensor, grad_rstd: Tensor | None, saved: Saved, channels: int) -> Tensor:
    """The gradient of x, as patches, from those of x̂ and rstd."""
    xhat, g, rstd = (
        saved.patches.float().reshape(-1, channels),
        grad.reshape(-1, channels),
        saved.rstd[:, None],
    )
    along = (g * xhat).mean(1, keepdim=True)
    if grad_rstd is not None:
        along = along + grad_rstd[:, None] * rstd / channels
    return (rstd * (g - g.mean(1, keepdim=True) - xhat * along)).view(grad.shape)


def _plain_gradients(
    ctx: Any, grads: Sequence[Any], saved: Saved, parameters: Parameters, wanted: Wanted, *, in_mode: bool
) -> list[Any]:
    grad_y, grad_patches, grad_rstd = grads
    gradients: list[Any] = [None] * _INPUT_COUNT
    if grad_y is not None:
        create_graph, needed = (
            torch.is_grad_enabled(),
            [i for i in range(_INPUT_COUNT) if ctx.needs_input_grad[i]],
        )
        with torch.enable_grad(), without_modes() if in_mode else contextlib.nullcontext():
            # Fresh views, or a parameter's path through the patches would be counted twice.
            views: list[Any] = [
                None if t is None else t.view_as(t) for t in (saved.patches.float(), *parameters)
            ]
            rows = _plain_rows(views[0], views[1:], ctx.settings)
        found = torch.autograd.grad(
            rows, [views[i] for i in needed], calls.as_rows(grad_y).float(), create_graph=create_graph
        )
        for index, gradient in zip(needed, found, strict=True):
            gradients[index] = gradient
    if wanted.grad_x:
        _, channels, patch, _ = parameters.conv_weight.shape
        grad = torch.zeros_like(saved.patches, dtype=torch.float32) if grad_y is None else gradients[0]
        grad = grad if grad_patches is None else grad + grad_patches
        if not ctx.settings.is_stem:
            grad = _through_norm(grad, grad_rstd, saved, channels)
        h, w = wanted.height // patch, wanted.width // patch
        gradients[0] = calls.image_of(grad, (len(grad) // (h * w), h, w), patch, wanted)
    return gradients


def _gradients(ctx: Any, grads: Sequence[Any], *, direct: bool) -> tuple[Any, ...]:
    tensors, needed, grad_y = ctx.saved_tensors, ctx.needs_input_grad, grads[0]
    saved, parameters = Saved(*tensors[:4]), Parameters(*tensors[4:])
    wanted = Wanted._make(
        (*ctx.image, needed[0], needed[1], needed[1] or (parameters.conv_bias is not None and needed[2]))
    )
    direct = direct and type(grad_y) is Tensor and not torch.compiler.is_compiling()
    # A mode that came after the forward pass sees PyTorch's own backward operators.
    in_mode = direct and has_dispatch_mode()
    if in_mode or torch.is_grad_enabled() or grad_y is None or grads[1] is not None or grads[2] is not None:
        with torch._C._DisableAutocast():
            gradients = _plain_gradients(ctx, grads[:3], saved, parameters, wanted, in_mode=in_mode)
    elif direct and torch._C._has_storage(grad_y) and not is_watched():
        gradients = calls.backward(grad_y, saved, parameters, wanted)
    else:
        gradients = torch.ops.nearlight.downsampling_backward(grad_y, *saved, *parameters, *wanted)
    return tuple(gradients[index] if is_needed else None for index, is_needed in enumerate(needed))


def _remember(
    ctx: Any, x: Tensor, parameters: Sequence[Any], settings: Settings, results: Sequence[Any]
) -> None:
    if not settings.trains:
        raise ValueError("downsampling: trains must be True where autograd records the call")
    patches, rstd, convolved, mean = results[1:]
    if settings.is_stem:
        ctx.mark_non_differentiable(rstd, convolved, mean)
        ctx.save_for_backward(patches, rstd, convolved, mean, *parameters)
    else:
        ctx.save_for_backward(patches, rstd, None, None, *parameters)
    ctx.set_materialize_grads(False)
    ctx.settings, ctx.image = settings, (x.shape[2], x.shape[3], x.dtype)


def _split(arguments: Sequence[Any]) -> tuple[Tensor, Parameters, Settings]:
    return arguments[0], Parameters(*arguments[1:_INPUT_COUNT]), Settings(*arguments[_INPUT_COUNT:])


def _forward(*arguments: Any) -> Any:
    y, saved = calls.forward(*_split(arguments))
    return without_gaps((y, *saved))


def _fake_forward(*arguments: Any) -> Any:
    x, parameters, settings = _split(arguments)
    y, saved = calls.forward_results(x, parameters.conv_weight, settings)
    return without_gaps((calls.laid_out(y, settings.layout), *saved))


def _filled(grad_y: Tensor, gradients: Sequence[Any]) -> tuple[Tensor, ...]:
    return without_gaps((grad_y, *gradients))[1:]


def _backward(grad_y: Tensor, *rest: Any) -> Any:
    return _filled(
        grad_y, calls.backward(grad_y, Saved(*rest[:4]), Parameters(*rest[4:8]), Wanted(*rest[8:]))
    )


def _fake_backward(grad_y: Tensor, *rest: Any) -> Any:
    return _filled(grad_y, calls.backward_results(grad_y, Parameters(*rest[4:8]), Wanted(*rest[8:])))


define(
    f"downsampling_forward(Tensor x, {_PARAMETERS}, {_SETTINGS}) -> {_RESULTS}",
    _forward,
    _fake_forward,
    lambda ctx, *grads: _gradients(ctx, grads, direct=False),
    lambda ctx, inputs, output: _remember(ctx, *_split(inputs), output),
)
define(
    f"downsampling_backward(Tensor grad_y, {_SAVED}, {_PARAMETERS}, {_WANTED}) -> {_RESULTS}",
    _backward,
    _fake_backward,
)


class Downsampling(torch.autograd.Function):
    """The operators without the dispatcher, whose round trips through Python cost host time."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *rest: Any) -> Any:
        *parameters, settings = rest
        y, saved = calls.forward(x, Parameters(*parameters), settings)
        _remember(ctx, x, parameters, settings, (y, *saved))
        return y, *saved

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return _gradients(ctx, grads, direct=True)


_apply_layer = plain_apply(Downsampling)


def layer(x: Tensor, parameters: Sequence[Any], settings: Settings) -> Any:
    """The layer's output, recorded by autograd if need be."""
    if is_watched():
        return torch.ops.nearlight.downsampling_forward(x, *parameters, *settings)[0]
    if settings.trains:
        return _apply_layer(x, *parameters, settings)[0]
    return calls.forward(x, Parameters(*parameters), settings)[0]
