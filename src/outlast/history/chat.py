"""The rules of Chat Completions. A piece is a message, or one of the calls of the message before it."""

from typing import Any

from outlast.history.blocks import check_blocks
from outlast.history.draft import MADE_UP, NEW, Piece, RepairDraft, Role, malformed, objects, role_of, string
from outlast.history.values import (
    Json,
    as_arguments,
    as_text,
    blocks_of,
    is_legal,
    legal,
    parsed_object,
    shown,
    text_in,
    without,
)

ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "model",
    "tool": "tool",
    "function": "user",
}
SUBSTANCE = ("content", "tool_calls", "refusal", "audio", "function_call")
REASONING = ("reasoning", "reasoning_content", "reasoning_details")


class Chat(RepairDraft):
    format = "openai-chat"
    prefix = "c"
    unanswered_rule = "c-answered"
    orphan_rule = "c-orphan"
    id_rule = "c-shape"
    result_role = "tool"
    replies_merge = False

    def read(self, index: int, message: Json) -> None:
        piece = Piece(index, None, index, role_of(index, message.get("role"), ROLES), message)
        content, calls = message.get("content"), message.get("tool_calls")
        if calls and piece.role != "model":
            raise malformed(index, None, "has 'tool_calls' but is not from the assistant")
        if not content and message.get("parts"):
            raise malformed(index, None, "has 'parts' in place of 'content'")
        if piece.role == "tool":
            self._read_result(piece)
        elif not isinstance(content, str):
            if content is not None or message["role"] not in ("assistant", "function"):
                check_blocks(self, piece)
            if content == [] and piece.role != "model":
                return self.error("c-empty", piece, "The message is empty.", "Removed it.")
        if piece.role == "model":
            if not any(map(message.get, SUBSTANCE)):
                problem = "The assistant message has neither content nor calls."
                if not any(map(message.get, REASONING)):
                    return self.error("c-empty", piece, problem, "Removed it.")
                piece.data = {**message, "content": "[The reply was cut off.]"}
                self.error("c-empty", piece, problem, "Added a note that it was cut off.")
            if calls and index and message == self.messages[index - 1]:
                return self.error("c-answered", piece, "A message with calls is there twice.", "Removed the copy.")
        elif piece.role == "system" and self.pieces and self.pieces[-1].role != "system":
            self.warn("c-template", piece, "Some models take a system message only at the start.")
        self._read_fields(piece)
        self.pieces.append(piece)
        if calls:
            for part, call in objects(index, message, "tool_calls"):
                self._read_call(Piece(index, part, index, "model", call, "call"))

    def _read_fields(self, piece: Piece) -> None:
        """Remove the empty values that OpenAI refuses where it takes an absent field."""
        if piece.data.get("name") == "" and piece.data["role"] != "function":
            piece.data = without(piece.data, "name")
            self.error("c-shape", piece, "The message has an empty 'name'.", "Removed that field.")
        if "prefix" in piece.data:  # Only Mistral has this field. Its SDK writes empty lists, and its API takes them.
            if [] in (piece.data.get("content"), piece.data.get("tool_calls")):
                self.warn("c-shape", piece, "Mistral takes an empty 'content' or 'tool_calls', but OpenAI does not.")
            return
        piece.data = self.without_empty_calls(piece)
        if piece.data.get("content") == []:
            piece.data = {**piece.data, "content": None}
            self.error("c-shape", piece, "The message has an empty list as its 'content'.", "Set it to null.")

    def _read_call(self, piece: Piece) -> None:
        piece.id = string(piece, piece.data, "id")
        self.pieces.append(piece)
        if len(piece.id) > 40:
            self.warn("c-id-length", piece, "OpenAI refuses an id of more than 40 characters.")
        function = piece.data.get("function")
        if function is None and isinstance(piece.data.get("custom"), dict):
            return
        if not isinstance(function, dict):
            raise malformed(piece.index, piece.part, "is a tool call without a 'function' object")
        function = with_legal_name(self, "c-shape", piece, function)
        if parsed_object(function.get("arguments")) is None:
            function = {**function, "arguments": as_text(as_arguments(function.get("arguments")))}
            self.error("c-args-json", piece, "The call's arguments are no JSON object.", "Wrote them as one.")
        if function is not piece.data["function"]:
            piece.data = {**piece.data, "function": function}

    def _read_result(self, piece: Piece) -> None:
        piece.kind, piece.id = "result", string(piece, piece.data, "tool_call_id")
        content = piece.data.get("content")
        if isinstance(content, str):
            return
        media = [block for block in blocks_of(content) if block["type"] != "text"]
        if media or not content or blocks_of(content) is not content:
            piece.data = {**piece.data, "content": text_in(content)}
            if files := [block for block in media if block["type"] in ("image_url", "file", "input_audio")]:
                piece.spill = [Piece(piece.index, None, NEW, "user", {"role": "user", "content": files})]
            change = "Moved its files into a user message." if files else "Wrote it as text."
            self.error("c-shape", piece, "The result is not text.", change)

    def finish(self) -> None:
        """Only some hosts want reasoning back. If some calls come with it, warn of those that do not."""
        firsts = [piece for piece in self.pieces if piece.kind == "call" and piece.part == 0]
        for rule, field, holders in (
            ("deepseek-reasoning", "reasoning_content", [self.messages[piece.index] for piece in firsts]),
            ("compat-signature", "extra_content", [piece.data for piece in firsts]),
        ):
            if any(holder.get(field) for holder in holders):
                for piece, holder in zip(firsts, holders, strict=True):
                    if holder.get(field) is None:
                        self.warn(rule, piece, f"Other calls come with '{field}', and this one does not.")

    def write(self) -> list[Json]:
        groups: list[tuple[Json, list[Json]]] = []
        for piece in self.pieces:
            if piece.kind == "call":
                groups[-1][1].append(piece.data)
            else:
                groups.append((piece.data, []))
        return [
            {**message, "tool_calls": calls} if calls and calls != message["tool_calls"] else message
            for message, calls in groups
        ]

    def made_up(self, call: Piece) -> Json:
        return {"role": "tool", "tool_call_id": call.id, "content": MADE_UP}

    def content(self, result: Piece) -> Any:
        return result.data["content"]

    def rename(self, piece: Piece, new_id: str) -> None:
        piece.id, piece.data = new_id, {**piece.data, "id" if piece.kind == "call" else "tool_call_id": new_id}

    def text(self, text: str, role: Role) -> Json:
        return {"role": "assistant" if role == "model" else role, "content": text}


def with_legal_name(draft: RepairDraft, rule: str, call: Piece, function: Json) -> Json:
    name = string(call, function, "name")
    if len(name) <= 64 and is_legal(name):
        return function
    draft.error(rule, call, f"{shown(name)} is not a legal name.", f"Named it {legal(name, 64)!r}.")
    return {**function, "name": legal(name, 64)}
