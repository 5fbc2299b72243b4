"""The CPU device: CUDA C++ built by the host compiler."""
