"""Decodes a list or an object that arrived as JSON text, as some models and servers send them."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec

Schema = dict[str, Any]
_TYPES = {list: "array", dict: "object", type(None): "null"}


def decode_json_text(arguments: dict[str, Any], schema: Schema) -> dict[str, Any]:
    """A copy of the arguments. A string is decoded only where the schema allows no string."""
    decoded: dict[str, Any] = _decoded(arguments, [schema], schema)
    return decoded


def _decoded(value: Any, schemas: list[Any], root: Schema) -> Any:
    options = [option for schema in schemas for option in _options(schema, root, set())]
    if isinstance(value, str):
        types = [kind for option in options for kind in _listed(option.get("type", []))]
        if "string" not in types and ("array" in types or "object" in types):
            with suppress(ValueError, RecursionError):
                parsed = msgspec.json.decode(value)
                value = parsed if _TYPES.get(type(parsed)) in types else value
    if isinstance(value, dict):
        return {key: _decoded(item, [_of_key(each, key) for each in options], root) for key, item in value.items()}
    if isinstance(value, list):
        return [_decoded(item, [_of_index(each, at) for each in options], root) for at, item in enumerate(value)]
    return value


def _options(schema: Any, root: Schema, seen: set[int]) -> Iterator[Schema]:
    """The schema, and those that it refers to or combines."""
    if not isinstance(schema, dict) or id(schema) in seen:
        return
    seen.add(id(schema))
    yield schema
    parts = [part for keyword in ("anyOf", "oneOf", "allOf") for part in _listed(schema.get(keyword, []))]
    if str(schema.get("$ref")).startswith("#"):
        target: Any = root
        for step in schema["$ref"].split("/")[1:]:
            target = target.get(step) if isinstance(target, dict) else None
        parts.append(target)
    for part in parts:
        yield from _options(part, root, seen)


def _of_key(schema: Schema, key: str) -> Any:
    named = schema.get("properties")
    return named[key] if isinstance(named, dict) and key in named else schema.get("additionalProperties")


def _of_index(schema: Schema, index: int) -> Any:
    first = _listed(schema.get("prefixItems", []))
    return first[index] if index < len(first) else schema.get("items")


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
