"""The way into a journal for durations, names and values. A value will come back as it was given, or is refused."""

from collections.abc import Callable
from datetime import datetime, timedelta
from functools import partial
from typing import Any

import msgspec

from outlast.core.text import as_json, clip, describe
from outlast.errors import UsageError

Duration = float | timedelta
MAX_VALUE_BYTES = 2**20
MAX_NAME_LENGTH = 200
_LONGEST = timedelta(days=36_500).total_seconds()


def seconds_of(duration: object) -> float:
    seconds = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not seconds >= 0:
        raise UsageError(f"A duration is a number of seconds from 0, or a timedelta, not {clip(repr(duration), 100)}.")
    return min(seconds, _LONGEST)


def deadline_of(when: Duration | datetime, now: datetime) -> datetime:
    """A negative duration is a deadline that has passed, as `due - now` gives after a long outage."""
    if not isinstance(when, datetime):
        seconds = when.total_seconds() if isinstance(when, timedelta) else when
        if isinstance(seconds, int | float) and seconds < 0:
            return now - timedelta(seconds=seconds_of(-seconds))
        return now + timedelta(seconds=seconds_of(when))
    if when.utcoffset() is None:
        raise UsageError(f"The datetime {when} has no time zone, so it names no instant. Give it a tzinfo.")
    return when.astimezone(now.tzinfo)


def checked_name(name: object, what: str) -> str:
    if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME_LENGTH or not name.isprintable():
        raise UsageError(
            f"The name of {what} is 1 to {MAX_NAME_LENGTH} printable characters, not {clip(repr(name), 100)}."
        )
    return name


def for_journal(value: Any, what: str, encode: Callable[[Any], Any], limit: int | None = MAX_VALUE_BYTES) -> Any:
    """The JSON data that `encode` makes of a value. What it cannot hold raises `UsageError`, which names the part."""
    try:
        data = encode(value)
        size = len(as_json(data).encode())
    except Exception as error:  # A validator may raise anything.
        why = str(error) if isinstance(error, ValueError) else describe(error)
        raise UsageError(f"{what} cannot be stored as JSON: {clip(why, 500)}.") from error
    if limit is not None and size > limit:
        raise UsageError(f"{what} would take {size:,} bytes as JSON, and the limit is {limit:,}.")
    return data


def json_value(value: object, what: str) -> Any:
    """For a receiver that declares no type, and so gets the JSON form. Its keys are sorted."""
    if isinstance(value, dict) and is_flat(value):
        return dict(sorted(value.items()))
    from outlast.toolsets.json_forms import untyped

    return msgspec.to_builtins(for_journal(value, what, untyped), order="sorted")


def arguments_for(parameters: Any, arguments: dict[str, Any], what: str, **options: Any) -> dict[str, Any]:
    """For a tool. One that is no Python function declares no types."""
    encode = getattr(parameters, "arguments_data", None)
    data: dict[str, Any] = (
        for_journal(arguments, what, partial(encode, **options)) if encode else json_value(arguments, what)
    )
    return dict(sorted(data.items()))


def asks_for_secret(schema: Any) -> bool:
    if isinstance(schema, dict):
        return schema.get("writeOnly") is True or any(map(asks_for_secret, schema.values()))
    return isinstance(schema, list) and any(map(asks_for_secret, schema))


def is_flat(value: dict[Any, Any]) -> bool:
    """Whether it is a small dict of short JSON scalars, as most arguments are."""
    plain = type(value) is dict and len(value) <= 100 and all(type(key) is str for key in value)
    return plain and all(map(_is_short_and_plain, (*value, *value.values())))


def _is_short_and_plain(value: object) -> bool:
    if type(value) is str:
        return len(value) <= 1_000 and value.isascii()
    return value is None or (type(value) in (int, bool) and isinstance(value, int) and abs(value) < 2**63)
