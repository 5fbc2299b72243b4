"""Blocks, barriers, warps, atomics and faults on the CPU device."""

import functools
import operator
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support.cpu_harness import KERNELS, Fault, load_file, run

from aiogpu._devices.cpu import build, loader, toolchain

FLIPS = ("shapes::flip<float, 32>", "shapes::flip<double, 256>")


@pytest.fixture
def blocks():
    return load_file("blocks.cu", *FLIPS)


@pytest.fixture
def warps():
    return load_file("warps.cu")


@pytest.fixture(params=[False, True], ids=["forward", "reversed"])
def launch(request):
    return functools.partial(run, reverse=request.param)


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def test_three_dimensional_grid(blocks, launch):
    threads, block_ids = np.zeros((2, 24, 30, 3), "u4")
    launch(blocks["coordinates"], threads, block_ids, grid=(2, 3, 4), block=(5, 3, 2))
    assert (threads == [index[::-1] for index in np.ndindex(2, 3, 5)]).all()
    assert (block_ids == [[index[::-1]] for index in np.ndindex(4, 3, 2)]).all()


@pytest.mark.parametrize("block", [1, 16, 1024])
def test_reduction_whose_threads_return_early(blocks, launch, block):
    x, sums = np.arange(3 * block, dtype="i4"), np.zeros(3, "i4")
    launch(blocks["block_sums"], x, sums, grid=3, block=block)
    assert (sums == x.reshape(3, -1).sum(axis=1)).all()


@pytest.mark.parametrize(("live", "expected"), [(40, [14, 0, 1]), (70, [24, 1, 0])])
def test_barrier_votes(blocks, launch, live, expected):
    out = np.zeros((live, 3), "i4")
    launch(blocks["barrier_votes"], out, live, block=70)
    assert (out == expected).all()


def test_reversed_order_exposes_a_missing_barrier(blocks):
    out = np.zeros(64, "i4")
    run(blocks["missing_barrier"], out, 1, block=64)
    assert (out == 1).all()
    run(blocks["missing_barrier"], out, 2, block=64, reverse=True)
    assert (out[1:] != 2).all()


def test_locals_survive_a_barrier(blocks, launch):
    out = np.zeros(100, "i4")
    launch(blocks["large_locals"], out, block=100)
    assert (out == 4000 * np.arange(100)).all()


@pytest.mark.parametrize(("name", "dtype"), list(zip(FLIPS, ["f4", "f8"], strict=True)))
def test_dynamic_shared_memory_in_a_template(blocks, launch, name, dtype):
    x = np.arange(50, dtype=dtype)
    launch(blocks[name], x, block=50, shared=x.nbytes)
    assert (x == np.arange(50)[::-1]).all()


def test_every_dynamic_array_starts_at_one_aligned_address(blocks):
    out = np.zeros(7, "u8")
    run(blocks["dynamic_addresses"], out, shared=16)
    assert out[0] != 0
    assert out[0] % 128 == 0
    assert (out == out[0]).all()


def test_limits(blocks):
    out, most = np.zeros(1, "u1"), 227 << 10
    run(blocks["fill_shared"], out, most, block=32, shared=most)
    assert out[0] == (most - 1) % 251
    with pytest.raises(Fault, match="227 KiB"):
        run(blocks["fill_shared"], out, 1, shared=most + 1)
    with pytest.raises(Fault, match="1024 threads"):
        run(blocks["fill_shared"], out, 1, block=(1 << 16, 1 << 16))


def test_reported_attributes(blocks):
    def attributes(name):
        function = blocks[name]
        assert function.static_shared + function.max_dynamic_shared == 227 << 10
        return function.max_threads, function.best_block, function.static_shared

    assert attributes("block_sums") == (1024, 256, 4096)
    assert attributes("dynamic_addresses") == attributes("count") == (1024, 256, 0)
    assert attributes(FLIPS[0]) == (64, 64, 0)
    assert attributes(FLIPS[1]) == (512, 256, 0)


@pytest.mark.parametrize(
    ("bad", "what", "code"),
    [(9, "assertion `x[i] < limit` failed", "assert("), (-1, "__trap() was called", "__trap")],
)
def test_fault_says_what_and_where(blocks, launch, bad, what, code):
    text = (KERNELS / "blocks.cu").read_text()
    line = text.count("\n", 0, text.index(code)) + 1
    x = np.zeros(128, "i4")
    x[70] = bad
    with pytest.raises(Fault) as caught:
        launch(blocks["check_below"], x, 5, grid=2, block=64)
    assert str(caught.value) == f"{what} at blocks.cu:{line}, in block (1, 0, 0), thread (6, 0, 0)"
    test_barrier_votes(blocks, launch, 40, [14, 0, 1])  # the host thread is still usable


@pytest.mark.parametrize("how", range(3), ids=["nanosleep", "atomic", "clock"])
def test_threads_that_wait_for_one_another_make_progress(blocks, launch, how):
    turn = np.zeros(1, "i4")
    launch(blocks["relay"], turn, how, block=40)
    assert turn[0] == 40


def test_clock_counts_the_nanoseconds_slept(blocks):
    elapsed = np.zeros(8, "i8")
    start = time.monotonic_ns()
    run(blocks["time_sleep"], elapsed, 500_000, block=8)
    assert (elapsed >= 500_000).all()
    assert (elapsed <= time.monotonic_ns() - start).all()


def test_stop_ends_sleeping_kernels_on_many_threads(blocks):
    arrived, never, stop = np.zeros((3, 1), "i4")
    with ThreadPoolExecutor(8) as pool:
        try:
            start = functools.partial(run, blocks["latch"], grid=5, block=4, stop=stop)
            runs = [pool.submit(start, arrived, never) for _ in range(8)]
            wait_until(lambda: arrived[0] == 32)
        finally:
            stop[0] = 1
    assert [finished.result() for finished in runs] == [None] * 8
    assert arrived[0] == 32


def test_atomics_across_host_threads(blocks):
    i, u, f, d = np.zeros(9, "i4"), np.zeros(1, "u8"), np.zeros(1, "f4"), np.zeros(1, "f8")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: run(blocks["count"], i, u, f, d, grid=500, block=100), range(4)))
    n = 4 * 500 * 100
    assert i.tolist() == [n, -n, 499, -99, n % 7, -n % 7, 255, 0, n]
    assert (u[0], f[0], d[0]) == (n << 32, n, n / 2)


def test_a_thread_frees_its_stack_when_it_exits(blocks):
    out = np.zeros(7, "u8")

    def guarded_mapping_exists():
        start = f"{int(out[0]):x}-{int(out[0]) + (256 << 10):x} "
        return start in Path("/proc/self/maps").read_text()

    seen = []
    thread = threading.Thread(
        target=lambda: (
            run(blocks["dynamic_addresses"], out),
            seen.append(guarded_mapping_exists()),
        )
    )
    thread.start()
    thread.join()
    assert seen == [True]
    wait_until(lambda: not guarded_mapping_exists())


def test_printf(blocks, capfd):
    run(blocks["greet"], np.float32(1.5), block=2)
    assert capfd.readouterr().out == "thread 0 has 1.5\nthread 1 has 1.5\n"


@pytest.mark.parametrize("width", [1, 8, 32])
@pytest.mark.parametrize("operand", [0, 3, 9])
def test_shuffles(warps, launch, operand, width):
    out, rank = np.zeros((64, 4)), np.arange(64)
    launch(warps["shuffles"], out, operand, width, block=(16, 4))
    first = rank - rank % width
    assert (out[:, 0] == first + operand % width).all()
    assert (out[:, 1] == np.where(rank - operand >= first, rank - operand, rank)).all()
    assert (out[:, 2] == np.where(rank + operand < first + width, rank + operand, rank)).all()
    assert (out[:, 3] == np.where(rank ^ operand < first + width, rank ^ operand, rank)).all()


@pytest.mark.parametrize("live", [64, 35, 5])
def test_votes_matches_and_reductions_under_masks(warps, launch, live):
    x, out = np.random.default_rng(0).integers(-2, 3, 64, "i4"), np.zeros((64, 9), "i8")
    launch(warps["votes"], x, out, live, block=64)
    for rank in range(live):
        group = {r % 32: int(x[r]) for r in range(rank % 2, live, 2) if r // 32 == rank // 32}
        values = list(group.values())
        unsigned = [value % 2**32 for value in values]
        assert out[rank].tolist() == [
            sum(1 << lane for lane, value in group.items() if value > 0),
            2 in values,
            min(values) > -2,
            sum(1 << lane for lane, value in group.items() if value == x[rank]),
            len(set(values)) == 1,
            sum(values),
            min(values),
            max(unsigned),
            functools.reduce(operator.xor, unsigned),
        ]


def test_active_mask(warps, launch):
    out = np.zeros((40, 2), "u4")
    launch(warps["active_lanes"], out, block=40)
    assert out[[0, 3, 4, 33], 0].tolist() == [0b1101, 0b1101, 0, 0b1111]
    assert out[[0, 31, 39], 1].tolist() == [0xFFFFFFFD, 0xFFFFFFFD, 0xFF]


@pytest.mark.parametrize(
    ("how", "message"),
    list(enumerate(["leaves out its caller", r"deadlock.*thread \(3,", "width"])),
)
def test_misused_warp_operation_is_a_fault(warps, launch, how, message):
    with pytest.raises(Fault, match=re.compile(message)):
        launch(warps["misuse"], how, block=32)


def test_cooperative_groups(launch):
    out, rank = np.zeros((2, 64, 4), "i4"), np.arange(64)
    launch(load_file("groups.cu")["tile_sums"], out, grid=2, block=64)
    assert (out[..., 0] == rank[::-1].reshape(8, 8).sum(axis=1).repeat(8)).all()
    assert (out[..., 1] == rank // 8 * 8 + 2).all()
    assert (out[..., 2] == 1 << rank // 8).all()
    assert (out[..., 3] == 8).all()


def test_the_context_switch_of_other_architectures(monkeypatch):
    usual = toolchain.find_compiler()
    portable = toolchain.Compiler((*usual.command, "-DAIOGPU_PORTABLE_CONTEXT"), usual.version)
    image = build.build_executor(portable)
    assert b"swapcontext" in image
    monkeypatch.setattr(loader, "_executor", loader._open(image))
    blocks = load_file.__wrapped__("blocks.cu", *FLIPS)
    test_reduction_whose_threads_return_early(blocks, run, 1024)
    test_locals_survive_a_barrier(blocks, run)
    test_fault_says_what_and_where(blocks, run, -1, "__trap() was called", "__trap")
