"""The result of a step or a guarded call. A program reads it, so it comes back as its function's return type."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec

from outlast import events as ev
from outlast.core.operations.outcome import Succeeded
from outlast.core.text import as_json
from outlast.errors import UsageError
from outlast.messages import text_of
from outlast.toolsets.tool import Tool
from outlast.toolsets.values import MAX_VALUE_BYTES, for_journal

_WHAT = "It ran, but its value"


def _shape(function: Callable[..., Any]) -> Any:
    from outlast.toolsets.hints import return_shape

    return return_shape(function.function if isinstance(function, Tool) else function)


def _untyped(value: Any) -> Any:
    from outlast.toolsets.json_forms import untyped

    return untyped(value)


def schema(function: Callable[..., Any]) -> dict[str, Any] | None:
    return shape.schema if (shape := _shape(function)) else None


def as_data(plain: Any) -> Succeeded:
    """JSON data as a result."""
    return Succeeded(plain) if isinstance(plain, str) else Succeeded(as_json(plain), "json")


def fitting(function: Callable[..., Any], value: Any, limit: int | None = MAX_VALUE_BYTES) -> Succeeded:
    """A value that `read` will give back. It raises `UsageError` if there is no such record of it."""
    shape = _shape(function)
    return as_data(for_journal(value, _WHAT, shape.result_data if shape else _untyped, limit))


def stored(function: Callable[..., Any], value: Any, limit: int | None = MAX_VALUE_BYTES) -> Succeeded:
    """What a function returned. If that cannot be stored it has still had its effect, so this is no failure."""
    try:
        return fitting(function, value, limit)
    except UsageError as error:
        from outlast.toolsets.json_forms import is_plain, untyped

        with suppress(UsageError, RecursionError):
            if is_plain(value):  # The annotation is wrong, which Python allows.
                return Succeeded(as_json(for_journal(value, _WHAT, untyped, limit)), "verbatim")
        return Succeeded(str(error), "unusable")


def data_of(found: ev.CallResult | ev.Resolved) -> Any:
    text = text_of(found.content)
    return msgspec.json.decode(text) if found.form in ("json", "verbatim") else text


def read(function: Callable[..., Any] | None, data: Any, form: ev.ValueForm) -> Any:
    """The value that a result stands for. It raises `ValueError` if that does not fit the function's return type."""
    shape = _shape(function) if function and form != "verbatim" else None
    return shape.read(data) if shape else data
