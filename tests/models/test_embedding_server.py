"""The embedding example as a real server, asked by OpenAI's client.

It serves the real weights. With HF_HUB_OFFLINE=1 it serves a folder of random ones.
"""

import asyncio
import base64
import contextlib
import json
import random
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import saved_models
from support.polling import block_until, until
from support.service_process import ROOT, answer, serving

openai = pytest.importorskip("openai")
sentence_transformers = pytest.importorskip("sentence_transformers")

pytestmark = [pytest.mark.torch, pytest.mark.slow, pytest.mark.timeout(600)]

NAME = "sentence-transformers/all-MiniLM-L6-v2"
WORDS = ["the", "a", "cat", "kernel", "river", "sleeps", "quickly", "green", "of", "seven", "why"]


class Service:
    def __init__(self, server, model, reference, device):
        self.server, self.model, self.reference, self.device = server, model, reference, device
        # As a share of a vector's length.
        self._tolerance = 1e-4 if device == "cpu" else 1e-3
        self._options = {"base_url": f"{server.url}/v1", "api_key": "unused", "max_retries": 0}

    def client(self):
        http_client = openai.DefaultHttpxClient(trust_env=False)
        return openai.OpenAI(**self._options, http_client=http_client)

    def async_client(self):
        http_client = openai.DefaultAsyncHttpxClient(trust_env=False)
        return openai.AsyncOpenAI(**self._options, http_client=http_client)

    def embed(self, input, **options):
        with self.client() as client:
            return client.embeddings.create(**{"model": self.model, "input": input} | options)

    def check(self, texts, vectors):
        wanted = self.reference.encode(texts)
        assert np.shape(vectors) == wanted.shape
        errors = np.linalg.norm(vectors - wanted, axis=1) / np.linalg.norm(wanted, axis=1)
        assert errors.max() < self._tolerance


def vectors_of(response):
    return [each.embedding for each in response.data]


def sentences(count, most_words):
    words = random.Random(count)
    return [" ".join(words.choices(WORDS, k=words.randint(3, most_words))) for _ in range(count)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return saved_models.save_minilm(tmp_path_factory.mktemp("minilm"))


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def service(request):
    model = request.getfixturevalue("folder") if saved_models.OFFLINE else NAME
    reference = sentence_transformers.SentenceTransformer(model, device="cpu")
    arguments = ["--port", "0", *(["--model", model] if model != NAME else [])]
    with serving("examples.models.embeddings", *arguments, device=request.param) as server:
        yield Service(server, model, reference, request.param)


def test_one_text(service):
    text = "A GPU is awaited like a socket."
    response = service.embed(text)
    service.check([text], vectors_of(response))
    assert (response.object, response.model) == ("list", service.model)
    tokens = len(service.reference.tokenizer(text).input_ids)
    assert (response.usage.prompt_tokens, response.usage.total_tokens) == (tokens, tokens)


@pytest.mark.parametrize("encoding", ["float", "base64"])
def test_texts_of_every_length_and_script_keep_their_order(service, encoding):
    texts = ["x", " ", "Größe, naïve café", "你好，世界 🌍", "a\0b\n\t[SEP] [PAD] c"]  # noqa: RUF001
    texts += ["a " * count for count in (13, 14, 15, 30, 31, 126, 127, 254, 255)]
    response = service.embed(texts, encoding_format=encoding, dimensions=384, user="someone")
    vectors = vectors_of(response)
    if encoding == "base64":
        vectors = [np.frombuffer(base64.b64decode(each, validate=True), "<f4") for each in vectors]
    service.check(texts, vectors)
    assert [each.index for each in response.data] == list(range(len(texts)))


def test_a_long_text_is_cut_as_sentence_transformers_cuts_it(service):
    text = " ".join(sentences(500, 10))
    response = service.embed(text)
    service.check([text], vectors_of(response))
    assert response.usage.prompt_tokens == 256


def test_a_cut_changes_no_token_that_is_kept(service):
    # The last kept word, which is too long to be split into tokens, lies across the first cut.
    texts = ["a " * 253 + " " * gap + "river" * 30 + " b" * 9 for gap in range(1640, 1800, 30)]
    texts += ["a" + " " * 20_000 + "cat " * 300, "x" * 5000 + " cat", "你好" * 3000]
    service.check(texts, vectors_of(service.embed(texts)))


def test_only_the_start_of_a_huge_text_is_tokenized(service):
    def peak():
        status = Path(f"/proc/{service.server.process.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s*(\d+) kB", status)[1]) << 10

    sentence = "The quick brown fox jumps over the lazy dog and runs far away. "
    service.embed(sentence * 50)
    before = peak()
    service.check([sentence * 50], vectors_of(service.embed(sentence * 125_000)))
    assert peak() - before < 200 << 20


def test_a_short_request_passes_a_bulk_one(service):
    server = service.server
    body = json.dumps({"model": service.model, "input": ["a " * 250] * 2048}).encode()
    before = server.metric("batch_size_sum")
    with server.begin_post("/v1/embeddings", body):
        block_until(lambda: server.metric("batch_size_sum") > before)
        assert server.metric("batch_queued_calls") <= 2 * 64
        service.check(["a cat"], vectors_of(service.embed("a cat")))
    block_until(
        lambda: server.metric("queued_operations") + server.metric("running_operations") == 0
    )


def test_large_requests_are_refused_before_they_are_read_and_short_ones_still_served(service):
    def large():
        headers = {"connection": "keep-alive"}  # or the server would hang up during the upload
        return service.server.client.post(
            "/v1/embeddings", content=b" " * (4 << 20), headers=headers
        )

    with contextlib.ExitStack() as uploads:
        # A small request is sure to be read after each of these, so none of them is refused.
        for _ in range(16):
            uploads.enter_context(
                service.server.begin_post("/v1/embeddings", b"", (8 << 20) - 9999)
            )
            service.server.client.get("/health")
        assert answer(service.server.begin_post("/v1/embeddings", b"", 1 << 20))[0] == 503
        response = large()
        assert (response.status_code, response.headers["retry-after"]) == (503, "1")
        assert response.json()["error"]["type"] == "server_error"
        service.check(["a cat"], vectors_of(service.embed("a cat")))
    block_until(lambda: large().status_code == 400)


def test_more_texts_than_a_batch(service):
    texts = sentences(150, 6)
    service.check(texts, vectors_of(service.embed(texts)))


def test_the_model_is_listed_and_answers_to_its_short_name(service):
    with service.client() as client:
        assert [each.id for each in client.models.list()] == [service.model]
        assert client.models.retrieve(service.model).id == service.model
        with pytest.raises(openai.NotFoundError, match="not served here"):
            client.models.retrieve("another/model")
    service.check(["a"], vectors_of(service.embed("a", model=service.model.rpartition("/")[2])))


def test_concurrent_clients_share_batches_and_get_their_own_vectors(service):
    texts = sentences(200, 40)

    async def ask_all():
        async with service.async_client() as client:
            create = client.embeddings.create
            return await asyncio.gather(*(create(model=service.model, input=t) for t in texts))

    def counts():
        return np.array([service.server.metric(f"batch_size_{each}") for each in ("sum", "count")])

    before = counts()
    service.check(texts, [vectors_of(each)[0] for each in asyncio.run(ask_all())])
    rows, batches = counts() - before
    assert batches < rows == len(texts)


def test_a_cancelled_request_stops_its_work_and_harms_no_other(service):
    metric, texts = service.server.metric, sentences(20, 10)
    # Enough to be still queued when the clients leave.
    count, words = (1, 25) if service.device == "cpu" else (4, 250)
    large = ["a " * words] * 2048

    async def cancel_some():
        async with service.async_client() as client:

            def ask(input):
                return asyncio.create_task(
                    client.embeddings.create(model=service.model, input=input)
                )

            leaving = [ask(large) for _ in range(count)]
            await until(lambda: asyncio.to_thread(metric, "queued_operations"))
            staying = list(map(ask, texts))
            for each in leaving:
                each.cancel()
            await asyncio.wait(leaving)
            return await asyncio.gather(*staying)

    rows, cancellations = metric("batch_size_sum"), metric("cancellations_total")
    service.check(texts, [vectors_of(each)[0] for each in asyncio.run(cancel_some())])
    block_until(lambda: metric("queued_operations") + metric("running_operations") == 0)
    assert metric("cancellations_total") > cancellations
    assert metric("batch_size_sum") - rows < len(large) * count


@pytest.mark.parametrize(
    ("options", "status", "param", "words"),
    [
        ({"input": ""}, 400, "input", r"input\[0\] is an empty string"),
        ({"input": ["a", ""]}, 400, "input", r"input\[1\] is an empty string"),
        ({"input": []}, 400, "input", "has 0 items"),
        ({"input": ["a"] * 2049}, 400, "input", "has 2049 items"),
        ({"input": [101, 102]}, 400, "input", "not token ids"),
        ({"input": [[101, 102]]}, 400, "input", "check_embedding_ctx_length=False"),
        ({"input": " " * 300_000 + "a"}, 400, "input", "fewer than 256 tokens"),
        ({"input": None}, 400, "input", "not a string"),
        ({"encoding_format": "hex"}, 400, "encoding_format", "base64"),
        ({"dimensions": 100}, 400, "dimensions", "384 dimensions"),
        ({"dimensions": "384"}, 400, "dimensions", "integer"),
        ({"model": "text-embedding-3-small"}, 404, "model", "not served here"),
    ],
)
def test_a_bad_query_raises_the_clients_own_error(service, options, status, param, words):
    with pytest.raises(openai.APIStatusError, match=words) as caught:
        service.embed(**{"input": "a"} | options)
    error = caught.value
    assert (error.status_code, error.param, error.type) == (status, param, "invalid_request_error")


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        (b"", 400, "Invalid JSON"),
        (b"\xff\xfe{", 400, "Invalid JSON"),
        (b"[" * 10_000, 400, "Invalid JSON"),
        (b"[]", 400, "object"),
        (b'{"input": "a"}', 400, "model: Field required"),
        (json.dumps({"model": "m", "input": "\ud800"}).encode(), 400, "Invalid JSON"),
        (b" " * ((8 << 20) + 1), 413, "over 8 MiB"),
    ],
    ids=["empty", "binary", "deep", "list", "no model", "surrogate", "huge"],
)
def test_a_bad_body_is_named(service, body, status, words):
    response = service.server.client.post("/v1/embeddings", content=body)
    assert response.status_code == status
    assert words in response.json()["error"]["message"]
    assert service.server.client.get("/health").status_code == 200


def test_a_model_in_a_folder(folder):
    reference = sentence_transformers.SentenceTransformer(folder, device="cpu")
    with serving("examples.models.embeddings", "--port", "0", "--model", folder) as server:
        service, texts = Service(server, folder, reference, "cpu"), sentences(5, 20)
        service.check(texts, vectors_of(service.embed(texts)))
        server.process.terminate()
        server.wait_for_log("Application shutdown complete")


@contextlib.contextmanager
def in_this_process(folder, device, monkeypatch, **options):
    from fastapi.testclient import TestClient

    from examples.models.embeddings import create_app

    monkeypatch.setenv("AIOGPU_DEVICE", device)
    monkeypatch.setattr("gc.freeze", lambda: None)
    with TestClient(create_app(folder, **options)) as client:
        yield lambda text: client.post("/v1/embeddings", json={"model": folder, "input": text})


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_model_that_overflows_in_float16(folder, tmp_path, device, monkeypatch):
    reference = sentence_transformers.SentenceTransformer(folder, device="cpu")
    (token,) = reference.tokenizer.convert_tokens_to_ids(["7"])
    reference[0].auto_model.get_input_embeddings().weight.data[token, 0] = 1e5
    reference.save(folder := str(tmp_path), create_model_card=False)

    with in_this_process(folder, device, monkeypatch) as embed:
        found = embed("a 7").json()["data"][0]["embedding"]
        np.testing.assert_allclose(found, reference.encode("a 7"), atol=1e-3)
    with in_this_process(folder, device, monkeypatch, dtype="float16") as embed:
        bad, good = embed("a 7"), embed("a 8")
    assert (bad.status_code, good.status_code) == (500, 200)
    assert "--dtype float32" in bad.json()["error"]["message"]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_mpnet_is_served(tmp_path, device, monkeypatch):
    """It makes constants on the host, and has no fused attention."""
    name = "sentence-transformers/all-mpnet-base-v2"
    name = saved_models.save_minilm(tmp_path, "MPNet") if saved_models.OFFLINE else name
    texts = ["a cat", "why the green river sleeps " * 9]
    wanted = sentence_transformers.SentenceTransformer(name, device="cpu").encode(texts)
    with in_this_process(name, device, monkeypatch) as embed:
        found = [each["embedding"] for each in embed(texts).json()["data"]]
    np.testing.assert_allclose(found, wanted, atol=2e-3)


def test_a_timeout_has_openais_format(folder, monkeypatch):
    with in_this_process(folder, "cpu", monkeypatch, timeout=0) as embed:
        response = embed(["a"] * 100)
    assert (response.status_code, response.json()["error"]["type"]) == (504, "server_error")


def test_a_folder_without_a_model_is_named(tmp_path):
    command = [sys.executable, "-m", "examples.models.embeddings", "--model", tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert done.returncode == 1
    assert f"Cannot load the model '{tmp_path}'" in done.stderr
    assert "Traceback" not in done.stderr
