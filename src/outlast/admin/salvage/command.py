"""Making a new session from a damaged one, which is only read. A guard's scope is repaired in place."""

import gzip
import os
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass

from msgspec.structs import replace

from outlast import events as ev
from outlast.admin import edits
from outlast.admin.salvage.readable import Loss, ReadableEvents
from outlast.admin.salvage.rebuild import Salvage
from outlast.admin.salvage.scopes import ScopeSalvage, is_scope
from outlast.core import ids
from outlast.errors import JournalDamaged, JournalTooNew, SessionNotFound, UsageError
from outlast.journal import FileStore, Store, codec
from outlast.runtime import clock
from outlast.runtime.schedules import check_not_a_firing
from outlast.runtime.sessions.journal import Journal

_SUFFIX = "-salvaged"


@dataclass(frozen=True)
class SalvageReport:
    source: str
    session_id: str
    events_read: int
    losses: list[Loss]
    doubts: list[ev.Doubted]
    runnable: bool
    left_out: dict[str, int]
    """How many of the root's readable events and inbox items were not copied, by type."""
    original: str | None = None
    """For a scope: the name of its blob that holds the damaged journal, gzipped."""


async def salvage(store: Store, session_id: str, new_id: str | None = None, agent: str | None = None) -> SalvageReport:
    """Raises `SessionBusy` while a writer is live. `agent` stands in for a name that was lost with the first line."""
    ids.check_session_id(session_id)
    if new_id:
        check_not_a_firing(ids.check_session_id(new_id))
    if not await _lines(store, session_id, most=1):
        raise SessionNotFound(f"There is no session {session_id} at {store.locate(session_id)}.")
    writer = await store.acquire(session_id)
    try:
        lines = await _lines(store, session_id)
        root = ReadableEvents(session_id, lines)
        if not is_scope(root):
            return await _copy(store, root, new_id or session_id[: 128 - len(_SUFFIX)] + _SUFFIX, agent)
        if new_id:
            raise UsageError(f"Session {session_id} is a guard's scope. It keeps its id, so it takes no --to.")
        size = sum([len(chunk) async for chunk in codec.chunks(store, session_id)])
    finally:
        await writer.release()
    return await _repair_scope(store, root, lines, size)


async def _copy(store: Store, root: ReadableEvents, new_id: str, agent: str | None) -> SalvageReport:
    check_not_a_firing(new_id)
    if root.start and root.start.root:
        raise UsageError(f"Session {root.id} belongs to a sub-agent. Salvage its root, {root.start.root}.")
    if not ids.NAME.fullmatch(agent or root.agent):
        raise UsageError(f"Session {root.id} has no readable agent name: give a legal one with --agent-name.")
    journals = await _read_tree(store, root)
    plan = Salvage(journals, _new_start(root, new_id, agent or root.agent))
    events = plan.events(await _mail(store, root))
    await edits.create(store, new_id, _stamped(events), salvaged_from=root.id)
    losses = [loss for readable in journals for loss in readable.losses]
    runnable = isinstance(events[-1], ev.InFlightEnd) and events[-1].runnable
    return SalvageReport(root.id, new_id, len(root.events), losses, plan.doubts, runnable, dict(plan.left_out))


async def _repair_scope(store: Store, root: ReadableEvents, lines: list[bytes], size: int) -> SalvageReport:
    """A guard looks for a scope under one id only. If a process has appended since `size`, this changes nothing."""
    with suppress(JournalDamaged):
        await Journal(store, root.id).reload()
        raise UsageError(f"The journal of the scope {root.id} is not damaged, so it was left as it is.")
    plan = ScopeSalvage(root, _new_start(root, root.id, ev.GUARD))
    events = plan.events()
    original = await store.put_blob(root.id, gzip.compress(b"\n".join(lines) + b"\n"))
    await edits.create(store, root.id, _stamped(events), salvaged_from=root.id, replacing=size)
    return SalvageReport(
        root.id, root.id, len(root.events), root.losses, plan.doubts, False, dict(plan.left_out), original
    )


def _new_start(root: ReadableEvents, id: str, agent: str) -> ev.SessionStart:
    """Its other fields, such as the context, carry over."""
    return replace(root.start or ev.SessionStart(ev.FORMAT, "", "", ""), id=id, agent=agent, nonce=clock.token())


async def _lines(store: Store, session_id: str, most: int | None = None) -> list[bytes]:
    lines: list[bytes] = []
    size = 0
    async for chunk in codec.chunks(store, session_id):
        lines += codec.split(chunk)
        size += len(chunk)
        if most and len(lines) >= most:
            return lines
    # A reader passes over an unfinished last line, but here it may be what is left of many.
    if isinstance(store, FileStore) and os.path.isfile(path := store.locate(session_id)):
        with store.explained, open(path, "rb") as file:
            file.seek(size)
            lines += filter(None, [file.read()])
    return lines


async def _read_tree(store: Store, root: ReadableEvents) -> list[ReadableEvents]:
    journals, seen = [root], {root.id}
    for parent in journals:
        for id, existed in parent.children().items():
            if id not in seen and ((lines := await _lines(store, id)) or existed):
                seen.add(id)
                journals.append(child := ReadableEvents(id, lines))
                child.owner = f"{parent.owner}/{parent.agent_of(child)}".removeprefix("/")
                if not lines:
                    child.losses.append(Loss(id, None, "this sub-agent's journal is missing"))
    return journals


async def _mail(store: Store, root: ReadableEvents) -> list[ev.Posted]:
    readable = []
    for number, item in enumerate(await store.inbox(root.id), 1):
        try:
            readable.append(codec.decode_mail(item, root.id))
        except JournalTooNew:
            raise
        except JournalDamaged:
            root.losses.append(Loss(root.id, None, f"item {number} of its inbox cannot be read"))
    return readable


async def _stamped(events: list[ev.Event]) -> AsyncIterator[ev.Event]:
    """All with one time, so that the days between old events do not count as time spent running."""
    now = clock.now()
    for event in events:
        yield replace(event, ts=now)
