"""The embedding example packs texts where that leaves their vectors as they are."""

import contextlib
import json
from pathlib import Path

import numpy as np
import pytest
from support import saved_models

sentence_transformers = pytest.importorskip("sentence_transformers")

pytestmark = [pytest.mark.anyio, pytest.mark.torch, pytest.mark.slow, pytest.mark.timeout(600)]

TEXTS = ["a", "the green river sleeps", "why " * 30, "b c", "seven " * 200]


@pytest.fixture
def folder(tmp_path):
    return saved_models.save_minilm(tmp_path, layers=2)


@contextlib.asynccontextmanager
async def started(gpu, folder, dtype="auto"):
    from examples.models.embedder import Embedder

    embedder = Embedder(folder, dtype)
    async with embedder.running(gpu):
        yield embedder


async def assert_unchanged(embedder, folder, tolerance):
    found = np.concatenate([(await embedder(texts))[0] for texts in (TEXTS, TEXTS[:1])])
    reference = sentence_transformers.SentenceTransformer(folder, device="cpu")
    wanted = reference.encode([*TEXTS, TEXTS[0]])
    assert (
        np.linalg.norm(found - wanted, axis=1) / np.linalg.norm(wanted, axis=1)
    ).max() < tolerance


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("float16", 5e-3)])
async def test_a_bert_is_packed(gpu, folder, dtype, tolerance):
    async with started(gpu, folder, dtype) as embedder:
        assert embedder.packs
        await assert_unchanged(embedder, folder, tolerance)


async def test_so_is_one_that_pools_by_its_first_token(gpu, folder):
    settings = Path(folder, "1_Pooling", "config.json")
    chosen = json.loads(settings.read_text())
    if "pooling_mode" in chosen:
        chosen["pooling_mode"] = "cls"
    else:
        chosen |= {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}
    settings.write_text(json.dumps(chosen))
    async with started(gpu, folder) as embedder:
        assert embedder.packs
        await assert_unchanged(embedder, folder, 1e-4)


async def test_a_model_whose_vectors_would_change_is_padded(gpu, folder, caplog):
    settings = Path(folder, "config.json")
    causal = {"is_decoder": True, "use_cache": False}
    settings.write_text(json.dumps(json.loads(settings.read_text()) | causal))
    async with started(gpu, folder) as embedder:
        assert not embedder.packs
        assert "a vector moved" in caplog.text
        await assert_unchanged(embedder, folder, 1e-4)


async def test_a_text_that_overflows_leaves_its_neighbours_as_they_are(gpu, folder):
    model = sentence_transformers.SentenceTransformer(folder, device="cpu")
    model[0].auto_model.get_input_embeddings().weight.data[7, 0] = 1e5
    model.save(folder, create_model_card=False)
    async with started(gpu, folder, "float16") as embedder:
        captured = embedder.captured
    good, bad = np.array([[2, 40, 41, 3]]), np.array([[2, 7, 40, 3]])
    alone = await captured(good)
    vectors = await captured(np.concatenate([good, bad, good]))
    assert not np.isfinite(vectors[1]).any()
    np.testing.assert_allclose(vectors[[0, 2]], alone[[0, 0]], atol=1e-2)
