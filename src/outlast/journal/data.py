"""Optional abilities of a `Store` for sessions that live long: snapshots, blobs, single lines and deletion."""

import hashlib
import re
from datetime import UTC, datetime
from typing import Protocol, runtime_checkable

import msgspec

from outlast.errors import JournalDamaged, SessionBusy, SessionEnded, SessionNotFound, StoreError, UsageError
from outlast.events import FORMAT
from outlast.journal.store import Store
from outlast.journal.summary import Summary

LARGEST_BYTES = 256 * 2**20
"""The most that one blob or snapshot may hold."""


class BlobDamaged(JournalDamaged, StoreError):
    """A blob's bytes no longer match its name. Trying again does not help."""


@runtime_checkable
class Snapshots(Protocol):
    """One cached value beside each journal. The caller puts in it whatever ties it to a fold version and a line.

    Such a store's `read` must also take an offset inside a line, and then begin with the rest of that line.
    """

    async def save_snapshot(self, root_id: str, session_id: str, snapshot: bytes) -> None:
        """Replace the snapshot of a session in this root's tree. It needs no writer, and a crash may undo it.

        It does nothing for a deleted root, or for more than `LARGEST_BYTES`.
        """

    async def load_snapshot(self, root_id: str, session_id: str) -> bytes | None:
        """Exactly what some earlier `save_snapshot` gave, not always the latest. None if there is none intact."""


@runtime_checkable
class Blobs(Protocol):
    """Bytes kept outside the journal. Each blob belongs to one root, serves its whole tree, and is deleted with it."""

    async def put_blob(self, root_id: str, blob: bytes) -> str:
        """Store the bytes durably, and return their name, which is their SHA-256 in hex.

        Call it before writing the line or mail that names the blob. It needs no writer, the root need not exist yet,
        and a repeat is harmless. Raises `SessionEnded` for a deleted root, and `UsageError` past `LARGEST_BYTES`.
        """

    async def get_blob(self, root_id: str, name: str) -> bytes | None:
        """None if this root has no such blob. Raises `BlobDamaged` if its bytes no longer match its name."""

    async def blob_names(self, root_id: str) -> list[str]:
        """The names of all this root's blobs, sorted."""


@runtime_checkable
class Deletion(Protocol):
    """Removing a session for good."""

    async def delete(self, root_id: str, size: int | None = None) -> None:
        """Remove a root's journal, its children's, and its mail, blobs and snapshots, and leave a tombstone.

        The tombstone is a journal of two lines that holds only the id, the agent's name, `created_by` and the time. It
        reads as an ended session with the detail "deleted", and is listed as `deleted`. `Store.post` raises
        `SessionEnded` for it.

        This takes the tree's lock itself, so release it first. The store does not judge whether a turn or a doubt is
        open: give as `size` the bytes of the root's journal on which you judged that. Raises `SessionBusy` if the
        journal has changed since, or has unread mail or a writer. Without a `size`, only a writer counts. Raises
        `SessionNotFound` if there is none, and `UsageError` for a child or a newer format. Deleting a tombstone again
        succeeds.

        A crash leaves either the whole session or its tombstone, perhaps with files that `finish_deletions` removes.
        """

    async def finish_deletions(self) -> None:
        """Remove what an interrupted `delete` or `create` left. It is cheap: a runner and a prune call it first."""


@runtime_checkable
class LineReader(Protocol):
    """For a store whose `read` gives much more than one line."""

    async def read_line(self, session_id: str, offset: int) -> bytes:
        """The line that begins at this byte offset, with its line feed. Nothing if the journal ends before it."""


async def read_line(store: Store, session_id: str, offset: int) -> bytes:
    """`LineReader.read_line` for any store."""
    if isinstance(store, LineReader):
        return await store.read_line(session_id, offset)
    lines = await store.read(session_id, offset)
    return lines[: lines.find(b"\n") + 1]


async def is_deleted(store: Store, session_id: str) -> bool:
    """Whether a session that is known to have existed has been deleted. A sub-agent's leaves no tombstone."""
    if not isinstance(store, Deletion):
        return False
    summary = await store.summary(session_id)
    return summary is None or summary.state == "deleted"


async def check_blobs_fit(source: Store, root_id: str, destination: Store) -> None:
    if isinstance(source, Blobs) and not isinstance(destination, Blobs) and await source.blob_names(root_id):
        raise UsageError(f"Session {root_id} has attachments, which a {type(destination).__name__} cannot keep.")


async def copy_blobs(source: Store, root_id: str, destination: Store, new_root_id: str) -> None:
    """Give another root, in the same store or another, all of a root's blobs. Do so before its journal can run."""
    await check_blobs_fit(source, root_id, destination)
    if not (isinstance(source, Blobs) and isinstance(destination, Blobs)):
        return
    for name in await source.blob_names(root_id):
        if (data := await source.get_blob(root_id, name)) is None:
            raise StoreError(f"Session {root_id} was deleted while its attachments were being copied.")
        await destination.put_blob(new_root_id, data)


# What the stores share


def is_blob_name(name: str) -> bool:
    return re.fullmatch(r"[0-9a-f]{64}", name) is not None


def name_blob(data: bytes) -> str:
    if len(data) > LARGEST_BYTES:
        raise UsageError(f"An attachment may hold {LARGEST_BYTES:,} bytes, and this one has {len(data):,}.")
    return hashlib.sha256(data).hexdigest()


def checked_blob(root_id: str, name: str, data: bytes | None) -> bytes | None:
    if data is not None and hashlib.sha256(data).hexdigest() != name:
        raise BlobDamaged(
            f"The attachment {name} of session {root_id} is damaged. Nothing was changed. "
            "Restore it from a backup, or make a session without it with `outlast salvage`."
        )
    return data


def was_deleted(root_id: str) -> SessionEnded:
    return SessionEnded(f"Session {root_id} was deleted.")


def check_deletable(root_id: str, summary: Summary | None) -> Summary:
    if summary is None:
        raise SessionNotFound(f"There is no session {root_id}.")
    if summary.parent:
        raise UsageError(f"Session {root_id} belongs to a sub-agent, and is deleted with its root.")
    if summary.state == "too_new":  # It may own data that this release does not know of.
        raise UsageError(f"Session {root_id} cannot be deleted: {summary.detail}.")
    return summary


def changed_meanwhile(root_id: str) -> SessionBusy:
    return SessionBusy(f"Session {root_id} changed while it was being deleted. Nothing was removed.")


def tombstone(summary: Summary) -> bytes:
    """An ended session, so that nothing runs under its id."""
    now = datetime.now(UTC)
    start = {"type": "session_start", "seq": 1, "ts": now, "format": FORMAT, "id": summary.id, "agent": summary.agent}
    end = {"type": "session_end", "seq": 2, "ts": now, "reason": "ended", "detail": "deleted", "deleted": True}
    owner = {"created_by": summary.created_by} if summary.created_by else {}
    return msgspec.json.Encoder().encode_lines([start | {"nonce": ""} | owner, end])
