"""Ready-made operations. Each takes a runtime or a stream first, and queues its work at once."""

from aiogpu.ops._gemm import gemm
from aiogpu.ops._optimizers import adam_step, lamb_step

__all__ = ["adam_step", "gemm", "lamb_step"]
