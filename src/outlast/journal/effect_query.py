"""Asking a store for some of its effects."""

from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple, get_args

from outlast.core.ledger.effects import SHOWN_AS, ShownState
from outlast.core.ledger.entries import LedgerEntry, Standing
from outlast.core.ledger.words import checksums, signed_by, words_in
from outlast.core.text import clip
from outlast.errors import UsageError
from outlast.events import EffectState
from outlast.journal.query import from_microseconds, microseconds

MOST_WORDS = 32


@dataclass(frozen=True, kw_only=True)
class EffectQuery:
    """Which effects are wanted, newest first. Every filter that is given must hold. A bad one raises `UsageError`."""

    words: str = ""
    """Whole words, in any letter case, of the arguments, the context, or the names of those who decided."""
    tool: str | None = None
    by: str | None = None
    """The name of someone who approved or resolved it."""
    state: ShownState | None = None
    since: datetime | None = None
    until: datetime | None = None
    """It started at or after `since`, and before this."""
    limit: int = 100
    after: str = ""
    """The `next` of the page before."""
    id: str | None = None
    """Asks for this one alone, whatever the other filters say."""

    def __post_init__(self) -> None:
        if not all(isinstance(text, str) for text in (self.words, self.tool or "", self.by or "", self.after)):
            raise UsageError("The words, tool, by and after of a search for effects are text.")
        if type(self.limit) is not int or not 0 < self.limit < 2**62:
            raise UsageError(f"The limit is a whole number above 0, not {self.limit!r}.")
        if self.state not in (None, *get_args(ShownState)):
            raise UsageError(f"{self.state!r} is not an effect's state. They are: {', '.join(get_args(ShownState))}.")
        for time in self.since, self.until:
            if time is not None and not (isinstance(time, datetime) and time.utcoffset() is not None):
                raise UsageError(f"since and until take a datetime with a time zone, not {time!r}.")
        if len(found := set(words_in(self.words))) > MOST_WORDS or (self.words.strip() and not found):
            raise UsageError(f"Search for 1 to {MOST_WORDS} words, each with a letter or a digit.")
        self.newer_end()

    @property
    def checksums(self) -> list[str]:
        return checksums([*words_in(self.words), *([] if self.by is None else [signed_by(self.by)])]).split()

    @property
    def stored_states(self) -> list[EffectState]:
        """One that is on record as running is unknown if its process has ended."""
        shown = [state for state, shown in SHOWN_AS.items() if shown == self.state]
        return [*shown, "running"] if self.state == "unknown" else shown

    def newer_end(self) -> tuple[int, str] | None:
        """The page holds effects whose time in microseconds, and then id, is less than this."""
        if not self.after:
            return None
        time, _, id = self.after.partition("-")
        try:
            if id.isascii() and id.isalnum():
                return microseconds(from_microseconds(int(time))), id
        except (ValueError, OverflowError):
            pass
        raise UsageError(f"{clip(repr(self.after), 200)} is not the `next` of a page.")


class Listed(NamedTuple):
    """An effect as a store lists it. `reports/effects.py` fetches its text from the journals."""

    entry: LedgerEntry
    standing: Standing
    place: str
    """The `after` for those that follow it."""
    withholds: bool
    """Whether any journal of its tree has withheld anything."""
