"""An MCP server's tools, as tools like any other."""

import asyncio
import base64
import os
import re
from collections import Counter
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any, Unpack
from urllib.parse import urlsplit

import mcp_types as types
from jsonschema import Draft202012Validator
from jsonschema.validators import validator_for
from mcp import StdioServerParameters
from referencing import Registry

from outlast.core.ids import NAME
from outlast.core.text import as_json, clip, digest, scrub
from outlast.errors import OutcomeUnknown, UsageError
from outlast.messages import Attachment
from outlast.toolsets.mcp_link import Endpoint, Link, NotSent
from outlast.toolsets.outcomes import ToolFailed, content_of
from outlast.toolsets.tool import AnyTool, Tool, ToolOptions, Toolset, problem_with

CALL_SECONDS = 60
CONNECT_SECONDS = 30
_CONTEXT = "outlast context"


class ServerOptions(ToolOptions, total=False):
    prefix: str
    include: Collection[str] | None
    tools: Mapping[str, ToolOptions]
    trust_hints: bool
    connect_timeout: float


class MCPServer(Toolset):
    """An MCP server, for an agent's `tools`: a command to start, or the URL of a streamable HTTP endpoint.

    Each option of `@tool` may be given here, for all its tools. `timeout` is 60 seconds by default.

    Args:
        env: Added to the few variables, such as PATH and HOME, that the command inherits.
        name: What messages call the server.
        prefix: Put before each tool's name, to keep it apart from others.
        include: The only tools to offer.
        tools: Options for single tools, by the server's own names for them.
        trust_hints: Let a tool that the server calls read-only or idempotent be retried after an interruption.
        connect_timeout: Seconds to start, greet and list the tools.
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
        self._target: StdioServerParameters | Endpoint
        # A name reaches the journal, so it takes nothing from arguments, paths or queries, which may hold secrets.
        if url and not (command or args or env or cwd):
            if not re.match(r"https?://[^/?#\[]|https?://\[[^/]+\]", url):
                raise UsageError("An MCP server's url must start with http:// or https:// and a host.")
            for header, value in (headers or {}).items():
                if not (isinstance(value, str) and re.fullmatch(r"([!-~]([ -~]*[!-~])?)?", value)):
                    raise UsageError(f"The header {header!r} must be printable ASCII, with no space at either end.")
            self.name, self._target = name or str(urlsplit(url).hostname), Endpoint(url, dict(headers or {}))
        elif command and not (url or headers):
            if isinstance(args, str) or "://" in str(command):
                raise UsageError("An MCP server takes a program and a list of its args, or url=... for an address.")
            words = (command, *args, *(env or {}).values(), cwd or "")
            if not all(isinstance(word, str | os.PathLike) for word in words):
                raise UsageError("An MCP server's command, cwd, and each of its args and env values must be a string.")
            self.name = name or os.path.basename(command)
            self._target = StdioServerParameters(
                command=os.fspath(command),
                args=[os.fspath(argument) for argument in args],
                env={key: os.fspath(value) for key, value in (env or {}).items()},
                cwd=None if cwd is None else os.fspath(cwd),
            )
        else:
            raise UsageError("An MCP server takes either a command (with args, env, cwd) or a url (with headers).")
        self._prefix, self._include = options.pop("prefix", ""), options.pop("include", None)
        self._each, self._trusted = options.pop("tools", {}), options.pop("trust_hints", False)
        self._patience = options.pop("connect_timeout", CONNECT_SECONDS)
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
        if not (isinstance(self._patience, int | float) and self._patience > 0):
            return "connect_timeout must be a positive number of seconds"
        return next(filter(None, map(problem_with, (self._all, *self._each.values()))), None)

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[Sequence[AnyTool]]:
        links: list[Link] = []

        def link() -> Link:
            if not links or not links[-1].usable:
                links.append(Link(self.name, self._target, self._patience))
            return links[-1]

        try:
            await link().ready()
            yield self._tools(links[0].tools, link)
        finally:
            for each in links:
                each.close()
            await asyncio.wait([each.task for each in links])

    def _tools(self, listed: dict[str, types.Tool], link: Callable[[], Link]) -> list[AnyTool]:
        if missing := {*self._each, *(self._include or ())} - set(listed):
            raise UsageError(
                f"The MCP server {self.name} has no tool named {min(missing)!r}. It has: {sorted(listed)}."
            )
        # Sorted, as a server may list them in any order, and a changed order voids the prompt cache.
        names = _legal_names(sorted(listed), self._prefix)
        return [
            Tool(_function(own, link), legal, _Schema(listed[own]), self._options(listed[own]))
            for own, legal in names.items()
            if self._include is None or own in self._include
        ]

    def _options(self, tool: types.Tool) -> ToolOptions:
        hints = tool.annotations if self._trusted else None
        repeatable = hints and (hints.read_only_hint or hints.idempotent_hint)
        default: ToolOptions = {"timeout": CALL_SECONDS, "if_interrupted": "retry" if repeatable else "report"}
        return default | self._all | self._each.get(tool.name, {})


def _legal_names(names: Iterable[str], prefix: str) -> dict[str, str]:
    """A name that providers refuse is mended. One that is then too long or taken ends in a digest of the original."""
    mended = {name: prefix + re.sub(r"[^A-Za-z0-9_-]", "_", name) for name in names}
    uses = Counter(mended.values())
    return {
        name: new
        if NAME.fullmatch(new) and (uses[new] == 1 or new == prefix + name)
        else f"{new[:55]}_{digest(scrub(name))[:8]}"
        for name, new in mended.items()
    }


class _Schema:
    def __init__(self, tool: types.Tool) -> None:
        self.description = tool.description or tool.title or ""
        self.schema: dict[str, Any] = scrub({"type": "object", "properties": {}} | tool.input_schema)
        self.context_parameters = [_CONTEXT]

    def validate(self, arguments: dict[str, Any]) -> dict[str, Any]:
        problems = []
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
        try:
            result = await link().call(tool, arguments, context.idempotency_key)
        except NotSent as error:
            if context.attempt > 1:  # This says nothing of the earlier attempt.
                raise OutcomeUnknown(str(error)) from None
            raise ToolFailed(f"The call was not run. {error}") from None
        parts = [_part(block) for block in result.content]
        if result.structured_content is not None and not any(isinstance(b, types.TextContent) for b in result.content):
            parts.append(as_json(result.structured_content))
        texts = [part for part in parts if isinstance(part, str)]
        output = "\n".join(texts) if len(texts) == len(parts) else parts
        if result.is_error:
            raise ToolFailed(content_of(output or "The call failed, and the server gave no reason."))
        return output

    return call


def _part(block: types.ContentBlock) -> str | Attachment:
    match block:
        case types.TextContent(text=text) | types.EmbeddedResource(resource=types.TextResourceContents(text=text)):
            return text
        case (
            types.ImageContent(data=data, mime_type=kind)
            | types.AudioContent(data=data, mime_type=kind)
            | types.EmbeddedResource(resource=types.BlobResourceContents(blob=data, mime_type=kind))
        ):
            try:
                return Attachment(base64.b64decode(data), str(kind))
            except ValueError as error:  # The call did run, so this is no failure.
                return f"[Left out: content of type {kind}. {error}]"
    return block.model_dump_json(by_alias=True, exclude_none=True)
