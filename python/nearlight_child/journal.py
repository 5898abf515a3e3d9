"""Tells the judge which files the code under test really uses, as an audit hook sees them.

An entry is a letter, a path and a zero byte: s for a source, r for another file that the result depends on
(absent ones too), w for one that the code writes, and ? where it may use files that cannot be seen.
"""

import functools
import importlib.util
import os
import re
import subprocess
import sys
import threading
from collections.abc import Sequence
from types import FrameType
from typing import Any

_HERE = os.path.join(os.path.dirname(__file__), "")
_STANDARD = os.path.join(os.path.dirname(os.__file__), "")
# A record publishes code, never the settings or data that the code reads.
_CODE = (".py", ".c", ".cc", ".cpp", ".cxx", ".cu", ".h", ".hh", ".hpp", ".cuh", ".inc", ".inl", ".ptx")
# Their versions are in the judge's digest, and what their compilers read is their own cache.
_VERSIONED = ("-packages/torch/", "-packages/triton/")
_COMPILERS = ("triton", "torch._inductor", "torch._dynamo", "torch._functorch")
_STARTS_PROGRAM = ("subprocess.Popen", "os.system", "os.exec", "os.posix_spawn")
_LISTS_FOLDER = ("os.listdir", "os.scandir")
_WATCHED = frozenset(("open", "import", "ctypes.dlopen", *_STARTS_PROGRAM, *_LISTS_FOLDER))
# These open files from native code, which no audit hook hears.
_NATIVE_READERS = re.compile(
    rb"\b(safetensors|h5py|netCDF4|cv2|pyarrow|polars|onnxruntime|from_file|jit\.load)\b"
)


def _is_package(file: str) -> bool:
    return "/site-packages/" in file or "/dist-packages/" in file


def _is_standard(file: str) -> bool:
    return file.startswith("<frozen") or (file.startswith(_STANDARD) and not _is_package(file))


def _caller(*, through_standard: bool = True) -> FrameType:
    """The nearest frame that is not this file's, importlib's or, if asked, the standard library's."""
    frame = sys._getframe()
    while frame.f_back is not None:
        file = frame.f_code.co_filename
        is_importer = file.startswith(("<frozen importlib", _STANDARD + "importlib"))
        if file != __file__ and not is_importer and not (through_standard and _is_standard(file)):
            break
        frame = frame.f_back
    return frame


class _Journal:
    def __init__(self, descriptor: int, root: str) -> None:
        self._descriptor = descriptor
        self._root = os.path.join(root, "")
        self._seen: set[str] = set()
        self._written: set[str] = set()
        self._builds: set[str] = set()  # folders in which ninja has run
        self._state = threading.local()

    def _put(self, letter: str, path: str = "") -> None:
        os.write(self._descriptor, os.fsencode(letter + path) + b"\0")

    def _is_near(self, file: str) -> bool:
        inside = file[len(self._root) - 1 :]
        is_installed = _is_package(inside) or file.startswith((_STANDARD, _HERE))
        return file.startswith(self._root) and not is_installed

    def _is_own(self, frame: FrameType) -> bool:
        file = frame.f_code.co_filename
        return self._is_near(file) or not (_is_package(file) or _is_standard(file) or file.startswith(_HERE))

    def _matters(self, file: str) -> bool:
        if self._is_near(file):
            return True
        if file.startswith(("/proc/", "/sys/", "/dev/", _HERE)) or _is_standard(file):
            return False
        caller = _caller()
        if _is_package(file) or file.startswith(("/usr/", "/etc/")):
            return self._is_own(caller) and not any(part in file for part in _VERSIONED)
        return not str(caller.f_globals.get("__name__")).startswith(_COMPILERS)

    def _read(self, file: str) -> None:
        if file in self._seen or file in self._written:
            return
        if file.endswith(".so") and os.path.dirname(file) in self._builds:
            self._read_dependencies(os.path.dirname(file))
        elif self._matters(file):
            self._seen.add(file)
            name = os.path.normpath(file)
            is_source = self._is_near(name) and "/." not in name[len(self._root) - 1 :]
            self._put("s" if is_source and file.lower().endswith(_CODE) else "r", file)
            if is_source and file.lower().endswith(".py") and os.path.isfile(file):
                with open(file, "rb") as source:
                    if _NATIVE_READERS.search(source.read()):
                        self._put("?")

    def _read_dependencies(self, folder: str) -> None:
        """What torch.utils.cpp_extension built is made of the files that its compilers listed."""
        listed = subprocess.run(["ninja", "-t", "deps"], cwd=folder, capture_output=True, check=True).stdout
        for line in os.fsdecode(listed).splitlines():
            if line.startswith(" "):
                self._read(os.path.join(folder, line.strip()))

    def _open(self, file: str, flags: int) -> None:
        if flags & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL):
            self._written.add(file)
            if file in self._seen:
                self._put("w", file)
        elif file.endswith(".pyc") and os.path.basename(os.path.dirname(file)) == "__pycache__":
            source = importlib.util.source_from_cache(file)
            if self._is_near(source):
                # Python would trust this file over an edit of the same size in the same second.
                raise FileNotFoundError(file)
            self._read(source)
        else:
            self._read(file)

    def _start(self, event: str, arguments: tuple[Any, ...]) -> None:
        if self._is_own(_caller()):
            self._put("?")
        elif event == "subprocess.Popen" and arguments[0] == "ninja" and arguments[2]:
            self._builds.add(os.path.abspath(arguments[2]))

    def _list(self) -> None:
        """The importer lists folders too, and `find_spec` covers that."""
        frame = sys._getframe()
        while frame.f_back is not None and "importlib" not in (file := frame.f_code.co_filename):
            if file != __file__ and not _is_standard(file):
                if self._is_own(frame):
                    self._put("?")
                return
            frame = frame.f_back

    def hear(self, event: str, arguments: tuple[Any, ...]) -> None:
        if getattr(self._state, "busy", False):
            return
        self._state.busy = True
        try:
            path = arguments[1] if event == "import" else arguments[0]
            if event in _STARTS_PROGRAM:
                self._start(event, arguments)
            elif event in _LISTS_FOLDER:
                self._list()
            elif isinstance(path, str | bytes | os.PathLike):
                file = os.fsdecode(path)
                file = file if os.path.isabs(file) else os.path.join(os.getcwd(), file)
                if event == "open":
                    self._open(file, arguments[2])
                elif event == "import" or "/" in os.fsdecode(path):  # a bare name is the system's library
                    self._read(file)
        except (ValueError, subprocess.CalledProcessError):
            self._put("?")
        finally:
            self._state.busy = False

    def find_spec(self, name: str, path: Sequence[str] | None, _: object = None) -> None:
        """As the last finder it hears of modules that are missing, which the code may use once they come."""
        if self._is_own(_caller(through_standard=False)):
            for folder in sys.path if path is None else path:
                module = os.path.abspath(os.path.join(folder, name.rpartition(".")[2]))
                for file in (module + ".py", module + "/__init__.py"):
                    self._read(file)


_current: list[_Journal] = []


@functools.cache
def _listen() -> None:
    """A hook cannot be taken back. A plain function is the cheapest, and it runs inside timed calls too."""

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event in _WATCHED and _current:
            _current[0].hear(event, arguments)

    sys.addaudithook(hook)


def keep(root: str) -> None:
    """From now on, if the judge has handed this process a descriptor for it."""
    if descriptor := os.environ.pop("NEARLIGHT_JOURNAL", None):
        _current[:] = [_Journal(int(descriptor), root)]
        sys.meta_path.append(_current[0])
        _listen()


def stop() -> None:
    _current.clear()
