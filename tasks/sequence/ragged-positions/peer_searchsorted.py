import torch
from torch import Tensor


def run(offsets: Tensor, total: int) -> tuple[Tensor, Tensor]:
    tokens = torch.arange(total, dtype=torch.int32, device=offsets.device)
    # Inductor would ignore where a slice of the offsets starts.
    sequences = torch.searchsorted(offsets, tokens, right=True, out_int32=True) - 1
    return sequences, tokens - offsets.index_select(0, sequences)
