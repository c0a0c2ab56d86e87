"""Snapshots: a journal's fold up to one line, so that opening it costs no more as it grows. They are only a cache."""

import hashlib
import logging
import sys
import zlib
from pathlib import Path

import msgspec

from outlast.core.state.session import State
from outlast.core.state.snapshot import PackedState, unpack
from outlast.journal import Store
from outlast.runtime.sessions import long_texts

log = logging.getLogger("outlast")

TAIL_BYTES = 64 * 1024
"""A writer that leaves more than this much of its journal beyond the snapshot saves a new one."""
_RUNNING_FACTOR = 32
"""While it runs, it lets the tail grow this many times longer, since only a crash would leave that to be folded."""
_SHARE = 16
"""A snapshot is also kept until the tail is one part in this many of its size, which bounds the cost of saving."""


def _fold_version() -> bytes:
    """A digest of all the code that decides what a snapshot holds. Empty if there is no source to read."""
    package = Path(__file__).parents[2]
    named = "events", "messages", "handles", "journal/codec", "journal/attachments", "journal/upgrades"
    own = "blobs", "journal", "line_index", "long_texts", "snapshots"
    paths = sorted(package.glob("core/**/*.py")) + [package / f"{name}.py" for name in named]
    digest = hashlib.sha256(f"{sys.byteorder} {msgspec.__version__}".encode())
    try:
        for path in paths + [Path(__file__).with_name(f"{name}.py") for name in own]:
            digest.update(path.read_bytes())
    except OSError:
        return b""
    return digest.digest()


_VERSION = _fold_version()  # At import, because an upgrade may replace the files under a running process.


class Snapshot(msgspec.Struct, frozen=True, array_like=True):
    last_line: bytes
    size: int
    lines: int
    index: bytes
    has_references: bool
    state: PackedState
    branches: dict[str, list[str]]
    first_line: bytes = b""
    """A digest. With `last_line`, which must end at `size`, it ties the snapshot to one journal."""
    places: long_texts.Places | None = None
    """If it has these, the state is without its long texts, and compressed."""


def is_due(tail: int, last_size: int, running: bool, has_new_branches: bool) -> bool:
    """`tail` is how far the journal has grown beyond its snapshot, and `last_size` how large that was."""
    limit = max(TAIL_BYTES, last_size // _SHARE) * (_RUNNING_FACTOR if running else 1)
    return (tail > limit or (has_new_branches and not running)) and bool(_VERSION)


async def first_line_digest(store: Store, session_id: str) -> bytes:
    return hashlib.sha256(await store.read_line(session_id, 0)).digest()


async def save(
    store: Store, root_id: str, session_id: str, snapshot: Snapshot, texts: long_texts.Taken, seq: int
) -> int:
    """`texts` were taken out of its state, whose last event was `seq`. Returns its size with them."""
    if texts:
        places = await long_texts.locate(store, session_id, texts, snapshot.size, seq)
        packed = msgspec.structs.replace(snapshot.state, state=zlib.compress(snapshot.state.state, 1))
        snapshot = msgspec.structs.replace(snapshot, state=packed, places=places)
    snapshot = msgspec.structs.replace(snapshot, first_line=await first_line_digest(store, session_id))
    data = msgspec.msgpack.encode(snapshot)
    await store.save_snapshot(root_id, session_id, _VERSION + data)
    return _whole_size(snapshot, data)


def _whole_size(snapshot: Snapshot, data: bytes) -> int:
    return len(data) + (snapshot.size - snapshot.places.start if snapshot.places else 0)


async def load(store: Store, root_id: str, session_id: str) -> tuple[Snapshot, State, int] | None:
    """The snapshot, its state and its size. The caller must still find `last_line` in its place."""
    if not _VERSION:
        return None
    try:
        data = await store.load_snapshot(root_id, session_id)
        if not data or not data.startswith(_VERSION):
            return None
        snapshot = msgspec.msgpack.decode(memoryview(data)[len(_VERSION) :], type=Snapshot)
        if snapshot.first_line != await first_line_digest(store, session_id):
            return None
        if places := snapshot.places:
            snapshot.state.state = zlib.decompress(snapshot.state.state)
        state = unpack(snapshot.state)
        if places:
            await long_texts.put_back(store, session_id, state, places, snapshot.size)
        return (snapshot, state, _whole_size(snapshot, data)) if state.id == session_id else None
    except Exception as error:
        log.info("The snapshot of session %s cannot be read, so its journal is folded: %r", session_id, error)
        return None
