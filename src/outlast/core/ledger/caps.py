"""Caps: a bound on what the calls of one tool may add up to, in the whole store."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal
from typing import NamedTuple

from outlast import events as ev
from outlast.errors import UsageError

_MOST = 10**12


@dataclass(frozen=True)
class Cap:
    """Bounds the sum of an argument, or the number of calls. Running, doubtful and successful calls count.

    Args:
        limit: The most that they may add up to. A call that would pass it needs approval. It can be at most
            10**12, and amounts are exact to a millionth.
        sum: The argument to add up. Without it, each call counts as 1. A negative amount counts as 0. One that is no
            number, or is above the limit by itself, always needs approval.
        by: Arguments, or `context.KEY`. Each of their values has a total of its own.
        per: The length of a sliding window, in seconds or as a `timedelta`. Without it, calls count for ever.
        wait: Whether a call that would pass the limit waits its turn instead, as under a rate limit.
    """

    limit: int | float | Decimal
    sum: str | None = None
    by: Sequence[str] = ()
    per: float | timedelta | None = None
    wait: bool = False

    def __post_init__(self) -> None:
        if type(self.limit) not in (int, float, Decimal) or not 0 <= float(self.limit) <= _MOST:
            raise UsageError(f"A cap's limit is a number from 0 to {_MOST:,}, not {self.limit!r}.")
        object.__setattr__(self, "by", (self.by,) if isinstance(self.by, str) else tuple(self.by))
        if not all(isinstance(name, str) for name in (self.sum or "", *self.by)):
            raise UsageError("A cap's sum and by are the names of arguments.")
        if self.per is not None and not (isinstance(self.seconds, int | float) and 0 < self.seconds < 10**10):
            raise UsageError(f"A cap's per is a positive number of seconds or a timedelta, not {self.per!r}.")
        if self.wait and self.per is None:
            raise UsageError("A cap with wait=True needs per. Without a window, no call's turn would ever come.")

    @property
    def seconds(self) -> float | None:
        return self.per.total_seconds() if isinstance(self.per, timedelta) else self.per


class CapUse(NamedTuple):
    """What one call adds to one cap."""

    cap: Cap
    counter: str
    amount: int | None
    """In millionths. None if the argument is no number, so that only a person can judge it."""

    @property
    def name(self) -> str:
        """Caps that share a counter differ in their limit or their window."""
        return f"{self.counter} {millionths(self.cap.limit)} {float(self.cap.seconds or 0)}"


def millionths(value: object) -> int | None:
    """A negative amount frees nothing. A host's tool may be given its number as text."""
    try:
        number = Decimal(str(value))
        return math.ceil(number.min(_MOST).max(0) * 10**6) if number.is_finite() else None
    except ArithmeticError:
        return None


def charges_of(uses: Sequence[CapUse]) -> tuple[ev.Charge, ...]:
    """Caps that differ only in their limit or window share a counter, which is kept for the longest of them."""
    longest_last = sorted(uses, key=lambda use: use.cap.seconds or math.inf)
    return tuple(
        {use.counter: ev.Charge(use.counter, use.amount or 0, use.cap.seconds) for use in longest_last}.values()
    )
