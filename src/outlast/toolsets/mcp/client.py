"""The MCP client of the toolset and the proxy.

The official SDK's cannot serve: it reports HTTP 401, which ran nothing, and 504, which may have, as the same error. It
also refuses a whole answer for one odd part, after the call has run, and rewrites messages that a proxy must pass on.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

from outlast.errors import OutcomeUnknown
from outlast.toolsets.context import ToolContext
from outlast.toolsets.mcp.messages import INTERNAL_ERROR, Message, NotSent, decode, encode, field

KEY_FIELD = "outlast/idempotency-key"


class MCPClient(ABC):
    """Connected inside `async with`. It leaves the greeting to its user."""

    def __init__(self, name: str, ids: Iterator[int | str], on_message: Callable[[bytes, Any], None]) -> None:
        """`on_message` gets each line of the server's, and its JSON, but for those that answer `request`."""
        self.name, self._ids, self._on_message = name, ids, on_message
        self.tools: dict[str, Message] = {}
        """By name, the tools that the server last listed."""
        self.ended = asyncio.Event()
        self._answers: dict[str, asyncio.Future[Message]] = {}

    @abstractmethod
    async def __aenter__(self) -> None: ...

    @abstractmethod
    async def __aexit__(self, *_: object) -> None: ...

    @abstractmethod
    def send(self, message: Any, line: bytes | None = None) -> None:
        """Send messages in order, as `line` if it is given. A request ends in `_received` or in `_failed`."""

    async def request(self, method: str, params: Message) -> Message:
        """The server's response. Raises `NotSent` if the request cannot have run, and otherwise `OutcomeUnknown`."""
        id = next(self._ids)
        answer: asyncio.Future[Message] = asyncio.get_running_loop().create_future()
        self._answers[str(id)] = answer
        try:
            self.send({"id": id, "method": method, "params": params})
            return await answer
        except asyncio.CancelledError:
            if method not in ("initialize", "server/discover"):  # The protocol forbids cancelling these.
                self.send({"method": "notifications/cancelled", "params": {"requestId": id}})
            raise
        finally:
            del self._answers[str(id)]

    async def call_tool(self, params: Message, context: ToolContext) -> Message:
        meta = params.get("_meta")
        keyed = (meta if isinstance(meta, dict) else {}) | {KEY_FIELD: context.idempotency_key}
        try:
            return await self.request("tools/call", params | {"_meta": keyed})
        except OutcomeUnknown as error:
            raise OutcomeUnknown(f"the MCP server {self.name} gave no answer: {error}") from None
        except NotSent as error:
            raise not_run(self.unreachable(error), context) from None

    async def list_tools(self, params: Message) -> Message:
        """The response to `tools/list`, with the tools of all its pages."""
        tools: dict[str, Message] = {}
        cursor, cursors = None, set()
        while True:
            response = await self.request("tools/list", params if cursor is None else params | {"cursor": cursor})
            if not isinstance(page := response.get("result"), dict):
                if cursor == "":  # That is a cursor, but some servers mean by it that the list has ended.
                    break
                return response
            listed = page["tools"] if isinstance(page.get("tools"), list) else []
            named = {tool["name"]: tool for tool in listed if isinstance(field(tool, "name"), str)}
            cursor, result = page.pop("nextCursor", None), page
            goes_round = named.keys() <= tools.keys() if named else str(cursor) in cursors
            tools |= named
            cursors.add(str(cursor))
            if cursor is None or goes_round:
                break
        self.tools = {name: tool for name, tool in tools.items() if self._can_call(tool, params)}
        return {"result": result | {"tools": list(self.tools.values())}}

    def unreachable(self, problem: object) -> NotSent:
        return NotSent(f"Cannot connect to the MCP server {self.name}: {problem}.")

    def _can_call(self, tool: Message, params: Message) -> bool:
        return True

    def _received(self, line: bytes) -> None:
        message = decode(line)
        answer = None if field(message, "method") else self._answers.get(str(field(message, "id")))
        if answer is None:
            self._on_message(line, message)
        elif not answer.done():
            answer.set_result(message)

    def _failed(self, id: Any, error: NotSent | OutcomeUnknown) -> None:
        if (answer := self._answers.get(str(id))) is None:
            said = f"The MCP server {self.name} gave no answer: {error}."
            self._received(encode({"id": id, "error": {"code": INTERNAL_ERROR, "message": said}}))
        elif not answer.done():
            # A new error, since a refused connection in the chain of a `NotSent` would be taken for a lost one.
            answer.set_exception(type(error)(str(error)))

    def _end(self, problem: str) -> None:
        self.ended.set()
        for id in self._answers:
            self._failed(id, OutcomeUnknown(problem))


def not_run(error: NotSent, context: ToolContext) -> Exception:
    """What to raise for an attempt that was not sent. An earlier attempt may still have run."""
    return OutcomeUnknown(str(error)) if context.attempt > 1 else NotSent(f"The call was not run. {error}")
