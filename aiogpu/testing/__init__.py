"""Helpers for testing code that uses aiogpu, with or without a GPU.

For the pytest fixtures, set `pytest_plugins = ["aiogpu.testing.fixtures"]`.
"""

from aiogpu.testing._injection import inject_fault, overloaded
from aiogpu.testing._latch import Latch

__all__ = ["Latch", "inject_fault", "overloaded"]
