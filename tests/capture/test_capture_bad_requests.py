"""An index out of range fails its own caller, and leaves the device healthy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.indexing import OPERATIONS, SIZE

from aiogpu import ArgumentError

pytestmark = pytest.mark.anyio


async def outcomes_of(futures):
    for future in futures:
        await future.settled()
    return [future.exception() or future.result() for future in futures]


async def test_a_bad_token_fails_alone(gpu, capture, torch, device):
    table = torch.nn.Embedding(100, 8, device=device).requires_grad_(False)

    def look_up(ids):
        return table(ids)

    embed = await capture(look_up, torch.tensor([[1, 2, 3]]), max_batch=32)
    ids = [*range(16), 100, *range(8), -1, *range(6)]
    outcomes = await outcomes_of([embed(np.array([[1, 2, each]])) for each in ids])
    for each, outcome in zip(ids, outcomes, strict=True):
        if 0 <= each < 100:
            assert_allclose(outcome[0], table.weight[[1, 2, each]].cpu())
        else:
            assert isinstance(outcome, ArgumentError)
            assert f"embedding got the index {each}" in str(outcome)
            assert "a size of 100" in str(outcome)
            assert "return table(ids)" in str(outcome)
    assert gpu.healthy


async def test_bad_tokens_in_a_crowd_of_large_and_small_calls(gpu, torch, device, busy):
    table, random = torch.arange(100.0, device=device), np.random.default_rng(0)
    pick = await gpu.capture(lambda ids: table[ids], torch.tensor([1, 2]), max_batch=8, copies=2)
    requests = [random.integers(104, size=random.choice([1, 1, 3, 11])) for _ in range(500)]
    for ids, outcome in zip(requests, await outcomes_of([*map(pick, requests)]), strict=True):
        assert isinstance(outcome, ArgumentError) if ids.max() > 99 else (outcome == ids).all()


@pytest.mark.parametrize("name", OPERATIONS)
async def test_no_operation_reaches_its_assertion(gpu, torch, device, name):
    table, good = torch.randn(SIZE, SIZE, device=device), torch.tensor([1, 3])

    def operation(index):
        return OPERATIONS[name](torch, table.clone(), index)

    captured = await gpu.capture(operation, good, check=False)
    for value in (SIZE, -SIZE - 1, 2**40):
        with pytest.raises(ArgumentError, match=str(value)):
            await captured(np.array([1, value]))
    before = captured.stats().eager_batches
    wanted = operation(good.to(device)).cpu()
    assert_allclose(await captured(good.numpy()), wanted, rtol=1e-5, atol=1e-6)
    assert captured.stats().eager_batches == before


async def test_negative_indices_that_pytorch_allows_are_replayed(gpu, torch, device):
    table = torch.arange(4.0, device=device)
    pick = await gpu.capture(lambda index: table[index], torch.tensor([0, 1], dtype=torch.int32))
    assert (await pick(np.array([-4, -1], "i4"))).tolist() == [0, 3]
    assert not pick.stats().eager_batches


async def test_a_bad_example_or_a_request_that_is_too_long_breaks_nothing(gpu, torch, device):
    positions = torch.nn.Embedding(4, 1, device=device).requires_grad_(False)

    def place(x):
        return x + positions(torch.arange(len(x), device=x.device))[:, 0]

    with pytest.raises(ArgumentError, match="index 4"):
        await gpu.capture(place, torch.ones(5))
    captured = await gpu.capture(place, torch.ones(4))
    with pytest.raises(ArgumentError, match="index 8"):
        await captured(np.ones(9, "f4"))
    assert_allclose(await captured(np.zeros(4, "f4")), positions.weight[:, 0].cpu())
    assert gpu.healthy
