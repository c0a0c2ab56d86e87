"""The formats, and the order in which their rules run."""

from collections.abc import Sequence
from typing import Any, Literal

from outlast.errors import UsageError
from outlast.history.anthropic import Anthropic
from outlast.history.chat import Chat
from outlast.history.draft import NEW, Change, Draft, Piece
from outlast.history.gemini import Gemini
from outlast.history.pairing import Pairing
from outlast.history.responses import Responses
from outlast.history.values import shown

Format = Literal["anthropic", "openai-chat", "openai-responses", "gemini"]

DRAFTS: dict[str, type[Draft]] = {
    "anthropic": Anthropic,
    "openai-chat": Chat,
    "openai-responses": Responses,
    "gemini": Gemini,
}


def mend(messages: Sequence[Any], format: str) -> Draft:
    if not isinstance(format, str) or format not in DRAFTS:
        raise UsageError(f"The format must be one of {', '.join(DRAFTS)}, not {shown(format)}.")
    draft = DRAFTS[format](messages)
    for index, message in enumerate(draft.messages):
        draft.read(index, message)
    Pairing(draft).run()
    if draft.changes:
        _keep_ending(draft)
    draft.finish()
    return draft


def _keep_ending(draft: Draft) -> None:
    """A history that left the next word to the model still does, even if its last message was moved or removed."""
    last, index = draft.messages[-1], len(draft.messages) - 1
    if not draft.pieces or (draft.pieces[-1].role == "model" and last.get("role") in ("user", "tool")):
        draft.pieces.append(Piece(index, None, NEW, "user", draft.text("[Continue.]", "user")))
        draft.changes.append(Change(draft.changes[-1].rule, index, None, "Added a user message to end with."))
