"""Small parts for building agents in tests."""

import asyncio

from outlast import ToolCall
from outlast.messages import ToolMessage, text_of
from outlast.testing import ScriptedModel


def call(name, id="c", **arguments):
    return ToolCall(id, name, arguments)


class Watched(ScriptedModel):
    """A scripted model that keeps each request's messages."""

    def __init__(self, *replies, **options):
        super().__init__(replies, **options)
        self.requests = []

    async def reply(self, request, on_text):
        self.requests.append(list(request.messages))
        self.last = request
        return await super().reply(request, on_text)

    @property
    def results(self):
        """The tool results in the last request."""
        return [text_of(message.content) for message in self.requests[-1] if isinstance(message, ToolMessage)]

    @property
    def seen(self):
        """All text in the last request."""
        return "\n".join(text_of(m.parts if hasattr(m, "parts") else m.content) for m in self.requests[-1])


class Crash(BaseException):
    """Raised in a tool, it leaves the journal as a killed process would."""


async def events_of(session, type=None):
    return [event async for event in session.events() if type in (None, event.type)]


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.005)
