"""A task's own inputs and its reference's results, to compare with other libraries."""

import runpy
from types import SimpleNamespace

import pytest
import torch
from task_command import INSTALLED

# Relative errors. The first is for a library that computes in float32, or a result that is stored in it.
SINGLE, DOUBLE = 2e-6, 1e-12


def from_transformers(module):
    # The tests call inner functions, which earlier releases lack or name otherwise.
    pytest.importorskip("transformers", minversion="5.27")
    return pytest.importorskip(f"transformers.{module}")


def modeling(name):
    return from_transformers(f"models.{name}.modeling_{name}")


def widened(value):
    if not isinstance(value, torch.Tensor):
        return value
    if value.dtype in (torch.float4_e2m1fn_x2, torch.float8_e8m0fnu):  # a task's function sees their bytes
        value = value.view(torch.uint8)
    return value.to(torch.float64 if value.is_floating_point() else value.dtype, copy=True)


def draws(task, without=()):
    """For each small case and regime: the inputs by name, with floats in float64, and the results."""
    (folder,) = INSTALLED.glob(f"*/{task}")
    contract = pytest.importorskip("tomllib").loads((folder / "task.toml").read_text(encoding="utf-8"))
    kernel, reference = contract["metadata"]["kernel"], runpy.run_path(folder / "reference.py")
    small = [case for case in kernel["cases"] if not case.get("timed", True)]
    regimes = ["", *(regime for regime in kernel.get("regimes", []) if regime not in without)]
    assert small
    for axes in small:
        scalars = {one["name"]: one["value"] for one in kernel["inputs"] if "value" in one}
        scalars = {
            name: eval(value.replace("/", "//"), dict(axes)) if isinstance(value, str) else value
            for name, value in scalars.items()
        }
        for regime in regimes:
            torch.manual_seed(0)
            inputs = reference["get_inputs"](axes, torch.device("cpu"), regime) | scalars
            given = SimpleNamespace(**{name: widened(value) for name, value in inputs.items()})
            yield given, reference["run"](**inputs)


def assert_agrees(result, library, limit):
    assert result.shape == library.shape
    error, size = (result.double() - library.double()).norm().item(), library.double().norm().item()
    assert error <= limit * size
