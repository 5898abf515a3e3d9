"""Imports PyTorch once, and forks the judge's children from here. It never touches a GPU or a user's code.

A request holds a child's environment settings, and the descriptors that become its 0, 1, 2 and so on. Like a
child that is started anew, it runs under a keeper of its own, and the keeper's parent is the judge.
"""

import contextlib
import ctypes
import gc
import importlib
import os
import signal
import socket
import struct
import sys
import time

_CHANNEL = 3
_MOST_DESCRIPTORS = 16
_LARGEST_REQUEST = 1 << 18
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_prctl = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, *[ctypes.c_ulong] * 4)(("prctl", ctypes.CDLL(None)))


def _end_with(parent: int, ending: signal.Signals) -> None:
    os.setsid()
    _prctl(_PR_SET_PDEATHSIG, ending, 0, 0, 0)
    if os.getppid() != parent:
        os._exit(0)


def _fork_under_keeper(keeper: str, judge: int, channel: socket.socket) -> None:
    """Returns in the new child only. This process ends, so that the judge adopts the keeper."""
    first = os.getpid()
    signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals())
    if os.fork() != 0:
        os._exit(0)
    while os.getppid() == first:
        time.sleep(0.0005)
    _end_with(judge, signal.SIGTERM)
    _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    keeper_id = os.getpid()
    channel.send(struct.pack("i", keeper_id))
    if child := os.fork():
        os.execv(keeper, [keeper, "--adopt", str(child)])
    _end_with(keeper_id, signal.SIGKILL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


def _take_over(settings: bytes, descriptors: list[int]) -> None:
    os.closerange(_CHANNEL, _MOST_DESCRIPTORS)
    for number, descriptor in enumerate(descriptors):
        os.dup2(descriptor, number)
        os.close(descriptor)
    for setting in settings.split(b"\0")[:-1]:
        name, _, value = setting.partition(b"=")
        os.environb[name] = value
    # Or a solution would draw the same numbers as the reference.
    sys.modules["torch"].default_generator.seed()
    if generator := sys.modules.get("numpy.random"):
        generator.seed()


def _warm_triton() -> None:
    """Before its first kernel, each process would hash Triton's own library, of 400 MB."""
    with contextlib.suppress(Exception):  # a solution that needs Triton will meet the fault itself
        importlib.import_module("triton.language")
        importlib.import_module("triton.runtime.cache").triton_key()


def become_child(keeper: str) -> None:
    """Returns once in each child. The process that called it ends with the judge."""
    judge = os.getppid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    # No library may get a number that a child's descriptors will take.
    for number in range(_CHANNEL + 1, _MOST_DESCRIPTORS):
        os.dup2(0, number)
    importlib.import_module("nearlight_child.callee")
    if os.environ.pop("NEARLIGHT_WARM_TRITON", None):
        _warm_triton()
    gc.freeze()  # a collection would copy every page
    channel = socket.socket(fileno=_CHANNEL)
    while True:
        settings, descriptors, _, _ = socket.recv_fds(channel, _LARGEST_REQUEST, _MOST_DESCRIPTORS)
        if not descriptors:
            os._exit(0)
        if (first := os.fork()) == 0:
            break
        for descriptor in descriptors:
            os.close(descriptor)
        if os.waitpid(first, 0)[1] != 0:
            os._exit(1)
    _fork_under_keeper(keeper, judge, channel)
    channel.detach()
    with contextlib.suppress(OSError):
        os.chdir(f"/proc/{judge}/cwd")  # a worker follows its owner from folder to folder
    _take_over(settings, descriptors)
