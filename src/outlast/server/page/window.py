"""Which rows of a timeline an address shows."""

from typing import NamedTuple

from outlast.server.page.transcript import Row

ROWS = 100
"""How many rows are shown at first, and how many more each time."""
MOST_ROWS = 1000


class Window(NamedTuple):
    rows: list[Row]
    start: int
    total: int
    """How many rows there are, or how many the search found."""
    target: int | None
    """The `seq` of the entry to point out. For an event that has no entry, it is the next that has."""

    @classmethod
    def of(cls, rows: list[Row], at: int | None, start: int | None, count: int | None) -> "Window":
        """Rows are only ever added at the end, so a `start` names the same row for good."""
        target = None
        if at is not None and rows:
            # A call's start has no entry, and the next one may be about a call that runs beside it.
            own = [place for place, row in enumerate(rows) if row.call and any(s.seq == at for s in row.call.attempts)]
            places = {line.entry.seq: place for place in own or range(len(rows)) for line in rows[place].lines}
            target = min((seq for seq in places if seq >= at), default=max(places))
            if start is None:
                start, count = max(places[target] - ROWS // 5, 0), ROWS
        start = max(len(rows) - ROWS, 0) if start is None else min(start, len(rows))
        return cls(rows[start : start + min(count or 2 * ROWS, MOST_ROWS)], start, len(rows), target)

    @property
    def later(self) -> int:
        return self.total - self.start - len(self.rows)

    def with_earlier(self) -> dict[str, int]:
        start = max(self.start - ROWS, 0)
        return {
            "start": start,
            "count": min(self.start - start + len(self.rows) + (0 if self.later else ROWS), MOST_ROWS),
        }

    def with_later(self) -> dict[str, int]:
        end = self.start + len(self.rows) + ROWS
        start = max(self.start, end - MOST_ROWS)
        return {"start": start, "count": end - start}
