"""Run calls on many GPUs, through one Ray actor for each."""

from importlib.util import find_spec as _find_spec

if _find_spec("ray") is None:
    raise ModuleNotFoundError(
        'aiogpu.ray needs Ray. Install it with: pip install "aiogpu[ray]"', name="ray"
    )

from aiogpu.ray._pool import Pool

__all__ = ["Pool"]
