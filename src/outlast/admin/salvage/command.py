"""Making a new session from a damaged one, which is only read."""

import os
from collections.abc import AsyncIterator
from dataclasses import dataclass

from msgspec.structs import replace

from outlast import events as ev
from outlast.admin import edits
from outlast.admin.salvage.readable import Loss, ReadableEvents
from outlast.admin.salvage.rebuild import Salvage
from outlast.core import ids
from outlast.errors import JournalDamaged, JournalTooNew, SessionNotFound, UsageError
from outlast.journal import FileStore, Store, codec
from outlast.runtime import clock
from outlast.runtime.schedules import check_not_a_firing

_SUFFIX = "-salvaged"


@dataclass(frozen=True)
class Report:
    source: str
    session_id: str
    events_read: int
    losses: list[Loss]
    doubts: list[ev.Doubted]
    runnable: bool
    left_out: dict[str, int]
    """How many of the root's readable events and inbox items were not copied, by type."""


async def salvage(store: Store, session_id: str, new_id: str | None = None, agent: str | None = None) -> Report:
    """Raises `SessionBusy` while a writer is live. `agent` stands in for a name that was lost with the first line."""
    ids.check_session_id(session_id)
    new_id = ids.check_session_id(new_id or session_id[: 128 - len(_SUFFIX)] + _SUFFIX)
    check_not_a_firing(new_id)
    if not await _lines(store, session_id, most=1):
        raise SessionNotFound(f"There is no session {session_id} at {store.locate(session_id)}.")
    writer = await store.acquire(session_id)
    try:
        root = ReadableEvents(session_id, await _lines(store, session_id))
        if root.start and root.start.root:
            raise UsageError(f"Session {session_id} belongs to a sub-agent. Salvage its root, {root.start.root}.")
        if root.agent == ev.GUARD or any(each.kind == "guarded" for each in root.operations.values()):
            raise UsageError(
                f"Session {session_id} is a guard's scope, which cannot be salvaged. "
                "Check its last calls at the service, and go on under another scope."
            )
        if not ids.NAME.fullmatch(agent or root.agent):
            raise UsageError(f"Session {session_id} has no readable agent name: give a legal one with --agent-name.")
        journals = await _read_tree(store, root)
        start = root.start or ev.SessionStart(
            ev.FORMAT, "", "", ""
        )  # Its other fields, such as the context, carry over.
        plan = Salvage(journals, replace(start, id=new_id, agent=agent or root.agent, nonce=clock.token()))
        events = plan.events(await _mail(store, root))
        await edits.create(store, new_id, _stamped(events), salvaged_from=session_id)
    finally:
        await writer.release()
    losses = [loss for readable in journals for loss in readable.losses]
    runnable = isinstance(events[-1], ev.InFlightEnd) and events[-1].runnable
    return Report(session_id, new_id, len(root.events), losses, plan.doubts, runnable, dict(plan.left_out))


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
        with store.explained(), open(path, "rb") as file:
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
                child.owner = f"{parent.owner}/{child.agent or ev.UNKNOWN_AGENT}".removeprefix("/")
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
