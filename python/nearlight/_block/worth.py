"""The calls in which the block's own code is the quicker.

The kernels rewrite both weights in each pass, which pays only if enough tokens share the cost. With LoRA they
also form both weights' whole gradients, two products more than its own code has. The limits come from
`benchmarks/convnext_uses.py sweep`.
"""

from typing import Any

from nearlight._block import calls
from nearlight._block.lora import is_lora_class
from nearlight._block.precision import float32_precision
from nearlight._block.recipe import Recipe, path_in
from nearlight._torch import torch

FEW_TOKENS = "is so wide that it is quicker that way for so few tokens"
WIDE_ADAPTER = "is so wide that it is quicker that way with a LoRA adapter"
ONLY_PRODUCTS = "is so wide that it is as quick that way on the CPU"
_GRN_WEIGHT = calls.PARAMETERS.index("grn_weight")
_WIDE, _VERY_WIDE = 1024, 1536  # channels
_WIDE_FOR_ADAPTERS_ON_CPU = 192
_FEW_EXACT_TOKENS = 512
_COMPILER_TELLS_STATIC_SIZES = torch.__version__ >= "2.8"


def _has_adapter(block: Any, recipe: Recipe) -> bool:
    for index in recipe.linear_layers:
        layer = block
        for name in path_in(recipe.layers, index).split("."):
            layer = None if layer is None else layer._modules.get(name)
        kind = type(layer)
        if is_lora_class(kind) and not (layer.merged or layer.disable_adapters):
            return True
    return False


def _fewest_tokens_on_cpu(block: Any, recipe: Recipe) -> int | str:
    if _has_adapter(block, recipe):
        return WIDE_ADAPTER
    if recipe.channels <= _WIDE:
        return 0
    return ONLY_PRODUCTS if recipe.parameters[_GRN_WEIGHT] is None else _FEW_EXACT_TOKENS


def _fewest_tokens_on_gpu(block: Any, recipe: Recipe, x: torch.Tensor) -> int | str:
    if calls.gpu_variant():
        return 0
    channels, has_adapter, trains = recipe.channels, _has_adapter(block, recipe), torch.is_grad_enabled()
    if torch.is_autocast_enabled("cuda"):  # which copies the weights too
        return WIDE_ADAPTER if has_adapter and channels > _VERY_WIDE else 0
    is_float = x.dtype == torch.float32
    has_wide_adapter = has_adapter and (channels > _VERY_WIDE or not is_float)
    # Inference on tokens that lie in rows reads the weights as they are.
    if (
        not (trains or has_wide_adapter)
        and x.dim() == len(recipe.axes)
        and x.stride(recipe.axes.index("c")) == 1
    ):
        return 0
    if is_float and float32_precision(runs_on_cudnn=len(recipe.convolutions) == 3) == "accurate":
        return _FEW_EXACT_TOKENS
    if has_wide_adapter or (has_adapter and trains):
        return WIDE_ADAPTER
    return 0 if channels <= _VERY_WIDE else channels if is_float else 2 * channels


def why_slower(block: Any, recipe: Recipe, x: torch.Tensor) -> str:
    """Empty where the kernels pay. It comes before all other checks, which the block's own code is spared."""
    on_gpu = x.is_cuda
    if recipe.channels <= (_WIDE if on_gpu else _WIDE_FOR_ADAPTERS_ON_CPU):
        return ""
    fewest = _fewest_tokens_on_gpu(block, recipe, x) if on_gpu else _fewest_tokens_on_cpu(block, recipe)
    if isinstance(fewest, str):  # no number is enough
        return fewest
    too_few = x.numel() < recipe.channels * fewest
    if torch.compiler.is_compiling():  # a guard would split the range of a dynamic size
        too_few = (
            _COMPILER_TELLS_STATIC_SIZES
            and torch.fx.experimental.symbolic_shapes.statically_known_true(too_few)
        )
    return FEW_TOKENS if too_few else ""
