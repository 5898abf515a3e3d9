"""What convnext_training.py measures."""

from dataclasses import dataclass

MODES = ("eager", "compiled", "patched", "patched+compiled")
AS_IS_MODES = ("compiled+as-is", "patched+compiled+as-is")  # Inductor leaves every tensor's layout as it is


@dataclass(frozen=True)
class Case:
    """A timm model, or without `model` one ConvNeXt V2 block."""

    name: str
    group: str
    batch: int
    side: int
    model: str = ""
    channels: int = 3
    autocast: bool = True
    half_input: bool = False
    trains: bool = True
    tf32: bool = False  # PyTorch may multiply float32 in TF32, and so patched blocks run `fast`


def _block(group: str, channels: int, side: int, batch: int = 128) -> Case:
    autocast = group not in ("fp32", "tf32")
    name = f"{channels}x{side}x{side}" + ("" if group in ("tiny", "base", "widths") else f"-{group}")
    # Under autocast a model's residual stream is float32 in the first stage, and 16-bit after it.
    return Case(
        name,
        group,
        batch,
        side,
        channels=channels,
        autocast=autocast,
        half_input=autocast and side < 56,
        trains=group != "inference",
        tf32=group == "tf32",
    )


CASES = (
    *(Case(model, "models", 128, 224, model) for model in ("convnextv2_tiny", "convnextv2_base")),
    *(_block("tiny", 96 << stage, 56 >> stage) for stage in range(4)),
    *(_block("base", 128 << stage, 56 >> stage) for stage in range(4)),
    _block("widths", 40, 56),
    _block("widths", 2816, 7),
    *(
        _block(group, channels, side, batch)
        for group, batch in (("batch32", 32), ("inference", 128), ("fp32", 128), ("tf32", 128))
        for channels, side in ((128, 56), (512, 14))
    ),
    Case("toy-model", "toy", 2, 32, "convnextv2_atto", autocast=False),
    Case("toy-block", "toy", 2, 8, channels=16, autocast=False),
)


def select(word: str) -> list[Case]:
    """The cases that a name, a group, "blocks" or "all" stands for."""
    if word in ("all", "blocks"):
        return [case for case in CASES if case.group != "toy" and (word == "all" or not case.model)]
    return [case for case in CASES if word in (case.name, case.group)]
