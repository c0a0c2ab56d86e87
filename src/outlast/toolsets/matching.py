"""What a call is compared by, once its tool has validated it."""

from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

from outlast.core.equality import fingerprint, identity_fingerprint
from outlast.toolsets.tool import AnyTool


def match_of(tool: AnyTool, given: dict[str, Any], validated: dict[str, Any]) -> str | None:
    """The fingerprint of its identity, or else of its arguments. None if those are just as they were given."""
    if tool.identity is not None:
        return identity_fingerprint(tool.identity, {name: _plain(validated.get(name)) for name in tool.identity})
    return None if validated == given else fingerprint(_plain(validated))


def _plain(value: Any) -> Any:
    """JSON data, with one form for the values that are equal but can be written in several ways."""
    if value is None or type(value) in (str, int, bool):
        return value
    if isinstance(value, Decimal) and value.is_finite():
        return int(value) if value == value.to_integral_value() and value.adjusted() < 100 else float(value)
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, dict) and all(type(key) is str for key in value):
        return {key: _plain(item) for key, item in value.items()}
    from pydantic import BaseModel

    from outlast.toolsets.json_forms import shown

    if isinstance(value, BaseModel):
        return _plain(dict(value))
    return shown(value.astimezone(UTC) if isinstance(value, datetime) and value.tzinfo else value)
