"""A root with its working children: which operations are blocked, and so whether a turn can move."""

from collections.abc import Container, Iterable, Iterator, Mapping
from datetime import datetime

from msgspec.structs import replace

from outlast import events as ev
from outlast.core.operations.doubts import ANY_TOOL, CRASH, doubt_about
from outlast.core.operations.operation import Doubt, Operation
from outlast.core.state.matches import keys_of
from outlast.core.state.session import State
from outlast.core.state.shared import AboutOperation
from outlast.core.state.turn import TurnRecord
from outlast.core.steps import endings, waits
from outlast.core.tree import resting
from outlast.core.tree.index import UNDOS, ChildIndex
from outlast.core.tree.resting import RestingCalls
from outlast.messages import NO_USAGE, Usage

RULED_OUT = "ruled_out"
"""Why a turn that had completed counts as stopped."""
READING_MAIL = "reading its inbox"
"""The context of a run that only moves mail into the root's journal."""


def leaves_children_alone(event: ev.Event) -> bool:
    """A child is written only within a run of its root. One that just takes mail writes none, unless it cancels."""
    if isinstance(event, ev.InFlightStart):
        return event.context == READING_MAIL
    return isinstance(event, ev.InFlightEnd | ev.Posted) and not isinstance(event, ev.TurnStopping)


class TreeState:
    """Where a method takes `now`, leaving it out means that no deadline counts as passed."""

    def __init__(self, root: State) -> None:
        self.root = root
        self.children: dict[str, State] = {}
        """Each readable child that an open call delegates to, at any depth."""
        self.index = ChildIndex()
        self.resting: dict[str, RestingCalls] = {}
        """By session."""
        self.abandoned: dict[str, bool] = {}
        """The calls under way that nobody will finish, each with whether it may still act."""

    def adopt(self, id: str, child: State) -> None:
        """Add a child that has just been folded, and give its operations what the root has recorded about them."""
        self.children[id] = child
        self._wake_above(child)
        self.index.add(id, child)
        for operation in (*child.open.values(), *(step for step in child.steps() if step.result)):
            for event in self.root.shared.for_children.get(operation.id, ()):
                operation.apply(event)

    def drop(self, id: str) -> None:
        self._wake_above(self.children.pop(id))
        self.resting.pop(id, None)
        if not self.children:
            self.index = ChildIndex()

    def note(self, state: State, event: ev.Event) -> None:
        """Follows the fold of each new event of the tree."""
        if state is not self.root:
            self.index.note(state, event)
        elif isinstance(event, AboutOperation):
            for child in self._states_with([event.call])[1:]:
                if operation := child.subject_of(event):
                    operation.apply(event)
        if not self.resting:
            return
        if resting.may_concern_all(event, self.root.shared.tokens):
            self.resting = {}
            return
        id = getattr(event, "parent", None) or getattr(event, "call", "")
        for owner in self._states_with([id]) if isinstance(event, AboutOperation) else [state]:
            self._wake(owner, id)

    def _wake(self, state: State, id: str) -> None:
        if calls := self.resting.get(state.id):
            calls.remove(id)
        self._wake_above(state)

    def _wake_above(self, state: State) -> None:
        if self.resting and state is not self.root and state.start.parent:
            parent = self.children.get(state.start.parent, self.root)
            self._wake(parent, child.call if (child := parent.children.by_id.get(state.id)) else "")

    def _states_with(self, keys: Iterable[str]) -> list[State]:
        """The root, and then the children that may have something under one of these keys of the index."""
        if not self.children:
            return [self.root]
        return [self.root, *(self.children[id] for id in self.index.under(keys) if id in self.children)]

    def agent_path(self, state: State) -> str:
        """Which agent runs this session: the names of the sub-agents from the root down, joined by `/`."""
        if state is self.root:
            return ""
        above = self.agent_path(self.children.get(state.start.parent or "", self.root))
        return f"{above}/{state.start.agent}".removeprefix("/")

    def delivery(self, operation: Operation) -> tuple[State, TurnRecord] | None:
        """The child, and its turn for this call, once the message has reached it."""
        if (prepared := operation.child) is None or (child := self.children.get(prepared.agent_id)) is None:
            return None
        return (child, record) if (record := child.turn_of(operation.key)) else None

    def open_operations(self, state: State | None = None) -> Iterator[tuple[State, Operation]]:
        state = state or self.root
        for operation in state.open.values():
            yield state, operation
            if delivered := self.delivery(operation):
                yield from self.open_operations(delivered[0])

    def awake(
        self, state: State, operations: Mapping[str, Operation], now: datetime | None = None
    ) -> Iterable[Operation]:
        """Those of a session's operations that are not known to rest. The others are blocked."""
        return calls.others(operations, now) if (calls := self.resting.get(state.id)) else operations.values()

    def awake_operations(self, state: State | None = None) -> Iterator[tuple[State, Operation]]:
        state = state or self.root
        for operation in self.awake(state, state.open):
            yield state, operation
            if delivered := self.delivery(operation):
                yield from self.awake_operations(delivered[0])

    def find(self, id: str) -> Operation | None:
        """The open operation of this id."""
        return next((state.open[id] for state in self._states_with([id]) if id in state.open), None)

    def path_to(self, id: str) -> dict[str, Operation]:
        """By session: the open operation of this id, and each delegation above it."""
        path: dict[str, Operation] = {}
        state = next((state for state in self._states_with([id]) if id in state.open), None)
        while state and id in state.open and state.id not in path:
            path[state.id] = state.open[id]
            parent = self.children.get(state.start.parent or "", self.root)
            child = parent.children.by_id.get(state.id)
            state, id = parent, child.call if child else ""
        return path

    def is_open(self, id: str) -> bool:
        return self.find(id) is not None

    def running_matches(self, keys: Iterable[str]) -> Iterator[tuple[State, Operation]]:
        """The open calls that have started or gone to the background, and have one of these match keys."""
        for state in self._states_with(keys):
            if running := state.matches.running:
                yield from ((state, operation) for key in keys for operation in running.get(key, ()))

    def newest_success(self, keys: Iterable[str]) -> ev.Success | None:
        """Among the calls of the whole tree that have one of these match keys."""
        newest = None
        for state in self._states_with(keys):
            for success in filter(None, map(state.matches.successes.get, keys)):
                is_newer = newest is None or success.acted_at > newest.acted_at
                if is_newer and success.call not in self.root.matches.restored:
                    newest = replace(success, session=success.session or state.id)
        return newest

    def open_undos(self, names: Container[str]) -> tuple[str, ...]:
        """The undos that have no result yet, of a tool with any of these names."""
        states = self._states_with([UNDOS])
        return tuple(undo.id for state in states for undo in state.undos.values() if undo.tool in names)

    def reversals(self) -> dict[str, Operation]:
        """The open ones, by the partly done call that each undoes."""
        return {undo.reversal.doubt.call: undo for undo in self.root.undos.values() if undo.reversal}

    def ready_reversal(self, state: State) -> Operation | None:
        """One that waits for no person."""
        return next((undo for undo in state.undos.values() if undo.reversal and not self.blocked(state, undo)), None)

    # Waiting

    def note_resting(self, state: State) -> None:
        """Set aside the calls that rest now. `note` takes each back at the first event that may concern it."""
        if not state.turn or state.turn.stopping:
            return
        calls = self.resting.setdefault(state.id, RestingCalls())
        for call in list(self.awake(state, state.turn.open)):
            steps = [step for step in (*call.body.steps.values(), *call.body.undos.values()) if not step.result]
            if call.cancelled or (requests := self._requests_at_rest(call, steps)) is None:
                continue
            if self.blocked(state, call):
                family = (call.id, *(step.id for step in steps))
                calls.add(family, requests, self.deadline(state, call), self._delegated_usage(call))

    def _requests_at_rest(self, call: Operation, steps: list[Operation]) -> int | None:
        """How many operations within this call wait for a person. None if one waits for more than news from outside."""
        if delivered := self.delivery(call):
            self.note_resting(child := delivered[0])
            return None if any(self.awake(child, child.open)) else self.resting_requests(child)
        wait = call.wait
        if call.resumable and wait and wait.kind == "operations" and set(wait.on) == {step.id for step in steps}:
            return sum(map(resting.asks, steps)) if all(map(resting.waits_for_outside, steps)) else None
        return int(resting.asks(call)) if resting.waits_for_outside(call) and not call.started else None

    def blocked(self, state: State, operation: Operation, now: datetime | None = None) -> bool:
        """Whether the operation can move only after an answer, a deadline or another operation."""
        if operation.wait is None and operation.child is None:
            return False
        ending = operation.cancelled or bool(operation.call and state.turn and state.turn.stopping)
        if delivered := self.delivery(operation):
            child = delivered[0]
            told = not ending or bool(child.turn and child.turn.stopping)
            return told and child.runs.last_stop is not None and self.waiting(child, now)
        wait = operation.wait
        if wait is None or waits.is_due(wait, now) or operation.cancelled or (ending and wait.kind != "undo"):
            return False
        if wait.kind in ("operations", "undo", "match"):
            return self._waits_for_others(state, operation, wait, now)
        if wait.takes_answer and waits.answer_to(operation, wait, self.root.shared):
            return False
        if wait.doubt is None or wait.kind == "repeat":
            return True
        # A reader may see a child that is ahead of the root that it read.
        earlier = self.root.shared.doubts.get(wait.doubt)
        return earlier is not None and not earlier.resolution

    def _waits_for_others(self, state: State, operation: Operation, wait: ev.CallWaiting, now: datetime | None) -> bool:
        if operation.resumable:  # Its steps move only while it does.
            own = [state.open.get(id) for id in wait.on]
            return bool(own) and all(step and self.blocked(state, step, now) for step in own)
        if wait.kind == "operations" and state.inputs.queue:  # A message ends the model's wait for its tasks.
            return False
        return all(map(self.is_open, wait.on))

    def waiting(self, state: State, now: datetime | None = None) -> bool:
        """Whether the open turn can do nothing for now."""
        turn = state.turn
        if not turn or not turn.open or (turn.stopping and not self.owes_undo(state)) or self.ready_reversal(state):
            return False
        if turn.stopping:
            model_has_work = False
        elif turn.unanswered:
            model_has_work = self.owes_reply(state)
        else:
            model_has_work = not (turn.reply and turn.reply.stop == "end") or bool(
                state.inputs.queue or turn.finished_tasks
            )
        return not model_has_work and all(self.blocked(state, each, now) for each in self.awake(state, turn.open, now))

    def talks(self, state: State) -> bool:
        """Whether a message leaves the open turn's calls as they are. By default it abandons no half-done work."""
        if (talks := state.open_turn.talks) is not None:
            return talks
        return any(operation.resumable and operation.call for _, operation in self.open_operations(state))

    def owes_reply(self, state: State) -> bool:
        """Whether a queued message is to be answered without waiting for the open turn's waiting calls."""
        return bool(state.inputs.queue) and (state.inputs.has_interactive or self.talks(state))

    def runnable(self, state: State, now: datetime | None = None) -> bool:
        if state.end:
            return False
        if state.turn:
            return not self.waiting(state, now)
        return bool(state.inputs.queue or state.shared.follow_up or self.ready_reversal(state))

    def wake_at(self, state: State) -> datetime | None:
        """The first deadline among the waits that hold the turn up."""
        awake = self.awake(state, state.turn.open) if state.turn else ()
        deadlines = (self.resting_until(state), *(self.deadline(state, each) for each in awake))
        return min(filter(None, deadlines), default=None)

    def resting_requests(self, state: State) -> int:
        """How many operations wait for a person within the calls that rest, in this session and below."""
        below = (delivered[0] for each in self.awake(state, state.open) if (delivered := self.delivery(each)))
        own = sum(calls.requests.values()) if (calls := self.resting.get(state.id)) else 0
        return own + sum(map(self.resting_requests, below))

    def resting_until(self, state: State) -> datetime | None:
        return min(calls.deadlines.values(), default=None) if (calls := self.resting.get(state.id)) else None

    def deadline(self, state: State, operation: Operation) -> datetime | None:
        if delivered := self.delivery(operation):
            return self.wake_at(delivered[0])
        if (wait := operation.wait) is None or not (operation.resumable and wait.on):
            return wait.until if wait else None
        own = (self.deadline(state, state.open[id]) for id in wait.on if id in state.open)
        return min(filter(None, own), default=None)

    def owes_undo(self, state: State) -> bool:
        """Whether the turn was cancelled, and cannot end before an agent's code has undone some steps."""
        stopping = state.turn and state.turn.stopping
        return bool(stopping and stopping.reason == "cancelled" and self._has_steps_to_undo(state))

    def _has_steps_to_undo(self, state: State) -> bool:
        return any(map(self.must_undo, state.turn.open.values() if state.turn else ()))

    def must_undo(self, call: Operation) -> bool:
        """Whether cancelling the turn leaves this call, or a sub-agent below it, with steps to undo."""
        if call.cancelled:
            return False
        if delivered := self.delivery(call):
            child = delivered[0]
            return self.owes_undo(child) if child.turn and child.turn.stopping else self._has_steps_to_undo(child)
        return call.resumable and not call.happened and endings.owes_undo(call)

    def usage(self, state: State) -> Usage:
        """Of the open turn so far, with the children whose results it does not have yet."""
        return self._with_children(state, state.turn.record.usage if state.turn else NO_USAGE)

    def _with_children(self, state: State, own: Usage) -> Usage:
        at_rest = sum(calls.usage.values(), own) if (calls := self.resting.get(state.id)) else own
        return sum(filter(None, map(self._delegated_usage, self.awake(state, state.open))), at_rest)

    def _delegated_usage(self, call: Operation) -> Usage | None:
        return self._with_children(delivered[0], delivered[1].usage) if (delivered := self.delivery(call)) else None

    # Doubts

    def doubts(self) -> list[ev.Doubted]:
        """The unresolved ones, whether or not they are on record yet. A call that is being undone takes no answer."""
        if not (self.root.shared.unresolved or self.abandoned):
            return []
        undoing = self.reversals()
        unresolved = {doubt.id: doubt.event for doubt in self.root.shared.open_doubts() if doubt.id not in undoing}
        return list((unresolved | {doubt.call: doubt for doubt in self.interrupted()}).values())

    def ruled_out(self) -> Iterator[Doubt]:
        """The calls that a model takes for unknown or once did, which did not happen and have not been done since."""
        shared = self.root.shared
        for doubt in filter(None, map(shared.doubts.get, dict.fromkeys(id for _, id in shared.resolved))):
            event, found = doubt.event, doubt.resolution
            if found and not found.happened and event.kind in ("call", "partial") and event.tool != ANY_TOOL:
                success = self.newest_success(keys_of(event))
                if success is None or success.at < event.ts.timestamp():
                    yield doubt

    def has_work_left_undone(self) -> bool:
        """Whether a call has been ruled out, and the model, which may think it done, has not been told yet."""
        told = self.root.history.told_through_seq
        return any(doubt.resolution and doubt.resolution.seq > told for doubt in self.ruled_out())

    def interrupted(self) -> Iterator[ev.Doubted]:
        """The doubts about the abandoned calls, which nobody has recorded yet."""
        for state, operation in self.open_operations() if self.abandoned else ():
            if operation.may_be_acting and operation.id in self.abandoned:
                yield doubt_about(operation, state.id, self.agent_path(state), CRASH, self.abandoned[operation.id])

    def running(self) -> Iterator[tuple[State, Operation]]:
        """The calls that a live process has under way."""
        return ((state, each) for state, each in self.under_way() if each.id not in self.abandoned)

    def under_way(self) -> Iterator[tuple[State, Operation]]:
        return ((state, each) for state, each in self.awake_operations() if each.under_way)

    def partly_done(self) -> Iterator[ev.Doubted]:
        """The doubts that the open resumable calls would leave if they ended now."""
        for state, operation in self.open_operations():
            body = endings.Endings(operation, state.id, self.agent_path(state), self.root.shared)
            if operation.resumable and (left := body.left_behind()):
                yield body.doubt("partial", f"it is partly done: {left}")
