"""Modules, kernels and their signatures."""
