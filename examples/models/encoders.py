"""Captures a sentence-transformers model: with packed texts if it allows that, or else padded."""

import logging
from collections.abc import Callable

import numpy as np
import torch
from sentence_transformers import SentenceTransformer

import aiogpu

from . import packed_bert

MAX_BATCH = 64
LENGTHS = (16, 32, 64, 128, 256, 512)
TOTALS = (64, 128, 256, 512, 1024, 1536, 2048, 3072, 4096, 6144, 8192, 12_288, 16_384)
# The CPU pays for every position, and has no graphs to pay for.
CPU_TOTALS = range(8, 513, 8)
# How far rounding may move a vector, as a share of its length.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}

Progress = Callable[[int, int], object]
_log = logging.getLogger(__name__)


@torch.inference_mode()
def embed_padded(model: SentenceTransformer, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    return model({"input_ids": ids, "attention_mask": mask})["sentence_embedding"].float()


async def capture_padded(
    gpu: aiogpu.Runtime, model: SentenceTransformer, example: np.ndarray, progress: Progress
) -> aiogpu.Captured:
    """It takes ids and a mask."""

    def embed(ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return embed_padded(model, ids, mask)

    ids, longest = torch.from_numpy(example), model.max_seq_length
    return await gpu.capture(
        embed,
        ids,
        torch.ones_like(ids),
        max_batch=MAX_BATCH,
        lengths=[*(each for each in LENGTHS if each < longest), longest],
        eager=gpu.device == "cpu",  # where graphs save nothing
        progress=progress,
    )


async def capture_packed(
    gpu: aiogpu.Runtime, model: SentenceTransformer, example: np.ndarray, progress: Progress
) -> aiogpu.Captured | None:
    """It takes ids alone. None unless packing gives the vectors that the model itself gives."""
    transformer, pooling, *later = model if len(model) > 1 else (None, None)
    bert, longest = getattr(transformer, "auto_model", None), model.max_seq_length
    poolings = {"mean": packed_bert.mean_of_each_row, "cls": packed_bert.first_of_each_row}
    pool = poolings.get(_mode_of(pooling))
    if bert is None or bert.config.model_type != "bert" or pool is None:
        return None

    @torch.inference_mode()
    def embed(ids: torch.Tensor, packing: aiogpu.Packing) -> torch.Tensor:
        hidden = packed_bert.hidden_states(bert, ids, packing)
        features = {"sentence_embedding": pool(hidden, packing).to(hidden.dtype)}
        for module in later:
            features = module(features)
        return features["sentence_embedding"].float()

    texts = [example, example[:, :2], np.resize(example, (1, longest))]
    tensors = [torch.tensor(each, device=gpu.device) for each in texts]
    wanted = torch.cat([embed_padded(model, each, torch.ones_like(each)) for each in tensors])
    on_cpu, attention, captured = gpu.device == "cpu", bert.config._attn_implementation, None
    totals = CPU_TOTALS if on_cpu else TOTALS
    tokens = aiogpu.Axis(*totals, max(totals[-1], longest), packed=True, longest=longest)
    try:
        bert.set_attn_implementation(packed_bert.ATTENTION)
        captured = await gpu.capture(
            embed, tensors[0], max_batch=MAX_BATCH, lengths=tokens, eager=on_cpu, progress=progress
        )
        found = torch.from_numpy(np.concatenate([await each for each in [*map(captured, texts)]]))
        error = ((found - wanted.cpu()).norm(dim=1) / found.norm(dim=1)).max()
        if not error <= TOLERANCES[bert.dtype]:
            raise ValueError(f"a vector moved by {error:.2g} of its length")
    except Exception as reason:  # as with an older PyTorch or GPU
        _log.warning("Texts are padded, since packing them failed: %s", reason)
        if captured is not None:
            await captured.aclose()
        bert.set_attn_implementation(attention)
        return None
    return captured


def _mode_of(pooling: object) -> str:
    """sentence-transformers has named it in two ways."""
    older = getattr(pooling, "get_pooling_mode_str", str)
    return str(getattr(pooling, "pooling_mode", None) or older())
