"""The calls in which the block's own code is the quicker.

The kernels rewrite both weights in each pass, which pays only if enough tokens share the cost. The limits
come from `benchmarks/convnext_uses.py sweep`.
"""

from nearlight._block import calls
from nearlight._block.precision import float32_precision
from nearlight._block.recipe import Recipe
from nearlight._torch import torch

FEW_TOKENS = "is so wide that it is quicker that way for so few tokens"
_WIDE, _VERY_WIDE = 1024, 1536  # channels
_FEW_EXACT_TOKENS = 512
_COMPILER_TELLS_STATIC_SIZES = torch.__version__ >= "2.8"


def _fewest_tokens(recipe: Recipe, x: torch.Tensor) -> int:
    if not x.is_cuda:
        return _FEW_EXACT_TOKENS
    # Autocast copies the weights too.
    if torch.is_autocast_enabled("cuda") or calls.forces_gpu_variant():
        return 0
    if x.dtype != torch.float32:
        # Inference reads 16-bit weights as they are.
        return 2 * recipe.channels if recipe.channels > _VERY_WIDE and torch.is_grad_enabled() else 0
    if float32_precision(runs_on_cudnn=len(recipe.convolutions) == 3) == "accurate":
        return _FEW_EXACT_TOKENS
    return recipe.channels if recipe.channels > _VERY_WIDE else 0


def has_too_few_tokens(recipe: Recipe, x: torch.Tensor) -> bool:
    """It comes before all other checks, whose time the block's own code should not have to bear."""
    if recipe.channels <= _WIDE:
        return False
    too_few = x.numel() < recipe.channels * _fewest_tokens(recipe, x)
    if not torch.compiler.is_compiling():
        return too_few
    # A guard would split the range of a dynamic size.
    return _COMPILER_TELLS_STATIC_SIZES and torch.fx.experimental.symbolic_shapes.statically_known_true(
        too_few
    )
