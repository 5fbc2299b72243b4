"""The recipe for random numbers in a graph: noise from a seed that each call passes."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.tasks import results_of

torch = pytest.importorskip("torch")
from examples.models import noise  # noqa: E402

pytestmark = [pytest.mark.torch, pytest.mark.anyio]


def test_it_is_normal_and_unrelated_between_seeds_and_steps():
    seeds = torch.tensor([0, 1, 2**32, -1, 0])
    values = noise.normal(seeds, torch.tensor([0, 0, 0, 0, 1]), 100_000)
    assert_allclose(values.mean(1), 0, atol=0.02)
    assert_allclose(values.cov(), np.eye(5), atol=0.02)
    assert_allclose((values[:, 1:] * values[:, :-1]).mean(1), 0, atol=0.02)


@pytest.mark.parametrize(
    ("temperature", "top_p", "wanted"),
    [
        (1, 1, [0.2, 0.5, 0.3]),
        (1, 0.6, [0, 0.625, 0.375]),
        (0.5, 1, [4 / 38, 25 / 38, 9 / 38]),
        (0, 1, [0, 1, 0]),
    ],
)
async def test_samples_follow_the_distribution(gpu, temperature, top_p, wanted):
    logits, zero = torch.tensor([[0.2, 0.5, 0.3]]).log(), np.int64(0)
    settings = np.float32(temperature), np.float32(top_p)
    sample = await gpu.capture(noise.sample, logits, *settings, zero, zero, max_batch=64)
    tokens = np.concatenate(
        await results_of(sample(logits, *settings, seed, 0) for seed in range(3000))
    )
    assert_allclose(np.bincount(tokens, minlength=3) / len(tokens), wanted, atol=0.03)


async def test_a_diffusion_step_is_the_same_in_any_batch(gpu):
    denoiser = torch.nn.Conv2d(3, 3, 3, padding=1, device=gpu.device).requires_grad_(False)

    def step(x, seed, t):
        fresh = noise.normal(seed, t, x[0].numel()).view_as(x)
        return x - 0.1 * denoiser(x) + (t / 100).view(-1, 1, 1, 1) * fresh

    x = torch.rand(1, 3, 8, 8)
    denoise = await gpu.capture(step, x, np.int64(1), np.int64(50), max_batch=8)
    alone = [await denoise(x, seed, 50) for seed in range(8)]
    assert_allclose(await results_of(denoise(x, seed, 50) for seed in range(8)), alone, atol=1e-3)
    assert np.abs(alone[0] - alone[1]).mean() > 0.3
