"""What the ledger needs of a database. The plain reads are the same SQL in SQLite and PostgreSQL."""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection
from datetime import datetime, timedelta
from typing import Any, NamedTuple

import msgspec

from outlast.core.ledger.claims import HOLD_SECONDS, Claim
from outlast.journal.effect_query import EffectQuery
from outlast.journal.ledger.rows import HoldRow, LedgerChange, as_text, likeness
from outlast.journal.query import from_microseconds, microseconds, storable

_HOLD = timedelta(seconds=HOLD_SECONDS)
_URGENT = re.compile(b'"(?:doubt|resolution|effect|withheld)"')
_BODY_WAITS = b'"kind":"operations"'
_FEW = 2000
"""Sorting this many effects is quick. Words that more have are found sooner by going through the newest."""
_LISTED = """
    select id, entry, at, exists (select 1 from outlast.bookmarks where withholds_in = effects.root_id)
    from outlast.effects where {} and {} is not null
    and not exists (select 1 from outlast.bookmarks where session_id = effects.root_id and ending = 'moved')
"""


def is_urgent(lines: bytes) -> bool:
    """Whether the next claim must read them, since nothing in the tables would lead it to them."""
    waits = lines.split(b"\n") if lines.find(_BODY_WAITS) >= 0 else ()
    # A body that was suspended names no operation to wait for.
    return any(_BODY_WAITS in line and b'"on":' not in line for line in waits) or bool(_URGENT.search(lines))


class Replaced(Exception):
    """The database has been made anew, so what was learned from it is void."""


class CapWindow(NamedTuple):
    counter: str
    span: int
    """Its length in seconds, or -1. A running total is kept for each."""
    since: int
    room: int
    """The most that the total may be."""


class Probe(msgspec.Struct):
    """A claim, as the tables are asked it. They find every entry that may be a rival, and perhaps others."""

    id: str
    root_id: str
    tools: list[str]
    identity: str | None
    done_since: int | None
    own_tree: bool
    series: str | None
    alike: list[str]
    doubted_since: int
    windows: list[CapWindow] = []

    @classmethod
    def of(cls, claim: Claim) -> "Probe":
        return cls(
            claim.id,
            claim.root_id,
            list(dict.fromkeys(map(storable, claim.tools))),
            claim.identity,
            None if claim.done_since is None else microseconds(claim.done_since),
            claim.own_tree,
            claim.series,
            likeness(claim.context, claim.arguments),
            doubted_since(claim.at),
        )


def doubted_since(now: datetime) -> int:
    return microseconds(now - _HOLD)


class Answer(NamedTuple):
    """The change has been made if both are empty."""

    unseen: list[str]
    """The entries that were found or expected, and are not as the change has seen them."""
    excess: dict[int, int]
    """By how much each window, by its index, is overdrawn."""


class Unread(NamedTuple):
    session_id: str
    mark: Any
    """For `Tables.note_read`."""


class Tables(ABC):
    """Any method may raise `Replaced`."""

    EACH: str
    """SQL for the texts in the JSON array `$1`."""

    @abstractmethod
    async def rows(self, query: str, *parameters: object) -> list[Any]:
        """The query is PostgreSQL's, with `$1` and the schema `outlast`."""

    @abstractmethod
    async def urgent(self) -> list[Unread]:
        """The journals that must be read before any claim.

        They have unread lines that are `is_urgent`, were not written through claims, or have lost their process.
        """

    @abstractmethod
    async def unread(self, among: Collection[str] | None = None) -> list[Unread]:
        """The journals that may have unread lines."""

    @abstractmethod
    async def note_read(self, journal: Unread) -> None:
        """It has been read to its end since it was listed."""

    @abstractmethod
    async def save(self, change: LedgerChange) -> bool:
        """False if anything is no longer as it was seen."""

    @abstractmethod
    async def claim(self, probe: Probe, change: LedgerChange, writer: str | None) -> Answer:
        """Search, add up and save, as one step. `writer` is given if the change reserves anything."""

    @abstractmethod
    async def is_writing(self, root_id: str, writer: str | None = None) -> bool:
        """Whether the tree has a writer, or has this one. After a no about this one, it can append nothing more."""

    @abstractmethod
    async def with_words(self, checksums: list[str], most: int) -> list[str]:
        """The ids of effects that have all of these, in any order."""

    async def listed(self, query: EffectQuery) -> list[tuple[str, str, int, bool]]:
        """The id, entry and time of each, and whether its tree withholds anything."""
        if query.id is not None:
            return await self.rows(_LISTED.format("id = $1", "at"), storable(query.id))
        conditions, parameters = ["true"], list[object]()

        def where(condition: str, *values: object) -> None:
            conditions.append(condition.format(*(f"${len(parameters) + n}" for n, _ in enumerate(values, 1))))
            parameters.extend(values)

        at, tool, state, words = "at", "tool", "state", query.checksums
        if words and len(ids := await self.with_words(words, _FEW + 1)) <= _FEW:
            where(f"id in ({self.EACH})", as_text(ids))
            at, tool, state = "at + 0", "tool || ''", "state || ''"  # So that their indexes are not used.
        else:
            for checksum in words:
                where("' ' || words || ' ' like {}", f"% {checksum} %")
        if query.tool is not None:
            where(f"{tool} = {{}}", storable(query.tool))
        if states := query.stored_states:
            where(f"{state} in ({', '.join(f'{each!r}' for each in states)})")
        if query.since:
            where(f"{at} >= {{}}", microseconds(query.since))
        if query.until:
            where(f"{at} < {{}}", microseconds(query.until))
        if end := query.newer_end():
            where(f"{at} <= {{0}} and ({at} < {{0}} or id < {{1}})", *end)
        select = _LISTED.format(" and ".join(conditions), at)
        return await self.rows(f"{select} order by {at} desc, id desc limit {query.limit}", *parameters)

    async def entries(self, ids: Collection[str]) -> dict[str, str]:
        query = f"select id, entry from outlast.effects where id in ({self.EACH})"
        return dict(await self.rows(query, as_text(list(map(storable, ids)))))

    async def recorded_in(self, session_id: str) -> list[str]:
        """The effects whose start this journal has, or which this tombstone retains."""
        query = """
            select id from outlast.effects where session_id = $1
            union all select id from outlast.effects where retained_in = $1
        """
        return [id for (id,) in await self.rows(query, session_id)]

    async def reserved(self, root_id: str | None = None) -> list[str]:
        query = "select id from outlast.effects where reserved"
        return [
            id for (id,) in await (self.rows(f"{query} and root_id = $1", root_id) if root_id else self.rows(query))
        ]

    async def outdated_tombstones(self, now: datetime) -> set[str]:
        query = "select retained_in from outlast.effects where expires is not null and expires <= $1"
        return {id for (id,) in await self.rows(query, microseconds(now))}

    async def bookmark(self, session_id: str) -> str | None:
        rows = await self.rows("select bookmark from outlast.bookmarks where session_id = $1", session_id)
        return rows[0][0] if rows else None

    async def bookmarks_with(self, checksums: list[str], after: str, limit: int) -> list[str]:
        """Those that have each of these anywhere, in the order of their journals' ids."""
        having = "".join(f" and bookmark like ${n}" for n, _ in enumerate(checksums, 2))
        query = (
            f"select bookmark from outlast.bookmarks where session_id > $1{having} order by session_id limit {limit}"
        )
        return [text for (text,) in await self.rows(query, after, *(f"%{each}%" for each in checksums))]

    async def watched_holds(self) -> list[HoldRow]:
        query = """
            select root_id, session_id, call, question, effect, state from outlast.holds where watched
            and not exists (select 1 from outlast.bookmarks where session_id = holds.root_id and ending is not null)
        """
        return [HoldRow(*row) for row in await self.rows(query)]

    async def time_to_free(self, probe: Probe, window: CapWindow, amount: int) -> datetime | None:
        """When the charge was made with which the oldest ones in the window add up to this amount."""
        query = f"""
            select at, id, amount from outlast.charges where tool in ({self.EACH}) and counter = $2
            and at >= $3 and (at, id) > ($3, $4) and id <> $5 order by at, id limit 200
        """
        at, id = window.since + 1, ""
        while rows := await self.rows(query, as_text(probe.tools), window.counter, at, id, probe.id):
            for at, id, charged in rows:  # noqa: B007
                if (amount := amount - charged) <= 0:
                    return from_microseconds(at)
        return None
