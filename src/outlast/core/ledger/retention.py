"""What outlives a deleted session: of each effect, only what a hold or a cap still needs."""

from datetime import datetime, timedelta

from msgspec.structs import replace

from outlast import events as ev
from outlast.core.ledger.claims import HOLD_SECONDS
from outlast.core.ledger.entries import OPEN, LedgerEntry, Standing

_LONGEST_SECONDS = 10**10


def _after(time: datetime, seconds: float | None) -> datetime | None:
    return None if seconds is None or seconds > _LONGEST_SECONDS else time + timedelta(seconds=seconds)


def retained(entry: LedgerEntry, standing: Standing, now: datetime) -> ev.Retained | None:
    """An open effect stays unknown, since deleting a doubt does not resolve it."""
    subject, is_done = entry.subject, standing.state == "done"
    if subject is None or subject.is_undo or not (is_done or standing.state in OPEN):
        return None
    once, at = entry.progress.once if entry.progress else None, standing.since or now
    seconds = None if once is True else once or HOLD_SECONDS
    until = _after(at, seconds) if is_done else _after(now, seconds and max(seconds, HOLD_SECONDS))
    identity = None if is_done and once is False else subject.identity
    return still_needed(
        ev.Retained(entry.id, subject.tool, is_done, at, identity, until, *entry.charged(standing)), now
    )


def _ends(kept: ev.Retained) -> list[datetime | None]:
    """Of the need for its identity, and then for each of its charges. None is never."""
    return [kept.until if kept.identity else None, *(_after(kept.charged or kept.at, c.seconds) for c in kept.charges)]


def still_needed(kept: ev.Retained, now: datetime) -> ev.Retained | None:
    holds, *counts = (end is None or end > now for end in _ends(kept))
    identity = kept.identity if holds else None
    charges = tuple(charge for charge, counted in zip(kept.charges, counts, strict=True) if counted)
    return replace(kept, identity=identity, charges=charges) if identity or charges else None


def next_expiry(kept: ev.Retained) -> datetime | None:
    return min(filter(None, _ends(kept)), default=None)
