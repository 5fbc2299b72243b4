"""Kernels and helpers that the tests share."""
