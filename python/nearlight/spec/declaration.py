"""The decorator, and what it asks of a task."""

import inspect
import keyword
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from nearlight.spec.arguments import Argument, Scalar, f64, tensors_in

_TAKEN_NAMES = ("run", "get_inputs", "torch", "axes", "device", "regime", "Draw", "stored_as")
_FLOPS_DTYPES = ("bfloat16", "float8", "int8", "tf32", "float32", "float64")
_KEYS_OF_A_CASE = ("timed", "quick", "atol", "published")

Axes = Mapping[str, int]
Function = Callable[..., Any]


@dataclass(frozen=True)
class Spec:
    function: Function
    inputs: Mapping[str, Argument | Scalar]
    outputs: Mapping[str, Argument]
    updates: Mapping[str, Argument]
    timed: Sequence[Axes]
    small: Sequence[Axes]
    regimes: Sequence[str]
    bytes: str
    flops: str | None
    flops_dtype: str | None
    peers: Sequence[Function]
    also: Sequence[Function]
    compiles: bool
    check: Function | None
    measures: Mapping[str, float]
    harmless: Mapping[str, str]

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*arguments)

    @property
    def name(self) -> str:
        return self.function.__name__.replace("_", "-")

    @property
    def arguments(self) -> dict[str, Argument | Scalar]:
        return {**self.inputs, **self.updates}

    @property
    def results(self) -> dict[str, Argument]:
        return {**self.outputs, **self.updates}

    @property
    def precision(self) -> str:
        """The dtype that an honest kernel computes in."""
        return (
            "float64" if any(one.dtype == f64 for one in tensors_in(self.arguments).values()) else "float32"
        )

    @property
    def description(self) -> str:
        return " ".join(self._paragraphs()[0].split()).removesuffix(".")

    @property
    def promises(self) -> list[str]:
        return self._paragraphs()[1:]

    def _paragraphs(self) -> list[str]:
        return (inspect.getdoc(self.function) or "").split("\n\n")


def _check_names(spec: Spec) -> None:
    own = [*spec.inputs, *spec.outputs, *spec.updates]
    if twice := {name for name in own if own.count(name) > 1}:
        raise ValueError(
            f"{min(twice)} is both an input and an output; what changes in place goes in updates"
        )
    for name in (*own, *spec.small[0]):
        if not name.isidentifier() or keyword.iskeyword(name):
            raise ValueError(f"{name!r} is not a name in Python")
    others = [*spec.peers, *spec.also, *filter(None, [spec.check])]
    names = [function.__name__ for function in (spec.function, *others)]
    if taken := {*names, *own} & {*_TAKEN_NAMES, "<lambda>"} | set(names) & set(own):
        raise ValueError(f"the name {min(taken)} is taken, by an argument or by the task's folder")
    if (parameters := list(inspect.signature(spec.function).parameters)) != list(spec.arguments):
        raise ValueError(
            f"it takes ({', '.join(parameters)}), but its inputs are ({', '.join(spec.arguments)})"
        )


def _check_axes(spec: Spec) -> None:
    axes = set(spec.small[0])
    for case in (*spec.timed, *spec.small):
        if set(case) != axes:
            raise ValueError(f"every case must set the axes {', '.join(sorted(axes))}, unlike {dict(case)}")
        if not all(type(extent) is int and extent >= 0 for extent in case.values()):
            raise ValueError(f"an axis is a whole number from 0 on, unlike in {dict(case)}")
    if taken := axes & {*_TAKEN_NAMES, *_KEYS_OF_A_CASE, *tensors_in(spec.arguments)}:
        raise ValueError(f"the name {min(taken)} is taken, so an axis cannot have it")
    expressions = [
        spec.bytes,
        spec.flops or "",
        *(one for one in spec.inputs.values() if isinstance(one, str)),
    ]
    for tensor in tensors_in(spec.arguments | spec.results).values():
        expressions += tensor.extents
    if unknown := set(re.findall(r"[A-Za-z_]\w*", " ".join(expressions))) - axes:
        raise ValueError(f"no case sets the axis {min(unknown)}")


def _check_arguments(spec: Spec) -> None:
    for name, one in spec.inputs.items():
        if isinstance(one, Argument):
            if one.limit is not None or one.codes is not None or not one.compare:
                raise ValueError(f"{name} is an input, and only a result takes limit, codes or compare")
        elif not isinstance(one, str) and (type(one) not in (int, float) or not math.isfinite(one)):
            raise ValueError(f"{name} must be a tensor, a finite number or a string of axes, unlike {one!r}")
    for name, result in spec.results.items():
        if not isinstance(result, Argument):
            raise ValueError(f'{name} is a result, so it must be a tensor, such as f32("1")')
        if not result.compare and not spec.check:
            raise ValueError(f"nothing would judge {name}; with compare=False it needs a check")


def _check(spec: Spec) -> None:
    if not spec.description:
        raise ValueError("it needs a docstring, whose first paragraph describes the task")
    if not (spec.results and spec.small):
        raise ValueError("it needs an output and a small case")
    _check_names(spec)
    _check_arguments(spec)
    _check_axes(spec)
    for name, argument in tensors_in(spec.arguments).items():
        if not argument.draw:
            raise ValueError(f'{name} is {argument.dtype.name}, so it needs a draw, such as "integers(N)"')
    if spec.flops_dtype not in (None, *_FLOPS_DTYPES):
        raise ValueError(f"flops_dtype is one of {', '.join(_FLOPS_DTYPES)}, unlike {spec.flops_dtype!r}")
    if bool(spec.check) != bool(spec.measures):
        raise ValueError("a check and its measures go together")


def task(
    *,
    inputs: Mapping[str, Argument | Scalar],
    outputs: Mapping[str, Argument] = {},
    updates: Mapping[str, Argument] = {},
    timed: Sequence[Axes],
    small: Sequence[Axes],
    regimes: str = "small large shifted zeros",
    bytes: str | None = None,
    flops: str | None = None,
    flops_dtype: str | None = None,
    peers: Sequence[Function] = (),
    also: Sequence[Function] = (),
    compiles: bool = True,
    check: Function | None = None,
    measures: Mapping[str, float] = {},
    harmless: Mapping[str, str] = {},
) -> Callable[[Function], Spec]:
    """Makes a task of a function in PyTorch. docs/specs.md describes each key."""

    def declare(function: Function) -> Spec:
        moved = [one for side in (inputs, outputs, updates, updates) for one in tensors_in(side).values()]
        spec = Spec(
            function=function,
            inputs=inputs,
            outputs=outputs,
            updates=updates,
            timed=timed,
            small=small,
            regimes=regimes.split(),
            bytes=bytes or " + ".join(tensor.bytes for tensor in moved),
            flops=flops,
            flops_dtype=flops_dtype,
            peers=peers,
            also=also,
            compiles=compiles,
            check=check,
            measures=measures,
            harmless=harmless,
        )
        try:
            _check(spec)
        except ValueError as error:
            raise ValueError(f"{function.__name__}: {error}") from None
        return spec

    return declare
