"""The calls in which the block's own code is the quicker.

The kernels rewrite both weights in each pass. That pays only if enough tokens share the cost, or if autocast
would have copied the weights anyway.
"""

from nearlight._block import calls
from nearlight._block.recipe import Recipe
from nearlight._torch import torch

FEW_TOKENS = "is so wide that it is quicker that way for so few tokens"
_WIDE_CHANNELS = 1536
_EXPAND_WEIGHT = calls.PARAMETERS.index("expand_weight")


def has_too_few_tokens(recipe: Recipe | str, x: torch.Tensor) -> bool:
    """It comes before all other checks, whose time the block's own code should not have to bear."""
    if isinstance(recipe, str) or recipe.channels < _WIDE_CHANNELS or x.is_nested:
        return False
    if x.is_cuda:
        serves_16_bits = x.dtype != torch.float32 and not torch.is_grad_enabled()
        if serves_16_bits or torch.is_autocast_enabled("cuda") or calls.forces_gpu_variant():
            return False
    place = recipe.parameters[_EXPAND_WEIGHT]
    assert place is not None
    return 4 * x.numel() < recipe.channels * place[2][0]
