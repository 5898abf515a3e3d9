"""SOL-ExecBench problems, with their own signatures, on PyTorch tensors."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

from nearlight import _library
from nearlight._torch import (
    Description,
    Need,
    Placement,
    current_stream,
    describe,
    image_strides,
    place,
    real_number,
    row_major_strides,
    torch,
)
from nearlight._uncompiled import uncompiled

__all__ = ["ConvNextV2Gradients", "convnextv2_backward"]

_OPERATION = "convnextv2_backward"
_NEEDS = {
    "grad_output": Need.IMAGE,
    "residual": Need.IMAGE,
    "x_dwconv": Need.ANY_STRIDES,
    "x_nhwc": Need.ANY_STRIDES,
    "mean": Need.ANY_STRIDES,
    "var": Need.ROW_MAJOR,
    "x_normalized": Need.CHANNELS_LAST_IMAGE,
    "x_ln": Need.ANY_STRIDES,
    "x_expanded": Need.ALIGNED_ROW_MAJOR,
    "x_gelu": Need.FIRST_ROW,
    "global_features": Need.ROW_MAJOR,
    "gf_mean": Need.ANY_STRIDES,
    "norm_features": Need.ANY_STRIDES,
    "x_grn_scaled": Need.FIRST_ROW,
    "x_grn": Need.FIRST_ROW,
    "dwconv_weight": Need.ROW_MAJOR,
    "layernorm_weight": Need.ROW_MAJOR,
    "pwconv1_weight": Need.ROW_MAJOR,
    "grn_weight": Need.ROW_MAJOR,
    "pwconv2_weight": Need.ROW_MAJOR,
    "drop_mask": Need.ROW_MAJOR,
}


class ConvNextV2Gradients(NamedTuple):
    """The 11 results of `convnextv2_backward`, in the problem's order."""

    grad_x: torch.Tensor
    grad_dwconv_weight: torch.Tensor
    grad_dwconv_bias: torch.Tensor
    grad_layernorm_weight: torch.Tensor
    grad_layernorm_bias: torch.Tensor
    grad_pwconv1_weight: torch.Tensor
    grad_pwconv1_bias: torch.Tensor
    grad_grn_weight: torch.Tensor
    grad_grn_bias: torch.Tensor
    grad_pwconv2_weight: torch.Tensor
    grad_pwconv2_bias: torch.Tensor


@dataclass(frozen=True, slots=True)
class _Plan:
    """All that follows from the arguments' shapes, strides and device, whatever their addresses."""

    device: torch.device
    placements: tuple[Placement, ...]
    copies: bool
    inputs: _library.TensorArray
    gradients: _library.TensorArray
    options: _library.Options
    workspace_bytes: int


def _gradient_geometry(inputs: tuple[Placement, ...]) -> list[_library.Geometry]:
    named = dict(zip(_NEEDS, inputs, strict=True))
    image, weight = named["grad_output"].shape, named["pwconv1_weight"].shape
    # The library refuses wrong ranks before it looks at the gradients.
    b, c, h, w = image if len(image) == 4 else (0, 0, 0, 0)
    k = weight[0] if weight else 0
    channels_last = named["residual"].strides == image_strides((b, c, h, w), channels_last=True)
    shapes = [(c, 1, 7, 7), (c,), (c,), (c,), (k, c), (k,), (1, 1, 1, k), (1, 1, 1, k), (c, k), (c,)]
    return [
        ((b, c, h, w), image_strides((b, c, h, w), channels_last=channels_last)),
        *((shape, row_major_strides(shape)) for shape in shapes),
    ]


@functools.lru_cache(maxsize=256)
def _plan(descriptions: tuple[Description, ...], precision: str, cpu_threads: int) -> _Plan:
    options = _library.make_options(_OPERATION, precision, cpu_threads)
    placements = place(_OPERATION, _NEEDS, descriptions)
    device = placements[0].device
    cuda_index = device.index if device.type == "cuda" else None
    inputs = _library.TensorArray([(placed.shape, placed.strides) for placed in placements], cuda_index)
    gradients = _library.TensorArray(_gradient_geometry(placements), cuda_index)
    workspace_bytes = _library.sol_convnextv2_backward_workspace_bytes(inputs, gradients, options)
    copies = any(placed.copy for placed in placements)
    return _Plan(device, placements, copies, inputs, gradients, options, workspace_bytes)


@uncompiled
def convnextv2_backward(
    grad_output: torch.Tensor,
    residual: torch.Tensor,
    x_dwconv: torch.Tensor,
    x_nhwc: torch.Tensor,
    mean: torch.Tensor,
    var: torch.Tensor,
    x_normalized: torch.Tensor,
    x_ln: torch.Tensor,
    x_expanded: torch.Tensor,
    x_gelu: torch.Tensor,
    global_features: torch.Tensor,
    gf_mean: torch.Tensor,
    norm_features: torch.Tensor,
    x_grn_scaled: torch.Tensor,
    x_grn: torch.Tensor,
    dwconv_weight: torch.Tensor,
    layernorm_weight: torch.Tensor,
    pwconv1_weight: torch.Tensor,
    grn_weight: torch.Tensor,
    pwconv2_weight: torch.Tensor,
    drop_mask: torch.Tensor,
    drop_path_prob: float,
    eps: float,
    *,
    precision: str = "accurate",
) -> ConvNextV2Gradients:
    """SOL-ExecBench L2/036: the backward pass of a ConvNeXt V2 block, from its saved activations.

    It follows that problem's reference, whose GRN step is not the true gradient, so do not train with it.
    Tensors are float32, all on the CPU or all on one GPU, with any strides. On a GPU the call runs on
    PyTorch's current stream, does not wait, and can be captured in a CUDA graph. Autograd does not record it.

    With `precision="accurate"` every result is within 1e-5 of float64 in relative L2 norm. `"fast"` allows
    7e-4, where that saves time. PyTorch's own TF32 setting plays no part.

    `x_dwconv`, `x_nhwc`, `mean`, `gf_mean` and `norm_features` follow from the others and are not read. Of
    `x_ln`, `x_gelu`, `x_grn_scaled` and `x_grn` only the first token is read, for the forward pass's biases.

    Raises TypeError or ValueError, naming the argument, for a wrong type, dtype, shape, device or value.
    """
    tensors = [
        grad_output,
        residual,
        x_dwconv,
        x_nhwc,
        mean,
        var,
        x_normalized,
        x_ln,
        x_expanded,
        x_gelu,
        global_features,
        gf_mean,
        norm_features,
        x_grn_scaled,
        x_grn,
        dwconv_weight,
        layernorm_weight,
        pwconv1_weight,
        grn_weight,
        pwconv2_weight,
        drop_mask,
    ]
    descriptions = describe(_OPERATION, _NEEDS, tensors)
    if not isinstance(precision, str):
        raise TypeError(f"{_OPERATION}: precision must be a str, but is {type(precision).__name__}")
    probability = real_number(_OPERATION, "drop_path_prob", drop_path_prob)
    epsilon = real_number(_OPERATION, "eps", eps)
    on_gpu = grad_output.is_cuda
    plan = _plan(descriptions, precision, 0 if on_gpu else torch.get_num_threads())

    addresses = [tensor.data_ptr() for tensor in tensors]
    if plan.copies or not _library.all_aligned(addresses):
        tensors = [placed.apply(tensor) for placed, tensor in zip(plan.placements, tensors, strict=True)]
        addresses = [tensor.data_ptr() for tensor in tensors]

    device = plan.device
    gradients = [
        torch.empty_strided(shape, strides, dtype=torch.float32, device=device)
        for shape, strides in plan.gradients.geometry
    ]
    # The allocator reuses this and any copies only in stream order, so they may be dropped on return.
    workspace = torch.empty(plan.workspace_bytes, dtype=torch.uint8, device=device)
    context = _library.Context(
        current_stream(device.index) if on_gpu else None, workspace.data_ptr(), plan.workspace_bytes
    )
    _library.check(
        _library.load().nearlight_sol_convnextv2_backward(
            plan.inputs.at(addresses),
            probability,
            epsilon,
            plan.gradients.at([gradient.data_ptr() for gradient in gradients]),
            plan.options,
            context,
        )
    )
    return ConvNextV2Gradients._make(gradients)
