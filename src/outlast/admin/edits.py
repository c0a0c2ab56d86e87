"""Changing which history a session has: rewind, fork, import, and ending it."""

from collections.abc import AsyncIterator, Iterable
from contextlib import nullcontext, suppress
from typing import Any

from msgspec.structs import replace

from outlast import events as ev
from outlast.admin import restoring
from outlast.admin.rewind_notice import calls_since
from outlast.core import ids
from outlast.core.operations.doubts import doubt_about
from outlast.core.state.history import to_show
from outlast.core.state.matches import located
from outlast.core.values import Restored
from outlast.errors import JournalDamaged, UsageError
from outlast.journal import Store, attachments, codec
from outlast.messages import AssistantMessage, Call, Message, Text, ToolMessage
from outlast.runtime import clock
from outlast.runtime.definition import AgentDefinition
from outlast.runtime.sessions.blobs import JournalBlobs
from outlast.runtime.sessions.closing import close_turn
from outlast.runtime.sessions.journal import Journal
from outlast.runtime.sessions.locking import check_nothing_runs, check_open
from outlast.runtime.sessions.recovery import recover, writable_child
from outlast.runtime.sessions.tenancy import ANYONE, Tenant
from outlast.runtime.sessions.tree import TreeReader, TreeWriter

_CONTENT = (
    ev.TurnStart | ev.MessageQueued | ev.Replied | ev.CallResult | ev.Notice | ev.Compacted | ev.Imported | ev.Rewound
)


def _check_nothing_to_undo(tree: TreeWriter) -> None:
    if tree.state.owes_undo(tree.root.state):
        raise UsageError(
            f"Session {tree.root.id} was cancelled, and still has steps to undo. Resume it with its agent first, "
            "and answer whatever it then asks."
        )
    if tree.state.reversals():
        raise UsageError(
            f"Session {tree.root.id} is undoing a partly done call. Resume it with its agent first, "
            "and answer whatever it then asks."
        )


async def _cancel_open_turn(tree: TreeWriter, reason: str) -> None:
    root = tree.root
    if turn := root.state.turn:
        async with tree.editing(root, "closing its turn"):
            recover(tree)
            await close_turn(tree, root, turn.stopping or root.record(ev.TurnStopping(turn.seq, "cancelled", reason)))


async def end(tree: TreeWriter) -> None:
    root = tree.root
    if root.state.end and root.state.end.reason == "moved":
        check_open(root.state)
    _check_nothing_to_undo(tree)
    check_nothing_runs(tree.state)
    await _cancel_open_turn(tree, "ended")
    await _end_with_children(tree, root)
    if problems := " ".join(tree.unreadable.values()):
        raise JournalDamaged(f"Session {root.id} has ended, but not all its sub-agents could be: {problems}")


async def _end_with_children(tree: TreeWriter, journal: Journal) -> None:
    for handle in journal.state.children:
        if child := await tree.load_child(handle.identity.id):
            await tree.open_child(child)
            await _end_with_children(tree, child)
            await tree.drop_child(child.id)
    if not journal.state.end:
        journal.record(ev.SessionEnd("ended"))
        await journal.sync()


async def set_context(tree: TreeWriter, context: dict[str, Any]) -> None:
    root = tree.root
    check_open(root.state)
    if root.state.turn:
        raise UsageError(f"Session {root.id} has an open turn. Change its context once that has ended, or cancel it.")
    async with tree.editing(root, "changing its context"):
        root.record(ev.ContextSet(context))


async def check_checkpoint(journal: Journal, seq: int) -> None:
    if not isinstance(seq, int) or not isinstance(await journal.event(seq), ev.Checkpoint):
        events = codec.scan(journal.store, journal.id, attachments=False)
        found = [event.seq async for event in events if isinstance(event, ev.Checkpoint)]
        raise UsageError(f"{seq!r} is not a checkpoint of session {journal.id}. Its latest are {found[-20:]}.")


async def rewind(tree: TreeWriter, to: int, files: bool) -> Restored | None:
    root = tree.root
    check_open(root.state)
    _check_nothing_to_undo(tree)
    await check_checkpoint(root, to)
    restoration = await restoring.plan(root, to) if files else None
    await _cancel_open_turn(tree, "rewound")
    await root.reload(to)
    await tree.load()
    restored, undone = (await restoration.carry_out(), tuple(restoration.calls)) if restoration else (None, ())
    notice = await calls_since(root, to, set(undone))
    async with tree.editing(root, "rewinding"):
        root.record(ev.Rewound(to, notice, undone))
    return restored


async def create(
    store: Store, session_id: str, events: AsyncIterator[ev.Event], salvaged_from: str = "", replacing: int = 0
) -> None:
    """Make a whole journal at once. Half of one would be valid too, and could be resumed into a repeat.

    Its attachments become its own blobs. Only a salvage gives references.
    """

    async def batches() -> AsyncIterator[bytes]:
        batch, seq, blobs = bytearray(), 0, JournalBlobs(store)
        async for given in events:
            seq += 1
            event = given if given.seq else codec.scrubbed(replace(given, seq=seq, ts=clock.now()))
            if attachments.MARK in (line := codec.encode(event)):
                event = await _with_what_is_left(store, salvaged_from, event) if salvaged_from else event
                line = codec.encode(blobs.set_apart(event))
                await blobs.store_all(session_id)
            batch += line
            if len(batch) > 2**22:
                yield bytes(batch)
                batch.clear()
        if batch:
            yield bytes(batch)

    await store.create(session_id, batches(), replacing)


async def _with_what_is_left(store: Store, root_id: str, event: ev.Event) -> ev.Event:
    """The event with the bytes of its attachments, and a note in place of each that is missing or damaged."""
    for attachment in attachments.within(event):
        with suppress(JournalDamaged):
            await attachments.load(store, root_id, [attachment])
    note = Text("[Outlast] An attachment was lost here.")
    return attachments.replaced(event, lambda attachment: note if attachment.blob else attachment)


async def forked(source: TreeReader, at: int, new_id: str) -> AsyncIterator[ev.Event]:
    root, state, tree = source.root, source.root.state, source.state
    cause = f"it was still running in session {root.id} when this one was forked from it"
    running = (
        doubt_about(call, owner.id, tree.agent_path(owner), cause, left_running=True)
        for owner, call in tree.running()
        if call.may_be_acting
    )
    doubts = list({doubt.call: doubt for doubt in (*tree.doubts(), *running, *tree.partly_done())}.values())
    told = [(d.event, d.resolution) for d in state.shared.doubts.values() if d.resolution and d.resolution.news]
    yield Tenant(state.context, state.start.created_by).first_line(new_id, state.start.agent)
    changed, since = False, 0.0
    async for event in codec.scan(root.store, root.id, after=1):
        if event.seq == at:
            since = event.ts.timestamp()
            break
        changed |= isinstance(event, ev.ContextSet)
        yield event
    yield ev.InFlightStart(f"forking {root.id} at {at}")
    done = (
        item for each in (state, *tree.children.values()) for item in located(each.matches.successes, each.id).items()
    )
    standing = (item for item in done if item[1].at >= since and item[1].call not in state.matches.restored)
    yield ev.Forked(root.id, dict(sorted(standing, key=lambda item: item[1].acted_at)))
    if changed:  # A fork has the source's present context, and must not bring back rights that it has lost.
        yield ev.ContextSet(state.context)
    for target in sorted(state.withheld):
        if target < at:
            yield ev.Withheld(target)
    for doubt in doubts:
        yield replace(_copied(doubt), inherited=True)
    for doubt, resolution in told:
        yield _copied(doubt)
        yield replace(resolution, seq=0, follow_up=False)
    if notice := await calls_since(root, at):
        yield ev.Notice("history", notice)
    yield ev.InFlightEnd("idle", undecided=len(doubts))


def _copied(doubt: ev.Doubted) -> ev.Doubted:
    return replace(doubt, seq=0, arose=doubt.arose or (doubt.ts if doubt.seq else None))


async def imported(
    session_id: str, agent: AgentDefinition, messages: Iterable[Message], tenant: Tenant = ANYONE
) -> AsyncIterator[ev.Event]:
    from outlast.history.convert import is_made_up

    yield (start := tenant.first_line(session_id, agent.name))
    nonce = start.nonce
    yield ev.InFlightStart("importing a history")
    calls: dict[str, Call] = {}
    unknown: list[Call] = []
    message = None
    for index, message in enumerate(messages):
        if isinstance(message, AssistantMessage):
            parts = tuple(
                replace(part, id=ids.call_id(nonce, -index, position)) if isinstance(part, Call) else part
                for position, part in enumerate(message.parts)
            )
            calls, message = (
                {part.label: part for part in parts if isinstance(part, Call)},
                replace(message, parts=parts),
            )
        elif isinstance(message, ToolMessage) and is_made_up(message):
            unknown.append(calls[message.label])
        shown = to_show(message.content, agent.limits.result_chars) if isinstance(message, ToolMessage) else None
        yield ev.Imported(message, shown)
    for call in unknown:
        cause = "the imported history had no result for it"
        yield ev.Doubted(call.id, session_id, call.name, call.arguments, "", cause, owner="")
    if unknown:
        labels, names = [call.label for call in unknown], [call.name for call in unknown]
        yield ev.ReconciliationEvent(len(unknown), labels, names, "unknown", int(clock.now().timestamp() * 1000))
    unanswered = message is not None and not isinstance(message, AssistantMessage)
    if unanswered:
        yield ev.Checkpoint()
        yield ev.TurnStart()
    yield ev.InFlightEnd("suspended" if unanswered else "idle", unanswered, len(unknown))


async def withhold(tree: TreeWriter, session_id: str, seq: int) -> None:
    root = tree.root
    check_open(root.state)
    if session_id == root.id:
        return await _withhold(tree, root, seq)
    is_parked = session_id not in tree.children
    if is_parked:
        await tree.load_child(session_id)
    if (child := await writable_child(tree, session_id)) is None:
        raise JournalDamaged(tree.unreadable[session_id])
    try:
        await _withhold(tree, child, seq)
    finally:
        if is_parked:
            await tree.drop_child(session_id)


async def _withhold(tree: TreeWriter, journal: Journal, seq: int) -> None:
    check_open(journal.state)
    event = await journal.event(seq) if isinstance(seq, int) else None
    if not isinstance(event, _CONTENT) or (isinstance(event, ev.TurnStart) and event.prompt is None):
        raise UsageError(f"Event {seq!r} of session {journal.id} holds no prompt, message, reply or result.")
    # A child is written only within a run of its root, which is how others learn to read it again.
    around = tree.editing(tree.root, f"withholding in {journal.id}") if journal.root else nullcontext()
    async with around, tree.editing(journal, "withholding"):
        journal.record(ev.Withheld(seq))
