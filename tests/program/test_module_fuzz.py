"""Seeded property tests: parsers recover what was written, and refuse the rest cleanly."""

import contextlib
import functools
import hashlib
import json
import struct
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from aiogpu._errors import AiogpuError
from aiogpu._program.binary import declared, images, saved
from aiogpu._program.binary.mangling import kernel_name
from aiogpu._program.compiling import probe
from aiogpu._program.module import Module
from aiogpu._program.names import canonical
from aiogpu._program.scan import scan
from aiogpu._program.source import Source

pytestmark = pytest.mark.slow

seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=200,
    suppress_health_check=[HealthCheck.too_slow],
)
SAVED = (Path(__file__).parents[1] / "fixtures" / "scale-v1.aiogpu").read_bytes()
identifiers = st.text("abXY_09", max_size=5).map("k{}".format)
gaps = st.sampled_from([" ", "\n", " /* ), __global__ void f( */ ", " // }; .entry g(\n"])
CPP_WORDS = (
    "__global__ __device__ __constant__ void f ns template namespace extern const float struct "
    'using __launch_bounds__ ( ) { } < > [ ] ; , * = :: ... " \' /* */ // \\ R"( #define #if 0 '
    "#endif #include .entry .param .u64 .b8 .align .version .target sm_90 8 é"
)
soup = st.lists(st.sampled_from([*CPP_WORDS.split(), "\n"]), max_size=30).map(" ".join)


@st.composite
def damaged(draw, data):
    changed = bytearray(data)
    # Headers and tables are at the two ends.
    places = st.integers(0, 63) | st.integers(-900, -1) | st.integers(0, len(data) - 1)
    for place, byte in draw(st.lists(st.tuples(places, st.integers(0, 255)), max_size=6)):
        changed[place] = byte
    return bytes(changed[: draw(st.none() | st.integers(0, len(data)))])


@seeded
@given(st.dictionaries(identifiers, st.lists(identifiers, max_size=4), max_size=3), st.data())
def test_the_scan_finds_what_was_written(kernels, data):
    types = st.sampled_from(["int", "const float* __restrict__", "A<B<1>, 2>", "struct ns::S*"])
    starts = st.sampled_from(
        ["__global__ void", 'extern "C" __global__ void __launch_bounds__(1,2)']
    )
    text = "namespace ns {"
    for name, parameters in kernels.items():
        listed = ",".join(f"{data.draw(types)}{data.draw(gaps)}{each}" for each in parameters)
        text += f"{data.draw(starts)}{data.draw(gaps)}{name}({listed}) {{ f(\"}}\", '{{', 1'0); }}"
    outline = scan([text + "}"])
    found = {name: list(kernel.parameter_names) for name, kernel in outline.kernels.items()}
    assert found == {f"ns::{name}": parameters for name, parameters in kernels.items()}
    assert outline.complete


@seeded
@given(st.dictionaries(identifiers, st.lists(st.integers(1, 99), max_size=4), max_size=3), gaps)
def test_ptx_entries_are_read_as_written(kernels, gap):
    def spell(size):
        return f".param{gap}.u{8 * size} p" if size in (1, 2, 4, 8) else f".param .b8 p[{size}]"

    text = ".version 8.0\n.func helper(.param .u32 x) {}\n" + "".join(
        f".visible .entry{gap}{name}({','.join(map(spell, sizes))}{gap}) {{ ret; }}\n"
        for name, sizes in kernels.items()
    )
    entries = images.read_ptx(text).entries
    assert {k: [p.size for p in e.signature.parameters] for k, e in entries.items()} == kernels


@seeded
@given(st.sampled_from(["", ".version 8.0\n"]), soup, soup | st.text())
def test_any_text_is_declared_or_cleanly_refused(start, text, name):
    with contextlib.suppress(AiogpuError):
        module = Module(start + text)
        assert all(module[listed].name == listed for listed in module)
        assert module[name] is module[canonical(name)]
    with contextlib.suppress(AiogpuError):
        assert all(p.size or p.kind == "struct" for p in declared.parse("k", text).parameters)


@seeded
@given(st.lists(identifiers, min_size=2, max_size=4), st.integers(0, 999))
def test_mangled_names_are_read_as_written(scopes, number):
    nested = "".join(f"{len(scope)}{scope}" for scope in scopes)
    assert kernel_name(f"_ZN{nested}IfLi{number}EEEvPT_") == f"{'::'.join(scopes)}<float, {number}>"


@seeded
@given(st.text("NIJELSTPKvify_0129", max_size=30), st.lists(st.integers(0, 2**64), max_size=3))
def test_any_mangled_name_is_read_or_cleanly_refused(tail, codes):
    assert kernel_name(f"_Z{tail}")
    mangled = f"12aiogpu_codesIJ{''.join(f'Ly{code}E' for code in codes)}EE{tail}"
    with contextlib.suppress(AiogpuError):
        assert len(probe.decode(Source("s", ""), "k", mangled).parameters) == len(codes)


@seeded
@given(damaged(saved.decode("m", SAVED).images[1].data))
def test_a_damaged_cubin_is_read_or_cleanly_refused(data):
    with contextlib.suppress(AiogpuError):
        assert images.read_cubin("c", data).data == data


@seeded
@given(damaged(SAVED))
def test_any_damage_to_a_saved_file_is_noticed(data):
    with contextlib.suppress(AiogpuError):
        saved.decode("m", data)
        assert data == SAVED


def places_in(node, path=()):
    yield path
    if isinstance(node, dict | list):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield from places_in(node[key], (*path, key))


@seeded
@given(st.data(), st.sampled_from([None, -1, 0, True, 1.5, "../x", "/x", "\0", [], {"../x": ""}]))
def test_a_checksummed_manifest_is_still_validated(data, value):
    end = 20 + struct.unpack_from("<Q", SAVED, 12)[0]
    manifest = json.loads(SAVED[20:end])
    *parents, key = data.draw(st.sampled_from([*places_in(manifest)][1:]))
    functools.reduce(lambda node, step: node[step], parents, manifest)[key] = value
    text = json.dumps(manifest).encode()
    body = SAVED[:12] + struct.pack("<Q", len(text)) + text + SAVED[end:-32]
    with contextlib.suppress(AiogpuError):
        source = saved.decode("m", body + hashlib.sha256(body).digest())
        assert not any(".." in path for path in (*source.headers, *source.include_dirs))
        assert saved.decode("m", saved.encode(source)).images == source.images
