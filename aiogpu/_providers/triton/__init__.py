"""Triton kernels. Triton compiles them; aiogpu specializes, loads, tunes and launches them."""
