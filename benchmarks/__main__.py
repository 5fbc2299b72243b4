"""Runs the benchmarks, or those that are named, each in a process of its own.

Importing libraries and starting servers takes longer than measuring. So all processes prepare side
by side, and stop themselves. They then measure one at a time, while the others stay stopped.
A whole run with no failure ends by rewriting the published figures.
"""

import contextlib
import os
import signal
import subprocess
import sys
import time

from aiogpu._devices.cuda.discovery import gpu_present
from benchmarks import harness, report

ONLY_BY_NAME = {"soak": 200}  # a check, which publishes no figures
SECONDS_TO_PREPARE = 180


def command(name):
    module, *part = name.split(".")
    return [sys.executable, "-m", f"benchmarks.{module}", *part]


class Benchmark(contextlib.AbstractContextManager):
    def __init__(self, name):
        self._process = subprocess.Popen(
            command(name),
            stdin=subprocess.DEVNULL,
            env=os.environ | {harness.TAKES_TURNS: "1"},
            process_group=0,
        )

    def state(self):
        """It leaves an ended process unreaped, so that its group's id cannot be reused."""
        options = os.WSTOPPED | os.WEXITED | os.WNOHANG | os.WNOWAIT
        if (change := os.waitid(os.P_PID, self._process.pid, options)) is None:
            return "running"
        if change.si_code == os.CLD_STOPPED:
            return "ready"
        return "failed" if change.si_status else "done"

    def take_turn(self, seconds):
        os.kill(self._process.pid, signal.SIGCONT)
        deadline = harness.clock() + seconds
        while (state := self.state()) in ("ready", "running"):
            if harness.clock() > deadline:
                return "out of time"
            time.sleep(0.1)
        return state

    def __exit__(self, *_):
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)  # with its servers
            self._process.wait()


def show(name, outcome, start):
    print(f"== {name}: {outcome} after {harness.clock() - start:.0f} s", flush=True)


def prepare(benchmarks):
    """The names of those that became ready. The others are ended."""
    start, preparing, ready = harness.clock(), dict(benchmarks), set()
    while preparing:
        time.sleep(0.1)
        is_late = harness.clock() > start + SECONDS_TO_PREPARE
        for name, benchmark in list(preparing.items()):
            if (state := benchmark.state()) == "running" and not is_late:
                continue
            show(name, "out of time" if state == "running" else state, start)
            del preparing[name]
            ready.add(name) if state == "ready" else benchmark.__exit__()
    return [name for name in benchmarks if name in ready]


def run(limits):
    """The names of those that failed."""
    failed, began = list(limits), harness.clock()
    with contextlib.ExitStack() as stack:
        benchmarks = {name: stack.enter_context(Benchmark(name)) for name in limits}
        for name in prepare(benchmarks):
            start = harness.clock()
            with benchmarks[name] as benchmark:
                outcome = benchmark.take_turn(limits[name])
            show(name, outcome, start)
            if outcome == "done":
                failed.remove(name)
    show("all", f"{len(failed)} of {len(limits)} failed", began)
    return failed


def choose(names):
    """A name stands for all its parts."""
    known = report.BENCHMARKS | ONLY_BY_NAME
    parts = {name: [each for each in known if f"{each}.".startswith(f"{name}.")] for name in names}
    if unknown := [name for name in names if not parts[name]]:
        sys.exit(f"There is no benchmark {unknown[0]!r}. Choose from {', '.join(known)}.")
    return {name: known[name] for name in known if any(name in each for each in parts.values())}


def main(names):
    limits = choose(names) or report.BENCHMARKS
    if not gpu_present():
        sys.exit("The benchmarks compare aiogpu with CuPy, so they need an NVIDIA GPU.")
    if failed := run(limits):
        sys.exit(f"These failed: {' '.join(failed)}")
    if not names:
        report.main()


if __name__ == "__main__":
    main(sys.argv[1:])
