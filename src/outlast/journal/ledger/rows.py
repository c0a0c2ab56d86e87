"""Entries as rows, and one atomic change to the ledger's tables."""

from collections.abc import Awaitable, Callable, Collection, Iterable
from typing import NamedTuple

import msgspec

from outlast.core.ledger.entries import OPEN, LedgerEntry
from outlast.core.ledger.projection import Bookmark
from outlast.core.ledger.retention import next_expiry
from outlast.journal.query import microseconds, storable

STILL_OPEN = 2**62
"""As the time of its end, this sorts an open effect after every success."""
entries, bookmarks = msgspec.json.Decoder(LedgerEntry), msgspec.json.Decoder(Bookmark)
_encode = msgspec.json.Encoder().encode


def as_text(value: object) -> str:
    return _encode(value).decode()


class EffectRow(msgspec.Struct):
    """The columns of the table `effects`. All but `entry` are there to be searched. Times are in microseconds."""

    id: str
    entry: str
    tool: str = ""
    root_id: str = ""
    session_id: str | None = None
    """Set if that journal shows its start."""
    state: str | None = None
    """If its process lives."""
    at: int | None = None
    """Set if it is listed."""
    identity: str | None = None
    """Set while it can be a rival, as is `ended`."""
    ended: int | None = None
    given: str | None = None
    """Its context and arguments, while it is in doubt or its process's death would make it so."""
    validated: str | None = None
    doubted: int | None = None
    reserved: bool = False
    retained_in: str | None = None
    """The tombstone that has it."""
    expires: int | None = None
    """When that tombstone next has more of it than is needed."""
    words: str | None = None


class ChargeRow(NamedTuple):
    id: str
    counter: str
    tool: str
    at: int
    amount: int


class HoldRow(NamedTuple):
    root_id: str
    session_id: str
    call: str
    question: str
    effect: str
    state: str | None


class BookmarkRow(NamedTuple):
    session_id: str
    end: str | None
    bookmark: str | None
    """None removes it."""
    withholds_in: str | None
    """Its root, if it has withheld anything."""


class LedgerChange(msgspec.Struct):
    """It is made only if the entries and bookmarks are still as `seen_*` has them, with None for a missing one."""

    seen_entries: dict[str, str | None] = {}
    seen_bookmarks: dict[str, str | None] = {}
    removed: list[str] = []
    """Entries, with their charges. Those that have changed are in `rows` too."""
    rows: list[EffectRow] = []
    charges: list[ChargeRow] = []
    bookmark: BookmarkRow | None = None
    ended_holds: list[str] = []
    """Those of the bookmark's journal, by call. `*` is all of them."""
    answered: list[str] = []
    """The holds of its tree that end, by question."""
    holds: list[HoldRow] = []
    quiet: list[tuple[str, str]] = []
    """The holds that need no watching until their effect is next written, each as its question and root."""


def likeness(context: str, arguments: Iterable[str]) -> list[str]:
    return [context + each for each in arguments]


def _put(change: LedgerChange, entry: LedgerEntry, text: str) -> None:
    standing, subject, own = entry.standing(), entry.subject, entry.progress
    state, row = standing.state, EffectRow(entry.id, text)
    change.rows.append(row)
    if subject is None:
        return
    row.tool, row.root_id, row.state, row.reserved = (
        storable(subject.tool),
        subject.root_id,
        state,
        bool(entry.reservation),
    )
    row.session_id = own.subject.session_id if own else None
    if entry.retained:
        expiry = next_expiry(entry.retained[1])
        row.retained_in, row.expires = entry.retained[0], microseconds(expiry) if expiry else None
    if started := entry.started_at:
        names = (doubt.finding.words for doubt in entry.doubts.values() if doubt.finding)
        row.at, row.words = microseconds(started), " ".join([subject.words, *names])
    if subject.is_undo:
        return
    if subject.identity and state == "done" and standing.since:
        row.identity, row.ended = subject.identity, microseconds(standing.since)
    elif subject.identity and (state in OPEN or (state == "ruled_out" and not entry.successors)):
        row.identity, row.ended = subject.identity, STILL_OPEN
    if started and state in ("running", "unknown") and subject.arguments:
        alike = likeness(subject.context, subject.arguments)
        row.given, row.validated = alike[0], alike[-1]
        row.doubted = microseconds(entry.standing("abandoned").since or (own.at if own else started))
    charges, at = entry.charged(standing)
    if at:
        change.charges += [
            ChargeRow(entry.id, each.counter, row.tool, microseconds(at), each.amount) for each in charges
        ]


class Draft:
    """Entries as they were loaded, to be changed in memory and then saved together."""

    def __init__(self, fetch: Callable[[Collection[str]], Awaitable[dict[str, str]]]) -> None:
        self._fetch = fetch
        self.seen: dict[str, str | None] = {}
        self.entries: dict[str, LedgerEntry] = {}
        self._linked: dict[str, list[str]] = {}

    def take(self, found: dict[str, str | None]) -> None:
        for id, text in found.items():
            self.seen[id], self.entries[id] = text, entries.decode(text) if text else LedgerEntry(id)

    async def load(self, ids: Iterable[str]) -> None:
        if missing := {id for id in ids if id not in self.seen}:
            self.take({**dict.fromkeys(missing), **await self._fetch(missing)})

    def edit(self, id: str) -> LedgerEntry:
        """A loaded entry, which will be saved."""
        if id not in self._linked:
            self._linked[id] = self.entries[id].linked
        return self.entries[id]

    async def change(self) -> LedgerChange:
        links = [(id, other) for id, before in self._linked.items() for other in (*before, *self.entries[id].linked)]
        await self.load(other for _, other in links)
        for id, other in links:
            self.entries[id].link(self.edit(other))
        change = LedgerChange(self.seen)
        for id in self._linked:
            entry = self.entries[id]
            if (text := None if entry == LedgerEntry(id) else as_text(entry)) != self.seen[id]:
                if self.seen[id]:
                    change.removed.append(id)
                if text:
                    _put(change, entry, text)
        return change
