"""JSON-RPC messages as plain data, and what each way of failing proves about a call."""

import json
from typing import Any

from outlast.core.text import clip, scrub
from outlast.errors import OutcomeUnknown, OutlastError
from outlast.toolsets.outcomes import ToolFailed

Message = dict[str, Any]
MAX_MESSAGE_BYTES = 64 * 2**20
TOO_LARGE = f"it sent a message of more than {MAX_MESSAGE_BYTES:,} bytes"
META = "io.modelcontextprotocol/"
"""Starts the keys of `_meta` in which a request with no session says what `initialize` would."""
PARSE_ERROR, INVALID_REQUEST, METHOD_NOT_FOUND, INVALID_PARAMS, INTERNAL_ERROR = -32700, -32600, -32601, -32602, -32603


class NotSent(ToolFailed, OutlastError):
    """The MCP server was not reached, or turned the request away, so nothing ran."""


class ErrorResult(ToolFailed):
    """The MCP server answered a call with a result that has `isError`."""


def decode(line: bytes, errors: str = "replace") -> Any:
    """None if the line is no JSON."""
    try:
        return json.loads(line.decode("utf-8-sig", errors))
    except (ValueError, RecursionError):
        return None


def encode(message: Message) -> bytes:
    return json.dumps({"jsonrpc": "2.0"} | message, separators=(",", ":")).encode() + b"\n"


def field(value: Any, *path: str) -> Any:
    """What lies at this path in some JSON, or None."""
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def request_id(message: Any) -> Any:
    """None unless the message is a request."""
    return message.get("id") if field(message, "method") else None


def result_of(response: Message) -> Message:
    """No JSON-RPC error proves that nothing ran: servers give even "invalid params" for a tool that failed midway."""
    if isinstance(result := response.get("result"), dict):
        return result
    said = scrub(clip(str(field(response, "error", "message")), 2_000))
    raise OutcomeUnknown(
        f"the MCP server answered with {f'an error: {said}' if 'error' in response else 'no result'}".rstrip(".")
    )
