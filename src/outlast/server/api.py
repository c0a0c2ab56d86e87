"""The routes that read sessions, and the event stream."""

from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from dataclasses import replace
from typing import Annotated, Any, Literal

import msgspec
from fastapi import APIRouter, Header, HTTPException, Query, Response

from outlast import events as ev
from outlast.core.ledger.effects import ShownState
from outlast.core.prompt.answers import answer_text
from outlast.errors import JournalDamaged, JournalTooNew, OutlastError, UsageError
from outlast.journal import SessionState, Summary, codec
from outlast.journal.codec import FIRST_LINE, Place
from outlast.journal.data import is_deleted, was_deleted
from outlast.journal.effect_query import EffectQuery
from outlast.messages import NO_USAGE
from outlast.reports import effects
from outlast.reports.listing import each_session
from outlast.reports.pending import recounted
from outlast.server import schemas
from outlast.server.callers import Admitted
from outlast.server.feed import FeedResponse
from outlast.server.runner import ServerRunner
from outlast.server.schemas import (
    After,
    Id,
    PageLimit,
    PendingPage,
    PendingRow,
    SessionPage,
    SessionPending,
    SessionRow,
)
from outlast.service.firings import list_schedules

KEEP_ALIVE_SECONDS = 15
EVENT_STREAM: dict[int | str, dict[str, Any]] = {200: {"content": {"text/event-stream": {}}}}


def may_ask(summary: Summary) -> bool:
    return not (summary.settled or summary.parent or summary.state in ("damaged", "too_new"))


def damaged(summary: Summary, error: JournalDamaged) -> Summary:
    state: SessionState = "too_new" if isinstance(error, JournalTooNew) else "damaged"
    return msgspec.structs.replace(summary, state=state, detail=str(error), runnable=False)


async def pending_rows(runner: ServerRunner, summary: Summary, operator: bool = False) -> list[PendingRow]:
    """The call that a repeat is held by may be another tenant's, so only an operator gets it."""
    asked = await runner.session(summary).pending() if may_ask(summary) else []
    return [PendingRow.model_validate(pending if operator else replace(pending, earlier=None)) for pending in asked]


async def _detail(runner: ServerRunner, summary: Summary, operator: bool) -> schemas.SessionDetail:
    seq, usage, pending, reply, output, context = 0, NO_USAGE, [], "", None, {}
    waits: list[schemas.WaitRow] = []
    try:
        async with runner.journal(summary) as journal:
            seq, usage, context = journal.state.seq, journal.index.tally.usage, journal.state.context
            if turn := journal.state.last:
                reply = answer_text(turn.last_reply.parts) if turn.last_reply else ""
                output = reply if turn.record.end and turn.record.end.status == "completed" else None
        pending, summary = await pending_rows(runner, summary, operator), await recounted(runner.store, summary)
        if (summary.state == "waiting" or may_ask(summary)) and summary.agent and not summary.parent:
            waits = [schemas.WaitRow.model_validate(wait) for wait in await runner.session(summary).waits()]
    except JournalDamaged as error:
        summary = damaged(summary, error)
    settled = not summary.runnable and summary.state not in ("running", "damaged", "too_new")
    return schemas.SessionDetail(
        **msgspec.structs.asdict(summary),
        seq=seq,
        output=output if settled else None,
        reply=reply if reply and summary.state in ("waiting", "suspended") else None,
        usage=schemas.TokenUsage.model_validate(usage),
        pending=pending,
        unknown=[each for each in pending if each.kind == "unknown_outcome"],
        waits=waits,
        context=context,
    )


def add_routes(router: APIRouter, runner: ServerRunner) -> None:
    @router.get("/sessions")
    async def list_sessions(
        access: Admitted,
        state: Annotated[list[SessionState], Query(default_factory=list)],
        after: After = "",
        limit: PageLimit = 100,
    ) -> SessionPage:
        """Root sessions, in order of id."""
        page = await runner.store.sessions(access.query(states=state, after=after, limit=limit))
        rows = [SessionRow.model_validate(await recounted(runner.store, summary)) for summary in page.sessions]
        return SessionPage(sessions=rows, next=page.next)

    @router.get("/sessions/{id}")
    async def get_session(access: Admitted, id: Id) -> schemas.SessionDetail:
        return await _detail(runner, await access.find(id), access.operator)

    @router.get("/sessions/{id}/events", response_class=Response, responses=EVENT_STREAM)
    async def stream_events(
        access: Admitted,
        id: Id,
        last: Annotated[int, Header(alias="Last-Event-ID", ge=0)] = 0,
        after: Annotated[int, Query(ge=0, description="Counts only without Last-Event-ID.")] = 0,
        follow: Annotated[bool, Query(description="With false, the stream ends when it has caught up.")] = True,
    ) -> Response:
        """Server-sent events. A stored event has its `seq` as its id, and a live one has none."""
        await access.find(id)
        return FeedResponse(runner.feed, _sent_events(runner, id, last or after, follow))

    @router.get("/pending")
    async def list_all_pending(access: Admitted, after: After = "", limit: PageLimit = 100) -> PendingPage:
        """The root sessions that have something for a person to decide, in order of id."""
        found: list[SessionPending] = []
        async for summary in each_session(runner.store, access.query(unsettled=True, after=after, limit=limit + 1)):
            with suppress(JournalDamaged):
                if pending := await pending_rows(runner, summary, access.operator):  # It may need only a writer.
                    if len(found) == limit:
                        return PendingPage(sessions=found, next=found[-1].id)
                    found.append(SessionPending(id=summary.id, pending=pending))
        return PendingPage(sessions=found, next=None)

    @router.get("/sessions/{id}/pending")
    async def list_pending(access: Admitted, id: Id) -> schemas.PendingList:
        """The approvals, unknown outcomes and questions of a root session and its children."""
        return schemas.PendingList(pending=await pending_rows(runner, await access.find(id), access.operator))

    @router.get("/effects", response_model=schemas.EffectList, responses={200: {"content": {"text/csv": {}}}})
    async def list_effects(
        access: Admitted,
        words: Annotated[str, Query(max_length=1000, description="Of arguments, contexts and deciders' names.")] = "",
        tool: str | None = None,
        by: Annotated[str | None, Query(description="Who approved or resolved it.")] = None,
        state: ShownState | None = None,
        since: schemas.Time | None = None,
        until: schemas.Time | None = None,
        after: schemas.AfterEffect = "",
        limit: PageLimit = 100,
        format: Annotated[Literal["json", "csv"], Query(description="CSV has `next` in Outlast-Next.")] = "json",
    ) -> Response:
        """What tools have done in all sessions, the newest first. For operators."""
        access.require_operator()
        try:
            query = EffectQuery(
                words=words, tool=tool, by=by, state=state, since=since, until=until, after=after, limit=limit
            )
        except UsageError as error:
            raise HTTPException(422, str(error)) from error
        found = await effects.page(runner.store, query)
        if format == "json":
            return Response(msgspec.json.encode(found), media_type="application/json")
        headers = {"Outlast-Next": found.next} if found.next else None
        return Response(effects.as_csv(found.effects), headers=headers, media_type="text/csv")

    @router.get("/schedules")
    async def get_schedules(access: Admitted, recent: Annotated[int, Query(ge=0, le=100)] = 5) -> schemas.ScheduleList:
        """Each schedule with its next firing and its `recent` ones. For operators."""
        access.require_operator()
        found = await list_schedules(runner.store, runner.agents.values(), recent)
        return schemas.ScheduleList(schedules=[schemas.ScheduleRow.model_validate(status) for status in found])


async def followed(runner: ServerRunner, id: str, start: Place = FIRST_LINE) -> AsyncGenerator[list[ev.Event]]:
    """The feed's batches. A deleted journal never grows, so each time that it is quiet, this looks for a deletion."""
    async with aclosing(runner.feed.follow(id, KEEP_ALIVE_SECONDS, start)) as batches:
        ended = False
        async for batch in batches:
            ended = ended or any(isinstance(event, ev.SessionEnd) for event in batch[-1:])
            if not (batch or ended) and await is_deleted(runner.store, id):
                raise was_deleted(id)
            yield batch


async def _sent_events(runner: ServerRunner, id: str, after: int, follow: bool) -> AsyncGenerator[bytes]:
    try:
        async with aclosing(followed(runner, id)) as batches:
            async for batch in batches:
                if not batch and not follow:
                    return
                frames = b"".join([_frame(event) for event in batch if not 0 < event.seq <= after])
                yield on_one_line(frames) if batch else b": keep-alive\n\n"
    except OutlastError as error:
        data = msgspec.json.encode({"error": type(error).__name__, "detail": str(error)})
        yield b"event: error\ndata: %b\n\n" % data


def _frame(event: ev.Event) -> bytes:
    frame = b"event: %b\ndata: %b\n" % (event.type.encode(), codec.encode(event))
    return b"id: %d\n%b" % (event.seq, frame) if event.seq else frame


def on_one_line(frames: bytes) -> bytes:
    """Some clients also split lines at these, which JSON lets stand as they are."""
    for character in "\x85\u2028\u2029":
        frames = frames.replace(character.encode(), b"\\u%04x" % ord(character))
    return frames
