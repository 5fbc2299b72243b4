"""The benchmarks take turns, and one that fails or hangs costs the others nothing."""

import sys

import pytest

from benchmarks import __main__ as runner

PROGRAM = """
import sys, time
from benchmarks import harness

def measure():
    print("prepared", flush=True)
    assert sys.argv[1] != "unprepared"
    harness.wait_for_turn()
    yield {sys.argv[1]: 1}
    assert sys.argv[1] != "failing"
    time.sleep(600 * (sys.argv[1] == "hanging"))

harness.main(measure, prepares=True)
"""


@pytest.mark.slow
def test_all_prepare_before_any_measures_and_failures_are_reported(monkeypatch, capfd):
    monkeypatch.setenv("AIOGPU_DEVICE", "cpu")
    monkeypatch.setattr(runner, "command", lambda name: [sys.executable, "-c", PROGRAM, name])
    limits = {"unprepared": 60, "hanging": 1, "failing": 60, "sound": 60}
    assert runner.run(limits) == ["unprepared", "hanging", "failing"]
    printed = capfd.readouterr().out
    assert printed.rindex("prepared\n") < printed.index(".failing") < printed.index(".sound")


def test_a_name_stands_for_its_parts():
    assert list(runner.choose(["pool", "tokens.1b"])) == [
        "tokens.1b.crowd",
        "tokens.1b.steady",
        "pool",
    ]
    with pytest.raises(SystemExit, match="no benchmark 'token'"):
        runner.choose(["token"])
