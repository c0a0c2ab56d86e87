"""The chunks that bring a client's copy of one message up to date."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from outlast.server.chat.conversation import FINAL_STATES, ChatMessage, ChatPart

Chunk = dict[str, Any]


class ClientCopy:
    """What a client has of an assistant's message.

    It starts empty, except after an approval or an answer: the client then keeps its `parts` and adds to them.
    """

    def __init__(self, message: ChatMessage, parts: Sequence[ChatPart] = ()) -> None:
        self.message = message
        self._calls = {part["toolCallId"]: part for part in parts if "toolCallId" in part}
        self._already_has = Counter(part["type"] for part in parts if part.get("state") != "streaming")
        self._step: list[str | None] = []
        """The call id of each part in the client's last step. None stands for any other part."""
        for part in parts:
            self._step = [] if part["type"] == "step-start" else [*self._step, part.get("toolCallId")]
        self._has_step = bool(parts)
        self._is_cut_off = bool(parts) and parts[-1].get("state") == "streaming"
        self._draft = ""
        self._sent = self._texts = 0
        self._unfinished: list[ChatPart] = []

    @property
    def is_stale(self) -> bool:
        changed = any(self._calls[part["toolCallId"]] != part for part in self._unfinished)
        return changed or self._sent < len(self.message.parts)

    def start(self) -> Iterator[Chunk]:
        yield {"type": "start", "messageId": self.message.id}
        if self._is_cut_off:
            yield from self._reset_step()

    def update(self) -> Iterator[Chunk]:
        """Send the changes to its calls, and then its new parts."""
        for part in self._unfinished:
            yield from self._call(part)
        parts = self.message.parts
        for at in range(self._sent, len(parts)):
            yield from self._add(parts[at], begins_step=at > 0 and parts[at - 1]["type"] == "step-start")
        new_calls = [part for part in parts[self._sent :] if "toolCallId" in part]
        self._unfinished = [part for part in self._unfinished + new_calls if part["state"] not in FINAL_STATES]
        self._sent = len(parts)

    def show_draft(self, text: str) -> Iterator[Chunk]:
        """`text` is all that the model has written of its next reply. It may have started over."""
        if not text.startswith(self._draft):
            yield from self.drop_draft()
        if text and not self._draft:
            yield from self._begin_step()
            yield self._begin_text("text")
        if more := text[len(self._draft) :]:
            yield {"type": "text-delta", "id": str(self._texts), "delta": more}
        self._draft = text

    def drop_draft(self) -> Iterator[Chunk]:
        if self._draft:
            yield from self._reset_step()

    def _reset_step(self) -> Iterator[Chunk]:
        self._draft, self._step = "", []
        yield {"type": "reset-step"}

    def _begin_step(self) -> Iterator[Chunk]:
        if self._step:
            yield {"type": "finish-step"}
        if self._step or not self._has_step:
            yield {"type": "start-step"}
        self._step, self._has_step = [], True

    def _begin_text(self, kind: str) -> Chunk:
        self._texts += 1
        self._step.append(None)
        return {"type": f"{kind}-start", "id": str(self._texts)}

    def _add(self, part: ChatPart, begins_step: bool) -> Iterator[Chunk]:
        kind = part["type"]
        if part.get("toolCallId") in self._calls:
            yield from self._call(part)
            return
        if kind == "step-start" or ("toolCallId" not in part and self._already_has[kind] > 0):
            self._already_has[kind] -= 1
            return
        if not (kind == "text" and part["text"].startswith(self._draft)):
            yield from self.drop_draft()
        if begins_step and not self._draft:
            yield from self._begin_step()
        if kind in ("text", "reasoning"):
            if not self._draft:
                yield self._begin_text(kind)
            if more := part["text"][len(self._draft) :]:
                yield {"type": f"{kind}-delta", "id": str(self._texts), "delta": more}
            yield {"type": f"{kind}-end", "id": str(self._texts)}
            self._draft = ""
        else:
            self._step.append(part.get("toolCallId"))
            yield from [part] if kind == "file" else self._call(part)

    def _call(self, want: ChatPart) -> Iterator[Chunk]:
        id, state = want["toolCallId"], want["state"]
        have, self._calls[id] = self._calls.get(id), dict(want)
        if have == want:
            return
        call = {"toolCallId": id, "providerExecuted": want.get("providerExecuted", False)}
        given = {**call, "type": "tool-input-available", "toolName": want["type"][5:], "input": want["input"]}
        # The client looks for a call's input only in its last step, and would add an earlier call a second time.
        if id in self._step and (have is None or have.get("input") != want["input"]):
            yield given
        approval, known = want.get("approval"), (have or {}).get("approval") or {}
        if approval and (state == "approval-requested" or approval["id"] != known.get("id")):
            reason = {"reason": approval["requestReason"]} if "requestReason" in approval else {}
            yield {"type": "tool-approval-request", "toolCallId": id, "approvalId": approval["id"], **reason}
        if approval and "approved" in approval:
            verdict = {name: approval[name] for name in ("approved", "reason") if name in approval}
            yield {"type": "tool-approval-response", "approvalId": approval["id"], **verdict}
        if state == "input-available" and id in self._step and (approval or (have or want).get("state") != state):
            yield given
        elif state == "output-available":
            yield {**call, "type": "tool-output-available", "output": want["output"]}
        elif state == "output-error":
            yield {**call, "type": "tool-output-error", "errorText": want["errorText"]}
        elif state == "output-denied":
            yield {"type": "tool-output-denied", "toolCallId": id}
