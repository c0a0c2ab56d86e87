"""Following a session for a chat client, until it is the person's turn to speak."""

import base64
from collections.abc import AsyncGenerator, Iterable, Iterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Literal

import msgspec

from outlast import events as ev
from outlast.core.values import Pending
from outlast.errors import OutlastError
from outlast.journal import Summary, attachments
from outlast.journal.codec import Place
from outlast.reports.pending import pending as pending_items
from outlast.runtime.sessions.journal import Journal
from outlast.runtime.sessions.tree import load_tree
from outlast.server.api import followed, on_one_line
from outlast.server.chat.chunks import Chunk, ClientCopy
from outlast.server.chat.conversation import FINAL_STATES, RELAYED, ChatMessage, ChatPart, Conversation, seq_in
from outlast.server.drafts import ReplyDraft
from outlast.server.runner import ServerRunner

Until = Literal["wait", "person", "end"]


@dataclass(frozen=True)
class StreamRequest:
    """What a request asks to be streamed."""

    until: Until
    operator: bool
    message_id: str | None = None
    """The user's message to answer, or the assistant's to continue. None replays the newest turn."""
    has: Sequence[ChatPart] = ()
    """The parts that the client keeps of a message that is continued."""
    sent: Sequence[str] = ()
    """The request ids and pending ids that the request has stored. They may still be in the inbox."""
    failed_seq: int = 0
    """A failure up to this `seq` is being retried, and does not end the stream."""
    start: tuple[int, Place] | None = None
    """The first `seq` to show, and where to read from for it."""


async def relay_pending(runner: ServerRunner, summary: Summary, conversation: Conversation) -> list[Pending]:
    """What a person can decide now. The sub-agents' part of it is added to the conversation."""
    items = []
    if conversation.in_turn and not summary.parent:
        async with runner.journal(summary) as journal:
            items = pending_items((await load_tree(journal)).state)
    conversation.relay(item for item in items if item.pending.session_id != summary.id)
    return [item.pending for item in items]


async def with_data(runner: ServerRunner, summary: Summary, part: ChatPart) -> ChatPart:
    """A file's bytes go in its URL, since an `<img>` could not send the caller's bearer token to fetch them."""
    if part["type"] != "file":
        return part
    while summary.parent:
        summary = await runner.find(summary.parent)
    data = base64.b64encode(await attachments.fetch(runner.store, summary.id, part["url"])).decode()
    return part | {"url": f"data:{part['mediaType']};base64,{data}"}


def start_of_part(journal: Journal, message_id: str | None, is_sent: bool = False) -> int:
    """The `seq` from which a conversation has this message and all that follows it, or else the newest turn."""
    inputs, seq = journal.state.inputs, journal.state.seq
    if message_id and (refusal := inputs.refusals.get(message_id)):
        message_id, seq = refusal.repeats, refusal.seq
    if message_id and (seen := inputs.requests.get(message_id)):
        seq = seen.record.end.seq if seen.record and seen.record.end else seq  # A refused one has 0.
    elif message_id and not is_sent:  # One that has just been sent may still be in the inbox.
        seq = seq_in(message_id)
    return journal.index.turns.start_of_last(1, before=seq + 1)


async def start_of_stream(runner: ServerRunner, summary: Summary, wanted: StreamRequest) -> tuple[int, Place]:
    async with runner.journal(summary) as journal:
        first = start_of_part(journal, wanted.message_id, is_sent=wanted.message_id in wanted.sent)
        return first, journal.index.before(first)


async def located(runner: ServerRunner, summary: Summary, wanted: StreamRequest) -> StreamRequest:
    """Call it before waking the session. Its run takes the folded journal, and the stream would fold another."""
    return replace(wanted, start=await start_of_stream(runner, summary, wanted))


async def frames(runner: ServerRunner, summary: Summary, wanted: StreamRequest) -> AsyncGenerator[bytes]:
    async def encoded(chunks: Iterable[Chunk]) -> bytes:
        lines = [msgspec.json.encode(await with_data(runner, summary, chunk)) for chunk in chunks]
        return on_one_line(b"".join(b"data: %b\n\n" % line for line in lines))

    follower, caught_up = _ChatFollower(wanted), False
    conversation, last = follower.conversation, [_error("The server is stopping. The turn is kept.")]
    try:
        first, start = wanted.start or await start_of_stream(runner, summary, wanted)
        async with aclosing(followed(runner, summary.id, start)) as batches:
            async for batch in batches:
                follower.add(event for event in batch if event.seq >= first)
                if not (caught_up := caught_up or not batch):
                    continue
                data = await encoded(follower.update(runner.draft(summary.id, summary.id, conversation.replied_seq)))
                if follower.is_at_rest():
                    pending = await relay_pending(runner, summary, conversation)
                    data += await encoded(follower.update())
                    if not follower.stays(pending):
                        last = list(follower.finish())
                        yield data
                        break
                if data or not batch:
                    yield data or b": keep-alive\n\n"
    except OutlastError as error:
        last = [_error(str(error))]
    yield await encoded(last) + b"data: [DONE]\n\n"


def _error(text: str) -> Chunk:
    return {"type": "error", "errorText": text}


class _ChatFollower:
    """Decides which message a stream shows, and when it ends. It does no I/O."""

    def __init__(self, wanted: StreamRequest) -> None:
        self.conversation, self._wanted = Conversation(), wanted
        self._copy: ClientCopy | None = None
        self._passed: list[ClientCopy] = []
        """The messages that a resumed stream has gone on from. Their calls may still be open."""
        self._session_ended = False

    def add(self, events: Iterable[ev.Event]) -> None:
        for event in events:
            if event.seq:
                self.conversation.add(event)
                self._session_ended = isinstance(event, ev.SessionEnd)

    def update(self, draft: ReplyDraft | None = None) -> Iterator[Chunk]:
        if self._copy:
            yield from self._copy.update()
        for message in self._next_messages():
            if self._copy:
                yield from self._copy.drop_draft()
                yield {"type": "message-metadata", "messageMetadata": self._copy.message.metadata}
                self._passed = [each for each in (*self._passed, self._copy) if each.message.seq < message.seq]
            self._copy = ClientCopy(message, self._wanted.has)
            self._keep_relayed(message)
            yield from self._copy.start()
            yield from self._copy.update()
        if self._copy and draft and draft.pieces and draft.after <= self.conversation.seq and not self._is_superseded():
            yield from self._copy.show_draft(draft.text)

    def _next_messages(self) -> list[ChatMessage]:
        """A client can take several messages from a resumed stream, but only one in answer to a POST."""
        conversation = self.conversation
        if self._wanted.message_id:
            found = None if self._copy else conversation.answer_to(self._wanted.message_id)
            return [found] if found else []
        first = self._copy.message.seq + 1 if self._copy else conversation.replay_seq
        first = next((each.message.seq for each in self._passed if each.is_stale), first)
        if not conversation.messages or conversation.messages[-1].seq < first:
            return []
        return [message for message in conversation.messages if message.role == "assistant" and message.seq >= first]

    def _keep_relayed(self, message: ChatMessage) -> None:
        """The client may still show a sub-agent's request that is no longer pending, and so is not in the fold."""
        for part in self._wanted.has:
            is_settled = part.get("state") in FINAL_STATES and part.get("providerExecuted")
            if part.get("toolCallId", "").startswith(RELAYED) and not is_settled:
                kept = {name: part[name] for name in ("type", "toolCallId", "providerExecuted") if name in part}
                self.conversation.keep_relayed(kept | {"state": "input-available", "input": part.get("input")}, message)

    def _is_superseded(self) -> bool:
        return self._copy is not None and self.conversation.messages[-1:] != [self._copy.message]

    def _has_failed(self) -> bool:
        conversation, end = self.conversation, self.conversation.last_stop
        since = max([self._wanted.failed_seq, *(conversation.received.get(id, 0) for id in self._wanted.sent)])
        return end is not None and end.reason == "failed" and conversation.failed_seq > since

    def _refusal(self) -> str | None:
        id = self._wanted.message_id
        return self.conversation.refusals.get(self.conversation.original_id(id)) if id else None

    def _is_complete(self) -> bool:
        """Whether nothing more can come for the message that a POST asked for."""
        if not self._wanted.message_id or not self._copy:
            return self._refusal() is not None
        has_open_calls = any(
            "toolCallId" in part and part["state"] not in FINAL_STATES for part in self._copy.message.parts
        )
        in_this_turn = self._copy.message.seq >= self.conversation.turn_seq
        return self._is_superseded() and not (has_open_calls and in_this_turn)

    def is_at_rest(self) -> bool:
        if self._session_ended:
            return True
        if not all(id in self.conversation.received for id in self._wanted.sent):
            return False
        end = self.conversation.last_stop
        return (end is not None and not end.runnable) or self._has_failed() or self._is_complete()

    def stays(self, pending: Sequence[Pending]) -> bool:
        """Whether the stream stays open through the wait that the turn has come to."""
        end, until = self.conversation.last_stop, self._wanted.until
        if end is None or end.reason != "waiting" or until == "wait" or self._is_complete():
            return False
        kinds = {each.kind for each in pending}
        if until == "end":
            return not ("question" in kinds or ("approval" in kinds and self._wanted.operator))
        return not (kinds - {"unknown_outcome"} if end.wake_at else kinds)

    def finish(self) -> Iterator[Chunk]:
        metadata = (self._copy.message.metadata if self._copy else None) or {}
        if self._copy:
            yield from self._copy.drop_draft()
        if (refusal := self._refusal()) is not None:
            yield _error(f"The message was refused: {refusal}")
        elif self._has_failed() and self.conversation.last_stop:
            yield _error(f"The turn failed, and can be resumed: {self.conversation.last_stop.detail}")
        else:
            reason = {"completed": "stop", "waiting": "tool-calls"}.get(metadata.get("status", ""), "other")
            yield {"type": "finish", "finishReason": reason} | ({"messageMetadata": metadata} if metadata else {})
