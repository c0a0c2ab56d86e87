"""Becoming the writer of a tree and letting go again, and reaching whoever is the writer."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

from msgspec.structs import replace

from outlast import events as ev
from outlast.core.gate import doubt_about, succeeded
from outlast.core.state import State
from outlast.errors import OutlastError, SessionBusy, SessionNotFound, UsageError
from outlast.journal import Store, Writer, codec
from outlast.runtime import clock
from outlast.runtime.jobs import Job
from outlast.runtime.sessions.closing import close_turn
from outlast.runtime.sessions.journal import Journal, log
from outlast.runtime.sessions.tree import Tree
from outlast.toolsets import outcomes
from outlast.toolsets.tool import AnyTool

T = TypeVar("T")

unsettled: dict[tuple[str, int], tuple[Job, AnyTool]] = {}
"""By call and attempt, the tools that this process left running and could not yet record as such."""


def check_root(journal: Journal, agent: str | None = None, may_create: bool = False) -> State:
    start = journal.state.start
    if not journal.state.seq:
        if not may_create:
            raise SessionNotFound(f"There is no session {journal.id} at {journal.store.locate(journal.id)}.")
    elif start.root:
        raise UsageError(f"Session {journal.id} belongs to a sub-agent. Use its root, {start.root}.")
    elif agent and agent != start.agent:
        raise UsageError(f"Session {journal.id} belongs to the agent {start.agent!r}, not to {agent!r}.")
    return journal.state


async def write(
    tree: Tree,
    work: Callable[[], Awaitable[T]],
    *,
    agent: str | None = None,
    may_create: bool = False,
    takeover: int | None = None,
    patience: float = 0.1,
) -> T:
    """Do `work` as the writer. If the caller is cancelled, the tree is interrupted and let go in order first."""

    async def hold_then_look_again() -> T:
        await tree.root.refresh()
        # Mail can outlive a first writer that died before it had made the session.
        creating = may_create or bool(agent and not tree.root.state.seq and await tree.root.store.inbox(tree.root.id))
        check_root(tree.root, agent, creating)
        writer = await _acquire(tree.root, takeover, patience)
        try:
            return await _hold(tree, writer, work, agent, creating)
        finally:
            if tree.root.state.seq:  # A failed writer has forgotten its state, and leaves the mail to the next.
                await deliver_mail(tree.root)

    task = asyncio.create_task(hold_then_look_again())
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        tree.interrupt("interrupted")
        while not task.done():
            with suppress(asyncio.CancelledError):
                await asyncio.wait([task])
        if not task.cancelled():
            task.exception()
        raise


async def _acquire(root: Journal, takeover: int | None, patience: float) -> Writer:
    """A sender holds the lock for a moment, which must not turn a runner away. At rest, only a sender can have it."""
    waited = 0.0
    while True:
        try:
            return await root.store.acquire(root.id, takeover)
        except SessionBusy:
            if not patience or waited >= (max(patience, 2) if root.state.rest else patience):
                raise
        await asyncio.sleep(0.02)
        waited += 0.02
        await root.refresh()


async def _hold(
    tree: Tree, writer: Writer, work: Callable[[], Awaitable[T]], agent: str | None = None, may_create: bool = False
) -> T:
    root = tree.root
    try:
        await tree.open(writer)
        state = check_root(root, agent, may_create)
        if not state.seq and agent:
            root.record(ev.SessionStart(ev.FORMAT, root.id, agent, clock.token()))
        mail = await root.store.inbox(root.id) if writer.has_mail() else []
        if state.end:
            if mail and state.end.reason != "moved":  # A move takes its late mail along, even on a second try.
                await writer.clear_mail(mail)
        elif mail or (state.turn and state.turn.stopping):
            for item in mail:  # Before the errand, which would be left looking like a crash.
                codec.decode_mail(item, root.id)
            async with tree.errand(root, "reading its inbox"):
                await recover(tree)
                await tree.read_mail()
                if state.turn and state.turn.stopping:
                    await close_turn(tree, root, state.turn.stopping)
        result = await work()
        await root.sync()
        return result
    finally:
        try:
            await tree.close()
        finally:
            await writer.release()


async def _nothing() -> None:
    """The work of one who holds a session only to move its mail."""


async def deliver_mail(root: Journal) -> None:
    """Move the inbox into the journal, unless another writer is there to do it."""
    try:
        while await root.store.inbox(root.id):
            await _hold(Tree(root), await root.store.acquire(root.id), _nothing)
            if root.state.end:
                return
    except SessionBusy:
        pass
    except OutlastError as error:
        log.warning("The mail of session %s stays in its inbox for now: %s", root.id, error)


def sealed(mail: ev.Posted) -> tuple[ev.Posted, bytes]:
    """The mail with an id of its own, and its bytes."""
    mail = codec.scrubbed(replace(mail, item=clock.token()))
    return mail, codec.encode(mail)[:-1]


async def recover(tree: Tree) -> None:
    """Put every call that a dead writer may have made on record as a doubt, before any tool starts."""
    family = tree.family
    for doubt in list(family.interrupted()):
        await record_doubt(tree, doubt)
    for state, call in list(family.open_calls()):
        handle = call.child and state.handles.get(call.child.agent_id)
        problem = handle and handle.phase == "running" and tree.unreadable.get(handle.identity.id)
        if problem and call.call.id not in family.root.doubts:
            tree.root.record(doubt_about(call, state.id, f"the sub-agent's journal cannot be read. {problem}"))


async def record_doubt(tree: Tree, doubt: ev.Doubted) -> None:
    if succeeded(tree.root.state.doubts.get(doubt.call)):
        unsettled.pop((doubt.call, doubt.attempt), None)
        return
    left = unsettled.get((doubt.call, doubt.attempt))
    tree.root.record(replace(doubt, left_running=left is not None))
    if left:
        await tree.root.sync()
        del unsettled[doubt.call, doubt.attempt]
        store, root_id = tree.root.store, tree.root.id
        left[0].afterwards(lambda: _post_late_result(store, root_id, doubt.call, *left))


def outcome_of(job: Job, tool: AnyTool) -> outcomes.Known | outcomes.Unknown:
    """Of a job that has ended. What is no `Exception` is raised, since it is the process ending."""
    if job.cancelled:
        return outcomes.Unknown("it was cancelled")
    if (error := job.ending.exception()) is None:
        return outcomes.returned(job.ending.result())
    if not isinstance(error, Exception):
        raise error
    return outcomes.raised(error, tool.unknown_on)


async def _post_late_result(store: Store, root_id: str, call: str, job: Job, tool: AnyTool) -> None:
    if isinstance(outcome := outcome_of(job, tool), outcomes.Unknown):
        return
    # An error speaks for the whole call only if there was no other attempt.
    result = ev.Resolved(call, True, "late_result", *outcome, attempt=1 if outcome.is_error else None)
    try:
        await store.post(root_id, sealed(result)[1])
        await deliver_mail(Journal(store, root_id))
    except OutlastError as error:
        log.warning("The late result of %s in session %s was not recorded: %s", tool.name, root_id, error)
