"""The routes of the operator's page. Each view is one JSON object with its HTML, which the browser asks for again."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, get_args
from urllib.parse import urlencode

import msgspec
from fastapi import APIRouter, HTTPException, Path, Query, Request, Response
from fastapi.responses import HTMLResponse, PlainTextResponse
from pydantic import AwareDatetime

from outlast.core.ids import is_session_id
from outlast.core.ledger.effects import ShownState
from outlast.core.text import digest
from outlast.errors import UsageError
from outlast.journal import SessionState, attachments
from outlast.journal.effect_query import EffectQuery
from outlast.journal.query import NOT_DELETED, SessionQuery
from outlast.reports import effects
from outlast.reports.pending import recounted
from outlast.server.api import damaged
from outlast.server.callers import Admitted
from outlast.server.page import cards, fields, search, sessions, subagents
from outlast.server.page.attention import Attention
from outlast.server.page.render import render, shell_and_policy, visible
from outlast.server.page.transcript import Line, Transcript, Transcripts, only_whole
from outlast.server.page.window import Window
from outlast.server.runner import ServerRunner
from outlast.server.schemas import Id
from outlast.service.firings import list_schedules

CARDS = 50
"""How many cards make a page."""
TextQuery = Annotated[str, Query(max_length=400)]
Number = Annotated[int | None, Query(ge=0)]
_WATCH = r"^[\w.@-]+/[\w.-]+/\d{1,18}/[\w.@-]*/\d{1,18}/[\w.,-]*$"


def shell(status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    html, policy = shell_and_policy()
    return HTMLResponse(html, status, {"Content-Security-Policy": policy, **(headers or {})})


def add_routes(router: APIRouter, runner: ServerRunner) -> None:
    get, transcripts = partial(router.get, include_in_schema=False), Transcripts(runner.store)
    attention = Attention(runner, transcripts)

    @get("/")
    async def page() -> Response:
        return shell()

    @get("/view/")
    async def attention_view(
        request: Request, access: Admitted, q: TextQuery = "", kind: cards.Kind | None = None, after: TextQuery = ""
    ) -> Response:
        every, unread = await attention.everything()
        found = [card for card in every if search.finds(q, card.words)]
        listed = [card for card in found if kind in (None, card.kind)]
        rest = [card for card in listed if card.place > after]
        html = render(
            "attention",
            link=_linker("#/", q=q, kind=kind),
            q=q,
            kind=kind,
            kinds=cards.KINDS,
            total=len(every),
            unread=unread,
            counts=Counter(card.kind for card in found),
            cards=rest[:CARDS],
            before=len(listed) - len(rest),
            more=max(len(rest) - CARDS, 0),
        )
        return _respond(
            request, view=html, title=f"({len(every)}) Attention" if every else "Attention", you=access.by()
        )

    @get("/view/cards")
    async def cards_view(
        watch: Annotated[list[Annotated[str, Query(pattern=_WATCH)]], Query(default_factory=list, max_length=CARDS)],
    ) -> dict[str, str]:
        """Each of these cards as it is now: still open, or else its outcome."""
        parts = []
        for each in map(cards.CardReference.parse, watch):
            if not (is_session_id(each.session) and is_session_id(each.owner or each.session)):
                raise HTTPException(422, "query.watch: It names no session.")
            summary = await runner.store.summary(each.session)
            now = {card.key: card.html for card in (await attention.of(summary) if summary else ())}
            parts.append(now.get(each.key) or await cards.outcome(transcripts, summary, each, now))
        return {"cards": "".join(parts)}

    async def cards_with(words: str) -> list[cards.Card]:
        """For a view that is about something else, and so must not wait for every session to be read."""
        every, _ = await attention.everything(seconds=0.05)
        return [card for card in every if search.finds(words, card.words)]

    @get("/view/effects")
    async def effects_view(
        request: Request,
        access: Admitted,
        q: TextQuery = "",
        tool: TextQuery = "",
        state: ShownState | None = None,
        since: AwareDatetime | None = None,
        until: AwareDatetime | None = None,
        after: TextQuery = "",
    ) -> Response:
        filters: dict[str, Any] = {"tool": tool.strip() or None, "state": state, "since": since, "until": until}
        found, problem = effects.EffectPage([], None), ""
        try:
            found = await effects.page(runner.store, EffectQuery(words=q, after=after, limit=50, **filters))
        except UsageError as error:  # The search box must stay, for the person who is typing in it.
            problem = str(error)
        html = render(
            "effects",
            page=found,
            problem=problem,
            link=_linker("#/effects", q=q, **filters),
            export=_linker("effects", words=q, **filters)(format="csv", limit=1000),
            cards=len(await cards_with(q)) if q.strip() else 0,
            states=get_args(ShownState),
            q=q,
            after=after,
            **filters | {"tool": tool},
        )
        return _respond(request, view=html, title="Effects", you=access.by())

    @get("/view/sessions")
    async def sessions_view(
        request: Request,
        access: Admitted,
        q: TextQuery = "",
        agent: TextQuery = "",
        state: SessionState | None = None,
        after: TextQuery = "",
    ) -> Response:
        query = SessionQuery(
            states=[state] if state else NOT_DELETED,
            agents=[agent.strip()] if agent.strip() else (),
            words=q,
            after=after,
            limit=50,
            counts=True,
        )
        also, is_partial = set[str](), False
        if q.strip():
            also, is_partial = await sessions.in_ledger(runner.store, q)
            also |= {card.root_id for card in await cards_with(q)}
        found = await sessions.listed(runner.store, query, also)
        found = replace(found, sessions=[await recounted(runner.store, summary) for summary in found.sessions])
        html = render(
            "sessions",
            page=found,
            link=_linker("#/sessions", q=q, agent=agent, state=state),
            q=q,
            agent=agent,
            state=state,
            after=query.after,
            agents=runner.agents,
            is_partial=is_partial,
        )
        return _respond(request, view=html, title="Sessions", you=access.by())

    @get("/view/schedules")
    async def schedules_view(request: Request, access: Admitted) -> Response:
        html = render("schedules", schedules=await list_schedules(runner.store, runner.agents.values()))
        return _respond(request, view=html, title="Schedules", you=access.by())

    @get("/view/sessions/{id}")
    async def session_view(
        request: Request,
        access: Admitted,
        id: Id,
        q: TextQuery = "",
        at: Number = None,
        start: Number = None,
        count: Number = None,
        open: Annotated[str, Query(max_length=2000)] = "",
    ) -> Response:
        summary, q = await runner.find(id), q.strip()
        enough = only_whole if q else lambda read: Window.of(read.rows, at, start, count).is_exact(read)
        transcript = await transcripts.of(summary, enough)
        summary = damaged(summary, transcript.damage) if transcript.damage else summary
        if q:
            window = Window.of(await subagents.found_rows(transcripts, id, q), None, start or 0, count)
        else:
            window = Window.of(transcript.rows, at, start, count)
        opened = open.split(",") if open else []
        delegations = [row.call for row in window.rows if row.call and row.call.id in opened]
        at_work = [each async for each in subagents.descendants(transcripts, [id], at_work=True)]
        asked = await attention.of(await runner.find(transcript.root_id) if summary.parent else summary)
        owners, replied_at = {each.id for each in at_work}, transcript.tally.replied_at
        html = render(
            "session",
            link=_linker(f"#/sessions/{id}", q=q, at=at, start=start, count=count, open=open),
            summary=summary,
            transcript=transcript,
            usage=await transcripts.usage(transcript),
            cards=[card for card in asked if not summary.parent or card.owner in owners],
            at_work=at_work,
            signal_value=fields.field("value", "Its value", None, required=False),
            window=window,
            rows=await subagents.completed(transcripts, window.rows),
            q=q,
            opened=opened,
            steps={call.id: await subagents.steps(transcripts, call) for call in delegations},
            draft=runner.draft(transcript.root_id, id, replied_at) if summary.state == "running" else None,
        )
        return _respond(request, view=html, title=id, you=access.by(), start=window.start)

    async def transcript_from(id: str, seq: int) -> Transcript:
        return await transcripts.of(await runner.find(id), lambda read: read.first <= seq)

    @get("/view/sessions/{id}/entries/{seq}")
    async def whole_text(id: Id, seq: int) -> Response:
        lines = _lines(await transcript_from(id, seq), seq)
        return PlainTextResponse(visible("\n\n".join(line.entry.body for line in lines)))

    @get("/view/sessions/{id}/entries/{seq}/{index}")
    async def attachment(id: Id, seq: int, index: Annotated[int, Path(ge=0)]) -> Response:
        transcript = await transcript_from(id, seq)
        found = _lines(transcript, seq)[0].attachments[index : index + 1]
        if not found:
            raise HTTPException(404, f"Event {seq} has no attachment {index}.")
        data = await attachments.fetch(runner.store, transcript.root_id, found[0])
        headers = {"Content-Security-Policy": "default-src 'none'; sandbox", "Content-Disposition": "attachment"}
        return Response(data, headers=headers, media_type=found[0].media_type)


def _lines(transcript: Transcript, seq: int) -> list[Line]:
    if lines := [line for row in transcript.rows for line in row.lines if line.entry.seq == seq]:
        return lines
    raise HTTPException(404, f"Session {transcript.id} has no entry {seq}.")


def _linker(path: str, **current: Any) -> Any:
    """A function that gives the address of this view with some of its parameters changed."""

    def link(**changes: Any) -> str:
        query = urlencode({name: value for name, value in (current | changes).items() if value not in (None, "")})
        return f"{path}?{query}" if query else path

    return link


def _respond(request: Request, **view: Any) -> Response:
    tag = f'"{digest(*map(str, view.values()))}"'
    if request.headers.get("if-none-match", "").removeprefix("W/") == tag:
        return Response(status_code=304, headers={"ETag": tag})
    body = msgspec.json.encode(view, enc_hook=str)
    return Response(body + b"\n", headers={"ETag": tag}, media_type="application/json")
