"""The chat example as a real server. With HF_HUB_OFFLINE=1 its weights are random."""

import functools
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from support import saved_models
from support.polling import block_until
from support.service_process import serving

openai = pytest.importorskip("openai")
transformers = pytest.importorskip("transformers")

pytestmark = [pytest.mark.torch, pytest.mark.slow, pytest.mark.timeout(600)]
QUESTIONS = [
    "Hi",
    "What is the capital of France?",
    "Count from one to twenty.",
    "日本語で挨拶して",
    "Repeat this: " + "a long prompt, in several steps. " * 8 * (1 if saved_models.OFFLINE else 3),
]
STORY = "Tell me a long story about a lighthouse."


@pytest.fixture(scope="module")
def name(request, tmp_path_factory):
    if saved_models.OFFLINE or getattr(request, "param", None) == "random":
        return saved_models.save_llama(tmp_path_factory.mktemp("llama"))
    return "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def generate(name):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    @functools.cache
    def generate(question, count):
        inputs = tokenizer.apply_chat_template(
            asking(question), add_generation_prompt=True, return_tensors="pt"
        )
        ids = model.generate(**inputs, max_new_tokens=count, do_sample=False)[0]
        length = inputs["input_ids"].shape[1]
        text = tokenizer.decode(ids[length:], skip_special_tokens=True)
        return text.rstrip("\N{REPLACEMENT CHARACTER}"), length, len(ids) - length

    return generate


def started(name, device, *more):
    arguments = "--port", "0", "--model", name, "--callers", "4", "--context", "512", *more
    return serving("examples.models.chat", *arguments, "--dtype", "float32", device=device)


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def server(request, name):
    with started(name, request.param) as server:
        yield server


@pytest.fixture
def create(server, name):
    with client_of(server) as client:
        yield functools.partial(client.chat.completions.create, model=name, temperature=0)


def client_of(server):
    http = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(
        base_url=f"{server.url}/v1", api_key="unused", max_retries=0, http_client=http
    )


def asking(question):
    return [{"role": "user", "content": question}]


def text_of(reply):
    return reply.choices[0].message.content


def test_greedy_text_is_that_of_generate_beside_clients_that_leave(server, create, generate):
    def leave(_):
        with create(messages=asking(STORY), stream=True, max_tokens=400) as chunks:
            return next(chunks), next(chunks)

    with ThreadPoolExecutor(8) as threads:
        left = threads.map(leave, range(3))
        replies = list(threads.map(lambda q: create(messages=asking(q), max_tokens=12), QUESTIONS))
        assert len(list(left)) == 3
    found = [(text_of(r), r.usage.prompt_tokens, r.usage.completion_tokens) for r in replies]
    assert found == [generate(each, 12) for each in QUESTIONS]
    block_until(lambda: server.metric("slots_in_use") == 0)
    assert server.metric("batch_size_sum", batcher="advance") < 400
    assert server.metric("batch_size_sum") > server.metric("batch_size_count")


def test_a_stream_has_the_same_text_its_reason_and_its_usage(create, generate):
    text, prompt_tokens, count = generate(STORY, 10)
    options = {"stream": True, "stream_options": {"include_usage": True}}
    first, *middle, last, usage = create(
        messages=asking(STORY), max_completion_tokens=10, **options
    )
    assert first.choices[0].delta.role == "assistant"
    assert "".join(each.choices[0].delta.content for each in middle) == text
    assert len(middle) > 5
    assert last.choices[0].finish_reason == "length"
    assert usage.usage.total_tokens == prompt_tokens + count


def test_it_stops_before_a_stop_sequence_that_spans_tokens(create, generate):
    text = generate(STORY, 10)[0]
    stop = text[len(text) // 2 :][:-1]
    reply = create(messages=asking(STORY), stop=["never", stop], max_tokens=20)
    assert (text_of(reply), reply.choices[0].finish_reason) == (text[: text.index(stop)], "stop")
    chunks = create(messages=asking(STORY), stop=stop, max_tokens=20, stream=True)
    assert "".join(each.choices[0].delta.content or "" for each in chunks) == text_of(reply)


def test_a_seed_gives_the_same_text_in_any_batch(create, generate):
    def ask(seed, **options):
        return text_of(
            create(
                messages=asking(STORY), max_tokens=8, seed=seed, **{"temperature": 1.2} | options
            )
        )

    alone = [ask(seed) for seed in (1, 2, -(2**63))]
    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(ask, (1, 2, -(2**63)))) == alone
    assert len(set(alone)) == 3
    assert ask(1, top_p=0) == generate(STORY, 8)[0]


@pytest.mark.parametrize(
    ("options", "status", "param", "code"),
    [
        ({"model": "other"}, 404, "model", "model_not_found"),
        ({"messages": []}, 400, "messages", None),
        ({"temperature": 3}, 400, "temperature", None),
        ({"n": 2}, 400, "n", None),
        ({"stop": [""]}, 400, "stop", None),
        ({"max_tokens": 512, "stream": True}, 400, "messages", "context_length_exceeded"),
        ({"messages": asking("word " * 100_000)}, 400, "messages", "context_length_exceeded"),
    ],
)
def test_a_bad_request_gets_openais_error(create, options, status, param, code):
    with pytest.raises(openai.APIStatusError) as raised:
        create(**{"messages": asking("Hi")} | options)
    assert (raised.value.status_code, raised.value.param, raised.value.code) == (
        status,
        param,
        code,
    )


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", ["random"], indirect=True)  # four workers start, so it is small
def test_in_a_pool_it_answers_again_after_a_worker_is_lost(name, generate, device):
    with started(name, device, "--workers", "1") as server, client_of(server) as client:
        create = functools.partial(client.chat.completions.create, model=name, temperature=0)
        chunks = create(messages=asking(STORY), stream=True, max_tokens=400)
        for child in psutil.Process(server.process.pid).children():
            os.kill(child.pid, signal.SIGKILL)
        with pytest.raises(openai.APIError, match="cannot take"):
            list(chunks)
        again = client.with_options(max_retries=5).chat.completions.create  # the spare was lost too
        reply = again(model=name, messages=asking(STORY), temperature=0, max_tokens=8)
        assert text_of(reply) == generate(STORY, 8)[0]
