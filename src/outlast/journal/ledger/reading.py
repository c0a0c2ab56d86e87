"""Bringing the tables up to date with one journal. Any number of processes may do so at once."""

import asyncio
import codecs
import logging
import zlib
from collections.abc import Awaitable, Callable, Iterable, Iterator

from outlast import events as ev
from outlast.core.ids import is_session_id
from outlast.core.ledger.projection import Bookmark, Projection, forget
from outlast.errors import StoreError
from outlast.journal.codec import decoder
from outlast.journal.ledger.rows import BookmarkRow, Draft, HoldRow, as_text, bookmarks
from outlast.journal.ledger.tables import Tables, Unread
from outlast.journal.summary import lines_with, parse, read_head

Read = Callable[[str, int], Awaitable[bytes]]
log = logging.getLogger("outlast")
_BATCH_BYTES = 2**18


def _events(lines: bytes, offset: int) -> Iterator[tuple[int, ev.Event]]:
    """Each with its offset. A damaged line is passed over."""
    for line in lines.split(b"\n"):
        if line and (event := parse(line.removeprefix(codecs.BOM_UTF8), decoder)):
            yield offset, event
        offset += len(line) + 1


async def event_at(read_line: Read, session_id: str, offset: int) -> ev.Event | None:
    return parse((await read_line(session_id, offset)).removeprefix(codecs.BOM_UTF8), decoder)


class JournalReader:
    def __init__(self, tables: Tables, read: Read, read_line: Read) -> None:
        self._tables, self._read, self._read_line = tables, read, read_line

    async def read_all(self, journals: Iterable[Unread]) -> None:
        for journal in journals:
            await self.read(journal.session_id)
            await self._tables.note_read(journal)

    async def read(self, session_id: str, as_root: bool = False) -> str | None:
        """Returns its bookmark."""
        while is_session_id(session_id):
            seen = await self._tables.bookmark(session_id)
            try:
                is_done, seen = await self._read_batch(session_id, seen, as_root)
            except StoreError as error:
                if not isinstance(error.__cause__, PermissionError | IsADirectoryError):
                    raise
                log.warning("The ledger leaves out the journal of session %s: %s", session_id, error)
                return seen
            if is_done:
                return seen
            await asyncio.sleep(0)
        return None

    async def _lines(self, session_id: str, offset: int, least: float) -> tuple[bytes, bool]:
        """Also whether they are all."""
        lines = bytearray()
        while len(lines) < least:
            if not (more := await self._read(session_id, offset + len(lines))):
                return bytes(lines), True
            lines += more
        return bytes(lines), False

    async def _read_batch(self, session_id: str, seen: str | None, as_root: bool) -> tuple[bool, str | None]:
        before = bookmarks.decode(seen) if seen else Bookmark(session_id, session_id)
        mark, (length, checksum) = before, before.last_line
        lines, is_all = await self._lines(session_id, mark.offset - length, length + _BATCH_BYTES)
        if is_replaced := zlib.crc32(lines[:length]) != checksum:
            # All of it in one change, so that no claim finds its effects gone.
            mark, (lines, is_all) = Bookmark(session_id, session_id), await self._lines(session_id, 0, float("inf"))
        elif not (lines := lines[length:]):
            return True, seen
        if lines and not mark.offset:
            await self._begin(mark, lines, is_all)
        root, root_id = mark, mark.root_id if lines else before.root_id
        seen_bookmarks = {session_id: seen}
        if root_id != session_id and not as_root:
            text = seen_bookmarks[root_id] = await self.read(root_id, as_root=True)
            root = bookmarks.decode(text) if text else Bookmark(root_id, root_id)
        projection = await self._project(mark, root, lines)
        draft = Draft(self._tables.entries)
        if is_replaced:
            await draft.load([*await self._tables.recorded_in(session_id), *(id for id, _ in before.doubts.values())])
            for id in draft.entries:
                forget(draft.edit(id), session_id)
        await draft.load(ids := projection.ids)
        for id in ids:
            projection.apply(draft.edit(id))
        change, saved = await draft.change(), as_text(mark) if mark.offset else None
        change.seen_bookmarks = seen_bookmarks
        change.bookmark = BookmarkRow(session_id, mark.end, saved, root.id if mark.withholds else None)
        change.ended_holds, change.answered = ["*"] if is_replaced else list(projection.holds), projection.answered
        change.holds = [HoldRow(root.id, session_id, call, *hold) for call, hold in projection.holds.items() if hold]
        return await self._tables.save(change) and is_all, saved

    async def _begin(self, mark: Bookmark, lines: bytes, is_all: bool) -> None:
        """Nothing before a `fork` line shows that it is a copy, so look ahead. A fork is made all at once."""
        head = read_head(lines.removeprefix(codecs.BOM_UTF8).lstrip().partition(b"\n")[0])
        if head and head.root and is_session_id(head.root):
            mark.root_id = head.root
            return
        offset = 0
        while lines:
            for line in lines_with(b'"fork"', lines):
                if isinstance(parse(line, decoder), ev.Forked):
                    mark.own_from = offset + lines.rfind(line)
            offset += len(lines)
            lines = b"" if is_all else await self._read(mark.id, offset)

    async def _project(self, mark: Bookmark, root: Bookmark, lines: bytes) -> Projection:
        projection, events = Projection(mark, root), dict(_events(lines, mark.offset))
        known = dict(events)
        for offset in projection.lines_needed(events.items()):
            if earlier := await event_at(self._read_line, mark.id, offset):
                known[offset] = earlier
        for offset, event in events.items():
            projection.add(offset, event, known)
        last = lines[lines.rfind(b"\n", 0, -1) + 1 :]
        mark.offset, mark.last_line = mark.offset + len(lines), (len(last), zlib.crc32(last))
        return projection
