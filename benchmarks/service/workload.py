"""What the requests are."""

import io

import numpy as np
from PIL import Image

VALUES = 256
WIDTH, HEIGHT = 1024, 768
CONNECTIONS = {"light": 64, "image": 16}

AFFINE = """
extern "C" __global__ void affine(const float* x, float* y) {
    y[threadIdx.x] = 2 * x[threadIdx.x] + 1;
}"""


def vector(seed):
    """A request's body for the light route, and the right answer."""
    x = np.arange(VALUES, dtype=np.float32) + seed
    return x.tobytes(), (2 * x + 1).tobytes()


def photo(seed):
    """A JPEG with smooth shapes and fine grain."""
    random = np.random.default_rng(seed)
    shapes = Image.fromarray(random.integers(0, 240, (24, 32, 3), np.uint8)).resize((WIDTH, HEIGHT))
    pixels = np.asarray(shapes) + random.integers(0, 8, (HEIGHT, WIDTH, 1), np.uint8)
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "jpeg", quality=85)
    return file.getvalue()
