"""What a module knows and refuses before anything is compiled."""

import codecs
import pickle
import subprocess
import sys

import pytest

from aiogpu._errors import AiogpuError, ArgumentError, CompileError
from aiogpu._program.module import BoundKernel, Module
from aiogpu._providers.registry import as_kernel, as_module

SOURCE = """// café
extern "C" __global__ void saxpy(float a, const float* x, float* y, int n) {}
namespace image { __global__ void blur(float* pixels) {} }
template <class T, int N> __global__ void scale(T* x) {}
__device__ float helper(float x) { return x; }
/* __global__ void commented(int x) {} */
#if 0
__global__ void disabled() {}
#endif
"""
PTX = """// café
.version 8.0
.target sm_75
.address_size 64
.visible .entry step(.param .f32 a, .param .u64 .ptr .align 1 x, .param .align 8 .b8 s[24]) { ret; }
.visible .entry _ZN2ns4copyEPKfPfi(.param .u64 a, .param .u64 b, .param .u32 n) { ret; }
.visible .entry idle { ret; }
"""
SAVED_FORMS = {
    "bom": lambda text: codecs.BOM_UTF8 + text.encode(),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-le": lambda text: text.encode("utf-16-le"),
    "utf-16-be": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "latin-1": lambda text: text.encode("latin-1"),
    "nuls": lambda text: text.encode() + b"\0\0\0",
}


@pytest.mark.slow
def test_declaring_imports_no_cupy_and_opens_no_driver():
    code = f"""
import sys, aiogpu._devices.cuda.loader
from aiogpu._program.module import Module
Module({SOURCE!r})["scale<float, 4>"].bind()
print("cupy" in sys.modules, "libcuda" in open("/proc/self/maps").read())"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False False\n"


def test_lists_plain_kernels_and_named_instances():
    module = Module(SOURCE)
    assert list(module) == ["saxpy", "image::blur"]
    assert module["scale<float,4>"] is module["::scale < float, 4 >"]
    assert list(module) == ["saxpy", "image::blur", "scale<float, 4>"]
    assert all(name in module for name in ("saxpy", "image::blur", "scale<int, 1>"))
    assert not any(name in module for name in ("helper", "commented", "disabled", "scale", 3, []))


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("saxpi", "Did you mean 'saxpy'"),
        ("blur", "Did you mean 'image::blur'"),
        ("scale", "is a template"),
        ("saxpy<int>", "Did you mean 'saxpy'"),
        ("helper", "Its kernels are 'saxpy'"),
        (0, "is a str"),
    ],
)
def test_an_unknown_name_is_refused_at_once(name, advice):
    with pytest.raises(KeyError, match=advice) as caught:
        Module(SOURCE)[name]
    assert isinstance(caught.value, AiogpuError)


@pytest.mark.parametrize(
    "name",
    [
        "scale<int, 1>)); int x; //>",
        "scale<int, 1>), f(&scale<int, 2>",
        "scale<int, 1> + scale<int, 2>",
        "scale<int,\n#error\n1>",
        "scale<int, 1 /* */>",
        "scale<int, 1",
    ],
)
def test_a_name_cannot_carry_other_code(name):
    with pytest.raises(KeyError, match="has no kernel"):
        Module(SOURCE)[name]


def test_bind_makes_a_plain_tuple():
    kernel = Module(SOURCE)["saxpy"]
    bound = kernel.bind((1,), size=4, shared_mem=8)
    expected = BoundKernel(kernel, (1,), 4, None, None, 8)
    assert (bound, type(bound), hash(bound)) == (expected, BoundKernel, hash(expected))
    assert (bound.size, bound.shared_mem) == (4, 8)


def test_pickling_keeps_names_and_leaves_plans():
    module = Module(SOURCE, options=["-DX=1"])
    kernel = module["scale<float, 4>"]
    kernel._plans["cpu"] = lambda: None
    new_module, new_kernel = pickle.loads(pickle.dumps((module, kernel)))
    assert new_kernel is new_module["scale<float, 4>"]
    assert (list(new_module), new_kernel._plans) == (list(module), {})
    assert new_module._source.digest == module._source.digest


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_files_read_alike_however_they_were_saved(tmp_path, form):
    cuda, ptx = tmp_path / "résumé 1.cu", tmp_path / "résumé 1.ptx"
    cuda.write_bytes(SAVED_FORMS[form](SOURCE))
    ptx.write_bytes(SAVED_FORMS[form](PTX))
    assert Module.from_file(cuda)._source.text == SOURCE
    assert Module.from_file(ptx).ptx() == PTX.replace("é", "?")


def test_files_lists_the_headers_that_can_be_reached(tmp_path):
    (tmp_path / "include").mkdir()
    main, near, far = tmp_path / "k.cu", tmp_path / "near.h", tmp_path / "include" / "far.h"
    main.write_text('#include "near.h"\n#include <cuda_fp16.h>\n// #include "unused.h"\n')
    near.write_text("#include <far.h>\n")
    far.write_text('#include "../near.h"\n__global__ void deep(int x) {}\n')
    (tmp_path / "unused.h").write_text("")
    module = Module.from_file(main, options=["-I", str(far.parent)])
    assert (module.path, module.files, list(module)) == (main, (main, near, far), ["deep"])


@pytest.mark.parametrize(
    ("start", "size", "limit"),
    [(b"// text", 33 << 20, "32 MiB"), (b"\x7fELF", 2 << 30, "1,024 MiB")],
)
def test_an_oversized_file_is_refused(tmp_path, start, size, limit):
    with open(tmp_path / "big", "wb") as file:
        file.write(start)
        file.truncate(size)
    with pytest.raises(CompileError, match=limit):
        Module.from_file(tmp_path / "big")


@pytest.mark.parametrize(
    ("declare", "error", "advice"),
    [
        (lambda: Module(" " * (33 << 20)), CompileError, "32 MiB"),
        (lambda: Module(b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"), CompileError, "NUL bytes"),
        (
            lambda: Module(("// 计算两个向量的和\n" * 50 + "int x;").encode("gbk")),
            CompileError,
            "UTF-8",
        ),
        (lambda: Module(b"\x7fELF\2\1"), CompileError, "damaged cubin"),
        (lambda: Module(b"\x50\xed\x55\xba\1\0\x10\0" + b"\1" * 8), CompileError, "truncated"),
        (lambda: Module.from_file(sys.executable), CompileError, "host program"),
        (lambda: Module.from_file("/dev/null/k.cu"), CompileError, "Cannot read"),
        (lambda: Module.from_file(3), ArgumentError, "not a path"),
        (lambda: Module("kernels/k.cu"), ArgumentError, "from_file"),
        (lambda: Module(None), ArgumentError, "str or bytes"),
        (lambda: Module(SOURCE, options="-DX"), ArgumentError, "Pass a list"),
        (lambda: Module(PTX, options=["-DX"]), ArgumentError, "already compiled"),
        (lambda: Module(SOURCE, signatures={"saxpy": ""}), ArgumentError, "from the compiler"),
        (lambda: as_kernel(Module(SOURCE)), ArgumentError, "Pick one of its kernels"),
        (lambda: as_kernel(print), ArgumentError, "Expected a kernel"),
        (lambda: as_module("text"), ArgumentError, "Expected a module"),
    ],
)
def test_bad_input_names_its_remedy(declare, error, advice):
    with pytest.raises(error, match=advice):
        declare()


def test_ptx_gives_sizes_and_only_certain_types():
    entries = Module(PTX.encode())._source.images[0].entries
    assert [str(entry.signature) for entry in entries.values()] == [
        "step(float, <8 bytes>, <24 bytes>)",
        "ns::copy(const float*, float*, int)",
        "idle()",
    ]
    module = Module(PTX)
    assert module["_ZN2ns4copyEPKfPfi"] is module["ns::copy"]


@pytest.mark.parametrize(
    ("signatures", "advice"),
    [
        ({"step": "float a, float* x"}, "has 2 parameters, but the kernel takes 3"),
        ({"step": "float a, int x, struct S s"}, "'int x' has 4 bytes, but the kernel takes 8"),
        ({"step": "int a, float* x, struct S s"}, "takes a float"),
        ({"step": "float a, flaot* x, struct S s"}, "Cannot read parameter 2"),
        ({"step": "float a, long double, struct S s"}, "Cannot read parameter 2"),
        ({"step": "float a, float* a, struct S s"}, "repeats a name"),
        ({"stop": ""}, "Did you mean 'step'"),
        (["step"], "Pass a dict"),
    ],
)
def test_a_declared_signature_must_fit(signatures, advice):
    Module(PTX, signatures={"step": "float a, const float* __restrict__ x, struct S s"})
    with pytest.raises(ArgumentError, match=advice):
        Module(PTX, signatures=signatures)
