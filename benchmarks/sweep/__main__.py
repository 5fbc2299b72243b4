"""`python -m benchmarks.sweep [part of a name ...]`. Fails unless 95% capture and none is wrong."""

import collections
import concurrent.futures
import contextlib
import importlib.metadata
import json
import os
import subprocess
import sys
import tempfile
import time

from benchmarks import harness
from benchmarks.sweep.architectures import ARCHITECTURES

LEAST_SHARE = 0.95
_LOG_LINES = 45


def work_through(names, results):
    """Keeps one worker busy, and replaces it if an architecture ends it."""
    command = [sys.executable, "-m", "benchmarks.sweep.worker"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    while names:
        with (
            tempfile.TemporaryFile("a+", errors="replace") as log,
            contextlib.suppress(IndexError, BrokenPipeError),  # another thread took the last name
            subprocess.Popen(command, stderr=log, env=environment, **pipes) as worker,
        ):
            while ask(worker, log, names.popleft(), results):
                pass


def ask(worker, log, name, results):
    """Returns whether the worker can go on."""
    log.truncate(0)
    results[name] = result = {"outcome": "crashed"}
    print(name, file=worker.stdin, flush=True)
    if line := worker.stdout.readline():
        result |= json.loads(line)
    else:
        log.seek(0)
        result["cause"] = "".join(log.readlines()[-_LOG_LINES:])
    return result.pop("healthy", False)


def report(results):
    for name, result in results.items():
        figures = (f"{k}={v}" for k, v in result.items() if k not in ("outcome", "cause"))
        print(f"{name:<48} {result['outcome']:<9}", *figures)
    causes = collections.defaultdict(list)
    for name, result in results.items():
        if "cause" in result:
            # One fault in aiogpu gives many architectures the same text.
            causes[result["cause"].replace(name.partition("/")[2], "<model>")].append(name)
    for cause, names in causes.items():
        print(f"\n== {', '.join(names)}\n{cause}")


def save(results):
    machine = harness.describe_machine()
    for library in {ARCHITECTURES[name].library for name in results}:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            machine["versions"][library] = importlib.metadata.version(library)
    if machine["cuda"]:
        rows = {name: {"kind": ARCHITECTURES[name].kind} | each for name, each in results.items()}
        for row in rows.values():
            row.pop("cause", None)  # which has this machine's paths
        harness.RESULTS.mkdir(parents=True, exist_ok=True)
        record = json.dumps({"machine": machine, "architectures": rows}, indent=1)
        (harness.RESULTS / "sweep.json").write_text(record + "\n")


def main(parts):
    chosen = [name for name in ARCHITECTURES if any(part in name for part in parts or [""])]
    if not chosen:
        sys.exit(f"No architecture's name contains any of {parts}.")
    names, results, began = collections.deque(chosen), {}, time.monotonic()
    count = min(len(os.sched_getaffinity(0)), len(names))
    with concurrent.futures.ThreadPoolExecutor(count) as threads:
        list(threads.map(work_through, [names] * count, [results] * count))
    report(results := {name: results[name] for name in chosen})
    outcomes = collections.Counter(each["outcome"] for each in results.values())
    print(f"\n{dict(outcomes)} in {time.monotonic() - began:.0f} s")
    if not parts:
        save(results)
    is_sound = set(outcomes) <= {"captured", "refused"}
    sys.exit(not is_sound or outcomes["captured"] < LEAST_SHARE * len(chosen))


if __name__ == "__main__":
    main(sys.argv[1:])
