"""A built task's contract and code, on PyTorch's tensors."""

import ctypes
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nearlight import _arrays, _library

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


class _Context(ctypes.Structure):
    _fields_ = (
        ("struct_bytes", ctypes.c_size_t),
        ("stream", ctypes.c_void_p),
        ("workspace", ctypes.c_void_p),
        ("workspace_bytes", ctypes.c_size_t),
        ("message", ctypes.c_char_p),
        ("message_bytes", ctypes.c_size_t),
        ("seed", ctypes.c_uint64),
        ("for_timing", ctypes.c_int32),
    )


@dataclass(frozen=True)
class Case:
    label: str
    axes: dict[str, int]
    timed: bool


def _evaluate(expression: int | str, axes: dict[str, int]) -> int:
    # The contracts are Nearlight's own.
    return int(eval(str(expression).replace("/", "//"), {"__builtins__": {}}, axes))


class Task:
    def __init__(self, name: str) -> None:
        self.name = name
        self.folder: Path = next((_library.library_path().parent / "nearlight" / "tasks").glob(f"*/{name}"))
        contract = tomllib.loads((self.folder / "task.toml").read_text(encoding="utf-8"))
        self._kernel: dict[str, Any] = contract["metadata"]["kernel"]
        self.is_exact: bool = self._kernel["gate"]["kind"] == "exact"
        self.cases = [self._case(entry) for entry in self._kernel["cases"]]

    def _case(self, entry: dict[str, Any]) -> Case:
        own = {name: value for name, value in entry.items() if name not in ("timed", "quick")}
        axes: dict[str, int] = {}
        for name, expression in (own | self._kernel.get("axes", {})).items():
            axes[name] = _evaluate(expression, axes)
        return Case(" ".join(f"{name}={axes[name]}" for name in own), axes, entry.get("timed", True))

    def credited_bytes(self, case: Case) -> int:
        return _evaluate(self._kernel["bytes"], case.axes)

    def draw(self, case: Case, device: torch.device) -> tuple[list[Tensor], list[Tensor]]:
        """The inputs, with a scalar as a tensor on the CPU, and the outputs as a solution finds them."""

        def make(spec: dict[str, Any]) -> Tensor:
            if "value" in spec:
                return torch.tensor(_evaluate(spec["value"], case.axes))
            shape = [_evaluate(extent, case.axes) for extent in spec["shape"]]
            return torch.ones(shape, dtype=getattr(torch, spec["dtype"]), device=device)

        inputs, outputs = ([make(spec) for spec in self._kernel[key]] for key in ("inputs", "outputs"))
        in_place = [
            made for made, spec in zip(outputs, self._kernel["outputs"], strict=True) if "in_place" in spec
        ]
        self.bind(["inputs"], [], inputs + in_place, device)()
        return inputs, outputs

    def bind(
        self, roles: Sequence[str], inputs: Sequence[Tensor], outputs: Sequence[Tensor], device: torch.device
    ) -> Callable[[], Sequence[Tensor]]:
        """The first of these roles that the task has for the device, as a function that returns `outputs`."""
        files = [
            self.folder / f"{role}{ending}" for role in roles for ending in (f".{device.type}.so", ".so")
        ]
        module = ctypes.CDLL(str(next(file for file in files if file.exists())))
        held = [
            [_arrays.take("bind", "tensor", tensor).dltensor() for tensor in side]
            for side in (inputs, outputs)
        ]
        size = ctypes.sizeof(_library.DLTensor)
        message = ctypes.create_string_buffer(1024)
        stream = torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else None
        context = _Context(
            ctypes.sizeof(_Context), stream, None, 0, ctypes.addressof(message), len(message), 1, 1
        )
        arguments: list[Any] = []
        for side in held:
            arguments += [b"".join(bytes(tensor)[:size] for tensor in side), ctypes.c_size_t(len(side))]

        def call(function: Any, *more: Any) -> None:
            if function(*arguments, ctypes.byref(context), *more) != 0:
                raise RuntimeError(f"{self.name}: {message.value.decode(errors='replace')}")

        needed = ctypes.c_size_t()
        if hasattr(module, "nearlight_task_workspace"):
            call(module.nearlight_task_workspace, ctypes.byref(needed))
        workspace = torch.empty(needed.value, dtype=torch.uint8, device=device)
        context.workspace, context.workspace_bytes = workspace.data_ptr(), needed.value

        def run(_kept_alive: object = (held, inputs, workspace)) -> Sequence[Tensor]:
            call(module.nearlight_task_run)
            return outputs

        return run
