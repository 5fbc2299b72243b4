"""Launches, batches and recorded graphs that need Python, as when a kernel is not loaded yet."""
