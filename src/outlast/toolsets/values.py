"""Checks for the durations and values that steps, waits and their answers put in a journal."""

import json
from datetime import datetime, timedelta
from typing import Any

from outlast.core.text import clip, describe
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
    if not isinstance(when, datetime):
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


def json_value(value: object, what: str) -> Any:
    """The JSON form of a value, which is the same in every process."""
    # These are the usual arguments of a step, and a replay passes here once for each step.
    plain = type(value) is dict and len(value) <= 100 and all(type(key) is str for key in value)
    if plain and isinstance(value, dict) and all(map(_is_short_and_plain, (*value, *value.values()))):
        return dict(sorted(value.items()))
    return _converted(value, what)


def _is_short_and_plain(value: object) -> bool:
    if type(value) is str:
        return len(value) <= 1_000 and value.isascii()
    return value is None or (type(value) in (int, bool) and isinstance(value, int) and abs(value) < 2**63)


def _converted(value: object, what: str) -> Any:
    import pydantic_core

    from outlast.toolsets.hints import jsonable

    try:
        size = len(json.dumps(pydantic_core.to_jsonable_python(value), allow_nan=False, ensure_ascii=False).encode())
    except (ValueError, TypeError, RecursionError) as error:
        raise UsageError(f"{what} cannot be stored as JSON: {clip(describe(error), 300)}") from error
    if size > MAX_VALUE_BYTES:
        raise UsageError(f"{what} would take {size:,} bytes as JSON, and the limit is {MAX_VALUE_BYTES:,}.")
    return jsonable(value)
