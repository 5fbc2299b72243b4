"""Builds the pump without Python, and runs main.cpp under each sanitizer."""

import os
import shlex
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

pytestmark = [pytest.mark.sanitizer, pytest.mark.slow, pytest.mark.timeout(600)]

HERE = Path(__file__).parent
PUMP = HERE.parents[2] / "aiogpu" / "_pump"
COMPILER = shlex.split(os.environ.get("CXX") or "c++")
SANITIZERS = {"thread": "thread", "address": "address,undefined"}
ROUNDS = 40
DEADLINE = 240

# Each must happen in a stress run, or the run says nothing about it.
EVENTS = {
    *("finished", "dropped", "incomplete", "abandoned", "overdue"),
    *("refused", "client", "dependency failed", "dependency dropped", "fault", "closed"),
    *("amended", "granted", "leased", "spread", "parallel", "graph launches", "chunked"),
    *("helper threads", "copier threads", "stalls", "paused", "flags", "bundles"),
    *("calls", "rows", "large rows", "split calls", "full batches", "eager batches"),
}


def build_command(sanitizer, source, program):
    flags = ["-std=c++17", "-Og", "-g1", "-pthread", "-D_GLIBCXX_ASSERTIONS", f"-I{PUMP}"]
    checks = [f"-fsanitize={SANITIZERS[sanitizer]}", "-fno-sanitize-recover=all"]
    return [*COMPILER, *flags, *checks, source, "-o", program]


def run(*command):
    environment = {**os.environ, "TSAN_OPTIONS": "halt_on_error=1"}
    return subprocess.run(
        command, capture_output=True, text=True, timeout=DEADLINE, env=environment, check=False
    )


def fixed_addresses():
    """Older sanitizer runtimes cannot start where the kernel randomizes addresses widely."""
    prefix = ["setarch", os.uname().machine, "-R"]
    return prefix if shutil.which("setarch") and run(*prefix, "true").returncode == 0 else []


def why_unusable(sanitizer, folder):
    if not shutil.which(COMPILER[0]):
        return f"there is no compiler named {COMPILER[0]}"
    source, program = folder / "empty.cpp", folder / "empty"
    source.write_text("int main() {}\n")
    result = run(*build_command(sanitizer, source, program))
    if result.returncode == 0:
        result = run(*fixed_addresses(), program)
    return result.returncode and f"-fsanitize={sanitizer} does not work here: {result.stderr}"


def build(sanitizer, folder):
    """Returns the program, or the reason why this compiler cannot make it."""
    if reason := why_unusable(sanitizer, folder):
        return reason
    # As one translation unit, so that the standard headers are compiled once.
    sources = [
        *sorted(PUMP.glob("core/**/*.cpp")),
        PUMP / "devices/cpu_device.cpp",
        HERE / "main.cpp",
    ]
    whole, program = folder / "whole.cpp", folder / "pump_test"
    whole.touch()
    included = [part for source in sources for part in ("-include", source)]
    built = run(*build_command(sanitizer, whole, program), *included)
    assert built.returncode == 0, built.stderr
    return program


@pytest.fixture(scope="module")
def builds(tmp_path_factory):
    with ThreadPoolExecutor() as pool:
        return {
            each: pool.submit(build, each, tmp_path_factory.mktemp(each)) for each in SANITIZERS
        }


@pytest.fixture(params=SANITIZERS)
def pump_test(request, builds):
    program = builds[request.param].result()
    if isinstance(program, str):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(program)

    def run_program(*arguments):
        result = run(*fixed_addresses(), program, *map(str, arguments))
        assert (result.returncode, result.stderr) == (0, ""), result.stderr
        return result.stdout

    return run_program


def test_random_work_settles_with_the_results_of_submission_order(pump_test):
    rows = (line.split(": ") for line in pump_test("stress", 1, ROUNDS).splitlines())
    assert {event for event, times in rows if int(times) > 0} == EVENTS


@pytest.mark.parametrize("pump_test", ["address"], indirect=True)  # these use one thread
def test_failures_spread_exactly_and_crowds_stay_linear(pump_test):
    assert pump_test("scenarios", 10_000) == ""
