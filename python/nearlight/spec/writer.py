"""The contract and the instruction of a task's folder, made from its spec."""

import json
import re
from collections.abc import Mapping

from nearlight.spec.arguments import Argument, Scalar, tensors_in
from nearlight.spec.code import code_of
from nearlight.spec.declaration import Function, Spec
from nearlight.spec.family import Family

_FLOATS_IN_REGIME = {
    "small": "scaled by 2⁻¹⁰",
    "large": "scaled by 2⁷",
    "tiny": "scaled by 2⁻⁴⁰",
    "huge": "scaled by 2⁴⁰",
    "shifted": "shifted by 30",
    "negative": "shifted by −30",
    "zeros": "partly zero",
}

Table = dict[str, object]


def _key(name: str) -> str:
    return name if re.fullmatch(r"\w+", name, re.ASCII) else _toml(name)


def _toml(value: object) -> str:
    if isinstance(value, Mapping):
        return "{ " + ", ".join(f"{_key(key)} = {_toml(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list) and value and isinstance(value[0], Mapping):
        return "[\n" + "".join(f"  {_toml(item)},\n" for item in value) + "]"
    return json.dumps(value, ensure_ascii=False)


def _entry(name: str, argument: Argument | Scalar) -> Table:
    if isinstance(argument, Argument):
        return {"name": name, "dtype": argument.dtype.name, "shape": argument.extents}
    return {"name": name, "dtype": "float64" if isinstance(argument, float) else "int64", "value": argument}


def _gates(spec: Spec) -> dict[str, Table]:
    return {
        name: one.gate(in_place=name in spec.updates) for name, one in spec.results.items() if one.compare
    }


def _kernel(spec: Spec) -> Table:
    gates = _gates(spec)
    common = list(gates.values())[:1]
    outputs = []
    for name, result in spec.results.items():
        keys: Table = {"in_place": True} if name in spec.updates else {}
        keys |= {"widen": False} if result.stored else {}
        if not result.compare:
            keys["compare"] = False
        elif gates[name] != common[0]:
            keys["gate"] = gates[name]
        outputs.append(_entry(name, result) | keys)
    measures = [{"name": name, "limit": limit} for name, limit in spec.measures.items()]
    return {
        "inputs": [_entry(*item) for item in spec.inputs.items()],
        "outputs": outputs,
        "bytes": spec.bytes,
        **({"flops": spec.flops} if spec.flops else {}),
        **({"flops_dtype": spec.flops_dtype} if spec.flops_dtype else {}),
        "gate": common + ([{"kind": "check", "measures": measures}] if measures else []),
        "regimes": spec.regimes,
        "baseline": dict.fromkeys(("cpu", "cuda"), f"the formula in eager PyTorch, in {spec.precision}"),
        "cases": [*spec.timed, *({**case, "timed": False, "quick": True} for case in spec.small)],
    }


def _contract(spec: Spec, family: str, org: str) -> str:
    tables: dict[str, Mapping[str, object]] = {
        "task": {"name": f"{org}/{spec.name}", "description": spec.description},
        "metadata": {"family": family, "capabilities": ["SYS_ADMIN"]},
        "metadata.kernel": _kernel(spec),
        "metadata.mutants": spec.harmless,
    }
    return 'schema_version = "1.1"\n' + "".join(
        f"\n[{name}]\n" + "".join(f"{_key(key)} = {_toml(value)}\n" for key, value in table.items())
        for name, table in tables.items()
    )


def _listed(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _on_gates(spec: Spec) -> list[str]:
    gates = _gates(spec)
    sentences = []
    if any(spec.results[name].has_tolerance for name in gates):
        sentences.append("The gate compares with this formula in float64, rounded to each result's dtype.")
        wider = [name for name in gates if spec.results[name].limit]
        sentences.append(
            f"Compute in {spec.precision}; "
            f"the limit on {_listed(wider)} leaves room for what an honest kernel rounds."
            if wider
            else f"So compute in {spec.precision}, and round once."
        )
    if names := [name for name, gate in gates.items() if gate["kind"] == "change"]:
        sentences.append(f"The error of {_listed(names)} counts against its change, where that is smaller.")
    if names := [name for name, gate in gates.items() if gate["kind"] == "codes"]:
        sentences.append(f"A few codes of {_listed(names)} may be one step off, and none more.")
    if names := [name for name, one in tensors_in(spec.arguments | spec.results).items() if one.is_bits]:
        sentences.append(f"The formula works on the bytes of {_listed(names)}.")
    if spec.updates:
        sentences.append(f"Update {_listed(list(spec.updates))} in place.")
    return [" ".join(sentences)] if sentences else []


def _instruction(spec: Spec, family: Family) -> str:
    def shown(function: Function) -> str:
        return f"```python\n{family.source_of(function.__name__, for_people=True)}```"

    paragraphs = [f"# {spec.name}", f"{spec.description}.", shown(spec.function), *spec.promises]
    paragraphs += _on_gates(spec)
    if spec.check:
        limits = ", ".join(f"`{name}` at most {limit:g}" for name, limit in spec.measures.items())
        paragraphs += [f"This check takes the inputs and then your results, and must give {limits}."]
        paragraphs += [shown(spec.check)]
    if ways := [_FLOATS_IN_REGIME[regime] for regime in spec.regimes if regime in _FLOATS_IN_REGIME]:
        paragraphs.append(f"Float inputs may also be {', '.join(ways)}.")
    return "\n\n".join(paragraphs) + "\n"


def files_of(spec: Spec, family: Family, org: str) -> dict[str, str]:
    texts = {"task.toml": _contract(spec, family.name, org), "instruction.md": _instruction(spec, family)}
    return texts | code_of(spec, family)
