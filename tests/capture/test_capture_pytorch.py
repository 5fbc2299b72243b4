"""Real models, and PyTorch's own ways to defeat a capture. On the CPU device these need only
PyTorch for the CPU."""

import gc
import inspect

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.tasks import in_tasks

from aiogpu import ArgumentError, CaptureError

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]


@pytest.fixture(autouse=True)
def seeded(torch):
    torch.manual_seed(0)


def ready(model, device):
    return model.to(device).eval().requires_grad_(False)


def small_bert(device, **options):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.BertConfig(
        **sizes, intermediate_size=128, initializer_range=0.2, **options
    )
    return ready(transformers.BertModel(config), device)


async def agrees_under_load(captured, function, device, make, tolerance, clients=12, calls_each=3):
    """`make(i)` gives the host tensors of one call."""
    calls = [make(index) for index in range(calls_each * clients)]
    wanted = [function(*(each.to(device) for each in call)).cpu().numpy() for call in calls]

    async def client(first):
        for index in range(first, len(calls), clients):
            found = await captured(*(each.numpy() for each in calls[index]))
            scale = np.abs(wanted[index]).max()
            assert_allclose(found, wanted[index], atol=tolerance * scale, strict=True)

    await in_tasks(client, clients)


async def test_tensor_examples_give_the_function_tensors(gpu, capture, torch, device):
    seen = set()

    def double(x):
        seen.add((type(x), x.device.type))
        return x * 2

    captured, x = await capture(double, torch.ones(2, 3)), torch.arange(6.0).view(2, 3)
    assert seen == {(torch.Tensor, device)}
    for host in (x, x.numpy()):
        assert type(result := await captured(host)) is np.ndarray
        assert result.tolist() == (x * 2).tolist()
    result = await captured(await gpu.upload(x.numpy()))
    assert (type(result), result.device.type) == (torch.Tensor, device)
    assert result.tolist() == (x * 2).tolist()


async def test_bfloat16_goes_in_and_comes_out(capture, torch, monkeypatch):
    x = torch.arange(4, dtype=torch.bfloat16)[None]
    captured = await capture(lambda x: (x * 2).float(), x, max_batch=2)
    assert (await captured(x + 1)).tolist() == [[2, 4, 6, 8]]
    with pytest.raises(ArgumentError, match="bfloat16"):
        await captured(x.half())
    ml_dtypes = pytest.importorskip("ml_dtypes")
    doubled = await (await capture(lambda x: x * 2, x))(x)
    assert (doubled.dtype, doubled.astype("f4").tolist()) == (ml_dtypes.bfloat16, [[0, 2, 4, 6]])
    monkeypatch.delitem(np.sctypeDict, "bfloat16")  # as it is without ml_dtypes
    double = await capture(lambda x: x * 2, x)
    for doubled in (await double(x), await double(x)):
        assert (doubled.dtype, doubled.tolist()) == ("f4", [[0, 2, 4, 6]])


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("pooled", [True, False], ids=["pooled", "every token"])
async def test_bert_agrees_with_plain_calls(busy, capture, torch, device, dtype, pooled):
    model = small_bert(device).to(getattr(torch, dtype))

    @torch.inference_mode()
    def encode(ids, mask):
        hidden = model(input_ids=ids, attention_mask=mask).last_hidden_state
        return hidden[:, 0] if pooled else hidden

    def tokens(index):
        ids = torch.randint(1, 30_000, (1 + index % 3, 3 + index % 22))
        return ids, torch.ones_like(ids)

    captured = await capture(encode, *tokens(5), max_batch=4, lengths=(8, 24))
    await agrees_under_load(captured, encode, device, tokens, 3e-2 if "16" in dtype else 1e-3)


async def test_a_transformers_output_keeps_its_fields(capture, torch, device):
    model, ids = small_bert(device), torch.randint(1, 30_000, (1, 6))
    captured = await capture(lambda ids: model(input_ids=ids), ids, max_batch=2)
    result, wanted = await captured(ids), model(input_ids=ids.to(device))
    assert_allclose(result.pooler_output, wanted.pooler_output.cpu(), atol=1e-3)
    assert result["last_hidden_state"].shape == (1, 6, 64)


async def test_bert_without_its_mask_is_refused(gpu, torch, device):
    model, ids = small_bert(device), torch.randint(1, 30_000, (1, 6))
    with pytest.raises(CaptureError, match=r"padded.*mask"):
        await gpu.capture(lambda ids: model(ids).last_hidden_state[:, 0], ids, lengths=(8, 32))


@pytest.mark.slow
async def test_a_resnet_agrees_with_plain_calls(gpu, busy, torch, device):
    model = ready(pytest.importorskip("torchvision").models.resnet18(), device)
    captured = await gpu.capture(model, torch.rand(1, 3, 64, 64), max_batch=4, copies=2)
    await agrees_under_load(captured, model, device, lambda i: [torch.rand(1, 3, 64, 64)], 1e-2)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
async def test_a_compiled_module_agrees_with_plain_calls(gpu, busy, torch, device):
    nn = torch.nn
    model = ready(nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 8)), device)
    compiled = torch.compile(model, backend="inductor" if device == "cuda" else "aot_eager")
    captured = await gpu.capture(compiled, torch.rand(1, 32), max_batch=4)
    await agrees_under_load(captured, model, device, lambda i: [torch.rand(1 + i % 5, 32)], 1e-3)
    assert not captured.stats().changes


async def test_copies_of_a_matrix_product_do_not_share_a_workspace(gpu, busy, torch, device):
    """A long inner axis makes cuBLAS split it, and sum the parts in its workspace."""
    layer = ready(torch.nn.Linear(1 << 15, 16), device)
    captured = await gpu.capture(layer, torch.randn(8, 1 << 15), copies=4)
    await agrees_under_load(captured, layer, device, lambda i: [torch.randn(8, 1 << 15)], 1e-3)


async def test_a_new_shape_shares_no_workspace_with_running_calls(gpu, busy, torch, device):
    layer = ready(torch.nn.Linear(1 << 15, 16), device)
    captured = await gpu.capture(layer, torch.randn(8, 1 << 15))
    sizes = [8, 8, 8, 4, 8, 8, 8, 2, 8, 8, 8, 6]
    await agrees_under_load(
        captured,
        layer,
        device,
        lambda i: [torch.randn(sizes[i % 12], 1 << 15)],
        1e-3,
        calls_each=20,
    )


def branch(x):
    return x + 1 if x.sum() > 0 else x


def item(x):
    return x / x.max().item()


def to_host(x):
    return x + len(x.cpu())


def nonzero(x):
    return x.nonzero()


@pytest.mark.parametrize("function", [branch, item, to_host, nonzero])
async def test_waiting_for_the_device_is_refused_with_the_line(gpu, torch, function):
    with pytest.raises(CaptureError, match="eager=True") as raised:
        await gpu.capture(function, torch.ones(1, 4))
    assert f"{__file__}:{inspect.getsourcelines(function)[1] + 1}" in str(raised.value)


async def test_batch_norm_in_training_mode_sees_each_call_alone(gpu, torch, device):
    model, twin = (torch.nn.BatchNorm2d(3).to(device) for _ in range(2))
    requests = torch.rand(6, 1, 3, 4, 4)
    normalize = await gpu.capture(model, torch.rand(1, 3, 4, 4), max_batch=4)
    for x, future in [(x, normalize(x)) for x in requests]:
        assert_allclose(await future, twin(x.to(device)).detach().cpu(), atol=1e-5)
    assert model.num_batches_tracked == 6
    assert_allclose(model.running_mean.cpu(), twin.running_mean.cpu(), atol=1e-5)


@pytest.mark.parametrize("check", [True, False])
async def test_dropout_is_fresh_or_refused(gpu, torch, check):
    dropout, x = torch.nn.Dropout(), torch.ones(1, 256)
    try:
        captured, refusal = await gpu.capture(dropout, x, check=check), ""
    except CaptureError as error:
        captured, refusal = await gpu.capture(dropout, x, eager=True), str(error)
    assert not refusal or "random numbers" in refusal
    assert len({(await captured(x)).tobytes() for _ in range(5)}) == 5


@pytest.mark.parametrize(
    "function", [item, lambda x: item(x.new_empty(4).uniform_())], ids=["item", "random"]
)
async def test_a_failed_capture_leaves_pytorch_as_it_was(gpu, torch, device, function):
    def draws():
        return torch.rand(4, device=device).tolist()

    wanted = draws()
    torch.manual_seed(0)
    with pytest.raises(CaptureError):
        await gpu.capture(function, torch.ones(1, 4))
    assert draws() == wanted
    assert await gpu.run(draws) != wanted
    assert await gpu.run(torch.is_grad_enabled)
    assert (await (await gpu.capture(torch.neg, torch.ones(1)))(torch.ones(1))).tolist() == [-1]


async def test_weights_outlive_their_model_and_every_cache(gpu, torch, device):
    layer, x = ready(torch.nn.Linear(512, 512), device), torch.rand(2, 512)
    captured, wanted = await gpu.capture(layer, x), layer(x.to(device)).cpu()
    del layer
    gc.collect()
    torch.cuda.empty_cache()
    await gpu.trim()
    scribbles = [torch.full((n,), torch.nan, device=device) for n in [512, 1024, 512 * 512] * 20]
    assert_allclose(await captured(x), wanted, atol=1e-3)
    assert all(each.isnan().all() for each in scribbles)
