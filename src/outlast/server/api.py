"""The JSON routes and the event stream."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from datetime import datetime
from typing import Annotated, Any, Literal

import msgspec
from fastapi import APIRouter, Header, Path, Query, Response
from pydantic import AfterValidator, BaseModel, Field, StrictBool

from outlast import events as ev
from outlast.core.ids import check_session_id
from outlast.core.values import Happened, NotHappened
from outlast.errors import JournalDamaged, OutlastError
from outlast.journal import SessionState, Summary, codec
from outlast.server.feed import Stream
from outlast.server.runner import Runner
from outlast.server.tally import Tally
from outlast.toolsets.outcomes import prompt_of

_KEEP_ALIVE_SECONDS = 15
_ID_SCHEMA: dict[str, Any] = {"pattern": r"^[A-Za-z0-9](\.?[A-Za-z0-9_@-])*\.?$", "maxLength": 128}
_NOT_BLANK = "[^\\s\x1c-\x1f\x85]"

Id = Annotated[str, Path(json_schema_extra=_ID_SCHEMA), AfterValidator(check_session_id)]
PendingId = Annotated[str, Path(max_length=128)]
After = Annotated[str, Query(pattern="^[A-Za-z0-9._@-]*$", description="The `next` of the page before.")]
Limit = Annotated[int, Query(ge=1, le=1000)]


class Message(BaseModel, extra="forbid"):
    text: Annotated[str, AfterValidator(prompt_of), Field(json_schema_extra={"pattern": _NOT_BLANK})]


class Denial(BaseModel, extra="forbid"):
    reason: str | None = Field(None, description="The model reads it.")


class Resolution(BaseModel, extra="forbid"):
    happened: StrictBool
    output: Any = Field(None, description="The call's result, if it happened.")


class Accepted(BaseModel):
    session_id: str


class Cancelled(BaseModel):
    cancelled: bool = Field(description="Whether there was an open turn.")


class Health(BaseModel):
    status: Literal["ok"]


class Held(BaseModel, from_attributes=True):
    name: str
    arguments: dict[str, Any]


class Question(BaseModel, from_attributes=True):
    id: str
    kind: Literal["approval", "unknown_outcome"]
    tool: str
    arguments: dict[str, Any]
    session_id: str = Field(description="The session that made the call, which may be a sub-agent's.")
    held: Held | None
    message: str
    idempotency_key: str | None


class Tokens(BaseModel, from_attributes=True):
    input_tokens: int
    output_tokens: int
    cache_read_tokens: int
    cache_write_tokens: int
    dollars: float | None = None


class SessionRow(BaseModel, from_attributes=True):
    id: str
    agent: str
    state: SessionState
    updated: datetime
    runnable: bool = Field(description="Whether it holds work that has yet to be run.")
    undecided: int
    detail: str | None


class SessionDetail(SessionRow):
    parent: str | None
    seq: int = Field(description="Of its newest event.")
    output: str | None = Field(description="The newest turn's answer, once it has completed and no message waits.")
    usage: Tokens
    pending: list[Question]


class SessionPage(BaseModel):
    sessions: list[SessionRow]
    next: str | None


class Questions(BaseModel):
    pending: list[Question]


class SessionQuestions(Questions):
    id: str


class QuestionPage(BaseModel):
    sessions: list[SessionQuestions]
    next: str | None


def may_ask(summary: Summary) -> bool:
    return not (summary.settled or summary.parent or summary.state == "damaged")


def add_routes(router: APIRouter, runner: Runner) -> None:
    async def questions(summary: Summary) -> list[Question]:
        asked = await runner.session(summary).pending() if may_ask(summary) else []
        return [Question.model_validate(pending) for pending in asked]

    @router.post("/sessions/{id}/messages", status_code=202)
    async def send_message(
        id: Id,
        message: Message,
        key: Annotated[str | None, Header(alias="Idempotency-Key", min_length=1, max_length=255)] = None,
    ) -> Accepted:
        """Start a turn or steer the running one. The answer comes once the message is durable."""
        await runner.send(id, message.text, key)
        return Accepted(session_id=id)

    @router.get("/sessions")
    async def list_sessions(
        state: Annotated[list[SessionState], Query(default_factory=list)], after: After = "", limit: Limit = 100
    ) -> SessionPage:
        """Root sessions, in order of id."""
        found = await runner.store.summaries(states=state, after=after, limit=limit + 1)
        rows = [SessionRow.model_validate(summary) for summary in found[:limit]]
        return SessionPage(sessions=rows, next=rows[-1].id if len(found) > limit else None)

    @router.get("/sessions/{id}")
    async def get_session(id: Id) -> SessionDetail:
        summary, tally, pending = await runner.find(id), Tally(), []
        try:
            async for event in runner.session(summary).events():
                tally.add(event)
                if event.seq % 1000 == 0:
                    await asyncio.sleep(0)
            pending = await questions(summary)
        except JournalDamaged as error:
            summary = msgspec.structs.replace(summary, state="damaged", detail=str(error), runnable=False)
        settled = not summary.runnable and summary.state not in ("running", "damaged")
        return SessionDetail(
            **msgspec.structs.asdict(summary),
            seq=tally.seq,
            output=tally.output if settled else None,
            usage=Tokens.model_validate(tally.usage),
            pending=pending,
        )

    @router.get(
        "/sessions/{id}/events", response_class=Response, responses={200: {"content": {"text/event-stream": {}}}}
    )
    async def stream_events(
        id: Id,
        last: Annotated[int, Header(alias="Last-Event-ID", ge=0)] = 0,
        after: Annotated[int, Query(ge=0, description="Counts only without Last-Event-ID.")] = 0,
        follow: Annotated[bool, Query(description="With false, the stream ends when it has caught up.")] = True,
    ) -> Response:
        """Server-sent events. A stored event has its `seq` as its id, and a live one has none."""
        await runner.find(id)
        return Stream(runner.feed, _sent_events(runner, id, last or after, follow), "text/event-stream")

    @router.get("/pending")
    async def list_all_pending(after: After = "", limit: Limit = 100) -> QuestionPage:
        """The root sessions that have something for a person to decide, in order of id."""
        found: list[SessionQuestions] = []
        for summary in await runner.store.summaries(unsettled=True, after=after):
            with suppress(JournalDamaged):
                if pending := await questions(summary):
                    if len(found) == limit:
                        return QuestionPage(sessions=found, next=found[-1].id)
                    found.append(SessionQuestions(id=summary.id, pending=pending))
        return QuestionPage(sessions=found, next=None)

    @router.get("/sessions/{id}/pending")
    async def list_pending(id: Id) -> Questions:
        """The approvals and unknown outcomes of a root session and its children."""
        return Questions(pending=await questions(await runner.find(id)))

    @router.post("/sessions/{id}/pending/{pending_id}/approve", status_code=202)
    async def approve(id: Id, pending_id: PendingId) -> Accepted:
        await runner.session(await runner.find(id)).approve(pending_id)
        return woken(id)

    @router.post("/sessions/{id}/pending/{pending_id}/deny", status_code=202)
    async def deny(id: Id, pending_id: PendingId, denial: Denial | None = None) -> Accepted:
        await runner.session(await runner.find(id)).deny(pending_id, denial.reason if denial else None)
        return woken(id)

    @router.post("/sessions/{id}/pending/{pending_id}/resolve", status_code=202)
    async def resolve(id: Id, pending_id: PendingId, resolution: Resolution) -> Accepted:
        """Say what became of a call of unknown outcome."""
        happened = Happened() if resolution.output is None else Happened(resolution.output)
        session = runner.session(await runner.find(id))
        await session.resolve(pending_id, happened if resolution.happened else NotHappened())
        return woken(id)

    @router.post("/sessions/{id}/cancel", status_code=202)
    async def cancel(id: Id) -> Cancelled:
        """End the open turn for good."""
        return Cancelled(cancelled=await runner.cancel(await runner.find(id)))

    @router.post("/sessions/{id}/resume", status_code=202)
    async def resume(id: Id) -> Accepted:
        """Try a failed turn again now."""
        await runner.retry(await runner.find(id))
        return Accepted(session_id=id)

    def woken(id: str) -> Accepted:
        runner.wake(id)
        return Accepted(session_id=id)


async def _sent_events(runner: Runner, id: str, after: int, follow: bool) -> AsyncGenerator[bytes]:
    try:
        async with aclosing(runner.feed.follow(id, _KEEP_ALIVE_SECONDS)) as batches:
            async for batch in batches:
                if not batch and not follow:
                    return
                frames = b"".join([_frame(event) for event in batch if not 0 < event.seq <= after])
                yield _on_one_line(frames) if batch else b": keep-alive\n\n"
    except OutlastError as error:
        data = msgspec.json.encode({"error": type(error).__name__, "detail": str(error)})
        yield b"event: error\ndata: %b\n\n" % data


def _frame(event: ev.Event) -> bytes:
    frame = b"event: %b\ndata: %b\n" % (event.type.encode(), codec.encode(event))
    return b"id: %d\n%b" % (event.seq, frame) if event.seq else frame


def _on_one_line(frames: bytes) -> bytes:
    """Some clients also split lines at these, which JSON lets stand as they are."""
    for character in "\x85\u2028\u2029":
        frames = frames.replace(character.encode(), b"\\u%04x" % ord(character))
    return frames
