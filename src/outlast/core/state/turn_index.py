"""Where a journal's turns begin, so that a reader can show the newest without reading the others."""

from bisect import bisect_left

from msgspec import Struct

from outlast import events as ev
from outlast.core.operations.reversal import reversal_id

_MARKS = frozenset({ev.Checkpoint, ev.MessageQueued, ev.TurnStart, ev.Steered, ev.TurnEnd, ev.Rewound, ev.Forked})


class TurnIndex(Struct):
    checkpoints: list[int] = []
    starts: list[int] = []
    """The `seq` of the first event of each turn that takes over no message, call or undo from the one before it.

    A conversation that is read in parts, cut at these, is the same as one that is read whole.
    """
    at_rest: bool = True
    """Whether a turn that was asked for now would be such a turn."""
    candidate: int = 0
    has_queue: bool = False
    undoing: set[str] = set()

    def note(self, event: ev.Event) -> None:
        if type(event) in _MARKS:
            self._mark(event)
        elif type(event) is ev.UndoRequested:
            self.undoing.add(reversal_id(event.call))
            self.candidate = 0
        elif self.undoing and type(event) is ev.CallResult:
            self.undoing.discard(event.call)

    def _mark(self, event: ev.Event) -> None:
        if isinstance(event, ev.Checkpoint | ev.MessageQueued):
            if self.at_rest and not self.undoing:
                self.candidate = event.seq
            self.at_rest = False
        match event:
            case ev.Checkpoint():
                self.checkpoints.append(event.seq)
            case ev.MessageQueued():
                self.has_queue = True
            case ev.TurnStart() | ev.Steered():
                self.starts += [self.candidate] if self.candidate else []
                self.candidate, self.has_queue, self.at_rest = 0, False, False
            case ev.TurnEnd():
                self.at_rest = not self.has_queue and event.reason != "superseded"
            case ev.Rewound():  # The start of the turn that it goes back to may come before that turn's checkpoint.
                del self.starts[max(0, bisect_left(self.starts, event.to + 1) - 1) :]
                self.candidate = 0
            case ev.Forked():
                self.candidate, self.undoing = 0, set()

    def start_of_last(self, count: int, before: int | None = None) -> int:
        """Where at least this many turns begin, which end at `before` or are the newest. 1 if that takes them all."""
        at = (len(self.starts) if before is None else bisect_left(self.starts, before)) - count
        return self.starts[at] if at > 0 else 1
