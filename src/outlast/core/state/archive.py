"""What a session must remember for ever, kept so that opening the session does not decode it."""

import zlib
from collections.abc import Iterator, Mapping
from typing import TypeVar

import msgspec

V = TypeVar("V")
_BUCKETS = 256
_MOST_RECENT = 256
"""A snapshot holds up to this many entries as they are. More than that are moved to the buckets."""


class Archive(Mapping[str, V]):
    """A mapping of immutable values, in no order. A bucket of old entries is decoded when one of them is asked for."""

    def __init__(self, kind: object, recent: dict[str, V] | None = None, buckets: list[bytes] | None = None):
        self._kind, self.recent = kind, recent or {}
        self.buckets = buckets or []
        """Compressed lines of JSON objects, spread by their keys' checksums. A key's last entry counts."""
        self._decoded: dict[int, dict[str, V]] = {}

    def __setitem__(self, key: str, value: V) -> None:
        self.recent[key] = value

    def __getitem__(self, key: str) -> V:
        return self._holder(key)[key]

    def get(self, key: str, default: None = None) -> V | None:  # type: ignore[override]
        return self._holder(key).get(key)

    def __contains__(self, key: object) -> bool:
        return isinstance(key, str) and key in self._holder(key)

    def __bool__(self) -> bool:
        return bool(self.recent or self.buckets)

    def __iter__(self) -> Iterator[str]:
        return iter({*self.recent, *(key for index in range(len(self.buckets)) for key in self._bucket(index))})

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def _holder(self, key: str) -> dict[str, V]:
        return self.recent if not self.buckets or key in self.recent else self._bucket(_index_of(key))

    def _bucket(self, index: int) -> dict[str, V]:
        if index not in self._decoded:
            decoder = msgspec.json.Decoder(dict[str, self._kind])  # type: ignore[name-defined]
            lines = decoder.decode_lines(zlib.decompress(self.buckets[index]))
            self._decoded[index] = {key: value for line in lines for key, value in line.items()}
        return self._decoded[index]

    def compact(self) -> None:
        """Move the recent entries to the buckets, if there are many."""
        if len(self.recent) <= _MOST_RECENT:
            return
        added: dict[int, dict[str, V]] = {}
        for key, value in self.recent.items():
            added.setdefault(_index_of(key), {})[key] = value
        self.recent, self.buckets = {}, self.buckets or [zlib.compress(b"")] * _BUCKETS
        for index, entries in added.items():
            lines = zlib.decompress(self.buckets[index]) + msgspec.json.encode(entries) + b"\n"
            packer = zlib.compressobj(1, wbits=12, memLevel=4)  # The default tables take longer to clear than to use.
            self.buckets[index] = packer.compress(lines) + packer.flush()
            if index in self._decoded:
                self._decoded[index] |= entries


def _index_of(key: str) -> int:
    return zlib.crc32(key.encode()) % _BUCKETS
