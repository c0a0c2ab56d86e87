"""Tool schemas in the subset of JSON Schema that a provider accepts.

A provider refuses a whole request for one schema that it dislikes. A translation may allow more than the original,
since arguments are validated against the original. Rules that it has to drop are told to the model in a description.
"""

import functools
import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from outlast.core.schemas import (
    HOLD_SCHEMA,
    HOLD_SCHEMA_LIST,
    HOLD_SCHEMA_MAP,
    alternatives,
    listed,
    named,
    subschemas,
    target,
    unescaped,
)
from outlast.core.text import as_json
from outlast.models.wire import Json

_UNIONS = ("anyOf", "oneOf")
_DEFINITIONS = ("$defs", "definitions")
_NOT_AT_ROOT = ("allOf", *_UNIONS, "not", "enum", "const", "if", "then", "else")
_TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
_PLAIN_KEYWORDS = {"type", "description", "properties", "required", "items", "anyOf", "allOf", "$ref", *_DEFINITIONS}
_MAX_KEY_LENGTH = 64
# Lookarounds, named groups, backreferences and Unicode classes, which providers' regex engines refuse.
_UNPORTABLE_PATTERN = re.compile(r"\(\?[=!<P]|\\[pP]\{|\\[1-9]")


@dataclass(frozen=True)
class Dialect:
    """What a provider demands beyond the common subset: draft 2020-12, a plain object at the root, typed arrays."""

    key_pattern: str | None = None
    """What a property's name must match. Other names get an alias of at most 64 letters, digits and underscores."""
    refused_keywords: frozenset[str] = frozenset()
    plain: bool = False
    """Whether to keep only what every server knows: types, properties and choices. It follows a refusal."""


CLAUDE = Dialect(key_pattern=r"[a-zA-Z0-9_.-]{1,64}")


class Translation:
    """One tool's schema in a dialect, and the renaming of arguments between the two. A legal schema is unchanged."""

    def __init__(self, original: Json, dialect: Dialect) -> None:
        self._original, self._dialect = original, dialect
        self.aliases = _aliases(original, dialect.key_pattern) if dialect.key_pattern else {}
        """The names that the provider sees, by the original names."""
        self.schema: Json = _object_root(self._translated(original))

    def alias(self, arguments: Json) -> Any:
        """Arguments as the provider knows them."""
        return self._renamed(arguments, [self._original], self.aliases)

    def restore(self, arguments: Any) -> Any:
        """A model's arguments under their original names. Broken JSON is left for the runtime to report."""
        try:
            value = json.loads(arguments) if isinstance(arguments, str) else arguments
            originals = {alias: name for name, alias in self.aliases.items()}
            return self._renamed(value, [self._original], originals) if isinstance(value, dict) else arguments
        except (ValueError, RecursionError):
            return arguments

    def _renamed(self, value: Any, schemas: list[Any], names: Mapping[str, str]) -> Any:
        """Only declared properties are renamed, so that the keys of a free-form dict stay as they are."""
        if not isinstance(value, dict | list):
            return value
        nodes = [node for schema in schemas for node in alternatives(schema, self._original, set())]
        if isinstance(value, list):
            inner = [child for node in nodes for key in ("items", "prefixItems") for child in listed(node.get(key))]
            return [self._renamed(item, inner, names) for item in value]
        renamed = {}
        for key, item in value.items():
            other = names.get(key, key)
            inner = [
                named(node, "properties")[k] for node in nodes for k in {key, other} & named(node, "properties").keys()
            ]
            required = any({key, other} & set(_required(node)) for node in nodes)
            name = other if (inner or required) and other not in value else key
            if not inner:
                inner = [node.get("additionalProperties") for node in nodes]
                inner += [child for node in nodes for child in named(node, "patternProperties").values()]
            renamed[name] = self._renamed(item, inner, names)
        return renamed

    def _translated(self, schema: Any) -> Json:
        if not isinstance(schema, dict):  # `true` allows anything. Validation enforces `false`.
            return {}
        node = _modernised(schema)
        for key in node.keys() & HOLD_SCHEMA:
            node[key] = node[key] if node[key] is False else self._translated(node[key])
        if schema.get("additionalProperties") is True:
            node["additionalProperties"] = True
        for key in node.keys() & HOLD_SCHEMA_LIST:
            node[key] = [self._translated(child) for child in listed(node[key])]
        for key in node.keys() & HOLD_SCHEMA_MAP:
            node[key] = {name: self._translated(child) for name, child in named(node, key).items()}
        if self.aliases:
            self._rename_properties(node)
        _give_items(node)
        refused = set(self._dialect.refused_keywords)
        if self._dialect.plain:
            node = _plain(node)
            refused |= node.keys() - _PLAIN_KEYWORDS - ({"enum"} if node.get("type") == "string" else set())
        if _UNPORTABLE_PATTERN.search(str(node.get("pattern", ""))):
            refused.add("pattern")
        return described(node, [key for key in node if key in refused])

    def _rename_properties(self, node: Json) -> None:
        if "properties" in node:
            node["properties"] = {self.aliases.get(name, name): child for name, child in node["properties"].items()}
        if "required" in node:
            node["required"] = [self.aliases.get(name, name) for name in node["required"]]
        if isinstance(node.get("$ref"), str):
            node["$ref"] = re.sub(
                r"(?<=/properties/)[^/]+", lambda step: self.aliases.get(unescaped(step[0]), step[0]), node["$ref"]
            )


def translated(schema: Json, dialect: Dialect) -> Translation:
    """A shared translation, which must not be changed. Every session of an agent has the same tools."""
    return _cached(as_json(schema), dialect)


@functools.lru_cache(maxsize=1024)
def _cached(schema: str, dialect: Dialect) -> Translation:
    return Translation(json.loads(schema), dialect)


def _required(node: Json) -> list[str]:
    return [name for name in listed(node.get("required")) if isinstance(name, str)]


def _aliases(schema: Json, pattern: str) -> dict[str, str]:
    taken = {name for node in subschemas(schema) for name in (*named(node, "properties"), *_required(node))}
    aliases = {}
    for name in sorted(name for name in taken if not re.fullmatch(pattern, name)):
        alias = re.sub(r"[^A-Za-z0-9_]+", "_", name).strip("_")
        if alias in taken or not re.fullmatch(pattern, alias) or len(alias) > _MAX_KEY_LENGTH:
            digest = hashlib.sha256(name.encode(errors="replace")).hexdigest()[:8]
            alias = f"_{alias[: _MAX_KEY_LENGTH - 10]}_{digest}"
        taken.add(alias)
        aliases[name] = alias
    return aliases


def _modernised(schema: Json) -> Json:
    """A copy of one node, with the forms of older drafts and of OpenAPI rewritten for draft 2020-12."""
    node = {key: value for key, value in schema.items() if value is not None or key in ("default", "const")}
    if isinstance(node.get("items"), list):
        node["prefixItems"], node["items"] = node["items"], node.pop("additionalItems", {})
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and bound in node:
            node[exclusive] = node.pop(bound)
    required = _required(node)
    required += [name for name, child in named(node, "properties").items() if _is_marked_required(child)]
    if required or isinstance(node.get("required"), list):
        node["required"] = list(dict.fromkeys(required))
    else:
        node.pop("required", None)
    if any(kind not in _TYPES for kind in listed(node.get("type"))):
        return described(node, ["type"])
    return node


def _is_marked_required(schema: Any) -> bool:
    return isinstance(schema, dict) and schema.get("required") is True


def _give_items(node: Json) -> None:
    """OpenAI and Gemini refuse an array with no `items`, even a tuple."""
    if "array" not in listed(node.get("type")) or node.get("items"):
        return
    members = node.get("prefixItems", [])
    if node.get("items") is False:
        node["maxItems"] = len(members)
    distinct = list({as_json(member): member for member in members}.values())
    if distinct and node.get("maxItems") == len(members):
        node["items"] = distinct[0] if len(distinct) == 1 else {"anyOf": distinct}
    else:
        node["items"] = {}


def _plain(node: Json) -> Json:
    """The node in its commonest spelling, and without keywords that only annotate it."""
    plain = {key: value for key, value in node.items() if key not in ("$schema", "$id", "$comment", "title")}
    if "oneOf" in plain and "anyOf" not in plain:
        plain["anyOf"] = plain.pop("oneOf")
    if "required" in plain:
        plain["required"] = [name for name in plain["required"] if name in plain.get("properties", ())]
    if "object" in listed(plain.get("type")):
        plain.setdefault("properties", {})
    return {"$ref": plain["$ref"]} if plain.keys() - {"description", "default"} == {"$ref"} else plain


def described(node: Json, keywords: list[str]) -> Json:
    """The node with these keywords moved into its description, where the model can still read them."""
    if not keywords:
        return node
    rules = f"It must also satisfy: {as_json({key: node[key] for key in keywords})}"
    description = f"{node['description']}\n{rules}" if node.get("description") else rules
    return {key: value for key, value in node.items() if key not in keywords} | {"description": description}


def _object_root(root: Json) -> Json:
    """Providers want an object with properties at the root, so the properties of its branches are gathered there."""
    choices: dict[str, dict[str, Json]] = {}
    for node in alternatives(root, root, set()):
        for name, child in named(node, "properties").items():
            if node is root or name not in named(root, "properties"):
                choices.setdefault(name, {})[as_json(child)] = child
    properties = {
        name: next(iter(found.values())) if len(found) == 1 else {"anyOf": list(found.values())}
        for name, found in choices.items()
    }
    plain = described(root, [key for key in root if key in _NOT_AT_ROOT]) | {
        "type": "object",
        "properties": properties,
    }
    if required := _always_required(root, root, frozenset()):
        plain["required"] = required
    plain.pop("$ref", None)
    for node in subschemas(plain):
        # A reference into one of the root's branches has lost its target. An outside one never had any.
        if "$ref" in node and target(node, plain) is None:
            del node["$ref"]
    return plain


def _always_required(schema: Any, root: Json, path: frozenset[int]) -> list[str]:
    """The names that are required whichever branch is taken."""
    if not isinstance(schema, dict) or id(schema) in path:
        return []
    path |= {id(schema)}
    names = _required(schema)
    for part in (target(schema, root), *schema.get("allOf", ())):
        names += _always_required(part, root, path)
    for key in _UNIONS:
        if branches := [_always_required(branch, root, path) for branch in schema.get(key, ())]:
            names += [name for name in branches[0] if all(name in branch for branch in branches)]
    return list(dict.fromkeys(names))
