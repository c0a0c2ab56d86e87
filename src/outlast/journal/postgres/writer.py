"""Writing under an epoch, which the database checks in the same transaction."""

from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from datetime import UTC, datetime
from typing import Protocol

import msgspec

from outlast.errors import JournalWriteError, StoreError, WriterDisplaced
from outlast.events import FORMAT
from outlast.journal.data import changed_meanwhile
from outlast.journal.ledger.tables import is_urgent
from outlast.journal.postgres.ledger import Run, let_looks_expire
from outlast.journal.postgres.pool import Row, value
from outlast.journal.postgres.presence import Lease
from outlast.journal.summary import Closing, last_line, newest_format, read_closing, read_head

SIZE = "select coalesce(max(stop), 0) from outlast.chunks where session_id = $1"


class RunGrouped(Protocol):
    def __call__(self, query: str, id: str, /, *parameters: object, patient: bool = True) -> Awaitable[list[Row]]: ...


def first_line(lines: bytes) -> bytes:
    return lines[: lines.find(b"\n")]


def head_columns(session_id: str, line: bytes) -> tuple[str, bytes | None]:
    head = read_head(line)
    return (head.root or session_id, msgspec.json.encode(head)) if head else (session_id, None)


def closing_columns(closing: Closing | None) -> tuple[bytes | None, str, bool]:
    """The columns `rest`, `reason` and `settled`."""
    if closing is None:
        return None, "open", False
    if closing.wake_at:  # The server refuses some offsets that Python allows.
        closing = msgspec.structs.replace(closing, wake_at=_in_utc(closing.wake_at))
    return msgspec.json.encode(closing), closing.state, closing.settled


def _in_utc(time: datetime) -> datetime:
    return min(max(time, datetime.min.replace(tzinfo=UTC)), datetime.max.replace(tzinfo=UTC)).astimezone(UTC)


class PostgresWriter:
    def __init__(
        self, run: Run, grouped: RunGrouped, lease: Lease, end: tuple[int, bytes], forget: Callable[[], object]
    ) -> None:
        self._run, self._grouped, self._lease, self._forget = run, grouped, lease, forget
        self._end: tuple[int, bytes] | None = end
        """The size and the last bytes that the root's journal had when it was acquired. None once it is open."""
        self.unclosed: set[str] = set()
        """The journals that it has written, and that do not end with a closing line."""
        self.last_journal: str | None = None
        """The root's id, once its next closing line is known to be the last that is written."""
        self._is_released = False

    def found_unchanged(self, size: int, last_line: bytes) -> bool:
        return self._end is not None and self._end[0] == size and self._end[1].endswith(last_line)

    async def open(self, session_id: str, size: int) -> "PostgresLog":
        is_known = False
        if session_id == self._lease.root_id:
            is_known, self._end = self.found_unchanged(size, b""), None
        if not is_known and await self._run(lambda cursor: value(cursor, SIZE, session_id)) != size:
            raise JournalWriteError(f"The journal of {session_id!r} has changed since it was read.")
        return PostgresLog(self, session_id, size)

    def has_mail(self) -> bool:
        return self._lease.has_mail()

    async def clear_mail(self, items: Collection[bytes]) -> None:
        lease, query, mark = self._lease, "select outlast.clear_mail($1, $2, $3)", self._lease.mail_mark
        self._note(await self._run(lambda cursor: value(cursor, query, lease.root_id, lease.epoch, list(items))), mark)

    async def delete_tree(self, size: int | None, tombstone: bytes) -> None:
        root_id, query = self._lease.root_id, "select outlast.delete_tree($1, $2, $3, $4, $5, $6)"
        head = head_columns(root_id, first_line(tombstone))[1]
        closing = closing_columns(read_closing(last_line(tombstone)))[0]
        parameters = root_id, self._lease.epoch, size, tombstone, head, closing
        if not await self._run(lambda cursor: value(cursor, query, *parameters)):
            raise changed_meanwhile(root_id)

    def expect_release(self) -> None:
        self.last_journal = self._lease.root_id

    def note_released(self) -> None:
        self._forget()
        self._is_released = True

    async def release(self) -> None:
        if self._is_released:
            return
        self._forget()  # If the query fails or is cancelled, the next sweep releases.
        lease, query = self._lease, "select outlast.release($1, $2)"
        lease.expect_mail()
        with suppress(StoreError):
            [(mail,)] = await self._grouped(query, lease.root_id, lease.epoch, patient=False)
            lease.note(mail, lease.mail_mark)
        if self._lease.root_id in self.unclosed:  # Its calls are in doubt from now on.
            await let_looks_expire()

    async def fenced(self, query: str, *parameters: object) -> None:
        """Call a function that checks the epoch, and answers whether there is mail."""
        lease, mark = self._lease, self._lease.mail_mark
        [(mail,)] = await self._grouped(query, lease.root_id, lease.epoch, *parameters)
        self._note(mail, mark)

    def _note(self, mail: bool | None, mark: object) -> None:
        self._lease.note(mail, mark)
        if mail is None:
            raise WriterDisplaced(f"Another writer took over session {self._lease.root_id!r}.")


class PostgresLog:
    def __init__(self, writer: PostgresWriter, session_id: str, size: int) -> None:
        self._writer, self._session_id, self._size = writer, session_id, size
        self._listed_open = False
        self._failure: JournalWriteError | None = None

    async def append(self, lines: bytes) -> None:
        if self._failure:
            raise self._failure
        if not lines:
            return
        closing, urgent = read_closing(last_line(lines)), is_urgent(lines)
        # An urgent append is not over at its commit, so it keeps the tree.
        releases = self._writer.last_journal == self._session_id and closing is not None and not urgent
        call = "outlast.append($1, $2, $3, $4, $5)"
        parameters: list[object] = [self._session_id, self._size + len(lines), lines]
        if closing or not self._listed_open:
            call = "outlast.append($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12)"
            parameters += (None, None) if self._size else head_columns(self._session_id, first_line(lines))
            parameters += (*closing_columns(closing), bool(closing and closing.runnable), releases)
        # A new row starts at the present format, so a first or closing line that names it changes nothing.
        if (format := newest_format(lines)) > FORMAT or b'{"type":"format"' in lines:
            call = f"outlast.raise_format({call}, $3, {format})"
        if urgent:
            call = f"outlast.urge({call}, $3)"
        self._writer.unclosed.add(self._session_id)
        try:
            await self._writer.fenced(f"select {call}", *parameters)
        except StoreError as error:
            self._failure = JournalWriteError(f"An append to {self._session_id!r} was not acknowledged. {error}")
            raise self._failure from error
        self._size += len(lines)
        self._listed_open = closing is None
        if closing:
            self._writer.unclosed.discard(self._session_id)
        if releases:
            self._writer.note_released()
        if urgent:
            await let_looks_expire()

    async def close(self) -> None:
        """A log holds no connection between appends."""
