"""Finding the way through a JSON Schema, which may come from anywhere and be malformed."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

# The keywords under which other schemas stand.
HOLD_SCHEMA = ("items", "additionalProperties", "contains", "not", "if", "then", "else")
HOLD_SCHEMA_LIST = ("allOf", "anyOf", "oneOf", "prefixItems")
HOLD_SCHEMA_MAP = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")


def listed(value: Any) -> list[Any]:
    """The value of a keyword that takes one item or a list."""
    return value if isinstance(value, list) else [] if value is None else [value]


def named(schema: Schema, keyword: str) -> Schema:
    """The schemas under a keyword such as `properties`, by their names."""
    return value if isinstance(value := schema.get(keyword), dict) else {}


def unescaped(step: str) -> str:
    """The key that one step of a `$ref` stands for."""
    return unquote(step).replace("~1", "/").replace("~0", "~")


def target(schema: Schema, root: Schema) -> Any:
    """What a schema's `$ref` points to within the root, or None."""
    if not str(schema.get("$ref")).startswith("#"):
        return None
    found: Any = root
    try:
        for step in schema["$ref"].split("/")[1:]:
            found = found[int(step) if isinstance(found, list) else unescaped(step)]
    except (LookupError, TypeError, ValueError):
        return None
    return found


def alternatives(schema: Any, root: Schema, seen: set[int]) -> Iterator[Schema]:
    """The schema, and every other that may describe the same value."""
    if isinstance(schema, dict) and id(schema) not in seen:
        seen.add(id(schema))
        yield schema
        branches = [each for key in ("allOf", "anyOf", "oneOf", "then", "else") for each in listed(schema.get(key))]
        for other in (target(schema, root), *branches, *named(schema, "dependentSchemas").values()):
            yield from alternatives(other, root, seen)


def subschemas(schema: Any) -> Iterator[Schema]:
    """The schema, and every schema written inside it."""
    if isinstance(schema, dict):
        yield schema
        for key, value in schema.items():
            if key in HOLD_SCHEMA + HOLD_SCHEMA_LIST + HOLD_SCHEMA_MAP:
                for child in named(schema, key).values() if key in HOLD_SCHEMA_MAP else listed(value):
                    yield from subschemas(child)
