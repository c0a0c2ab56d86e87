"""JSON Schemas and validation from type hints. pydantic is slow to import, so nothing imports this module early."""

import inspect
import operator
import types
import typing
from collections.abc import Callable
from functools import reduce
from typing import Annotated, Any

import docstring_parser
import pydantic
import pydantic_core
import typing_extensions
from pydantic.json_schema import GenerateJsonSchema

from outlast.core.text import as_json, clip, describe, scrub
from outlast.errors import UsageError


class _Untitled(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


class Shape:
    """A type: its schema, and a parser of JSON text into it."""

    def __init__(self, hint: Any, what: str) -> None:
        try:
            self._adapter: pydantic.TypeAdapter[Any] = pydantic.TypeAdapter(_portable(hint))
            self.schema = self._adapter.json_schema(schema_generator=_Untitled)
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
        documented = getattr(function, "func", function)
        doc = docstring_parser.parse(inspect.getdoc(documented) or "")
        described = {param.arg_name: param.description for param in doc.params}
        self.description = scrub((doc.description or "").strip())
        self.context_parameters: list[str] = []
        self._names: dict[str, str] = {}
        fields: dict[str, Any] = {}
        try:
            for parameter in inspect.signature(function, eval_str=True).parameters.values():
                hint = Any if parameter.annotation is parameter.empty else parameter.annotation
                if any((typing.get_origin(part) or part) is context_type for part in (hint, *typing.get_args(hint))):
                    self.context_parameters.append(parameter.name)
                elif parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                    raise TypeError(f"a model can only pass arguments by name, which rules out {parameter.name!r}")
                elif parameter.name == "self":
                    raise TypeError("it is an unbound method; pass tool(instance.method)")
                else:
                    # Under an alias, since pydantic keeps names such as `schema` and `_x` for itself.
                    notes: dict[str, Any] = {"description": text} if (text := described.get(parameter.name)) else {}
                    hint = Annotated[_portable(hint), pydantic.Field(alias=parameter.name, **notes)]
                    self._names[parameter.name] = field = f"p{len(fields)}"
                    fields[field] = (hint, ... if parameter.default is parameter.empty else parameter.default)
            model = pydantic.create_model(name, __config__=pydantic.ConfigDict(extra="forbid"), **fields)
        except Exception as error:
            raise _no_schema(f"the tool {name}", error) from error
        self._shape = Shape(model, f"the tool {name}")
        self.schema = {key: value for key, value in self._shape.schema.items() if key != "title"}

    def validate(self, arguments: dict[str, Any]) -> dict[str, Any]:
        # Through JSON, so that a tool gets objects of its own and cannot change the history.
        parsed = self._shape.parse(as_json(arguments))
        return {name: getattr(parsed, field) for name, field in self._names.items()}


def to_json(value: Any) -> str:
    return as_json(pydantic_core.to_jsonable_python(value))


def _no_schema(what: str, error: Exception) -> UsageError:
    return UsageError(f"Cannot make a schema for {what}: {clip(describe(error).splitlines()[0], 300)}")


def _portable(hint: Any) -> Any:
    """The hint with each `typing.TypedDict` rebuilt, as pydantic refuses those before Python 3.12."""
    if typing.is_typeddict(hint):
        hints = typing.get_type_hints(hint, include_extras=True)
        fields = {name: _portable(field) for name, field in hints.items()}
        for name in hint.__optional_keys__:
            if typing.get_origin(fields[name]) not in (typing.Required, typing.NotRequired):
                fields[name] = typing.NotRequired[fields[name]]
        rebuilt = typing.cast(Any, typing_extensions.TypedDict)(hint.__name__, fields)
        rebuilt.__doc__ = hint.__doc__
        return rebuilt
    origin, old = typing.get_origin(hint), typing.get_args(hint)
    new = tuple(map(_portable, old))
    if all(map(operator.is_, old, new)):
        return hint
    return reduce(operator.or_, new) if origin is types.UnionType else origin[new if len(new) > 1 else new[0]]
