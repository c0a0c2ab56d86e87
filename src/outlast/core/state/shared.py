"""What the root's journal holds for the whole tree: doubts, answers, signals and callback tokens."""

from msgspec import Struct, field

from outlast import events as ev
from outlast.core.operations.doubts import ANY_TOOL
from outlast.core.operations.operation import Doubt, Operation
from outlast.core.operations.phases import Inconsistent
from outlast.core.state.archive import Archive
from outlast.core.text import digest

ROOT_EVENTS = (
    ev.Doubted,
    ev.Resolved,
    ev.Repeated,
    ev.Decided,
    ev.Answered,
    ev.Expired,
    ev.Released,
    ev.Signalled,
    ev.TokenIssued,
)
"""The events about an operation that go to the root's journal, whichever session makes it."""
AboutOperation = ev.Doubted | ev.Resolved | ev.Repeated | ev.Decided | ev.Answered | ev.Expired | ev.Released


class Token(Struct, frozen=True):
    call: str
    """The operation that issued it."""
    answer: ev.Answered | ev.Expired | None = None


class SharedState(Struct):
    doubts: dict[str, Doubt] = {}
    """Those that can still matter, resolved or not, oldest first."""
    unresolved: dict[str, str] = {}
    """For each open doubt, the idempotency key of its call."""
    resolved: list[tuple[int, str]] = []
    """The doubts that were resolved after a model had been told that they were unknown, each with the `seq`."""
    resolved_this_turn: list[str] = []
    follow_up: bool = False
    """Whether a resolution has asked for a turn."""
    signals: dict[str, list[ev.Signalled]] = {}
    signal_requests: Archive[str] = field(default_factory=lambda: Archive(str))
    """For each request id of a signal, a digest of its name and value."""
    tokens: Archive[Token] = field(default_factory=lambda: Archive(Token))
    for_children: dict[str, list[AboutOperation]] = {}
    """This turn's events about operations of sub-agents, to apply to each when its journal is loaded."""
    notified: Archive[None] = field(default_factory=lambda: Archive(None))
    """The `Notified.delivery` of each notification that a receiver has taken."""
    gave_up: ev.GaveUp | None = None
    lost_steps: set[str] = set()
    """The tools of steps whose call was lost with part of a journal, so that no repeat can go on from them."""

    def open_doubts(self) -> list[Doubt]:
        return [self.doubts[id] for id in self.unresolved]

    def apply(self, event: AboutOperation, operation: Operation | None) -> None:
        """`operation` is the root's own operation that the event names, if there is one."""
        if isinstance(event, ev.Answered | ev.Expired):
            if token := self.tokens.get(event.question):
                self.tokens[event.question] = Token(token.call, event)
                return
            if isinstance(event, ev.Answered) and event.signal is not None:
                self._take_signal(event.signal)
        elif isinstance(event, ev.Doubted):
            self._doubted(event)
        elif isinstance(event, ev.Resolved):
            self._resolved(event)
        elif isinstance(event, ev.Repeated):
            self._doubt(event.call).repeated = True
        if operation:
            operation.apply(event)
        else:
            self.for_children.setdefault(event.call, []).append(event)

    def _doubt(self, id: str) -> Doubt:
        if id not in self.doubts:
            raise Inconsistent(f"call {id} is not in doubt")
        return self.doubts[id]

    def _doubted(self, event: ev.Doubted) -> None:
        if known := self.doubts.get(event.call):
            known.renew(event)
        else:
            self.doubts[event.call] = Doubt(event, event.seq)
        self.unresolved[event.call] = event.key
        if event.tool == ANY_TOOL:
            self.lost_steps.update(step.tool for step in event.steps)

    def _resolved(self, event: ev.Resolved) -> None:
        self._doubt(event.call).resolve(event)
        self.unresolved.pop(event.call, None)
        if event.news:
            self.resolved.append((event.seq, event.call))
            self.follow_up |= event.follow_up
        else:
            self.resolved_this_turn.append(event.call)

    def _take_signal(self, name: str) -> None:
        if name not in self.signals:
            raise Inconsistent(f"no signal {name!r} is queued")
        del self.signals[name][0]
        if not self.signals[name]:
            del self.signals[name]

    def signalled(self, event: ev.Signalled) -> None:
        queue = self.signals.setdefault(event.name, [])
        queue.insert(0 if event.returned else len(queue), event)
        if event.request_id is not None:
            self.signal_requests[event.request_id] = digest(event.name, event.value)

    def token_issued(self, event: ev.TokenIssued) -> None:
        self.tokens[event.token] = Token(event.call)

    def forget(self, id: str) -> None:
        """Drop a doubt that was found to have happened. A late result may contradict any other resolution."""
        if (doubt := self.doubts.get(id)) and doubt.resolution and not doubt.ruled_out:
            del self.doubts[id]

    def end_turn(self, completed: bool) -> None:
        for id in self.resolved_this_turn:
            doubt = self.doubts.get(id)
            if doubt and doubt.resolution and not doubt.resolution.news:  # A parked child may yet have to be told.
                self.forget(id)
        self.for_children, self.resolved_this_turn = {}, []
        self.follow_up &= completed
