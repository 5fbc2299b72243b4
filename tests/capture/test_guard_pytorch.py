"""What the guard notices of PyTorch's modules and tensors, with no runtime."""

import pytest

from aiogpu._capture.guard.guard import Guard
from aiogpu._capture.guard.state import Arrays
from aiogpu._libraries.cpu_array import CpuArray
from aiogpu._third_party import torch_state

torch = pytest.importorskip("torch")


def learned(function, *args, device="cpu"):
    guard = Guard(function, Arrays(CpuArray, device))
    guard.learn(lambda: guard.call(function, *args or [torch.ones(2, 4)]))
    return guard


def new_model():
    layers = torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Dropout(0.5)
    return torch.nn.Sequential(*layers).eval().requires_grad_(False)


@pytest.fixture(params=["layout", "no layout"])
def model(request, monkeypatch):
    if request.param == "no layout":
        monkeypatch.setattr(torch_state, "tensor_layout", lambda: None)
    return new_model()


def test_this_pytorch_has_the_layout_for_the_quick_look():
    assert torch_state.tensor_layout() is not None


@pytest.mark.parametrize(
    ("change", "path"),
    [
        ("m[2].train()", "Sequential.2.training"),
        ("m[2].p = 0.1", "Sequential.2.p"),
        ("m[0].half()", "Sequential.0."),
        ("w.data = w.clone()", "Sequential.0.weight"),
        ("w.data = w.t()", "Sequential.0.weight"),
        ("w.data = w[:2]", "Sequential.0.weight"),
        ("w.data = w.view(torch.int32)", "Sequential.0.weight"),
        ("w.untyped_storage().resize_(0)", "Sequential.0.weight"),
        ("torch.utils.swap_tensors(w, torch.nn.Parameter(w.clone()))", "Sequential.0.weight"),
        ("m[0].bias = None", "Sequential.0.bias"),
        ("m[1].running_mean = torch.ones(4)", "Sequential.1.running_mean"),
        ("m.load_state_dict(new_model().state_dict(), assign=True)", "Sequential."),
        ("m[0] = torch.nn.Linear(4, 4)", "Sequential.0"),
        ("m.append(torch.nn.ReLU())", "Sequential.3"),
        ("m[0].register_forward_hook(print)", "Sequential.0._forward_hooks["),
        ("m[0].forward = abs", "Sequential.0.forward"),
    ],
)
def test_a_change_is_noticed_and_named(model, change, path):
    guard = learned(model)
    exec(change, globals(), {"m": model, "w": model[0].weight})
    assert guard.look() > 0
    assert guard.cause.startswith(path)


def test_a_write_in_place_is_counted_apart(model):
    guard = learned(model)
    model.eval().to("cpu").float().requires_grad_(False)
    assert (guard.look(), guard.writes) == (0, 0)
    model[0].load_state_dict(new_model()[0].state_dict())
    assert (guard.look(), guard.writes) == (0, 2)


def test_the_precision_of_matmul_and_global_hooks_are_state(model):
    guard = learned(model)
    torch.set_float32_matmul_precision("high")
    try:
        assert guard.look() == 1
        assert "matmul" in guard.cause
    finally:
        torch.set_float32_matmul_precision("highest")
    with torch.nn.modules.module.register_module_forward_hook(print):
        assert guard.look() == 3


def test_a_switch_that_the_function_sets_for_a_while_does_not_count():
    looks, guards = [], []

    def function(x):
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            looks.extend(each.look() for each in guards[:])
            return x + 1

    guard = learned(function)
    guards.append(guard)
    before = guard.look()
    guard.call(function, torch.ones(1))
    assert looks == [before] == [guard.look()]


def test_the_values_of_a_host_tensor_are_state_on_a_gpu():
    scale = torch.tensor(1.0)
    guard = learned(lambda x: x * scale, device="cuda")
    scale.fill_(2)
    assert (guard.look(), guard.arrays) == (1, [])


@pytest.mark.filterwarnings("ignore:.*weight_norm:FutureWarning")
def test_a_weight_that_each_call_computes_is_accepted():
    layer = torch.nn.utils.weight_norm(torch.nn.Linear(4, 4))
    guard = learned(layer)
    guard.call(layer, torch.ones(4))
    assert guard.look() == 0, guard.cause
    layer.weight_g.data = torch.ones(4, 1)
    assert guard.look() == 1


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_compiled_models_attributes_are_state():
    model = new_model()
    guard = learned(torch.compile(model, backend="eager"))
    assert guard.look() == 0, guard.cause
    assert any(each.array is model[0].weight for each in guard.arrays)
    model[2].p = 0.1
    assert guard.look() == 1


def test_a_transformer_and_its_growing_cache():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=8, vocab_size=9)
    model, ids = transformers.GPT2Model(config).eval(), torch.ones(1, 3, dtype=torch.int64)
    guard = learned(model, ids)
    assert set(map(id, model.parameters())) <= {id(each.array) for each in guard.arrays}
    guard.call(model, torch.ones(2, 5, dtype=torch.int64))
    model(ids)
    assert guard.look() == 0, guard.cause
    model.config.use_cache = False
    assert guard.look() == 1

    cache = transformers.DynamicCache()
    guard = learned(lambda ids: model(ids, cache, use_cache=True), ids)
    assert guard.carried in ("cache.layers[0].keys", "cache.layers[0].values")


def test_what_pytorchs_operators_look_up_on_first_use_is_no_change(monkeypatch):
    def double(x):
        return torch.ops.aten.add.Tensor(x, x) if len(x) else torch.ops.aten.hypot(x, x)

    for owner, name in ((torch.ops.aten, "hypot"), (torch.ops.aten.add.Tensor, "_handle")):
        monkeypatch.delitem(vars(owner), name, raising=False)
    guard = learned(lambda x: (double(x), getattr(x, "_handle", None)))
    assert torch.ops.aten.hypot is not torch.ops.aten.add.Tensor._handle
    assert guard.look() == 0, guard.cause
