"""The rules of OpenAI's Responses API. A piece is an input item."""

import re
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from outlast.history.blocks import check_blocks
from outlast.history.chat import with_legal_name
from outlast.history.draft import MADE_UP, Piece, RepairDraft, Role, malformed, role_of, string
from outlast.history.values import Json, as_arguments, as_text, blocks_of, is_legal, shown, without

ROLES: dict[str, Role] = {"system": "system", "developer": "system", "user": "user", "assistant": "model"}
# The calls that the client answers, each with the type of output that can say in words what became of it.
CALLS = {
    "function_call": "function_call_output",
    "custom_tool_call": "custom_tool_call_output",
    "tool_search_call": "function_call_output",
    "apply_patch_call": None,
    "computer_call": None,
    "local_shell_call": None,
    "shell_call": None,
}
OUTPUTS = {f"{call}_output" for call in CALLS} | {"tool_search_output"}
# The items that need no rule: the provider's own tool calls, and those that steer it.
_OTHER_ITEM = re.compile(
    r"(?!tool_call$|tool_output$)\w+_(call|output)|(mcp|compaction|reasoning)\w*"
    r"|additional_tools|program|configuration_update|current_time_reminder"
)


class Responses(RepairDraft):
    format = "openai-responses"
    prefix = "r"
    unanswered_rule = "r-answered"
    orphan_rule = "r-orphan"
    id_rule = "r-call-id"
    result_role = "tool"
    results_anywhere = True

    def __init__(self, messages: Sequence[Any]) -> None:
        super().__init__(messages)
        self.items: dict[str, Json] = {}
        self.call_ids: set[str] = set()
        self.refers_to_calls = False
        self.unknown_items = 0

    def read(self, index: int, message: Json) -> None:
        piece = Piece(index, None, index, "model", message)
        kind, item_id = string(piece, message, "type"), string(piece, message, "id")
        if kind in CALLS and message.get("execution") != "server":
            self._read_call(piece)
        elif kind in OUTPUTS and message.get("execution") != "server":
            self._read_output(piece)
        elif kind == "item_reference" or (len(message) == 1 and "_" in item_id):  # OpenAI's ids look like `msg_1`.
            self.refers_to_calls |= not item_id.startswith(("msg", "rs"))
            return self.pieces.append(piece)
        elif kind in ("", "message"):
            self._read_message(piece)
        elif not _OTHER_ITEM.fullmatch(kind):
            self._read_unknown(piece)
        elif "role" in message:
            piece.role = role_of(index, message["role"], ROLES)
        elif kind in ("compaction", "mcp_approval_response"):
            piece.role = "user"
        elif kind == "reasoning" and not message.get("encrypted_content"):
            self.warn("r-stateless", piece, "With 'store' off, reasoning needs its 'encrypted_content'.")
        if not item_id or self._admits_id(piece, item_id):
            self.pieces.append(piece)

    def _read_message(self, piece: Piece) -> None:
        piece.role = role_of(piece.index, piece.data.get("role"), ROLES)
        if piece.data.get("tool_calls"):
            raise malformed(piece.index, None, "has 'tool_calls', which belong to the format openai-chat")
        piece.data = self.without_empty_calls(piece)
        if not isinstance(piece.data.get("content"), str):
            check_blocks(self, piece)
            self._retype_text(piece, "content")
            if not piece.data["content"] and not piece.data.get("id"):
                self.warn("r-empty", piece, "The message is empty.")

    def _retype_text(self, piece: Piece, key: str) -> None:
        """The model's text blocks are `output_text`, and all others are `input_text`."""
        right = "output_text" if piece.role == "model" else "input_text"
        wrong = {"text", "input_text", "output_text"} - {right}
        if any(block["type"] in wrong for block in piece.data[key]):
            blocks = [{**block, "type": right} if block["type"] in wrong else block for block in piece.data[key]]
            piece.data = {**piece.data, key: blocks}
            self.error("r-shape", piece, f"Text in this item must have the type {right!r}.", "Gave it that type.")

    def _read_unknown(self, piece: Piece) -> None:
        """One unknown item may be new. A list of nothing else is some framework's own format."""
        kind = shown(piece.data["type"])
        self.unknown_items += 1
        if self.unknown_items == len(self.messages):
            raise malformed(piece.index, None, f"has the unknown type {kind}, and no item has a known one")
        if "role" in piece.data:
            piece.role = role_of(piece.index, piece.data["role"], ROLES)
        self.warn("r-unknown", piece, f"Items of the type {kind} are unknown, and are not checked.")

    def _read_call(self, piece: Piece) -> None:
        item = piece.data
        piece.kind, piece.id = "call", string(piece, item, "call_id")
        self.call_ids.add(piece.id)
        if len(piece.id) > 64:
            self.warn("r-call-id", piece, "OpenAI refuses a 'call_id' of more than 64 characters.")
        if item["type"] != "function_call":
            return
        piece.data = with_legal_name(self, "r-shape", piece, item)
        if not isinstance(item.get("arguments"), str):
            piece.data = {**piece.data, "arguments": as_text(as_arguments(item.get("arguments")))}
            self.error("r-shape", piece, "The call's arguments are not text.", "Wrote them as a JSON object.")

    def _read_output(self, piece: Piece) -> None:
        item, output = piece.data, piece.data.get("output")
        piece.role, piece.id = "tool", string(piece, item, "call_id") or string(piece, item, "id")
        if piece.id in self.call_ids or not self.refers_to_calls:  # Otherwise the provider may hold its call.
            piece.kind = "result"
        is_content = isinstance(output, str) or blocks_of(output) is output
        if item["type"] == "function_call_output" and not is_content:
            piece.data = {**item, "output": "" if output is None else as_text(output)}
            self.error("r-shape", piece, "The output is neither text nor blocks.", "Wrote it as text.")
        elif item["type"] == "function_call_output" and isinstance(output, list):
            self._retype_text(piece, "output")

    def _admits_id(self, piece: Piece, item_id: str) -> bool:
        """Repair an item's own id. Return False if the whole item must be removed."""
        first, kind = self.items.get(item_id), piece.data.get("type")
        if first is not None:
            problem = f"Two items have the id {shown(item_id)}."
        elif not is_legal(item_id) or (kind == "function_call" and not item_id.startswith("fc")):
            problem = f"{shown(item_id)} is not a legal id for this item."
        else:
            self.items[item_id] = piece.data
            return True
        if first == piece.data or kind == "reasoning":
            self.error("r-item-id", piece, problem, "Removed the item.")
            return False
        piece.data = without(piece.data, "id")
        self.error("r-item-id", piece, problem, "Removed the id.")
        return True

    def finish(self) -> None:
        if not any(piece.data.get("type") == "reasoning" for piece in self.pieces):
            return
        runs = self.runs()
        for run in runs:
            while run and run[-1].data.get("type") == "reasoning":
                self.error("r-reason-next", run.pop(), "The reasoning has lost the item after it.", "Removed it.")
            if run and run[0].role == "model" and run[0].data.get("id") and run[0].data.get("type") != "reasoning":
                self.warn("r-reason-before", run[0], "An item with an id needs the reasoning that came before it.")
            for piece, after in pairwise(run):
                if piece.data.get("type") == "reasoning" and piece.data.get("id") and not after.data.get("id"):
                    self.warn("r-reason-next", piece, "The item after the reasoning has lost its id.")
        self.pieces = [piece for run in runs for piece in run]

    def write(self) -> list[Json]:
        return [piece.data for piece in self.pieces]

    def made_up(self, call: Piece) -> Json | None:
        kind = CALLS[call.data["type"]]
        return {"type": kind, "call_id": call.id, "output": MADE_UP} if kind else None

    def content(self, result: Piece) -> Any:
        return result.data.get("output", result.data.get("tools"))

    def rename(self, piece: Piece, new_id: str) -> None:
        piece.id, piece.data = new_id, {**piece.data, "call_id": new_id}

    def text(self, text: str, role: Role) -> Json:
        return {"role": "assistant" if role == "model" else role, "content": text}
