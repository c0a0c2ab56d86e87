"""Moving a session, with its children, to another store.

The children go first, since they cannot run without their root. Then the source is closed, and only then is the root
made at the destination. Between those two steps neither side can run, and a second try finishes the move.
"""

import hashlib
from collections.abc import AsyncIterator
from typing import NamedTuple

from outlast import events as ev
from outlast.errors import SessionExists, StoreError
from outlast.journal import Store, codec
from outlast.journal.summary import read_rest
from outlast.runtime.sessions import locking
from outlast.runtime.sessions.journal import Journal
from outlast.runtime.sessions.locking import check_open
from outlast.runtime.sessions.recovery import recover
from outlast.runtime.sessions.tree import Tree


class Moved(NamedTuple):
    journals: int
    events: int


class _Extent(NamedTuple):
    size: int
    events: int
    """Without a last line that says it was moved."""
    moved: bool


async def move(session_id: str, source: Store, destination: Store) -> Moved:
    """Return how much was written to the destination: nothing, if an earlier try had finished."""
    tree = Tree(Journal(source, session_id))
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


async def _move(tree: Tree, destination: Store) -> Moved:
    source, root_id, state = tree.root.store, tree.root.id, tree.root.state
    counts = []
    if state.end and state.end.reason == "moved":
        if state.end.detail != destination.locate(root_id):
            check_open(state)
        replacing = None
        if not await _agree(source, destination, root_id, state.seq - 1):
            replacing = await _room(source, destination, root_id, is_root=True)
    else:
        replacing = await _room(source, destination, root_id, is_root=True)
        await (await destination.acquire(root_id)).release()  # One that cannot be written must fail now.
        for child in await _descendants(source, root_id):
            room = await _room(source, destination, child, is_root=False)
            counts.append(await _copy(source, destination, child, room))
        await _close(tree, destination.locate(root_id))
    # A sender who posts after this look finds the session closed, and is told so.
    late_mail = await source.inbox(root_id)
    if replacing is not None:
        counts.append(await _copy(source, destination, root_id, replacing))
    for item in late_mail:
        await destination.post(root_id, item)
    if mail := await source.inbox(root_id):
        await tree.writer.clear_mail(mail)
    return Moved(len(counts), sum(counts))


async def _close(tree: Tree, where: str) -> None:
    """Each move adds an event before its last line, so of two closed journals the longer is always the later."""
    root, context = tree.root, "moving to another store"
    if root.state.end:
        root.record(root.state.end)
    else:
        if not root.state.run_end:
            root.record(ev.InFlightStart(context))
        async with tree.editing(root, context):
            recover(tree)
            await tree.read_mail()
    root.record(ev.SessionEnd("moved", where, root.state.format))
    await root.sync()


async def _descendants(store: Store, parent: str) -> list[str]:
    named = {event.agent_id async for event in codec.scan(store, parent) if isinstance(event, ev.ChildPrepared)}
    found = []
    for child in sorted(named):
        summary = await store.summary(child)
        if summary and summary.parent in (parent, None):  # A fork names children that are not its own.
            found += [child, *await _descendants(store, child)]
    return found


async def _room(source: Store, destination: Store, session_id: str, is_root: bool) -> int:
    """The size of what the destination has under this id, which must be an earlier state that cannot run."""
    there = await _extent(destination, session_id)
    if there.size and not (
        (there.moved or not is_root) and await _agree(source, destination, session_id, there.events)
    ):
        raise SessionExists(f"Another session is in the way at {destination.locate(session_id)}.")
    return there.size


async def _copy(source: Store, destination: Store, session_id: str, replacing: int) -> int:
    events = (await _extent(source, session_id)).events
    await destination.create(session_id, _pages(source, session_id, events), replacing)
    if not await _agree(source, destination, session_id, events):
        raise StoreError(f"The copy at {destination.locate(session_id)} differs from {source.locate(session_id)}.")
    return events


async def _extent(store: Store, session_id: str) -> _Extent:
    size, events, last = 0, 0, b""
    async for chunk in codec.chunks(store, session_id):
        lines = _lines(chunk)
        size, events, last = size + len(chunk), events + len(lines), lines[-1] if lines else last
    moved = (rest := read_rest(last)) is not None and rest.reason == "moved"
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
