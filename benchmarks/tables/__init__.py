"""The published tables. Each function takes every recorded figure, by "benchmark.key"."""
