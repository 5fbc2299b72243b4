"""Triton's specializations and layouts, checked against Triton itself with no GPU."""

import itertools
import re
import types

import numpy as np
import pytest
from packaging.version import Version

import aiogpu
from aiogpu import Arg, ArgumentError, BoundKernel, CompileError
from aiogpu._libraries import CPU, describe
from aiogpu._program.binary.images import read_cubin
from aiogpu._providers.provider import Untuned
from aiogpu._providers.registry import translate
from aiogpu._providers.triton.writes import find_writes

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402
from support import triton_kernels as kernels  # noqa: E402
from support import triton_layers as layers  # noqa: E402

# Translating needs of a device only its name, and what arrays are.
GPU = types.SimpleNamespace(
    key="cuda:0", has_cuda_streams=True, describe=lambda x: describe(x, CPU)
)
CHIP = 90


def aligned(dtype="f4", offset=0):
    memory = np.zeros(1024, "u1")
    start = -memory.ctypes.data % 16
    return memory[start : start + 512].view(dtype)[offset:]


def translated(kernel, args, grid=1):
    return translate(BoundKernel(kernel, args, grid=grid), GPU)


def compiled(kernel, args):
    return translated(kernel, args).kernel.module._source.compile(CHIP)


class AsTensor:
    def __init__(self, array):
        self.dtype, self.data_ptr = array.dtype, lambda: array.ctypes.data


def as_triton_takes(value):
    if isinstance(value, tuple):
        return tuple(map(as_triton_takes, value))
    return AsTensor(value) if isinstance(value, np.ndarray) else value


X = aligned()
NUMBERS = [0, 1, 2, 16, -16, 2**31 - 1, 2**31, -(2**31), -(2**31) - 1, 2**63, 1.0, True, None]
DTYPES = ["?", "f2", "f4", "f8", *(f"{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8))]
ARRAYS = [aligned(dtype, 1) for dtype in DTYPES]
CALLS = [
    *[(kernels.put, (X, value)) for value in NUMBERS],
    *[(kernels.put, (array, 2)) for array in ARRAYS],
    *[(kernels.annotated, (X, X, n, n, n, n, True)) for n in (1, 16, 17)],
    (kernels.add_pair, ((X, (1, 32)), X[1:])),
    (kernels.add, (X, X, X, 1, 16)),
    (kernels.gather, (X, 1, X, 64)),
]


@pytest.mark.parametrize(("kernel", "args"), CALLS)
def test_a_launch_is_specialized_as_triton_would(kernel, args):
    backend = triton.compiler.make_backend(triton.backends.compiler.GPUTarget("cuda", CHIP, 32))
    bind = triton.runtime.jit.create_function_from_signature(
        kernel.signature, kernel.params, backend
    )
    _, kinds, constants, attributes = kernel._pack_args(backend, {}, *bind(*as_triton_takes(args)))
    ours = translated(kernel, args).kernel.module._source.specialization
    assert (ours.types, ours.constants) == (kinds, constants)
    assert ours.divisors == {path: each[0][1] for path, each in attributes.items() if each}


class Tensor(np.ndarray):
    """Launches with these are remembered, like those with PyTorch's tensors."""

    def data_ptr(self):
        return self.ctypes.data

    def is_contiguous(self):
        return self.flags.c_contiguous


def test_a_remembered_launch_is_what_the_rules_would_give():
    def outcome(kernel, args):
        launch = translated(kernel, args)
        return launch.kernel, [
            (type(each), id(getattr(each, "value", each))) for each in launch.args
        ]

    arrays = [X, X[1:], X[4:], X[::2], X[1::2], X.view("i4")]
    tensors = [each.view(Tensor) for each in arrays]
    values = [*NUMBERS, 17, 32, 2**40, 2**40 + 1, 0.0, -0.0, False]
    constants = [*values, "a", "b", tl.float16, tl.float32, (1,), (1.0,)]
    for kernel, seconds in ((kernels.put, [*values, *tensors]), (kernels.put_constant, constants)):
        kernel, calls = kernels.fresh(kernel), list(itertools.product(tensors, seconds))
        remembered = [outcome(kernel, args) for args in calls * 2][len(calls) :]
        routes = kernel._aiogpu_parts[0].routes
        assert routes
        for args, expected in zip(calls, remembered, strict=True):
            routes.clear()
            assert outcome(kernel, args) == expected


def test_a_tuners_choice_follows_its_key_and_its_cache():
    configs = [triton.Config({"BLOCK": size}) for size in (32, 64)]
    kernel, x = triton.autotune(configs, ["n"])(kernels.add), X.view(Tensor)
    for choices in (configs, configs[::-1]):
        kernel.cache = {
            (n, *["float32"] * 3): each for n, each in zip((3, 5), choices, strict=True)
        }
        grids = [translated(kernel, (x, x, x, n), lambda meta: meta["BLOCK"]).grid for n in (3, 5)]
        assert grids == [each.kwargs["BLOCK"] for each in choices]
    assert isinstance(translated(kernel, (x, x, x, 7)), Untuned)
    assert isinstance(translated(kernel, (x, x, x.view("i4"), 3)), Untuned)


def test_a_kernel_is_shared_only_by_launches_that_compile_alike():
    constants = [1, 1.0, True, 0.0, -0.0, None, "1", (1,), (1.0,), tl.float16, tl.bfloat16]
    constants += [kernels.adder(1), kernels.adder(2)]
    calls = [{"out": X, "VALUE": value} for value in constants]
    calls += [calls[0] | {"num_warps": 8}, calls[0] | {"num_stages": 8}, calls[0] | {"out": X[1:]}]
    first, again = ([translated(kernels.put_constant, c).kernel for c in calls] for _ in range(2))
    assert len(set(first)) == len(calls)
    assert first == again
    same = [(X[4:], 1), (X, tl.constexpr(1)), (Arg(X, access="atomic"), 1)]
    assert {translated(kernels.put_constant, args).kernel for args in same} == {first[0]}
    nans = {translated(kernels.put_constant, (X, float("nan"))).kernel for _ in range(2)}
    assert len(nans) == 1


@pytest.mark.parametrize(
    ("kernel", "args", "parameters"),
    [
        (kernels.gather, (X, 1, X, 64), "const float32* x, float32* out, int32 n"),
        (
            kernels.gather,
            (aligned("f2"), 2**40, aligned("?"), 1, aligned("u1")),
            "const float16* x, int64 step, bool* out, const uint8* bias",
        ),
        (
            kernels.annotated,
            (X, X, 1, 16, 1, 0.5, True),
            "float32* out, const float32* x, int32 loose, int32 unaligned, int64 wide, "
            "float16 half, bool flag",
        ),
        (
            kernels.add_pair,
            ((X, (1, 2.0)), X),
            "const float32* pair[0], float32 pair[1][1], float32* out",
        ),
    ],
)
def test_the_signature_has_the_layout_of_the_compiled_code(kernel, args, parameters):
    code = compiled(kernel, args)
    scratch = "uint64 global_scratch, uint64 profile_scratch"
    assert str(code.signature) == f"{kernel.__name__}({parameters}, {scratch})"
    (in_cubin,) = read_cubin("", code.image.data).entries.values()
    sizes = [each.size for each in in_cubin.signature.parameters]
    assert [each.size for each in code.signature.parameters] == sizes
    assert len(translated(kernel, args).args) == len(sizes)


def test_the_block_and_the_shared_memory_come_from_the_compiler():
    half = aligned("f2")
    code = compiled(
        kernels.matmul, {"a": half, "b": half, "c": X, "n": 64, "TILE": 32, "num_warps": 2}
    )
    assert code.threads == 64
    assert code.shared >= 2 * 32 * 32 * half.itemsize
    assert [each.const for each in code.signature.parameters[:3]] == [True, True, False]
    assert [each.only_stored for each in code.signature.parameters[:3]] == [False, False, True]
    assert not code.writes_computed_addresses


@pytest.mark.skipif(Version(triton.__version__) >= Version("3.9"), reason="has no block pointers")
@pytest.mark.filterwarnings("ignore:tl.make_block_ptr is deprecated")
def test_block_pointers_are_followed_through_a_loop():
    code = compiled(kernels.copy_by_block_pointers, (aligned(), aligned(), 64))
    assert [each.const for each in code.signature.parameters[:2]] == [True, False]


def test_tiles_of_pointers_are_followed_through_a_loop():
    half = aligned("f2")
    code = compiled(layers.attention.fn, (half, half, half, half, 0.5, 64, 16, 16))
    assert [each.const for each in code.signature.parameters[:4]] == [True, True, True, False]


def test_a_pointer_is_const_only_if_nothing_can_write_through_it():
    code = compiled(kernels.writes_every_way, (*[aligned("i4")] * 12, 7))
    assert [each.name for each in code.signature.parameters if each.const] == [
        "read",
        "looped_read",
    ]
    assert not code.casts_addresses
    through_table = compiled(kernels.add_through_table, (aligned("i8"), 1))
    assert through_table.writes_computed_addresses
    assert through_table.casts_addresses


def test_a_pointer_that_is_also_loaded_from_is_not_only_stored():
    ir = """
  tt.func public @k(%a: !tt.ptr<f32>, %b: !tt.ptr<f32>, %c: !tt.ptr<f32>) {
    %0 = tt.load %a : !tt.ptr<f32>
    tt.store %a, %0 : !tt.ptr<f32>
    tt.store %b, %0 : !tt.ptr<f32>
    %1 = tt.atomic_rmw fadd, acq_rel, gpu, %c, %0 : (!tt.ptr<f32>, f32) -> f32
  }"""
    writes = find_writes(ir)
    assert (writes.parameters, writes.only_stored) == ({0, 1, 2}, {1})


def test_heuristics_and_a_single_config_set_the_constants():
    kernel = triton.autotune([triton.Config({}, num_warps=2, num_ctas=2)], ["n"])(
        triton.heuristics({"BLOCK": lambda args: args["x"].size // 4})(kernels.add)
    )
    launch = translated(kernel, (Arg(X), X, X, 100), kernels.blocks_for(100))
    wanted = launch.kernel.module._source.specialization
    assert (wanted.constants, wanted.options["num_warps"]) == ({(4,): 32}, 2)
    assert launch.grid == (4 * 2,)


def test_pruning_finds_an_argument_by_position_and_by_keyword():
    def prune(configs, named, **keywords):
        return [each for each in configs if named["n"] == keywords["n"] < each.kwargs["BLOCK"]]

    configs = [triton.Config({"BLOCK": size}) for size in (32, 64, 128, 256)]
    by = {"early_config_prune": prune, "perf_model": lambda n, BLOCK, **_: BLOCK % n, "top_k": 2}
    launch = translated(triton.autotune(configs, ["n"], by)(kernels.add), (X, X, X, 50))
    assert [each.kwargs["BLOCK"] for each in launch._launches] == [256, 64]


def test_an_unknown_version_of_triton_is_refused(monkeypatch):
    monkeypatch.setattr(triton, "__version__", "4.0.0+git1")
    with pytest.raises(ArgumentError, match=r"but this is 4\.0\.0.* capture"):
        translated(kernels.fresh(kernels.put), (X, 1))


def test_what_triton_cannot_compile_or_we_cannot_launch_is_a_compile_error():
    with pytest.raises(CompileError, match="Triton cannot compile broken") as caught:
        compiled(kernels.broken, (X,))
    assert "power of 2" in caught.value.log
    with pytest.raises(CompileError, match=r"Triton's allocator.* capture"):
        compiled(kernels.with_descriptor, (X,))


def test_a_changed_global_is_refused(monkeypatch):
    compiled(kernels.scaled, (X,))
    monkeypatch.setattr(kernels, "SCALE", tl.constexpr(3))
    with pytest.raises(ArgumentError, match=r"global SCALE = .*2.*, which is now .*3"):
        translated(kernels.scaled, (X,))


def with_pre_run_hook():
    kernel = kernels.fresh(kernels.put)
    kernel.add_pre_run_hook(print)
    return kernel


def tuned(kernel, **settings):
    return triton.autotune([triton.Config({}, num_warps=n, **settings) for n in (1, 2)], [])(kernel)


class OwnLauncher(triton.JITFunction):
    def run(self, *args, **kwargs):
        raise NotImplementedError


@pytest.mark.parametrize(
    ("kernel", "args", "message"),
    [
        (kernels.put, (X,), "argument 'value' is missing"),
        (kernels.put, (X, 1, 2), "put(out, value) takes 2 arguments, but got 3"),
        (kernels.put, X, "args has type ndarray"),
        (kernels.put, {"out": X, "value": 1, "warps": 1}, "no parameter 'warps'"),
        (kernels.put, (X, "1"), "argument 'value' has type str"),
        (kernels.put, (aligned("c8"), 1), "array of complex64, which Triton lacks"),
        (kernels.put, (aiogpu.Pointer(16), 1), "has type Pointer. Pass an array"),
        (kernels.put_constant, (X, [1]), "is a list, which cannot be a constant"),
        (kernels.put_constant, (X, ([1],)), "is a list, which cannot be a constant"),
        (with_pre_run_hook(), (X, 1), "has a pre-run hook, which launch does not support"),
        (tuned(kernels.put, pre_hook=print), (X, 1), "has a Config with a pre_hook"),
        (tuned(tuned(kernels.put)), (X, 1), "is autotuned twice"),
        (tuned(kernels.put), {"out": X, "value": 1, "num_warps": 4}, "autotuner sets num_warps"),
        (OwnLauncher(kernels.put.fn), (X, 1), "has type OwnLauncher"),
    ],
)
def test_a_wrong_or_unsupported_launch_is_refused(kernel, args, message):
    with pytest.raises(ArgumentError, match=re.escape(message)):
        translated(kernel, args)


@pytest.mark.parametrize("shape", [{}, {"size": 1}, {"grid": 1, "block": 32}])
def test_only_a_grid_may_be_given(shape):
    with pytest.raises(ArgumentError, match="grid= alone"):
        translate(BoundKernel(kernels.put, (X, 1), **shape), GPU)


@pytest.mark.anyio
async def test_the_cpu_device_refuses_triton_kernels():
    async with aiogpu.Runtime("cpu") as gpu:
        with pytest.raises(ArgumentError, match="CPU device cannot run put, which is a Triton"):
            gpu.launch(kernels.put, (X, 1), grid=1)
        with pytest.raises(ArgumentError, match="compiled for the arguments of a launch"):
            await gpu.load(kernels.put)


def test_a_kernel_with_parameters_that_we_do_not_know_of_is_refused(monkeypatch):
    monkeypatch.setattr("aiogpu._providers.triton.source.SCRATCH_NAMES", ("only_one",))
    with pytest.raises(CompileError, match="This version of Triton compiled"):
        compiled(kernels.put_constant, (aligned(), 12345))
