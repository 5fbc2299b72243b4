"""The CUDA and CPU devices."""
