"""Times ConvNeXt V2 models and blocks with and without nearlight.patch and torch.compile.

A step is forward and backward, in channels_last under bf16 autocast unless the case's name says otherwise.
Each compiled run has a process of its own. All compile side by side; then they are timed one at a time.
"""

import argparse
import json
import multiprocessing
import os
import sys
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from training_cases import AS_IS_MODES, CASES, MODES, TABLE_MODES, Case, select

FORMAT_VERSION = 1
KERNELS_SHOWN = 24
SECONDS_TO_EXIT = 5


def _serve(compile_threads: int, *arguments: Any) -> None:
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(compile_threads))
    from training_worker import serve  # only the workers pay for importing PyTorch

    serve(*arguments)


class Worker:
    def __init__(
        self, to_compile: tuple[Case, str] | None, options: argparse.Namespace, lock: str, threads: int
    ) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe: Connection
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(threads, theirs, to_compile, options, lock))
        self._process.start()
        theirs.close()
        self._failure = ""

    def _receive(self, timeout: float | None = None) -> dict[str, Any]:
        try:
            if self._pipe.poll(timeout):
                return dict(self._pipe.recv())
            self._failure = "not ready within --compile-timeout"
        except (EOFError, ConnectionError):
            self._failure = "its process failed"
        self._process.terminate()
        return {}

    def wait_until_ready(self, deadline: float) -> dict[str, Any]:
        return self._receive(max(0, deadline - time.monotonic()))

    def measure(self, case: Case, mode: str) -> dict[str, Any]:
        if self._failure:
            return {"error": self._failure}
        self._pipe.send((case, mode))
        return self._receive() or {"error": self._failure}

    def dismiss(self) -> None:
        self._pipe.close()

    def stop(self, deadline: float) -> None:
        self._process.join(max(0, deadline - time.monotonic()))
        self._process.terminate()
        self._process.join()


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    groups = ", ".join(dict.fromkeys(case.group for case in CASES))
    parser.add_argument(
        "cases",
        nargs="*",
        help=f"all, table, blocks, a group ({groups}) or a case's name; default: models",
    )
    parser.add_argument(
        "--modes",
        nargs="+",
        choices=MODES + AS_IS_MODES,
        help="default: the first four for models, without eager in the table; else compiled and patched",
    )
    parser.add_argument("--no-compile", action="store_true", help="leave out the modes that compile")
    parser.add_argument(
        "--peer",
        type=Path,
        metavar="FILE",
        help="compare with the `compiled` runs that --json wrote earlier, and do not repeat them",
    )
    parser.add_argument(
        "--breakdown",
        action="store_true",
        help="instead, list the kernels and errors of each variant; the default cases are then base",
    )
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--variant", help="force one of the library's GPU variants")
    parser.add_argument("--seconds", type=float, default=0.5, help="roughly how long to time each run")
    parser.add_argument(
        "--compile-timeout",
        type=float,
        default=900,
        metavar="SECONDS",
        help="go on without the runs that are not compiled by then",
    )
    parser.add_argument("--profile", action="store_true", help="list the GPU kernels of patched runs")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here, as they come")
    options = parser.parse_args()
    options.cases = options.cases or ["base" if options.breakdown else "models"]
    for word in options.cases:
        if not select(word):
            parser.error(
                f"no case or group is called {word!r}; the cases are {', '.join(case.name for case in CASES)}"
            )
    if options.json and not os.access(options.json.parent, os.W_OK):
        parser.error(f"cannot write to {options.json.parent}")
    model_modes = TABLE_MODES if "table" in options.cases else MODES
    options.cases = list(dict.fromkeys(case for word in options.cases for case in select(word)))
    if options.breakdown and (options.json or any(case.model or not case.trains for case in options.cases)):
        parser.error("--breakdown takes single blocks and layers in training, and no --json")
    try:
        options.peers = read_peers(options.peer) if options.peer else {}
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"--peer needs a file that --json wrote: {error!r}")
    options.runs = [
        (case, mode)
        for case in options.cases
        for mode in MODES + AS_IS_MODES
        if mode in (options.modes or (model_modes if case.model else ("compiled", "patched")))
        and not (options.no_compile and "compiled" in mode)
        and not (mode == "compiled" and case.name in options.peers)
    ]
    if not options.runs:
        parser.error("--no-compile and --peer leave none of --modes")
    return options


def read_peers(file: Path) -> dict[str, dict[str, Any]]:
    document = json.loads(file.read_text())
    results = [result for result in document["results"] if result["mode"] == "compiled" and "ms" in result]
    return {result["case"]: {**result, "device": document["device"]} for result in results}


def show(result: dict[str, Any], compiled: dict[str, Any]) -> None:
    line = f"{result['case']:<27}{result['mode']:<23}"
    if "error" in result:
        print(f"{line}failed: {result['error']}", flush=True)
        return
    peak, gpu = result["peak_mib"], result["gpu_ms"]
    line += f"{result['ms']:>9.3f}{result['host_ms']:>9.3f}{f'{gpu:.3f}' if gpu else '-':>9}"
    line += f"{f'{peak:.0f}' if peak else '-':>10}"
    if "patched" in result["mode"] and "ms" in compiled:
        line += f"   {compiled['ms'] / result['ms']:.2f}× speed"
        line += f" ({compiled['gpu_ms'] / gpu:.2f}× on the GPU alone)" if gpu else ""
        line += f", {peak / compiled['peak_mib']:.2f}× memory" if peak else ""
    print(line, flush=True)
    for kernel in result.get("kernels", [])[:KERNELS_SHOWN]:
        print(f"{kernel['us']:>12.1f} µs{kernel['calls']:>4}× {kernel['name'][:80]}", flush=True)


def _cell(result: dict[str, Any], peer: dict[str, Any]) -> str:
    if "ms" not in result:
        return "failed" if result else "-"
    speed, peak = f"{result['ms']:.2f} ms", result["peak_mib"]
    memory = f", {peak:.0f} MiB" if peak else ""
    if result is peer or "ms" not in peer:
        return speed + memory
    speed += f" ({peer['ms'] / result['ms']:.2f}×)"
    return speed + memory + (f" ({peak / peer['peak_mib']:.2f}×)" if peak else "")


def show_table(results: list[dict[str, Any]], cases: list[Case]) -> None:
    """The models in Markdown, with speed and peak memory against `compiled`."""
    found = {(result["case"], result["mode"]): result for result in results}
    print(f"\n| Model | Batch | {' | '.join(TABLE_MODES)} |\n|---|{'---:|' * (1 + len(TABLE_MODES))}")
    for case in cases:
        peer = found.get((case.name, "compiled"), {})
        cells = [_cell(found.get((case.name, mode), {}), peer) for mode in TABLE_MODES]
        print(f"| {case.name} | {case.batch} | {' | '.join(cells)} |")


def measure_all(
    options: argparse.Namespace, workers: dict[tuple[Case, str] | None, Worker]
) -> list[dict[str, Any]]:
    start, machine = time.monotonic(), {}
    for worker in workers.values():
        machine.update(worker.wait_until_ready(start + options.compile_timeout))
    if machine.get("device", "") is None:
        print("PyTorch sees no GPU; the toy cases run with --device cpu", file=sys.stderr)
        sys.exit(2)
    for device in {peer["device"] for peer in options.peers.values()}:
        print(f"`compiled` is taken from {options.peer}, an earlier run on {device}")
    print(
        ", ".join(f"{name} {value}" for name, value in machine.items()),
        f"(ready in {time.monotonic() - start:.0f} s)",
    )
    print(
        f"{'case':<27}{'mode':<23}{'ms':>9}{'host ms':>9}{'GPU ms':>9}{'peak MiB':>10}   against compiled",
        flush=True,
    )
    results: dict[tuple[Case, str], dict[str, Any]] = {}
    for run in options.runs:
        case, mode = run
        worker = workers[run if run in workers else None]
        results[run] = {"case": case.name, "mode": mode, "batch": case.batch, **worker.measure(case, mode)}
        show(results[run], results.get((case, "compiled"), options.peers.get(case.name, {})))
        if options.json:
            document = {
                "version": FORMAT_VERSION,
                **machine,
                "variant": options.variant,
                "results": list(results.values()),
            }
            options.json.write_text(json.dumps(document, indent=1) + "\n")
    return list(results.values())


def main() -> int:
    options = parse_options()
    if options.breakdown:
        from training_breakdown import break_down

        return break_down(options.cases, options.device, options.variant)
    jobs = list(dict.fromkeys(run if "compiled" in run[1] else None for run in options.runs))
    threads = max(1, len(os.sched_getaffinity(0)) // max(1, len(jobs) - (None in jobs)))
    workers: dict[tuple[Case, str] | None, Worker] = {}
    with tempfile.NamedTemporaryFile() as lock:
        try:
            for job in jobs:
                workers[job] = Worker(job, options, lock.name, threads)
            results = measure_all(options, workers)
        finally:
            for worker in workers.values():
                worker.dismiss()
            deadline = time.monotonic() + SECONDS_TO_EXIT
            for worker in workers.values():
                worker.stop(deadline)
    if models := [case for case in options.cases if case.model]:
        show_table([*options.peers.values(), *results], models)
    return int(any("error" in result for result in results))


if __name__ == "__main__":
    sys.exit(main())
