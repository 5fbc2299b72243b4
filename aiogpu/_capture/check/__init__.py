"""Finds out whether batches, padding or replays would change a function's results."""
