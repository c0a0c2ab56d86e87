"""What a journal adds up to. It is kept with the snapshot, so that a reader of the newest events has the totals."""

from datetime import datetime

from msgspec import Struct

from outlast import events as ev
from outlast.messages import NO_USAGE, Usage

_COUNTED = frozenset({
    ev.Replied, ev.CallStarted, ev.CallResult, ev.ChildPrepared, ev.Compacted, ev.Billed, ev.TurnStart,
    ev.InFlightStart, ev.InFlightEnd,
})  # fmt: skip


class Tally(Struct):
    seq: int = 0
    usage: Usage = NO_USAGE
    """With that of each child, once it has answered."""
    turns: int = 0
    replies: int = 0
    calls: int = 0
    """The calls, steps and undos that have started."""
    crashes: list[int] = []
    """The `seq` at which a process took over from each one that died."""
    turn_began: tuple[datetime, Usage] | None = None
    """When the newest turn began, and what had been used by then."""
    replied_at: int = 0
    """Live events that follow an earlier `seq` than this belong to a request that is over."""
    last_at: datetime | None = None
    run_began: datetime | None = None
    """Set until that run's end is recorded."""
    earlier_runs_seconds: float = 0

    def add(self, event: ev.Event) -> None:
        if type(event) in _COUNTED:
            self._count(event)
        self.seq = event.seq
        if type(event) is not ev.Checkpoint:  # The process that follows a death may write one before it begins.
            self.last_at = event.ts

    def _count(self, event: ev.Event) -> None:
        if type(event) is ev.Replied:
            self.replies, self.usage, self.replied_at = self.replies + 1, self.usage + event.usage, event.seq
        elif type(event) is ev.CallStarted:
            self.calls += event.attempt == 1
        elif type(event) is ev.CallResult:
            self.usage = self.usage + event.child.usage if event.child else self.usage
        elif type(event) is ev.InFlightStart:
            self.crashes += [event.seq] if self.run_began else []
            self.earlier_runs_seconds, self.run_began, self.replied_at = self.working_seconds(), event.ts, event.seq
        elif type(event) is ev.InFlightEnd:
            self.earlier_runs_seconds, self.run_began = self.working_seconds(event.ts), None
        elif type(event) is ev.TurnStart:
            self.turns, self.turn_began = self.turns + 1, (event.ts, self.usage)
        elif type(event) is ev.ChildPrepared:
            self.calls += 1
        elif isinstance(event, ev.Compacted | ev.Billed):
            self.usage += event.usage

    def working_seconds(self, until: datetime | None = None) -> float:
        """The time in which a process was running it. A run with no end lasts `until` then, or to its last event."""
        until = until or self.last_at
        newest = (until - self.run_began).total_seconds() if until and self.run_began else 0
        return self.earlier_runs_seconds + max(newest, 0)
