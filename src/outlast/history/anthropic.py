"""The rules of Anthropic's Messages API. A piece is a content block."""

from typing import Any

from outlast.history.blocks import block_type
from outlast.history.draft import MADE_UP, NEW, Piece, RepairDraft, Role, malformed, objects, role_of, string
from outlast.history.values import Json, as_arguments, blocks_of, shown, text_in, without

ROLES: dict[str, Role] = {"user": "user", "assistant": "model", "system": "system"}
THINKING = ("thinking", "redacted_thinking")
SERVER_CALLS = ("server_tool_use", "mcp_tool_use")
MAX_MESSAGES = 100_000


class Anthropic(RepairDraft):
    format = "anthropic"
    prefix = "a"
    unanswered_rule = "a-answered"
    orphan_rule = "a-orphan"
    id_rule = "a-id-unique"
    ids_legal_rule = "a-id-charset"
    results_first_rule = "a-results-first"
    result_role = "user"

    def read(self, index: int, message: Json) -> None:
        role, content = role_of(index, message.get("role"), ROLES), message.get("content")
        if message.get("tool_calls"):
            raise malformed(index, None, "has 'tool_calls', which belong to the format openai-chat")
        if "tool_calls" in message:
            message = self.messages[index] = self.without_empty_calls(Piece(index, None, index, role, message))
        if index == MAX_MESSAGES:
            self.warn("a-count", Piece(index, None, index, role, message), f"The API takes {index:,} messages at most.")
        if isinstance(content, str):
            self._read_block(Piece(index, None, index, role, self.text(content, role)))
        elif not content and message.get("parts"):
            raise malformed(index, None, "has 'parts' in place of 'content'")
        elif content == [] or (content is None and "content" in message):
            self.error("a-blank", Piece(index, None, index, role, message), "The message is empty.", "Removed it.")
        else:
            for part, block in objects(index, message, "content"):
                self._read_block(Piece(index, part, index, role, block))

    def _read_block(self, piece: Piece) -> None:
        block = piece.data
        kind = block_type(self, piece, block)
        if kind == "text":
            if not string(piece, block, "text").strip():
                if not self._separates_thinking(piece):
                    return self.error("a-blank", piece, "The text is blank.", "Removed it.")
                piece.data = {**block, "text": "[blank]"}
                self.error("a-blank", piece, "The text is blank.", "Filled it, to keep two thinking blocks apart.")
            if piece.role == "user" and block.get("citations"):
                self.warn("a-version", piece, "Newer API versions refuse citations on a user's text.")
        elif kind == "tool_use":
            if piece.role != "model":
                raise malformed(piece.index, piece.part, "is a tool call outside an assistant message")
            piece.kind, piece.id = "call", string(piece, block, "id")
            if not string(piece, block, "name"):
                piece.data = {**block, "name": "unnamed"}
                self.error("a-shape", piece, "The call has no name.", "Named it 'unnamed'.")
            if not isinstance(block.get("input"), dict):
                piece.data = {**piece.data, "input": as_arguments(block.get("input"))}
                self.error("a-input", piece, "The call's input is not an object.", "Made it an object.")
        elif kind == "tool_result":
            piece.kind, piece.id = "result", string(piece, block, "tool_use_id")
            self._read_result(piece)
        elif kind == "thinking" and not block.get("signature"):
            return self.error("a-think-verbatim", piece, "The thinking has lost its signature.", "Removed it.")
        elif kind == "compaction" and self.pieces:
            self.warn("a-compaction", piece, "An on-demand compaction block must come first.")
        elif kind == "document" and piece.role == "model":
            self.warn("a-version", piece, "Newer API versions refuse a document from the assistant.")
        elif kind in SERVER_CALLS or kind.endswith("_tool_result"):
            piece.id = string(piece, block, "id" if kind in SERVER_CALLS else "tool_use_id")
        self.pieces.append(piece)

    def _separates_thinking(self, piece: Piece) -> bool:
        if not piece.part:
            return False
        around = self.messages[piece.index]["content"][piece.part - 1 : piece.part + 2 : 2]
        return len(around) == 2 and all(block.get("type") in THINKING for block in around)

    def _read_result(self, piece: Piece) -> None:
        content = piece.data.get("content")
        if content is not None and not isinstance(content, str):
            if (blocks := blocks_of(content)) is not content:
                self.error("a-shape", piece, "The result is neither text nor blocks.", "Wrote it as JSON text.")
            kept = [block for block in blocks if block["type"] != "text" or string(piece, block, "text").strip()]
            if len(kept) < len(blocks):
                self.error("a-blank", piece, "The result has a blank text block.", "Removed that block.")
            if kept != content:
                piece.data, content = {**piece.data, "content": kept}, kept
        if not piece.data.get("is_error"):
            return
        if piece.data.get("status"):
            piece.data = without(piece.data, "status")
            self.error("a-running", piece, "A result has both 'status' and 'is_error'.", "Removed 'status'.")
        if not text_in(content).strip():
            piece.data = {**piece.data, "content": "The tool failed and gave no message."}
            self.error("a-error-result", piece, "The error result is empty.", "Added a line that the tool failed.")
        elif media := [block for block in blocks_of(content) if block["type"] != "text"]:
            piece.data = {**piece.data, "content": text_in(content)}
            kept = [block for block in media if block["type"] in ("image", "document")]
            piece.spill = [Piece(piece.index, piece.part, NEW, "user", block) for block in kept]
            self.error("a-error-result", piece, "The error result holds more than text.", "Moved its files after it.")

    def finish(self) -> None:
        self._place_system()
        self._close_server_calls()
        runs = self.runs()
        for run in runs:
            if run[0].role == "model" and run[-1].data["type"] in THINKING:
                self.error("a-think-last", run[-1], "The reply ends in thinking.", "Added a note that it was cut off.")
                run.append(self.note(run[-1], "[The reply was cut off.]", "model"))
        self.pieces = [piece for run in runs for piece in run]
        if runs and (last := runs[-1][-1]).role == "model":
            self.warn("a-prefill", last, "Newer models refuse a history that ends with the assistant.")
            if last.data["type"] == "text" and (text := last.data["text"].rstrip()) != last.data["text"]:
                last.data = {**last.data, "text": text}
                self.error("a-prefill", last, "The final assistant text ends in whitespace.", "Trimmed it.")
        elif runs and any(piece.data["type"] in THINKING for piece in self.pieces):
            start = None
            for run in runs:
                if run[0].role == "model":
                    start = start or run[0]
                elif run[0].role == "user" and run[0].kind != "result":
                    start = None
            if start and start.data["type"] not in THINKING:
                self.warn("a-think-first", start, "With manual thinking, the open tool turn must start with thinking.")

    def _place_system(self) -> None:
        if not any(piece.role == "system" for piece in self.pieces):
            return
        runs = self.runs()
        for number, run in enumerate(runs):
            if run[0].role != "system":
                continue
            after_user = number > 0 and runs[number - 1][0].role == "user"
            if after_user and (run is runs[-1] or runs[number + 1][0].role == "model"):
                self.warn("a-system", run[0], "Only some models take a system message inside the history.")
                continue
            problem = "A system message must follow the user, and be last or precede the assistant."
            self.error("a-system", run[0], problem, "Turned it into marked user text.")
            run[:] = [self.note(piece, f"[System]\n{text_in([piece.data])}") for piece in run]
        self.pieces = [piece for run in runs for piece in run]

    def _close_server_calls(self) -> None:
        """Only client results may come between a server tool's call and the reply that starts with its result."""
        running: dict[str, Piece] = {}
        waited = False
        for piece in self.pieces:
            if not running and not (piece.id and piece.kind == "other"):
                continue
            is_call = piece.data["type"] in SERVER_CALLS
            if piece.id and piece.kind == "other" and not is_call:
                if not running.pop(piece.id, None):
                    problem = f"The server tool's result for {shown(piece.id)} answers no open call."
                    self.error("a-orphan", piece, problem, "Replaced it by a note.")
                    piece.data = self.text(f"[The result of the server tool {shown(piece.id)} is left out.]", "model")
                waited = False
                continue
            if piece.kind == "result":
                waited = True
            elif waited or piece.role == "user" or (is_call and piece.id in running):
                for call in running.values():
                    problem = f"The history goes on while the server tool {shown(call.id)} has no result."
                    self.error("a-server-open", call, problem, "Replaced the call by a note that it may have run.")
                    call.data = self.text(f"[The server tool {shown(call.data.get('name'))} may have run.]", "model")
                running, waited = {}, False
            if is_call and piece.id:
                running[piece.id] = piece

    def write(self) -> list[Json]:
        return self.write_blocks("content", "assistant")

    def made_up(self, call: Piece) -> Json:
        return {"type": "tool_result", "tool_use_id": call.id, "content": MADE_UP, "is_error": True}

    def content(self, result: Piece) -> Any:
        return result.data.get("content")

    def rename(self, piece: Piece, new_id: str) -> None:
        piece.id, piece.data = new_id, {**piece.data, "id" if piece.kind == "call" else "tool_use_id": new_id}

    def text(self, text: str, role: Role) -> Json:
        return {"type": "text", "text": text}
