"""The embedding example as a real server, asked by OpenAI's client.

It serves the real weights. With HF_HUB_OFFLINE=1 it serves a folder of random ones.
"""

import asyncio
import base64
import json
import random
import subprocess
import sys

import numpy as np
import pytest
from support import saved_models
from support.polling import block_until, until
from support.service_process import ROOT, serving

openai = pytest.importorskip("openai")
sentence_transformers = pytest.importorskip("sentence_transformers")

pytestmark = [pytest.mark.torch, pytest.mark.slow, pytest.mark.timeout(600)]

NAME = "sentence-transformers/all-MiniLM-L6-v2"
WORDS = ["the", "a", "cat", "kernel", "river", "sleeps", "quickly", "green", "of", "seven", "why"]


class Service:
    def __init__(self, server, model, reference, device):
        self.server, self.model, self.reference, self.device = server, model, reference, device
        # As a share of a vector's length. A GPU computes in float16.
        self._tolerance = 1e-4 if device == "cpu" else 1e-2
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


def test_more_texts_than_a_batch(service):
    texts = sentences(150, 6)
    service.check(texts, vectors_of(service.embed(texts)))


def test_the_model_is_listed_and_answers_to_its_short_name(service):
    with service.client() as client:
        assert [each.id for each in client.models.list()] == [service.model]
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
    count, words = (1, 25) if service.device == "cpu" else (8, 250)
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
        ({"input": [[101, 102]]}, 400, "input", "not token ids"),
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


def test_a_folder_without_a_model_is_named(tmp_path):
    command = [sys.executable, "-m", "examples.models.embeddings", "--model", tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert done.returncode == 1
    assert f"Cannot load the model '{tmp_path}'" in done.stderr
    assert "Traceback" not in done.stderr
