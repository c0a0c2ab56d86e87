"""What a session must remember for ever, kept so that opening the session does not decode it."""

import zlib
from collections.abc import Iterable, Iterator, Mapping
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
        self._checksums: dict[int, bytes] = {}
        """Of the keys in each bucket that has been decoded. Most keys that are asked for are new, and these show it."""
        self._last_decoded: tuple[int, dict[str, V]] | None = None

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
        yield from self.recent
        for index in range(len(self.buckets)):
            yield from (key for key in self._bucket(index) if key not in self.recent)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def _holder(self, key: str) -> dict[str, V]:
        if not self.buckets or key in self.recent:
            return self.recent
        known = self._checksums.get(index := _index_of(key))
        return self._bucket(index) if known is None or _checksums_of([key]) in known else self.recent

    def _bucket(self, index: int) -> dict[str, V]:
        if self._last_decoded is None or self._last_decoded[0] != index:
            decoder = msgspec.json.Decoder(dict[str, self._kind])  # type: ignore[name-defined]
            lines = decoder.decode_lines(zlib.decompress(self.buckets[index]))
            self._last_decoded = index, {key: value for line in lines for key, value in line.items()}
            if index not in self._checksums:
                self._checksums[index] = _checksums_of(self._last_decoded[1])
        return self._last_decoded[1]

    def compact(self) -> None:
        """Move the recent entries to the buckets, if there are many."""
        if len(self.recent) <= _MOST_RECENT:
            return
        added: dict[int, dict[str, V]] = {}
        for key, value in self.recent.items():
            added.setdefault(_index_of(key), {})[key] = value
        self.recent, self.buckets = {}, self.buckets or [zlib.compress(b"")] * _BUCKETS
        self._last_decoded = None
        for index, entries in added.items():
            lines = zlib.decompress(self.buckets[index]) + msgspec.json.encode(entries) + b"\n"
            packer = zlib.compressobj(1, wbits=12, memLevel=4)  # The default tables take longer to clear than to use.
            self.buckets[index] = packer.compress(lines) + packer.flush()
            if index in self._checksums:
                self._checksums[index] += _checksums_of(entries)


def _checksums_of(keys: Iterable[str]) -> bytes:
    return b"".join([zlib.crc32(key.encode()).to_bytes(4) for key in keys])


def _index_of(key: str) -> int:
    return zlib.crc32(key.encode()) % _BUCKETS
