"""A session's sub-agents: the fold of its delegations through the six transitions of `outlast.handles`."""

from collections.abc import Callable, Iterator

from outlast import events as ev
from outlast import handles
from outlast.core.operations.operation import Inconsistent
from outlast.handles import AgentHandle, HandleStore
from outlast.messages import text_of


class Children:
    """A `HandleStore` is copied by every transition, so each is given only the one handle that it moves."""

    def __init__(self) -> None:
        self._handles: dict[str, AgentHandle] = {}
        self._working: set[str] = set()

    def get(self, agent_id: str) -> AgentHandle | None:
        return self._handles.get(agent_id)

    def __iter__(self) -> Iterator[AgentHandle]:
        return iter(self._handles.values())

    def __len__(self) -> int:
        return len(self._handles)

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

    def abandon(self) -> None:
        for agent_id in list(self._working):
            self._move(agent_id, handles.abandon_running_agent_turns)

    def _store(self, agent_id: str) -> HandleStore:
        return HandleStore(filter(None, [self.get(agent_id)]))

    def _move(self, agent_id: str, transition: Callable[[HandleStore], HandleStore]) -> None:
        self._working.discard(agent_id)
        if (handle := transition(self._store(agent_id)).get(agent_id)) is None:
            self._handles.pop(agent_id, None)
            return
        self._handles[agent_id] = handle
        if handle.phase != "parked":
            self._working.add(agent_id)


def _settled(store: HandleStore, event: ev.CallResult, child: ev.Settlement) -> HandleStore:
    if child.result == "gone":
        return handles.reject_agent_effect(store, operation_id=event.call, disposition="dead")
    if child.result == "undelivered":
        return handles.reject_agent_effect(store, operation_id=event.call, disposition="retryable")
    after_id_line = text_of(event.content).partition("\n")[2]
    outcome = handles.AgentTurnOutcome("parked", child.result, after_id_line)
    settled = handles.settle_agent_turn(store, operation_id=event.call, outcome=outcome)
    return settled.store if settled.kind == "settled" else store
