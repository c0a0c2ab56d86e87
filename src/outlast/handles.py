"""What a parent knows of its children, and the six pure transitions that change it.

A handle is `starting` until its child is confirmed, `running` while it works on a turn, and `parked` between turns.
A transition that changes nothing returns the same store object that it was given.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from outlast.errors import HandleError

_CANCELLED = "(cancelled)"
_STATUS_LENGTH = 120


@dataclass(frozen=True)
class AgentIdentity:
    """A child's id, and the name of the sub-agent that it runs."""

    id: str
    name: str


@dataclass(frozen=True)
class StartOperation:
    """The request that starts a child. Its id lets a replay be recognised."""

    id: str


@dataclass(frozen=True)
class ContinueOperation:
    """A request that gives a parked child another turn."""

    id: str


@dataclass(frozen=True)
class AgentTurnOutcome:
    """How a child's turn ended. A `parked` child can be continued, and a `terminal` one cannot."""

    kind: Literal["parked", "terminal"]
    result: Literal["succeeded", "failed", "cancelled"]
    text: str = ""


@dataclass(frozen=True)
class StartingHandle:
    """A child that the parent has recorded, and that may not exist yet."""

    identity: AgentIdentity
    operation: StartOperation
    target: str
    phase: Literal["starting"] = "starting"


@dataclass(frozen=True)
class RunningHandle:
    """A child that is working on a turn."""

    identity: AgentIdentity
    operation: StartOperation | ContinueOperation
    address: str
    last_status: str | None = None
    """The status before this turn, which a failed delivery restores. A first turn has none."""
    phase: Literal["running"] = "running"


@dataclass(frozen=True)
class ParkedHandle:
    """A child that is between turns, and can be continued."""

    identity: AgentIdentity
    address: str
    last_status: str
    phase: Literal["parked"] = "parked"


AgentHandle = StartingHandle | RunningHandle | ParkedHandle
"""What a parent knows of one child. Its `phase` tells the three kinds apart."""


class HandleStore:
    """An immutable set of handles. It iterates over them in the order of their starts."""

    __slots__ = ("_by_agent", "_by_operation")

    def __init__(self, handles: Iterable[AgentHandle] = ()) -> None:
        self._by_agent = {handle.identity.id: handle for handle in handles}
        self._by_operation = {handle.operation.id: handle for handle in self if handle.phase != "parked"}

    def get(self, agent_id: str) -> AgentHandle | None:
        return self._by_agent.get(agent_id)

    def __iter__(self) -> Iterator[AgentHandle]:
        return iter(self._by_agent.values())

    def __len__(self) -> int:
        return len(self._by_agent)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, HandleStore) and self._by_agent == other._by_agent

    def __repr__(self) -> str:
        return f"HandleStore({list(self)})"

    def _with(self, agent_id: str, handle: AgentHandle | None) -> "HandleStore":
        """A copy in which one handle is set, or deleted."""
        store = HandleStore()
        store._by_agent, store._by_operation = self._by_agent.copy(), self._by_operation.copy()
        if (old := self.get(agent_id)) and old.phase != "parked":
            del store._by_operation[old.operation.id]
        if handle is None:
            del store._by_agent[agent_id]
            return store
        store._by_agent[agent_id] = handle
        if handle.phase != "parked" and store._by_operation.setdefault(handle.operation.id, handle) is not handle:
            raise HandleError(f"Operation {handle.operation.id!r} already belongs to another agent.")
        return store


@dataclass(frozen=True)
class Ready:
    """The child may take the turn. `store` is the updated store."""

    store: HandleStore
    handle: RunningHandle
    kind: Literal["ready"] = "ready"


@dataclass(frozen=True)
class Refused:
    """The child cannot take the turn: it does not exist, belongs to another sub-agent, or is busy."""

    kind: Literal["unknown", "mismatch", "busy"]


@dataclass(frozen=True)
class Settled:
    """The turn's outcome was applied. `store` is the updated store."""

    store: HandleStore
    kind: Literal["settled"] = "settled"


@dataclass(frozen=True)
class Ignored:
    """The outcome belongs to no running turn, so nothing changed."""

    reason: Literal["unknown-operation"] = "unknown-operation"
    kind: Literal["ignored"] = "ignored"


def prepare_agent_start(
    store: HandleStore, *, identity: AgentIdentity, operation: StartOperation, target: str
) -> HandleStore:
    """Record a child before starting it, so that a crash cannot orphan it. Its id and operation must both be new."""
    if store.get(identity.id):
        raise HandleError(f"Agent {identity.id!r} already has a handle.")
    return store._with(identity.id, StartingHandle(identity, operation, target))


def confirm_agent_started(store: HandleStore, *, operation_id: str, address: str) -> HandleStore:
    """Mark a prepared child as running at this address. Repeating the call changes nothing."""
    handle = store._by_operation.get(operation_id)
    if handle is None:
        raise HandleError(f"No start was prepared for operation {operation_id!r}.")
    if handle.phase == "starting":
        return store._with(handle.identity.id, RunningHandle(handle.identity, handle.operation, address))
    if handle.address != address:
        raise HandleError(f"Agent {handle.identity.id!r} runs at {handle.address!r}, not at {address!r}.")
    return store


def prepare_agent_continuation(
    store: HandleStore, *, agent_id: str, invoked_name: str, operation: ContinueOperation
) -> Ready | Refused:
    """Claim a parked child for another turn. Repeating the call with the same operation also gives `Ready`."""
    handle = store.get(agent_id)
    if handle is None:
        return Refused("unknown")
    if handle.identity.name != invoked_name:
        return Refused("mismatch")
    if handle.phase == "parked":
        running = RunningHandle(handle.identity, operation, handle.address, handle.last_status)
        return Ready(store._with(agent_id, running), running)
    if handle.phase == "running" and handle.operation.id == operation.id:
        return Ready(store, handle)
    return Refused("busy")


def reject_agent_effect(
    store: HandleStore, *, operation_id: str, disposition: Literal["dead", "retryable"]
) -> HandleStore:
    """Undo a start or a follow-up that certainly failed. The handle is kept only if it was a retryable follow-up."""
    handle = store._by_operation.get(operation_id)
    if handle is None:
        return store
    if disposition == "retryable" and handle.phase == "running" and handle.last_status is not None:
        return _park(store, handle, handle.last_status)
    return store._with(handle.identity.id, None)


def abandon_running_agent_turns(store: HandleStore) -> HandleStore:
    """Park every running child as cancelled, since its turn will never report an outcome."""
    for handle in store._by_operation.values():
        if handle.phase == "running":
            store = _park(store, handle, _CANCELLED)
    return store


def settle_agent_turn(store: HandleStore, *, operation_id: str, outcome: AgentTurnOutcome) -> Settled | Ignored:
    """End the turn that this operation began. If that turn is not running, the outcome is ignored."""
    handle = store._by_operation.get(operation_id)
    if handle is None or handle.phase != "running":
        return Ignored()
    if outcome.kind == "terminal":
        return Settled(store._with(handle.identity.id, None))
    status = _CANCELLED if outcome.result == "cancelled" else " ".join(outcome.text.split())[:_STATUS_LENGTH]
    return Settled(_park(store, handle, status))


def _park(store: HandleStore, handle: RunningHandle, status: str) -> HandleStore:
    return store._with(handle.identity.id, ParkedHandle(handle.identity, handle.address, status))
