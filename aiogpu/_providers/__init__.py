"""Lets other libraries' kernels be launched as our own. Nothing here imports them first."""
