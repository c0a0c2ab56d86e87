"""A root session and its working children, under the one lock that guards them all."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager
from datetime import datetime
from functools import partial

from msgspec.structs import replace

from outlast import events as ev
from outlast.core.state.session import State
from outlast.core.state.shared import ROOT_EVENTS
from outlast.core.text import clip
from outlast.core.tokens import mask
from outlast.core.tree import mail, pending
from outlast.core.tree.state import RULED_OUT, TreeState
from outlast.errors import JournalDamaged, JournalTooNew
from outlast.journal import Store, Writer, codec
from outlast.messages import Text
from outlast.runtime import clock
from outlast.runtime.jobs import Wakeup
from outlast.runtime.sessions import processes, scratch
from outlast.runtime.sessions.journal import Journal

_FEW_CHILDREN = 8
"""Reading this many costs less than saving a snapshot that says which of them to read."""


async def is_running(store: Store, root_id: str) -> bool:
    summary = await store.summary(root_id)
    return summary is not None and summary.state == "running"


class TreeReader:
    """The tree as any reader may see it."""

    def __init__(self, root: Journal) -> None:
        self.root = root
        self.unreadable: dict[str, str] = {}
        """Why, for each child whose journal is missing or damaged."""

    @property
    def state(self) -> TreeState:
        return self.root.tree

    @property
    def children(self) -> dict[str, Journal]:
        return self.root.children

    async def load(self) -> None:
        await self.catch_up()
        if found := await processes.abandoned_attempts(self.root.store, self.state, self._writer_lives):
            await self.catch_up()  # A process may have finished its call after the journal was read, and then ended.
            still = ((operation.id, operation.attempt) for _, operation in self.state.running())
            self.state.abandoned = {attempt[0]: found[attempt] for attempt in still if attempt in found}

    async def _writer_lives(self) -> bool:
        return await is_running(self.root.store, self.root.id)

    async def catch_up(self) -> None:
        await self.root.refresh()
        self.state.abandoned = {}
        if not self._knows_children():
            await self._fold_children(stand_still=self.root.state.runs.last_stop is not None)

    def _knows_children(self) -> bool:
        """Whether the root's journal shows that those read earlier are as they were."""
        root = self.root
        return bool(root.has_all_children and root.state.turn and root.state.runs.last_stop)

    def _note_waits(self) -> None:
        if self.children:
            self.root.note_branches(pending.branches(self.state), save=len(self.children) > _FEW_CHILDREN)
        else:
            self.root.branches = {}
        self.state.note_resting(self.root.state)

    async def load_requests(self, *operation_ids: str) -> list[pending.PendingItem | None]:
        """Read only the sub-agents above these operations. None where it takes the whole tree to tell what one asks."""
        if not self._knows_children():
            self.root.forget_children()
            for agent_id in dict.fromkeys(id for each in operation_ids for id in self.root.branches.get(each, ())):
                await self.load_child(agent_id)
        return [pending.request(self.state, id) for id in operation_ids]

    async def _fold_children(self, stand_still: bool) -> None:
        self.root.forget_children()
        await self._load_below(self.root.state)
        self.root.has_all_children = stand_still and not self.unreadable
        self._note_waits()

    async def _load_below(self, state: State) -> None:
        for _, operation in self.state.open_operations(state):  # It descends into each child as that is added.
            if operation.child:
                await self.load_child(operation.child.agent_id)

    async def load_child(self, agent_id: str) -> Journal | None:
        child = Journal(self.root.store, agent_id, self.root)
        try:
            await child.refresh()
        except JournalTooNew:
            raise
        except JournalDamaged as error:
            self.unreadable[agent_id] = str(error)
            return None
        if not child.state.seq:
            self.unreadable[agent_id] = f"{child.store.locate(agent_id)} is missing."
            return None
        self.adopt(child)
        return child

    def adopt(self, child: Journal) -> None:
        self.children[child.id] = child
        self.state.adopt(child.id, child.state)
        self.unreadable.pop(child.id, None)

    def journal(self, session_id: str) -> Journal:
        return self.children.get(session_id, self.root)


async def load_tree(root: Journal) -> TreeReader:
    view = TreeReader(root)
    await view.load()
    return view


class TreeWriter(TreeReader):
    """The tree as its writer holds it. The runtime's tasks are never cancelled: they are woken, and look at `halt`."""

    writer: Writer

    def __init__(self, root: Journal) -> None:
        super().__init__(root)
        self.halt: ev.RestReason | None = None
        """Why everything is to be interrupted, leaving the turn resumable."""
        self.failure: BaseException | None = None
        self.watchers: dict[Callable[[list[str] | None], None], None] = {}
        """Each is called whenever a blocked operation may have been freed, with the calls to look at if known."""
        self.awaited: dict[str, list[str]] = {}
        """For a call, the operations that wait for its end, such as its repeats."""
        self.claiming = asyncio.Lock()
        self.moment = 0
        """It changes whenever something is recorded about an operation, in any journal of the tree."""
        self.expiring = asyncio.Lock()
        """Each post reads the whole inbox, so waits that fall due together send their expiries one at a time."""
        self._alarm: datetime | None = None
        self._sleepers: dict[Wakeup, None] = {}  # Ordered, so that a run can be repeated.
        self._reading = asyncio.Lock()
        self._unsynced: dict[Journal, None] = {}
        """The children that have recorded something since `sync` last covered them."""
        self._opened: dict[str, Journal] = {}
        self._graces: list[asyncio.TimerHandle] = []

    async def load(self) -> None:
        await self.root.refresh()
        await self._load_tree()

    async def _load_tree(self) -> None:
        awake = (self.children.get(each.child.agent_id) for _, each in self.state.awake_operations() if each.child)
        # Those that may move are checked first, so that a journal which is too new is refused before any write.
        if not (self._knows_children() and all([child and await child.is_unchanged() for child in awake])):
            await self._fold_children(stand_still=True)
        await self._find_abandoned()
        self.awaited = {}
        for _, operation in self.state.awake_operations():
            if operation.wait and operation.wait.kind == "match":
                self.awaited.setdefault(operation.wait.on[0], []).append(operation.id)

    async def _find_abandoned(self) -> None:
        found = await processes.abandoned_attempts(self.root.store, self.state, self._writer_lives)
        self.state.abandoned = {id: may_act for (id, _), may_act in found.items()}

    async def _writer_lives(self) -> bool:
        return False  # Whoever started a call before this writer came has lost the session.

    async def open(self, writer: Writer) -> None:
        self.writer = writer
        await self.root.refresh(writer)
        await self._load_tree()
        await self.root.open(writer)
        # Opening syncs what a dead or failed writer has left in a child, which the gate of any call may rely on.
        if not (stop := self.root.state.runs.last_stop) or stop.reason == "failed":
            for child in self.children.values():
                await self.open_child(child)

    async def open_child(self, child: Journal) -> None:
        self._opened[child.id] = child
        child.on_record = partial(self._child_recorded, child)
        await child.open(self.writer)

    def _child_recorded(self, child: Journal, _: ev.Event) -> None:
        self._unsynced[child] = None

    async def read_again(self, agent_id: str) -> None:
        """For a child that has changed outside any run. Nobody will finish what it has under way."""
        self.root.has_all_children = False
        below = self.state.open_operations(self.children[agent_id].state)
        for id in agent_id, *[operation.child.agent_id for _, operation in below if operation.child]:
            await self.drop_child(id)
        if child := await self.load_child(agent_id):
            await self._load_below(child.state)
            below = self.state.open_operations(child.state)
            self.state.abandoned |= {operation.id: True for _, operation in below if operation.under_way}

    async def close(self) -> None:
        self._end_graces()
        while self._opened:
            await self._close_child(self._opened.popitem()[1])
        await self.root.close()

    async def _close_child(self, child: Journal) -> None:
        self.root.has_all_children &= child.is_written
        child.on_record, child.listeners = None, ()
        await child.close()

    def _end_graces(self) -> None:
        while self._graces:
            self._graces.pop().cancel()

    async def drop_child(self, agent_id: str) -> None:
        if child := self.children.pop(agent_id, None):
            self.state.drop(child.id)
            self._unsynced.pop(child, None)
            self._opened.pop(child.id, None)
            await self._close_child(child)

    # Waiting and waking

    def interrupt(self, reason: ev.RestReason) -> None:
        self.halt = self.halt or reason
        self.wake()

    def fail(self, error: BaseException) -> None:
        self.failure = self.failure or error
        self.interrupt("failed")

    def wake(self) -> None:
        for wakeup in self._sleepers:
            wakeup.wake()

    def notify(self, only: Iterable[str] = ()) -> None:
        """Say that a blocked operation may have been freed: one of these, or else any."""
        freed = [operation for id in only for operation in self.state.path_to(id).values()]
        # A model's call has no task while it is blocked, so nothing need wake for it. A step's body may be asleep.
        calls = [each.id for each in freed] if freed and all(each.call for each in freed) else None
        for watcher in list(self.watchers):
            watcher(calls)
        if calls is None:
            self.wake()

    def notify_at(self, deadline: datetime | None) -> None:
        """Have `notify` called soon after this time, if the run lasts that long."""
        if deadline and (self._alarm is None or deadline < self._alarm):
            self._alarm = deadline

    def notify_if_due(self) -> None:
        if self._alarm and self._alarm <= clock.now():
            self._alarm = None
            self.notify()

    async def sleep(self, wakeup: Wakeup, deadline: float | None = None) -> None:
        """Return when the bell rings, on `wake`, or at a time on the loop's clock."""
        timer = None if deadline is None else asyncio.get_running_loop().call_at(deadline, wakeup.wake)
        self._sleepers[wakeup] = None
        try:
            await wakeup.sleep()
        finally:
            del self._sleepers[wakeup]
            if timer:
                timer.cancel()

    # Recording

    def record(self, journal: Journal, events: Iterable[ev.Event]) -> None:
        """Record what was decided for an operation of this journal. Doubts and answers go to the root."""
        self.moment += 1
        for event in events:
            if type(event) is ev.CallResult:
                self._record_result(journal, event)
            elif type(event) not in ROOT_EVENTS:
                journal.record(event)
                if type(event) is ev.CallWaiting and event.kind == "match":
                    self.awaited.setdefault(event.on[0], []).append(event.call)
            elif isinstance(event, ev.Resolved | ev.Signalled):
                self.admit(event)  # The same one, or another resolution, may already be on record.
            else:
                self._record_in_root(event)

    def _record_result(self, journal: Journal, result: ev.CallResult) -> None:
        if result.synthetic and (call := journal.state.open.get(result.call)):
            scratch.cancel(journal.store, self.root.id, [call])
        if self.root.state.shared.tokens and journal.state.open[result.call].call:
            result = _without_tokens(result)
        journal.record(result)

    def _record_in_root(self, event: ev.Event) -> None:
        self.moment += 1
        self.root.record(event)

    async def sync(self) -> None:
        for child in list(self._unsynced):
            seq = child.state.seq
            await child.sync()
            if child.state.seq == seq:
                self._unsynced.pop(child, None)
        await self.root.sync()

    def end_run(self, journal: Journal, reason: ev.RestReason, detail: str | None = None) -> None:
        """Record how the session stands. `reason` counts only if its turn is open and is not waiting."""
        state, tree_state, wake_at = journal.state, self.state, None
        if is_root := journal is self.root:
            self._note_waits()
        runnable = tree_state.runnable(state)
        waiting = tree_state.waiting(state) if state.end else not runnable
        may_be_ahead = is_root and self.failure  # A child whose write has failed may wait only in memory.
        # A call that runs on with no writer counts too. If its process is killed, nothing else puts it on a list.
        running = [] if state.turn else [each.process for each in state.open.values() if each.may_be_acting]
        if state.ended_turn and (end := state.ended_turn.record.end):
            is_undone = end.status == "completed" and is_root and tree_state.has_work_left_undone()
            reason, detail = ("stopped", RULED_OUT) if is_undone else (end.status, end.reason)
        elif not state.turn:
            reason = "waiting" if is_root and any(item.operation for item in pending.holding_up(tree_state)) else "idle"
            detail = f"{len(running)} started, with no result yet" if running else None
        elif waiting and not (reason == "failed" and (may_be_ahead or tree_state.runnable(state, clock.now()))):
            reason, detail, wake_at = "waiting", None, tree_state.wake_at(state)
        runnable = runnable or reason == "failed"
        undecided = len(running)
        if is_root:
            undecided += pending.count(tree_state)
        # A closing line must stay short. Past this many, the death of another shows when a claim comes across its call.
        processes = tuple(sorted(set(filter(None, running))))[:32]
        detail = detail and clip(detail, 400)
        journal.record(ev.InFlightEnd(reason, runnable, undecided, detail, wake_at, running_in=processes))
        journal.timed_from = None

    @asynccontextmanager
    async def editing(self, journal: Journal, context: str) -> AsyncIterator[None]:
        """Write without running the turn. A session that had crashed still shows as crashed afterwards."""
        before = journal.state.runs.last_stop
        if before:
            journal.record(ev.InFlightStart(context))
        yield
        if journal is self.root:
            self._end_graces()  # A suspend that was meant for an earlier writer.
        if before:
            reason = before.reason if before.runnable or before.reason == "waiting" else "suspended"
            self.end_run(journal, reason, before.detail)
        elif not journal.state.turn:
            self.end_run(journal, "idle")
        await journal.sync()

    # Mail

    def admit(self, item: ev.Posted) -> None:
        """Record it in the root, unless its moment has passed."""
        for event in mail.admit(self.state, item):
            self._record_in_root(event)
            if isinstance(event, ev.SuspendRequested):
                self._graces.append(asyncio.get_running_loop().call_later(event.grace, self.interrupt, "suspended"))
            self.notify([event.call] if isinstance(event, ev.Decided) else ())

    async def read_mail(self, even_if_unannounced: bool = False) -> None:
        async with self._reading:
            if not (even_if_unannounced or self.writer.has_mail()):
                return
            items = await self.root.store.inbox(self.root.id)
            if self.root.state.runs.last_stop:
                return  # The run is over. The inbox is read again after the lock is released.
            for decoded in [codec.decode_mail(item, self.root.id) for item in items]:
                self.admit(decoded)
            await self.root.sync()
            await self.writer.clear_mail(items)  # Even of none: that is how an idle writer learns it was displaced.


def _without_tokens(result: ev.CallResult) -> ev.CallResult:
    """A model must not learn a callback's token, since it could then have the callback answered."""
    if isinstance(result.content, str):
        return replace(result, content=mask(result.content))
    parts = (replace(part, text=mask(part.text)) if isinstance(part, Text) else part for part in result.content)
    return replace(result, content=tuple(parts))
