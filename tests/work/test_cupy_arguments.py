"""What CuPy's own kernels take besides arrays and numbers."""

import gc
import weakref

import numpy as np
import pytest
from support.arrays import ints, listed
from support.external_work import DlpackOnly
from support.holding import keep_queued
from support.kernels import ONE_THREAD, affine

import aiogpu
from aiogpu import Arg, ArgumentError
from aiogpu._libraries import dlpack

pytestmark = pytest.mark.anyio
gpu_only = pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)])

CARRAYS = aiogpu.Module("""
#include <cupy/carray.cuh>
#include <cupy/float16.cuh>

__global__ void flatten(CArray<int, 2> table, CArray<int, 1, true, true> out) {
    for (int i = 0; i < table.size(); ++i) out[i] = table[i] + 100 * table.shape()[0];
}
__global__ void widen(const CArray<float16, 0, true> x, float* out) { *out = x[0]; }
""")
TEXTURES = aiogpu.Module("""
__global__ void fetch(cudaTextureObject_t texture, int* out) { *out = tex1Dfetch<int>(texture, 1); }
__global__ void paint(cudaSurfaceObject_t surface, int value, long long cycles) {
    for (const long long start = clock64(); clock64() - start < cycles;) {}
    surf2Dwrite(value, surface, 0, 0);
}
__global__ void sample(cudaTextureObject_t texture, int* out) { *out = tex2D<int>(texture, 0, 0); }
""")


@pytest.fixture
def anyio_backend():
    return "asyncio"


def resource(**memory):
    from cupy.cuda import runtime, texture

    kind = runtime.cudaResourceTypeLinear if "arr" in memory else runtime.cudaResourceTypeArray
    return texture.ResourceDescriptor(kind, **memory)


def int_channel():
    from cupy.cuda import runtime, texture

    return texture.ChannelFormatDescriptor(32, 0, 0, 0, runtime.cudaChannelFormatKindSigned)


def texture_of(**memory):
    from cupy.cuda import runtime, texture

    description = texture.TextureDescriptor(readMode=runtime.cudaReadModeElementType)
    return texture.TextureObject(resource(**memory), description)


async def test_a_carray_gets_an_arrays_shape_and_strides_and_is_ordered(gpu, latch):
    await gpu.load(CARRAYS)
    table, out = await gpu.upload(ints(12).reshape(3, 4)), await gpu.zeros(12, "i4")
    for key in (np.s_[:], np.s_[::-1, 1::2]):
        await gpu.launch(CARRAYS["flatten"], (table[key], out), **ONE_THREAD)
        expected = ints(12).reshape(3, 4)[key].ravel() + 300
        assert (await listed(gpu, out))[: expected.size] == expected.tolist()
    await keep_queued(latch, table)
    gpu.fill(table, 7)
    gpu.launch(CARRAYS["flatten"], (table.T, out), **ONE_THREAD)
    reader = gpu.download(out)
    latch.release()
    assert (await reader).tolist() == [407] * 12

    wide = np.zeros(1, "f4")
    await gpu.launch(CARRAYS["widen"], (await gpu.upload(np.array(1.5, "f2")), wide), **ONE_THREAD)
    assert wide[0] == 1.5


async def test_a_carray_refuses_what_its_type_rules_out(gpu):
    table, out = await gpu.zeros((2, 2), "i4"), await gpu.zeros(8, "i4")
    for args, reason in [
        ((table.view("f4"), out), "float32 array, but the kernel takes int32"),
        ((out, out), "has 1 axes, but the kernel's CArray has 2"),
        ((table, out[::2]), "is not C-contiguous"),
        ((ints(4).reshape(2, 2), out), "Upload it first"),
    ]:
        with pytest.raises(ArgumentError, match=reason):
            await gpu.launch(CARRAYS["flatten"], args, **ONE_THREAD)


@gpu_only
async def test_a_memory_pointer_is_ordered_and_kept(gpu, latch):
    x = await gpu.upload(ints(4))
    await gpu.launch(affine, (x.data + 8, 1, 10, 2), size=2)
    await keep_queued(latch, x)
    future = gpu.launch(affine, (x.data, 2, 0, 4), size=4)
    reader = gpu.download(x)
    assert future.state == "queued"
    latch.release()
    assert (await reader).tolist() == [0, 2, 24, 26]


@gpu_only
@pytest.mark.parametrize("loaded", [True, False])
async def test_a_texture_follows_writes_to_its_array_and_is_kept_alive(gpu, latch, loaded):
    await gpu.load(TEXTURES)
    x, out = await gpu.zeros(64, "i4"), np.zeros(1, "i4")
    texture = texture_of(arr=x, chDesc=int_channel(), sizeInBytes=x.nbytes)
    with pytest.raises(ArgumentError, match="is a TextureObject, but the kernel takes int"):
        await gpu.launch(affine, (x, texture, 0, 1), size=1)
    if not loaded:
        await gpu.unload(TEXTURES)
    await keep_queued(latch, x)
    gpu.fill(x, 5)
    future, alive = gpu.launch(TEXTURES["fetch"], (texture, out), **ONE_THREAD), weakref.ref(x)
    del texture, x
    gc.collect()
    assert (future.state, alive() is None) == ("queued", False)
    latch.release()
    await future
    assert out[0] == 5


@gpu_only
async def test_a_texture_follows_a_surface_of_the_same_cuda_array(gpu):
    from cupy.cuda import runtime, texture

    await gpu.load(TEXTURES)
    pixels = texture.CUDAarray(int_channel(), 4, 4, flags=runtime.cudaArraySurfaceLoadStore)
    surface, view = texture.SurfaceObject(resource(cuArr=pixels)), texture_of(cuArr=pixels)
    out = np.zeros(1, "i4")
    for value, argument in [(3, view), (4, Arg(view.ptr, reads=[view]))]:
        gpu.launch(TEXTURES["paint"], (surface, value, 20_000_000), **ONE_THREAD)
        await gpu.launch(TEXTURES["sample"], (argument, out), **ONE_THREAD)
        assert out[0] == value


@gpu_only
async def test_an_export_that_is_marked_as_a_copy_is_read_but_not_written(gpu):
    import cupy

    class Copying(DlpackOnly):
        def __dlpack__(self, **options):
            capsule = super().__dlpack__(**options)
            address = dlpack._capsule_pointer(capsule, b"dltensor_versioned")
            dlpack._Versioned.from_address(address).flags |= dlpack._IS_COPIED
            return capsule

    x = cupy.arange(4, dtype="i4")
    assert await listed(gpu, Copying(x)) == [0, 1, 2, 3]
    with pytest.raises(ArgumentError, match="as a copy"):
        await gpu.launch(affine, (Copying(x), 2, 0, 4), size=4)


@gpu_only
async def test_a_gpu_without_concurrent_managed_access_does_not_prefetch(gpu, monkeypatch):
    import cupy

    managed = cupy.ndarray(4, "i4", cupy.cuda.malloc_managed(16))
    await gpu.prefetch(managed)
    monkeypatch.setattr(gpu._engine.device, "_can_prefetch", False)
    with pytest.raises(ArgumentError, match="lacks concurrent managed access"):
        gpu.prefetch(managed)
