"""What has been released keeps working. Names and optional parameters may be added."""

import ast
from pathlib import Path

import pytest
from support.public_surface import surface

import aiogpu

# Printed by support/public_surface.py for version 0.1.0. Add to it at each release.
RELEASED = Path(__file__).parent / "fixtures" / "released-api.txt"


@pytest.fixture(scope="module")
def released():
    lines = RELEASED.read_text().splitlines()
    return {name: declaration for name, _, declaration in (line.partition(": ") for line in lines)}


@pytest.fixture(scope="module")
def current():
    return surface()


def accepts_every_call(new, old):
    """Whether each call that fits the declaration `old` means the same under `new`."""
    if not new or new.startswith("async") != old.startswith("async"):
        return False
    (new_positions, new_keywords, new_defaults, new_stars) = parse(new)
    (old_positions, old_keywords, old_defaults, old_stars) = parse(old)
    added = ({*new_positions} | new_keywords) - ({*old_positions} | old_keywords)
    return (
        new_positions[: len(old_positions)] == old_positions
        and ("*" not in old_stars or new_positions == old_positions)
        and ("**" not in old_stars or not new_keywords - old_keywords or "*" not in old_stars)
        and old_keywords <= new_keywords
        and old_stars <= new_stars
        and old_defaults.items() <= new_defaults.items()
        and added <= new_defaults.keys()
    )


def parse(declaration):
    found = ast.parse(f"def f{declaration.removeprefix('async ')}: ...").body[0].args
    positions = [each.arg for each in found.posonlyargs + found.args]
    defaults = [
        *zip(reversed(positions), reversed(found.defaults), strict=False),
        *zip([each.arg for each in found.kwonlyargs], found.kw_defaults, strict=True),
    ]
    return (
        positions,
        {each.arg for each in found.args + found.kwonlyargs},
        {name: ast.unparse(value) for name, value in defaults if value is not None},
        {star for star, present in [("*", found.vararg), ("**", found.kwarg)] if present},
    )


def test_no_name_flag_or_route_is_gone(released, current):
    assert [name for name in released if name not in current] == []


def test_every_call_that_worked_still_does(released, current):
    changed = [
        (name, old, current[name])
        for name, old in released.items()
        if old and name in current and not accepts_every_call(current[name], old)
    ]
    assert changed == []


def test_attributes_that_only_instances_have():
    module = aiogpu.Module("__global__ void k() {}")
    assert (module["k"].name, module["k"].module) == ("k", module)
    assert hasattr(aiogpu.CompileError("failed"), "log")


@pytest.mark.parametrize(
    ("old", "new", "compatible"),
    [
        ("(a, *, b=1)", "(a, c=2, *, b=1, d=3)", True),
        ("(a, *, b)", "(a, b=1)", True),
        ("(a, /)", "(a, **more)", True),
        ("(a, b)", "(b, a)", False),
        ("(a, b=1)", "(a, *, b=1)", False),
        ("(a)", "(a, /)", False),
        ("(a)", "(a, *, b)", False),
        ("(a=1)", "(a=2)", False),
        ("(a=1)", "(a)", False),
        ("(*, a=1)", "()", False),
        ("(*args)", "(a=1, *args)", False),
        ("(f, /, *args, **kwargs)", "(f, /, *args, a=1, **kwargs)", False),
        ("(**options)", "()", False),
        ("(a)", "async (a)", False),
        ("(a)", "", False),
    ],
)
def test_the_comparison(old, new, compatible):
    assert accepts_every_call(new, old) == compatible
