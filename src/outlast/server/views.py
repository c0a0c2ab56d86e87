"""The operator's page: one static shell, and for each view a stream of JSON lines that hold escaped HTML."""

import asyncio
import base64
import hashlib
import json
import re
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import aclosing, suppress
from functools import cache, partial
from importlib.resources import files
from time import monotonic
from typing import Any

import jinja2
import msgspec
from fastapi import APIRouter, Response
from fastapi.responses import HTMLResponse

from outlast import events as ev
from outlast.core.timeline import Entry, Timeline
from outlast.core.values import Pending
from outlast.errors import JournalDamaged, OutlastError
from outlast.journal import SessionState, Summary
from outlast.server.api import After, Id, may_ask
from outlast.server.feed import Stream
from outlast.server.runner import Runner
from outlast.server.tally import Tally

_SESSIONS_SHOWN, _ENTRIES_SHOWN = 50, 200
_TROUBLE = ("crashed", "failed", "damaged")
_UNSEEN = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u200b\u202a-\u202e\u2066-\u2069]")

Update = dict[str, str]
"""HTML or text, by the name of what the page does with it."""


def _literal(value: Any) -> str:
    """An argument as JSON, in which nothing is hidden or reordered: this is what a person approves."""
    return _UNSEEN.sub(lambda match: f"\\u{ord(match[0]):04x}", json.dumps(value, ensure_ascii=False, indent=2))


_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("outlast.server", "page"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.filters["literal"] = _literal


def _render(macro: str, **values: Any) -> str:
    return str(getattr(_templates.get_template("views.html").module, macro)(**values))


@cache
def _shell() -> tuple[str, str]:
    parts = {name: (files(__package__) / "page" / f"page.{name}").read_text("utf-8") for name in ("css", "js")}
    css, js = (base64.b64encode(hashlib.sha256(part.encode()).digest()).decode() for part in parts.values())
    policy = (
        f"default-src 'none'; style-src 'sha256-{css}'; script-src 'sha256-{js}'; connect-src 'self'; img-src data:; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    )
    return _templates.get_template("shell.html").render(parts), policy


def shell(status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    html, policy = _shell()
    return HTMLResponse(html, status, {"Content-Security-Policy": policy, **(headers or {})})


def add_routes(router: APIRouter, runner: Runner) -> None:
    get = partial(router.get, include_in_schema=False)

    @get("/")
    async def page() -> Response:
        return shell()

    @get("/view/")
    async def attention() -> Response:
        return _respond(runner, _repeat(runner, partial(_attention, runner)))

    @get("/view/sessions")
    async def sessions(state: SessionState | None = None, after: After = "") -> Response:
        async def render() -> str:
            states = [state] if state else []
            found = await runner.store.summaries(states=states, after=after, limit=_SESSIONS_SHOWN + 1)
            more = len(found) > _SESSIONS_SHOWN
            return _render("sessions", rows=found[:_SESSIONS_SHOWN], more=more, state=state, after=after)

        return _respond(runner, _repeat(runner, render))

    @get("/view/sessions/{id}")
    async def session(id: Id) -> Response:
        await runner.find(id)
        return _respond(runner, _session(runner, id))

    @get("/view/sessions/{id}/entries")
    async def entries(id: Id, before: int | None = None) -> dict[str, str]:
        story = _Story(id)
        with suppress(JournalDamaged):
            async for event in runner.session(await runner.find(id)).events():
                if event.seq == before:
                    break
                story.add(event)
        return {"entries": story.take()}


def _respond(runner: Runner, updates: AsyncGenerator[Update]) -> Response:
    async def lines() -> AsyncGenerator[bytes]:
        async with aclosing(updates):
            try:
                async for update in updates:
                    yield msgspec.json.encode(update) + b"\n"
            except OutlastError as error:
                yield msgspec.json.encode({"error": str(error)}) + b"\n"

    return Stream(runner.feed, lines(), "application/x-ndjson")


async def _repeat(runner: Runner, render: Callable[[], Awaitable[str]]) -> AsyncGenerator[Update]:
    shown, due = "", 0.0
    while not runner.feed.closed.is_set():
        if (began := monotonic()) >= due:
            html = await render()
            due = began + max(1, 5 * (monotonic() - began))  # A large store is listed less often.
            yield {} if html == shown else {"view": html}
            shown = html
        await asyncio.sleep(0.25)


async def _examine(runner: Runner, summary: Summary) -> tuple[Summary, list[Pending]]:
    try:
        return summary, await runner.session(summary).pending() if may_ask(summary) else []
    except JournalDamaged as error:
        return _damaged(summary, error), []


def _damaged(summary: Summary, error: JournalDamaged) -> Summary:
    return msgspec.structs.replace(summary, state="damaged", detail=str(error))


async def _attention(runner: Runner) -> str:
    # Oldest first, so that a new card never pushes another under the pointer.
    likely = sorted(await runner.store.summaries(unsettled=True), key=lambda summary: summary.updated)
    found: list[tuple[Summary, list[Pending]]] = []
    more = 0
    for summary in likely:
        if len(found) == _SESSIONS_SHOWN:
            more += bool(summary.undecided) or summary.state in _TROUBLE
            continue
        summary, pending = await _examine(runner, summary)
        if pending or summary.state in _TROUBLE:
            found.append((summary, pending))
    return _render(
        "attention",
        questions=[(summary, question) for summary, pending in found for question in pending],
        troubled=[(summary, runner.runs(summary)) for summary, _ in found if summary.state in _TROUBLE],
        more=more,
        running=sum(summary.state == "running" for summary in likely),
    )


class _Story:
    """A session's totals, and its newest entries that have not been shown."""

    def __init__(self, id: str) -> None:
        self.id, self.tally, self.crashes = id, Tally(), 0
        self._timeline = Timeline()
        self._unshown: deque[list[Entry]] = deque(maxlen=_ENTRIES_SHOWN)
        self._cut = False

    def add(self, event: ev.Event) -> None:
        self.tally.add(event)
        if entries := self._timeline.feed(event):
            self.crashes += entries[0].kind == "crash"
            self._cut |= len(self._unshown) == _ENTRIES_SHOWN
            self._unshown.append(entries)

    def take(self) -> str:
        entries, cut = [entry for group in self._unshown for entry in group], self._cut
        self._unshown.clear()
        self._cut = False
        return _render("entries", id=self.id, entries=entries, cut=cut) if entries else ""


async def _session(runner: Runner, id: str) -> AsyncGenerator[Update]:
    story, shown, draft = _Story(id), "", ""

    async def view(damage: JournalDamaged | None = None) -> str:
        summary = await runner.find(id)
        summary, pending = (_damaged(summary, damage), []) if damage else await _examine(runner, summary)
        return _render("session", summary=summary, pending=pending, story=story, runs=runner.runs(summary))

    try:
        async with aclosing(runner.feed.follow(id, idle=0.5)) as batches:
            async for batch in batches:
                update: Update = {}
                for event in batch:
                    if event.seq:
                        story.add(event)
                    if isinstance(event, ev.TextDelta):
                        draft += event.text
                    elif isinstance(event, ev.Replied | ev.Retrying | ev.InFlightStart | ev.InFlightEnd):
                        draft = ""
                # A crash writes no event, so the state is looked at on every tick.
                if not batch and (html := await view()) != shown:
                    update["view"] = shown = html
                if shown and (batch or update):
                    yield {**update, "entries": story.take(), "draft": draft[-4000:]}
    except JournalDamaged as error:
        yield {"view": await view(error), "entries": story.take()}
    if not runner.feed.closed.is_set():
        yield {"final": "The session can change no more."}
