import torch
from torch import Tensor


def run(padded: Tensor, offsets: Tensor, total: int) -> Tensor:
    rows = torch.arange(total, dtype=torch.int32, device=offsets.device)
    # Inductor would ignore where a slice of the offsets starts.
    owners = torch.searchsorted(offsets, rows, right=True, out_int32=True) - 1
    positions = rows - offsets.index_select(0, owners)
    return padded.flatten(0, 1).index_select(0, positions.add(owners, alpha=padded.shape[1]))
