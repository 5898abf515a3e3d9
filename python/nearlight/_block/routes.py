"""The short way for a call that is like the block's last one, where the host's time would bound the step."""

from collections.abc import Hashable, Sequence
from typing import Any

from nearlight._block import calls, operators
from nearlight._block.calls import Room, Settings, Tensors
from nearlight._block.checkpoints import saves_plainly
from nearlight._block.layouts import as_given, as_image
from nearlight._block.log import Ran
from nearlight._library import native
from nearlight._memory import channels_last_strides
from nearlight._torch import torch

_core: Any = torch._C
_KEPT_AXES = {"bchw": (0, 1, 2, 3), "bcw": (0, 1, 3), "bwc": (0, 3, 1)}


def key_of(x: torch.Tensor, parameters: list[Any], *others: Hashable) -> Hashable:
    """All but the tensors' values that decides how a call runs, or None if it must take the long way."""
    is_recorded = torch.is_grad_enabled()
    if _core._len_torch_dispatch_stack() or (is_recorded and not saves_plainly()):
        return None
    tensors = native().fingerprint(x, parameters)
    return tensors and (tensors, is_recorded, _core._get_cudnn_enabled(), calls.gpu_variant(), others)


def _without_height(room: Room | None, axes: str) -> Any:
    if room is None:
        return None
    shape, strides, dtype = room
    kept = _KEPT_AXES[axes]
    return tuple([shape[axis] for axis in kept]), tuple([strides[axis] for axis in kept]), dtype


def _is_dense(room: Any) -> bool:
    (_, c, h, w), strides, _ = room
    return any(
        all(extent == 1 or a == b for extent, a, b in zip(room[0], strides, dense, strict=True))
        for dense in (channels_last_strides(room[0]), (c * h * w, h * w, w, 1))
    )


class Route(operators.Way):
    """It knows the settings and the room that each pass needs, and holds no tensor.

    The native module reads a sequence as an image, so autograd records no views of one.
    """

    def __init__(
        self,
        key: Hashable,
        ran: Ran,
        image: torch.Tensor,
        parameters: Tensors,
        settings: Settings,
        axes: str,
        scaled_dtype: torch.dtype,
    ) -> None:
        """A sequence and its filter come as images; `axes` are those of the calls to come."""
        needed = [tensor is not None and tensor.requires_grad for tensor in (image, *parameters)]
        super().__init__(any(needed[1 : 1 + calls.FILTER_PARAMETERS]), calls.nearest_format(image))
        self.key, self.ran, self.axes = key, ran, axes
        self.x_dtype, self.scaled_dtype = image.dtype, scaled_dtype
        self.settings = settings._replace(pixel_tokens=None)
        self.trains = torch.is_grad_enabled() and any(needed)
        self.rooms = calls.forward_rooms(image, parameters, settings, save=self.trains)
        self.is_open = image.numel() > 0 and _is_dense(self.rooms[0]) and calls.is_readable(image)
        self.rooms[0] = y = _without_height(self.rooms[0], axes)
        if not self.trains:
            return
        self.wanted = operators.wanted_of(needed)
        self.gradient_rooms = calls.backward_rooms(image, calls.row_major(parameters), self.wanted)
        self.gradient_rooms[0] = _without_height(self.gradient_rooms[0], axes)
        self.has_short_filter = len(axes) == 3 and settings.pixel_tokens is None
        if self.has_short_filter:
            self.gradient_rooms[1] = _without_height(self.gradient_rooms[1], "bcw")
        x_strides = tuple([image.stride(axis) for axis in _KEPT_AXES[axes]])
        self.gradient_strides = (x_strides, y[1]) if self.keeps_x else (x_strides,)

    def run(self, x: torch.Tensor, parameters: Tensors, scale: Any, pixel_tokens: torch.Tensor | None) -> Any:
        settings = (
            self.settings if pixel_tokens is None else self.settings._replace(pixel_tokens=pixel_tokens)
        )
        if x.dtype != self.x_dtype:
            x = x.to(self.x_dtype)
        if self.trains:
            return operators.record(self, settings, x, parameters, scale)
        return self.forward(settings, (x, *parameters, scale))[0]

    def forward(self, settings: Settings, inputs: Sequence[Any]) -> Sequence[Any]:
        x = inputs[0]
        results = calls.allocated(x, self.rooms)
        native().convnext_forward(
            x, inputs[1:-1], inputs[-1], results[0], results[1:], self.axes, settings, calls.gpu_variant()
        )
        return results

    def backward(
        self, settings: Settings, tensors: Sequence[Any], grad_y: torch.Tensor, needed: Sequence[bool]
    ) -> list[Any]:
        if not (
            operators.is_plain_backward(grad_y)
            and grad_y.stride() in self.gradient_strides
            and calls.is_aligned(grad_y)
        ):
            return self._long_backward(settings, list(tensors), grad_y, needed)
        results, at_scale = calls.allocated(grad_y, self.gradient_rooms), 1 + len(calls.PARAMETERS)
        native().convnext_backward(
            grad_y,
            tensors[0] if self.keeps_x else grad_y,
            tensors[1:at_scale],
            tensors[at_scale],
            tensors[at_scale + 1 :],
            results[0],
            None if self.wanted == "input" else results[1:],
            self.axes,
            settings,
            calls.gpu_variant(),
        )
        return [*results, None]

    def _long_backward(
        self, settings: Settings, tensors: list[Any], grad_y: torch.Tensor, needed: Sequence[bool]
    ) -> list[Any]:
        if len(self.axes) == 4:
            return super().backward(settings, tensors, grad_y, needed)
        with torch.enable_grad():  # PyTorch's own operators differentiate with respect to these
            tensors[0] = as_image(tensors[0], self.axes)
            tensors[1] = tensors[1].unsqueeze(2) if self.has_short_filter else tensors[1]
        gradients = super().backward(settings, tensors, as_image(grad_y, self.axes), needed)
        if needed[0]:
            gradients[0] = as_given(gradients[0], self.axes)
        if needed[1] and self.has_short_filter:
            gradients[1] = gradients[1].squeeze(2)
        return gradients
