"""Pictures to upload, and what the example's kernels should make of them, in NumPy."""

import io
import struct
import zlib

import numpy as np
from PIL import Image


def scene(height=45, width=70, *, alpha=False):
    """Gradients, a hard edge and some noise, and no symmetry."""
    y, x = np.mgrid[:height, :width]
    noise = np.random.default_rng(0).integers(0, 30, (height, width))
    opacity = np.clip(x * 9 - 100, 0, 255) if alpha else np.full_like(x, 255)
    channels = [x * 220 // width + noise, y * 255 // height, (x > 2 * y) * 200, opacity]
    return np.stack(channels, -1).astype("u1")


def saved(image, kind="png", **options):
    file = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(file, kind, **options)
    return file.getvalue()


def opened(data):
    return np.asarray(Image.open(io.BytesIO(data)).convert("RGBA"))


def handmade_png(width, height, depth, colour_type, rows, *extra_chunks):
    header = struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0)
    chunks = [(b"IHDR", header), *extra_chunks, (b"IDAT", zlib.compress(rows)), (b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))
        for name, data in chunks
    )


def shifted(image, dx, dy):
    height, width = image.shape[:2]
    rows, columns = np.arange(height) + dy, np.arange(width) + dx
    return image[rows.clip(0, height - 1)][:, columns.clip(0, width - 1)]


def expected_cartoon(pixels):
    image = pixels.astype(int)
    for dx, dy in [(1, 0), (0, 1)]:
        alpha = image[..., 3:]
        weighted = np.concatenate([image[..., :3] * alpha, alpha], -1)
        taps = enumerate([1, 6, 15, 20, 15, 6, 1], start=-3)
        sums = sum(tap * shifted(weighted, k * dx, k * dy) for k, tap in taps)
        total = sums[..., 3:]
        image = np.concatenate([sums[..., :3] // np.maximum(total, 1), -(-total // 64)], -1)
    luma = image[..., :3] @ [77, 150, 29] // 256
    sobel = [(-1, 1), (0, 2), (1, 1)]
    across = sum(w * (shifted(luma, 1, k) - shifted(luma, -1, k)) for k, w in sobel)
    down = sum(w * (shifted(luma, k, 1) - shifted(luma, k, -1)) for k, w in sobel)
    light = (375 - 3 * (abs(across) + abs(down))).clip(0, 255)[..., None]
    flat = np.round(image[..., :3] / 51).astype(int) * 51
    return np.concatenate([flat * light // 255, pixels[..., 3:]], -1).astype("u1")
