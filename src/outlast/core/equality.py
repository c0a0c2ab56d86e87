"""Comparing arguments by value."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any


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
