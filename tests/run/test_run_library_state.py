"""Libraries keep plans, generators, caches and free memory for each thread and stream. Through
`run`, from many tasks and on a busy GPU, their functions give what they give alone."""

import time
import types

import anyio
import numpy as np
import pytest
from support.busy import pause
from support.tasks import in_tasks, results_of

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.gpu,
    pytest.mark.parametrize(("device", "anyio_backend"), [("cuda", "asyncio")], ids=["cuda"]),
    pytest.mark.usefixtures("busy"),
]
MIB = 1 << 20


@pytest.mark.parametrize("method", ["run", "run_inline"])
async def test_ffts_that_share_a_plan_do_not_mix(gpu, cp, method):
    def transform(x):
        pause(1)
        return cp.fft.fft(x)

    xs = [cp.random.default_rng(seed).random(1 << 24, "f4").astype("c8") for seed in range(8)]
    alone = [await gpu.run(transform, x) for x in xs]
    wrong = 0
    for _ in range(6):
        together = await results_of(getattr(gpu, method)(transform, x) for x in xs)
        wrong += sum(not (one == other).all() for one, other in zip(together, alone, strict=True))
    assert wrong == 0


@pytest.mark.parametrize("blocked", [0, 0.02], ids=["one thread", "spare threads"])
async def test_each_request_gets_random_numbers_of_its_own(gpu, cp, blocked):
    def draw():
        time.sleep(blocked)
        return cp.random.random(1 << 24)

    await gpu.run(draw)
    draws = set()
    for _ in range(4):
        results = await results_of(gpu.run(draw) for _ in range(24))
        draws |= {each[:8].get().tobytes() for each in results}
    assert len(draws) == 96


async def test_a_transformers_cache_gives_the_tokens_that_it_gives_alone(gpu, torch):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.GPT2Config(n_layer=2, n_embd=128, n_head=4, initializer_range=0.5)
    model = transformers.GPT2LMHeadModel(config).cuda().eval()

    @torch.no_grad()
    def step(ids, cache):
        pause(8)
        output = model(input_ids=ids, past_key_values=cache, use_cache=True)
        return output.logits[:, -1:].argmax(-1), output.past_key_values

    prompts = [torch.randint(50_000, (1, 6), device="cuda") for _ in range(8)]

    def alone(ids, cache=None):
        for _ in range(10):
            ids, cache = step(ids, cache)
            yield ids.item()

    async def generate(index):
        ids, cache, tokens = prompts[index], None, []
        for _ in range(10):
            ids, cache = await gpu.run(step, ids, cache)
            tokens.append(ids)
        return [each.item() for each in tokens]

    wanted = [list(alone(each)) for each in prompts]
    assert await in_tasks(generate, len(prompts)) == wanted


@pytest.mark.parametrize("origin", ["run", "upload", "default stream"])
@pytest.mark.parametrize("library", ["cp", "torch"])
async def test_state_that_a_function_replaces_is_intact(gpu, request, library, origin):
    xp = request.getfixturevalue(library)
    where = {"device": "cuda"} if library == "torch" else {}

    def full(value):
        return xp.full((1024,), value, dtype=xp.float32, **where)

    async def new(value):
        if origin == "run":
            return await gpu.run(full, value)
        if origin == "upload":
            return xp.from_dlpack(await gpu.upload(np.full(1024, value, "f4")))
        return full(value)

    def step(state):
        pause(1)
        state.x = state.x + 1

    async def conversation(index):
        await anyio.sleep(index * 0.002)
        state = types.SimpleNamespace(x=await new(index * 1000.0))
        for _ in range(4):
            await gpu.run(step, state)
        return state

    await conversation(0)
    for _ in range(4):
        states = await in_tasks(conversation, 16)
        assert [float(each.x[0]) for each in states] == [i * 1000 + 4 for i in range(16)]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
async def test_a_function_compiled_to_graphs_by_pytorch_is_right(gpu, torch):
    compiled = torch.compile(lambda x: (x * 2).sin() + 1, mode="reduce-overhead")

    @torch.no_grad()
    def infer(x):
        pause(1)
        return compiled(x).clone()

    xs = [torch.full((1 << 16,), float(i), device="cuda") for i in range(16)]
    results = [await gpu.run(infer, x) for x in xs[:4]]
    results += await results_of(gpu.run(infer, x) for x in xs[4:])
    for result, x in zip(results, xs, strict=True):
        torch.testing.assert_close(result, (x * 2).sin() + 1, atol=1e-4, rtol=0)


async def test_many_tasks_share_one_matrix_workspace(gpu, torch):
    layer = torch.nn.Linear(256, 256).cuda().requires_grad_(False)
    x, before = torch.ones(8, 256, device="cuda"), torch.cuda.memory_allocated()

    async def client(_):
        for _ in range(10):
            await gpu.run(lambda: layer(x))

    await in_tasks(client, 64)
    assert torch.cuda.memory_allocated() - before < 200 * MIB


async def test_temporaries_that_never_coexist_share_their_memory(gpu, cp):
    async def client(index):
        for _ in range(40):
            await gpu.run(lambda: cp.ones(4 if index else 16 * MIB, "f4")[:1].copy())

    await gpu.trim()
    before = gpu.stats().memory.cached
    await in_tasks(client, 32)
    # A small array may split the cached block, and so force a second one.
    assert gpu.stats().memory.cached - before < 3 * 64 * MIB


async def test_a_warm_up_leaves_its_plan_for_later_calls(gpu, cp):
    def plans_after(x):
        cp.fft.fft(x)
        return [id(node.plan) for _, node in cp.fft.config.get_plan_cache()]

    x = await gpu.zeros(3 << 10, "c8")
    await results_of(gpu.run(time.sleep, 0.05) for _ in range(8))  # which adds threads
    warm = await gpu.run(plans_after, x)
    assert [await gpu.run(plans_after, x) for _ in range(20)] == [warm] * 20
