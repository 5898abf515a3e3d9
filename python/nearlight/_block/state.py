"""Follows the names that a block's code read to every place that they can have reached, and watches those.

A place is an entry of a namespace, a cell, a slot or a container. Whatever can change with no trace in such a
place (a tensor, a clock, the environment, an object written in C) raises `Unsupported`.
"""

import builtins
import collections
import enum
import functools
import inspect
import numbers
import os
import types
import weakref
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from typing import Any, NoReturn

from nearlight._block.reads import LOOKUPS, Reads, is_trusted
from nearlight._block.symbolic import Unsupported, is_operation
from nearlight._library import native
from nearlight._torch import torch

Module = torch.nn.Module
Place = tuple[Callable[[], Any], Any]
"""How to read it, and what it held."""

_MOST_PLACES = 2000
_MISSING = object()
_SCALARS = (numbers.Number, str, bytes)
_CONSTANTS = (*_SCALARS, range, types.NoneType, types.EllipsisType, types.NotImplementedType)
_TORCH_CONSTANTS = (torch.dtype, torch.device, torch.memory_format, torch.layout)
_CONTAINERS = (dict, list, tuple, set, frozenset, collections.deque, types.MappingProxyType)
_OPEN_TYPES = (
    *_CONTAINERS,
    *(object, bool, int, float, str, range, slice, type, super, zip, enumerate, reversed, map, filter),
    *(collections.OrderedDict, collections.defaultdict, types.SimpleNamespace, functools.partial, torch.Size),
)
_PURE_BUILTINS = (abs, all, any, callable, divmod, isinstance, issubclass, iter, len, max, min, next, pow)
_PURE_FUNCTIONS = (
    *_PURE_BUILTINS,
    *(round, sorted, sum, torch._assert),
    # A block is traced with and without gradients, and runs its own code when it is scripted or traced.
    *(torch.is_grad_enabled, torch.jit.is_scripting, torch.jit.is_tracing),  # type: ignore[attr-defined]
)
_PURE_MODULES = ("math", "_operator")
_TORCH_FUNCTIONS = ("torch.nn.functional", "torch.functional", "torch._C._nn", "torch._C._linalg")
_FACTORIES = ("empty", "full", "ones", "rand", "tensor", "zeros")
_LIBRARIES = ("torch", "math", "numpy")
_OWN_CLASSES = ("nearlight._patch", "nearlight._block.fused")


def is_bare(value: Any, kinds: tuple[type, ...]) -> bool:
    """An instance of a subclass, such as an enum's member, may carry fields besides its value."""
    return isinstance(value, kinds) and not hasattr(value, "__dict__")


def _is_same(now: Any, then: Any) -> bool:
    if now is then:
        return True
    if type(now) is not type(then):
        return False
    if type(then) is tuple:
        return len(now) == len(then) and all(map(_is_same, now, then))
    return is_bare(then, _SCALARS) and bool(now == then)


class Watch(types.ModuleType):
    """The places outside a block's layers that decide what it computes.

    It is a module because `torch.compile` does not trace a module's attributes: it fetches `holds`, and
    fetches it again before each call.
    """

    def __init__(self, places: Collection[Place]) -> None:
        super().__init__("nearlight_watch")
        self.readers = [read for read, _ in places]
        self.values = [value for _, value in places]

    @property
    def holds(self) -> bool:
        try:
            if native().reads_same_objects(self.readers, self.values):
                return True
            now = [read() for read in self.readers]
        except RuntimeError:  # another thread is changing a container
            return False
        return all(map(_is_same, now, self.values))


# Blocks that share a watch share their compiled code.
_watches: weakref.WeakValueDictionary[Hashable, Watch] = weakref.WeakValueDictionary()


def _contents(container: Any) -> tuple[Any, ...]:
    """Through the built-in type's methods, since a subclass's are anyone's code."""
    base: Any = next(kind for kind in type(container).__mro__ if kind in _OPEN_TYPES)
    return tuple(base.items(container) if hasattr(base, "items") else base.__iter__(container))


def _slot(descriptor: Any, owner: Any) -> Any:
    try:
        return descriptor.__get__(owner)
    except AttributeError:
        return _MISSING


def _cell(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


def _is_written_in_c(kind: type) -> bool:
    return any(
        getattr(member, "__self__" if name == "__new__" else "__objclass__", None) is kind
        for name, member in vars(kind).items()
        if isinstance(
            member, (types.BuiltinFunctionType, types.WrapperDescriptorType, types.MethodDescriptorType)
        )
    )


def _is_code(value: Any) -> bool:
    return isinstance(value, (type, types.ModuleType, *_TORCH_CONSTANTS)) or callable(value)


def _refuse(label: str, what: str) -> NoReturn:
    raise Unsupported(f"reads `{label}`, {what}, whose changes cannot be followed")


class Follower:
    """Collects places. Labels name them in messages."""

    def __init__(self, layers: Iterable[Module], forward: Reads, drop_path: Reads) -> None:
        self.names = forward.names | drop_path.names
        self.has_data = False
        """Whether a place holds a setting or an object with settings, and not just code."""
        self._layers = {id(layer) for layer in layers}
        self._codes = forward.codes | drop_path.codes
        self._places: dict[Hashable, Place] = {}
        self._seen: dict[int, Any] = {}
        self._namespaces: dict[frozenset[str], list[tuple[Any, str]]] = {}
        for reads in (forward, drop_path):
            if reads.refusal:
                raise Unsupported(reads.refusal)
            for (_, path), scope in reads.paths.items():
                self._global(scope, path, may_draw=reads is drop_path)

    def watch(self) -> Watch:
        key = frozenset(self._places)
        watch = _watches.get(key)
        if watch is None or not watch.holds:
            watch = _watches[key] = Watch(self._places.values())
        return watch

    def _place(self, key: Hashable, read: Callable[..., Any], *arguments: Any) -> Any:
        if len(self._places) >= _MOST_PLACES:
            raise Unsupported(f"reads more than {_MOST_PLACES} settings, too many to check in each call")
        reader = functools.partial(read, *arguments)
        return self._places.setdefault(key, (reader, reader()))[1]

    def _entry(self, owner: Any, namespace: Mapping[str, Any], name: str) -> Any:
        return self._place((id(owner), name), namespace.get, name, _MISSING)

    def _attribute(self, owner: Any, name: str) -> Any:
        read = getattr if isinstance(owner, types.FunctionType) else object.__getattribute__
        return self._place((id(owner), name), read, owner, name)

    def _entries(self, owner: Any, namespace: Mapping[str, Any], label: str, *, is_data: bool) -> None:
        """The names that are there must stay as they are, and the others must stay away."""
        absent = frozenset(self.names.difference(namespace))
        self._place((id(owner), absent), namespace.keys().isdisjoint, absent)
        for name in sorted(self.names - absent):
            self.follow(self._entry(owner, namespace, name), f"{label}.{name}", is_data=is_data)

    def _global(self, scope: dict[str, Any], path: tuple[str, ...], *, may_draw: bool) -> None:
        label, *attributes = path
        value, is_data = self._entry(scope, scope, label), True
        if value is _MISSING:
            if label in LOOKUPS:
                return
            value = vars(builtins).get(label, _MISSING)
        for name in attributes:
            if not isinstance(value, types.ModuleType):
                break
            module, label = value, f"{label}.{name}"
            value = self._entry(module, vars(module), name)
            is_data = module.__name__.partition(".")[0] not in _LIBRARIES
            if value is _MISSING and (type(module) is not types.ModuleType or "__getattr__" in vars(module)):
                _refuse(label, "a setting that its module computes")
        if not (may_draw and any(value is getattr(torch, name) for name in _FACTORIES)):
            self.follow(value, label, is_data=is_data)

    def follow(self, value: Any, label: str, *, is_data: bool) -> None:
        """Watches what can be reached through a value. `is_data` says that its place may hold a setting."""
        self.has_data |= is_data and not _is_code(value)
        if is_bare(value, (*_CONSTANTS, *_TORCH_CONSTANTS)) or value is _MISSING or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, torch.Tensor):
            _refuse(label, "a tensor that is not one of its parameters")
        elif value is os.environ or value is os.getenv:
            _refuse(label, "the environment")
        elif isinstance(value, type):
            self.follow_class(value, label, is_data=not issubclass(value, enum.Enum))
        elif isinstance(value, types.ModuleType):
            self.has_data = True
            self._entries(value, vars(value), label, is_data=True)
        elif isinstance(value, (types.FunctionType, types.BuiltinFunctionType)):
            self._function(value, label)
        elif isinstance(value, (types.MethodType, staticmethod, classmethod)):
            self.follow(value.__func__, label, is_data=False)
            self.follow(getattr(value, "__self__", None), label, is_data=False)
        elif isinstance(value, property):
            self.follow(value.fget, label, is_data=False)
        elif type(value).__name__ not in ("ufunc", "_tuplegetter", "member_descriptor"):
            self._instance(value, label)

    def _function(self, function: Any, label: str) -> None:
        module, name = function.__module__ or "", function.__name__
        if any(function is pure for pure in _PURE_FUNCTIONS) or module in (*_PURE_MODULES, *_TORCH_FUNCTIONS):
            return
        if module == "torch" and (is_operation(name) or hasattr(torch.Tensor, name.removesuffix("_like"))):
            return
        if isinstance(function, types.BuiltinFunctionType):
            if not isinstance(function.__self__, _CONTAINERS):
                _refuse(label, "a built-in function")
            self.follow(function.__self__, label, is_data=True)
        elif module.partition(".")[0] == "torch" and is_trusted(module):
            _refuse(label, "a part of PyTorch's own state")
        elif function.__code__ in self._codes:
            self._attribute(function, "__code__")
            for defaults in ("__defaults__", "__kwdefaults__"):
                if getattr(function, defaults):
                    self.follow(self._attribute(function, defaults), f"{label}.{defaults}", is_data=False)
            for variable, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
                if variable != "__class__":
                    self.follow(self._place(id(cell), _cell, cell), variable, is_data=True)
        if isinstance(function, types.FunctionType) and not module.startswith("torch."):
            self._entries(function, vars(function), label, is_data=True)

    def follow_class(self, kind: type, label: str, *, is_data: bool) -> None:
        self._seen[id(kind)] = kind
        if issubclass(kind, BaseException):
            return
        for base in (*kind.__mro__, *inspect.getmro(type(kind))):
            module = base.__module__
            if base in _OPEN_TYPES or base is Module or module in (*_OWN_CLASSES, "enum", "abc", "typing"):
                continue
            if module.startswith("torch.distributed.") and issubclass(kind, Module):
                continue  # FSDP2 puts classes in front of a block's, and works through hooks
            if _is_written_in_c(base) or is_trusted(module):
                _refuse(label, f"which involves the type {base.__name__}")
            members = vars(base)
            self._entries(base, members, base.__name__, is_data=is_data)
            # Python calls these without naming them.
            for name, member in members.items():
                if getattr(member, "__code__", None) in self._codes and name not in self.names:
                    self.follow(self._entry(base, members, name), f"{base.__name__}.{name}", is_data=False)

    def _instance(self, value: Any, label: str) -> None:
        kind = type(value)
        is_fixed = kind in (tuple, frozenset, functools.partial) or isinstance(value, enum.Enum)
        is_data = not is_fixed and id(value) not in self._layers
        self.has_data |= is_data
        self.follow_class(kind, label, is_data=is_data)
        if kind not in _OPEN_TYPES:
            self._place((id(value), type), type, value)
        if isinstance(value, _CONTAINERS):
            items = value if kind in (tuple, frozenset) else self._place(id(value), _contents, value)
            for item in items:
                self.follow(item, f"{label}[…]", is_data=False)
        if isinstance(value, functools.partial):
            for part in (value.func, *value.args, *value.keywords.values()):
                self.follow(part, label, is_data=False)
            self._place(id(value.keywords), _contents, value.keywords)
        elif isinstance(value, enum.Enum):
            self.follow(value._value_, f"{label}.value", is_data=False)
        elif isinstance(value, types.SimpleNamespace):
            self._comparable(value, label)
        for base in kind.__mro__:
            for name in self.names.intersection(vars(base) if "__slots__" in vars(base) else ()):
                if isinstance(slot := vars(base)[name], types.MemberDescriptorType):
                    held = self._place((id(value), name), _slot, slot, value)
                    self.follow(held, f"{label}.{name}", is_data=is_data)
        if kind.__dictoffset__ and not isinstance(value, functools.partial):
            namespace = self._attribute(value, "__dict__")
            tables: Collection[str] = (
                ("_parameters", "_buffers", "_modules") if isinstance(value, Module) else ()
            )
            for table in (namespace, *(namespace[name] for name in tables)):
                self._entries(table, table, label, is_data=is_data)

    def _comparable(self, namespace: types.SimpleNamespace, label: str) -> None:
        """Two namespaces are compared without naming their fields."""
        alike = self._namespaces.setdefault(frozenset(vars(namespace)), [])
        alike.append((namespace, label))
        for other, name in alike if len(alike) > 1 else ():
            self.follow(vars(other), name, is_data=True)
