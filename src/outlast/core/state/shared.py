"""What the root's journal holds for the whole tree: doubts, answers, signals and callback tokens."""

from collections import deque
from dataclasses import dataclass

from outlast import events as ev
from outlast.core.operations.operation import Inconsistent, Operation
from outlast.core.state.packing import Archive
from outlast.core.text import digest

ROOT_EVENTS = (ev.Doubted, ev.Resolved, ev.Repeated, ev.Decided, ev.Answered, ev.Expired, ev.Signalled, ev.TokenIssued)
"""The events about an operation that go to the root's journal, whichever session makes it."""
AboutOperation = ev.Doubted | ev.Resolved | ev.Repeated | ev.Decided | ev.Answered | ev.Expired


@dataclass(slots=True)
class Token:
    call: str
    """The operation that issued it."""
    answer: ev.Answered | ev.Expired | None = None


class SharedState:
    def __init__(self) -> None:
        self.doubts: dict[str, Operation] = {}
        """The operations that are or were in doubt, oldest first."""
        self.by_key: dict[str, list[Operation]] = {}
        self.resolved: list[tuple[int, Operation]] = []
        """Those that were resolved after a model had been told that their outcome was unknown, each with the `seq`."""
        self.follow_up = False
        """Whether a resolution has asked for a turn."""
        self.signals: dict[str, deque[ev.Signalled]] = {}
        self.signal_requests: Archive[str] = Archive()
        """For each request id of a signal, a digest of its name and value."""
        self.tokens: Archive[Token] = Archive()
        self.for_children: dict[str, list[AboutOperation]] = {}
        """This turn's events about operations of sub-agents, to apply to each when its journal is loaded."""
        self.notified: Archive[None] = Archive()
        """The `Notified.delivery` of each notification that a receiver has taken."""
        self.gave_up: ev.GaveUp | None = None
        self._resolved_this_turn: list[Operation] = []

    def apply(self, event: AboutOperation, operation: Operation | None) -> None:
        """`operation` is the root's own open operation that the event names, if there is one."""
        if isinstance(event, ev.Answered | ev.Expired):
            if token := self.tokens.get(event.question):
                token.answer = event
                return
            if isinstance(event, ev.Answered) and event.signal is not None:
                self._take_signal(event.signal)
        if operation is None:
            self.for_children.setdefault(event.call, []).append(event)
        if isinstance(event, ev.Doubted):
            operation = self._doubted(event, operation)
        elif isinstance(event, ev.Resolved | ev.Repeated):
            if (operation := self.doubts.get(event.call)) is None:
                raise Inconsistent(f"call {event.call} is not in doubt")
            if isinstance(event, ev.Resolved) and not event.news:
                self._resolved_this_turn.append(operation)
            elif isinstance(event, ev.Resolved):
                self.resolved.append((event.seq, operation))
                self.follow_up |= event.follow_up
        if operation:
            operation.apply(event)

    def _doubted(self, event: ev.Doubted, operation: Operation | None) -> Operation:
        known = self.doubts.get(event.call)
        operation = self.doubts[event.call] = operation or known or Operation.from_doubt(event)
        if operation is not known:
            self.by_key.setdefault(event.key, []).append(operation)
        return operation

    def _take_signal(self, name: str) -> None:
        if name not in self.signals:
            raise Inconsistent(f"no signal {name!r} is queued")
        self.signals[name].popleft()
        if not self.signals[name]:
            del self.signals[name]

    def signalled(self, event: ev.Signalled) -> None:
        queue = self.signals.setdefault(event.name, deque())
        queue.insert(0 if event.returned else len(queue), event)
        if event.request_id is not None:
            self.signal_requests[event.request_id] = digest(event.name, event.value)

    def token_issued(self, event: ev.TokenIssued) -> None:
        self.tokens[event.token] = Token(event.call)

    def end_turn(self, completed: bool) -> None:
        """Forget the doubts that can no longer matter."""
        for operation in self._resolved_this_turn:
            # A parked child may not have been told of a resolution yet, and a late result may contradict one.
            needed = not operation.resolution or operation.resolution.news or operation.ruled_out
            if not needed and operation.doubt and self.doubts.pop(operation.id, None):
                self.by_key[operation.doubt.key].remove(operation)
        self.for_children, self._resolved_this_turn = {}, []
        self.follow_up &= completed
