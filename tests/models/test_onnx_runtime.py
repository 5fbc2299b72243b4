"""The recipe for ONNX Runtime. On a GPU it needs onnxruntime-gpu."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.tasks import results_of

import aiogpu

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
from examples.models import onnx_runtime  # noqa: E402

# `make test-models` installs it.
pytestmark = [pytest.mark.torch, pytest.mark.anyio]
MODEL = """
<ir_version: 9, opset_import: ["": 19]>
classify (float[rows, 3] x) => (float[rows, 2] y) <float[3, 2] w = {1, 2, 3, 4, 5, 6}> {
    y = MatMul(x, w)
}"""


@pytest.fixture
def path(tmp_path):
    onnx.save(onnx.parser.parse_model(MODEL), path := str(tmp_path / "model.onnx"))
    return path


async def test_calls_share_batches(gpu, path):
    if gpu.device != "cpu" and "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        pytest.skip("needs onnxruntime-gpu")
    requests = np.random.default_rng(0).random((200, 1, 3), "f4")
    infer = await onnx_runtime.serve(gpu, path, requests[0])
    wanted = requests @ np.arange(1, 7).reshape(3, 2)
    assert_allclose(await results_of(map(infer, requests)), wanted, rtol=1e-3)
    assert max(infer.stats().batch_sizes) > 1


async def test_it_is_never_recorded(gpu, path):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])

    def infer(x):
        return x * float(session.run(None, {"x": np.ones((1, 3), "f4")})[0].sum())

    with pytest.raises(aiogpu.CaptureError, match=r"ONNX Runtime.*eager=True"):
        await gpu.capture(infer, np.ones((1, 3), "f4"))
