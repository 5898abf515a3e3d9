"""Times `nearlight record rank` on stores of growing size, made of altered copies of one record."""

import argparse
import hashlib
import json
import random
import resource
import subprocess
import tempfile
import time
from datetime import datetime, timedelta
from pathlib import Path

import rfc8785

ROOT = Path(__file__).resolve().parent.parent


def add_copies(record: Path, folder: Path, numbers: range) -> None:
    """Each is another run of the same group, with a time and a date of its own and a digest to match."""
    text = record.read_text()
    document = json.loads(text)
    run = {key: document["run"][key] for key in ("apiVersion", "kind", "spec")}
    latency = next(found for found in run["spec"]["measurements"] if found["metric"] == "latency")
    ends = run["spec"]["timing"]["latencyNs"]["confidence95"]
    value, (low, high) = latency["value"], ends
    head, tail = text[: text.index('"digest"')], text[text.index('\n "protocol"') :]
    for number in numbers:
        scale = random.Random(number).uniform(1, 10)
        latency["value"] = round(value * scale)
        ends[:] = round(low * scale), round(high * scale)
        run["spec"]["observedAt"] = (datetime(2026, 1, 1) + timedelta(seconds=number)).isoformat() + "Z"
        digest = "sha256:" + hashlib.sha256(rfc8785.dumps(run)).hexdigest()
        manifest = json.dumps(document["run"], indent=1)
        (folder / f"{number}.json").write_text(f'{head}"digest": "{digest}",\n "run": {manifest},{tail}')


def processor_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def time_ranking(program: Path, folder: Path, count: int) -> tuple[float, float]:
    """Seconds on the clock, and of all threads together."""
    start, used = time.perf_counter(), processor_seconds()
    done = subprocess.run([program, "record", "rank", folder], capture_output=True, check=True)
    seconds = time.perf_counter() - start, processor_seconds() - used
    if f" {count} ranked".encode() not in done.stdout[:1000]:
        raise SystemExit(f"not all {count} records were ranked: {done.stderr[:1000]!r}")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("record", type=Path, help="a record of a run that passed")
    parser.add_argument("--counts", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--nearlight", type=Path, default=ROOT / "build" / "bin" / "nearlight")
    arguments = parser.parse_args()
    print(f"records of {arguments.record.stat().st_size / 1000:.0f} kB; the best of three")
    print(f"{'records':>8} {'wall s':>8} {'CPU s':>8}")
    with tempfile.TemporaryDirectory() as name:
        made = 0
        for count in sorted(arguments.counts):
            add_copies(arguments.record, Path(name), range(made, count))
            made = count
            walls, used = zip(
                *(time_ranking(arguments.nearlight, Path(name), count) for _ in range(3)), strict=True
            )
            print(f"{count:8} {min(walls):8.2f} {min(used):8.2f}", flush=True)


if __name__ == "__main__":
    main()
