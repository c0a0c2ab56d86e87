"""The file store: `<id>.jsonl` for each session, and `<id>.inbox` while a root has mail."""

import asyncio
import os
from collections.abc import AsyncIterable, AsyncIterator, Callable, Collection, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from datetime import UTC, datetime

import msgspec

from outlast.core.ids import check_session_id, is_session_id
from outlast.errors import SessionBusy, SessionExists, StoreError
from outlast.journal.disk import Disk
from outlast.journal.linefile import LineFile, close_locked, open_locked, read_lines
from outlast.journal.store import Log, Writer
from outlast.journal.summary import Head, SessionState, Summary, read_head, read_rest, summarize

_POLL_SECONDS = 0.05
_INBOX_PATIENCE = 30
_GLANCE = 4096
"""More than a first line or a closing marker ever takes."""


class _Envelope(msgspec.Struct, omit_defaults=True):
    item: str
    claim: str | None = None


class FileStore:
    def __init__(self, folder: str | os.PathLike[str], disk: Disk | None = None) -> None:
        self.folder = os.path.abspath(os.path.expanduser(folder))
        self.disk = disk or Disk()

    def locate(self, session_id: str) -> str:
        return f"{self.folder}/{check_session_id(session_id)}.jsonl"

    def inbox_path(self, root_id: str) -> str:
        return f"{self.folder}/{check_session_id(root_id)}.inbox"

    @contextmanager
    def explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StoreError(f"Cannot use the store at {error.filename or self.folder}: {error.strerror}.") from error

    def _read(self, path: str, offset: int) -> bytes:
        with self.explained():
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

    async def wait(self, session_id: str, size: int) -> None:
        await asyncio.sleep(_POLL_SECONDS)

    def _make_folder(self, path: str) -> None:
        if not self.disk.exists(path):
            self._make_folder(os.path.dirname(path))
            with suppress(FileExistsError):
                self.disk.make_folder(path)
            self.disk.sync_folder(os.path.dirname(path))

    async def _lock(self, path: str) -> int | None:
        with self.explained():
            if not self.disk.exists(self.folder):
                await self.disk.offload(self._make_folder, self.folder)
            return open_locked(self.disk, path)

    async def acquire(self, root_id: str, takeover: int | None = None) -> Writer:
        descriptor = await self._lock(self.locate(root_id))
        if descriptor is None:
            raise SessionBusy(f"Session {root_id} is being run by another writer.")
        return _Writer(self, root_id, descriptor)

    async def create(self, session_id: str, lines: AsyncIterable[bytes], replacing: int = 0) -> None:
        path = self.locate(session_id)
        descriptor = await self._lock(path)
        draft = LineFile(self.disk, f"{path}.draft", 0)
        try:
            if descriptor is None or await self.read(session_id, replacing):
                raise SessionExists(f"Session {session_id} already exists.")
            with self.explained():
                try:
                    await draft.adopt()
                    async for chunk in lines:
                        await draft.append(chunk)
                except BaseException:
                    for leftover in [f"{path}.draft"] if replacing else [f"{path}.draft", path]:
                        with suppress(OSError):
                            self.disk.remove(leftover)
                    raise
                self.disk.rename(f"{path}.draft", path)
                await self.disk.offload(self.disk.sync_folder, self.folder)
        finally:
            await draft.close()
            if descriptor is not None:
                close_locked(self.disk, descriptor)

    # The inbox

    def _envelopes(self, root_id: str) -> tuple[list[_Envelope], int]:
        path, data = self.inbox_path(root_id), bytearray()
        while chunk := self._read(path, len(data)):
            data += chunk
        try:
            return msgspec.json.Decoder(_Envelope).decode_lines(data), len(data)
        except ValueError as error:
            raise StoreError(f"The inbox {path} is damaged ({error}). Remove it, and send its items again.") from error

    @asynccontextmanager
    async def locked_inbox(self, root_id: str) -> AsyncIterator[tuple[list[_Envelope], int]]:
        for _ in range(_INBOX_PATIENCE * 200):
            if (descriptor := await self._lock(self.inbox_path(root_id))) is not None:
                break
            await asyncio.sleep(0.005)
        else:
            raise StoreError(f"Another process has held {self.inbox_path(root_id)} for {_INBOX_PATIENCE} seconds.")
        try:
            yield self._envelopes(root_id)
        finally:
            close_locked(self.disk, descriptor)

    async def post(self, root_id: str, item: bytes, claim: str | None = None) -> bytes | None:
        async with self.locked_inbox(root_id) as (envelopes, size):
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
                with self.explained():
                    self.disk.remove(self.inbox_path(root_id))
            return [envelope.item.encode() for envelope in envelopes]

    # Lists

    async def summary(self, session_id: str) -> Summary | None:
        with self.explained():
            return self._summary(session_id, self.disk.exists(self.inbox_path(session_id)))

    async def summaries(
        self,
        *,
        states: Collection[SessionState] = (),
        unsettled: bool = False,
        after: str = "",
        limit: int | None = None,
    ) -> list[Summary]:
        def wanted(summary: Summary) -> bool:
            return (not states or summary.state in states) and not (unsettled and summary.settled)

        with self.explained():
            return await self.disk.offload(self._summaries, wanted, after, limit)

    def _summaries(self, wanted: Callable[[Summary], bool], after: str, limit: int | None) -> list[Summary]:
        try:
            names = set(self.disk.names(self.folder))
        except FileNotFoundError:
            return []
        found: list[Summary] = []
        for id in sorted(name[:-6] for name in names if name.endswith(".jsonl")):
            if len(found) == limit:
                break
            if id <= after or not is_session_id(id):
                continue
            try:
                summary = self._summary(id, f"{id}.inbox" in names)
            except OSError as error:
                summary = Summary(id=id, state="damaged", updated=datetime.fromtimestamp(0, UTC), detail=error.strerror)
            if summary and not summary.parent and wanted(summary):
                found.append(summary)
        return found

    def _summary(self, session_id: str, mail: bool) -> Summary | None:
        disk = self.disk
        try:
            descriptor = disk.open(f"{self.folder}/{session_id}.jsonl", os.O_RDONLY)
        except FileNotFoundError:
            return None
        try:
            stat = disk.stat(descriptor)
            start = disk.read(descriptor, _GLANCE, 0)
            end = start if stat.st_size <= _GLANCE else disk.read(descriptor, _GLANCE, stat.st_size - _GLANCE)
            first, ended, _ = start.removeprefix(b"\xef\xbb\xbf").lstrip().partition(b"\n")
            head, rest = read_head(first), read_rest(end.rstrip().rpartition(b"\n")[2])
            if not head and not ended and stat.st_size <= _GLANCE:
                if not mail:
                    return None  # Its first line was never finished.
                head = Head(agent="")
            live = not rest and (self._held(head.root) if head and head.root else disk.is_locked(descriptor))
        finally:
            disk.close(descriptor)
        return summarize(session_id, head, rest, datetime.fromtimestamp(stat.st_mtime, UTC), live=live, mail=mail)

    def _held(self, root_id: str) -> bool:
        try:
            descriptor = self.disk.open(self.locate(root_id), os.O_RDONLY)
        except FileNotFoundError:
            return False
        try:
            return self.disk.is_locked(descriptor)
        finally:
            self.disk.close(descriptor)


class _Writer:
    def __init__(self, store: FileStore, root_id: str, descriptor: int) -> None:
        self._store, self._root_id = store, root_id
        self._descriptor: int | None = descriptor
        self._inbox = store.inbox_path(root_id)
        self._logs: dict[str, LineFile] = {}

    async def open(self, session_id: str, size: int) -> Log:
        if earlier := self._logs.get(session_id):
            await earlier.close()
        log = self._logs[session_id] = LineFile(self._store.disk, self._store.locate(session_id), size)
        await log.adopt()
        return log

    def has_mail(self) -> bool:
        return self._store.disk.exists(self._inbox)

    async def clear_mail(self, items: Collection[bytes]) -> None:
        disk, done = self._store.disk, set(items)
        async with self._store.locked_inbox(self._root_id) as (envelopes, _):
            rest = [envelope for envelope in envelopes if envelope.item.encode() not in done]
            with self._store.explained():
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

    async def release(self) -> None:
        for log in self._logs.values():
            await log.close()
        if self._descriptor is not None:
            with suppress(OSError):
                close_locked(self._store.disk, self._descriptor)
        self._descriptor = None
