"""Loads a solution or a reference, and answers the harness's requests about it."""

import contextlib
import ctypes
import importlib
import inspect
import json
import os
import random
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from nearlight_child import extension, fouls, inline_builds, inputs, journal, reuse, tensors
from nearlight_child.modules import import_file
from nearlight_child.mutants import Mutants
from nearlight_child.tensors import Spec, VerdictError

Message = dict[str, Any]
_HERE = os.path.dirname(__file__)
_MOST_UNUSED = 1 / 20  # of a GPU's memory


def _accepts(function: Callable[..., Any], count: int) -> bool:
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        return False
    return True


def _reseeding(maker: Callable[..., Any], seeds: random.Random) -> Callable[..., Any]:
    """A maker that sets a seed of its own must not fix the inputs that are drawn after it."""

    def make(*arguments: Any) -> Any:
        made = maker(*arguments)
        inputs.seed_from(seeds)
        return made

    return make


class Callee:
    """Each public method that takes a message answers the request of its name."""

    def __init__(self, setup: Message) -> None:
        self._setup = setup
        self._device = torch.device("cuda", setup["gpu"]) if "gpu" in setup else torch.device("cpu")
        self._is_reference = setup.get("reference", False)
        self._is_problem = setup["is_problem"]
        self._returns = True
        self._arguments: list[Any] = []
        self._outputs: list[Spec] = []
        self._timed = False
        self._kept: list[Any] = []  # what the harness is reading
        self._returned: Any = None
        self._threads: int | None = None
        self._flops: int | None = None
        self._case: Message = {}
        self._random_state = b""
        self._is_reviewed = False
        self._shapes: list[Any] | None = None
        self._side_streams: list[torch.cuda.Stream] = []

    def load(self, _: Message) -> Message:
        if self._device.type == "cuda":
            if not torch.cuda.is_available():
                raise RuntimeError(f"PyTorch {torch.__version__} sees no GPU; try --device cpu")
            torch.cuda.set_device(self._device)
            torch.cuda.init()
            if self._is_problem and not self._is_reference:
                self._side_streams = fouls.pooled_streams(self._device)
        if self._setup["from_json"]:
            inline_builds.refuse()
        if "compiles_each_case" in self._setup:
            # A pool of compilers would still be starting while the first case is timed.
            os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
        file = Path(self._setup["file"])
        try:
            self._function = self._load_function(file)
        except SyntaxError as error:
            print("".join(traceback.format_exception_only(error)), end="", file=sys.stderr)
            place = f"{Path(error.filename or file).name}:{error.lineno or 1}"
            raise VerdictError("compile_error", f"{place}: {error.msg}") from None
        if "is_peer" in self._setup:
            reuse.report_compiler_errors()  # or an eager time would go under the compiler's name
        fouls.refuse_patched_clocks()
        self._returns = self._setup["returns"] if "returns" in self._setup else self._seems_to_return()
        # Where all outputs are updated in place, both kinds of function take the same arguments.
        self._may_return = "returns" not in self._setup and self._setup["in_place"] == self._setup["outputs"]
        if "mutants" in self._setup:
            self._function = self._mutants = Mutants(file, self._function, **self._setup["mutants"])
        if "definition" in self._setup:
            self._definition = json.loads(Path(self._setup["definition"]).read_bytes())
            self._definition |= {key: self._setup[key] for key in ("folder", "format")}
        return {"returns": self._returns}

    def _load_function(self, file: Path) -> Callable[..., Any]:
        root = self._setup["root"]
        journal.keep(root)
        self._module = (
            extension.load_tvm_ffi(file) if self._setup["tvm_ffi"] else import_file(file, Path(root))
        )
        return self._named(self._setup["function"])

    def _named(self, name: str) -> Callable[..., Any]:
        function: Callable[..., Any] | None = getattr(self._module, name, None)
        if not callable(function):
            raise VerdictError("compile_error", f"{Path(self._setup['file']).name} has no function '{name}'")
        return function

    def _seems_to_return(self) -> bool:
        given, wanted, in_place = (self._setup[key] for key in ("inputs", "outputs", "in_place"))
        if in_place < wanted and _accepts(self._function, given + in_place):
            return True
        if _accepts(self._function, given + wanted):
            return False
        raise TypeError(
            f"run must take the {given} inputs and return the results, or take {wanted} outputs too"
        )

    def list_mutants(self, _: Message) -> Message:
        return {"names": self._mutants.names}

    def mutate(self, request: Message) -> Message:
        self._mutants.chosen = request["number"]
        return {}

    def begin(self, request: Message) -> Message:
        # Arguments go by position, and a tool that sorts a definition's keys would swap them unnoticed.
        given = [spec["name"] for spec in request["drawn"]]
        taken = list(inspect.signature(self._function).parameters)[: len(given)]
        if taken != given and sorted(taken) == sorted(given):
            raise TypeError(
                f"run takes ({', '.join(taken)}), but the inputs are listed as ({', '.join(given)})"
            )
        self._case = request | {"workload": json.loads(request["workload"] or "null")}
        self._flops = None if self._is_problem else 0
        self._is_reviewed = False
        return {}

    def draw(self, request: Message) -> Message:
        self._kept, self._returned = [], None
        seeds = random.Random(int(request["seed"]))
        inputs.seed_from(seeds)
        if self._is_problem:
            name = self._definition.get("custom_inputs_entrypoint")
            maker = _reseeding(self._named(name), seeds) if name else None
            self._kept = inputs.draw_for_problem(self._case, self._definition, maker, self._device)
        else:
            function = getattr(self._module, "get_inputs", None)
            if self._case["has_regimes"]:
                function = inputs.in_regime(function, request["regime"])
            maker = _reseeding(function, seeds) if function else None
            self._kept = inputs.draw_for_task(self._case, maker, self._device)
        if not self._is_reviewed:
            self._random_state = inputs.random_state(self._device)
        pairs = zip(self._case["drawn"], self._kept, strict=True)
        return {"tensors": [tensors.describe(spec["name"], value) for spec, value in pairs]}

    def expect(self, request: Message) -> Message:
        self._outputs, self._timed = request["outputs"], request["timed"]
        self._kept, self._returned = [], None
        self._make_room()
        return {}

    def _make_room(self) -> None:
        """Another process may need what a large draw or a checked call has left in PyTorch's cache."""
        if self._timed or self._device.type != "cuda":
            return
        unused = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        if unused > torch.cuda.get_device_properties(self._device).total_memory * _MOST_UNUSED:
            torch.cuda.empty_cache()

    def bind(self, request: Message) -> Message:
        self._arguments = [
            tensors.borrow(spec, self._device) for spec in request["inputs"] + request["outputs"]
        ]
        if "compiles_each_case" in self._setup:
            self._forget_other_cases(request["inputs"])
        return {}

    def _forget_other_cases(self, given: list[Spec]) -> None:
        """After eight cases, torch.compile would run the next ones eagerly."""
        shapes = [spec.get("value", spec.get("shape")) for spec in given]
        if self._shapes not in (None, shapes) and "torch._dynamo" in sys.modules:
            torch.compiler.reset()
        self._shapes = shapes

    def call(self) -> None:
        """This is what is timed."""
        if self._is_reference and self._flops is None:
            counting = importlib.import_module("nearlight_child.flops")
            self._flops = counting.count_flops(self._function, self._arguments)
        self._returned = self._function(*self._arguments)
        if self._returns and not self._is_problem:
            self._returned = list(
                map(self._as_contracted, tensors.as_list(self._returned, self._outputs), self._outputs)
            )
        elif self._may_return and self._returned is not None:
            self._write_back()
        elif self._side_streams and not self._timed:
            fouls.refuse_unjoined(self._side_streams)

    def _write_back(self) -> None:
        """Takes new tensors that fit the outputs; anything else is a by-product of writing into them."""
        returned = self._returned
        if isinstance(returned, dict):
            returned = [returned.get(spec["name"]) for spec in self._outputs]
        values = returned if isinstance(returned, tuple | list) else [returned]
        for output, value in zip(self._arguments[self._setup["inputs"] :], values, strict=False):
            fits = type(value) is torch.Tensor and (value.shape, value.dtype) == (output.shape, output.dtype)
            if fits and value.data_ptr() != output.data_ptr():
                output.copy_(value.detach())

    def _as_contracted(self, value: Any, spec: Spec) -> Any:
        """A task's contract fixes the layout, so a view of an input must not stand in for the work."""
        if type(value) is not torch.Tensor or list(value.shape) != spec["shape"]:
            return value
        is_wide = value.dtype in (torch.float64, torch.complex128)
        if (self._setup["narrows"] and is_wide) or "check" in self._setup:
            value = value.to(tensors.dtype_of(spec))
        memory = value.untyped_storage().data_ptr()
        foreign = self._arguments[: self._setup["inputs"]] if spec.get("in_place") else self._arguments
        is_input = any(type(given) is torch.Tensor and given.data_ptr() == memory for given in foreign)
        as_it_reads = value.device == self._device and not value.is_conj() and not value.is_neg()
        if as_it_reads and not is_input and tensors.has_strides(value, spec["strides"]):
            return value
        return tensors.laid_out(value, spec["strides"], self._device)

    def _results(self) -> list[Any]:
        return tensors.as_list(self._returned, self._outputs)

    def collect(self, _: Message) -> Message:
        if not self._is_reference:
            fouls.refuse_patched_clocks()
            fouls.refuse_own_threads(self._setup["root"])
            self._threads = self._threads or threading.active_count()
            fouls.refuse_more_threads(self._threads)
        if not self._returns:
            self._make_room()
            return {}
        described, copied = [], False
        for value, spec in zip(self._results(), self._outputs, strict=True):
            if not self._is_reference:
                fouls.refuse_lazy(spec["name"], value)
            if isinstance(value, bool | int | float):
                tensor = torch.tensor(value, dtype=tensors.dtype_of(spec), device=self._device)
            elif isinstance(value, torch.Tensor):
                tensor = tensors.plain(value, self._device)
            else:
                raise TypeError(f"{spec['name']}: expected a tensor, but it is {type(value).__name__}")
            strides = (
                spec["strides"] if list(tensor.shape) == spec["shape"] else tensors.row_major(tensor.shape)
            )
            if not tensors.has_strides(tensor, strides):
                tensor = tensors.laid_out(tensor, strides, self._device)
            copied |= not isinstance(value, torch.Tensor) or tensor.data_ptr() != value.data_ptr()
            self._kept.append(tensor)
            described.append(tensors.describe(spec["name"], tensor) | {"strides": strides})
        self._make_room()
        return {"tensors": described, "copied": copied}

    def review(self, _: Message) -> Message:
        """What the reference did since the draw. It is asked once in a case."""
        self._is_reviewed = True
        return {"flops": self._flops, "drew": inputs.random_state(self._device) != self._random_state}

    def leave(self) -> None:
        """The process may go on to other code."""
        vars(self).clear()

    def end(self, _: Message) -> Message:
        self._arguments, self._kept, self._returned, self._threads = [], [], None, None
        if self._device.type == "cuda":
            torch.cuda.empty_cache()
        return {}


def _complaint(error: BaseException, root: str) -> Message:
    if isinstance(error, VerdictError):
        return {"error": str(error), "verdict": error.verdict}
    frames = [
        frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(_HERE)
    ]
    frames = [frame for frame in frames if not frame.filename.startswith("<frozen")]
    if not frames:
        return {"error": str(error)}
    print(
        "".join(traceback.format_list(frames) + traceback.format_exception_only(error)),
        end="",
        file=sys.stderr,
    )
    cause = str(error).strip().partition("\n")[0]
    place = ([frame for frame in frames if fouls.is_own(frame.filename, root)] or frames)[-1]
    return {"error": f"{os.path.basename(place.filename)}:{place.lineno}: {type(error).__name__}: {cause}"}


def _declines(error: BaseException) -> bool:
    """So does a solver that fails, or torch.compile by its own fault: no lack of memory explains those."""
    cause = getattr(error, "inner_exception", None)
    refusals = NotImplementedError | torch.linalg.LinAlgError  # type: ignore[attr-defined]
    return isinstance(error, refusals) or isinstance(cause, AssertionError | TypeError)


def _is_from_triton(error: BaseException) -> bool:
    modules = [frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__)]
    return any(str(name).partition(".")[0] == "triton" for name in [*modules, getattr(error, "name", None)])


def _answer_judge(setup: Message, setup_text: str) -> int:
    kind = importlib.import_module("nearlight_child.foreign").ForeignCallee if "problem" in setup else Callee
    callee = kind(setup)
    answer = ctypes.create_string_buffer(1)

    def handle(request_text: bytes | None) -> int | None:
        nonlocal answer
        try:
            if request_text is None:
                callee.call()
                return None
            request = json.loads(request_text)
            message = getattr(callee, request["do"])(request)
        except BaseException as error:
            message = _complaint(error, setup["root"]) | {"declined": _declines(error)}
            if "gpu" not in setup and _is_from_triton(error):
                message["error"] += " (Triton needs a GPU; on the CPU a solution is C++ or PyTorch)"
        with contextlib.suppress(OSError, ValueError):
            sys.stdout.flush()
        answer = ctypes.create_string_buffer(json.dumps(message, ensure_ascii=False).encode(errors="replace"))
        return ctypes.addressof(answer)

    handler = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)(handle)
    status: int = ctypes.CDLL(setup["library"]).nearlight_child_main(setup_text.encode(), handler)
    callee.leave()
    return status


def serve(setup_text: str) -> int:
    inline_builds.outlive_kills()
    inline_builds.keep_apart()
    while "stays" in (setup := json.loads(setup_text)):
        with reuse.leaving_no_trace(setup["root"]):
            status = _answer_judge(setup, setup_text)
        if status != 0 or (following := reuse.next_setup()) is None:
            return status
        setup_text = following
    return _answer_judge(setup, setup_text)
