"""The check refuses what batches or padding would change, and accepts what only rounds."""

import numpy as np
import pytest
from support.capturing import rows

from aiogpu import CaptureError

pytestmark = pytest.mark.anyio

PADDING = {
    "a peak": lambda x: x.max(1),
    "a least value": lambda x: x.min(1),
    "a mean beside a total": lambda x: x.mean(1) + x.sum(1),
    "a high threshold": lambda x: x.mean(1) > 5,
    "a low threshold": lambda x: x.mean(1) > 0.05,
    "the last position": lambda x: x[:, -1],
}


@pytest.mark.parametrize("name", PADDING)
async def test_a_dependence_on_padding_is_refused(gpu, name):
    example = np.random.default_rng(0).random((1, 50), "f4")
    with pytest.raises(CaptureError, match="padded with zeros"):
        await gpu.capture(PADDING[name], example, max_batch=4, lengths=(64, 256))


async def test_a_masked_sum_over_the_padded_length_is_refused(gpu):
    with pytest.raises(CaptureError, match="padded with zeros"):
        await gpu.capture(lambda x, mask: (x * mask).mean(1), rows(), rows() * 0 + 1, lengths=(8,))


async def test_an_example_that_gives_nan_hides_nothing(gpu):
    def centred(x):
        with np.errstate(all="ignore"):
            return (x - x.mean(0)) * (x * 0 / (x * 0))

    with pytest.raises(CaptureError, match="all NaN"):
        await gpu.capture(centred, rows(), max_batch=4)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("example", [0, 1, 7])
async def test_rows_that_mix_are_refused_although_all_ids_are_alike(gpu, torch, example, dtype):
    layer = torch.nn.TransformerEncoderLayer(32, 4, 32)  # whose axis 0 is not the batch
    model = torch.nn.Sequential(torch.nn.Embedding(100, 32), layer)
    model.to(gpu.device, getattr(torch, dtype)).eval().requires_grad_(False)
    with pytest.raises(CaptureError, match="other rows"):
        await gpu.capture(model, torch.full((1, 8), example), max_batch=8)


async def test_an_invented_index_that_is_out_of_range_refuses_nothing(gpu, torch):
    kinds = torch.nn.Embedding(1, 4, device=gpu.device).requires_grad_(False)
    captured = await gpu.capture(kinds, torch.zeros(1, 3, dtype=int), max_batch=4)
    assert (await captured(np.zeros((2, 3), int))).shape == (2, 3, 4)


def small_bert(torch, device, dtype):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=1000, hidden_size=192, num_hidden_layers=3, intermediate_size=256, num_labels=1
    )
    model = transformers.BertForSequenceClassification(config)
    return model.to(device, getattr(torch, dtype)).eval().requires_grad_(False)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
async def test_a_score_near_zero_is_accepted_in_half_precision(gpu, torch, dtype):
    model = small_bert(torch, gpu.device, dtype)
    for ids in torch.randint(5, 1000, (4, 1, 12), device=gpu.device):
        model.classifier.bias -= model(ids).logits[0]
        example = ids, torch.ones_like(ids)
        async with await gpu.capture(model, *example, max_batch=4, lengths=(48,)) as score:
            assert abs((await score(*(each.cpu() for each in example))).logits) < 0.02


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float16"])
async def test_a_transformer_without_its_mask_is_refused(gpu, torch, dtype):
    model = small_bert(torch, gpu.device, dtype).bert
    with pytest.raises(CaptureError, match="Pass a mask"):
        await gpu.capture(model, torch.randint(5, 1000, (1, 12)), lengths=(48,))
