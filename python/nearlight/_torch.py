"""PyTorch's tensors, as the library wants them. Shapes are left to the library to check."""

import enum
import math
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from nearlight._library import ALIGNMENT

try:
    import torch as torch
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModuleNotFoundError(
        "this part of Nearlight needs PyTorch 2.4 or later: pip install torch", name="torch"
    ) from error

Description = tuple[torch.Size, tuple[int, ...], torch.dtype, torch.device, bool]
"""A tensor's shape, strides, dtype and device, and whether it is a lazily negated view."""


class Need(enum.Enum):
    """What the library asks of an argument's memory."""

    ANY_STRIDES = enum.auto()
    ROW_MAJOR = enum.auto()
    ALIGNED_ROW_MAJOR = enum.auto()
    IMAGE = enum.auto()  # [B, C, H, W], dense in NCHW or NHWC order, aligned
    CHANNELS_LAST_IMAGE = enum.auto()  # the same, of shape [B, H, W, C]
    FIRST_ROW = enum.auto()  # row-major, but only the first run along the last axis is read


_ALIGNED = (Need.ALIGNED_ROW_MAJOR, Need.IMAGE, Need.CHANNELS_LAST_IMAGE)


@dataclass(frozen=True, slots=True)
class Placement:
    """How an argument is shown to the library."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    device: torch.device
    alignment: int
    copy: bool
    first_row_only: bool

    def apply(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor itself if it will do, or else a copy of what is read."""
        if not self.copy and tensor.data_ptr() % self.alignment == 0:
            return tensor
        if tensor.numel() == 0:
            return tensor
        tensor = tensor.detach()
        if self.first_row_only:
            return tensor[(0,) * (tensor.ndim - 1)].clone(memory_format=torch.contiguous_format)
        copy = torch.empty_strided(self.shape, self.strides, dtype=tensor.dtype, device=self.device)
        # Writing each element of a broadcast view once keeps the strides that the library was promised.
        once = tuple(slice(None) if stride else slice(1) for stride in self.strides)
        copy[once].copy_(tensor[once])
        return copy


def row_major_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(max(extent, 1) for extent in shape[axis + 1 :]) for axis in range(len(shape)))


def image_strides(shape: Sequence[int], *, channels_last: bool) -> tuple[int, ...]:
    """The strides of a dense image of shape [B, C, H, W]."""
    if not channels_last:
        return row_major_strides(shape)
    b, c, h, w = shape
    sample, row, column, channel = row_major_strides((b, h, w, c))
    return (sample, channel, row, column)


def _accepted_strides(need: Need, shape: Sequence[int]) -> list[tuple[int, ...]]:
    accepted = [row_major_strides(shape)]
    if need is Need.IMAGE and len(shape) == 4:
        accepted.append(image_strides(shape, channels_last=True))
    if need is Need.CHANNELS_LAST_IMAGE and len(shape) == 4:
        b, h, w, c = shape
        sample, channel, row, column = row_major_strides((b, c, h, w))
        accepted.append((sample, row, column, channel))
    return accepted


def _choose_strides(need: Need, shape: Sequence[int], given: tuple[int, ...]) -> tuple[tuple[int, ...], bool]:
    """The strides to show the library, and whether that takes a copy."""
    if need is Need.ANY_STRIDES:
        return given, False
    accepted = _accepted_strides(need, shape)
    if need is Need.FIRST_ROW:
        return accepted[0], given[-1:] != (1,)
    for strides in accepted:
        if all(extent == 1 or a == b for extent, a, b in zip(shape, given, strides, strict=True)):
            return strides, False
    # Of the two layouts, take the one whose innermost axis is the tensor's own.
    return (accepted[-1] if len(accepted) > 1 and given[accepted[-1].index(1)] == 1 else accepted[0]), True


def place(
    operation: str, needs: Mapping[str, Need], descriptions: Sequence[Description]
) -> tuple[Placement, ...]:
    """Checks that the arguments are float32 and on the first one's device, and decides how to pass each."""
    leader, leader_device = next(iter(needs)), descriptions[0][3]
    placements = []
    for (name, need), (shape, given, dtype, device, negated) in zip(needs.items(), descriptions, strict=True):
        if dtype != torch.float32:
            raise TypeError(
                f"{operation}: {name} must be float32, but is {str(dtype).removeprefix('torch.')}"
            )
        if device.type not in ("cpu", "cuda"):
            raise ValueError(f"{operation}: {name} must be on the CPU or a CUDA device, but is on {device}")
        if device != leader_device:
            raise ValueError(
                f"{operation}: {name} must be on {leader_device} like {leader}, but is on {device}"
            )
        strides, copy = _choose_strides(need, shape, given)
        alignment = ALIGNMENT if need in _ALIGNED and device.type == "cuda" else dtype.itemsize
        placements.append(
            Placement(tuple(shape), strides, device, alignment, copy or negated, need is Need.FIRST_ROW)
        )
    return tuple(placements)


def describe(
    operation: str, names: Iterable[str], tensors: Sequence[torch.Tensor]
) -> tuple[Description, ...]:
    for name, tensor in zip(names, tensors, strict=True):
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"{operation}: {name} must be a torch.Tensor, but is {type(tensor).__name__}")
        if tensor.layout is not torch.strided or tensor.is_nested:
            raise TypeError(f"{operation}: {name} must be a dense tensor, not a sparse or nested one")
    return tuple([(t.shape, t.stride(), t.dtype, t.device, t.is_neg()) for t in tensors])


def real_number(operation: str, name: str, value: object) -> float:
    if isinstance(value, (float, numbers.Real)):
        return float(value)
    if isinstance(value, torch.Tensor) and value.numel() == 1 and not value.is_complex():
        return float(value)
    raise TypeError(f"{operation}: {name} must be a real number, but is {type(value).__name__}")


def _public_current_stream(index: int) -> int:
    return int(torch.cuda.current_stream(index).cuda_stream)


# The private function builds no Stream object, which saves microseconds.
current_stream: Callable[[int], int] = getattr(torch._C, "_cuda_getCurrentRawStream", _public_current_stream)
