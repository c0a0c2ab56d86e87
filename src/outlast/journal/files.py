"""The file store: `<id>.jsonl` for each session, and `<id>.inbox` while a root has mail."""

import asyncio
import os
import secrets
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Collection
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, TypeVar

import msgspec

from outlast.core.ids import check_session_id
from outlast.core.ledger.claims import Claim
from outlast.errors import SessionBusy, SessionExists, StoreError
from outlast.journal import data, folder_lists, folder_processes
from outlast.journal.disk import Disk
from outlast.journal.folder_data import FolderData
from outlast.journal.folder_database import MemoryDatabase
from outlast.journal.folder_index import REPLACED, FolderIndex
from outlast.journal.folder_ledger import FolderTables
from outlast.journal.folder_log import FolderLog
from outlast.journal.folder_looks import FolderLook, FolderLooks
from outlast.journal.folder_summaries import is_tombstone, read_summary
from outlast.journal.ledger.store import Ledger, LedgerStore
from outlast.journal.ledger.tables import Tables
from outlast.journal.linefile import LineFile, make_folders, read_lines
from outlast.journal.query import ListsById, Page, SessionQuery
from outlast.journal.store import Log, ProcessState, Writer
from outlast.journal.summary import Summary

T = TypeVar("T")
_POLL_SECONDS = 0.05
_INBOX_PATIENCE = 30


class _Envelope(msgspec.Struct, omit_defaults=True):
    item: str
    claim: str | None = None


class _ExplainedErrors:
    """A context manager that turns an `OSError` into a `StoreError`."""

    def __init__(self, folder: str) -> None:
        self._folder = folder

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, OSError):
            raise StoreError(f"Cannot use the store at {error.filename or self._folder}: {error.strerror}.") from error


class FileStore(ListsById, LedgerStore):
    """Journals in one folder on a local disk, which is made on first use."""

    def __init__(self, folder: str | os.PathLike[str], disk: Disk | None = None) -> None:
        self.folder = os.path.abspath(os.path.expanduser(folder))
        self.disk, self.explained = disk or Disk(), _ExplainedErrors(self.folder)
        self.durable: dict[str, object] = {}
        """See `LineFile`."""
        self.index = FolderIndex(self.disk, self.folder, self.disk.database(f"{self.folder}/.index"))
        self._data = FolderData(self.disk, self.folder)
        self._owners = f"{self.folder}/.owners"
        self._looks = FolderLooks(self.index, self.process_state)
        self.writers: dict[str, _FileWriter] = {}

    def locate(self, session_id: str) -> str:
        return f"{self.folder}/{check_session_id(session_id)}.jsonl"

    def inbox_path(self, root_id: str) -> str:
        return f"{self.folder}/{check_session_id(root_id)}.inbox"

    def _read(self, path: str, offset: int) -> bytes:
        with self.explained:
            try:
                descriptor = self.disk.open(path, os.O_RDONLY)
            except FileNotFoundError:
                return b""
            try:
                return read_lines(self.disk, descriptor, offset)
            finally:
                self.disk.close(descriptor)

    async def read(self, session_id: str, offset: int = 0) -> bytes:
        return self._read(self.locate(session_id), offset)

    async def read_line(self, session_id: str, offset: int) -> bytes:
        lines = await self.read(session_id, offset)
        return lines[: lines.find(b"\n") + 1]

    async def wait(self, session_id: str, size: int) -> None:
        await asyncio.sleep(_POLL_SECONDS)

    async def _blocking(self, function: Callable[..., T], *args: Any) -> T:
        with self.explained:
            return await self.disk.offload(function, *args)

    async def _lock(self, root_id: str, path: str) -> int | None:
        with self.explained:
            if not self.disk.exists(self.folder):
                await self.disk.offload(make_folders, self.disk, self.folder)
            return await self.index.lock(root_id, path)

    async def acquire(self, root_id: str, takeover: int | None = None) -> Writer:
        descriptor = await self._lock(root_id, self.locate(root_id))
        if descriptor is None:
            raise SessionBusy(f"Session {root_id} is being run by another writer.")
        writer = self.writers[root_id] = _FileWriter(self, root_id, descriptor)
        return writer

    async def create(self, session_id: str, lines: AsyncIterable[bytes], replacing: int = 0) -> None:
        path = self.locate(session_id)
        descriptor = await self._lock(session_id, path)
        draft = LineFile(self.disk, f"{path}.draft", 0)
        try:
            if descriptor is None or await self.read(session_id, replacing):
                raise SessionExists(f"Session {session_id} already exists.")
            with self.explained:
                try:
                    await self.disk.offload(self._data.begin_creation, session_id)
                    await draft.adopt()
                    async for chunk in lines:
                        await draft.append(chunk)
                    await self.index.urge([session_id], REPLACED)
                except BaseException:
                    with suppress(OSError):
                        self._data.abandon_creation(session_id)
                    raise
                self.disk.rename(f"{path}.draft", path)
                await self.index.record_changes(session_id)  # Now, as the lock went with the old file.
                await self.index.note_replacement(session_id)
                await self.disk.offload(self.disk.sync_folder, self.folder)
                self._data.end_creation(session_id)
        finally:
            await draft.close()
            if descriptor is not None:
                await self.index.unlock(session_id, descriptor)

    # The inbox

    def _envelopes(self, root_id: str) -> tuple[list[_Envelope], int]:
        path, lines = self.inbox_path(root_id), bytearray()
        while chunk := self._read(path, len(lines)):
            lines += chunk
        try:
            return msgspec.json.Decoder(_Envelope).decode_lines(lines), len(lines)
        except ValueError as error:
            raise StoreError(f"The inbox {path} is damaged ({error}). Remove it, and send its items again.") from error

    @asynccontextmanager
    async def _inbox_lock(self, root_id: str) -> AsyncIterator[None]:
        for _ in range(_INBOX_PATIENCE * 200):
            if (descriptor := await self._lock(root_id, self.inbox_path(root_id))) is not None:
                break
            await asyncio.sleep(0.005)
        else:
            raise StoreError(f"Another process has held {self.inbox_path(root_id)} for {_INBOX_PATIENCE} seconds.")
        try:
            yield
        finally:
            await self.index.unlock(root_id, descriptor)

    @asynccontextmanager
    async def locked_inbox(self, root_id: str) -> AsyncIterator[tuple[list[_Envelope], int]]:
        async with self._inbox_lock(root_id):
            yield self._envelopes(root_id)

    async def post(self, root_id: str, item: bytes, claim: str | None = None) -> bytes | None:
        async with self.locked_inbox(root_id) as (envelopes, size):
            with self.explained:  # A deletion writes its tombstone first, and then waits for this lock.
                if is_tombstone(self.disk, self.folder, root_id):
                    with suppress(FileNotFoundError):
                        self.disk.remove(self.inbox_path(root_id))
                    raise data.was_deleted(root_id)
            inbox = LineFile(self.disk, self.inbox_path(root_id), size)
            try:
                await inbox.adopt()
                for envelope in envelopes:
                    if claim is not None and envelope.claim == claim:
                        return envelope.item.encode()
                await inbox.append(msgspec.json.encode(_Envelope(item.decode(), claim)) + b"\n")
                return None
            finally:
                await inbox.close()

    async def inbox(self, root_id: str) -> list[bytes]:
        if not self.disk.exists(self.inbox_path(root_id)):
            return []
        # Under the lock, so that no item is seen that a failed sync then takes back.
        async with self.locked_inbox(root_id) as (envelopes, _):
            if not envelopes:
                with self.explained:
                    self.disk.remove(self.inbox_path(root_id))
            return [envelope.item.encode() for envelope in envelopes]

    # Lists

    async def summary(self, session_id: str) -> Summary | None:
        with self.explained:
            return read_summary(self.disk, self.folder, check_session_id(session_id))

    async def sessions(self, query: SessionQuery) -> Page:
        with self.explained:
            if not self._is_in_use():
                return Page([], {})
            page, with_detail = await self._usable_index().read(partial(folder_lists.select, query=query))
        return replace(page, sessions=[self._detailed(s) if s.id in with_detail else s for s in page.sessions])

    async def reindex(self) -> None:
        """Build the index again from the journals, as is needed after one was changed in place by hand."""
        with self.explained:
            if self._is_in_use():
                self.index.database.discard()
                await self.index.read(lambda db: None)
                await self._with_ledger(Ledger.catch_up)

    def _usable_index(self) -> FolderIndex:
        writable = self.disk.is_writable(self.folder)
        return self.index if writable else FolderIndex(self.disk, self.folder, MemoryDatabase())

    def _is_in_use(self) -> bool:
        """A look at a folder that is no store must leave nothing there."""
        with suppress(FileNotFoundError):
            has_index = self.disk.exists(f"{self.folder}/.index")
            return has_index or any(name.endswith(".jsonl") for name in self.disk.names(self.folder))
        return False

    def _detailed(self, summary: Summary) -> Summary:
        try:
            now = read_summary(self.disk, self.folder, summary.id)
        except OSError as error:
            return msgspec.structs.replace(summary, detail=error.strerror)
        return msgspec.structs.replace(summary, detail=now.detail) if now and now.state == summary.state else summary

    # The ledger

    async def _ledger_tables(self, claim: Claim | None) -> Tables:
        if claim:
            look = await self._looks.for_claim(claim, await self._claimant(), is_plain=False)
            if claim.is_recorded and (writer := self.writers.get(claim.root_id)):
                writer.claims[claim.call.encode()] = look
            return FolderTables(self.index, look.token, bool(look.urgent))
        if not self._is_in_use():
            empty = FolderIndex(self.disk, self.folder, MemoryDatabase())
            return FolderTables(empty, await empty.token())
        look = await FolderLooks(index := self._usable_index(), self.process_state).take()
        return FolderTables(index, look.token, bool(look.urgent))

    async def _with_ledger(self, work: Callable[[Ledger], Awaitable[T]], claim: Claim | None = None) -> T:
        with self.explained:
            return await super()._with_ledger(work, claim)

    async def _is_clear(self, claim: Claim) -> bool:
        try:
            return (await self._looks.for_claim(claim, await self._claimant(), is_plain=True)).clears(claim)
        except OSError:  # The slow way explains it.
            return False

    async def _claimant(self) -> str:
        """The id under which this process began its run."""
        return folder_processes.last_id(self._owners) or await self.process_id()

    def _writer_of(self, root_id: str) -> str | None:
        return writer.id if (writer := self.writers.get(root_id)) else None

    # Processes

    async def process_id(self) -> str:
        with suppress(OSError):
            if id := folder_processes.known_id(self.disk, self._owners):
                return id
        await self._blocking(make_folders, self.disk, self._owners)
        return await self._blocking(folder_processes.register, self.disk, self._owners)

    async def process_state(self, process_id: str) -> ProcessState:
        with self.explained:
            return folder_processes.state(self.disk, self._owners, process_id)

    # Snapshots, blobs and deletion

    async def save_snapshot(self, root_id: str, session_id: str, snapshot: bytes) -> None:
        await self._blocking(self._data.save_snapshot, root_id, session_id, snapshot)

    async def load_snapshot(self, root_id: str, session_id: str) -> bytes | None:
        if not self._data.has_snapshot(root_id, session_id):  # As for most sessions, which is not worth a thread.
            return None
        return await self._blocking(self._data.load_snapshot, root_id, session_id)

    async def put_blob(self, root_id: str, blob: bytes) -> str:
        return await self._blocking(self._data.put_blob, root_id, blob)

    async def get_blob(self, root_id: str, name: str) -> bytes | None:
        return await self._blocking(self._data.get_blob, root_id, name)

    async def blob_names(self, root_id: str) -> list[str]:
        return await self._blocking(self._data.blob_names, root_id)

    async def delete(self, root_id: str, size: int | None = None) -> None:
        # A cancelled caller must not release the lock while a thread is still replacing the journal.
        await asyncio.shield(self._delete(root_id, size))

    async def _delete(self, root_id: str, size: int | None) -> None:
        data.check_deletable(root_id, await self.summary(root_id))  # Before the lock, which would make the file.
        writer = await self.acquire(root_id)
        try:
            if (summary := data.check_deletable(root_id, await self.summary(root_id))).state != "deleted":
                if size is not None and await self.read(root_id, size):
                    raise data.changed_meanwhile(root_id)
                children = await self._blocking(self._data.descendants, root_id)
                tombstone = data.tombstone(
                    root_id, summary.agent, summary.created_by, await self._retained(root_id, children)
                )
                async with self._inbox_lock(root_id):  # So that no sender is told yes between the look and the end.
                    if size is not None and summary.state != "ended" and self._envelopes(root_id)[0]:
                        raise data.changed_meanwhile(root_id)
                    await self.index.urge([root_id], REPLACED)
                    await self._blocking(self._data.begin_deletion, root_id, children, tombstone)
        finally:
            await writer.release()
        await self._finish_deletion(root_id)
        await self._remove_leftovers()
        await self._forget_deleted()

    async def finish_deletions(self) -> None:
        await self._remove_leftovers()
        await self._trim_tombstones()

    async def _remove_leftovers(self) -> None:
        for root_id in await self._blocking(self._data.interrupted_deletions):
            await self._finish_deletion(root_id)
        for session_id in await self._blocking(self._data.unfinished_creations):
            descriptor = await self._lock(session_id, self.locate(session_id))
            if descriptor is not None:  # Else it is still being made.
                try:
                    with self.explained:  # Not in a thread, which a cancel would leave running without the lock.
                        self._data.abandon_creation(session_id)
                finally:
                    await self.index.unlock(session_id, descriptor)

    async def _finish_deletion(self, root_id: str) -> None:
        async with self._inbox_lock(root_id):
            with self.explained:
                await self.index.note_children(root_id, children := self._data.children_to_delete(root_id))
                await self.index.urge(children, REPLACED)
            await self._blocking(self._data.finish_deletion, root_id)


class _FileWriter:
    def __init__(self, store: FileStore, root_id: str, descriptor: int) -> None:
        self._store, self._root_id = store, root_id
        self._descriptor: int | None = descriptor
        self._inbox = store.inbox_path(root_id)
        self._logs: dict[str, FolderLog] = {}
        self.claims: dict[bytes, FolderLook] = {}
        """See `FolderLog`."""

    @cached_property
    def id(self) -> str:
        return secrets.token_hex(8)

    def found_unchanged(self, size: int, last_line: bytes) -> bool:
        if self._descriptor is None or (size and not last_line):
            return False
        with self._store.explained:
            return self._store.disk.read(self._descriptor, len(last_line) + 1, size - len(last_line)) == last_line

    async def open(self, session_id: str, size: int) -> Log:
        if earlier := self._logs.get(session_id):
            await earlier.close()
        store = self._store
        if session_id != self._root_id:
            with store.explained:
                await store.index.note_children(self._root_id, [session_id])
        file = LineFile(store.disk, store.locate(session_id), size, store.durable)
        log = self._logs[session_id] = FolderLog(self.claims, store.index, session_id, file, size)
        await file.adopt()
        return log

    def has_mail(self) -> bool:
        return self._store.disk.exists(self._inbox)

    async def clear_mail(self, items: Collection[bytes]) -> None:
        disk, done = self._store.disk, set(items)
        async with self._store.locked_inbox(self._root_id) as (envelopes, _):
            rest = [envelope for envelope in envelopes if envelope.item.encode() not in done]
            with self._store.explained:
                if not rest:
                    disk.remove(self._inbox)
                    return
                draft = LineFile(disk, f"{self._inbox}.draft", 0)
                try:
                    await draft.adopt()
                    await draft.append(msgspec.json.Encoder().encode_lines(rest))
                finally:
                    await draft.close()
                disk.rename(f"{self._inbox}.draft", self._inbox)

    def expect_release(self) -> None:
        """A release costs no sync here."""

    async def release(self) -> None:
        for log in self._logs.values():
            await log.close()
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            if self._store.writers.get(self._root_id) is self:
                del self._store.writers[self._root_id]
            await self._store.index.unlock(self._root_id, descriptor)
