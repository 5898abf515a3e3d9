"""The Python files of a task's folder, made from its spec."""

import ast
import re

from nearlight.spec.arguments import Argument, Scalar, tensors_in
from nearlight.spec.declaration import Function, Spec
from nearlight.spec.family import Family

_REGIMES = "small large tiny huge shifted negative zeros sorted reversed equal hot lowest highest"

# A CPU runs only the small cases, which take less time than the compiler. Where the compiler fails, the
# formula is still a solution.
_COMPILED = """

if torch.cuda.is_initialized():
    run = torch.compile(run, dynamic=False)
    torch._dynamo.config.suppress_errors = True
"""

# Unlike a matrix product, a convolution on a GPU rounds its float32 operands unless it is told not to.
_NO_TF32 = """

torch.backends.cudnn.allow_tf32 = False
"""


def _in_python(expression: str) -> str:
    return re.sub("/+", "//", expression)  # as a contract divides


def _drawing(tensor: Argument, family: Family) -> str:
    draw = f"Draw([{_in_python(', '.join(tensor.extents))}], device, regime)"
    name, _, rest = tensor.draw.partition("(")
    if not family.defines(name):
        return f"{draw}.{tensor.draw}"
    return f"{name}({draw}{'' if rest.startswith(')') else ', '}{rest}"


def _get_inputs(spec: Spec, family: Family) -> str:
    lines = [f"{axis} = axes[{axis!r}]" for axis in sorted(spec.small[0])]
    for name, argument in spec.inputs.items():
        if not isinstance(argument, Argument):
            lines.append(f"{name} = {_in_python(argument) if isinstance(argument, str) else repr(argument)}")
    tensors = tensors_in(spec.arguments)
    waiting = {name: _drawing(tensor, family) for name, tensor in tensors.items()}
    while waiting:
        # One draw may use another, as a page table uses the lengths.
        name = next((name for name, text in waiting.items() if not _names_in(text) & waiting.keys()), "")
        if not name:
            raise ValueError(f"{spec.function.__name__}: the draw of {min(waiting)} needs its own result")
        lines.append(f"{name} = stored_as({waiting.pop(name)}, torch.{tensors[name].dtype.name})")
    lines.append("return {" + ", ".join(f"{name!r}: {name}" for name in tensors) + "}")
    return "def get_inputs(axes, device, regime=''):\n" + "".join(f"    {line}\n" for line in lines)


def _names_in(code: str) -> set[str]:
    return {node.id for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Name)}


def _given(name: str, argument: Argument | Scalar, working: str | None) -> str:
    if not isinstance(argument, Argument):
        return name
    if argument.is_bits:
        return f"{name}.view(torch.uint8)"
    return (
        f"{name}.to(torch.{working})" if working and argument.dtype.is_float and not argument.stored else name
    )


def _taken(name: str, spec: Spec, *, widens: bool) -> str:
    result = spec.results[name]
    if result.is_bits:
        return f"{name}.to(torch.uint8).view(torch.{result.dtype.name})"
    # The gate would round an update itself, and on the host.
    is_wide = widens and result.has_tolerance and not result.stored and name not in spec.updates
    return f"{name}.to(torch.{'float64' if is_wide else result.dtype.name})"


def _run(spec: Spec, function: Function, working: str | None, *, widens: bool = False) -> str:
    """The function on floats of the dtype `working`, or on the tensors as they are stored."""
    given = ", ".join(_given(*item, working) for item in spec.arguments.items())
    results = ", ".join(_taken(name, spec, widens=widens) for name in spec.results)
    return (
        f"def run({', '.join(spec.arguments)}):\n"
        f"    {', '.join(spec.results)} = {function.__name__}({given})\n"
        f"    return {results}\n"
    )


def _run_in_place(spec: Spec) -> str:
    """Where all results are updates, the judge copies any that come back anew. A compiler fuses that."""
    given = ", ".join(_given(*item, spec.precision) for item in spec.arguments.items())
    return (
        f"def run({', '.join(spec.arguments)}):\n"
        f"    {', '.join(f'new_{name}' for name in spec.updates)} = {spec.function.__name__}({given})\n"
        f"    return {', '.join(f'{name}.copy_(new_{name})' for name in spec.updates)}\n"
    )


def _run_check(spec: Spec, check: Function) -> str:
    seen = spec.arguments | {f"new_{name}": result for name, result in spec.results.items()}
    given = ", ".join(_given(*item, "float64") for item in seen.items())
    return f"def run({', '.join(seen)}, *_):\n    return {check.__name__}({given})\n"


def _file(family: Family, code: str) -> str:
    source = family.source_of(code)
    return ("" if source.startswith("import torch\n") else "import torch\n") + f"{source}\n\n{code}"


def code_of(spec: Spec, family: Family) -> dict[str, str]:
    oracle = _run(spec, spec.function, "float64", widens=True)
    reference = _file(family, f"{_get_inputs(spec, family)}\n\n{oracle}")
    for regime in set(spec.regimes) - set(_REGIMES.split()):
        if f'"{regime}"' not in reference and f"'{regime}'" not in reference:
            raise ValueError(
                f"there is no regime '{regime}'; the regimes are {_REGIMES}, and those that a draw names"
            )
    baseline = _file(family, _run(spec, spec.function, spec.precision))
    if re.search(r"\.conv\w*\(", baseline):
        baseline += _NO_TF32
    peers = {f"peer_{peer.__name__}.py": _file(family, _run(spec, peer, None)) for peer in spec.peers}
    if spec.compiles:
        is_copied = not spec.outputs and any(
            one.dtype.is_float and not one.stored for one in spec.updates.values()
        )
        formula = _file(family, _run_in_place(spec)) if is_copied else baseline
        peers["peer_compile_cuda.py"] = formula + _COMPILED
    files = {
        "reference.py": "from nearlight_child.draws import Draw, stored_as\n" + reference,
        "baseline.py": baseline,
        "solution.py": next(iter(peers.values()), baseline),
    }
    files |= {
        f"peer_{one.__name__}_cpu.py": _file(family, _run(spec, one, spec.precision)) for one in spec.also
    }
    if spec.check:
        files["check.py"] = _file(family, _run_check(spec, spec.check))
    return files | peers
