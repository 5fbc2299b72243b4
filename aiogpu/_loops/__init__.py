"""What the runtime needs from asyncio and trio."""
