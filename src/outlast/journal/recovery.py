"""Diagnosis of JSONL logs, Outlast's or not. It reads from the end, passes over damage and changes nothing."""

import json
import logging
import os
from codecs import BOM_UTF8
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, BinaryIO

from outlast.errors import StoreError, UsageError
from outlast.journal.locks import is_locked

_BOUNDARIES = ("in_flight_start", "in_flight_end", "session_end")
_CHUNK_BYTES = 64 * 1024
_MAX_PENDING_EVENTS = 10_000
_MAX_PENDING_BYTES = 16 * 1024 * 1024


@dataclass(frozen=True)
class StaleSession:
    """A session whose last boundary is an `in_flight_start`. The time and the context are that marker's."""

    session_id: str
    path: str
    last_event_ts: str
    context: str
    event_count: int
    """The lines that are not blank, valid or not."""
    live: bool = False
    """Whether a writer holds the session, which is then running and has not crashed."""


@dataclass(frozen=True)
class RecoveryPlan:
    """What a log holds after its last checkpoint. It explains, and is no leave to run anything again."""

    session_id: str
    stale: bool
    last_checkpoint: dict[str, Any] | None
    pending_events: list[dict[str, Any]]
    """Oldest first: the newest that fit in 10,000 events and 16 MiB."""
    in_flight_start: dict[str, Any] | None
    context: str | None
    dropped_events: int = 0


class SessionRecovery:
    """Reads the logs `<dir>/<session id>.jsonl`. An id may hold one folder."""

    def __init__(self, dir: str | os.PathLike[str]) -> None:
        self._folder = Path(dir)

    def detect_stale(self, session_id: str) -> StaleSession | None:
        """The session, if it was left in flight. Of a clean log, only the tail is read."""
        path = self._path(session_id)
        with _opened(path) as file:
            if file is None:
                return None
            size = _size(file)
            lines = _lines_backwards(file, size)
            count = 0
            for line in lines:
                count += 1
                if (event := _parse(line)) and event["type"] in _BOUNDARIES:
                    break
            else:
                return None
            if event["type"] != "in_flight_start":
                return None
            count += sum(1 for _ in lines)
            # A writer that finished during the scan has let go of its lock, but did not crash.
            live = _is_held(path, file) or _size(file) != size
        return StaleSession(session_id, str(path), _text(event, "ts") or "", _text(event, "context") or "", count, live)

    def recover(self, session_id: str) -> RecoveryPlan | None:
        """The plan for a session, stale or clean, or None if its log holds no valid event."""
        checkpoint = boundary = None
        tail: list[dict[str, Any]] = []
        tail_count = tail_bytes = 0
        with _opened(self._path(session_id)) as file:
            for line in _lines_backwards(file, _size(file)) if file else ():
                if (event := _parse(line)) is None:
                    continue
                if boundary is None and event["type"] in _BOUNDARIES:
                    boundary = event
                if checkpoint is None and event["type"] == "checkpoint":
                    checkpoint = event
                if checkpoint and boundary:
                    break
                if checkpoint is None:
                    tail_count += 1
                    if len(line) <= _MAX_PENDING_BYTES:
                        tail_bytes += len(line)
                        if tail_bytes <= _MAX_PENDING_BYTES and len(tail) < _MAX_PENDING_EVENTS:
                            tail.append(event)
        if checkpoint is None and tail_count == 0:
            return None
        marker = boundary if boundary and boundary["type"] == "in_flight_start" else None
        context = _text(marker, "context") if marker else None
        return RecoveryPlan(session_id, bool(marker), checkpoint, tail[::-1], marker, context, tail_count - len(tail))

    def list_resumable(self) -> list[StaleSession]:
        """The stale sessions in the folder and one level below, newest first."""
        found = []
        for path in sorted([*self._folder.glob("*.jsonl"), *self._folder.glob("*/*.jsonl")]):
            try:
                if stale := self.detect_stale(str(path.relative_to(self._folder)).removesuffix(".jsonl")):
                    found.append(stale)
            except (StoreError, UsageError) as error:
                logging.getLogger("outlast").warning("Passed over a log: %s", error)
        return sorted(found, key=_instant, reverse=True)

    def _path(self, session_id: str) -> Path:
        parts = session_id.split("/")
        if len(parts) > 2 or {"", "."} & set(parts) or any(bad in session_id for bad in ("..", "\\", "\0")):
            raise UsageError(f"{session_id!r} is no session id: give a name, or one folder and a name.")
        path = self._folder / f"{session_id}.jsonl"
        if not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(self._folder)):
            raise UsageError(f"The session id {session_id!r} leads out of {self._folder}.")
        return path


@contextmanager
def _opened(path: Path) -> Iterator[BinaryIO | None]:
    try:
        if path.is_file():
            with path.open("rb") as file:
                yield file
        else:
            yield None
    except OSError as error:
        raise StoreError(f"Cannot read {str(path)!r}: {error.strerror}.") from error


def _size(file: BinaryIO) -> int:
    return os.fstat(file.fileno()).st_size


def _lines_backwards(file: BinaryIO, end: int) -> Iterator[bytes]:
    """The lines before `end` that are not blank, last first. Memory is bounded by the longest."""
    pieces: list[bytes] = []  # Of the line that crosses into the chunks already read, last first.
    while end > 0:
        start = max(0, end - _CHUNK_BYTES)
        lines = os.pread(file.fileno(), end - start, start).split(b"\n")
        end = start
        if len(lines) > 1:
            lines[-1] = b"".join([lines[-1], *reversed(pieces)])
            pieces.clear()
            yield from filter(None, map(bytes.strip, lines[:0:-1]))
        pieces.append(lines[0])
    first = b"".join(reversed(pieces))
    pieces.clear()
    if first := first.removeprefix(BOM_UTF8).strip():
        yield first


def _parse(line: bytes) -> dict[str, Any] | None:
    try:
        event = json.loads(line.decode("utf-8-sig", "replace"))
    except (ValueError, RecursionError):
        return None
    return event if isinstance(event, dict) and isinstance(event.get("type"), str) else None


def _text(event: dict[str, Any], key: str) -> str | None:
    value = event.get(key)
    return value if isinstance(value, str) else None


def _is_held(path: Path, file: BinaryIO) -> bool:
    """A child's journal is guarded by the lock of the root that its first line names."""
    head = _parse(next((line for line in file if line.removeprefix(BOM_UTF8).strip()), b""))
    root = head and _text(head, "root")
    if not root or "/" in root or not os.path.isfile(path.parent / f"{root}.jsonl"):
        return is_locked(file.fileno())
    with _opened(path.parent / f"{root}.jsonl") as root_file:
        return root_file is not None and is_locked(root_file.fileno())


def _instant(stale: StaleSession) -> datetime:
    try:
        instant = datetime.fromisoformat(stale.last_event_ts)
    except ValueError:
        instant = datetime.min
    return instant if instant.tzinfo else instant.replace(tzinfo=UTC)
