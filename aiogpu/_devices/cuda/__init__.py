"""The CUDA device: the only package that imports CuPy."""
