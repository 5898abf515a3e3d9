"""Sums across streams, ranks and channels."""

import functools

import torch
from torch import Tensor

from nearlight.spec import bf16, f32, task


@task(
    inputs={
        "streams": bf16("N S D"),
        "mixing": f32("N S S", "uniform(0, 0.5)"),
        "branch": bf16("N D"),
        "spread": f32("N S", "uniform(0, 2)"),
    },
    outputs={"new_streams": bf16("N S D")},
    timed=[{"N": 8192, "S": 4, "D": 2560}, {"N": 8, "S": 4, "D": 2560}],  # mHC's 27B model
    small=[{"N": 131, "S": 4, "D": 24}, {"N": 5, "S": 3, "D": 1031}, {"N": 3, "S": 4, "D": 67}],
)
def hyper_connection_mix(streams: Tensor, mixing: Tensor, branch: Tensor, spread: Tensor) -> Tensor:
    """Mix each token's residual streams by its own small matrix, and spread a layer's output over them."""
    return (mixing[..., None] * streams[:, None]).sum(2) + spread[..., None] * branch[:, None]


def sylvester(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Element (i, j) is −1 where i & j has an odd number of bits, and else 1."""
    signs = torch.ones(1, 1, dtype=dtype, device=device)
    while len(signs) < size:
        signs = torch.cat([torch.cat([signs, signs], 1), torch.cat([signs, -signs], 1)])
    return signs


@functools.cache
def kronecker_factors(size: int, device: torch.device) -> tuple[Tensor, Tensor]:
    inner = min(size, 128)
    return sylvester(size // inner, torch.float32, device), sylvester(
        inner, torch.float32, device
    ) * size**-0.5


def by_factors(x: Tensor) -> Tensor:
    outer, inner = kronecker_factors(x.shape[1], x.device)
    y = x.float().view(len(x), len(outer), len(inner)) @ inner
    return (outer @ y if len(outer) > 1 else y).flatten(1)


def scipy_hadamard(x: Tensor) -> Tensor:
    from scipy.linalg import hadamard

    return x @ torch.from_numpy(hadamard(x.shape[1])).float() / x.shape[1] ** 0.5


@task(
    inputs={"x": bf16("N D")},
    outputs={"y": bf16("N D")},
    # QuaRot on Llama 2 7B, in prefill and decoding; the heads of DeepSeek-V3.2's indexer
    timed=[{"N": 16384, "D": 4096}, {"N": 8, "D": 4096}, {"N": 524288, "D": 128}],
    small=[{"N": 1031, "D": 8}, {"N": 67, "D": 512}],
    regimes="small large zeros",
    peers=[by_factors],
    also=[scipy_hadamard],
    compiles=False,
)
def hadamard_transform(x: Tensor) -> Tensor:
    """Take the orthonormal Walsh-Hadamard transform of each row.

    D is a power of two. The matrix need not be formed: log₂ D rounds of sums and differences do the same.
    """
    size = x.shape[1]
    return x @ sylvester(size, x.dtype, x.device) * size**-0.5


def torch_sum(shards: Tensor) -> Tensor:
    return shards.sum(0)


@task(
    inputs={"shards": bf16("R N")},
    outputs={"total": bf16("N")},
    # Llama 3 70B's activations on eight ranks, in prefill and decoding; on two
    timed=[{"R": 8, "N": 4096 * 8192}, {"R": 8, "N": 8 * 8192}, {"R": 2, "N": 4096 * 8192}],
    small=[{"R": 8, "N": 4099}, {"R": 3, "N": 20008}],
    peers=[torch_sum],
)
def shard_sum(shards: Tensor) -> Tensor:
    """Add the buffers of several ranks: the local part of an all-reduce."""
    return shards.sum(0)
