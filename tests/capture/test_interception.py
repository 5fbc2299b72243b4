"""The hooks inside PyTorch, on their own. The CPU stands in for the device."""

import threading

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.indexing import OPERATIONS, SIZE

from aiogpu import ArgumentError
from aiogpu._devices.cpu.recorder import CpuArrays, CpuRecorder
from aiogpu._libraries import frames
from aiogpu._libraries.interception import HostRead, Invocation, intercepting, torch_fft


@pytest.fixture
def faults():
    return np.zeros(1, "u4")


def plain(warm_ups=None):
    return intercepting(Invocation("f", "cpu", None, warm_ups))


def recording(faults, warm_ups=None):
    recorder = CpuArrays(None).new_recorder()
    recorder.faults = faults
    return intercepting(Invocation("f", "cpu", recorder, warm_ups))


@pytest.mark.parametrize("name", OPERATIONS)
def test_only_what_pytorch_refuses_is_a_fault(torch, faults, name):
    operation, table = OPERATIONS[name], torch.randn(SIZE, SIZE)
    for value in (-(2**40), -SIZE - 1, -SIZE, -1, 0, SIZE - 1, SIZE, 2**32):
        index, before = torch.tensor([1, value]), faults[0]
        try:
            wanted = operation(torch, table.clone(), index)
        except (IndexError, RuntimeError):
            wanted = None
        with recording(faults):
            found = operation(torch, table.clone(), index)
        assert (faults[0] != before) == (wanted is None), value
        if wanted is None:
            with plain(), pytest.raises(ArgumentError, match=rf"{value}.* {SIZE}\..*indexing.py"):
                operation(torch, table.clone(), index)
        else:
            with plain():
                assert operation(torch, table.clone(), index).equal(wanted)
            assert found.equal(wanted)


@pytest.mark.parametrize(
    ("operation", "good", "bad"),
    [
        (lambda t, x: t.repeat_interleave(x, output_size=3), [1, 2], [2, 2]),
        (lambda t, x: t.repeat_interleave(x), [1, 2], [4, -1]),
        (lambda t, x: t.zeros(2).masked_scatter(x > 0, t.ones(1)), [0, 1], [1, 1]),
        (lambda t, x: t.nn.functional.embedding_bag(x * 0, t.eye(3), x), [0, 1, 2], [0, 2, 1]),
        (lambda t, x: t._assert_async(x.sum() > 0) or x, [1], [0]),
        (lambda t, x: t.bincount(x), [0, 2], [-1, 2]),
    ],
)
def test_other_conditions_that_kernels_assert(torch, faults, operation, good, bad):
    good, bad = torch.tensor(good), torch.tensor(bad)
    with recording(faults):
        found = operation(torch, good)
        assert not faults[0]
        operation(torch, bad)
    assert faults[0]
    assert found.equal(operation(torch, good))
    with plain(), pytest.raises(ArgumentError):
        operation(torch, bad)


def test_an_index_is_checked_once_and_not_once_for_each_copy(torch, faults, monkeypatch):
    sizes = []
    monkeypatch.setattr(CpuRecorder, "clamp", lambda _, x, *__: sizes.append(x.numel()) or x)
    with recording(faults):
        torch.nn.Embedding(4, 2)(torch.tensor([[1, 2, 3]]))
        torch.ones(4, 50).gather(0, torch.tensor([[1], [2]]).expand(2, 50))
    assert sizes == [3, 2]


def test_other_threads_are_not_intercepted(torch):
    raised = []

    def other():
        with pytest.raises(IndexError) as error:
            torch.ones(2)[torch.tensor([2])]
        raised.append(error)

    with plain():
        (thread := threading.Thread(target=other)).start()
        thread.join()
    assert raised


def test_fused_paths_gradients_and_vmap_are_as_before(torch, monkeypatch):
    layer = torch.nn.TransformerEncoderLayer(8, 2, batch_first=True).eval()
    fused, calls = torch._transformer_encoder_layer_fwd, []
    monkeypatch.setattr(
        torch, "_transformer_encoder_layer_fwd", lambda *args: calls.append(1) or fused(*args)
    )
    table, pick = torch.ones(3, requires_grad=True), torch.vmap(lambda x, i: x.gather(0, i))
    with plain():
        with torch.no_grad():
            layer(torch.randn(1, 3, 8))
        table[torch.tensor([0, 0, 2])].sum().backward()
        assert pick(torch.eye(2), torch.tensor([[0], [0]])).tolist() == [[1], [0]]
        with pytest.raises(ArgumentError):
            pick(torch.eye(2), torch.tensor([[0], [2]]))
    assert calls
    assert table.grad.tolist() == [2, 0, 1]


@pytest.mark.slow
def test_compiled_code_is_compiled_once_and_whole(torch, faults):
    graphs = []

    @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    def look_up(table, index):
        return table[index] * 2

    for context in (plain([{}]), plain(), recording(faults)):
        with context:
            assert look_up(torch.arange(3), torch.tensor([2])).tolist() == [4]
    assert len(graphs) == 1


def test_autocast_caches_no_weight_even_as_a_decorator(torch):
    layer = torch.nn.Linear(2, 2, bias=False)

    @torch.autocast("cpu", torch.bfloat16)
    def before_and_after_a_change(x):
        before = layer(x)
        layer.weight.data.add_(1)
        return before, layer(x)

    assert torch.equal(*before_and_after_a_change(torch.ones(2))), "the cache is on"
    with plain():
        before_and_after_a_change(torch.ones(2))  # the warm-up
        assert not torch.equal(*before_and_after_a_change(torch.ones(2)))
    assert torch.is_autocast_cache_enabled()


def read_like_a_library(x):
    return x[x > 0].sum() * (2 if (x < 9).all() else 3)


def test_a_graph_verifies_what_a_library_read_in_the_warm_up(torch, faults, monkeypatch):
    monkeypatch.setattr(frames, "_LIBRARY_FOLDERS", (__file__,))
    with plain(warm_ups := [{}]):
        read_like_a_library(torch.tensor([1, 0, 2]))
    for values, is_fault in (([0, 4, 3], False), ([1, 1, 1], True), ([0, 9, 1], True)):
        faults[0] = 0
        with recording(faults, warm_ups):
            found = read_like_a_library(torch.tensor(values))
        assert bool(faults[0]) == is_fault
        assert is_fault or found == 14


def test_a_read_that_follows_the_data_is_not_assumed(torch, faults, monkeypatch):
    monkeypatch.setattr(frames, "_LIBRARY_FOLDERS", (__file__,))
    warm_ups = []
    for values in ([1, 0], [1, 1]):
        warm_ups.append({})
        with plain(warm_ups):
            read_like_a_library(torch.tensor(values))
    with recording(faults, warm_ups), pytest.raises(HostRead):
        read_like_a_library(torch.tensor([1, 1]))


def test_the_users_own_reads_are_not_assumed(torch, faults):
    with plain(warm_ups := [{}]):
        read_like_a_library(torch.tensor([1]))
    with recording(faults, warm_ups), pytest.raises(HostRead):
        read_like_a_library(torch.tensor([1]))


@pytest.mark.parametrize("scale", range(3))
@pytest.mark.parametrize("axes", [[2], [0], [0, 2], [2, 1]])
def test_transforms_mean_what_pytorchs_do(torch, axes, scale):
    real, aten = torch.randn(3, 4, 5, dtype=torch.float64), torch.ops.aten
    half = aten._fft_r2c(real, axes, 0, True)
    for ours, theirs, x, last in (
        (torch_fft.real_to_complex, aten._fft_r2c, real, True),
        (torch_fft.real_to_complex, aten._fft_r2c, real, False),
        (torch_fft.complex_to_complex, aten._fft_c2c, half, True),
        (torch_fft.complex_to_complex, aten._fft_c2c, half, False),
        (torch_fft.complex_to_real, aten._fft_c2r, half, real.shape[axes[-1]]),
    ):
        found = ours(np.fft, x.numpy(), axes, scale, last)
        assert_allclose(found, theirs(x, axes, scale, last).numpy(), atol=1e-9)
