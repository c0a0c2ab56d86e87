"""A journal as the AI SDK's UI messages. The history and the stream both come from this fold, so they agree."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

import msgspec

from outlast import events as ev
from outlast.core.prompt.answers import answer_text
from outlast.core.tree.pending import PendingItem
from outlast.messages import (
    AssistantMessage,
    Attachment,
    Call,
    Content,
    Opaque,
    Text,
    UserMessage,
    as_reference,
    text_of,
)
from outlast.reports.calls import CallHistory

ChatPart = dict[str, Any]
"""A part in the SDK's form, except that a file's `url` is an `Attachment`, whose bytes may not be loaded."""

QUESTION = "tool-question"
"""A question is a call of a tool that runs in the client, so the SDK's `addToolOutput` answers it."""
RELAYED = "sub-"
"""The prefix of the call id of a sub-agent's approval or question. The rest is its pending id."""
FINAL_STATES = ("output-available", "output-error", "output-denied")


@dataclass(eq=False)
class ChatMessage:
    id: str
    role: str
    seq: int
    parts: list[ChatPart] = field(default_factory=list)
    metadata: dict[str, Any] | None = None
    """For an assistant's message: the `status` of its turn, and the `reason` for it."""
    began: datetime | None = None
    """For an assistant's message."""
    rewritten: bool = False
    """For a user's message: whether the `input` hook replaced it, so that what was typed is not known."""

    def says(self, content: Content) -> bool:
        return _gist(self.parts) == _gist(_content_parts(content))


class Conversation:
    def __init__(self) -> None:
        self.messages: list[ChatMessage] = []
        self.queued: dict[int, ChatMessage] = {}
        """The user's messages that the model has not been given, by `seq`."""
        self.received: dict[str, int] = {}
        """For each request id and each answered pending id, the `seq` of its event."""
        self.refusals: dict[str, str] = {}
        self.seq = self.turn_seq = self.replied_seq = self.failed_seq = 0
        self.replay_seq = 0
        """Where a resumed stream begins: at the newest turn, or at the one that it superseded."""
        self.last_stop: ev.InFlightEnd | None = None
        """The newest event, if it ends a run."""
        self.in_turn = False
        self._calls: dict[str, tuple[ChatMessage, ChatPart]] = {}
        self._history = CallHistory(keep_final=False)
        self._nested: set[str] = set()
        self._requests: dict[str, ChatPart] = {}
        """The approvals and questions that have no answer, by pending id."""
        self._answers: dict[str, ev.Decided | ev.Answered] = {}
        self._only_mail: bool | None = None
        self._superseded = False
        self._originals: dict[str, str] = {}
        """For the second id of a message that was sent twice, the first."""

    def add(self, event: ev.Event) -> None:
        self.seq = event.seq
        self._history.add(event)
        self._track_run(event)
        match event:
            case ev.MessageQueued():
                self.queued[event.seq] = self._user_message(event, event.content, event.request_id, event.hook)
            case ev.InputChecked(content=content) if content:
                self.queued[event.target].parts, self.queued[event.target].rewritten = _content_parts(content), True
            case ev.InputRefused(request_id=str(id), repeats=str(original)):
                self._originals[id], self.received[id] = original, event.seq
            case ev.InputRefused():
                self.queued.pop(event.target, None)
                self.refusals[event.request_id or ""] = event.reason
                self.received[event.request_id or ""] = event.seq
            case ev.TurnStart():
                self.replay_seq = self.turn_seq if self._superseded else event.seq
                self.turn_seq, self.in_turn = event.seq, True
                if event.prompt is not None:
                    self.queued[event.seq] = self._user_message(event, event.prompt, event.request_id, event.hook)
                self._begin_answer(event)
            case ev.Steered():
                self._set_status("continued")
                self._begin_answer(event)
            case ev.Replied():
                self.replied_seq = event.seq
                self._reply(event.parts)
            case ev.TurnEnd():
                self._set_status(event.status, event.reason)
                self.in_turn, self._superseded = False, event.reason == "superseded"
            case ev.Rewound():
                self.messages = [message for message in self.messages if message.seq < event.to]
            case ev.Forked():
                self.queued = {}
            case ev.Imported():
                self._import(event)
            case ev.Proposed() | ev.CallWaiting() | ev.CallEdited() | ev.CallResult():
                self._operation(event)
            case ev.Decided() | ev.Answered():
                id = event.question or event.call
                self._answers[id], self.received[id] = event, event.seq
                self._apply_answer(id)

    def _track_run(self, event: ev.Event) -> None:
        self.last_stop = event if isinstance(event, ev.InFlightEnd) else None
        if isinstance(event, ev.InFlightStart):
            self._only_mail = None
            self._set_status("running")
        elif isinstance(event, ev.InFlightEnd):
            self._set_status("running" if event.runnable and event.reason != "failed" else event.reason, event.detail)
            # A writer that only stores mail repeats the state that it found, which is no new failure.
            if event.reason == "failed" and not self._only_mail:
                self.failed_seq = event.seq
        elif not isinstance(event, ev.FormatRaised):
            self._only_mail = isinstance(event, ev.Mail) and self._only_mail is not False

    def _set_status(self, status: str, reason: str | None = None) -> None:
        if self.in_turn:
            self.messages[-1].metadata = {"status": status, "reason": reason}

    # Messages

    def _user_message(
        self, event: ev.Event, content: Content, request_id: str | None, hook: ev.HookAnswer | None = None
    ) -> ChatMessage:
        """A chat sends each message's own id as its request id, so the id survives a reload."""
        id = request_id or f"outlast-{event.seq}-user"
        self.received[id] = event.seq
        return ChatMessage(id, "user", event.seq, _content_parts(content), rewritten=hook == "replaced")

    def _begin_answer(self, event: ev.Event) -> None:
        for message in self.queued.values():
            message.seq = event.seq  # A rewind goes by when a message was delivered.
        answer = ChatMessage(f"outlast-{event.seq}", "assistant", event.seq, began=event.ts)
        self.messages += [*self.queued.values(), answer]
        self.queued = {}
        self._set_status("running")

    def _reply(self, parts: Iterable[Text | Call | Opaque], by_label: bool = False) -> None:
        message, made = self.messages[-1], []
        for part in parts:
            if isinstance(part, Call):
                made.append(_tool_part(part.id, part.name, part.arguments))
                self._calls[part.label if by_label else part.id] = message, made[-1]
            else:
                made += [{"type": kind, "text": text, "state": "done"} for kind, text in _texts(part) if text.strip()]
        message.parts += [{"type": "step-start"}, *made] if made else []

    def _import(self, event: ev.Imported) -> None:
        imported = event.message
        if isinstance(imported, UserMessage):
            self.messages.append(self._user_message(event, imported.content, None))
        elif isinstance(imported, AssistantMessage):
            if not self.messages or self.messages[-1].role == "user":
                self._begin_answer(event)
            self._reply(imported.parts, by_label=True)
        else:
            self._operation(ev.CallResult(imported.label, imported.name, imported.content, imported.is_error))

    @property
    def shown(self) -> list[ChatMessage]:
        return [*self.messages, *self.queued.values()]

    def original_id(self, id: str) -> str:
        return self._originals.get(id, id)

    def answer_to(self, id: str) -> ChatMessage | None:
        """The assistant's message that has this id, or that follows the user's message with it."""
        found, id = None, self.original_id(id)
        for message in reversed(self.messages):
            found = message if message.role == "assistant" else found
            if message.id == id:
                return found
        return None

    # Calls, approvals and questions

    def _operation(self, event: ev.Proposed | ev.CallWaiting | ev.CallEdited | ev.CallResult) -> None:
        if not self.messages:  # A guard's scope has calls, but no conversation.
            return
        if isinstance(event, ev.Proposed):
            if event.kind == "question":
                asked = _question_part(event.call, event.arguments["question"], event.arguments["schema"])
                self._requests[event.call] = self._append(asked)
            return
        asks = isinstance(event, ev.CallWaiting) and event.kind in ("approval", "repeat")
        if asks and event.call not in self._calls:  # A step shows only once it needs a person.
            step = self._history.calls[event.call]
            self._append(_tool_part(step.id, step.tool, step.arguments))
        if event.call not in self._calls:
            return
        message, part = self._calls[event.call]
        if isinstance(event, ev.CallResult):
            _finish(part, event)
            message.parts += [shown for shown in _content_parts(event.content) if shown["type"] == "file"]
            return
        if event.arguments is not None:
            part["input"] = event.arguments
        if asks and isinstance(event, ev.CallWaiting):
            self._requests[event.question or event.call] = _ask(part, event.question or event.call, event.detail)

    def _append(self, part: ChatPart, message: ChatMessage | None = None) -> ChatPart:
        """A request from inside a call gets a new step: the SDK sends no approval while a call of its step is open."""
        message = message or self.messages[-1]
        last_id = message.parts[-1].get("toolCallId") if message.parts else None
        follows_its_like = last_id in self._nested and message.parts[-1]["state"] not in FINAL_STATES
        message.parts += [part] if follows_its_like else [{"type": "step-start"}, part]
        self._nested.add(part["toolCallId"])
        self._calls[part["toolCallId"]] = message, part
        return part

    def _apply_answer(self, id: str) -> None:
        if id not in self._answers or (part := self._requests.pop(id, None)) is None:
            return
        answer = self._answers[id]
        if isinstance(answer, ev.Answered):
            part.update(state="output-available", output=answer.value, providerExecuted=True)
            return
        # The state `approval-responded` is skipped, since a client that sends by itself would send it for ever.
        part["approval"] = {"id": id, "approved": answer.approved} | (
            {"reason": answer.reason} if answer.reason else {}
        )
        part["state"] = "input-available" if answer.approved else "output-denied"
        if answer.approved and part["toolCallId"].startswith(RELAYED):
            part.update(state="output-available", output="Approved.")

    def relay(self, items: Iterable[PendingItem]) -> None:
        """Show what the sub-agents ask now. It is in their journals, and only its answer comes to this one."""
        asked = {item.pending.id: item for item in items if item.pending.kind in ("approval", "question")}
        for id, (each, operation, wait, *_) in asked.items():
            if each.kind == "question":
                part = _question_part(RELAYED + id, each.message, each.schema)
                at = operation.asked_at if operation else None
            else:
                part = _ask(_tool_part(RELAYED + id, each.tool, each.arguments), id, each.message)
                at = wait.ts if wait else None
            self.keep_relayed(part, self._newest_answer_at(at) if at else None)
        for id in [id for id, part in self._requests.items() if part["toolCallId"].startswith(RELAYED)]:
            if id not in asked:
                _fail(self._requests.pop(id), "This was withdrawn, or has expired.")

    def _newest_answer_at(self, time: datetime) -> ChatMessage | None:
        """A request stays under this message, however many follow."""
        return next((message for message in reversed(self.messages) if message.began and message.began <= time), None)

    def keep_relayed(self, part: ChatPart, message: ChatMessage | None = None) -> None:
        if self.messages and part["toolCallId"] not in self._calls:
            id = part["toolCallId"].removeprefix(RELAYED)
            self._requests[id] = self._append(part, message)
            self._apply_answer(id)


def seq_in(message_id: str) -> int:
    """The `seq` that a message is named after. 0 if it has a client's name, which could be anywhere."""
    named = re.fullmatch(r"outlast-(\d{1,18})(-user)?", message_id)
    return int(named[1]) if named else 0


def _tool_part(id: str, tool: str, arguments: dict[str, Any]) -> ChatPart:
    """`providerExecuted` tells the client not to run the tool itself."""
    part = {"type": f"tool-{tool}", "toolCallId": id, "state": "input-available", "input": arguments}
    return part | {"providerExecuted": True}


def _question_part(id: str, question: str, schema: Any) -> ChatPart:
    asked = {"question": question, "schema": schema}
    return {"type": QUESTION, "toolCallId": id, "state": "input-available", "input": asked}


def _ask(part: ChatPart, id: str, reason: str | None) -> ChatPart:
    part.update(state="approval-requested", approval={"id": id} | ({"requestReason": reason} if reason else {}))
    return part


def _finish(part: ChatPart, result: ev.CallResult) -> None:
    if part["state"] in FINAL_STATES:
        return
    text = text_of(result.content)
    if result.is_error or result.synthetic:
        _fail(part, text)
    else:
        part.update(state="output-available", output=_output(text), providerExecuted=True)


def _output(text: str) -> Any:
    """A tool's dict or list is recorded as JSON text, and a component expects the object."""
    try:
        return msgspec.json.decode(text) if text.startswith(("{", "[")) else text
    except (msgspec.DecodeError, RecursionError):
        return text


def _fail(part: ChatPart, text: str) -> None:
    part.update(state="output-error", errorText=text, providerExecuted=True)
    if not part.get("approval", {}).get("approved"):
        part.pop("approval", None)


def _content_parts(content: Content) -> list[ChatPart]:
    return [
        {"type": "file", "mediaType": part.media_type, "url": part} | ({"filename": part.name} if part.name else {})
        if isinstance(part, Attachment)
        else {"type": "text", "text": part.text}
        for part in ((Text(content),) if isinstance(content, str) else content)
    ]


def _gist(parts: list[ChatPart]) -> tuple[str, list[Attachment]]:
    """What a message says, however its text is split and whether or not its files are loaded."""
    text = "\n\n".join(part["text"] for part in parts if part["type"] == "text")
    return text, [as_reference(part["url"]) for part in parts if part["type"] == "file"]


def _texts(part: Text | Opaque) -> Iterator[tuple[str, str]]:
    """The reasoning and the text in a part of a reply, each with the SDK's name for its kind."""
    if isinstance(part, Opaque):
        yield "reasoning", "\n\n".join(_reasoning(part.data))
    else:
        answer = answer_text([Text(part.text)])
        yield "reasoning", part.text.removesuffix(answer).strip().removeprefix("<think>").removesuffix("</think>")
        yield "text", answer


def _reasoning(block: dict[str, Any]) -> list[str]:
    """The readable reasoning in a provider's block. Signatures and encrypted reasoning stay on the server."""
    if block.get("type") == "reasoning":  # OpenAI Responses.
        texts = [piece.get("text") for piece in block.get("summary") or block.get("content") or ()]
    elif details := block.get("reasoning_details"):  # Chat completions through a router.
        texts = [piece.get("text") or piece.get("summary") for piece in details]
    elif block.get("thought"):  # Gemini.
        texts = [block.get("text")]
    else:  # Anthropic, and chat completions.
        texts = [block.get("thinking") or block.get("reasoning_content") or block.get("reasoning")]
    return [text for text in texts if isinstance(text, str)]
