"""Draws a case's inputs. For a SOL-ExecBench problem, a random input's values depend on its name."""

import math
import os
import pickle
import random
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from nearlight_child.tensors import Spec, dtype_of, laid_out, plain, scalar_of

_NORM = r"(norm|.*_norm|.*norm\d*)"
_MATRIX = r"(weight|.*_(weights?|projs?|weight_matrix))\d*"
_POSITIVE = r"(.*_)?((r?std|var)\d*|variance)|variance\d+"
_MASKS = ("x_mask", "text_mask", "aspect_ratio_mask", "drop_mask", "attention_mask")
_SAYS_BINARY = ("binary", "{0, 1}", "0 or 1", "1.0 for valid", "0.0 for masked")
_DECAYS = {"A": (-1.0, -0.001), "A_log": (-5.0, -1.0), "A_cumsum": (-0.1, 0.0), "g": (-5.0, 0.0)}
_PROBABILITIES = ("attn_weights", "attention_weights", "routing_weights")


def _float_by_name(name: str, about: str, empty: torch.Tensor) -> torch.Tensor:
    """`about` is the input's description in lower case. The first rule that fits holds."""
    square = empty.dim() >= 2 and empty.shape[-1] == empty.shape[-2]
    if re.fullmatch(_NORM + "_weight", name):
        return empty.fill_(1)
    if re.fullmatch(_NORM + "_bias", name):
        return empty.zero_()
    says_causal = "attention mask" in about and "causal" in about
    if square and (name in ("attention_mask", "causal_mask") or says_causal):
        return empty.fill_(torch.finfo(empty.dtype).min).triu_(1)
    if name in _MASKS or (name.endswith("_mask") and any(word in about for word in _SAYS_BINARY)):
        return empty.random_(2)
    if turn := re.fullmatch(r"(cos|sin)(?:_cached)?|rope_(cos|sin)", name):
        angles = torch.randn_like(empty, dtype=torch.float32).clamp_(-math.pi, math.pi)
        return empty.copy_(angles.cos() if "cos" in turn.groups() else angles.sin())
    if re.fullmatch(_POSITIVE, name):
        return empty.normal_().abs_().add_(0.1)
    if name in _DECAYS:
        empty.uniform_(*_DECAYS[name])
        return empty.cumsum(-1) if name == "A_cumsum" else empty
    if name in _PROBABILITIES or ("softmax" in about and "output" in about):
        return empty.copy_(torch.randn_like(empty, dtype=torch.float32).softmax(-1))
    if empty.dim() >= 2 and re.fullmatch(_MATRIX, name):
        return empty.normal_().div_(math.sqrt(max(empty.shape[-1], 1)))
    return empty.normal_()


def _packed_float4(shape: list[int], device: torch.device) -> torch.Tensor:
    """Gaussian values in E2M1, two to a byte, of which there are half as many as the shape says."""
    values = torch.randn(shape, device=device)
    steps = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0], device=device)
    codes = (torch.bucketize(values.abs(), steps) + 8 * (values < 0)).to(torch.uint8)
    return codes[..., ::2] + 16 * codes[..., 1::2]


def _random(
    name: str, about: str, shape: list[int], dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    if "float4" in str(dtype):
        return _packed_float4(shape, device).view(dtype)
    if "float8" in str(dtype):
        return torch.randn(shape, device=device).clamp_(-2, 2).to(dtype)
    empty = torch.empty(shape, dtype=dtype, device=device)
    if dtype.is_floating_point:
        return _float_by_name(name, about, empty)
    if dtype.is_complex:
        return empty.normal_()
    bounds = {torch.bool: (0, 2), torch.int8: (-128, 128), torch.uint8: (0, 256)}
    return empty.random_(*bounds.get(dtype, (-1024, 1024)))


def _find_blob(path: Path, problem: Path) -> Path:
    """The published paths begin with folders that a user's copy may lack."""
    roots = [problem, Path(os.environ.get("FLASHINFER_TRACE_DIR", ".")), Path.cwd(), *problem.parents]
    for start in range(len(path.parts)):
        for root in roots:
            if (file := root.joinpath(*path.parts[start:])).is_file():
                return file
    raise FileNotFoundError(f"{path} is not under the problem's folder, this one or FLASHINFER_TRACE_DIR")


def _stored(spec: Spec, source: dict[str, str], problem: Path) -> torch.Tensor:
    from safetensors import safe_open

    blob = _find_blob(Path(source["path"]), problem)
    sys.audit("open", blob, "r", os.O_RDONLY)  # safetensors opens it unseen, and a verdict depends on it
    with safe_open(blob, "pt") as file:
        tensor: torch.Tensor = file.get_tensor(source["tensor_key"])
    if list(tensor.shape) != spec["shape"] or tensor.dtype != dtype_of(spec):
        found = f"{tensor.dtype} {list(tensor.shape)}"
        raise ValueError(
            f"{spec['name']}: expected {spec['dtype']} {spec['shape']}, but the file has {found}"
        )
    return tensor


def _made(name: str, custom: dict[str, Any]) -> Any:
    if name not in custom:
        raise ValueError(f"the function that makes the inputs gave no '{name}'")
    return custom[name]


def seed_from(seeds: random.Random) -> None:
    random.seed(seeds.getrandbits(64))
    # torch.manual_seed takes a hundred times as long, for the sake of other kinds of device.
    seed = seeds.getrandbits(63)
    torch.default_generator.manual_seed(seed)
    torch.cuda.manual_seed_all(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seeds.getrandbits(32))


def random_state(device: torch.device) -> bytes:
    """Of the generators that code draws from unless it brings its own."""
    states: list[Any] = [random.getstate(), torch.get_rng_state().tolist()]
    if device.type == "cuda":
        states.append(torch.cuda.get_rng_state(device).tolist())
    if numpy := sys.modules.get("numpy"):
        states.append(numpy.random.get_state())
    return pickle.dumps(states)


def in_regime(maker: Callable[..., Any] | None, regime: str) -> Callable[..., Any]:
    if maker is None:
        raise TypeError("task.toml lists regimes, so the reference needs get_inputs(axes, device, regime)")
    return lambda axes, device: maker(axes, device, regime)


def draw_for_problem(
    case: dict[str, Any], definition: dict[str, Any], maker: Callable[..., Any] | None, device: torch.device
) -> list[Any]:
    sources = case["workload"]["inputs"]
    scalars = {name: source["value"] for name, source in sources.items() if source["type"] == "scalar"}
    custom = maker(case["axes"] | scalars, device) if maker else {}
    goes_by_name = definition.get("format") != "FlashInfer-Bench"
    values = []
    for spec in case["drawn"]:
        name = spec["name"]
        kind = sources.get(name, {"type": "random"})["type"]
        declared = definition["inputs"][name]
        if kind == "scalar":
            value = scalars[name]
        elif kind == "custom":
            value = _made(name, custom)
        elif kind == "safetensors":
            value = _stored(spec, sources[name], Path(definition["folder"]))
        elif declared.get("shape") is None:
            value = _random("", "", [], dtype_of(declared | {"name": name}), device).item()
        else:
            hint, about = (name, declared.get("description") or "") if goes_by_name else ("", "")
            value = _random(hint, about.lower(), spec["shape"], dtype_of(spec), device)
            if name == "probs" and definition.get("op_type") == "sampling":
                value = value.softmax(-1)
        values.append(plain(value, device) if isinstance(value, torch.Tensor) else value)
    return values


def draw_for_task(case: dict[str, Any], maker: Callable[..., Any] | None, device: torch.device) -> list[Any]:
    """What `get_inputs` leaves out is Gaussian."""
    custom = maker(dict(case["axes"]), device) if maker else {}
    if unknown := set(custom) - {spec["name"] for spec in case["drawn"]}:
        raise ValueError(f"get_inputs gave {', '.join(sorted(unknown))}, which task.toml does not have")
    values: list[Any] = []
    for spec in case["drawn"]:
        name, dtype = spec["name"], dtype_of(spec)
        if "value" in spec:
            values.append(scalar_of(spec))
            continue
        if name in custom:
            value = torch.as_tensor(custom[name]).to(dtype)
        elif "float4" in str(dtype):
            value = torch.randint(256, spec["shape"], dtype=torch.uint8, device=device).view(dtype)
        elif "float8" in str(dtype):
            value = torch.randn(spec["shape"], device=device).to(dtype)
        elif dtype.is_floating_point or dtype.is_complex:
            value = torch.randn(spec["shape"], dtype=dtype, device=device)
        else:
            raise ValueError(f"{name} is {spec['dtype']}, so get_inputs(axes, device) must make it")
        if list(value.shape) != spec["shape"]:
            raise ValueError(f"get_inputs gave {name} the shape {list(value.shape)}, not {spec['shape']}")
        fits = value.device == device and list(value.stride()) == spec["strides"]
        values.append(plain(value, device) if fits else laid_out(value, spec["strides"], device))
    return values
