"""Each `#include` finds the header that a compiler would, as it was at the declaration."""

import os
import re

import pytest

from aiogpu._program.module import Module

pytestmark = pytest.mark.usefixtures("empty_cache")

GET = "\n__global__ void get(int* out) { *out = VALUE; }\n"
UNUSED_MACRO = "#ifdef EXTRA\n#include EXTRA\n#endif\n"


@pytest.fixture(params=["cpu", "nvrtc"])
def value_of(request):
    if request.param == "cpu":
        rig = request.getfixturevalue("cpu_rig")
        return lambda module: rig.answer(module["get"])
    request.getfixturevalue("cupy")
    # Not the architecture that `save` stores, so that the source is compiled.
    return lambda module: int(re.search(r"mov\.\w+\s+%r\d+, (\d+);", module.ptx("sm_90"))[1])


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.mark.parametrize(
    ("text", "option"),
    [
        pytest.param('#include "{root}/far/value.h"', "-w", id="absolute"),
        pytest.param("#include <{root}/far/../far/value.h>", "-w", id="absolute in brackets"),
        pytest.param('#include "relay.h"', "-w", id="absolute in a header"),
        pytest.param('#include "../far/value.h"\n#include "relay.h"', "-w", id="both ways"),
        pytest.param('#include "{root}/link/value.h"\n#include "relay.h"', "-w", id="by a link"),
        pytest.param(f'{UNUSED_MACRO}#include "relay.h"', "-w", id="beside a macro"),
        pytest.param("", "--pre-include={root}/far/value.h", id="forced, absolute"),
        pytest.param("", "--pre-include=relay.h", id="forced, beside"),
    ],
)
def test_a_header_is_read_once_however_it_is_named(value_of, tmp_path, cupy, text, option):
    files = {
        "code/k.cu": text.format(root=tmp_path) + GET,
        "code/relay.h": f'#include "{tmp_path}/far/value.h"',
        "far/value.h": "#pragma once\nconst int VALUE = 111;",
    }
    write(tmp_path, files)
    (tmp_path / "link").symlink_to("far")
    module = Module.from_file(tmp_path / "code/k.cu", options=[option.format(root=tmp_path)])
    write(tmp_path, {"far/value.h": "const int VALUE = 222;"})
    assert value_of(module) == 111
    module.save(tmp_path / "m.aiogpu")
    for name in files:
        (tmp_path / name).unlink()
    assert value_of(Module.load(tmp_path / "m.aiogpu")) == 111


@pytest.mark.parametrize("include", ["<config.h>", '"config.h"', f"<config.h>\n{UNUSED_MACRO}"])
def test_a_header_beside_the_source_hides_none_of_a_librarys(value_of, tmp_path, include):
    files = {
        "my code/k.cu": f'#include "config.h"\n#include <lib.h>\n#define VALUE MINE + THEIRS{GET}',
        "my code/config.h": "#define MINE 100\n#define THEIRS 1",
        "api/lib.h": f"#undef THEIRS\n#include {include}",
        "detail/config.h": "#define THEIRS 20",
    }
    write(tmp_path, files)
    directories = [tmp_path / "api", tmp_path / "detail"]
    assert value_of(Module.from_file(tmp_path / "my code/k.cu", include_dirs=directories)) == 120


def test_an_include_may_climb_out_of_a_linked_folder(value_of, tmp_path):
    files = {
        "real/code/k.cu": f'#include "../parts/a.h"{GET}',
        "real/parts/a.h": '#include "b.h"',
        "real/parts/b.h": "#define VALUE 5",
    }
    write(tmp_path, files)
    (tmp_path / "link").symlink_to("real/code")
    assert value_of(Module.from_file(tmp_path / "link/k.cu")) == 5


def test_a_saved_include_may_climb_out_and_back(value_of, tmp_path, cupy):
    write(tmp_path, {"src/k.cu": f'#include "../src/a.h"{GET}', "src/a.h": "#define VALUE 5"})
    Module.from_file(tmp_path / "src/k.cu").save(tmp_path / "m.aiogpu")
    assert value_of(Module.load(tmp_path / "m.aiogpu")) == 5


def test_a_header_that_appears_after_the_declaration_is_not_cached(value_of, tmp_path):
    for value in (5, 6):
        module = Module(f'#include "{tmp_path}/late.h"{GET}')
        write(tmp_path, {"late.h": f"#define VALUE {value}"})
        assert value_of(module) == value
        (tmp_path / "late.h").unlink()


def test_an_absolute_include_outlives_the_working_directory(cpu_rig, tmp_path, monkeypatch):
    write(tmp_path, {"value.h": "#define VALUE 1"})
    (tmp_path / "passing").mkdir()
    with monkeypatch.context() as patch:
        patch.chdir(tmp_path / "passing")
        module = Module(f'#include "{tmp_path}/value.h"{GET}')
    (tmp_path / "passing").rmdir()
    write(tmp_path, {"value.h": "#define VALUE 2"})
    cpu_rig.library.prepare_reload(module, None).swap()
    assert cpu_rig.answer(module["get"]) == 2


def test_nvrtc_takes_a_folder_whose_name_is_not_utf8(tmp_path, cupy):
    folder = tmp_path / os.fsdecode(b"caf\xe9")
    write(folder, {"k.cu": f'#include "value.h"{GET}', "value.h": "#define VALUE 4711"})
    assert "4711" in Module.from_file(folder / "k.cu").ptx()


def test_text_keeps_the_working_directory_of_its_declaration(cpu_rig, tmp_path, monkeypatch):
    write(tmp_path, {"a/near.h": "#define NEAR 1", "b/near.h": "", "far.h": "#define FAR 10"})
    monkeypatch.chdir(tmp_path / "a")
    module = Module(f'#include "near.h"\n#include "{tmp_path}/far.h"\n#define VALUE NEAR+FAR{GET}')
    monkeypatch.chdir(tmp_path / "b")
    write(tmp_path, {"a/near.h": "#define NEAR 2", "far.h": "#define FAR 20"})
    cpu_rig.library.prepare_reload(module, None).swap()
    assert cpu_rig.answer(module["get"]) == 22
