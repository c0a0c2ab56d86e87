"""What Outlast's MCP client and its MCP proxy share: their errors, and `@tool` options written as JSON."""

import json
import os
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import UNSET, UnsetType

from outlast.errors import OutlastError, UsageError
from outlast.toolsets.outcomes import ToolFailed

KEY_FIELD = "outlast/idempotency-key"
MAX_MESSAGE_BYTES = 64 * 2**20
NO_REAL_ANSWER = {-32700, -32600, -32000, -32001}
"""The error codes that an SDK or a gateway makes up for a reply that it lost, could not read or gave up on."""


class NotSent(ToolFailed, OutlastError):
    """The MCP server was not reached, so nothing ran."""


class ErrorResult(ToolFailed):
    """The MCP server answered a call with an error."""


class JsonOptions(msgspec.Struct, forbid_unknown_fields=True):
    """The options of `@tool` that JSON can express."""

    if_interrupted: str | UnsetType = UNSET
    identity: list[str] | UnsetType = UNSET
    approval: bool | UnsetType = UNSET
    timeout: float | UnsetType | None = UNSET
    unknown_on: list[Literal["ErrorResult", "NotSent"]] | UnsetType = UNSET
    fails_on: list[Literal["ErrorResult", "NotSent"]] | UnsetType = UNSET
    settle: float | UnsetType = UNSET
    read_only: bool | UnsetType = UNSET
    aliases: list[str] | UnsetType = UNSET
    approval_timeout: float | UnsetType = UNSET
    background: bool | UnsetType = UNSET


def with_error_types(options: dict[str, Any]) -> dict[str, Any]:
    types = {"ErrorResult": ErrorResult, "NotSent": NotSent}
    return options | {
        key: [types[name] for name in options[key]] for key in options.keys() & {"unknown_on", "fails_on"}
    }


def read_json(path: str | os.PathLike[str]) -> Any:
    """A key that appears twice is refused, since the second could silently drop an approval."""
    try:
        return json.loads(Path(path).expanduser().read_bytes(), object_pairs_hook=_unique)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid JSON: {error}.") from error


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {key!r} appears twice")
        found[key] = value
    return found
