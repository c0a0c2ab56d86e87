"""Checks what a person gives against a recorded JSON Schema, which needs none of the agent's code."""

from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from datetime import datetime, time, timedelta
from functools import partial
from typing import Any

import jsonschema
import pydantic
from referencing import Registry

from outlast.core.text import clip

_SECRET = "it is a secret, and a secret is never stored"
_KEYWORDS = jsonschema.Draft202012Validator.VALIDATORS


def _type(validator: Any, types: Any, value: Any, schema: Any) -> Iterator[jsonschema.ValidationError]:
    if not (types == "number" and value in ("inf", "-inf", "nan")):
        yield from _KEYWORDS["type"](validator, types, value, schema)


def _write_only(_: Any, is_secret: bool, value: Any, __: Any) -> Iterator[jsonschema.ValidationError]:
    if is_secret and value is not None:
        yield jsonschema.ValidationError(_SECRET)


def _reads(parse: Callable[[str], object], value: Any) -> bool:
    return not isinstance(value, str) or parse(value) is not None


_Validator = jsonschema.validators.extend(  # type: ignore[no-untyped-call]
    jsonschema.Draft202012Validator, {"type": _type, "writeOnly": _write_only}
)
_FORMATS = jsonschema.FormatChecker()
# The tool's types decide what these mean. They take a time with no zone, which the standard does not.
for _format, _hint in ("date-time", datetime), ("time", time), ("duration", timedelta):
    _FORMATS.checks(_format, ValueError)(partial(_reads, pydantic.TypeAdapter(_hint).validate_python))


def misfit(value: Any, schema: dict[str, Any], unchanged: Container[Any] = ()) -> str | None:
    """Where and why the value does not fit, if it does not. The properties named in `unchanged` are not judged."""
    errors = []
    # An empty registry fetches nothing. A remote reference or a foreign pattern is left to the tool's own validation.
    with suppress(Exception):
        for error in _Validator(schema, format_checker=_FORMATS, registry=Registry()).iter_errors(value):
            if not (error.path and error.path[0] in unchanged):
                errors.append(error)
    every = list(errors)
    for error in every:
        every += error.context
    # Any other message might quote the secret.
    found = next((error for error in every if error.message == _SECRET), None) or jsonschema.exceptions.best_match(
        errors
    )
    return f"at {found.json_path}: {clip(found.message, 500)}" if found else None
