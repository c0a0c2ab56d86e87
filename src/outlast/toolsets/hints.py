"""JSON Schemas and validation from type hints. pydantic is slow to import, so nothing imports this module early."""

import base64
import dataclasses
import enum
import functools
import inspect
import math
import re
import typing
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Set
from inspect import Parameter
from typing import Annotated, Any

import pydantic
import pydantic_core
from pydantic.json_schema import GenerateJsonSchema

from outlast.core.text import as_json, clip, describe, scrub
from outlast.errors import UsageError
from outlast.toolsets.annotations import Names, declared_parameters, portable
from outlast.toolsets.docstrings import split_docstring
from outlast.toolsets.json_text import decode_json_text

_ABSENT: Any = object()
"""The default of a key that `**options: Unpack[...]` does not require. It is never passed to the function."""


class _Plain(GenerateJsonSchema):
    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # noqa: RUF012

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


class Shape:
    """A type: its schema, and a parser of JSON text into it."""

    def __init__(self, hint: Any, what: str, names: Names | None = None) -> None:
        try:
            self._adapter = _adapter(portable(hint, {}), names or Names(hint))
            self.schema = self._adapter.json_schema(schema_generator=_Plain)
        except Exception as error:
            raise _no_schema(what, error) from error

    def parse(self, text: str) -> Any:
        try:
            return self._adapter.validate_json(text)
        except pydantic.ValidationError as error:
            problems = (f"{'.'.join(map(str, e['loc'])) or 'value'}: {e['msg']}" for e in error.errors()[:20])
            raise ValueError(clip("; ".join(problems), 2_000)) from None


class Signature:
    """What a function's hints and docstring say."""

    def __init__(self, function: Callable[..., Any], name: str, context_type: type) -> None:
        self.context_parameters: list[str] = []
        self._names: dict[str, str] = {}
        fields: dict[str, Any] = {}
        typed_dicts: dict[type, Any] = {}
        try:
            layers = list(layers_of(function))
            names, declared = Names(layers[-1]), declared_parameters(layers[-1])
            unbound = list(_unbound(declared, layers, names))
            self.bound: dict[str, Any] = {}
            """The keywords that a `functools.partial` has set."""
            for layer in layers:
                self.bound = (layer.keywords if isinstance(layer, functools.partial) else {}) | self.bound
            description, described = split_docstring(_docstring(layers), {p.name for p in (*declared, *unbound)})
            self.description: str = scrub(description)
            for parameter in unbound:
                if _is_context(parameter.annotation, context_type, names):
                    self.context_parameters.append(parameter.name)
                elif hint := _field_type(parameter, described.get(parameter.name), names, typed_dicts):
                    self._names[parameter.name] = field = f"p{len(fields)}"
                    fields[field] = hint if parameter.default is parameter.empty else (hint, parameter.default)
            model = pydantic.create_model(name, __config__=pydantic.ConfigDict(extra="forbid"), **fields)
        except Exception as error:
            raise _no_schema(f"the tool {name}", error) from error
        self._shape = Shape(model, f"the tool {name}", names)
        self.schema = {key: value for key, value in self._shape.schema.items() if key != "title"}

    def validate(self, arguments: dict[str, Any]) -> dict[str, Any]:
        # The arguments go through JSON, so that a tool gets objects of its own and cannot change the history.
        try:
            parsed = self._shape.parse(as_json(arguments))
        except ValueError:
            parsed = self._shape.parse(as_json(decode_json_text(arguments, self.schema)))
        return {name: value for name, field in self._names.items() if (value := getattr(parsed, field)) is not _ABSENT}


def layers_of(function: Any) -> Iterator[Any]:
    """The callable, then what it wraps, and so on down to the function that declares the parameters."""
    while True:
        yield function
        if isinstance(function, functools.partial):
            function = function.func
        elif inspect.ismethod(function):
            function = function.__func__
        elif hasattr(function, "__signature__") or inspect.isclass(function):
            return
        elif hasattr(function, "__wrapped__"):
            function = function.__wrapped__
        elif inspect.isfunction(type(function).__call__):
            function = function.__call__
        else:
            return


def _docstring(layers: list[Any]) -> str:
    boilerplate = inspect.getdoc(functools.partial)
    return next((text for text in map(inspect.getdoc, layers) if text and text != boilerplate), "")


def _unbound(declared: list[Parameter], layers: list[Any], names: Names) -> Iterator[Parameter]:
    """The parameters that are left to fill. What a partial has bound is not the model's to see or to set."""
    partials = [layer for layer in layers if isinstance(layer, functools.partial)]
    keywords = {keyword for partial in partials for keyword in partial.keywords}
    positions = sum(len(partial.args) for partial in partials) + sum(map(inspect.ismethod, layers))
    left = [p for at, p in enumerate(declared) if at >= positions or p.kind > p.POSITIONAL_OR_KEYWORD]
    named = [p for p in left if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    for parameter in left:
        if parameter.name == "self":
            raise TypeError("it is an unbound method; pass tool(instance.method)")
        if parameter.kind is Parameter.VAR_KEYWORD and re.match(r"\*|(\w+\.)?Unpack\[", str(parameter.annotation)):
            [options] = typing.get_args(names.resolve(parameter.annotation))
            named += _keys_as_parameters(options)
        elif parameter.kind is Parameter.POSITIONAL_ONLY or not named:
            raise TypeError(f"a model can only pass arguments by name, which rules out {parameter.name!r}")
    return (parameter for parameter in named if parameter.name not in keywords)


def _keys_as_parameters(options: Any) -> Iterator[Parameter]:
    for key, hint in typing.get_type_hints(portable(options, {}), include_extras=True).items():
        marker = typing.get_origin(hint)
        required = marker is typing.Required or (marker is not typing.NotRequired and key in options.__required_keys__)
        [hint] = typing.get_args(hint) if marker in (typing.Required, typing.NotRequired) else [hint]
        yield Parameter(key, Parameter.KEYWORD_ONLY, default=Parameter.empty if required else _ABSENT, annotation=hint)


def _is_context(hint: Any, context_type: type, names: Names) -> bool:
    if isinstance(hint, str | typing.ForwardRef):
        text = hint if isinstance(hint, str) else hint.__forward_arg__
        # The type of `deps` may be one that cannot be imported here, so the name alone decides.
        if re.match(rf"""["']?((\w+\.)?(Optional|Annotated)\[|None \| )?(\w+\.)*{context_type.__name__}\[""", text):
            return True
        hint = names.resolve(text)
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Literal, Annotated):
        arguments = arguments[:1] if origin is Annotated else ()
    return (origin or hint) is context_type or any(_is_context(part, context_type, names) for part in arguments)


def _field_type(parameter: Parameter, description: str | None, names: Names, typed_dicts: dict[type, Any]) -> Any:
    """The parameter's type for pydantic, or None if it has a default and JSON cannot express it, as with a client."""
    hint = Any if parameter.annotation is parameter.empty else names.resolve(parameter.annotation)
    hint = portable(hint, typed_dicts)
    if parameter.default is not parameter.empty:
        try:
            _adapter(hint, names).json_schema(schema_generator=_Plain)
        except (pydantic.PydanticSchemaGenerationError, pydantic.PydanticInvalidForJsonSchema):
            return None
    notes = (getattr(note, "documentation", note) for note in getattr(hint, "__metadata__", ()))
    description = description or next((note for note in notes if isinstance(note, str)), None)
    described: dict[str, Any] = {"description": description} if description else {}
    # The name is an alias, since pydantic keeps names such as `schema` and `_x` for itself.
    return Annotated[hint, pydantic.Field(alias=parameter.name, **described)]


def _adapter(hint: Any, names: Names) -> pydantic.TypeAdapter[Any]:
    adapter: pydantic.TypeAdapter[Any] = pydantic.TypeAdapter(hint)
    # The fields of a class in the hint may also use names that only a type checker sees.
    names.supply(lambda: adapter.rebuild(_types_namespace=names.found))
    return adapter


def _no_schema(what: str, error: Exception) -> UsageError:
    return UsageError(f"Cannot make a schema for {what}: {clip(describe(error).splitlines()[0], 300)}")


def to_json(value: Any) -> str:
    return as_json(pydantic_core.to_jsonable_python(value))


def jsonable(value: Any) -> Any:
    """Validated arguments as JSON data that is the same in every process, for the record of an approval.

    It never raises. Keys and sets are sorted, secrets stay masked, and what JSON cannot express is given by its type.
    """
    return _jsonable(value, ())


def _jsonable(value: Any, around: tuple[int, ...]) -> Any:
    def inner(part: Any) -> Any:
        return _jsonable(part, (*around, id(value)))

    def key(part: Any) -> str:
        return text if isinstance(text := inner(part), str) else as_json(text)

    try:
        match value:
            case _ if id(value) in around or len(around) > 64 or isinstance(value, Iterator):
                pass  # A cycle has no end, and reading an iterator would use it up.
            case enum.Enum():
                return inner(value.value)
            case str():
                return str.__str__(scrub(value))
            case float() if not math.isfinite(value):
                return str(value)
            case bytes() | bytearray():
                return base64.b64encode(value).decode()
            case Mapping():
                return dict(sorted(((key(name), inner(item)) for name, item in value.items()), key=as_json))
            case Set():
                return sorted(map(inner, value), key=as_json)
            case list() | tuple() | deque():
                return [inner(item) for item in value]
            case pydantic.RootModel():
                return inner(value.root)
            case pydantic.BaseModel():
                return inner(dict(iter(value)))
            case _ if dataclasses.is_dataclass(value):
                return inner({field.name: getattr(value, field.name) for field in dataclasses.fields(value)})
            case _:
                return pydantic_core.to_jsonable_python(value)
    except Exception:  # Any method of a user's class may raise.
        pass
    return f"<{type(value).__qualname__}>"
