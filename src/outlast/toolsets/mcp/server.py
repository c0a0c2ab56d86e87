"""An MCP server's tools, as tools like any other."""

import asyncio
import logging
import os
import re
from collections import Counter
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from typing import Any, Self, Unpack
from urllib.parse import urlsplit

from jsonschema import Draft202012Validator
from jsonschema.validators import validator_for
from referencing import Registry

from outlast.core.ids import NAME
from outlast.core.text import clip, digest, scrub
from outlast.errors import UsageError
from outlast.toolsets.json_text import decode_json_text
from outlast.toolsets.mcp.client import MCPClient
from outlast.toolsets.mcp.link import Link, ReconnectingLink
from outlast.toolsets.mcp.messages import ErrorResult, Message, NotSent, field
from outlast.toolsets.mcp.results import output_of
from outlast.toolsets.mcp.stdio import StdioClient
from outlast.toolsets.outcomes import content_of
from outlast.toolsets.tool import AnyTool, Tool, ToolOptions, Toolset, problem_with

CALL_SECONDS = 60
CONNECT_SECONDS = 30
_CONTEXT = "outlast context"

log = logging.getLogger("outlast")


class ServerOptions(ToolOptions, total=False):
    prefix: str
    include: Collection[str] | None
    tools: Mapping[str, ToolOptions]
    trust_hints: bool
    connect_timeout: float
    optional: bool
    keep_alive: float


class MCPServer(Toolset):
    """An MCP server, for an agent's `tools`: a command to start, or the URL of a streamable HTTP endpoint.

    Each option of `@tool` may be given here, for all its tools. `timeout` is 60 seconds by default.

    Each running turn has a connection of its own. Inside `async with server:`, or with `keep_alive`, the sessions on
    one event loop share one instead. A command that Outlast disconnects from gets two seconds to exit, then SIGTERM,
    and two seconds later SIGKILL. A server may speak the protocol versions from 2024-11-05 to 2026-07-28.

    In a tool's name, a character that providers refuse becomes `_`. Arguments are checked against the tool's schema
    before approval, though a remote `$ref` is never fetched. The model gets a result's text and structured content,
    and its images and PDFs as attachments. A tool that the server keeps for its own user interface is never offered.

    A call fails with `ErrorResult` if its result has `isError`. It fails with `NotSent` if no connection can be made,
    or on HTTP 4xx other than 408, unless an earlier attempt may have run. Its outcome is unknown after a timeout, a
    cancel, a lost connection, a JSON-RPC error, a request for more input, HTTP 408 or 5xx, or a reply that is
    unreadable or over 64 MiB.

    If the server has forgotten the session, as after a restart, the call is sent in a new one. If an answer's stream
    breaks and its events have ids, it is read on from there, with up to three tries in a row.

    Args:
        env: Added to the only variables that the command inherits: HOME, LOGNAME, PATH, SHELL, TERM and USER.
        name: What messages call the server.
        prefix: Put before each tool's name, to keep it apart from others.
        include: The only tools to offer.
        tools: Options for single tools, by the server's own names for them.
        trust_hints: Let a tool that the server calls read-only or idempotent be retried after an interruption.
        connect_timeout: Seconds to start and greet the server, and again to list its tools.
        optional: If the server cannot be reached, run the turn without its tools.
        keep_alive: Seconds to keep the connection after the last turn that used it, for the next turn.
    """

    def __init__(
        self,
        command: str | os.PathLike[str] | None = None,
        args: Sequence[str | os.PathLike[str]] = (),
        *,
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        url: str | None = None,
        headers: Mapping[str, str] | None = None,
        name: str | None = None,
        **options: Unpack[ServerOptions],
    ) -> None:
        self._connect_timeout = options.pop("connect_timeout", CONNECT_SECONDS)
        self._make_client: Callable[..., MCPClient]
        # A name reaches the journal, so it takes nothing from arguments, paths or queries, which may hold secrets.
        if url and not (command or args or env or cwd):
            if not re.match(r"https?://[^/?#\[]|https?://\[[^/]+\]", url):
                raise UsageError("An MCP server's url must start with http:// or https:// and a host.")
            for header, value in (headers or {}).items():
                if not (isinstance(value, str) and re.fullmatch(r"([!-~]([ -~]*[!-~])?)?", value)):
                    raise UsageError(f"The header {header!r} must be printable ASCII, with no space at either end.")
            from outlast.toolsets.mcp.http import HttpClient  # Only this needs the extra.

            self.name = name or str(urlsplit(url).hostname)
            self._make_client = partial(HttpClient, url=url, headers=dict(headers or {}), timeout=self._connect_timeout)
        elif command and not (url or headers):
            if isinstance(args, str) or "://" in str(command):
                raise UsageError("An MCP server takes a program and a list of its args, or url=... for an address.")
            words = (command, *args, *(env or {}).values(), cwd or "")
            if not all(isinstance(word, str | os.PathLike) for word in words):
                raise UsageError("An MCP server's command, cwd, and each of its args and env values must be a string.")
            self.name = name or os.path.basename(command)
            self._make_client = partial(
                StdioClient,
                command=[os.fspath(word) for word in (command, *args)],
                env={key: os.fspath(value) for key, value in (env or {}).items()},
                cwd=None if cwd is None else os.fspath(cwd),
            )
        else:
            raise UsageError("An MCP server takes either a command (with args, env, cwd) or a url (with headers).")
        self._prefix, self._include = options.pop("prefix", ""), options.pop("include", None)
        self._each, self._trusted = options.pop("tools", {}), options.pop("trust_hints", False)
        self._optional, self._keep_alive = options.pop("optional", False), options.pop("keep_alive", 0)
        self._shared: dict[asyncio.AbstractEventLoop, ReconnectingLink] = {}
        self._blocks: dict[asyncio.AbstractEventLoop, AsyncExitStack] = {}
        self._all: ToolOptions = options
        if problem := self._problem():
            raise UsageError(f"The MCP server {self.name} is badly defined: {problem}.")

    def __repr__(self) -> str:
        return f"<MCPServer {self.name}>"

    def _problem(self) -> str | None:
        if not re.fullmatch(r"[A-Za-z0-9_-]{0,32}", self._prefix):
            return "a prefix has at most 32 ASCII letters, digits, '_' and '-'"
        if not isinstance(self._each, Mapping) or not all(isinstance(own, Mapping) for own in self._each.values()):
            return "tools must map each tool's name to its options; to choose tools, use include"
        if isinstance(self._include, str):
            return "include must be a list of names"
        if not (isinstance(self._connect_timeout, int | float) and self._connect_timeout > 0):
            return "connect_timeout must be a positive number of seconds"
        if not (isinstance(self._keep_alive, int | float) and self._keep_alive >= 0):
            return "keep_alive must be a number of seconds"
        if any(options.get("resumable") for options in (self._all, *self._each.values())):
            return "its tools cannot be resumable, as running one again would send its request again"
        if "aliases" in self._all:
            return "aliases belong to one tool: give them in tools"
        return next(filter(None, map(problem_with, (self._all, *self._each.values()))), None)

    async def __aenter__(self) -> Self:
        """Share one connection until the block ends. The first turn that needs it makes it."""
        loop = asyncio.get_running_loop()
        if loop in self._blocks:
            raise UsageError(f"The MCP server {self.name} is already inside an `async with` block.")
        self._blocks[loop] = AsyncExitStack()
        await self._blocks[loop].enter_async_context(self._connection().used())
        return self

    async def __aexit__(self, *_: object) -> None:
        loop = asyncio.get_running_loop()
        self._shared.pop(loop).keep_alive = 0
        await self._blocks.pop(loop).aclose()

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[Sequence[AnyTool]]:
        connection = self._connection()
        async with connection.used():
            try:
                tools = self._tools(await connection.list_tools(), connection.link)
            except NotSent as error:
                if not self._optional:
                    raise
                log.warning("%s It is optional, so the turn goes on without its tools.", error)
                tools = []
            yield tools

    def _connection(self) -> ReconnectingLink:
        loop = asyncio.get_running_loop()
        new = ReconnectingLink(partial(Link, self.name, self._make_client, self._connect_timeout), self._keep_alive)
        if not (self._keep_alive or loop in self._blocks):
            return new
        for closed in [each for each in list(self._shared) if each.is_closed()]:
            self._shared.pop(closed, None)
        return self._shared.setdefault(loop, new)

    def _tools(self, listed: dict[str, Message], link: Callable[[], Link]) -> list[AnyTool]:
        if missing := {*self._each, *(self._include or ())} - set(listed):
            raise UsageError(
                f"The MCP server {self.name} has no tool named {min(missing)!r}. It has: {sorted(listed)}."
            )
        # Sorted, as a server may list them in any order, and a changed order voids the prompt cache.
        names = _legal_names(sorted(listed), self._prefix)
        return [
            Tool(_function(own, link), legal, _Schema(listed[own]), self._options(listed[own]))
            for own, legal in names.items()
            if (self._include is None or own in self._include) and _is_for_the_model(listed[own])
        ]

    def _options(self, tool: Message) -> ToolOptions:
        hints = tool.get("annotations") if self._trusted else None
        repeatable = any(field(hints, hint) is True for hint in ("readOnlyHint", "idempotentHint"))
        default: ToolOptions = {"timeout": CALL_SECONDS, "if_interrupted": "retry" if repeatable else "report"}
        return default | self._all | self._each.get(tool["name"], {})


def _is_for_the_model(tool: Message) -> bool:
    """A server with a user interface keeps some tools for its buttons, such as one that confirms a purchase."""
    match tool.get("_meta"):
        case {"ui": {"visibility": list(audiences)}}:
            return "model" in audiences
        case {"openai/visibility": "private"}:
            return False
    return True


def _legal_names(names: Iterable[str], prefix: str) -> dict[str, str]:
    """Characters that providers refuse become `_`. A name that is then too long or taken ends in a digest."""
    mended = {name: prefix + re.sub(r"[^A-Za-z0-9_-]", "_", name) for name in names}
    uses = Counter(mended.values())
    return {
        name: new
        if NAME.fullmatch(new) and (uses[new] == 1 or new == prefix + name)
        else f"{new[:55]}_{digest(scrub(name))[:8]}"
        for name, new in mended.items()
    }


class _Schema:
    def __init__(self, tool: Message) -> None:
        self.description = scrub(str(tool.get("description") or tool.get("title") or ""))
        listed = tool["inputSchema"] if isinstance(tool.get("inputSchema"), dict) else {}
        self.schema: dict[str, Any] = scrub({"type": "object", "properties": {}} | listed | {"type": "object"})
        self.context_parameters = [_CONTEXT]

    def validate(self, arguments: dict[str, Any]) -> dict[str, Any]:
        arguments, problems = decode_json_text(arguments, self.schema), []
        # An empty registry fetches nothing. What cannot be checked here, a remote reference or a foreign pattern, is
        # left to the server.
        with suppress(Exception):
            validator = validator_for(self.schema, Draft202012Validator)(self.schema, registry=Registry())
            for error in validator.iter_errors(arguments):
                problems.append(f"{error.json_path}: {clip(error.message, 300)}")
        if problems:
            raise ValueError("; ".join(problems[:10]))
        return arguments


def _function(tool: str, link: Callable[[], Link]) -> Callable[..., Any]:
    async def call(**arguments: Any) -> Any:
        context = arguments.pop(_CONTEXT)
        result = await link().call(tool, arguments, context)
        output = output_of(result)
        if result.get("isError") is True:
            raise ErrorResult(content_of(output or "The call failed, and the server gave no reason."))
        return output

    return call
