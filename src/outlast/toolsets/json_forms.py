"""Python values as JSON data: for a journal, which must give them back, and for a reader, who must be told something.

pydantic is slow to import, so nothing imports this module early.
"""

import base64
import dataclasses
import enum
import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Set
from datetime import datetime
from decimal import Decimal
from typing import Any

import pydantic
import pydantic_core

from outlast.core.text import as_json, clip, scrub

MASK = "**********"
"""How pydantic shows a secret."""
Path = tuple[Any, ...]

_SECRETS = (pydantic.SecretStr, pydantic.SecretBytes, pydantic.Secret)
_SCALARS = (str, int, float, bool, type(None))
_SEQUENCES = (list, tuple, deque)
_DEEPEST = 64
_ANY: pydantic.TypeAdapter[Any] = pydantic.TypeAdapter(Any)


class Altered(ValueError):
    """A part of a value would not come back from JSON as it is."""

    def __init__(self, path: Path, why: str) -> None:
        super().__init__(f"{clip(scrub('.'.join(map(str, path))), 200) or 'it'} {why}")


def _secret(path: Path) -> Altered:
    return Altered(path, "is a secret, and a secret is never stored. Keep it in `deps`")


def _kind(value: Any) -> str:
    return type(value).__qualname__


def _fields(value: Any, aliases: bool = False) -> dict[str, Any] | None:
    """Those of a model or a dataclass. With `aliases`, each has the name under which its class reads it."""
    if isinstance(value, pydantic.BaseModel):
        fields = dict(iter(value))
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    else:
        return None
    declared = getattr(type(value), "__pydantic_fields__", {}) if aliases else {}
    return {_alias(declared.get(name)) or name: item for name, item in fields.items()}


def _alias(field: Any) -> str | None:
    alias = field and field.validation_alias
    return next((each for each in getattr(alias, "choices", [alias]) if isinstance(each, str)), None)


@dataclasses.dataclass(frozen=True)
class ValueEncoder:
    """Makes JSON data that is the same in every process. It raises `Altered` for a part that JSON cannot hold."""

    aliases: bool = False
    omits_defaults: bool = False
    """Whether to leave out the fields that a model was not given, so that `exclude_unset` still works afterwards."""
    for_reading: bool = False
    """Whether to describe such a part, and not to raise."""
    typed: bool = True
    """Whether a type will read the data. Without one, bytes and infinity could not be told from text."""
    model: Callable[[pydantic.BaseModel], Any] | None = None
    """Encodes each model."""

    def __call__(self, value: Any, path: Path = (), around: tuple[int, ...] = ()) -> Any:
        if value is None or type(value) in (int, bool) or (type(value) is str and value.isascii()):
            return value
        try:
            return self._encoded(value, path, around)
        except Exception as error:  # Any method of a user's class may raise.
            if self.for_reading:
                return _description(value)
            if isinstance(error, Altered):
                raise
            raise Altered(path, f"is of type {_kind(value)}, which has no JSON form") from error

    def _encoded(self, value: Any, path: Path, around: tuple[int, ...]) -> Any:
        def inner(part: Any, *at: Any) -> Any:
            return self(part, (*path, *at), (*around, id(value)))

        match value:
            case enum.Enum():
                return inner(value.value)
            case str():
                if not self.for_reading and scrub(value) != value:
                    raise Altered(path, "is not valid Unicode")
                return str.__str__(scrub(value))
            case float() if not math.isfinite(value):
                if not self.typed:
                    raise Altered(path, f"is {value}, which needs the declared type `float`")
                return str(value)
            case bytes() | bytearray():
                if not self.typed:
                    raise Altered(path, "is bytes, which need a declared type")
                try:
                    return value.decode()
                except UnicodeDecodeError:
                    raise Altered(path, "is binary data, which needs the declared type `Base64Bytes`") from None
            case _ if isinstance(value, _SECRETS):
                raise _secret(path)
            case _ if id(value) in around or len(around) > _DEEPEST:
                raise Altered(path, f"contains itself, or is nested more than {_DEEPEST} deep")
            case Iterator():
                raise Altered(path, "is an iterator, which can be read only once")
            case Mapping():
                data = {_key(inner(name)): inner(item, name) for name, item in value.items()}
                if len(data) < len(value) and not self.for_reading:
                    raise Altered(path, "has two keys that are the same in JSON")
                return data
            case Set():
                return sorted(map(inner, value), key=as_json)
            case _ if isinstance(value, _SEQUENCES):
                return [inner(item, at) for at, item in enumerate(value)]
            case pydantic.BaseModel() if self.model:
                return self.model(value)
            case pydantic.RootModel():
                return inner(value.root)
        if (fields := _fields(value, self.aliases)) is None:
            return pydantic_core.to_jsonable_python(value)
        if self.omits_defaults and isinstance(value, pydantic.BaseModel):
            for name, field in type(value).__pydantic_fields__.items():
                if name not in value.model_fields_set and getattr(value, name) is field.default:
                    del fields[(self.aliases and _alias(field)) or name]
        return inner(fields)


def _key(data: Any) -> str:
    return data if isinstance(data, str) else as_json(data)


def _description(value: Any) -> str:
    if isinstance(value, bytes | bytearray):
        return f"<binary, in base64: {base64.b64encode(value).decode()}>"
    return MASK if isinstance(value, _SECRETS) else f"<{_kind(value)}>"


untyped = ValueEncoder(typed=False)
"""For a receiver that declares no type, and so gets the data itself."""
shown = ValueEncoder(aliases=True, for_reading=True)
"""For a person or a hook. It never raises: a secret is masked, and what JSON cannot hold is described in `<...>`."""


def check_arrival(given: Any, got: Any, path: Path = (), *, exact: bool = False, as_data: bool = False) -> None:
    """Raise `Altered` unless `got`, which a type has read from the JSON of `given`, is that value.

    Unless `exact`, the type may convert plain data as it does a model's, such as "5" to 5, or a dict to a class.
    With `as_data`, a part that the type leaves open may arrive in its JSON form.
    """

    def inner(given: Any, got: Any, at: Any, exact: bool = exact) -> None:
        check_arrival(given, got, (*path, at), exact=exact, as_data=as_data)

    if isinstance(given, _SECRETS) or isinstance(got, _SECRETS):
        raise _secret(path)
    if type(given) in _SCALARS and (type(given) is not float or math.isfinite(given)):
        if not exact or given == got:
            return None
    elif (fields := _fields(given)) is not None and type(got) is type(given):
        arrived = _fields(got) or {}
        for name, item in fields.items():
            inner(item, arrived.get(name), name, exact=True)
        if getattr(given, "__pydantic_private__", None) != getattr(got, "__pydantic_private__", None):
            raise Altered(path, "has private attributes, which are not stored")
        return None
    elif isinstance(got, pydantic.RootModel) and not exact and type(given) in (dict, list, tuple):
        return check_arrival(given, got.root, path, as_data=as_data)
    elif isinstance(given, Mapping):
        parts = got if isinstance(got, Mapping) else None if exact else _fields(got, aliases=True)
        if parts is not None:
            by_text = {_key(shown(name)): name for name in parts}
            for name, item in given.items():
                if name in parts or _key(shown(name)) in by_text:
                    key = name if name in parts else by_text[_key(shown(name))]
                    if key != name and not (as_data or (isinstance(name, str) and not exact)):
                        raise Altered((*path, name), f"is a key that would arrive as {_kind(key)}")
                    inner(item, parts[key], name)
                elif exact or item != untyped(item, (*path, name)):
                    raise Altered((*path, name), "would be lost")
            return None
    elif isinstance(given, _SEQUENCES) and isinstance(got, _SEQUENCES) and len(given) == len(got):
        for at, (item, arrived) in enumerate(zip(given, got, strict=True)):
            inner(item, arrived, at)
        return None
    elif given == got or _prints_alike(given, got):
        return None
    if (as_data and got == untyped(given, path)) or (not exact and is_plain(given)):
        return None
    if type(got) is type(given):
        raise Altered(path, "would arrive changed")
    raise Altered(path, f"is of type {_kind(given)}, and would arrive as {_kind(got)}. Declare its type")


def _prints_alike(given: Any, got: Any) -> bool:
    """NaN equals nothing. Nor does a time in a zone's repeated hour equal itself with a fixed offset."""
    return (
        isinstance(given, float | complex | Decimal | datetime) and type(got) is type(given) and str(got) == str(given)
    )


def is_plain(value: Any) -> bool:
    """Whether it is JSON data already."""
    if type(value) is dict:
        return all(type(key) is str and is_plain(item) for key, item in value.items())
    if type(value) in (list, tuple):
        return all(map(is_plain, value))
    return type(value) in _SCALARS and (type(value) is not float or math.isfinite(value))


def to_json(value: Any) -> str:
    """A result as a model reads it. A class's own serializers apply, and a part that has no JSON form is described."""
    try:
        text = as_json(data := pydantic_core.to_jsonable_python(value))
    except (ValueError, TypeError):
        if not isinstance(value, (Mapping, bytes, bytearray, *_SEQUENCES)) and _fields(value) is None:
            raise
        return as_json(_part_by_part(value, ()))
    return as_json(_with_infinities(data, value)) if "null" in text else text


def _part_by_part(value: Any, around: tuple[int, ...]) -> Any:
    def inner(part: Any) -> Any:
        try:
            return _with_infinities(pydantic_core.to_jsonable_python(part), part)
        except (ValueError, TypeError):
            return _part_by_part(part, (*around, id(value)))

    if id(value) in around or len(around) > _DEEPEST:
        return _description(value)
    if isinstance(value, Mapping):
        return {_key(shown(name)): inner(item) for name, item in value.items()}
    if isinstance(value, (Set, *_SEQUENCES)):
        return list(map(inner, value))
    if (fields := _fields(value)) is None or isinstance(value, pydantic.RootModel):
        return inner(value.root) if fields else _description(value)
    data: dict[str, Any] = {}
    for name, item in fields.items():
        try:
            data |= _with_infinities(pydantic_core.to_jsonable_python(value, include={name}), value, include={name})
        except (ValueError, TypeError):
            data[name] = inner(item)
    return data


def _with_infinities(data: Any, value: Any, include: set[str] | None = None) -> Any:
    """The JSON data of a value, with "inf" or "nan" where it would say null."""

    def mended(data: Any, exact: Any) -> Any:
        if isinstance(exact, float) and not math.isfinite(exact) and not isinstance(data, str):
            return str(exact)
        if isinstance(data, dict) and isinstance(exact, dict) and len(data) == len(exact):
            return dict(zip(data, map(mended, data.values(), exact.values()), strict=True))
        if isinstance(data, list) and isinstance(exact, (Set, *_SEQUENCES)) and len(data) == len(exact):
            return list(map(mended, data, exact))
        return data

    try:
        return mended(data, _ANY.dump_python(value, include=include, warnings=False))
    except (ValueError, TypeError):  # A set of models has no such form.
        return mended(data, data)
