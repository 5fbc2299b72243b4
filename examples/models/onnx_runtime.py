"""Batches calls of an ONNX model that has one input and one output, whose axis 0 is the rows.

python examples/models/onnx_runtime.py model.onnx
"""

import asyncio
import sys

import numpy as np
import onnxruntime

import aiogpu


async def serve(gpu: aiogpu.Runtime, path: str, example: np.ndarray) -> aiogpu.Captured:
    kind, _, number = gpu.device.partition(":")
    ordinal, provider = int(number or 0), ("CPUExecutionProvider", {})
    if kind == "cuda":  # it must use the stream on which a batch's inputs arrive
        import cupy

        stream = await gpu.run(lambda: cupy.cuda.get_current_stream().ptr)
        options = {"device_id": ordinal, "user_compute_stream": str(stream)}
        provider = "CUDAExecutionProvider", options
    session = await asyncio.to_thread(onnxruntime.InferenceSession, path, providers=[provider])
    (source,), (target,) = session.get_inputs(), session.get_outputs()
    (first,) = await asyncio.to_thread(session.run, None, {source.name: example})

    def infer(x):
        y = np.empty_like(x, first.dtype, shape=(len(x), *first.shape[1:]))
        binding = session.io_binding()
        binding.bind_input(source.name, kind, ordinal, x.dtype, x.shape, x.data.ptr)
        binding.bind_output(target.name, kind, ordinal, y.dtype, y.shape, y.data.ptr)
        session.run_with_iobinding(binding)
        return y

    # Never without eager=True: ONNX Runtime can abort the process inside a recording.
    return await gpu.capture(infer, example, max_batch=32, eager=True)


async def main(path: str) -> None:
    (source,) = onnxruntime.InferenceSession(path).get_inputs()
    requests = np.random.rand(100, 1, *source.shape[1:]).astype("f4")
    async with aiogpu.Runtime() as gpu:
        infer = await serve(gpu, path, requests[0])
        answers = await asyncio.gather(*map(infer, requests))
        print(answers[0], infer.stats().batch_sizes)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
