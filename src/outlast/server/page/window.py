"""Which rows of a timeline an address shows."""

from bisect import bisect_left
from typing import NamedTuple

from outlast.server.page.transcript import Row, Transcript

ROWS = 100
"""How many rows are shown at first, and how many more each time."""
MOST_ROWS = 1000


class Window(NamedTuple):
    among: list[Row]
    """The rows that have been read, or those that a search found."""
    above: int
    """How many of them precede it."""
    rows: list[Row]
    target: int | None
    """The `seq` of the entry to point out. For an event that has no entry, it is the next that has."""

    @classmethod
    def of(cls, rows: list[Row], at: int | None, start: int | None, count: int | None) -> "Window":
        """`start` is a row's `position`."""
        above = max(len(rows) - ROWS, 0) if start is None else bisect_left(rows, start, key=lambda row: row.position)
        target = None
        if at is not None and rows:
            # A call's start has no entry, and the next one may be about a call that runs beside it.
            own = [place for place, row in enumerate(rows) if row.call and any(s.seq == at for s in row.call.attempts)]
            places = {line.entry.seq: place for place in own or range(len(rows)) for line in rows[place].lines}
            target = min((seq for seq in places if seq >= at), default=max(places))
            if start is None:
                above, count = max(places[target] - ROWS // 5, 0), ROWS
        return cls(rows, above, rows[above : above + min(count or 2 * ROWS, MOST_ROWS)], target)

    def is_exact(self, transcript: Transcript) -> bool:
        """Whether it is the same as if the whole journal had been read, and so is its link to earlier rows."""
        return self.above > ROWS and all(map(transcript.explains, self.among[self.above - ROWS :]))

    @property
    def start(self) -> int:
        return self._position(self.above)

    @property
    def later(self) -> int:
        return len(self.among) - self.above - len(self.rows)

    def with_earlier(self) -> dict[str, int]:
        above = max(self.above - ROWS, 0)
        count = self.above - above + len(self.rows) + (0 if self.later else ROWS)
        return {"start": self._position(above), "count": min(count, MOST_ROWS)}

    def with_later(self) -> dict[str, int]:
        end = self.above + len(self.rows) + ROWS
        above = max(self.above, end - MOST_ROWS)
        return {"start": self._position(above), "count": end - above}

    def _position(self, above: int) -> int:
        return self.among[min(above, len(self.among) - 1)].position if above else 0
