"""Folded state as bytes, and back. It follows the objects' own fields, so a new field needs no change here.

Unpacking imports nothing and calls nothing by name. A name only selects among the fold's own classes, whose instances
get their fields without a constructor. Events and messages are decoded as they are from a journal.
"""

import sys
import zlib
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping
from datetime import datetime
from enum import Enum
from functools import cache
from typing import Any, TypeVar

import msgspec

from outlast.messages import AssistantMessage, Message, ToolMessage, UserMessage

V = TypeVar("V")
Packed = tuple[bytes, list[list[bytes]]]
"""The objects as JSON, and the buckets of each `Archive` among them."""

_BUCKETS = 256
_PLAIN = frozenset((str, int, float, bool, type(None)))
_MESSAGES = frozenset((UserMessage, AssistantMessage, ToolMessage))
_COLLECTIONS: dict[str, Any] = {kind.__name__: kind for kind in (list, deque, set, dict, Counter)}
_VALUES: dict[str, Any] = {"tuple": tuple, "frozenset": frozenset, "datetime": datetime, "bytes": bytes}
_FOLD_MODULES = ("outlast.core.", "outlast.events", "outlast.messages", "outlast.handles")


class Archive(Mapping[str, V]):
    """A mapping, in no order, for what a session must remember for ever, such as the request ids that it has seen.

    Packing turns its entries into bytes, and an entry is decoded only when it is asked for. So look a value up
    again before changing it, if a snapshot may have been taken since.
    """

    def __init__(self) -> None:
        self._recent: dict[str, V] = {}
        self._buckets: list[bytes] = []
        """Compressed lines of a key, a tab and a value, spread by the key's checksum. A key's last line counts."""

    def __setitem__(self, key: str, value: V) -> None:
        self._recent[key] = value

    def __getitem__(self, key: str) -> V:
        if key not in self._recent:
            if (line := self._find(key)) is None:
                raise KeyError(key)
            self._recent[key] = _Unpacker().value(msgspec.json.decode(line))
        return self._recent[key]

    def __contains__(self, key: object) -> bool:
        return key in self._recent or self._find(key) is not None

    def __bool__(self) -> bool:
        return bool(self._recent or self._buckets)

    def __iter__(self) -> Iterator[str]:
        lines = b"".join(map(zlib.decompress, self._buckets)).split(b"\n")[1:]
        return iter({*self._recent, *(msgspec.json.decode(line.partition(b"\t")[0]) for line in lines)})

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def _find(self, key: object) -> bytes | None:
        if not self._buckets or not isinstance(key, str):
            return None
        index, prefix = _place(key)
        if (at := (bucket := zlib.decompress(self._buckets[index])).rfind(prefix)) < 0:
            return None
        end = bucket.find(b"\n", at + 1)
        return bucket[at + len(prefix) : end if end > 0 else None]

    def _compress(self, in_use: Mapping[int, int]) -> None:
        """Turn the entries into bytes, except those that share a mutable object with the rest of the state."""
        added: dict[int, list[bytes]] = {}
        kept = {}
        for key, value in self._recent.items():
            packer = _Packer()
            line = msgspec.json.encode(packer.node(value))
            if any(id(each) in in_use for each in packer.mutables):
                kept[key] = value
            elif self._find(key) != line:
                index, prefix = _place(key)
                added.setdefault(index, []).append(prefix + line)
        for index, lines in added.items():
            self._buckets = self._buckets or [zlib.compress(b"")] * _BUCKETS
            self._buckets[index] = zlib.compress(b"".join([zlib.decompress(self._buckets[index]), *lines]), 1)
        self._recent = kept


def _place(key: str) -> tuple[int, bytes]:
    prefix = b"\n%b\t" % msgspec.json.encode(key)
    return zlib.crc32(prefix) % _BUCKETS, prefix


def pack(state: object, prepare: Callable[[Any], Any]) -> Packed:
    """`prepare` may replace each event or message. Raises `TypeError` for an object that is not the fold's."""
    packer = _Packer(prepare)
    nodes = [packer.node(state)]
    for archive in packer.archives:
        archive._compress(packer.numbers)
    nodes += [packer.node(archive._recent) for archive in packer.archives]
    return msgspec.json.encode(nodes), [archive._buckets for archive in packer.archives]


def unpack(packed: Packed) -> Any:
    """Bytes that `pack` did not make may raise any exception."""
    unpacker, (first, *others) = _Unpacker(), msgspec.json.decode(packed[0])
    state = unpacker.value(first)
    for archive, recent, buckets in zip(unpacker.archives, others, packed[1], strict=True):
        archive._recent, archive._buckets = unpacker.value(recent), buckets
    return state


class _Packer:
    """Each object becomes `[kind, content]`. One that is met again becomes its number, so that it stays one object."""

    def __init__(self, prepare: Callable[[Any], Any] = lambda struct: struct) -> None:
        self._prepare = prepare
        self.numbers: dict[int, int] = {}
        self.mutables: list[object] = []
        self.archives: list[Archive[Any]] = []

    def node(self, value: Any) -> Any:
        kind: type = type(value)
        if kind in _PLAIN:
            return value
        if kind in (tuple, frozenset):
            return [kind.__name__, self._nodes(value)]
        if kind in (datetime, bytes):
            return [kind.__name__, value]
        if isinstance(value, Enum):
            return [_name(kind), value.name]
        if id(value) in self.numbers:
            return ["same", self.numbers[id(value)]]
        self.numbers[id(value)] = len(self.numbers)
        if isinstance(value, msgspec.Struct):
            return [_name(kind), self._prepare(value)]
        self.mutables.append(value)
        if kind is Archive:
            self.archives.append(value)
            return ["archive", None]
        if kind is list and value and _MESSAGES.issuperset(map(type, value)):  # The bulk of a state, so done in C.
            return ["messages", list(map(self._prepare, value))]
        if kind in (dict, Counter):
            return [kind.__name__, [self._nodes(value), self._nodes(value.values())]]
        if kind in (list, deque, set):
            return [kind.__name__, self._nodes(value)]
        name, fields = _name(kind), _slots(kind) or vars(value)
        return [name, {field: self.node(getattr(value, field)) for field in fields}]

    def _nodes(self, values: Any) -> list[Any]:
        return [value if type(value) in _PLAIN else self.node(value) for value in values]


class _Unpacker:
    def __init__(self) -> None:
        self._objects: list[Any] = []
        self.archives: list[Archive[Any]] = []

    def value(self, node: Any) -> Any:
        if type(node) is not list:
            return node
        name, content = node
        if name == "same":
            return self._objects[content]
        if name in ("datetime", "bytes"):
            return msgspec.convert(content, _VALUES[name])
        if name in _VALUES:
            return _VALUES[name](self._values(content))
        if name == "messages":
            return self._numbered(msgspec.convert(content, list[Message]))
        if name == "archive":
            self.archives.append(Archive())
            return self._numbered(self.archives[-1])
        if name in _COLLECTIONS:
            return self._fill(self._numbered(_COLLECTIONS[name]()), content)
        kind = _class(name)
        if issubclass(kind, Enum):
            return kind[content]
        if issubclass(kind, msgspec.Struct):
            return self._numbered(msgspec.convert(content, kind))
        made = self._numbered(object.__new__(kind))
        for field, each in content.items():
            object.__setattr__(made, field, self.value(each))
        return made

    def _fill(self, made: Any, content: Any) -> Any:
        if isinstance(made, dict):
            dict.update(made, zip(self._values(content[0]), self._values(content[1]), strict=True))
        else:
            (made.update if isinstance(made, set) else made.extend)(self._values(content))
        return made

    def _values(self, nodes: list[Any]) -> list[Any]:
        return [self.value(node) if type(node) is list else node for node in nodes]

    def _numbered(self, made: Any) -> Any:
        self._objects.append(made)
        return made


@cache
def _name(kind: type) -> str:
    if not kind.__module__.startswith(_FOLD_MODULES):
        raise TypeError(f"A snapshot cannot hold a {kind.__module__}.{kind.__name__}.")
    return f"{kind.__module__.removeprefix('outlast.')}.{kind.__name__}"


@cache
def _class(name: str) -> type:
    module, _, own = name.rpartition(".")
    kind = vars(sys.modules[f"outlast.{module}"])[own]
    if not isinstance(kind, type) or _name(kind) != name:
        raise TypeError(f"{name} is not a class of the fold.")
    return kind


@cache
def _slots(kind: type) -> tuple[str, ...]:
    return tuple(slot for each in kind.__mro__ for slot in vars(each).get("__slots__", ()))
