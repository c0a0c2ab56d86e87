"""JSON Schemas and validation from type hints. pydantic is slow to import, so nothing imports this module early."""

import functools
import inspect
import re
import typing
import weakref
from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from inspect import Parameter
from typing import Annotated, Any

import msgspec
import pydantic
from pydantic.json_schema import GenerateJsonSchema

from outlast.core.text import as_json, clip, describe, scrub
from outlast.errors import UsageError
from outlast.toolsets.annotations import Names, declared_parameters, portable
from outlast.toolsets.docstrings import split_docstring
from outlast.toolsets.json_forms import MASK, Altered, ValueEncoder, check_arrival, is_plain
from outlast.toolsets.json_text import decode_json_text
from outlast.toolsets.values import asks_for_secret, is_flat

_ABSENT: Any = object()
"""The default of a key that `**options: Unpack[...]` does not require. It is never passed to the function."""


class _Plain(GenerateJsonSchema):
    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # noqa: RUF012

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def json_or_python_schema(self, schema: Any) -> dict[str, Any]:
        """pydantic marks a `SecretStr` as `writeOnly`, but not a `Secret[T]`."""
        serializer = getattr(schema.get("serialization", {}).get("function"), "__name__", "")
        return super().json_or_python_schema(schema) | (
            {"writeOnly": True} if serializer == "_serialize_secret" else {}
        )


class Shape:
    """A type: its schema, and the way from JSON to its values and back."""

    def __init__(self, hint: Any, what: str, names: Names | None = None) -> None:
        self._hint = hint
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

    def dump(self, value: Any) -> Any:
        return ValueEncoder()(
            self._adapter.dump_python(value, mode="json", by_alias=True, round_trip=True, warnings=False)
        )

    def result_data(self, value: Any) -> Any:
        """The JSON data from which `read` gives this value."""
        if type(value) is self._hint and is_flat(value if self._hint is dict else {"": value}):
            return value

        def check(data: Any) -> None:
            check_arrival(value, self.parse(as_json(data)), exact=True, as_data=True)

        return _first_that_arrives(value, (ValueEncoder(aliases=True), ValueEncoder(), self.dump), check)

    def read(self, data: Any) -> Any:
        """Text that does not fit is read as JSON, as that is how a person types a dict or a number."""
        try:
            value = self.parse(text := as_json(data))
        except ValueError as error:
            with suppress(ValueError):
                if isinstance(data, str):
                    return self.read(msgspec.json.decode(data))
            raise error from None
        if MASK in text:
            check_arrival(data, value)  # A mask must not pass for the secret.
        return value


def _first_that_arrives(value: Any, encoders: tuple[Callable[[Any], Any], ...], check: Callable[[Any], None]) -> Any:
    """The plain form suits most types. Some read only what their own serializer writes, as `Base64Bytes` does."""
    problems = []
    for encode in encoders:
        try:
            check(data := encode(value))
        except Exception as error:  # Validators and serializers are user code.
            problems.append(error)
        else:
            return data
    raise problems[0]


@functools.lru_cache(256)
def _class_shape(kind: type) -> Shape:
    return Shape(kind, kind.__name__)


for_schema = ValueEncoder(aliases=True, model=lambda model: _class_shape(type(model)).result_data(model))
"""Makes the data that a type reads, without knowing the type. Only a model says how it is to be read."""

_returned: weakref.WeakKeyDictionary[Any, Shape | None] = weakref.WeakKeyDictionary()


def return_shape(function: Callable[..., Any]) -> Shape | None:
    """None if the function declares no return type, or one that JSON cannot express."""
    *_, declared = layers_of(function)
    if not inspect.isfunction(declared):
        return None
    if declared not in _returned:
        shape = None
        with suppress(Exception):  # Any annotation is allowed there.
            names = Names(declared)
            hint = names.resolve(declared.__annotations__["return"])
            if hint not in (Any, object, type(None)):
                common = hint in (str, int, float, bool, dict, list)
                shape = _class_shape(hint) if common else Shape(hint, "the result", names)
        _returned[declared] = shape
    return _returned[declared]


class Signature:
    """What a function's hints and docstring say."""

    def __init__(self, function: Callable[..., Any], name: str, *hidden_types: type) -> None:
        self.hidden: dict[str, type] = {}
        """The parameters that Outlast fills in, each with which of `hidden_types` it has."""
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
                if kind := next((t for t in hidden_types if _is_context(parameter.annotation, t, names)), None):
                    self.hidden[parameter.name] = kind
                elif hint := _field_type(parameter, described.get(parameter.name), names, typed_dicts):
                    self._names[parameter.name] = field = f"p{len(fields)}"
                    fields[field] = hint if parameter.default is parameter.empty else (hint, parameter.default)
            model = pydantic.create_model(name, __config__=pydantic.ConfigDict(extra="forbid"), **fields)
        except Exception as error:
            raise _no_schema(f"the tool {name}", error) from error
        self._model, self.context_parameters = model, list(self.hidden)
        self._shape = Shape(model, f"the tool {name}", names)
        self.schema = {key: value for key, value in self._shape.schema.items() if key != "title"}

    def validate(self, arguments: dict[str, Any]) -> dict[str, Any]:
        # The arguments go through JSON, so that a tool gets objects of its own and cannot change the history.
        try:
            parsed = self._shape.parse(as_json(arguments))
        except ValueError:
            parsed = self._shape.parse(as_json(decode_json_text(arguments, self.schema)))
        return {name: value for name, field in self._names.items() if (value := getattr(parsed, field)) is not _ABSENT}

    @functools.cached_property
    def _takes_secret(self) -> bool:
        return asks_for_secret(self.schema)

    def arguments_data(self, arguments: dict[str, Any], kept: Container[str] = ()) -> Any:
        """The JSON data from which `validate` gives these arguments.

        Those named in `kept` are in the journal already. Invalid JSON data passes, for its call to be refused.
        """
        if is_flat(arguments) and not self._takes_secret:
            return arguments

        def check(data: dict[str, Any]) -> None:
            check_arrival({name: arguments[name] for name in arguments if name not in kept}, self.validate(data))

        def dump(_: Any) -> Any:
            dumped = self._shape.dump(self._model.model_construct(**arguments))
            return {name: value if is_plain(value) else dumped[name] for name, value in arguments.items()}

        encoders = ValueEncoder(aliases=True, omits_defaults=True), ValueEncoder(omits_defaults=True), dump
        try:
            return _first_that_arrives(arguments, encoders, check)
        except Exception as error:
            if isinstance(error, Altered) or not is_plain(arguments):
                raise
        return encoders[0](arguments)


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
