"""The callee for KernelBench's and GPU MODE's problems, in every role.

A draw is the tensors among the arguments, and a last one that holds a pickle of everything else.
"""

import ast
import contextlib
import json
import random
from pathlib import Path
from typing import Any, cast

import torch

from nearlight_child import description, inputs, journal, packing, tensors
from nearlight_child.callee import Callee, Message
from nearlight_child.gpu_mode import GpuMode
from nearlight_child.kernelbench import KernelBench
from nearlight_child.modules import import_file
from nearlight_child.problems import Function, Problem
from nearlight_child.running_statistics import RunningStatistics

_FORMATS: dict[str, type[KernelBench] | type[GpuMode]] = {"KernelBench": KernelBench, "GPU MODE": GpuMode}
_LONGEST_OBJECTION = 1000
_FEWEST_VALUES = 16  # a few may well round to zero
_WIDE = (torch.float16, torch.bfloat16, torch.float64, torch.complex64, torch.complex128)
_REST = "the arguments that are no tensors"


def _is_blank(results: list[torch.Tensor], expected: list[torch.Tensor]) -> bool:
    """A tolerance above the values passes zeros, and a check for errors that are too large passes NaN."""

    def count(values: list[torch.Tensor]) -> int:
        # Narrow floats and unsigned integers lack the operators.
        usable = (value if value.dtype in _WIDE else value.float() for value in values)
        return sum(int(value.nan_to_num().count_nonzero()) for value in usable)

    # PyTorch can do nothing with the values of a packed type.
    if any("_x2" in str(value.dtype) for value in results + expected):
        return False
    return count(results) == 0 and count(expected) >= _FEWEST_VALUES


class ForeignCallee(Callee):
    def __init__(self, setup: Message) -> None:
        super().__init__(setup)
        self._surroundings = contextlib.ExitStack()
        self._nesting: Any = None  # of the results
        self._objection = ""
        self._statistics: RunningStatistics | None = None

    def _load_function(self, file: Path) -> Function:
        root, problem_file = self._setup["root"], Path(self._setup["problem"])
        is_solution = file != problem_file
        if not is_solution:
            journal.keep(root)
        self._problem: Problem = _FORMATS[self._setup["format"]](problem_file)
        if "describes" in self._setup:
            return self._judge
        self._surroundings.enter_context(self._problem.surroundings(self._device))
        if not is_solution:
            return self._judge if "check" in self._setup else self._problem.reference(self._device)
        journal.keep(root)  # only now, since the problem's files are not among the solution's sources
        module = import_file(file, Path(root), self._problem.shared_names())
        return self._problem.solution(module, self._device)

    def describe(self, _: Message) -> Message:
        return description.describe(self._problem, self._device)

    def begin(self, request: Message) -> Message:
        self._case = request | json.loads(request["workload"])
        self._flops = 0  # the description has them
        return {}

    def draw(self, request: Message) -> Message:
        self._kept, self._returned = [], None
        seeds = random.Random(int(request["seed"]))
        inputs.seed_from(seeds)
        arguments = self._problem.draw(self._case["arguments"], seeds, self._device)
        nesting = ast.literal_eval(self._case["returns"])
        whole = (list(arguments.values()), nesting, self._problem.statistics)
        found, rest = packing.take_apart(whole, self._device)
        names = [spec["name"] for spec in self._case["drawn"]]
        if len(found) != len(names):
            raise ValueError(f"one draw has {len(names)} tensors, and another {len(found)}")
        self._kept = [tensors.plain(tensor, self._device) for tensor in found]
        self._kept.append(packing.as_tensor(rest, self._device))
        return {"tensors": list(map(tensors.describe, [*names, _REST], self._kept))}

    def bind(self, request: Message) -> Message:
        super().bind(request)
        given = self._arguments
        count = [spec["name"] for spec in request["inputs"]].index(_REST)
        rest = packing.as_bytes(given[count])
        self._arguments, self._nesting, statistics = packing.put_together(given[:count], rest)
        if statistics:
            model = cast("torch.nn.Module", self._function)
            self._statistics = self._statistics or RunningStatistics(model, statistics, self._device)
            self._statistics.reset()
        if "check" in self._setup:
            # The solution's results follow, and then as many of the reference's.
            self._arguments = [self._arguments, given[count + 1 :]]
        self._problem.before_call()
        return {}

    def _judge(self, arguments: list[Any], results: list[torch.Tensor]) -> torch.Tensor:
        half = len(results) // 2
        try:
            self._objection = self._problem.objection(arguments, packing.nested(results, self._nesting))
        except Exception as error:
            pairs = zip(results[:half], results[half:], strict=True)
            if all(given.dtype == wanted.dtype for given, wanted in pairs):
                raise
            cause = str(error).partition("\n")[0]
            self._objection = f"it cannot take a result of another dtype than the reference's: {cause}"
        if not self._objection and _is_blank(results[:half], results[half:]):
            self._objection = "it passes results that are all zeros or NaN, but the reference's are not"
        return torch.tensor(float(bool(self._objection)), dtype=torch.float64, device=self._device)

    def _results(self) -> list[Any]:
        if "check" in self._setup:
            return [self._returned]
        results = packing.unnested(self._returned, self._nesting)
        return [*results, self._statistics.in_a_row()] if self._statistics else results

    def collect(self, request: Message) -> Message:
        """The kernels that gather the statistics must not be taken for the solution's late work."""
        return super().collect(request) | ({"copied": True} if self._statistics else {})

    def leave(self) -> None:
        self._surroundings.close()
        super().leave()

    def review(self, _: Message) -> Message:
        """A reference may well draw numbers, for weights that it replaces or from a fixed seed."""
        return {"objection": self._objection[:_LONGEST_OBJECTION]}
