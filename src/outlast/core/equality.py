"""Comparing arguments by value."""

import hashlib
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

_encode = msgspec.json.Encoder(order="sorted").encode


@dataclass(frozen=True)
class _Unhashable:
    value: Any

    def __hash__(self) -> int:
        return 0


def frozen(value: Any) -> Hashable:
    """A dictionary key that is equal for equal values."""
    if isinstance(value, dict):
        return frozenset((key, frozen(item)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return tuple(map(frozen, value))
    try:
        hash(value)
    except TypeError:
        return _Unhashable(value)
    hashable: Hashable = value
    return hashable


def fingerprint(data: Any) -> str:
    """The same for equal JSON data, in every process and release. Journals and the ledger hold these."""
    text = _encode(data)
    if text.find(b".0") >= 0:
        text = _encode(_with_integers(data))
    return hashlib.blake2b(text, digest_size=10).hexdigest()


def _with_integers(data: Any) -> Any:
    if isinstance(data, dict):
        return {key: _with_integers(item) for key, item in data.items()}
    if isinstance(data, list | tuple):
        return list(map(_with_integers, data))
    return int(data) if isinstance(data, float) and data.is_integer() else data


def identity_fingerprint(names: Iterable[str], arguments: Mapping[str, Any]) -> str:
    """It takes 7 for "7" and ignores case, since a framework's tool is compared before that framework validates it."""
    return fingerprint({name: _loosely(arguments.get(name)) for name in names})


def _loosely(data: Any) -> Any:
    if isinstance(data, dict):
        return {key: _loosely(item) for key, item in data.items()}
    if isinstance(data, list | tuple):
        return list(map(_loosely, data))
    return None if data is None else str(_with_integers(data)).strip().casefold()
