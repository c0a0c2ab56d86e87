"""Decodes a list or an object that arrived as JSON text, as some models and servers send them."""

from contextlib import suppress
from typing import Any

import msgspec

from outlast.core.schemas import Schema, alternatives, listed, named

_TYPES = {list: "array", dict: "object", type(None): "null"}


def decode_json_text(arguments: dict[str, Any], schema: Schema) -> dict[str, Any]:
    """A copy of the arguments. A string is decoded only where the schema allows no string."""
    decoded: dict[str, Any] = _decoded(arguments, [schema], schema)
    return decoded


def _decoded(value: Any, schemas: list[Any], root: Schema) -> Any:
    options = [option for schema in schemas for option in alternatives(schema, root, set())]
    if isinstance(value, str):
        types = [kind for option in options for kind in listed(option.get("type"))]
        if "string" not in types and ("array" in types or "object" in types):
            with suppress(ValueError, RecursionError):
                parsed = msgspec.json.decode(value)
                value = parsed if _TYPES.get(type(parsed)) in types else value
    if isinstance(value, dict):
        return {key: _decoded(item, [_of_key(each, key) for each in options], root) for key, item in value.items()}
    if isinstance(value, list):
        return [_decoded(item, [_of_index(each, at) for each in options], root) for at, item in enumerate(value)]
    return value


def _of_key(schema: Schema, key: str) -> Any:
    return named(schema, "properties").get(key, schema.get("additionalProperties"))


def _of_index(schema: Schema, index: int) -> Any:
    first = listed(schema.get("prefixItems"))
    return first[index] if index < len(first) else schema.get("items")
