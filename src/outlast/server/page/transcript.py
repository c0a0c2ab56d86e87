"""One journal as the page shows it: rows in which a call stands with its result, and what they add up to."""

import asyncio
from bisect import bisect_left
from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from datetime import datetime
from functools import lru_cache
from typing import Any

from msgspec.structs import astuple

from outlast import events as ev
from outlast.core.state.tally import Tally
from outlast.errors import JournalDamaged
from outlast.journal import Store, Summary, attachments, codec
from outlast.messages import NO_USAGE, Attachment, Usage
from outlast.reports.calls import CallHistory, CallRecord
from outlast.reports.timeline import Entry, Timeline
from outlast.runtime.sessions.journal import Journal
from outlast.server.page import search
from outlast.server.page.render import call_text

NEWEST_EVENTS = 1000
"""How many are read at first."""
_POSITIONS_PER_EVENT = 100_000


@dataclass(slots=True)
class Line:
    """An entry, with what its event holds besides text."""

    session_id: str
    entry: Entry
    attachments: list[Attachment]
    shown: int | None = None
    """How many characters of a result the model got, if not all."""
    is_prose: bool = False
    """Whether it was written for a person to read. All else is data, whose parts must be shown in their order."""
    decision: ev.Decided | None = None


@dataclass(slots=True)
class Row:
    position: int
    """It comes from the `seq`, so it does not depend on where the reading began. One reply may make many rows."""
    lines: list[Line]
    call: CallRecord | None
    first: Line
    """The first line about its call, which may be in an earlier row."""
    subagents: tuple[str, ...] = ()
    """If it is about a call of another journal: the sub-agents that were at work, since one of them made it."""

    @property
    def key(self) -> str:
        return f"{self.lines[0].session_id} {self.position}"

    def is_found_by(self, words: str) -> bool:
        """A result is also found by its call's arguments."""
        own = (part for line in self.lines for part in (line.entry.title, line.entry.body))
        return search.finds(words, *own, call_text(self.call.tool, self.call.arguments) if self.call else "")


class Transcript:
    """The rows from the event `first` on. It then reads only what is new, so a long session costs little to watch.

    Its `tally`, `context` and `turn_seq` are those of the whole journal.
    """

    def __init__(self, store: Store, id: str, first: int, tally: Tally, start: ev.SessionStart | None) -> None:
        self.id, self.first, self.tally, self.start = id, first, tally, start
        self.first_at: datetime | None = None
        self.rows: list[Row] = []
        self.history = CallHistory()
        self.about: dict[str, list[Line]] = {}
        """By operation. A root also has the answers for the operations of its sub-agents."""
        self.messages: list[Line] = []
        """What the user has said, in order."""
        self.requests: dict[str, int] = {}
        """The number of the row at which each request begins. A sub-agent's request id is its delegation's key."""
        self.context: dict[str, Any] = {}
        self.turn_seq: int | None = None
        """Where the open turn began."""
        self.stopping: ev.TurnStopping | None = None
        """The newest request to end a turn early."""
        self.damage: JournalDamaged | None = None
        self._store, self._timeline = store, Timeline(history=self.history, crashes=frozenset(tally.crashes))
        self._seq = first - 1
        self._read_at: Summary | None = None
        self._growing: dict[str, Row] = {}
        """The rows of the calls since which nothing else has been said."""
        if start:
            self.history.add(start)

    def begun_at(self, first: int) -> "Transcript":
        """A new one that is yet to be read. Other requests may be using this one."""
        other = Transcript(self._store, self.id, first, deepcopy(self.tally), self.start)
        other.context, other.turn_seq = self.context, self.turn_seq
        return other

    @property
    def root_id(self) -> str:
        return (self.start and self.start.root) or self.id

    async def read(self, summary: Summary) -> None:
        if summary.state == "deleted" or (summary == self._read_at and summary.state != "running"):
            return
        self.damage = None
        try:
            async for event in codec.scan(self._store, self.id, self._seq, attachments=False):
                self._add(event)
                if event.seq % 500 == 0:
                    await asyncio.sleep(0)
        except JournalDamaged as error:
            self.damage = error
        self._read_at = summary

    def reaches(self, time: datetime) -> bool:
        """Whether it has every event from then on."""
        return self.first_at is not None and self.first_at < time

    def knows(self, call_id: str) -> bool:
        """Whether it has this call from its beginning, with those that it is part of."""
        call = self.history.calls.get(call_id)
        return call is not None and not getattr(call.outermost.asked, "parent", None)

    def explains(self, row: Row) -> bool:
        """Whether earlier events would add nothing to the row."""
        operation = row.first.entry.operation
        return not operation or bool(row.subagents) or self.knows(operation)

    def prompt_of(self, call: CallRecord) -> Line | None:
        """What the user had said last when the call was asked for."""
        before = bisect_left(self.messages, call.outermost.asked.seq, key=lambda line: line.entry.seq)
        return self.messages[before - 1] if before else None

    def rows_for(self, request_id: str) -> list[Row]:
        """From this request up to the next."""
        start = self.requests.get(request_id, len(self.rows))
        return self.rows[start : next((later for later in self.requests.values() if later > start), None)]

    def subagents_at_work(self) -> tuple[str, ...]:
        return tuple(call.child.agent_id for call in self.history.open.values() if call.child)

    def total_seconds(self, now: datetime) -> float:
        end = now if self.turn_seq or self.history.open else self.tally.last_at
        return max((end - self.start.ts).total_seconds(), 0) if self.start and end else 0

    def working_seconds(self, now: datetime) -> float:
        return self.tally.working_seconds(now if self._read_at and self._read_at.state == "running" else None)

    def deadline(self, operation: str) -> datetime | None:
        """When its newest wait stops taking an answer."""
        waits = [line.entry for line in self.about.get(operation, ()) if line.entry.kind in ("wait", "waiting")]
        return waits[-1].until if waits else None

    def _add(self, event: ev.Event) -> None:
        self._seq, self.first_at = event.seq, self.first_at or event.ts
        if event.seq > self.tally.seq:
            self.tally.add(event)
        self._note_session(event)
        if isinstance(event, ev.Proposed):
            self._growing.pop(event.parent or "", None)  # Its result belongs after its steps.
        for entry in self._timeline.feed(event):
            has_content = isinstance(event, ev.CallResult | ev.TurnStart | ev.MessageQueued | ev.Imported)
            shown = event.shown if isinstance(event, ev.CallResult | ev.Imported) else None
            is_question = isinstance(event, ev.Proposed) and event.kind == "question"
            decision = event if isinstance(event, ev.Decided) else None
            is_prose = is_question or entry.kind in ("user", "assistant") or decision is not None
            attached = attachments.within(event) if has_content else []
            self._place(Line(self.id, entry, attached, shown, is_prose, decision))

    def _note_session(self, event: ev.Event) -> None:
        if isinstance(event, ev.TurnStart | ev.MessageQueued) and event.request_id:
            self.requests.setdefault(event.request_id, len(self.rows))
        match event:
            case ev.SessionStart():
                self.start, self.context = event, event.context or {}
            case ev.ContextSet():
                self.context = event.context
            case ev.TurnStart():
                self.turn_seq = event.seq
            case ev.TurnStopping():
                self.stopping = event
            case ev.TurnEnd():
                self.turn_seq = None

    def _place(self, line: Line) -> None:
        entry = line.entry
        call = self.history.calls.get(entry.operation or "")
        if call and call.kind == "question" and call.id in self.about and echoes(entry, self.about[call.id][-1].entry):
            return
        if entry.kind == "user":
            self.messages.append(line)
        if entry.operation:
            self.about.setdefault(entry.operation, []).append(line)
        elif entry.kind in ("user", "assistant", "crash", "turn", "decision"):
            self._growing.clear()
        if row := self._growing.get(entry.operation or ""):
            row.lines.append(line)
            return
        subagents = self.subagents_at_work() if entry.operation and not call else ()
        position = max(entry.seq * _POSITIONS_PER_EVENT, self.rows[-1].position + 1 if self.rows else 0)
        self.rows.append(Row(position, [line], call, self.about[call.id][0] if call else line, subagents))
        if call:
            self._growing[call.id] = self.rows[-1]


Enough = Callable[[Transcript], object]
"""Whether a transcript goes back far enough for its reader."""


def only_whole(_: Transcript) -> bool:
    return False


@dataclass
class _Cached:
    transcript: Transcript | None = None
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


class Transcripts:
    """The transcripts that were looked at last."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._cached = lru_cache(128)(lambda id, deleted: _Cached())

    async def of(self, summary: Summary, enough: Enough | None = None) -> Transcript:
        """The newest events, those of every open call, and as many earlier ones as it takes to be `enough`."""
        cached = self._cached(summary.id, summary.state == "deleted")
        async with cached.lock:
            transcript = cached.transcript = cached.transcript or await self._newest(summary)
            await transcript.read(summary)
            while transcript.first > 1 and enough and not enough(transcript):
                # Each try reads it all again, so the tries before the last must be few and small.
                span = 4 * max(transcript.tally.seq - transcript.first, 1)
                is_most = enough is only_whole or 3 * span > transcript.tally.seq
                transcript = transcript.begun_at(1 if is_most else transcript.tally.seq - span)
                await transcript.read(summary)
                cached.transcript = transcript
            return transcript

    async def named(self, id: str, enough: Enough | None = None) -> Transcript | None:
        summary = await self.store.summary(id)
        return await self.of(summary, enough) if summary else None

    async def _newest(self, summary: Summary) -> Transcript:
        journal = Journal(self.store, summary.id)
        if summary.state != "deleted":
            with suppress(JournalDamaged):  # Its state is then empty, so it is shown from its start up to the damage.
                await journal.refresh()
        state = journal.state
        first = min([max(state.seq - NEWEST_EVENTS, 1), *(operation.seq for operation in state.open.values())])
        transcript = Transcript(self.store, summary.id, first, journal.index.tally, state.start if state.seq else None)
        transcript.context, transcript.turn_seq = state.context, state.turn.seq if state.turn else None
        return transcript

    async def usage(self, transcript: Transcript, since: Usage = NO_USAGE) -> Usage:
        """What a session has used, with its sub-agents that have not answered yet."""
        total = transcript.tally.usage + _negated(since)
        for prepared in [call.child for call in transcript.history.open.values() if call.child]:
            child = await self.named(prepared.agent_id)
            if child and (began := child.tally.turn_began) and began[0] >= prepared.ts:
                total += await self.usage(child, began[1])
        return total


def _negated(usage: Usage) -> Usage:
    return Usage(*(amount and -amount for amount in astuple(usage)))


def echoes(entry: Entry, earlier: Entry | None) -> bool:
    """Whether an entry is a result that only repeats what a person has typed."""
    if not earlier or (earlier.kind, entry.kind) != ("decision", "result"):
        return False
    return bool(entry.body) and entry.body == earlier.body
