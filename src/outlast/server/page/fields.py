"""The inputs for a value that a person gives: a result, an answer, a signal, a reason or a call's arguments.

They are built from the value's JSON Schema. `fields.js` reads them back, and the server checks the value against that
schema before it records anything.
"""

import json
import re
from dataclasses import dataclass, replace
from typing import Any, Literal

from outlast.server.page.render import editable, literal

Kind = Literal["object", "choice", "text", "date", "integer", "number", "decimal", "json", "untyped"]
_KINDS: dict[str, Kind] = {"string": "text", "integer": "integer", "number": "number"}
_TYPES: dict[type, str] = {str: "string", bool: "boolean", int: "number", float: "number", dict: "object"}
_MOST_LEVELS = 3
"""A deeper object is typed as JSON, which also ends a schema that refers to itself."""
_ABSENT: Any = object()


@dataclass(frozen=True)
class Field:
    member: str
    """Its name in the object that holds it, which at the top is the request's body."""
    label: str
    kind: Kind
    required: bool
    hint: str = ""
    choices: tuple[Any, ...] = ()
    fields: tuple["Field", ...] = ()
    text: str = ""
    """What the input holds at first."""
    original: str | None = None
    """The JSON to send if that text is not changed, so that nothing is lost on the way through an input."""
    if_blank: str | None = None
    """The JSON to send for a blank input. Without it, the member is left out, or asked for if it is required."""


def field(member: str, label: str, schema: dict[str, Any] | None, required: bool, value: Any = _ABSENT) -> Field:
    """`value` is the one to edit, if there is one."""
    return _Builder((schema or {}).get("$defs", {})).field(member, label, schema, required, value, 0)


@dataclass(frozen=True)
class _Builder:
    definitions: dict[str, Any]

    def field(self, member: str, label: str, schema: Any, required: bool, value: Any, level: int) -> Field:
        schema, nullable = self._without_null(schema)
        if _kind(schema) == "untyped" and type(value) in _TYPES:
            schema = {**schema, "type": _TYPES[type(value)]}
        made = Field(member, label, _kind(schema), required, str(schema.get("description", schema.get("format", ""))))
        if made.kind == "object":
            is_whole = value is _ABSENT or (isinstance(value, dict) and not nullable)
            parts = self._parts(schema, value, level) if is_whole and level < _MOST_LEVELS else ()
            made = replace(made, fields=parts, kind="object" if parts else "json")
        elif made.kind == "choice":
            made = replace(made, choices=tuple(schema.get("enum", (True, False))))
        if value is not _ABSENT:
            made = _holding(made, value)
        if nullable and made.required:
            return replace(made, required=False, if_blank="null")
        return made

    def _parts(self, schema: dict[str, Any], value: Any, level: int) -> tuple[Field, ...]:
        properties, required = schema.get("properties", {}), schema.get("required", ())
        given = {} if value is _ABSENT else value
        return tuple(
            self.field(
                name, literal(name)[1:-1], properties.get(name), name in required, given.get(name, _ABSENT), level + 1
            )
            for name in dict.fromkeys([*required, *properties, *given])
        )

    def _without_null(self, schema: Any) -> tuple[dict[str, Any], bool]:
        """What an optional value is when it is given, and whether it may be null."""
        schema = self._resolved(schema)
        if isinstance(types := schema.get("type"), list):
            schema = {**schema, "type": None, "anyOf": [{"type": each} for each in types]}
        options = [self._resolved(each) for each in schema.get("anyOf", ())]
        others = [each for each in options if each.get("type") != "null"]
        only = {**others[0], "anyOf": ()} if len(others) == 1 else {"anyOf": others}
        return {**schema, **only}, len(others) < len(options)

    def _resolved(self, schema: Any) -> dict[str, Any]:
        if not isinstance(schema, dict):
            return {}
        return {**self.definitions.get(str(schema.get("$ref", "")).rpartition("/")[2], {}), **schema}


def _kind(schema: dict[str, Any]) -> Kind:
    type_, options = schema.get("type"), schema.get("anyOf", ())
    if "enum" in schema or type_ == "boolean":
        return "choice"
    if [each.get("type") for each in options] == ["number", "string"]:
        return "decimal"  # This is the schema of a `Decimal`. It is sent as a string, which keeps every digit.
    if type_ == "string" and schema.get("format") == "date":
        return "date"
    return "object" if type_ == "object" else _KINDS.get(type_, "json") if type_ else "untyped"


def _holding(made: Field, value: Any) -> Field:
    """Clearing a value must not bring a default back unseen, so a field that holds one is required."""
    made = replace(made, required=True, original=literal(value, None))
    if made.kind == "object":
        return made
    if made.kind == "choice":
        choices = made.choices if value is None or value in made.choices else (value, *made.choices)
        return replace(made, choices=choices, text="" if value is None else literal(value, None))
    if value is None:
        return made
    is_text = isinstance(value, str) and made.kind in ("text", "date", "decimal")
    # An input would hide some characters, drop others, and let right-to-left letters reorder the digits beside them.
    if is_text and editable(value) == json.dumps(value, ensure_ascii=False) and not re.search("[\0-\b\v-\x1f]", value):
        return replace(made, text=value, if_blank='""' if made.kind == "text" else None)
    is_number = made.kind in ("integer", "number", "decimal") and isinstance(value, int | float)
    return replace(made, text=editable(value), kind=made.kind if is_number else "json")
