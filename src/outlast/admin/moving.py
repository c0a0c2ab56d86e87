"""Moving a session, with its children, to another store.

The id is first reserved at the destination by a closed journal, which refuses senders who come early. The journals and
blobs follow, with the root still closed. Next the source is closed, its late mail is carried over, and last the root's
copy is replaced by one that can run. At no point can both sides run, and a second try finishes a move that was killed.
"""

import asyncio
import hashlib
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from typing import NamedTuple, TypeVar

from outlast import events as ev
from outlast.errors import SessionBusy, SessionExists, StoreError
from outlast.journal import Store, codec
from outlast.journal.data import copy_blobs
from outlast.journal.summary import read_closing
from outlast.runtime import clock
from outlast.runtime.sessions import locking
from outlast.runtime.sessions.journal import Journal
from outlast.runtime.sessions.locking import check_open
from outlast.runtime.sessions.moved_mail import seal_inbox
from outlast.runtime.sessions.recovery import recover
from outlast.runtime.sessions.tree import TreeWriter

T = TypeVar("T")
_TRIES = 100


class Moved(NamedTuple):
    journals: int
    events: int


class _Extent(NamedTuple):
    size: int
    events: int
    """Without a last line that says it was moved."""
    moved: bool


class _Raced(SessionExists):
    """The id was locked or taken just after it had been seen to be free."""


async def move(session_id: str, source: Store, destination: Store) -> Moved:
    """Return how much was written to the destination: nothing, if an earlier try had finished."""
    tree = TreeWriter(Journal(source, session_id))
    await tree.root.refresh()
    locking.check_root(tree.root)
    writer = await source.acquire(session_id)
    try:
        await tree.open(writer)
        return await _move(tree, destination)
    finally:
        try:
            await tree.close()
        finally:
            await writer.release()


async def _move(tree: TreeWriter, destination: Store) -> Moved:
    source, root_id, state = tree.root.store, tree.root.id, tree.root.state
    counts = []
    if state.end and state.end.reason == "moved":
        if state.end.arriving or state.end.detail != destination.locate(root_id):
            check_open(state)
        finished = await _agree(source, destination, root_id, state.seq - 1)
    elif state.end and state.end.detail == "deleted":
        return await _copy_tombstone(source, destination, root_id)
    else:
        locking.check_nothing_runs(tree.state)
        children, finished = await _descendants(source, root_id), False
        for child in children:
            await _room(source, destination, child, is_root=False)
        await _room(source, destination, root_id, is_root=True)  # Before waiting for the lock of another session.
        await _reserve(tree.root, destination)
        # The whole root comes next, because a deletion finds the children only through it.
        await _copy(source, destination, root_id, is_root=True, last_line=_arriving(tree.root, state.seq + 1))
        await copy_blobs(source, root_id, destination, root_id)
        counts = [await _copy(source, destination, child, is_root=False) for child in children]
        await _close(tree, destination.locate(root_id))
    late_mail = await seal_inbox(source, root_id)
    if not finished:
        await _room(source, destination, root_id, is_root=True)
        for item in late_mail:
            await destination.post(root_id, item, f"moved {hashlib.sha256(item).hexdigest()}")
        counts.append(await _copy(source, destination, root_id, is_root=True))
    if late_mail:
        await locking.deliver_mail(Journal(destination, root_id))
    return Moved(len(counts), sum(counts))


async def _reserve(root: Journal, destination: Store) -> None:
    """Make sure that the id refuses senders at the destination, and has no mail that an earlier stay there refused."""
    writer = await _patiently(lambda: destination.acquire(root.id))
    try:
        size, mail = await _room(root.store, destination, root.id, is_root=True), await destination.inbox(root.id)
        if mail and not size:
            raise _in_the_way(destination, root.id)
        if mail:
            await writer.clear_mail(mail)
        if not size:
            first_line = b"".join([page async for page in _pages(root.store, root.id, 1)])
            log = await writer.open(root.id, 0)
            await log.append(first_line + _arriving(root, seq=2))
            await log.close()
    finally:
        await writer.release()


def _arriving(root: Journal, seq: int) -> bytes:
    here = root.store.locate(root.id)
    return codec.encode(ev.SessionEnd("moved", here, arriving=True, seq=seq, ts=clock.now()))


async def _copy_tombstone(source: Store, destination: Store, root_id: str) -> Moved:
    """A tombstone goes along and also stays, so that a retried request is refused at both ends."""
    if (there := await destination.summary(root_id)) is None:
        return Moved(1, await _copy(source, destination, root_id, is_root=True))
    if there.state == "moved" and there.detail == source.locate(root_id):
        await destination.delete(root_id)  # It is a closed copy of what was deleted.
    elif there.state != "deleted":
        raise _in_the_way(destination, root_id)
    return Moved(0, 0)


async def _patiently(attempt: Callable[[], Awaitable[T]]) -> T:
    """A sender takes the lock of a closed copy for a moment before it is refused."""
    for _ in range(_TRIES):
        with suppress(SessionBusy, _Raced):
            return await attempt()
        await asyncio.sleep(0.05)
    return await attempt()


async def _close(tree: TreeWriter, where: str) -> None:
    """Each move adds an event before its last line, so of two closed journals the longer is always the later."""
    root, context = tree.root, "moving to another store"
    if root.state.end:
        root.record(root.state.end)
    else:
        if not root.state.runs.last_stop:
            root.record(ev.InFlightStart(context))
        async with tree.editing(root, context):
            recover(tree)
            await tree.read_mail()
    root.record(ev.SessionEnd("moved", where))
    await root.sync()


async def _descendants(store: Store, parent: str) -> list[str]:
    events = codec.scan(store, parent, attachments=False)
    named = {event.agent_id async for event in events if isinstance(event, ev.ChildPrepared)}
    found = []
    for child in sorted(named):
        summary = await store.summary(child)
        if summary and summary.parent in (parent, None):  # A fork names children that are not its own.
            found += [child, *await _descendants(store, child)]
    return found


async def _room(source: Store, destination: Store, session_id: str, is_root: bool) -> int:
    """The size of what the destination has under this id, which must be an earlier state that cannot run."""
    there = await _extent(destination, session_id)
    cannot_run = there.moved or not is_root or there.events == 1  # A power cut may tear a reservation in two.
    if there.size and not (cannot_run and await _agree(source, destination, session_id, there.events)):
        raise _in_the_way(destination, session_id)
    return there.size


def _in_the_way(destination: Store, session_id: str) -> SessionExists:
    return SessionExists(f"Another session is in the way at {destination.locate(session_id)}.")


async def _copy(source: Store, destination: Store, session_id: str, is_root: bool, last_line: bytes = b"") -> int:
    events = (await _extent(source, session_id)).events

    async def lines() -> AsyncIterator[bytes]:
        async for page in _pages(source, session_id, events):
            yield page
        if last_line:
            yield last_line

    async def create() -> None:
        replacing = await _room(source, destination, session_id, is_root)
        try:
            await destination.create(session_id, lines(), replacing)
        except SessionExists as error:
            raise _Raced(*error.args) from error

    await _patiently(create)
    if not await _agree(source, destination, session_id, events):
        raise StoreError(f"The copy at {destination.locate(session_id)} differs from {source.locate(session_id)}.")
    return events


async def _extent(store: Store, session_id: str) -> _Extent:
    size, events, last = 0, 0, b""
    async for chunk in codec.chunks(store, session_id):
        lines = _lines(chunk)
        size, events, last = size + len(chunk), events + len(lines), lines[-1] if lines else last
    moved = (closing := read_closing(last)) is not None and closing.reason == "moved"
    return _Extent(size, events - moved, moved)


async def _agree(one: Store, other: Store, session_id: str, events: int) -> bool:
    """Whether both journals begin with the same events."""
    digests = hashlib.sha256(), hashlib.sha256()
    for store, digest in zip((one, other), digests, strict=True):
        async for page in _pages(store, session_id, events):
            digest.update(page)
    return digests[0].digest() == digests[1].digest()


async def _pages(store: Store, session_id: str, events: int) -> AsyncIterator[bytes]:
    async for chunk in codec.chunks(store, session_id):
        if lines := _lines(chunk)[:events]:
            events -= len(lines)
            yield b"\n".join(lines) + b"\n"


def _lines(chunk: bytes) -> list[bytes]:
    return [stripped for line in codec.split(chunk) if (stripped := line.strip())]
