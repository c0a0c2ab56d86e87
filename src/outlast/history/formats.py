"""The formats, and the order in which their rules run."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal

from outlast.errors import UsageError
from outlast.history.anthropic import Anthropic
from outlast.history.blocks import OWNERS
from outlast.history.chat import Chat
from outlast.history.draft import NEW, Change, Piece, RepairDraft
from outlast.history.gemini import Gemini
from outlast.history.pairing import Pairing
from outlast.history.responses import Responses
from outlast.history.values import Json, shown

Format = Literal["anthropic", "openai-chat", "openai-responses", "gemini"]
"""The provider API that a list of messages is written for."""

DRAFTS: dict[str, type[RepairDraft]] = {draft.format: draft for draft in (Anthropic, Chat, Responses, Gemini)}


def mend(messages: Sequence[Any], format: str) -> RepairDraft:
    if not isinstance(format, str) or format not in DRAFTS:
        raise UsageError(f"The format must be one of {', '.join(DRAFTS)}, not {shown(format)}.")
    draft = DRAFTS[format](messages)
    for index, message in enumerate(draft.messages):
        draft.read(index, message)
    Pairing(draft).run()
    _keep_ending(draft)
    draft.finish()
    _keep_ending(draft)
    return draft


def _keep_ending(draft: RepairDraft) -> None:
    """If the history ended with the user or a tool, keep it so: models refuse one that ends with their reply."""
    if not draft.changes:
        return
    last, index = draft.messages[-1], len(draft.messages) - 1
    if not draft.pieces or (draft.pieces[-1].role == "model" and last.get("role") in ("user", "tool")):
        draft.pieces.append(Piece(index, None, NEW, "user", draft.text("[Continue.]", "user")))
        draft.changes.append(Change(draft.changes[-1].rule, index, None, "Added a user message to end with."))


def guess_format(messages: Sequence[Any], has_system_field: bool = False) -> str | None:
    """The format that the content points to. None if it points to several, or to none and the choice would matter."""
    objects = [message for message in messages if isinstance(message, dict)]
    found = {sign for message in objects for sign in _signs(message)}
    if found:
        return found.pop() if len(found) == 1 else None
    if has_system_field:
        return "anthropic"
    if any(message.get("role") in ("system", "developer") for message in objects[:1]):
        return "openai-chat"
    chat = mend(messages, "openai-chat")
    try:
        return None if chat.changes or mend(messages, "anthropic").changes else "openai-chat"
    except UsageError:
        return "openai-chat"


def _signs(message: Json) -> Iterator[str]:
    if "parts" in message:
        yield "gemini"
    if message.get("tool_calls") is not None or message.get("role") in ("tool", "function"):
        yield "gemini" if "parts" in message else "openai-chat"
    # Anthropic's replies have the type `message` too, and some people store them whole.
    if message.get("type") and "stop_reason" not in message and ("role" not in message or message["type"] == "message"):
        yield "openai-responses"
    content = message.get("content")
    for block in content if isinstance(content, list) else ():
        if isinstance(block, dict) and (sign := OWNERS.get(str(block.get("type")))):
            yield sign
        elif isinstance(block, dict) and "signature" in block:
            yield "anthropic"
