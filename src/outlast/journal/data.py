"""What the stores share for blobs and deletion, and helpers on any store."""

import hashlib
import re
from collections.abc import Sequence
from datetime import UTC, datetime

import msgspec

from outlast.errors import JournalDamaged, SessionBusy, SessionEnded, SessionNotFound, StoreError, UsageError
from outlast.events import FORMAT, Retained
from outlast.journal.store import Store
from outlast.journal.summary import Summary

LARGEST_BYTES = 256 * 2**20
"""The most that one blob or snapshot may hold."""


class BlobDamaged(JournalDamaged, StoreError):
    """A blob's bytes no longer match its name. Trying again does not help."""


async def is_deleted(store: Store, session_id: str) -> bool:
    """Whether a session that is known to have existed has been deleted. A sub-agent's leaves no tombstone."""
    summary = await store.summary(session_id)
    return summary is None or summary.state == "deleted"


async def copy_blobs(source: Store, root_id: str, destination: Store, new_root_id: str) -> None:
    """Give another root, in the same store or another, all of a root's blobs. Do so before its journal can run."""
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


def tombstone(
    id: str, agent: str, created_by: str | None, retained: Sequence[Retained], at: datetime | None = None
) -> bytes:
    """An ended session, so that nothing runs under its id."""
    now = at or datetime.now(UTC)
    start = {"type": "session_start", "seq": 1, "ts": now, "format": FORMAT, "id": id, "agent": agent, "nonce": ""}
    kept = [msgspec.structs.replace(event, seq=seq, ts=now) for seq, event in enumerate(retained, 2)]
    end = {
        "type": "session_end",
        "seq": len(kept) + 2,
        "ts": now,
        "reason": "ended",
        "detail": "deleted",
        "deleted": True,
    }
    return msgspec.json.Encoder().encode_lines([start | ({"created_by": created_by} if created_by else {}), *kept, end])
