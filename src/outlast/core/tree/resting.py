"""The calls that only an answer, a signal or a deadline can move, so that no decision looks at them until one comes."""

from collections.abc import Iterator, Mapping
from datetime import datetime
from itertools import filterfalse

from outlast import events as ev
from outlast.core.operations.operation import Operation
from outlast.messages import Usage

_FOR_ALL = ev.TurnStopping, ev.TaskCancelled, ev.Signalled, ev.Doubted, ev.Resolved
_FOR_A_PERSON = "approval", "question"
_FROM_OUTSIDE = (*_FOR_A_PERSON, "timer", "signal", "callback")


def may_concern_all(event: ev.Event, tokens: Mapping[str, object]) -> bool:
    """Whether it can move an operation that it does not name."""
    return isinstance(event, _FOR_ALL) or (isinstance(event, ev.Answered | ev.Expired) and event.question in tokens)


def waits_for_outside(operation: Operation) -> bool:
    """Not for a doubt, another call or the ledger."""
    return (wait := operation.wait) is not None and wait.kind in _FROM_OUTSIDE and not (wait.doubt or wait.effect)


def asks(operation: Operation) -> bool:
    return (wait := operation.wait) is not None and wait.kind in _FOR_A_PERSON


class RestingCalls:
    """Those of one session. It may hold too few, but never too many."""

    def __init__(self) -> None:
        self._families: dict[str, tuple[str, ...]] = {}
        """For a call and for each of its open steps, the ids of them all."""
        self.deadlines: dict[str, datetime] = {}
        self.requests: dict[str, int] = {}
        """For each call, how many operations within it wait for a person."""
        self.usage: dict[str, Usage] = {}
        """For each delegation, what its sub-agents have used."""

    def add(self, family: tuple[str, ...], requests: int, deadline: datetime | None, usage: Usage | None) -> None:
        """`family` is the call, and then its open steps."""
        self._families |= dict.fromkeys(family, family)
        self.requests[call := family[0]] = requests
        if deadline:
            self.deadlines[call] = deadline
        if usage:
            self.usage[call] = usage

    def remove(self, id: str) -> None:
        """The call that this operation is, or is a step of."""
        for each in self._families.get(id, ()):
            del self._families[each]
            for table in self.requests, self.deadlines, self.usage:
                table.pop(each, None)

    def others(self, among: Mapping[str, Operation], now: datetime | None) -> Iterator[Operation]:
        """Those that do not rest, or whose deadline has passed, in their order."""
        if now and self.deadlines and min(self.deadlines.values()) <= now:
            for id in [id for id, deadline in self.deadlines.items() if deadline <= now]:
                self.remove(id)
        return map(among.__getitem__, filterfalse(self._families.__contains__, among))
