"""Softmaxes, and other ways to make distributions of scores."""

import torch
import torch.nn.functional as F
from torch import Tensor

from nearlight.spec import bf16, f32, i32, task

ROWS = [{"N": 131, "D": 24}, {"N": 9, "D": 1031}, {"N": 3, "D": 8200}]
SCORES = [{"N": 512, "D": 128256}, {"N": 16384, "D": 4096}]  # Llama 3's logits; attention scores


@task(
    inputs={"x": f32("N D")},
    outputs={"y": f32("N D")},
    timed=[*SCORES, {"N": 8, "D": 128256}],  # and decoding
    small=ROWS,
    regimes="small large shifted negative",  # not zeros: equal terms add up their rounding errors
)
def softmax(x: Tensor) -> Tensor:
    """Take the softmax of each row."""
    return x.softmax(-1)


def torch_softmax_backward(dy: Tensor, y: Tensor) -> Tensor:
    return torch.ops.aten._softmax_backward_data(dy, y, -1, y.dtype)


@task(
    inputs={"dy": bf16("N D"), "y": bf16("N D", "gaussian().softmax(-1)")},
    outputs={"dx": bf16("N D")},
    timed=SCORES,
    small=[{"N": 521, "D": 24}, {"N": 37, "D": 1031}, {"N": 5, "D": 8200}],
    regimes="small large zeros",
    also=[torch_softmax_backward],
)
def softmax_backward(dy: Tensor, y: Tensor) -> Tensor:
    """Give a softmax's gradient, from its result."""
    return y * (dy - (dy * y).sum(-1, keepdim=True))


def attention_weights(scores: Tensor, lengths: Tensor, scale: float) -> Tensor:
    """Attention to the rows of an identity matrix gives its own weights."""
    identity = torch.eye(scores.shape[-1])
    weights = [
        F.scaled_dot_product_attention(
            one, identity[None, :length], identity[None, :length], is_causal=True, scale=scale
        )
        for one, length in zip(scores, lengths.tolist(), strict=True)
    ]
    return torch.stack(weights)


@task(
    inputs={
        "scores": bf16("B H T T", "normal().mul(8)"),
        "lengths": i32("B", "integers(T - T//2).add(T//2 + 1)"),
        "scale": 0.125,
    },
    outputs={"probabilities": bf16("B H T T")},
    timed=[{"B": 8, "H": 12, "T": 1024}, {"B": 1, "H": 32, "T": 2048}],  # GPT-2, GPT-3 6.7B
    small=[{"B": 5, "H": 7, "T": 23}, {"B": 1, "H": 3, "T": 131}],
    regimes="small large shifted negative lowest highest",
    bytes="2*B*H*T*T * 3/8 + 2*B*H*T*T + 4*B",  # at least 3/8 of the scores are seen
    also=[attention_weights],
)
def masked_softmax(scores: Tensor, lengths: Tensor, scale: float) -> Tensor:
    """Scale attention scores, hide the future and the padding, and take the softmax.

    Each length is over T/2 and at most T. It hides keys only, and a hidden key's probability is zero.
    """
    at = torch.arange(scores.shape[-1], device=scores.device)
    is_hidden = (at > at[:, None]) | (at >= lengths[:, None, None, None])
    return (scores * scale).masked_fill(is_hidden, -torch.inf).softmax(-1)


def by_bisection(x: Tensor) -> Tensor:
    x = x.double() - x.amax(-1, keepdim=True)
    threshold = torch.full_like(x[:, :1], -1)
    for halvings in range(1, 45):
        higher = threshold + 0.5**halvings
        threshold = higher.where((x - higher).relu().sum(-1, keepdim=True) >= 1, threshold)
    return (x - threshold).relu()


@task(
    inputs={"x": f32("N D")},
    outputs={"y": f32("N D")},
    # attention scores; a translation model's vocabulary, in training and decoding
    timed=[{"N": 65536, "D": 512}, {"N": 1024, "D": 32000}, {"N": 8, "D": 32000}],
    small=ROWS,
    regimes="small large huge shifted zeros",
    also=[by_bisection],
)
def sparsemax(x: Tensor) -> Tensor:
    """Project each row onto the simplex: subtract the threshold above which its excess sums to one."""
    x = x - x.amax(-1, keepdim=True)
    sums = x.sort(descending=True).values.cumsum(-1)
    counts = torch.arange(1, x.shape[1] + 1, device=x.device)
    return (x - ((sums - 1) / counts).amax(-1, keepdim=True)).relu()


@task(
    inputs={"logits": f32("N S S"), "rounds": 20, "eps": 1e-6},
    outputs={"mixing": f32("N S S")},
    timed=[{"N": 262144, "S": 4}, {"N": 64, "S": 4}],  # mHC's four streams, in training and decoding
    small=[{"N": 331, "S": 4}, {"N": 37, "S": 7}],
)
def sinkhorn(logits: Tensor, rounds: int, eps: float) -> Tensor:
    """Make many tiny matrices nearly doubly stochastic, by normalizing their rows and columns in turn.

    The rounds need not converge, so their number and order matter.
    """
    mixing = logits.softmax(2) + eps
    for axis in [1, *[2, 1] * (rounds - 1)]:
        mixing = mixing / (mixing.sum(axis, keepdim=True) + eps)
    return mixing
