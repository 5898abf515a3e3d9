import torch
import torch.nn.functional as F
from torch import Tensor


def run(experts: Tensor, expert_count: int, blocks: Tensor, block_experts: Tensor, starts: Tensor) -> None:
    size, device = blocks.shape[1], experts.device
    narrow = torch.uint8 if expert_count <= 256 else torch.int16
    chosen, order = experts.flatten().to(narrow).sort(stable=True)
    ends = torch.searchsorted(chosen, torch.arange(expert_count, device=device).to(narrow), right=True)
    unpadded = F.pad(ends, (1, 0))
    padded = F.pad(((unpadded.diff() + size - 1) // size * size).cumsum(0), (1, 0))
    places = torch.arange(len(order), device=device) + (padded - unpadded).index_select(0, chosen.int())
    blocks.view(-1).fill_(len(order)).index_copy_(0, places, order.int())
    owners = torch.searchsorted(padded, torch.arange(0, blocks.numel(), size, device=device), right=True) - 1
    block_experts.copy_(owners.masked_fill(owners == expert_count, -1))
    starts.copy_(padded)
