"""What a session's page needs from the other journals of its tree.

A sub-agent's journal has its calls, and the root's has the decisions and doubts about them. Each page shows both.
"""

from collections.abc import AsyncIterator, Iterable
from dataclasses import replace
from typing import NamedTuple

import msgspec

from outlast.events import Decided
from outlast.reports import wording
from outlast.reports.calls import CallRecord
from outlast.server.page.transcript import Line, Row, Transcript, Transcripts, only_whole

MOST_STEPS = 50


class Steps(NamedTuple):
    """What a sub-agent did for one delegation."""

    rows: list[Row]
    earlier: list[Row]
    """Those that are left out, for length."""


async def descendants(transcripts: Transcripts, ids: Iterable[str], at_work: bool = False) -> AsyncIterator[Transcript]:
    """These sessions and all below them. With `at_work`, only the sub-agents that have not answered yet."""
    for id in dict.fromkeys(ids):
        if transcript := await transcripts.named(id, None if at_work else only_whole):
            yield transcript
            calls = transcript.history.open if at_work else transcript.history.calls
            children = [call.child.agent_id for call in calls.values() if call.child]
            async for below in descendants(transcripts, children, at_work):
                yield below


async def found_rows(transcripts: Transcripts, id: str, words: str) -> list[Row]:
    """In a session and all its sub-agents, oldest first. Their positions count them."""
    rows = [row async for each in descendants(transcripts, [id]) for row in each.rows if row.is_found_by(words)]
    rows.sort(key=lambda row: row.lines[0].entry.ts)
    return [replace(row, position=number) for number, row in enumerate(rows)]


async def steps(transcripts: Transcripts, delegation: CallRecord) -> Steps:
    child = await transcripts.named(delegation.child.agent_id, only_whole) if delegation.child else None
    rows = child.rows_for(delegation.key) if child else []
    return Steps(await completed(transcripts, rows[-MOST_STEPS:]), rows[:-MOST_STEPS])


async def completed(transcripts: Transcripts, rows: list[Row]) -> list[Row]:
    """The rows, with each decision about a sub-agent's call put together with that call."""
    owners, roots = dict[str, Transcript | None](), dict[str, Transcript | None]()
    for oldest in sorted((row.first for row in rows), key=lambda line: line.entry.seq):
        if (id := oldest.session_id) not in owners:
            owners[id], roots[id] = await _owner_and_root(transcripts, oldest)
    shown = []
    for row in rows:
        owner, root = owners[row.first.session_id], roots[row.first.session_id]
        if row.subagents and owner:
            row = await _with_call(transcripts, row, owner)
        elif row.call and owner and root:
            row = _with_decisions(row, owner.about[row.call.id], in_context(root, row.call))
        shown.append(row)
    return shown


async def _owner_and_root(transcripts: Transcripts, line: Line) -> tuple[Transcript | None, Transcript | None]:
    """The transcripts from this line on: of its session and, if that is a sub-agent, of the root."""
    owner = await transcripts.named(line.session_id, lambda read: read.first <= line.entry.seq)
    if not owner or owner.root_id == owner.id:
        return owner, None
    return owner, await transcripts.named(owner.root_id, lambda read: read.reaches(line.entry.ts))


def in_context(root: Transcript, call: CallRecord) -> list[Line]:
    """The root's lines about a call. What a decision means depends on its question, which a sub-agent's journal has."""
    lines, before = list[Line](), list[Decided]()
    for line in root.about.get(call.id, ()):
        if event := line.decision:
            kind, title, _ = wording.decision(event, call.questions.get(event.question), before)
            line = replace(line, entry=msgspec.structs.replace(line.entry, kind=kind, title=title))
            before.append(event)
        lines.append(line)
    return lines


async def _with_call(transcripts: Transcripts, row: Row, root: Transcript) -> Row:
    async for transcript in descendants(transcripts, row.subagents):
        if call := transcript.history.calls.get(row.first.entry.operation or ""):
            lines = [line for line in in_context(root, call) if line.entry.seq == row.first.entry.seq]
            return replace(row, lines=lines, call=call, first=transcript.about[call.id][0])
    return row


def _with_decisions(row: Row, own: list[Line], from_root: list[Line]) -> Row:
    """A call may have several rows. Each of the root's lines goes after the call's last line before it."""
    lines = list(row.lines)
    for line in reversed(from_root):
        before = next((each for each in reversed(own) if each.entry.ts < line.entry.ts), own[0])
        if before in row.lines:
            lines.insert(lines.index(before) + 1, line)
    return replace(row, lines=lines)
