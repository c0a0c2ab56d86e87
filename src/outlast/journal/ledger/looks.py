"""What a store remembers of the ledger between claims, so that most of them need no query."""

from collections.abc import Sequence
from typing import NamedTuple

from outlast.core.ledger.claims import Claim
from outlast.journal.ledger.rows import likeness

MOST_DOUBTS = 200
DOUBTS = f"select given, validated from outlast.effects where doubted > $1 order by doubted limit {MOST_DOUBTS + 1}"
"""Without the order, PostgreSQL hopes to reach the limit early in the table, and reads all of it."""


class Doubts(NamedTuple):
    """The effects that have fallen into doubt after a time, or would if their process died."""

    since: int
    alike: frozenset[str] | None
    """None if there are too many to remember."""

    @classmethod
    def of(cls, since: int, rows: Sequence[Sequence[str]]) -> "Doubts":
        return cls(since, None if len(rows) > MOST_DOUBTS else frozenset(each for row in rows for each in row))

    def may_hold(self, claim: Claim) -> bool:
        if self.alike is None:
            return True
        return bool(self.alike) and not self.alike.isdisjoint(likeness(claim.context, claim.arguments))
