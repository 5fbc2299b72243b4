"""Runs a BERT of transformers on texts that lie end to end, so that none pays for padding."""

import contextlib
import itertools
from typing import Any

import torch
import transformers

from aiogpu import Packing

with contextlib.suppress(ImportError):  # before PyTorch 2.10, only float32 can be packed on a GPU
    import torch.nn.attention.varlen

ATTENTION = "packed"
"""For `model.set_attn_implementation`, after which the model takes only packed texts."""


def hidden_states(bert: torch.nn.Module, ids: torch.Tensor, packing: Packing) -> torch.Tensor:
    """A vector for each position. To the model, the whole batch is one long row."""
    output = bert(input_ids=ids[None], position_ids=packing.positions[None], packing=packing)
    return output.last_hidden_state[0]


def mean_of_each_row(hidden: torch.Tensor, packing: Packing) -> torch.Tensor:
    # A product with a matrix of zeros and ones would spread one text's NaN to the others.
    lengths = packing.offsets.diff().clamp(min=1)
    sums = hidden.new_zeros((len(lengths), hidden.shape[1]), dtype=torch.float32)
    return sums.index_add_(0, packing.row_ids, hidden.float()) / lengths[:, None]


def first_of_each_row(hidden: torch.Tensor, packing: Packing) -> torch.Tensor:
    return hidden[packing.offsets[:-1].clamp(max=len(hidden) - 1)]  # empty rows start at the end


def _attend_within_rows(
    _module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    *,
    packing: Packing,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    """Takes (1, heads, positions, width), and gives (1, positions, heads, width)."""
    if not query.is_cuda:  # this reads the offsets, so it needs eager=True
        rows = [
            torch.nn.functional.scaled_dot_product_attention(
                *(each[:, :, start:end] for each in (query, key, value))
            )
            for start, end in itertools.pairwise(packing.offsets.unique().tolist())
        ]
        return torch.cat(rows, 2).transpose(1, 2), None
    inputs = [each.transpose(1, 2) for each in (query, key, value)]
    bounds = packing.offsets, packing.offsets, packing.longest, packing.longest
    if query.dtype == torch.float32:  # which FlashAttention lacks; this has no public name
        return torch.ops.aten._efficient_attention_forward(*inputs, None, *bounds, 0.0, 0)[0], None
    return torch.nn.attention.varlen.varlen_attn(*(each[0] for each in inputs), *bounds)[None], None


transformers.AttentionInterface.register(ATTENTION, _attend_within_rows)
