"""The options of `@tool` written as JSON, in a file of servers or the proxy's policy."""

import json
import os
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import UNSET, UnsetType

from outlast.errors import UsageError
from outlast.toolsets.mcp.messages import ErrorResult, NotSent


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
