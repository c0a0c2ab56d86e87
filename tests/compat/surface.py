"""Prints, as JSON, what the importable Outlast offers to a user's program and what it demands of one.

`offers` is a list of facts that a later version must keep. `demands` says, for each function, protocol, command and
route, what a caller must supply: a later version may add nothing there.
"""

import dataclasses
import dis
import importlib
import inspect
import json
import sys
from collections import defaultdict
from typing import Literal, get_args, get_origin, is_typeddict

import typer

from outlast import Agent
from outlast.cli import app as command_line
from outlast.server import create_app
from outlast.testing import ScriptedModel
from outlast.toolsets.tool import ToolOptions

MODULES = "events fleet handles history journal journal.postgres mcp messages models otel server testing"
PROTOCOL_METHODS = {"__init__", "__call__", "__aenter__", "__aexit__", "__enter__", "__exit__", "__add__", "__iter__"}

offers, demands = [], defaultdict(list)


def is_ours(thing):
    return getattr(thing, "__module__", "").partition(".")[0] == "outlast"


def describe_module(module):
    own = [
        name
        for name, thing in vars(module).items()
        if not name.startswith("_") and (name.isupper() or getattr(thing, "__module__", "") == module.__name__)
    ]
    for name in getattr(module, "__all__", own):
        describe(f"{module.__name__}.{name}", getattr(module, name))


def describe(name, thing):
    offers.append(f"{name} exists")
    if inspect.isclass(thing) and is_ours(thing):
        describe_class(name, thing)
    elif inspect.isfunction(thing) or inspect.ismethod(thing):
        describe_signature(name, thing)
        is_async = inspect.iscoroutinefunction(thing) or inspect.isasyncgenfunction(thing)
        offers.append(f"{name} is {'async' if is_async else 'not async'}")
    elif get_origin(thing) is Literal:
        offers.extend(f"{name} allows {value!r}" for value in get_args(thing))


def describe_signature(name, function):
    required = demands[name]
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            offers.append(f"{name} takes {parameter.kind.description} arguments")
            continue
        if parameter.kind != parameter.KEYWORD_ONLY:
            offers.append(f"{name} takes {parameter.name} in place {place}")
        if parameter.kind != parameter.POSITIONAL_ONLY:
            offers.append(f"{name} takes {parameter.name} by name")
        if parameter.default is parameter.empty:
            required.append(parameter.name)
        elif isinstance(parameter.default, str | int | float | None):
            offers.append(f"{name} has the default {parameter.name}={parameter.default!r}")


def describe_class(name, kind):
    if is_typeddict(kind):
        offers.extend(f"{name} has the key {key}" for key in kind.__annotations__)
        return
    if issubclass(kind, BaseException):
        offers.extend(f"{name} is a {base.__name__}" for base in kind.__mro__)
    if dataclasses.is_dataclass(kind):
        offers.extend(f"{name} has {field.name} as field {n}" for n, field in enumerate(dataclasses.fields(kind)))
    if hasattr(kind, "__struct_fields__"):
        describe_signature(name, kind)
    members = {member for base in filter(is_ours, kind.__mro__) for member in vars(base)}
    members = sorted(member for member in members if not member.startswith("_") or member in PROTOCOL_METHODS)
    is_protocol = getattr(kind, "_is_protocol", False)
    demands[f"a class that implements {name}"] += members if is_protocol else getattr(kind, "__abstractmethods__", ())
    for member in members:
        describe(f"{name}.{member}", getattr(kind, member))
        if is_protocol or member in getattr(kind, "__abstractmethods__", ()):
            # Outlast calls these, so even an optional parameter would be one that users' methods lack.
            demands[f"an implementation of {name}.{member}"] += inspect.signature(getattr(kind, member)).parameters
    offers.extend(f"{name}.{attribute} exists" for attribute in attributes_set_by_constructors(kind))


def attributes_set_by_constructors(kind):
    constructors = [vars(base).get("__init__") for base in filter(is_ours, kind.__mro__)]
    steps = [step for function in filter(inspect.isfunction, constructors) for step in dis.get_instructions(function)]
    return {step.argval for step in steps if step.opname == "STORE_ATTR" and not step.argval.startswith("_")}


def describe_command(name, command):
    offers.append(f"`{name}` exists")
    required = demands[f"`{name}`"]
    arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
    for parameter in command.params:
        is_argument = parameter in arguments
        labels = (
            [f"argument {arguments.index(parameter)}"] if is_argument else parameter.opts + parameter.secondary_opts
        )
        required += labels[:1] if parameter.required else []
        facts = ["is a flag" if getattr(parameter, "is_flag", False) else "takes a value"]
        facts += ["repeats"] if parameter.multiple or parameter.nargs == -1 else []
        facts += [f"reads ${parameter.envvar}"] if parameter.envvar else []
        facts += [f"defaults to {parameter.default!r}"] if isinstance(parameter.default, str | int | float) else []
        offers.extend(f"`{name}`: {label} {fact}" for label in labels for fact in facts)
    for word, subcommand in getattr(command, "commands", {}).items():
        describe_command(f"{name} {word}", subcommand)


def describe_routes(app):
    describe_paths(app.routes)
    document = app.openapi()
    schemas = document["components"]["schemas"]
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            name = f"{method.upper()} {path}"
            required = demands[name]
            for parameter in operation.get("parameters", []):
                describe_schema(f"{name} {parameter['in']} {parameter['name']}", parameter["schema"], schemas, True)
                required += [parameter["name"]] if parameter["required"] else []
            body = operation.get("requestBody", {})
            required += ["a body"] if body.get("required") else []
            for media_type, content in body.get("content", {}).items():
                describe_schema(f"{name} {media_type} body", content["schema"], schemas, True)
            for status, response in operation["responses"].items():
                for media_type, content in response.get("content", {}).items():
                    describe_schema(f"{name} {status} {media_type}", content.get("schema", {}), schemas, False)


def describe_paths(routes):
    """Every route, with the pages that the OpenAPI document leaves out."""
    for route in routes:
        if included := getattr(route, "original_router", None):
            describe_paths(included.routes)
        else:
            offers.extend(f"{method} {route.path} is served" for method in getattr(route, "methods", ["GET"]))


def describe_schema(name, schema, schemas, is_input, within=()):
    if reference := schema.get("$ref"):
        if reference not in within:
            describe_schema(name, schemas[reference.rpartition("/")[2]], schemas, is_input, (*within, reference))
        return
    offers.append(f"{name} exists")
    offers.extend([f"{name} may be a {schema['type']}"] if "type" in schema else [])
    offers.extend(f"{name} may be {value!r}" for value in schema.get("enum", []))
    if is_input:
        demands[name] += schema.get("required", [])
    for option in schema.get("anyOf", []) + schema.get("oneOf", []):
        describe_schema(name, option, schemas, is_input, within)
    if "items" in schema:
        describe_schema(f"{name}[]", schema["items"], schemas, is_input, within)
    for field, inner in schema.get("properties", {}).items():
        describe_schema(f"{name}.{field}", inner, schemas, is_input, within)


if __name__ == "__main__":
    for module in ["outlast", *(f"outlast.{name}" for name in MODULES.split())]:
        describe_module(importlib.import_module(module))
    describe_class("the options of @tool", ToolOptions)
    describe_command("outlast", typer.main.get_command(command_line))
    describe_routes(create_app(Agent(ScriptedModel([])), store=sys.argv[1], token="unused"))
    json.dump({"offers": offers, "demands": demands}, sys.stdout)
