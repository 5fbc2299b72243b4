"""Serving from any ASGI framework on asyncio: lifespan, cancel on disconnect, errors and health."""

from aiogpu.asgi._middleware import GpuMiddleware, status_for

__all__ = ["GpuMiddleware", "status_for"]
