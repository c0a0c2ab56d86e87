"""JSON Schemas in the subset that Gemini documents. Values are still validated against the original."""

from dataclasses import replace
from typing import Any

import msgspec

from outlast.core.schemas import subschemas
from outlast.core.text import as_json
from outlast.models.dialects import Dialect, Translation, described
from outlast.models.wire import Json

TOOLS = Dialect(
    key_pattern=r"[A-Za-z_][A-Za-z0-9_]{0,63}",
    refused_keywords=frozenset(
        {"not", "if", "then", "else", "dependencies", "dependentRequired", "dependentSchemas"}
        | {"patternProperties", "propertyNames", "minProperties", "maxProperties", "unevaluatedProperties"}
        | {"contains", "minContains", "maxContains", "uniqueItems", "unevaluatedItems"}
        | {"exclusiveMinimum", "exclusiveMaximum", "multipleOf", "examples"}
    ),
)
_OUTPUT = replace(TOOLS, key_pattern=None)  # Nothing would give an answer's keys their names back.


def for_output(schema: Json | None) -> Json | None:
    """The schema of a typed answer, or None if the system text must state it alone."""
    if schema is None or schema.get("type") != "object":
        return None
    return narrowed(Translation(schema, _OUTPUT).schema)


def narrowed(translated: Json) -> Json:
    """A copy of a translated schema, with the forms that Gemini lacks rewritten as ones that it has."""
    schema: Json = msgspec.json.decode(as_json(translated))
    moves_definitions = "definitions" in schema and "$defs" not in schema
    if moves_definitions:
        schema["$defs"] = schema.pop("definitions")
    for node in list(subschemas(schema)):
        for annotation in ("$schema", "$comment", "discriminator"):
            node.pop(annotation, None)
        if "const" in node:
            node["enum"] = [node.pop("const")]
        if isinstance(values := node.get("enum"), list) and not all(map(_is_text_or_number, values)):
            node["description"] = described(node, ["enum"])["description"]
            del node["enum"]
        if len(node.get("allOf", ())) == 1 and "anyOf" not in node:
            node["anyOf"] = node.pop("allOf")
        if "required" in node:  # Gemini refuses a required name that is not among the node's own properties.
            node["properties"] = node.get("properties", {})
            node["properties"] |= {name: {} for name in node["required"] if name not in node["properties"]}
        if "$ref" in node:
            if moves_definitions:
                node["$ref"] = node["$ref"].replace("#/definitions/", "#/$defs/", 1)
            if len(node) > 1:  # No keyword may stand beside a reference.
                node["anyOf"] = [{"$ref": node.pop("$ref")}]
    return schema


def _is_text_or_number(value: Any) -> bool:
    return type(value) in (str, int, float)
