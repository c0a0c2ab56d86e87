"""The schemas that providers refuse. Like the other rules, these share no code with the product."""

import re

from jsonschema import Draft202012Validator


def nodes(schema):
    if isinstance(schema, dict):
        yield schema
        named = [child for key in ("properties", "$defs", "definitions") for child in schema.get(key, {}).values()]
        listed = [child for key in ("anyOf", "oneOf", "allOf", "prefixItems") for child in schema.get(key, ())]
        for child in (*named, *listed, schema.get("items"), schema.get("additionalProperties")):
            yield from nodes(child)


def tool_fault(protocol, index, tool):
    """Why the provider refuses this tool's definition, or None."""
    schema = tool.get("input_schema", tool.get("parameters"))
    if schema is None or not (fault := _schema_fault(protocol, schema)):
        return None
    if protocol == "anthropic":
        return f"tools.{index}.custom.input_schema: {fault}"
    return f"Invalid schema for function '{tool['name']}': {fault}"


_VALID = set()
_METASCHEMA = Draft202012Validator(Draft202012Validator.META_SCHEMA)


def _schema_fault(protocol, schema):
    if repr(schema) not in _VALID:  # The metaschema is slow, and a session repeats its tools in every request.
        if not _METASCHEMA.is_valid(schema):
            return "JSON schema is invalid. It must match JSON Schema draft 2020-12"
        _VALID.add(repr(schema))
    if schema.get("type") != "object" or schema.keys() & {"oneOf", "anyOf", "allOf", "enum", "not"}:
        return "the top level must be an object, without oneOf, anyOf, allOf, enum or not"
    for node in nodes(schema):
        if protocol == "anthropic":
            if not all(re.fullmatch(r"[a-zA-Z0-9_.-]{1,64}", key) for key in node.get("properties", ())):
                return "Property keys should match pattern '^[a-zA-Z0-9_.-]{1,64}$'"
        elif "array" in node.get("type", ()) and "items" not in node:
            return "array schema missing items"
        elif re.search(r"\\p\{|\(\?[=!<]", node.get("pattern", "")):
            return f"{node['pattern']!r} is not a 'regex'"
    return "object schema missing properties" if protocol != "anthropic" and "properties" not in schema else None


def output_fault(body):
    """Why the provider refuses this body's native output format, or None."""
    if schema := body.get("output_config", {}).get("format", {}).get("schema"):
        optional = sum(len(node.get("properties", ())) - len(node.get("required", ())) for node in nodes(schema))
        unions = sum("anyOf" in node for node in nodes(schema))
        return "Schema is too complex for compilation." if optional > 24 or unions > 16 else None
    format = body.get("text", {}).get("format") or body.get("response_format", {}).get("json_schema") or {}
    for node in nodes(format.get("schema") if format.get("strict") else None):
        closed = node.get("additionalProperties") is False and set(node["properties"]) == set(node.get("required", ()))
        if ("$ref" in node and len(node) > 1) or "oneOf" in node or ("properties" in node and not closed):
            return f"Invalid schema for response_format: {sorted(node)} is not permitted in strict mode"
    return None
