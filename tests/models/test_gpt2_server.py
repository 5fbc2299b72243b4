"""The GPT-2 example as a real server. With HF_HUB_OFFLINE=1 its weights are random."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from support import saved_models
from support.service_process import serving

transformers = pytest.importorskip("transformers")

pytestmark = [pytest.mark.torch, pytest.mark.slow, pytest.mark.timeout(600)]


@pytest.fixture(scope="module")
def name(tmp_path_factory):
    if saved_models.OFFLINE:
        return saved_models.save_gpt2(tmp_path_factory.mktemp("gpt2"))
    return "distilbert/distilgpt2"


@pytest.fixture(scope="module")
def generate(name):
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def generate(prompt, count):
        inputs = tokenizer(prompt, return_tensors="pt")
        ids = model.generate(**inputs, max_new_tokens=count, do_sample=False)[0]
        text = tokenizer.decode(ids[inputs.input_ids.shape[1] :], skip_special_tokens=True)
        return text.rstrip("\N{REPLACEMENT CHARACTER}")

    return generate


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def server(request, name, generate):
    arguments = "--port", "0", "--model", name
    with serving("examples.models.gpt2", *arguments, device=request.param) as server:
        yield server


def test_concurrent_clients_get_what_transformers_generates(server, generate):
    prompts = ["Hi", "The capital of France is", "One, two, three, four, five, six,", "日本語の"]

    def ask(prompt):
        return server.client.post("/generate", json={"prompt": prompt, "max_tokens": 10}).text

    with ThreadPoolExecutor(len(prompts)) as threads:
        found = list(threads.map(ask, prompts))
    assert found == [generate(prompt, 10) for prompt in prompts]
    assert len(set(found)) == len(prompts)


def test_tokens_are_streamed_and_stop_when_the_client_leaves(server, generate):
    prompt = "Once upon a time"
    query = {"prompt": prompt, "max_tokens": 239}
    with server.client.stream("POST", "/generate", json=query) as response:
        first = next(response.iter_text())
    (count,) = server.wait_for_log(r"Generated (\d+) of 239 tokens")
    assert 0 < int(count) < 239
    # It was not the model that ended the text.
    whole = generate(prompt, int(count) + 2)
    assert whole.startswith(first)
    assert whole != generate(prompt, int(count) + 1)


@pytest.mark.parametrize(
    ("query", "words"),
    [
        ({"prompt": ""}, "at least 1 character"),
        ({"prompt": "a", "max_tokens": 0}, "greater than or equal to 1"),
        ({"prompt": "a", "max_tokens": 256}, "at most 256"),
        ({"max_tokens": 1}, "required"),
    ],
)
def test_a_bad_query_is_refused_before_the_stream_begins(server, query, words):
    response = server.client.post("/generate", json=query)
    assert response.status_code == 422
    assert words in response.text
