"""Turns calls into work for the pump. Synchronous, with no event loop and no CuPy."""
