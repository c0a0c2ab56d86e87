"""A session's sub-agents: the fold of its delegations through the six transitions of `outlast.handles`."""

from collections.abc import Callable, Iterator

from msgspec import Struct

from outlast import events as ev
from outlast import handles
from outlast.core.operations.phases import Inconsistent
from outlast.handles import AgentHandle, HandleStore
from outlast.messages import text_of


class Child(Struct, frozen=True, array_like=True):
    """A handle, in a form that a snapshot can hold."""

    name: str
    phase: str
    call: str
    is_follow_up: bool
    last_status: str | None

    @classmethod
    def of(cls, handle: AgentHandle) -> "Child":
        operation = None if handle.phase == "parked" else handle.operation
        status = None if handle.phase == "starting" else handle.last_status
        is_follow_up = isinstance(operation, handles.ContinueOperation)
        return cls(handle.identity.name, handle.phase, operation.id if operation else "", is_follow_up, status)

    def handle(self, id: str) -> AgentHandle:
        identity, start = handles.AgentIdentity(id, self.name), handles.StartOperation(self.call)
        if self.phase == "starting":
            return handles.StartingHandle(identity, start, id)
        if self.phase == "parked":
            return handles.ParkedHandle(identity, id, self.last_status or "")
        operation = handles.ContinueOperation(self.call) if self.is_follow_up else start
        return handles.RunningHandle(identity, operation, id, self.last_status)


class Children(Struct):
    """A `HandleStore` is copied by every transition, so each is given only the one handle that it moves."""

    by_id: dict[str, Child] = {}
    working: set[str] = set()
    status_sources: dict[str, int] = {}
    """For each child, the result that its last status quotes."""

    def get(self, agent_id: str) -> AgentHandle | None:
        return child.handle(agent_id) if (child := self.by_id.get(agent_id)) else None

    def __iter__(self) -> Iterator[AgentHandle]:
        return (child.handle(id) for id, child in self.by_id.items())

    def __len__(self) -> int:
        return len(self.by_id)

    def claim(self, agent_id: str, name: str, call: str) -> handles.Ready | handles.Refused:
        """Whether this call may send the child a follow-up. Nothing is changed."""
        operation = handles.ContinueOperation(call)
        return handles.prepare_agent_continuation(
            self._store(agent_id), agent_id=agent_id, invoked_name=name, operation=operation
        )

    def prepared(self, event: ev.ChildPrepared) -> None:
        id = event.agent_id
        if not event.follow_up:
            identity, start = handles.AgentIdentity(id, event.tool), handles.StartOperation(event.call)
            self._move(id, lambda s: handles.prepare_agent_start(s, identity=identity, operation=start, target=id))
            return
        claim = self.claim(id, event.tool, event.call)
        if claim.kind != "ready":
            raise Inconsistent(f"agent {id} cannot be continued: {claim.kind}")
        self._move(id, lambda _: claim.store)

    def confirmed(self, event: ev.ChildConfirmed) -> None:
        id = event.agent_id
        self._move(id, lambda store: handles.confirm_agent_started(store, operation_id=event.call, address=id))

    def settled(self, agent_id: str, event: ev.CallResult, child: ev.Settlement) -> None:
        self._move(agent_id, lambda store: _settled(store, event, child))
        if child.result != "undelivered":
            self.status_sources[agent_id] = event.seq

    def abandon(self) -> None:
        for agent_id in list(self.working):
            self._move(agent_id, handles.abandon_running_agent_turns)

    def _store(self, agent_id: str) -> HandleStore:
        return HandleStore(filter(None, [self.get(agent_id)]))

    def _move(self, agent_id: str, transition: Callable[[HandleStore], HandleStore]) -> None:
        self.working.discard(agent_id)
        if (handle := transition(self._store(agent_id)).get(agent_id)) is None:
            self.by_id.pop(agent_id, None)
            return
        self.by_id[agent_id] = Child.of(handle)
        if handle.phase != "parked":
            self.working.add(agent_id)


def _settled(store: HandleStore, event: ev.CallResult, child: ev.Settlement) -> HandleStore:
    if child.result == "gone":
        return handles.reject_agent_effect(store, operation_id=event.call, disposition="dead")
    if child.result == "undelivered":
        return handles.reject_agent_effect(store, operation_id=event.call, disposition="retryable")
    after_id_line = text_of(event.content).partition("\n")[2]
    outcome = handles.AgentTurnOutcome("parked", child.result, after_id_line)
    settled = handles.settle_agent_turn(store, operation_id=event.call, outcome=outcome)
    return settled.store if settled.kind == "settled" else store
