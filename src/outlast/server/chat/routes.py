"""The routes that the AI SDK's `DefaultChatTransport` calls, and the history that a page loads first."""

import asyncio
import base64
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from fastapi import APIRouter, HTTPException, Query, Response
from pydantic import AfterValidator, BaseModel, Field, StrictBool

from outlast.core.ids import check_session_id
from outlast.core.text import clip, scrub
from outlast.errors import RequestConflict, UsageError
from outlast.journal import Summary, codec
from outlast.messages import Attachment, Content
from outlast.runtime.sessions.journal import Journal
from outlast.server import schemas, verbs
from outlast.server.api import EVENT_STREAM, pending_rows
from outlast.server.callers import Access, Admitted
from outlast.server.chat.conversation import QUESTION, RELAYED, ChatPart, Conversation
from outlast.server.chat.stream import StreamRequest, Until, frames, located, relay_pending, start_of_part, with_data
from outlast.server.feed import FeedResponse
from outlast.server.runner import ServerRunner
from outlast.server.schemas import Id
from outlast.session import send_interactive
from outlast.toolsets.outcomes import prompt_of

UntilQuery = Annotated[
    Until,
    Query(description="Ends the stream at any `wait`, at one for a `person`, or only at one that this caller can end."),
]
TurnsQuery = Annotated[int | None, Query(ge=1, description="Only the newest turns: this many, or a few more.")]
BeforeQuery = Annotated[int | None, Query(ge=1, description="Only what precedes the answer that gave this number.")]
_NOT_NEWEST = (
    "Only the answer to the newest message can be sent again, and no message can be edited or taken back, "
    "since its turn may have had effects. Reload the chat."
)


class UIApproval(BaseModel):
    id: str
    approved: StrictBool | None = None
    reason: str | None = None


class UIPart(BaseModel):
    """The fields of a part that the server reads. A client's history is never taken as the truth."""

    type: str
    text: str | None = None
    url: str | None = None
    mediaType: str | None = None
    filename: str | None = None
    toolCallId: str | None = None
    state: str | None = None
    input: Any = None
    output: Any = None
    providerExecuted: bool | None = None
    approval: UIApproval | None = None


class UIMessage(schemas.RequestBody):
    id: str = Field(min_length=1, max_length=255)
    role: Literal["system", "user", "assistant"]
    parts: list[UIPart]
    metadata: Any = None


class ChatRequest(schemas.RequestBody):
    id: Annotated[str, AfterValidator(check_session_id), Field(json_schema_extra=schemas.ID_SCHEMA)]
    messages: list[UIMessage] = Field(min_length=1, description="Of earlier ones, only approvals and answers count.")
    trigger: Literal["submit-message", "regenerate-message"] = "submit-message"
    messageId: str | None = None
    agent: schemas.AgentName = None
    context: schemas.ContextField = None


class ChatHistory(BaseModel):
    messages: list[dict[str, Any]] = Field(description="The AI SDK's `UIMessage`s.")
    before: int | None = Field(default=None, description="If there are earlier messages, what asks for them.")


def add_routes(router: APIRouter, runner: ServerRunner) -> None:
    def respond(summary: Summary, wanted: StreamRequest) -> Response:
        response = FeedResponse(runner.feed, frames(runner, summary, wanted))
        response.headers["x-vercel-ai-ui-message-stream"] = "v1"
        return response

    @router.post("/chat", response_class=Response, responses=EVENT_STREAM)
    async def chat(access: Admitted, request: ChatRequest, until: UntilQuery = "person") -> Response:
        """Take a new message, or approvals and answers, and stream the reply. The chat's id is the session's."""
        named = (each for each in request.messages if each.id == request.messageId and each.role == "assistant")
        message = next(named, request.messages[-1])
        regenerates = request.trigger == "regenerate-message"
        if message.role == "assistant":
            summary = await access.find(request.id)
            if regenerates:
                raise RequestConflict(_NOT_NEWEST)
            if request.agent is not None or request.context is not None:  # They must agree with the session's.
                await verbs.session_for_message(runner, access, request.id, request.agent, request.context)
            parts = [*_questions_in(request.messages, message), *message.parts]
            has = [scrub(part.model_dump(exclude_none=True)) for part in message.parts]
            try:
                sent = await _decide(runner, access, summary, parts)
                wanted = StreamRequest(until, access.operator, message.id, has, sent)
                return respond(summary, await located(runner, summary, wanted))
            finally:
                runner.wake(summary.id)
        prompt, id = _prompt(message), scrub(message.id)
        session = await verbs.session_for_message(runner, access, request.id, request.agent, request.context)
        may_be_old = regenerates or request.messageId is not None
        if may_be_old and (found := await access.look_up(request.id)):
            async with runner.journal(found) as journal:
                conversation = await _read(journal, start_of_part(journal, id))
            if id in conversation.received and id not in conversation.refusals:
                # Running the turn again would repeat its effects, so the recorded answer is sent.
                _check_is_newest_and_unchanged(conversation, id, prompt_of(prompt), regenerates)
                if found.state == "failed":
                    await runner.retry(found)
                return respond(found, StreamRequest(until, access.operator, id, failed_seq=conversation.failed_seq))
        with runner.place_for(session.id):
            await send_interactive(session, prompt, id)
            summary, wanted = await access.find(request.id), StreamRequest(until, access.operator, id, sent=[id])
            return respond(summary, await located(runner, summary, wanted))

    @router.get("/chat/{id}", response_model_exclude_unset=True)
    async def chat_history(
        access: Admitted, id: Id, turns: TurnsQuery = None, before: BeforeQuery = None
    ) -> ChatHistory:
        """The whole conversation, or a part of it. A chat that has not begun has no messages."""
        if (summary := await access.look_up(id)) is None:
            return ChatHistory(messages=[])
        first, messages = 1, []
        if turns or before:
            async with runner.journal(summary) as journal:
                if before and before not in journal.index.turns.starts:
                    raise RequestConflict(
                        f"No part of the chat begins at {before}. It may have been rewound: reload it."
                    )
                first = journal.index.turns.start_of_last(turns, before) if turns else 1
                conversation = await _read(journal, first, before)
        else:
            conversation = await _read(Journal(runner.store, summary.id))
        if not before:
            await relay_pending(runner, summary, conversation)
        for message in conversation.shown:
            parts = [await with_data(runner, summary, _valid(part)) for part in message.parts]
            metadata = {"metadata": message.metadata} if message.metadata else {}
            messages.append({"id": message.id, "role": message.role, "parts": parts, **metadata})
        return ChatHistory(messages=messages, before=first) if first > 1 else ChatHistory(messages=messages)

    @router.get("/chat/{id}/stream", response_class=Response, responses=EVENT_STREAM | {204: {}})
    async def resume_chat(access: Admitted, id: Id, until: UntilQuery = "person") -> Response:
        """Replay the newest turn and follow it. One that has ended is replayed too: the client may lack its end."""
        if (summary := await access.look_up(id)) is None or summary.state == "deleted":
            return Response(status_code=204)
        return respond(summary, StreamRequest(until, access.operator))


async def _read(journal: Journal, first: int = 1, before: int | None = None) -> Conversation:
    conversation, start = Conversation(), journal.index.before(first)
    async for event in codec.scan(journal.store, journal.id, first - 1, attachments=False, start=start):
        if event.seq == before:
            break
        conversation.add(event)
        if event.seq % 1000 == 0:
            await asyncio.sleep(0)
    return conversation


def _valid(part: ChatPart) -> ChatPart:
    """The SDK's schema allows no approval on a call that is still running."""
    if part.get("state") != "input-available":
        return part
    return {name: value for name, value in part.items() if name != "approval"}


def _check_is_newest_and_unchanged(conversation: Conversation, id: str, content: Content, regenerates: bool) -> None:
    """The client has dropped all that follows this message, and a stream can give back only one answer."""
    newest = conversation.shown[-2:]
    newest = newest[-1:] if newest and newest[-1].role == "user" else newest
    if not newest or newest[0].id != conversation.original_id(id):
        raise RequestConflict(_NOT_NEWEST)
    if not (newest[0].says(content) or (regenerates and newest[0].rewritten)):
        raise RequestConflict(
            "A message cannot be edited, since its turn may have had effects. Reload the chat, and send a new one."
        )


def _questions_in(messages: Sequence[UIMessage], besides: UIMessage) -> list[UIPart]:
    """The SDK names the message that holds an approval, but not an earlier one that holds an answer."""
    return [part for each in messages if each is not besides for part in each.parts if part.type == QUESTION]


async def _decide(runner: ServerRunner, access: Access, summary: Summary, parts: Sequence[UIPart]) -> list[str]:
    """Record the approvals and answers in a client's message, and return their ids.

    Only what is pending now counts. The rest is the client's copy of the past, which the stream corrects.
    """
    kinds = {question.id: question.kind for question in await pending_rows(runner, summary)}
    approvals, answers = {}, {}
    for part in parts:
        id = (part.toolCallId or "").removeprefix(RELAYED)
        if part.state == "approval-responded" and part.approval and kinds.get(part.approval.id) == "approval":
            access.require_operator()
            if part.approval.approved is None:
                raise HTTPException(422, f"The response to the approval {part.approval.id} has no `approved`.")
            approvals[part.approval.id] = part.approval
        elif part.type == QUESTION and kinds.get(id) == "question" and part.state != "input-available":
            if part.state != "output-available":
                raise HTTPException(422, "A question takes an `output`. To drop it, send a message or cancel the turn.")
            answers[id] = part.output
    session = runner.session(summary)
    for id, value in answers.items():
        await session.answer(id, value, by=access.by())
    for id, approval in approvals.items():
        if approval.approved:
            await session.approve(id, by=access.by())
        else:
            await session.deny(id, approval.reason, by=access.by())
    return [*answers, *approvals]


def _prompt(message: UIMessage) -> list[str | Attachment] | str:
    try:
        if message.role != "user":
            raise UsageError("The last message must be the user's. Instructions belong to the agent.")
        if message.metadata is not None:
            raise UsageError("A message's metadata would not be stored. Leave it out.")
        parts = [_prompt_part(part) for part in message.parts if part.type != "text" or part.text]
        prompt = parts[0] if len(parts) == 1 and isinstance(parts[0], str) else parts
        prompt_of(prompt)
    except ValueError as error:
        raise HTTPException(422, f"messages: {error}") from error
    return prompt


def _prompt_part(part: UIPart) -> str | Attachment:
    if part.type == "text":
        return part.text or ""
    if part.type != "file":
        raise UsageError(f"A message takes text and file parts, not {clip(part.type, 80)!r}.")
    head, _, data = (part.url or "").partition(",")
    if not (head.startswith("data:") and head.endswith(";base64")):
        raise UsageError("A file's url must be a data: URL in base64. The server fetches nothing.")
    return Attachment(base64.b64decode(data, validate=True), part.mediaType or "", part.filename)
