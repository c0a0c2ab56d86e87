"""What a call is compared by, once its tool has validated it."""

from collections.abc import Sequence
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

from outlast.core.equality import fingerprint, identity_fingerprint
from outlast.core.ledger.caps import CapUse, millionths
from outlast.toolsets.tool import CONTEXT, AnyTool


class MissingContext(LookupError):
    pass


def match_of(tool: AnyTool, given: dict[str, Any], validated: dict[str, Any], context: dict[str, Any]) -> str | None:
    """The fingerprint of its identity, or else of its arguments. None if those are just as they were given."""
    if tool.folder:
        return fingerprint([tool.folder, [validated.get(name) for name in tool.identity or validated]])
    if tool.identity is None:
        return None if validated == given else fingerprint(_plain(validated))
    return _fingerprint_of((*tool.identity, *tool.context_identity), validated, context)


def cap_uses(tool: AnyTool, validated: dict[str, Any], context: dict[str, Any]) -> tuple[CapUse, ...]:
    arguments = tool.bound | validated
    return tuple(
        CapUse(
            cap,
            fingerprint([cap.sum, _fingerprint_of(cap.by, arguments, context)]),
            millionths(arguments.get(cap.sum) if cap.sum else 1),
        )
        for cap in tool.caps
    )


def _fingerprint_of(names: Sequence[str], arguments: dict[str, Any], context: dict[str, Any]) -> str:
    keys = [name.removeprefix(CONTEXT) for name in names if name.startswith(CONTEXT)]
    own = {name: _plain(arguments.get(name)) for name in names if not name.startswith(CONTEXT)}
    if missing := [key for key in keys if key not in context]:
        raise MissingContext(f"Its tool needs {missing[0]!r} from the session's context, which has no such key.")
    of_arguments = identity_fingerprint(own, own)
    return fingerprint([of_arguments, {key: context[key] for key in keys}]) if keys else of_arguments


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
