"""An archive answers as a dictionary does, and does not keep what it has decoded."""

import gc
import random
import zlib

from outlast.core.state.archive import Archive
from outlast.events import Success


def test_it_agrees_with_a_dictionary_across_compactions_and_reopenings():
    archive, expected, dice = Archive(int), {}, random.Random(1)
    for step in range(1, 6001):
        asked, changed = (f"key {dice.randrange(3000)}" for _ in range(2))
        assert (archive.get(asked), asked in archive) == (expected.get(asked), asked in expected)
        archive[changed] = expected[changed] = step
        if step % 400 == 0:
            archive.get(changed + " is missing")
            archive.compact()
            assert sorted(archive.items()) == sorted(expected.items())
        if step % 2000 == 0:
            archive = Archive(int, dict(archive.recent), list(archive.buckets))


def test_keys_with_one_checksum_stay_apart():
    assert zlib.crc32(b"plumless") == zlib.crc32(b"buckeroo")
    archive = Archive(int, {"plumless": 1} | {str(n): n for n in range(300)})
    archive.compact()
    assert (archive["plumless"], archive.get("buckeroo")) == (1, None)


def test_new_keys_decode_each_bucket_once_and_keep_few_entries_in_memory(monkeypatch):
    archive = Archive(Success, {f"old {n}": Success(str(n), 0, n, n) for n in range(3000)})
    archive.compact()
    decoded, decompress = [], zlib.decompress
    monkeypatch.setattr(zlib, "decompress", lambda data: decoded.append(data) or decompress(data))
    assert not any(f"new {n}" in archive for n in range(3000))
    assert len(decoded) <= len(archive.buckets)
    held, found = 0, list(vars(archive).values())
    while found:
        held += isinstance(item := found.pop(), Success)
        found += gc.get_referents(item) if isinstance(item, dict | list | tuple) else []
    assert held < 50
