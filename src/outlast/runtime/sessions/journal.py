"""One session's journal, folded. `record` changes the state at once, and no effect may follow before `sync`."""

import asyncio
import copy
import logging
from collections.abc import Callable
from contextlib import suppress
from itertools import accumulate
from typing import TypeVar

from msgspec.structs import replace

from outlast import events as ev
from outlast.core.operations.phases import Inconsistent
from outlast.core.state.rewinds import CheckpointNotKept, Rewinds
from outlast.core.state.session import State
from outlast.core.state.snapshot import pack
from outlast.core.tree.state import TreeState, leaves_children_alone
from outlast.errors import HandleError, JournalDamaged, JournalWriteError
from outlast.journal import Log, Store, Writer, attachments, codec
from outlast.runtime import clock, logs, metrics
from outlast.runtime.sessions import long_texts, snapshots
from outlast.runtime.sessions.blobs import JournalBlobs
from outlast.runtime.sessions.line_index import LineIndex
from outlast.runtime.sessions.snapshots import Snapshot

E = TypeVar("E", bound=ev.Event)
Listener = Callable[[ev.Event], object]
log = logging.getLogger("outlast")


class Journal:
    def __init__(self, store: Store, session_id: str, root: "Journal | None" = None) -> None:
        self.store, self.id, self.root = store, session_id, root
        self.listeners: tuple[Listener, ...] = ()
        self.on_record: Listener | None = None
        """Unlike a listener, it is called as soon as the state has the event."""
        self.timed_from: float | None = None
        """While this is set, each event records how long it came after this time on the event loop's clock."""
        self._log: Log | None = None
        self._reset([])

    def _reset(self, marks: list[int], state: State | None = None) -> None:
        self.state = state or State(rewinds=Rewinds.to(marks))
        self.forget_children()
        self.size = self._lines = self._synced = 0
        self._last_line = b""
        self._has_begun = False
        self.index = LineIndex()
        self._blobs = JournalBlobs(self.store)
        self._snapshot_end = self._snapshot_size = 0
        self.branches: dict[str, list[str]] = {}
        """In a root: `pending.branches`, as last seen. It says only where to look first."""
        self._has_new_branches = False
        self._unsynced: list[tuple[ev.Event, bytes]] = []
        self._waiting: list[asyncio.Future[None]] | None = None
        """Those who wait for the flush in progress. None if there is none."""
        self._failure: BaseException | None = None

    def forget_children(self) -> None:
        self.tree = TreeState(self.state)
        self.children: dict[str, Journal] = {}
        """In a root: its working sub-agents at any depth, as far as they have been read."""
        self.has_all_children = False
        """Whether all have been read, and no other writer has since begun a run that may move one."""

    # Reading

    async def refresh(self, writer: Writer | None = None) -> None:
        """Fold what others have appended, starting from a snapshot if nothing has been folded yet.

        A root's new `writer` may know that there is nothing to read.
        """
        is_current = writer and writer.found_unchanged(self.size, self._last_line)
        if self._has_begun and (is_current or await self._try_reading_on()):
            return
        await self._restore()
        if not await self._try_reading_on():
            await self.reload()

    async def _try_reading_on(self) -> bool:
        try:
            await self._read_on()
            return True
        except (CheckpointNotKept, JournalDamaged):
            return False  # What looks like damage may be a torn tail that a writer replaced between two reads.
        except BaseException:
            self._reset([])
            raise

    async def reload(self, *marks: int) -> None:
        """Fold from the start, keeping the context at each checkpoint that is or will be rewound to."""
        try:
            events = codec.scan(self.store, self.id, attachments=False)
            self._reset([*[event.to async for event in events if isinstance(event, ev.Rewound)], *marks])
            await self._read_on()
        except BaseException as error:
            self._reset([])
            if not isinstance(error, CheckpointNotKept):
                raise
            await self.reload(*marks)  # Another rewind landed between the two passes.

    async def _read_on(self) -> None:
        follower = codec.Follower(self.store, self.id, codec.Place(self.state.seq + 1, self.size, self._lines))
        self._has_begun = True
        async for chunk, events in follower.read(self._last_line):
            starts = list(accumulate((len(line) + 1 for line in chunk.split(b"\n")), initial=self.size))
            for number, event in events:
                self.index.note(event, starts[number - self._lines - 1], starts[number - self._lines], number - 1)
                try:
                    self.state.apply(event)
                    self.has_all_children = self.has_all_children and leaves_children_alone(event)
                    if self.tree.children or self.tree.resting:
                        self.tree.note(self.state, event)
                except (Inconsistent, HandleError) as error:
                    raise codec.damaged(follower.where, number, error) from error
                if event.seq == 1 and self.state.id != self.id:
                    raise JournalDamaged(
                        f"{follower.where} is the journal of session {self.state.id}: give it that name back."
                    )
            self.size, self._lines = self.size + len(chunk), self._lines + chunk.count(b"\n")
            self._last_line = chunk[chunk.rfind(b"\n", 0, -1) + 1 :] or self._last_line
            self._synced = self.state.seq
            self._blobs.has_references |= attachments.MARK in chunk

    async def is_unchanged(self) -> bool:
        return await self.store.read(self.id, self.size - len(self._last_line)) == self._last_line

    async def read_first_line(self) -> None:
        """Fold no more than that, if it can be read. It says whose session this is, even if the rest is damaged."""
        self._reset([])
        with suppress(JournalDamaged, Inconsistent):
            for _, event in codec.decode(await self.store.read_line(self.id, 0), "", 0):
                self.state.apply(event)

    async def event(self, seq: int) -> ev.Event | None:
        """One event that the state no longer holds."""
        place = self.index.before(seq)
        if place.seq == seq:
            line = await self.store.read_line(self.id, place.offset)
            for _, event in codec.decode(line, self.store.locate(self.id), place.lines_before):
                await attachments.load(self.store, self._root_id, attachments.within(event))
                return event
        async for event in codec.scan(self.store, self.id, seq - 1, start=place):
            return event if event.seq == seq else None
        return None

    @property
    def _root_id(self) -> str:
        return self.root.id if self.root else self.state.start.root or self.id

    # Snapshots

    async def _restore(self) -> None:
        """Start again from the snapshot, or from nothing. The next read shows whether it belongs to this journal."""
        found = await snapshots.load(self.store, self._root_id, self.id)
        self._reset([], found[1] if found else None)
        if found:
            snapshot, _, self._snapshot_size = found
            self.size = self._snapshot_end = snapshot.size
            self._lines, self._last_line, self._synced = snapshot.lines, snapshot.last_line, self.state.seq
            self.index, self._blobs.has_references = LineIndex(snapshot.index), snapshot.has_references
            self.branches = snapshot.branches

    def note_branches(self, branches: dict[str, list[str]], save: bool) -> None:
        self._has_new_branches |= save and not branches.keys() <= self.branches.keys()
        self.branches |= branches

    async def _save_if_due(self, running: bool) -> None:
        state, tail = self.state, self.size - self._snapshot_end
        if not snapshots.is_due(tail, self._snapshot_size, running, self._has_new_branches) or self._synced < state.seq:
            return
        if self.root and (state.open or (state.turn and state.turn.tasks)):
            return  # Its operations also hold events of the root, which the next reader would apply a second time.
        self._snapshot_end, self._has_new_branches = self.size, False
        try:
            rest, texts = long_texts.take_out(state, at_least=4 * snapshots.TAIL_BYTES)
            packed = pack(rest, self._blobs.for_snapshot)
            index, used = self.index.saved(), self._blobs.used
            snapshot = Snapshot(self._last_line, self.size, self._lines, index, used, packed, self.branches)
            self._snapshot_size = await snapshots.save(self.store, self._root_id, self.id, snapshot, texts, state.seq)
        except Exception as error:
            log.warning("No snapshot of session %s was saved, so opening it takes longer: %r", self.id, error)

    # Writing

    async def open(self, writer: Writer) -> None:
        await self._blobs.load_live(self._root_id, self.state)
        self._log = await writer.open(self.id, self.size)

    async def close(self) -> None:
        while self._waiting is not None:
            await self._flushed(self._waiting)
        if self._log:
            await self._log.close()
            if not self._failure:
                await self._save_if_due(running=False)
        self._log = None
        if self._failure or self._unsynced:
            self._reset([])  # The state ran ahead of the store.

    @property
    def is_open(self) -> bool:
        return self._log is not None

    @property
    def is_written(self) -> bool:
        """Whether it was opened, and the store has all that has been recorded since."""
        return self.is_open and self._synced == self.state.seq and not self._failure

    @property
    def is_reusable(self) -> bool:
        """False if its writer was stopped before it could close it, so that its state may be ahead of the store."""
        return not (self._log or self._failure or self._unsynced)

    def record(self, event: E) -> E:
        if self._failure:
            raise self._failure
        if self.state.format < ev.FORMAT and not isinstance(event, ev.FormatRaised):
            self._raise_format()
        event = replace(event, seq=self.state.seq + 1, ts=clock.now())
        if self.timed_from is not None:
            event = replace(event, elapsed=round(asyncio.get_running_loop().time() - self.timed_from, 3))
        try:
            line = codec.encode(event)
        except UnicodeEncodeError:
            event = codec.scrubbed(event)
            line = codec.encode(event)
        # `in` would first try the mark as an integer, and that exception costs more than the search.
        if line.find(attachments.MARK) >= 0 and (stored := self._blobs.set_apart(event)) is not event:
            line = codec.encode(stored)
        try:
            self.state.apply(event)
            if (tree := (self.root or self).tree).children or tree.resting:
                tree.note(self.state, event)
        except BaseException as error:
            self._failure = error
            raise
        self._unsynced.append((event, line))
        if self.on_record:
            self.on_record(event)
        return event

    def _raise_format(self) -> None:
        # The root goes first. An older Outlast would take a child that it cannot read for a lost one, and go on.
        for journal in filter(None, (self.root, self)):
            if journal.state.format < ev.FORMAT and not journal.state.end:  # Only closing lines may follow an end.
                journal.record(ev.FormatRaised(ev.FORMAT))

    async def sync(self) -> None:
        """Return once all that is recorded is durable. Whatever is recorded during one sync shares the next."""
        target = self.state.seq
        while self._synced < target and not self._failure:
            await (self._flush() if self._waiting is None else self._flushed(self._waiting))
        if self._failure:
            raise self._failure
        if self.root:
            await self.root.sync()

    @staticmethod
    def _flushed(waiting: list[asyncio.Future[None]]) -> asyncio.Future[None]:
        waiting.append(asyncio.get_running_loop().create_future())
        return waiting[-1]

    async def _flush(self) -> None:
        batch, self._unsynced = self._unsynced, []
        waiting = self._waiting = []
        data = b"".join([line for _, line in batch])
        try:
            if self.root:
                await self.root.sync()  # A child's events rest on the root's doubts and decisions.
            if self._log is None:
                raise JournalWriteError(f"Session {self.id} is not open for writing.")
            if self._blobs.unstored:
                if not (self.size or self.root):  # After a crash, blobs that have no session could not be deleted.
                    await self._log.append(first_line := batch[0][1])
                    data = data[len(first_line) :]
                await self._blobs.store_all(self._root_id)
            await self._log.append(data)
        except BaseException as error:
            self._failure = error
            return
        finally:
            self._waiting = None
            for future in waiting:
                if not future.done():
                    future.set_result(None)
        for event, line in batch:
            if type(event) in logs.NOTABLE:
                logs.observe(event, self.state)
                if instruments := metrics.instruments():
                    instruments.observe(event, self.state)
            self.index.note(event, self.size, self.size + len(line), self._lines)
            self.size, self._lines = self.size + len(line), self._lines + 1
        self._synced, self._last_line = batch[-1][0].seq, batch[-1][1]
        if self.listeners:
            for event, line in batch:
                # Listeners get a copy. One that masks a call's arguments for its log must not change what runs.
                self.emit(copy.deepcopy(event) if attachments.MARK in line else codec.decoder.decode(line))
        if self.size - self._snapshot_end > snapshots.TAIL_BYTES:
            await self._save_if_due(running=True)

    def emit(self, event: ev.Event) -> None:
        if self.root and self.listeners:
            event = replace(event, origin=self.id)
        for listener in self.listeners:
            try:
                listener(event)
            except Exception:
                log.exception("on_event raised for %s", event.type)
