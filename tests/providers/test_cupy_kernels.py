"""CuPy's raw kernels, and the kernels that only their own library can launch."""

import shutil
import sys
import uuid

import numpy as np
import pytest
from support.kernels import ONE_THREAD

import aiogpu
from aiogpu import ArgumentError, CompileError
from aiogpu._program.compiling import nvrtc
from aiogpu._providers.cupy_raw import Settings
from aiogpu._providers.registry import as_module
from aiogpu._third_party import cupy_internals

cupy = pytest.importorskip("cupy")

on_gpu = pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)])
PUT = 'extern "C" __global__ void put(float* x, int n) { *x = n; }'


def test_objects_with_the_same_settings_share_a_module_for_as_long_as_cupy_would():
    def make(**settings):
        return cupy.RawKernel(PUT, "put", **settings)

    raw = make()
    references = sys.getrefcount(raw)
    kernel = aiogpu.as_kernel(raw)
    assert sys.getrefcount(raw) == references
    assert aiogpu.as_kernel(make()) is kernel is as_module(cupy.RawModule(code=PUT))["put"]
    others = [
        make(options=("-DN",)),
        make(backend="nvcc"),
        make(translate_cucomplex=True),
        make(enable_cooperative_groups=True),
    ]
    assert len({kernel, *map(aiogpu.as_kernel, others)}) == 5
    cupy.clear_memo()
    assert aiogpu.as_kernel(raw) is not kernel


def test_a_raw_modules_settings_are_read_whole():
    settings = Settings(PUT, None, ("-DN",), "nvrtc", True, False, ("put",), None)
    assert cupy_internals.raw_settings(cupy.RawModule(**settings._asdict())) == settings


@pytest.mark.anyio
async def test_a_raw_kernel_is_checked_batched_and_not_reloaded(gpu):
    raw, x = cupy.RawKernel(PUT, "put"), np.zeros(1, "f4")
    await gpu.launch_batch([aiogpu.as_kernel(raw).bind((x, 3), **ONE_THREAD)])
    assert x[0] == 3
    with pytest.raises(ArgumentError, match="is a float64 array"):
        gpu.launch(raw, (np.zeros(1), 3), **ONE_THREAD)
    with pytest.raises(ArgumentError, match="no kernel 'nope'"):
        await gpu.launch(cupy.RawKernel(PUT, "nope"), **ONE_THREAD)
    with pytest.raises(ArgumentError, match="Another library owns this code"):
        await gpu.reload(raw)
    with pytest.raises(ArgumentError, match="Pick one of its kernels"):
        gpu.launch(cupy.RawModule(code=PUT), **ONE_THREAD)


@on_gpu
@pytest.mark.anyio
@pytest.mark.parametrize("options", [(), ("-I.",)])
async def test_one_compile_gives_the_signatures_of_a_whole_module(gpu, options, monkeypatch):
    real, compiles = nvrtc.compile_images, []
    monkeypatch.setattr(nvrtc, "compile_images", lambda *a: compiles.append(a) or real(*a))
    code = f"""// {uuid.uuid4()}
        #include <cupy/complex.cuh>
        __device__ int calls;
        #define MAKE(n) extern "C" __global__ void k##n(float* x) {{ *x = n; ++calls; }}
        MAKE(0) MAKE(1) MAKE(2)
        enum class E {{ a, b }};
        template <class T, E e> __global__ void instance(T* x, int n) {{ *x = n + int(e); }}
    """
    instance = "instance<complex<float>, E::b>"
    raw = cupy.RawModule(code=code, options=options, name_expressions=[instance])
    x, z = np.zeros(1, "f4"), np.zeros(1, "c8")
    for n in (0, 1, 2, 2):
        await gpu.launch(raw.get_function(f"k{n}"), (x,), **ONE_THREAD)
        assert x[0] == n
    await gpu.launch(raw.get_function(instance), (z, 4), **ONE_THREAD)
    assert z[0] == 5
    await gpu.load(raw)
    assert len(compiles) == 1
    assert (await gpu.read_global(raw, "calls", "i4")).tolist() == [4]


@on_gpu
@pytest.mark.anyio
async def test_overloads_stay_apart(gpu):
    code = "__global__ void k(int* x) { *x = 1; } __global__ void k(float* x) { *x = 2; }"
    raw = cupy.RawModule(code=code)
    for symbol, x, expected in (("_Z1kPi", np.zeros(1, "i4"), 1), ("_Z1kPf", np.zeros(1, "f4"), 2)):
        await gpu.launch(raw.get_function(symbol), (x,), **ONE_THREAD)
        assert x[0] == expected


needs_toolkit = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs the CUDA toolkit")


@on_gpu
@pytest.mark.anyio
@pytest.mark.parametrize(
    ("before", "body", "settings"),
    [
        (
            "#include <cuComplex.h>",
            "*x = (cuComplex(n, 1) * 1.0f).real();",
            {"translate_cucomplex": True},
        ),
        pytest.param(
            "__global__ void child(float* x, int n) { *x = n; }",
            "child<<<1, 1>>>(x, n);",
            {"options": ("-dc",)},
            marks=needs_toolkit,
        ),
        pytest.param(
            "#include <vector>\nint host_only() { return std::vector<int>(1)[0]; }",
            "*x = n;",
            {"backend": "nvcc"},
            marks=needs_toolkit,
        ),
    ],
    ids=["translate_cucomplex", "dc", "nvcc"],
)
async def test_the_signature_is_known_however_cupy_compiles(gpu, before, body, settings):
    if "options" in settings and cupy.cuda.get_cuda_path() is None:
        pytest.skip("CuPy links only with the libraries of a toolkit that it has found")
    code = f'{before}\nextern "C" __global__ void k(float* x, int n) {{ {body} }}'
    raw, x = cupy.RawKernel(code, "k", **settings), np.zeros(1, "f4")
    assert str((await gpu.inspect(raw)).signature) == "k(float* x, int n)"
    await gpu.launch(raw, (x, 4), **ONE_THREAD)
    assert x[0] == 4


@on_gpu
@pytest.mark.anyio
@pytest.mark.parametrize("reason", ["it has no source", "does not compile beside"])
async def test_an_unknown_signature_is_refused_until_it_is_declared(gpu, reason, tmp_path):
    if reason == "it has no source":
        aiogpu.Module(PUT).save(path := tmp_path / "put.ptx")
        raw = cupy.RawModule(path=str(path)).get_function("put")
    else:
        raw = cupy.RawKernel(f"int aiogpu; // {uuid.uuid4()}\n{PUT}", "put")
    declared, x = aiogpu.as_kernel(raw, signature="float* x, int n"), np.zeros(1, "f4")
    await gpu.launch(declared, {"x": x, "n": 1}, **ONE_THREAD)
    assert x[0] == 1
    with pytest.raises(ArgumentError, match="is a float64 array"):
        gpu.launch(declared, (np.zeros(1), 1), **ONE_THREAD)
    with pytest.raises(ArgumentError, match="does not match the compiled kernel"):
        await gpu.inspect(aiogpu.as_kernel(raw, signature="float* x, double n"))
    with pytest.raises(ArgumentError, match=r'as_kernel.*signature="float\* arg1, int arg2"'):
        await gpu.launch(raw, (x, np.int32(2)), **ONE_THREAD)
    assert x[0] == 1


@pytest.mark.parametrize("signature", [4, "float* x, nonsense!"])
def test_a_signature_that_cannot_be_read_is_refused_at_once(signature):
    with pytest.raises(ArgumentError, match="signature"):
        aiogpu.as_kernel(cupy.RawKernel(PUT, "put"), signature=signature)


@on_gpu
@pytest.mark.anyio
async def test_code_that_cupy_cannot_compile_is_a_compile_error(gpu):
    with pytest.raises(CompileError, match="nowhere"):
        await gpu.launch(cupy.RawKernel(PUT + " nowhere", "put"), **ONE_THREAD)
