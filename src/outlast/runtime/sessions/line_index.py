"""Where some of a journal's lines begin, so that one event can be read without all that precedes it."""

from array import array
from bisect import bisect_right

import msgspec

from outlast import events as ev
from outlast.core.state.tally import Tally
from outlast.core.state.turn_index import TurnIndex
from outlast.journal.codec import FIRST_LINE, Place

_SPACING = 8 * 1024


class LineIndex:
    """Each long line and each cut result has an entry. Any other line ends within a few kilobytes of one."""

    def __init__(self, saved: bytes = b"") -> None:
        numbers, self.turns, self.tally = (
            msgspec.msgpack.decode(saved, type=tuple[bytes, TurnIndex, Tally]) if saved else (b"", TurnIndex(), Tally())
        )
        self._numbers = array("q", numbers or FIRST_LINE)

    def note(self, event: ev.Event, start: int, end: int, lines_before: int) -> None:
        self.turns.note(event)
        self.tally.add(event)
        if end - self._numbers[-2] > _SPACING or getattr(event, "shown", None) is not None:
            self._numbers.extend((event.seq, start, lines_before))

    def before(self, seq: int) -> Place:
        """The last entry at or before this event."""
        starts = range(0, len(self._numbers), 3)
        at = starts[max(0, bisect_right(starts, seq, key=self._numbers.__getitem__) - 1)]
        return Place(*self._numbers[at : at + 3])

    def saved(self) -> bytes:
        return msgspec.msgpack.encode((self._numbers.tobytes(), self.turns, self.tally))
