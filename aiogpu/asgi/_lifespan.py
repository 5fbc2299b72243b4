"""The ASGI lifespan protocol, between the server and the app."""

from aiogpu.asgi._types import App, Message, Receive, Scope, Send


class Lifespan:
    """Runs an app's own lifespan, if it has one, and keeps its last word from the server."""

    def __init__(self, startup: Message, receive: Receive, send: Send) -> None:
        self.phase = "lifespan.startup"
        self._unread, self._receive, self._send = [startup], receive, send
        self._told_to_stop = False
        self._failure: str | None = None

    async def run(self, app: App, scope: Scope) -> None:
        try:
            await app(scope, self.receive, self.send)
        except Exception:
            if not self._unread:  # an app that has no lifespan says so by raising at once
                raise
        if self._failure is not None:
            raise RuntimeError(f"The app's lifespan failed: {self._failure}")
        if self.phase == "lifespan.startup":
            await self.send({"type": "lifespan.startup.complete"})
        if not self._told_to_stop:
            await self._receive()

    async def receive(self) -> Message:
        if self._unread:
            return self._unread.pop()
        message = await self._receive()
        self._told_to_stop = True
        return message

    async def send(self, message: Message) -> None:
        if message["type"] == "lifespan.startup.complete":
            self.phase = "lifespan.shutdown"
            await self._send(message)
        elif message["type"].endswith(".failed"):
            self._failure = message.get("message", "")
