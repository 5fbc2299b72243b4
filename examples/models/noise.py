"""Random numbers that a graph can make: each row's come from its own seed, whatever the batch."""

import torch

_MASK = 2**32 - 1


def _mix(x: torch.Tensor) -> torch.Tensor:
    """Scrambles the low 32 bits. They are kept in an int64, so that no product overflows."""
    for _ in range(2):
        x = ((x ^ x >> 16) & _MASK) * 0x45D9F3B & _MASK
    return x ^ x >> 16


def uniform(seed: torch.Tensor, step: torch.Tensor, count: int) -> torch.Tensor:
    """`count` numbers between 0 and 1 for each row. `seed` and `step` are int64, one for each."""
    key = _mix(_mix(_mix(seed >> 32) ^ seed & _MASK) + step)
    bits = _mix(key[:, None] ^ _mix(torch.arange(count, device=seed.device)))
    return ((bits >> 9) + 0.5) / 2**23


def normal(seed: torch.Tensor, step: torch.Tensor, count: int) -> torch.Tensor:
    return torch.special.ndtri(uniform(seed, step, count))


def sample(
    logits: torch.Tensor,
    temperature: torch.Tensor,
    top_p: torch.Tensor,
    seed: torch.Tensor,
    step: torch.Tensor,
) -> torch.Tensor:
    """One token for each row of logits. A temperature of 0 gives the likeliest."""
    scores = logits.float() / temperature.clamp(min=1e-4)[:, None]
    ranked = scores.sort(descending=True).values
    is_kept = ranked.softmax(1).cumsum(1) < top_p[:, None]
    least = ranked.gather(1, is_kept[:, :-1].sum(1, keepdim=True))
    # Adding Gumbel noise and taking the greatest is the same as sampling from the softmax.
    noisy = scores - uniform(seed, step, scores.shape[1]).log().neg().log()
    sampled = noisy.masked_fill(scores < least, -torch.inf).argmax(1)
    return sampled.where(temperature > 0, logits.argmax(1))
