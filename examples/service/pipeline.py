"""The service's GPU work. It knows nothing of HTTP."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import aiogpu

Pixels = NDArray[np.uint8]
"""RGBA, of shape (height, width, 4)."""

SOURCE = Path(__file__).with_name("kernels.cu")
# Declaring touches no GPU, so a server may import this and then fork.
module = aiogpu.Module.from_file(SOURCE)


async def cartoon(gpu: aiogpu.Runtime, pixels: Pixels) -> Pixels:
    """Smooth a picture, flatten its colours and ink its edges. Safe to cancel at any point."""
    height, width, _ = pixels.shape
    size = width * height
    first, second = await gpu.empty((2, *pixels.shape), np.uint8)
    await gpu.launch_batch(
        [
            module["blur"].bind((pixels, first, width, height, 1, 0), size=size),
            module["blur"].bind((first, second, width, height, 0, 1), size=size),
            module["ink"].bind((second, pixels, first, width, height), size=size),
        ]
    )
    result: Pixels = await gpu.download(first)
    return result


async def mean_colours(gpu: aiogpu.Runtime, thumbnails: list[Pixels]) -> list[str]:
    """The mean colour of each thumbnail, as in "#ff8000", from one launch."""
    batch = np.stack(thumbnails)
    count, height, width, _ = batch.shape
    colours = np.empty((count, 3), np.int32)
    await gpu.launch(module["mean_colour"], (batch, width * height, colours), grid=count, block=128)
    return [f"#{red:02x}{green:02x}{blue:02x}" for red, green, blue in colours]
