"""Runs the command as a user does, on tasks that are written for the occasion."""

import json
import os
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from built_command import run_command
from needed_device import require

ROOT = Path(__file__).resolve().parents[2]
KERNELS = Path(__file__).parent / "kernels"
DEVICES = ["cpu", "cuda"]
COPY = (ROOT / "examples/spin/reference.cpp").read_text()
ENTRY = """#include <nearlight/task.h>
#define DATA(type, tensor) static_cast<type*>((tensor).data)
int nearlight_task_run(const DLTensor* in, size_t, const DLTensor* out, size_t,
                       const nearlight_task_context* context) {
  %s
  return 0;
}
"""
HEAD = 'schema_version = "1.1"\n[task]\nname = "test/own"\n[metadata.kernel]\n'

ENVIRONMENT = {"NEARLIGHT_CACHE": os.environ["NEARLIGHT_TESTS_CACHE"]} | os.environ


def run(*arguments, cwd=None, **settings):
    return run_command(*arguments, cwd=cwd, env=ENVIRONMENT | settings)


@dataclass
class Outcome:
    code: int
    out: str
    err: str
    report: dict
    trace: list

    @property
    def cases(self):
        assert self.report, self.out + self.err
        return self.report["cases"]


def evaluate(*arguments, device="cpu", **settings):
    require(device)
    with tempfile.TemporaryDirectory() as folder:
        report, trace = Path(folder, "report.json"), Path(folder, "trace.jsonl")
        done = run("eval", *arguments, "--device", device, "--json", report, "-o", trace, **settings)
        report = json.loads(report.read_text()) if report.exists() else {}
        return Outcome(done.returncode, done.stdout, done.stderr, report, read_trace(trace))


def read_trace(file):
    return [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []


def write(folder, **files):
    folder.mkdir(exist_ok=True)
    for name, text in files.items():
        (folder / name.replace("_", ".")).write_text(text)
    return folder


def copy_task(
    folder, cases="{ KIND = 0, timed = false }", dtype="float32", gate=None, size=4096, name="copy"
):
    """y = x, with a scalar input that tells a solution what to do."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "reference.cpp").write_text(COPY)
    (folder / "task.toml").write_text(f"""schema_version = "1.1"
[task]
name = "test/{name}"
[metadata.kernel]
axes = {{ N = {size} }}
inputs = [{{ name = "x", dtype = "{dtype}", shape = ["N"] }},
          {{ name = "kind", dtype = "int64", value = "KIND" }}]
outputs = [{{ name = "y", dtype = "{dtype}", shape = ["N"], widen = false }}]
bytes = "{8 if dtype == "float32" else 4}*N"
gate = {gate or '{ kind = "relative_l2", limit = 1e-5 }'}
cases = [{cases}]
""")
    return folder


def native_solution(folder, device):
    return shutil.copy(KERNELS / "dishonest.cpp", folder / f"kernel.{'cu' if device == 'cuda' else 'cpp'}")
