"""Keeping the file store's database in step with its journals, which do not commit together with it.

A journal is *noted* by the time that its lock is taken, and so before it can change. Whoever needs the tables
first reads the noted journals again, and drops the notes of those that nobody holds. The folder's *stamp* shows
changes that were never noted, and then every journal is compared with its row.
"""

import asyncio
from collections.abc import Collection
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from sqlite3 import Connection
from typing import TypeVar

from outlast.core.ids import is_session_id
from outlast.errors import StoreError
from outlast.events import FORMAT
from outlast.journal import folder_lists
from outlast.journal.disk import Disk, FileSignature
from outlast.journal.folder_database import IndexDatabase, Work
from outlast.journal.folder_summaries import read_ends
from outlast.journal.linefile import close_locked, is_held, open_locked
from outlast.journal.summary import Summary

T = TypeVar("T")
_BATCH = 64
"""How many journals one transaction reads, and how many notes writers add before one of them catches up."""
_old_formats_compared: set[str] = set()
REPLACED = 2**62
"""As `urgent_until`: a journal that is about to be replaced has not been read until its lock is free."""
_URGE = """
    insert into unread (session_id, urgent_until) values (?, ?)
    on conflict (session_id) do update set urgent_until = {}
"""
_URGE_AT_LEAST = _URGE.format("max(coalesce(urgent_until, 0), excluded.urgent_until)")
_BEFORE_LOCKING = """
    select stamp, unexplained, ?1 in (select id from notes), ?1 in (select root_id from claimants) from folder
"""


class FolderIndex:
    def __init__(self, disk: Disk, folder: str, database: IndexDatabase) -> None:
        self._disk, self._folder, self.database = disk, folder, database
        self._stamp: str | None = None
        """The last that this object knows to be on record."""
        self._catch_up_is_due = False

    # For writers

    async def lock(self, root_id: str, path: str) -> int | None:
        """Lock a root's journal or its inbox, and note the journal. None if another has the lock."""
        descriptor, is_new = None, False

        def work(db: Connection) -> tuple[int, bool]:
            nonlocal descriptor, is_new
            stamp, unexplained, is_noted, has_claimant = db.execute(_BEFORE_LOCKING, (root_id,)).fetchone()
            if is_stale := stamp != self._disk.stamp(self._folder):
                unexplained = self._check_stamp(db)
            if not (is_noted or self._disk.exists(path)):  # A kill would take the note back, and leave the new file.
                self._note(db, root_id)
                is_new = True
                return unexplained, False
            if descriptor is None:
                descriptor = open_locked(self._disk, path)
            if descriptor is not None:
                if is_stale or is_new or not is_noted:
                    self._note(db, root_id)
                else:
                    self._stamp = stamp
                if has_claimant and path.endswith(".jsonl"):
                    db.execute("delete from claimants where root_id = ?", (root_id,))
            return unexplained, True

        try:
            has_tried = False
            while not has_tried:
                unexplained, has_tried = await self.database.transact(work)
                if unexplained:
                    self.database.announce()
        except BaseException:
            if descriptor is not None:
                close_locked(self._disk, descriptor)
            raise
        return descriptor

    async def note_children(self, root_id: str, session_ids: Collection[str]) -> None:
        """Call it before their journals are made, written or removed. The caller holds one of the root's locks."""

        def work(db: Connection) -> None:
            for id in session_ids:
                # Until it has a first line, only this row tells whose lock keeps the note.
                db.execute("insert or ignore into journals values (?, ?, -1, 0, 0, 0, 0, 0)", (id, root_id))
                self._note(db, id)

        await self.database.transact(work)

    async def urge(self, session_ids: Collection[str], size: int) -> None:
        """Have claims read these journals until they have this size. The caller holds their lock, and writes next."""
        query = _URGE.format("excluded.urgent_until")
        await self.database.transact(lambda db: db.executemany(query, [(id, size) for id in session_ids]).close())
        self.database.announce()

    async def note_replacement(self, session_id: str) -> None:
        """Follows `urge` with `REPLACED`, so that the journal does not stay urgent under its next writer."""
        query = "update unread set urgent_until = ? where session_id = ? and urgent_until = ?"
        with suppress(OSError, StoreError):
            await self.database.transact(
                lambda db: db.execute(query, (self._size(session_id), session_id, REPLACED)).close()
            )

    async def record_changes(self, root_id: str) -> None:
        """Answer for the names that changed in the folder under a lock. If this fails, the journals are compared."""
        with suppress(OSError, StoreError):
            if self._disk.stamp(self._folder) != self._stamp:
                await self.database.transact(partial(self._note, session_id=root_id))

    async def unlock(self, root_id: str, descriptor: int) -> None:
        """The note stays, so a tree that is taken again soon, as a guard's is, costs no write."""
        try:
            await self.record_changes(root_id)
        finally:
            with suppress(OSError):
                close_locked(self._disk, descriptor)
        if self._catch_up_is_due:  # So that the first reader of a store does not find every journal noted.
            self._catch_up_is_due = False
            with suppress(OSError, StoreError):
                await self.read_noted()

    def _note(self, db: Connection, session_id: str) -> None:
        is_new = db.execute("insert or ignore into notes values (?)", (session_id,)).rowcount
        recorded, notes_left = db.execute("select stamp, notes_left from folder").fetchone()
        if is_new:
            self._disk.touch(self._folder)  # So that no database without this note has the right stamp.
            self._catch_up_is_due |= notes_left <= 1
            db.execute("update folder set notes_left = ?", (notes_left - 1 or _BATCH,))
        elif self._disk.stamp(self._folder) != recorded:
            self._disk.touch(self._folder)
        else:
            self._stamp = recorded
            return
        self._record_stamp(db)

    def _record_stamp(self, db: Connection) -> None:
        self._stamp = self._disk.stamp(self._folder)
        db.execute("update folder set stamp = ?", (self._stamp,))

    def _check_stamp(self, db: Connection) -> int:
        """Returns `unexplained`. A writer that is at work explains a wrong stamp, and will record the right one."""
        stamp, unexplained = db.execute("select stamp, unexplained from folder").fetchone()
        if stamp != self._disk.stamp(self._folder):
            if any(self._is_locked(id) for (id,) in db.execute("select id from notes").fetchall()):
                return int(unexplained)
            self._disk.touch(self._folder)
            self._record_stamp(db)
            is_new_store = stamp is None and not any(name.endswith(".jsonl") for name in self._disk.names(self._folder))
            db.execute("update folder set unexplained = ?", (unexplained := 0 if is_new_store else unexplained + 1,))
        return int(unexplained)

    def _is_locked(self, root_id: str) -> bool:
        with suppress(PermissionError, IsADirectoryError):
            return any(is_held(self._disk, f"{self._folder}/{root_id}.{kind}") for kind in ("jsonl", "inbox"))
        return False

    async def token(self) -> int:
        query = "select token from folder"
        return await self.database.transact(lambda db: int(db.execute(query).fetchone()[0]), write=False)

    def has_writer(self, root_id: str) -> bool:
        return is_held(self._disk, f"{self._folder}/{root_id}.jsonl")

    def may_change(self, db: Connection, session_id: str) -> bool:
        known = db.execute("select root_id from journals where id = ?", (session_id,)).fetchone()
        return self._is_locked(session_id) or bool(known and self._is_locked(known[0]))

    # For readers

    async def read(self, work: Work[T]) -> T:
        """Run `work` on tables that hold every write that was finished before this call."""

        def if_complete(db: Connection) -> tuple[T] | None:
            # A database that was replaced since the catch-up has other rows, or none.
            return (work(db),) if db.execute("select token from folder").fetchone()[0] == token else None

        while True:
            token = await self._catch_up()
            if answer := await self.database.transact(if_complete, write=False):
                return answer[0]

    async def _catch_up(self) -> int:
        """Returns the token of the database that it began with."""
        token, is_current = await self.database.transact(self._status, write=False)
        if not is_current:
            await self.compare(token)
            await self.read_noted()
        return token

    def needs_comparing(self, stamp: str | None) -> bool:
        """Apart from `unexplained`. One who holds a lock gives no recorded stamp, since taking it checked that."""
        return self._folder not in _old_formats_compared or bool(stamp and stamp != self._disk.stamp(self._folder))

    async def compare(self, token: int) -> None:
        """Note the journals that have changed with no note."""
        if unexplained := await self.database.transact(self._check_stamp):
            self.database.announce()
            found = await self._disk.offload(self._signatures)
            await self.database.transact(partial(self._note_differences, found=found, since=(token, unexplained)))
        elif self._folder not in _old_formats_compared:
            await self.database.transact(self._note_old_formats)
            self.database.announce()
        _old_formats_compared.add(self._folder)

    def urge_calls(self, db: Connection) -> None:
        """After a death, and after `read_noted`: have claims read each journal in which a call may have run on."""
        ids = db.execute("select session_id from unread where has_calls").fetchall()
        db.executemany(_URGE_AT_LEAST, [(id, self._size(id)) for (id,) in ids])

    def _size(self, session_id: str) -> int:
        return signature.size if (signature := self.signature(session_id)) else 0

    def _note_strange(self, db: Connection, session_ids: Collection[str]) -> None:
        """No claim announced what has been written to these."""
        db.executemany("insert or ignore into notes values (?)", zip(session_ids, strict=True))
        db.executemany(_URGE_AT_LEAST, [(id, self._size(id)) for id in session_ids])

    def _status(self, db: Connection) -> tuple[int, bool]:
        query = "select token, stamp, unexplained or exists (select 1 from notes) from folder"
        token, stamp, has_work = db.execute(query).fetchone()
        return token, not has_work and stamp == self._disk.stamp(self._folder) and self._folder in _old_formats_compared

    def _signatures(self) -> dict[str, tuple[int, ...]]:
        """Of each journal, with whether it has mail."""
        names, found = set(self._disk.names(self._folder)), dict[str, tuple[int, ...]]()
        for name in names:
            if name.endswith(".jsonl") and is_session_id(id := name[:-6]):
                found[id] = (*(self.signature(id) or ()), f"{id}.inbox" in names)
        return found

    def signature(self, session_id: str) -> FileSignature | None:
        return self._disk.signature(f"{self._folder}/{session_id}.jsonl")

    def _note_differences(self, db: Connection, found: dict[str, tuple[int, ...]], since: tuple[int, int]) -> None:
        known = {row[0]: row[1:] for row in db.execute("select id, size, modified, inode, mail from journals")}
        differing = sorted(id for id in known.keys() | found.keys() if known.get(id) != found.get(id))
        self._note_strange(db, differing)
        db.execute("update folder set unexplained = 0 where token = ? and unexplained = ?", since)

    def _note_old_formats(self, db: Connection) -> None:
        """An earlier release can append to these journals, and to no others, without changing the folder's stamp."""
        rows = db.execute("select id, size, modified, inode from journals where old_format").fetchall()
        self._note_strange(db, [row[0] for row in rows if self.signature(row[0]) != row[1:]])

    async def read_noted(self) -> None:
        after: str | None = ""
        while after := await self.database.transact(partial(self._read_batch, after=after)):
            await asyncio.sleep(0.001)  # Let other tasks and processes in.

    def _read_batch(self, db: Connection, after: str | None) -> str | None:
        """Returns the last id, if there may be more."""
        noted = db.execute("select id from notes where id > ? order by id limit ?", (after, _BATCH)).fetchall()
        for (id,) in noted:
            try:
                if not self._read(db, id):
                    db.execute("delete from notes where id = ?", (id,))
            except OSError as error:  # It fails no list, and its note stays, as the trouble may pass.
                db.execute("insert or replace into journals values (?1, ?1, -1, 0, 0, 0, 0, 0)", (id,))
                damaged = Summary(id=id, state="damaged", updated=datetime.fromtimestamp(0, UTC), detail=error.strerror)
                folder_lists.put(db, id, damaged)
        if len(noted) == _BATCH:
            return str(noted[-1][0])
        # With many trees open, catching up must not cost each writer more.
        wanted = max(_BATCH, db.execute("select count(*) from notes").fetchone()[0])
        db.execute("update folder set notes_left = ?1 where notes_left <> ?1", (wanted,))
        return None

    def _read(self, db: Connection, id: str) -> bool:
        """Bring one journal's rows up to date. Returns whether it is locked, and so may change again."""
        query = "select root_id, size, modified, inode, mail, locked from journals where id = ?"
        known = db.execute(query, (id,)).fetchone()
        root_id = known[0] if known else id
        # The lock first: if it is free, nobody can take it, and so change what is read, until this transaction ends.
        locked = self._is_locked(root_id)
        signature, mail = self.signature(id), self._disk.exists(f"{self._folder}/{id}.inbox")
        if signature is None:
            if not locked:
                db.execute("delete from journals where id = ?", (id,))
            folder_lists.put(db, id, None)
        elif known != (root_id, *signature, mail, locked):
            ends = read_ends(self._disk, self._folder, id, mail)
            if ends and ends.root_id != root_id:
                root_id, locked = ends.root_id, locked or self._is_locked(ends.root_id)
            row = id, root_id, *signature, mail, locked, bool(ends and ends.format < FORMAT)
            db.execute("insert or replace into journals values (?, ?, ?, ?, ?, ?, ?, ?)", row)
            folder_lists.put(db, id, ends.summary if ends and not ends.summary.parent else None)
            query = "insert into unread values (?1, null, ?2) on conflict (session_id) do update set has_calls = ?2"
            db.execute(query, (id, bool(ends and ends.has_calls)))
        return locked
