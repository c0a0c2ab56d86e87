"""The ledger's effects with their text, which is fetched from the journals. Withheld text and tokens stay hidden."""

import csv
import io
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from datetime import datetime
from typing import Any

import msgspec

from outlast import events as ev
from outlast.core.ledger.effects import SHOWN_AS, Effect, ShownState
from outlast.core.ledger.projection import arguments_in
from outlast.core.ledger.words import words_in
from outlast.core.text import as_json
from outlast.core.tokens import mask_data
from outlast.errors import JournalDamaged
from outlast.journal import Store, StoreLike, codec, open_store
from outlast.journal.effect_query import EffectQuery, Listed
from outlast.journal.ledger.reading import event_at
from outlast.messages import text_of
from outlast.reports.calls import NOTHING_WITHHELD, CallHistory, Withholding

_PAGE = 500
_ALL_WITHHELD = Withholding(True, True)
# A spreadsheet may also start a new cell at a semicolon, a tab or a line break, whatever the quotation marks say.
_FORMULA = re.compile('(?:^|(?<=[;\t\r\n]))(?=[ "]{0,64}[-=+@\uff0b\uff0d\uff1d\uff20])|^(?=\\s)')


@dataclass(frozen=True)
class EffectPage:
    effects: list[Effect]
    next: str | None
    """The `after` that gives the next page, if there is one."""


async def effects(
    words: str = "",
    *,
    store: StoreLike = None,
    tool: str | None = None,
    by: str | None = None,
    state: ShownState | None = None,
    since: datetime | None = None,
    until: datetime | None = None,
    limit: int | None = 100,
) -> list[Effect]:
    """The calls, steps and undos of a whole store that have started and are not `read_only`, newest first.

    Args:
        words: Each must be in the arguments, the context, or the name of someone who decided, in any letter case.
            Letters and digits are separate words, so `4711` finds `ORD4711` but not `47110`.
        by: The name of someone who approved or resolved it.
        since: With `until`, when it started. Both need a time zone.
        limit: None gives them all.
    """
    most = 2**60 if limit is None else limit
    query = EffectQuery(words=words, tool=tool, by=by, state=state, since=since, until=until, limit=most)
    return (await page(open_store(store), query)).effects


async def effect(store: Store, id: str) -> Effect | None:
    """None if it has not started, or its session has been deleted or moved."""
    found = await store.effects(EffectQuery(id=id))
    return await _Texts(store).effect(found[0]) if found else None


async def page(store: Store, query: EffectQuery) -> EffectPage:
    found, place, asked = list[Effect](), None, replace(query, limit=min(query.limit + 1, _PAGE))
    while True:
        texts, rows = _Texts(store), await store.effects(asked)
        for row in rows:
            if (each := await texts.effect(row)) and _fits(each, query):
                if len(found) == query.limit:
                    return EffectPage(found, place)
                found.append(each)
                place = row.place
        if len(rows) < asked.limit:
            return EffectPage(found, None)
        asked = replace(asked, after=rows[-1].place, limit=min(2 * asked.limit, _PAGE))


def _fits(found: Effect, query: EffectQuery) -> bool:
    """It judges the text as it is shown, so a search tells nothing about what is hidden."""
    names = (*found.approved_by, found.resolved_by)
    if query.state not in (None, found.state) or (query.by is not None and query.by not in names):
        return False
    text = f" {' '.join(words_in([found.arguments, found.context, names]))} " if query.words else ""
    return all(f" {' '.join(words)} " in text for words in map(words_in, query.words.split()) if words)


class _Texts:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._events: dict[tuple[str, int], ev.Event | None] = {}
        self._histories: dict[str, tuple[CallHistory, str | None] | None] = {}

    async def _event(self, session_id: str, offset: int) -> ev.Event | None:
        if (session_id, offset) not in self._events:
            self._events[session_id, offset] = await event_at(self._store.read_line, session_id, offset)
        return self._events[session_id, offset]

    async def effect(self, row: Listed) -> Effect | None:
        entry, standing = row.entry, row.standing
        subject, own, at = entry.subject, entry.progress, entry.started_at
        if not (subject and at and standing.state):
            return None
        finding = standing.finding or next((doubt.finding for doubt in entry.doubts.values() if doubt.finding), None)
        found_in = standing.found_in or next((id for id, doubt in entry.doubts.items() if doubt.finding), "")
        is_resolved = finding and finding.by != "salvage" and standing.state != "unknown"
        resolution = await self._event(found_in, finding.offset) if finding and is_resolved else None
        outcome = None
        if standing.finding:
            outcome = await self._event(standing.found_in, standing.finding.offset)
        elif own and own.ended and standing.state != "unknown":
            outcome = await self._event(subject.session_id, own.result_at)
        hidden = NOTHING_WITHHELD
        if row.withholds:
            hidden = max([await self._withholding(id, subject.call) for id in {subject.session_id, entry.home}])
        arguments = arguments_in(await self._event(entry.home, subject.arguments_at), subject.call)
        decisions = [await self._event(subject.root_id, offset) for offset in (own.decisions_at if own else ())]
        context = await self._event(subject.root_id, subject.context_at)
        return Effect(
            id=entry.id,
            tool=subject.tool,
            arguments={} if hidden.arguments else mask_data(arguments or {}),
            output=None if any(hidden) else mask_data(_output(outcome, subject.call)),
            state=SHOWN_AS[standing.state],
            at=at,
            session_id=subject.session_id,
            root_id=subject.root_id,
            seq=subject.seq,
            context=mask_data(context.context or {}) if isinstance(context, ev.SessionStart | ev.ContextSet) else {},
            idempotency_key=subject.key,
            approved_by=tuple({each.by: None for each in decisions if isinstance(each, ev.Decided) and each.by}),
            resolved_by=resolution.person or resolution.by if isinstance(resolution, ev.Resolved) else None,
            is_undo=subject.is_undo,
        )

    async def _withholding(self, session_id: str, call: str | None, child_id: str | None = None) -> Withholding:
        """Of one call, or else the strictest of the delegations to a sub-agent."""
        if session_id not in self._histories:
            self._histories[session_id] = await self._history(session_id)
        if (read := self._histories[session_id]) is None:
            return _ALL_WITHHELD
        history, parent = read
        inherited = await self._withholding(parent, None, session_id) if parent else NOTHING_WITHHELD
        if call is not None:
            records = [history.calls[call]] if call in history.calls else []
        else:
            records = [each for each in history.calls.values() if each.child and each.child.agent_id == child_id]
        return max((history.withholding(record, inherited) for record in records), default=inherited)

    async def _history(self, session_id: str) -> tuple[CallHistory, str | None] | None:
        """With its parent. None if damage may hide what was withheld."""
        history, parent = CallHistory(), None
        with suppress(JournalDamaged):
            async for event in codec.scan(self._store, session_id, attachments=False):
                history.add(event)
                parent = event.parent if isinstance(event, ev.SessionStart) else parent
            return history, parent
        return None


def _output(event: ev.Event | None, call: str) -> Any:
    if not isinstance(event, ev.CallResult | ev.Resolved) or event.call != call or event.form == "unusable":
        return None
    if isinstance(event, ev.Resolved) and not event.happened:
        return None
    return msgspec.json.decode(text_of(event.content)) if event.form == "json" else text_of(event.content)


def as_csv(rows: Iterable[Effect]) -> str:
    """An apostrophe goes before whatever a spreadsheet could take for a formula."""
    names, text = [field.name for field in fields(Effect)], io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_ALL)
    writer.writerow(names)
    writer.writerows([_cell(getattr(row, name)) for name in names] for row in rows)
    return text.getvalue()


def _cell(value: Any) -> str:
    if isinstance(value, datetime):
        return value.isoformat()
    return _FORMULA.sub("'", "" if value is None else value if isinstance(value, str) else as_json(value))
