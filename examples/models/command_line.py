"""What both servers share: a model's name or folder, a port on loopback, and a progress bar."""

import argparse
import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import uvicorn
from starlette.applications import Starlette
from tqdm import tqdm

DTYPE = {
    "choices": ("auto", "float32", "bfloat16", "float16"),
    "default": "auto",
    "help": "auto is the model's own precision",
}


@contextlib.contextmanager
def progress_bar() -> Iterator[Callable[[int, int], None]]:
    """For `gpu.capture`. It shows only on a terminal."""
    with tqdm(desc="Recording graphs", unit="graph", disable=None) as bar:

        def show(done: int, total: int) -> None:
            bar.n, bar.total = done, total
            bar.refresh()

        yield show


def serve(create_app: Callable[..., Starlette], default_model: str, **more: Any) -> None:
    """Until Ctrl-C or SIGTERM. `more` has argparse's settings for other options of `create_app`."""
    parser = argparse.ArgumentParser(formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--model", default=default_model, help="a Hugging Face name, or a folder")
    parser.add_argument("--port", type=int, default=8000, help="0 picks a free one")
    for name, settings in more.items():
        parser.add_argument(f"--{name}", **settings)
    options = parser.parse_args()
    if not 0 <= options.port <= 65535:
        parser.error(f"--port is {options.port}. Use a number from 0 to 65535.")
    try:
        app = create_app(options.model, **{name: getattr(options, name) for name in more})
    except Exception as error:  # each file format has errors of its own
        parser.exit(1, f"Cannot load the model {options.model!r}: {error}\n")
    uvicorn.run(app, host="127.0.0.1", port=options.port, access_log=False)
