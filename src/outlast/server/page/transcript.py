"""One journal as the page shows it: rows in which a call stands with its result, and what they add up to."""

import asyncio
from bisect import bisect_left
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import lru_cache
from typing import Any

from msgspec.structs import astuple, replace

from outlast import events as ev
from outlast.errors import JournalDamaged, JournalTooNew
from outlast.journal import Store, Summary, attachments, codec
from outlast.messages import NO_USAGE, Attachment, Usage
from outlast.reports.calls import CallHistory, CallRecord
from outlast.reports.timeline import Entry, Timeline
from outlast.server.page import search
from outlast.server.page.render import call_text
from outlast.server.tally import Tally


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
    number: int
    lines: list[Line]
    call: CallRecord | None
    first: Line
    """The first line about its call, which may be in an earlier row."""
    subagents: tuple[str, ...] = ()
    """If it is about a call of another journal: the sub-agents that were at work, since one of them made it."""

    @property
    def key(self) -> str:
        return f"{self.lines[0].session_id} {self.number}"

    def is_found_by(self, words: str) -> bool:
        """A result is also found by its call's arguments."""
        own = (part for line in self.lines for part in (line.entry.title, line.entry.body))
        return search.finds(words, *own, call_text(self.call.tool, self.call.arguments) if self.call else "")


class Transcript:
    """It reads only what is new, so that a long session costs little to watch."""

    def __init__(self, store: Store, id: str) -> None:
        self.id, self.tally = id, Tally()
        self.rows: list[Row] = []
        self.history = CallHistory()
        self.about: dict[str, list[Line]] = {}
        """By operation. A root also has the answers for the operations of its sub-agents."""
        self.messages: list[Line] = []
        """What the user has said, in order."""
        self.requests: dict[str, int] = {}
        """The number of the row at which each request begins. A sub-agent's request id is its delegation's key."""
        self.start: ev.SessionStart | None = None
        self.context: dict[str, Any] = {}
        self.turn: ev.TurnStart | None = None
        self.turn_began: tuple[datetime, Usage] | None = None
        """When the newest turn began, and what had been used by then."""
        self.stopping: ev.TurnStopping | None = None
        """The newest request to end a turn early."""
        self.crashes = 0
        self.replied_at = 0
        """Live events that follow an earlier `seq` than this belong to a request that is over."""
        self.damage: JournalDamaged | None = None
        self._store, self._timeline, self._lock = store, Timeline(history=self.history), asyncio.Lock()
        self._read_at: Summary | None = None
        self._last_event_at: datetime | None = None
        self._working_since: datetime | None = None
        self._worked = timedelta()
        self._growing: dict[str, Row] = {}
        """The rows of the calls since which nothing else has been said."""

    @property
    def root_id(self) -> str:
        return (self.start and self.start.root) or self.id

    async def read(self, summary: Summary) -> None:
        async with self._lock:
            if summary == self._read_at and summary.state != "running":
                return
            self.damage = None
            try:
                async for event in codec.scan(self._store, self.id, self.tally.seq, attachments=False):
                    self._add(event)
                    if event.seq % 500 == 0:
                        await asyncio.sleep(0)
            except JournalDamaged as error:
                self.damage = error
            self._read_at = summary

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
        end = now if self.turn or self.history.open else self._last_event_at
        return max((end - self.start.ts).total_seconds(), 0) if self.start and end else 0

    def working_seconds(self, now: datetime) -> float:
        """The time in which a process was running it."""
        since = self._working_since if self._read_at and self._read_at.state == "running" else None
        return (self._worked + max(now - (since or now), timedelta())).total_seconds()

    def deadline(self, operation: str) -> datetime | None:
        """When its newest wait stops taking an answer."""
        waits = [line.entry for line in self.about.get(operation, ()) if line.entry.kind in ("wait", "waiting")]
        return waits[-1].until if waits else None

    def _add(self, event: ev.Event) -> None:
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
        self._last_event_at = event.ts
        # The time between a death and the next process's first lines was no work.
        if self._working_since and not isinstance(event, ev.InFlightStart | ev.Checkpoint):
            self._worked += max(event.ts - self._working_since, timedelta())
            self._working_since = None if isinstance(event, ev.InFlightEnd) else event.ts
        if isinstance(event, ev.TurnStart | ev.MessageQueued) and event.request_id:
            self.requests.setdefault(event.request_id, len(self.rows))
        match event:
            case ev.SessionStart():
                self.start, self.context = event, event.context or {}
            case ev.ContextSet():
                self.context = event.context
            case ev.InFlightStart():
                self._working_since, self.replied_at = event.ts, event.seq
            case ev.Replied():
                self.replied_at = event.seq
            case ev.TurnStart():
                self.turn, self.turn_began = event, (event.ts, self.tally.usage)
            case ev.TurnStopping():
                self.stopping = event
            case ev.TurnEnd():
                self.turn = None

    def _place(self, line: Line) -> None:
        entry = line.entry
        call = self.history.calls.get(entry.operation or "")
        if call and call.kind == "question" and call.id in self.about and echoes(entry, self.about[call.id][-1].entry):
            return
        self.crashes += entry.kind == "crash"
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
        self.rows.append(Row(len(self.rows), [line], call, self.about[call.id][0] if call else line, subagents))
        if call:
            self._growing[call.id] = self.rows[-1]


class Transcripts:
    """The transcripts that were looked at last."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._transcript = lru_cache(128)(lambda id, deleted: Transcript(store, id))

    async def of(self, summary: Summary) -> Transcript:
        transcript = self._transcript(summary.id, summary.state == "deleted")
        if summary.state != "deleted":
            await transcript.read(summary)
        return transcript

    async def named(self, id: str) -> Transcript | None:
        summary = await self.store.summary(id)
        return await self.of(summary) if summary else None

    async def usage(self, transcript: Transcript, since: Usage = NO_USAGE) -> Usage:
        """What a session has used, with its sub-agents that have not answered yet."""
        total = transcript.tally.usage + _negated(since)
        for prepared in [call.child for call in transcript.history.open.values() if call.child]:
            child = await self.named(prepared.agent_id)
            if child and child.turn_began and child.turn_began[0] >= prepared.ts:
                total += await self.usage(child, child.turn_began[1])
        return total


def _negated(usage: Usage) -> Usage:
    return Usage(*(amount and -amount for amount in astuple(usage)))


def echoes(entry: Entry, earlier: Entry | None) -> bool:
    """Whether an entry is a result that only repeats what a person has typed."""
    if not earlier or (earlier.kind, entry.kind) != ("decision", "result"):
        return False
    return bool(entry.body) and entry.body == earlier.body


def damaged(summary: Summary, error: JournalDamaged) -> Summary:
    return replace(summary, state="too_new" if isinstance(error, JournalTooNew) else "damaged", detail=str(error))
