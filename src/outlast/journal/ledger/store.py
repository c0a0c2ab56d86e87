"""Claims and holds, answered from tables that are brought up to date only as far as each answer needs."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Collection, Iterable
from contextlib import suppress
from datetime import UTC, datetime
from typing import TypeVar

from outlast import events as ev
from outlast.core.ledger import retention, rivals
from outlast.core.ledger.claims import Claim, EndedHold, Refusal
from outlast.core.ledger.entries import LedgerEntry, Reservation, Standing, Trouble
from outlast.core.ledger.words import checksums, words_in
from outlast.errors import SessionExists, WriterDisplaced
from outlast.journal import codec, data
from outlast.journal.effect_query import EffectQuery, Listed
from outlast.journal.ledger.reading import JournalReader
from outlast.journal.ledger.rows import Draft, LedgerChange, bookmarks, entries
from outlast.journal.ledger.tables import CapWindow, Probe, Replaced, Tables
from outlast.journal.query import microseconds
from outlast.journal.store import KEEPS_ITS_WORK, ProcessState

T = TypeVar("T")
_EVER = -(2**62)


class LedgerStore(ABC):
    """The ledger's methods of `Store`."""

    @abstractmethod
    async def read(self, session_id: str, offset: int = 0) -> bytes: ...

    @abstractmethod
    async def read_line(self, session_id: str, offset: int) -> bytes: ...

    @abstractmethod
    async def create(self, session_id: str, lines: AsyncIterable[bytes], replacing: int = 0) -> None: ...

    @abstractmethod
    async def process_state(self, process_id: str) -> ProcessState: ...

    @abstractmethod
    async def _ledger_tables(self, claim: Claim | None) -> Tables: ...

    @abstractmethod
    async def _is_clear(self, claim: Claim) -> bool:
        """A quick yes, if no other tree can have a doubt with these arguments and this context."""

    @abstractmethod
    def _writer_of(self, root_id: str) -> str | None:
        """Names the `Writer` of this tree that this object has given out."""

    async def _with_ledger(self, work: Callable[["Ledger"], Awaitable[T]], claim: Claim | None = None) -> T:
        while True:
            with suppress(Replaced):
                ledger = Ledger(self, tables := await self._ledger_tables(claim))
                await ledger.reader.read_all(await tables.urgent())
                return await work(ledger)

    async def claim(self, claim: Claim) -> Refusal | None:
        is_plain = not (claim.identity or claim.bounds or claim.held_by or claim.is_recorded) and claim.attempt == 1
        if is_plain and await self._is_clear(claim):
            return None
        writer = self._writer_of(claim.root_id) if claim.is_recorded else None
        if claim.is_recorded and writer is None:
            raise WriterDisplaced(f"Only the writer of session {claim.root_id!r} can claim an effect for it.")
        return await self._with_ledger(lambda ledger: ledger.claim(claim, writer), claim)

    async def void_claim(self, claim: Claim) -> None:
        if claim.is_recorded and (writer := self._writer_of(claim.root_id)):
            await self._with_ledger(lambda ledger: ledger.void(claim, writer))

    async def effect_state(self, id: str) -> ev.EffectState | None:
        return await self._with_ledger(lambda ledger: ledger.state_of(id))

    async def ended_holds(self) -> list[EndedHold]:
        return await self._with_ledger(Ledger.ended_holds)

    async def effects(self, query: EffectQuery) -> list[Listed]:
        return await self._with_ledger(lambda ledger: ledger.effects(query))

    async def roots_with_context(self, words: str, limit: int) -> list[str]:
        wanted = checksums(words_in(words)).split()
        return await self._with_ledger(lambda ledger: ledger.roots_with_context(wanted, limit)) if wanted else []

    async def _retained(self, root_id: str, children: Collection[str]) -> list[ev.Retained]:
        """For the tombstone of a tree whose writer the caller is."""
        return await self._with_ledger(lambda ledger: ledger.retained(root_id, children))

    async def _forget_deleted(self) -> None:
        """A deleted journal is urgent, so this is all that it takes to remove its rows."""
        await self._with_ledger(lambda ledger: ledger.catch_up(()))

    async def _trim_tombstones(self) -> None:
        now = datetime.now(UTC)
        if not (outdated := await self._with_ledger(lambda ledger: ledger.tables.outdated_tombstones(now))):
            return
        for root_id in sorted(outdated):
            with suppress(SessionExists):  # Somebody has its lock, so it is left for the next time.
                await self._trim(root_id, now)
        await self._forget_deleted()

    async def _trim(self, root_id: str, now: datetime) -> None:
        stored = bytearray()
        while more := await self.read(root_id, len(stored)):
            stored += more
        events = [event for _, event in codec.decode(bytes(stored), root_id, 0)]
        before = [event for event in events if isinstance(event, ev.Retained)]
        if before and isinstance(start := events[0], ev.SessionStart):
            kept = [each for event in before if (each := retention.still_needed(event, now))]
            await self.create(
                root_id, _once(data.tombstone(root_id, start.agent, start.created_by, kept, start.ts)), len(stored)
            )


async def _once(lines: bytes) -> AsyncIterator[bytes]:
    yield lines


class Ledger:
    """Serves one request, after the urgent journals have been read."""

    def __init__(self, store: LedgerStore, tables: Tables) -> None:
        self._store, self.tables = store, tables
        self.reader = JournalReader(tables, store.read, store.read_line)

    async def catch_up(self, among: Collection[str] | None = None) -> None:
        await self.reader.read_all(await self.tables.unread(among))

    async def current(self, ids: Collection[str]) -> tuple[Draft, dict[str, tuple[LedgerEntry, Standing]]]:
        """These entries and their successors, as they stand now. Claims that have become void are removed."""
        while True:
            draft, wanted = Draft(self.tables.entries), set(ids)
            while wanted := wanted - draft.entries.keys():
                await draft.load(wanted)
                wanted = {other for entry in draft.entries.values() for other in entry.successors}
            # First who has gone, then the journals: whoever had gone by then has written all that it ever will.
            void, attempts = await self._left_behind(draft.entries.values())
            if journals := {id for entry in draft.entries.values() for id in entry.journals}:
                await self.catch_up(journals)
                if await self.tables.entries(draft.seen) != {id: text for id, text in draft.seen.items() if text}:
                    continue
            if not void:
                return draft, {id: (entry, entry.standing(attempts.get(id))) for id, entry in draft.entries.items()}
            for id in void:
                draft.edit(id).reservation = None
            await self.tables.save(await draft.change())

    async def _left_behind(self, found: Iterable[LedgerEntry]) -> tuple[set[str], dict[str, Trouble]]:
        """The claims whose writer has stopped, and the attempts that may never be finished."""
        void, attempts = set[str](), dict[str, Trouble]()
        asked, states = dict[object, bool](), dict[str | None, ProcessState]()

        async def is_writing(root_id: str, writer: str | None = None) -> bool:
            if (root_id, writer) not in asked:
                asked[root_id, writer] = await self.tables.is_writing(root_id, writer)
            return asked[root_id, writer]

        for entry in found:
            if reservation := entry.reservation:
                if not await is_writing(reservation.claim.root_id, reservation.writer):
                    void.add(entry.id)
            elif (own := entry.progress) and entry.standing().state == "running":
                if own.process and own.process not in states:
                    states[own.process] = await self._store.process_state(own.process)
                state = states.get(own.process, "lost" if own.is_guarded else "alive")
                if state not in KEEPS_ITS_WORK or not (own.is_guarded or await is_writing(own.subject.root_id)):
                    attempts[entry.id] = "abandoned"
                elif state == "silent":
                    attempts[entry.id] = "silent"
        return void, attempts

    async def claim(self, claim: Claim, writer: str | None) -> Refusal | None:
        probe, ids, has_read_all = Probe.of(claim), {claim.id, *claim.held_by, *claim.replaces}, False
        draft, known = Draft(self.tables.entries), dict[str, tuple[LedgerEntry, Standing]]()
        draft.take(dict.fromkeys(ids))  # Nearly always there is nothing, so try that first.
        if claim.held_by:
            await self._find(claim.held_by)
        while True:
            refusal = rivals.refusal(claim, known) if known else None
            probe.windows = [] if refusal else _windows(claim, known.get(claim.id))
            if writer and not refusal:
                draft.edit(claim.id).reservation = Reservation(claim, writer)
            answer = await self.tables.claim(probe, await draft.change(), None if refusal else writer)
            if answer.unseen:
                ids.update(answer.unseen)
            elif not answer.excess:
                return refusal
            elif has_read_all:
                overdrawn = {}
                for index, excess in answer.excess.items():
                    window = probe.windows[index]
                    can_free = window.span >= 0
                    overdrawn[index] = await self.tables.time_to_free(probe, window, excess) if can_free else None
                return Refusal(overdrawn=overdrawn)
            else:  # Some of the total may be for calls that have since failed, been undone or never started.
                await self.catch_up()
                await self.current(await self.tables.reserved())
                has_read_all = True
            draft, known = await self.current(ids)

    async def _find(self, ids: Collection[str]) -> None:
        """An id does not tell which journal has its effect. One that no claim has named may be in any."""
        if len(await self.tables.entries(ids)) < len(set(ids)):
            await self.catch_up()

    async def void(self, claim: Claim, writer: str) -> None:
        while True:
            await (draft := Draft(self.tables.entries)).load([claim.id])
            found = draft.entries[claim.id].reservation
            if not found or (found.writer, found.claim.attempt) != (writer, claim.attempt):
                return
            draft.edit(claim.id).reservation = None
            if await self.tables.save(await draft.change()):
                return

    async def state_of(self, id: str) -> ev.EffectState | None:
        await self._find([id])
        return (await self.current([id]))[1][id][1].state

    async def retained(self, root_id: str, children: Collection[str]) -> list[ev.Retained]:
        await self.catch_up(journals := [root_id, *children])
        ids = {id for journal in journals for id in await self.tables.recorded_in(journal)}
        if text := await self.tables.bookmark(root_id):
            ids |= {id for id, _ in bookmarks.decode(text).doubts.values()}
        _, known = await self.current([*ids, *await self.tables.reserved(root_id)])
        now = datetime.now(UTC)
        own = (known[id] for id in sorted(ids) if (subject := known[id][0].subject) and subject.root_id == root_id)
        return [kept for entry, standing in own if (kept := retention.retained(entry, standing, now))]

    async def effects(self, query: EffectQuery) -> list[Listed]:
        await (self.catch_up() if query.id is None else self.state_of(query.id))
        rows = await self.tables.listed(query)
        found = {id: (entry := entries.decode(text), entry.standing()) for id, text, _, _ in rows}
        found |= (await self.current([id for id, (_, standing) in found.items() if standing.state == "running"]))[1]
        return [Listed(*found[id], f"{at}-{id}", bool(withholds)) for id, _, at, withholds in rows]

    async def roots_with_context(self, wanted: list[str], limit: int) -> list[str]:
        await self.catch_up()
        found, after = list[str](), ""
        while len(found) < limit and (texts := await self.tables.bookmarks_with(wanted, after, limit)):
            for mark in map(bookmarks.decode, texts):
                after, words = mark.id, mark.contexts[-1].words.split() if mark.contexts else []
                found += [mark.id] if mark.id == mark.root_id and set(words).issuperset(wanted) else []
        return found[:limit]

    async def ended_holds(self) -> list[EndedHold]:
        if not (holds := await self.tables.watched_holds()):
            return []
        await self._find(effects := {hold.effect for hold in holds})
        draft, known = await self.current(effects)
        ended = {hold for hold in holds if known[hold.effect][1].state != hold.state}
        quiet = {hold.effect for hold in holds if _is_quiet(known[hold.effect][0])} - {hold.effect for hold in ended}
        if quiet:
            seen = {id: draft.seen[id] for id in quiet}
            await self.tables.save(
                LedgerChange(seen, quiet=[(h.question, h.root_id) for h in holds if h.effect in quiet])
            )
        if not ended:
            return []
        await self.catch_up({id for hold in ended for id in (hold.root_id, hold.session_id)})
        still_open = ended.intersection(await self.tables.watched_holds())
        return [EndedHold(hold.root_id, hold.call, hold.question) for hold in sorted(still_open)]


def _is_quiet(entry: LedgerEntry) -> bool:
    """Whether only an urgent line, a claim or a deletion can change its state."""
    state, own = entry.standing().state, entry.progress
    return state not in ("running", "parked") and not (state == "done" and own and own.undoable)


def _windows(claim: Claim, own: tuple[LedgerEntry, Standing] | None) -> list[CapWindow]:
    """An earlier attempt's charges are in the totals, and give way to the claim's."""
    earlier, at = own[0].charged(own[0].standing()) if own else ((), None)
    windows = []
    for bound in claim.bounds:
        room = bound.limit - sum(charge.amount for charge in claim.charges if charge.counter == bound.counter)
        if at and (bound.since is None or at > bound.since):
            room += sum(charge.amount for charge in earlier if charge.counter == bound.counter)
        if bound.since is None:
            windows.append(CapWindow(bound.counter, -1, _EVER, room))
        else:
            span = max(0, round((claim.at - bound.since).total_seconds()))
            windows.append(CapWindow(bound.counter, span, microseconds(bound.since), room))
    return windows
