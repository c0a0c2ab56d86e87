"""Native formats for typed output. The schema is in the system text too, so a request can do without them."""

import re

import msgspec

from outlast.core.schemas import subschemas
from outlast.core.text import as_json
from outlast.models.base import Request
from outlast.models.codec import Endpoint
from outlast.models.dialects import Dialect, Translation
from outlast.models.wire import Json, is_openai

# With any of these, OpenAI takes a schema only if it need not enforce it.
_NOT_IN_STRICT = frozenset(
    {"allOf", "oneOf", "not", "if", "dependentRequired", "dependentSchemas", "patternProperties", "propertyNames"}
    | {"uniqueItems", "contains", "minProperties", "maxProperties"}
)
_STRICT_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid")


def can_constrain(schema: Json) -> bool:
    """Constrained decoding needs a type for each value and a name for each key."""
    return all(
        node.keys() & {"type", "$ref", "anyOf", "enum", "const"}
        and "prefixItems" not in node
        and (node.get("type") != "object" or ("properties" in node and not node.get("additionalProperties")))
        for node in subschemas(schema)
    )


def anthropic_format(schema: Json | None) -> Json | None:
    from anthropic import transform_schema

    if schema is None or not can_constrain(schema):
        return None
    try:
        return {"format": {"type": "json_schema", "schema": transform_schema(schema)}}
    except (ValueError, TypeError, AssertionError):  # The SDK knows only part of JSON Schema.
        return None


def openai_format(request: Request, endpoint: Endpoint) -> Json | None:
    """Other servers apply OpenAI's format to every reply, which leaves no way to call a tool."""
    if request.output_schema is None or request.output_schema.get("type") != "object":
        return None
    is_own = is_openai(endpoint.host) or endpoint.cloud == "azure" or re.match(r"(openai/)?(gpt-|o)\d", endpoint.model)
    if request.tools and not is_own:
        return None
    schema = msgspec.json.decode(as_json(Translation(request.output_schema, Dialect()).schema))
    nodes = list(subschemas(schema))
    strict = can_constrain(request.output_schema) and all(map(_allows_strict, subschemas(request.output_schema)))
    for node in nodes if strict else ():
        if "properties" in node:
            node["additionalProperties"] = False
        if "$ref" in node and len(node) > 1:  # No keyword may stand beside a reference.
            node["anyOf"] = [{"$ref": node.pop("$ref")}]
    return {"name": "answer", "schema": schema, "strict": strict}


def _allows_strict(node: Json) -> bool:
    return (
        _NOT_IN_STRICT.isdisjoint(node)
        and node.get("format") in (None, *_STRICT_FORMATS)
        and set(node.get("properties", ())) == set(node.get("required", ()))
    )
