import gc
import os
import re
import sys
import tempfile

import pytest

# Commands that tests start run Python solutions with this interpreter, whose PyTorch is known to exist.
os.environ.setdefault("NEARLIGHT_PYTHON", sys.executable)
# The tests run side by side and compile little, so a pool of compilers would only import PyTorch once more.
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
# The workers of a parallel run inherit this one, and so build a kernel only once.
_cache = tempfile.TemporaryDirectory(prefix="nearlight-cache-")
os.environ.setdefault("NEARLIGHT_TESTS_CACHE", _cache.name)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The imported libraries are many objects, which every garbage collection would visit again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_unconfigure():
    gc.unfreeze()  # or native modules report them as leaked


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.get_closest_marker("slow") is None)
    for item in items:
        parameters = item.name.partition("[")[2]
        if re.search(r"\bcpu\b", parameters) and not re.search(r"\bcuda\b", parameters):
            continue
        words = [parameters, *item.fixturenames, *item.function.__code__.co_consts]
        if "gpu" in item.originalname or any(re.search(r"\b(cuda|gpu)\b", str(word)) for word in words):
            item.add_marker("gpu")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and "needs a GPU" in str(report.longrepr) and not item.get_closest_marker("gpu"):
        report.outcome, report.longrepr = (
            "failed",
            "`make gpu-check` would miss this test; put gpu in its name",
        )
    return report
