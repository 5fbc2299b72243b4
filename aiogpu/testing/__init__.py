"""Helpers for testing code that uses aiogpu, with or without a GPU."""

from aiogpu.testing._latch import Latch

__all__ = ["Latch"]
