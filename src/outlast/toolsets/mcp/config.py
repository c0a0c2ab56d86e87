"""The `mcpServers` JSON file that many MCP clients share."""

import os
import re
from collections.abc import Mapping
from typing import Any, Literal

import msgspec
from msgspec import UNSET, UnsetType

from outlast.errors import UsageError
from outlast.toolsets.mcp.options import JsonOptions, read_json, with_error_types
from outlast.toolsets.mcp.server import MCPServer, ServerOptions

_VARIABLE = re.compile(r"\$\{(?:env:)?(\w+)(?::-([^}]*))?\}")


class _JsonServerOptions(JsonOptions):
    prefix: str | UnsetType = UNSET
    include: list[str] | UnsetType = UNSET
    tools: dict[str, JsonOptions] | UnsetType = UNSET
    trust_hints: bool | UnsetType = UNSET
    connect_timeout: float | UnsetType = UNSET
    optional: bool | UnsetType = UNSET
    keep_alive: float | UnsetType = UNSET


class _ConfiguredServer(msgspec.Struct):
    type: Literal["stdio", "http", "streamable-http", "streamableHttp"] | None = None
    command: str | None = None
    args: list[str | int] | None = None
    env: dict[str, str | int] | None = None
    cwd: str | None = None
    url: str | None = None
    headers: dict[str, str] | None = None
    outlast: _JsonServerOptions | None = None


def load_servers(path: str | os.PathLike[str], options: Mapping[str, ServerOptions] | None = None) -> list[MCPServer]:
    """The servers of an `mcpServers` file, in order of name. Each prefixes its tools with its name.

    `${NAME}` and `${NAME:-default}` come from the environment. A server with `"disabled": true` is left out. Other
    clients' fields, such as `timeout`, are ignored, but an option such as `approval` outside "outlast" is an error.

    Args:
        options: For a server's name, the options of its `MCPServer`. They override those that the file gives under
            the server's "outlast" key.
    """
    options = options or {}
    document = read_json(path)
    entries = document.get("mcpServers") if isinstance(document, dict) else None
    if not isinstance(entries, dict):
        raise UsageError(f'{path} must hold an object with "mcpServers", which maps names to servers.')
    if missing := set(options) - set(entries):
        raise UsageError(f"{path} has no server named {min(missing)!r}. It has: {sorted(entries)}.")
    servers = []
    for name, entry in sorted(entries.items()):
        try:
            if not (isinstance(entry, dict) and entry.get("disabled") is True):
                servers.append(_server(name, entry, options.get(name, {})))
        except ValueError as error:
            raise UsageError(f"{path}, server {name!r}: {error}") from error
    return servers


def _server(name: str, raw: Any, options: ServerOptions) -> MCPServer:
    if isinstance(raw, dict) and raw.get("type") == "sse":
        raise ValueError("the old SSE transport is not supported. Use the server's streamable HTTP endpoint.")
    entry = msgspec.convert(raw, _ConfiguredServer)
    # Other clients' fields are ignored, among them "timeout". An option of ours in the wrong place is refused,
    # since ignoring it could drop an approval.
    if ours := raw.keys() & ServerOptions.__annotations__.keys() - {"timeout"}:
        raise ValueError(f'{min(ours)!r} has no effect here. Put it under the server\'s key "outlast".')
    in_file = msgspec.to_builtins(entry.outlast) or {}
    for each in (in_file, *in_file.get("tools", {}).values()):
        each |= with_error_types(each)
    prefixed = {"prefix": re.sub(r"[^A-Za-z0-9_-]", "_", name)[:31] + "_"}
    return MCPServer(
        entry.command and _expanded(entry.command),
        [_expanded(argument) for argument in entry.args or ()],
        env={key: _expanded(value) for key, value in (entry.env or {}).items()},
        cwd=entry.cwd and _expanded(entry.cwd),
        url=entry.url and _expanded(entry.url),
        headers={key: _expanded(value) for key, value in (entry.headers or {}).items()},
        name=name,
        **_merged(prefixed | in_file, options),
    )


def _merged(base: Any, overrides: Any) -> Any:
    """Merged at every depth, so that a `verify` from the code keeps the file's `approval` for the same tool."""
    if not (isinstance(base, Mapping) and isinstance(overrides, Mapping)):
        return overrides
    return {**base, **{key: _merged(base.get(key), value) for key, value in overrides.items()}}


def _expanded(value: str | int) -> str:
    def look_up(match: re.Match[str]) -> str:
        variable, default = match.groups()
        if default is None and variable not in os.environ:
            raise ValueError(f"the environment variable {variable} is not set.")
        return os.environ.get(variable) or default or ""

    return _VARIABLE.sub(look_up, str(value))
