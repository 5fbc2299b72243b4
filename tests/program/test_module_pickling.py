"""Pickles from earlier versions still load, and new ones name nothing private."""

import pickle
import pickletools

import numpy as np
import pytest

import aiogpu

WITH_SOURCE = ("source", "text", "saved")
SCALE = "float a, const float* x, float* y, int n"


@pytest.fixture(params=["modules-0.1.0.pickle", "modules-0.1.0-released.pickle"])
def stored(request, fixtures):
    return pickle.loads((fixtures / request.param).read_bytes())


@pytest.fixture(params=["as stored", "pickled again"])
def things(request, stored):
    return stored if request.param == "as stored" else pickle.loads(pickle.dumps(stored))


@pytest.mark.anyio
@pytest.mark.slow
async def test_unpickled_modules_and_kernels_run(gpu, things):
    compiled = () if gpu.device == "cpu" else ("ptx", "fatbin")
    for kind in (*WITH_SOURCE, *compiled):
        y = np.zeros(4, "f4")
        await gpu.launch(things[kind]["scale"], (2.0, np.ones(4, "f4"), y, 4), size=4)
        assert y.tolist() == [2.5] * 4, kind
    out = np.zeros(1, "i4")
    await gpu.launch(things["kernel"], (out,), size=1)
    assert out[0] == 7
    await gpu.launch_batch([things["bound"]])


def test_unpickled_objects_are_whole(things):
    module, bound = things["source"], things["bound"]
    assert things["kernel"] is module["fill<int, 7>"]
    assert list(module) == list(things["saved"]) == ["scale", "fill<int, 7>"]
    assert [path.name for path in module.files] == ["scale.cu", "scale.cuh"]
    assert bound == module["scale"].bind(bound.args, size=4, shared_mem=16)
    assert (bound.args[1].access, bound.args[2].address) == ("read", 0)
    assert things["saved"].ptx().startswith(things["ptx"].ptx())
    for kind in ("ptx", "fatbin"):
        assert things[kind]._source.declared == {"scale": SCALE}


def test_an_unpickled_kernel_keeps_its_launch_attributes_and_its_declaration(fixtures):
    stored = pickle.loads((fixtures / "modules-0.1.0-released.pickle").read_bytes())
    declared = aiogpu.as_kernel(stored["source"]["scale"], signature=SCALE)
    assert stored["variant"] is declared.bind(cooperative=True).kernel


def test_an_unpickled_module_saves_with_its_signatures(things, fixtures, tmp_path):
    things["saved"].save(tmp_path / "again.aiogpu")
    again, original = map(
        aiogpu.Module.load, (tmp_path / "again.aiogpu", fixtures / "scale-v1.aiogpu")
    )
    assert again._source.images == original._source.images


def test_a_new_pickle_names_nothing_private(things):
    # Protocol 3 spells each class and function out in one opcode.
    opcodes = pickletools.genops(pickle.dumps(things | {"variant": None}, protocol=3))
    assert {name for opcode, name, _ in opcodes if opcode.name == "GLOBAL"} == {
        *(f"aiogpu {name}" for name in ("Module", "BoundKernel", "Arg", "Pointer")),
        "_operator getitem",
    }
