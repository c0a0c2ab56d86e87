"""The rules of Gemini's generateContent. A piece is a part. Keys come in camelCase or snake_case."""

from itertools import groupby, takewhile
from operator import attrgetter
from typing import Any

from outlast.history.draft import MADE_UP, NEW, NO_START, Piece, RepairDraft, Role, malformed, objects, role_of, string
from outlast.history.values import Json, as_arguments, as_text, shown

ROLES: dict[str, Role] = {"user": "user", "model": "model", "function": "user", "tool": "user"}
CALL_KEYS = ("functionCall", "function_call")
RESULT_KEYS = ("functionResponse", "function_response")
_FUNCTION_KEYS = CALL_KEYS + RESULT_KEYS
# Besides `text`, these are the keys under which a part can hold its data.
_OBJECT_KEYS = (
    *_FUNCTION_KEYS,
    *("inlineData", "fileData", "executableCode", "codeExecutionResult", "toolCall", "toolResponse"),
    *("inline_data", "file_data", "executable_code", "code_execution_result", "tool_call", "tool_response"),
    *("audioTranscription", "audio_transcription"),
)
_SIGNATURE_KEYS = ("thoughtSignature", "thought_signature")
# Other formats tag each part with one of these. Gemini has no such field, and refuses a request that has one.
_TAGS = ("type", "kind", "part_kind")


class Gemini(RepairDraft):
    format = "gemini"
    prefix = "g"
    unanswered_rule = orphan_rule = id_rule = "g-count"
    result_role = "user"
    ids_required = False

    def read(self, index: int, message: Json) -> None:
        role = role_of(index, message.get("role") or "user", ROLES)
        parts = message.get("parts")
        if not parts:
            for key in message if parts is None else ("content", "text", "tool_calls"):
                if key != "role" and message.get(key):
                    raise malformed(index, None, f"has no 'parts', but has {shown(key)}")
        if parts == [] or (parts is None and message.get("role")):
            return self.error("g-empty", Piece(index, None, index, role, message), "The turn is empty.", "Removed it.")
        responded = False
        for number, part in objects(index, message, "parts"):
            piece = Piece(index, number, index, role, part)
            if not _has_data(piece):
                if not any(map(part.get, _SIGNATURE_KEYS)):
                    self.error("g-empty", piece, "The part is empty.", "Removed it.")
                    continue
                piece.data = {**part, "text": ""}
                self.error("g-empty", piece, "The part has only a signature.", "Gave it empty text.")
            if key := function_key(part):
                self._read_function(piece, key)
                responded = piece.kind == "result"
            elif responded and role == "user":
                problem = "Other content follows a function response in its turn."
                self.error("g-response-only", piece, problem, "Moved it into a turn of its own.")
            self.pieces.append(piece)

    def _read_function(self, piece: Piece, key: str) -> None:
        function = piece.data[key]
        piece.id, piece.name = string(piece, function, "id"), string(piece, function, "name")
        if key in CALL_KEYS:
            if piece.role != "model":
                raise malformed(piece.index, piece.part, "is a function call outside a model turn")
            piece.kind = "call"
            if not piece.name:
                self._name(piece, "unnamed")
                function = piece.data[key]
            if not isinstance(function.get("args"), dict | None):
                piece.data = {**piece.data, key: {**function, "args": as_arguments(function["args"])}}
                self.error("g-shape", piece, "The call's arguments are not an object.", "Made them an object.")
            return
        piece.kind, response = "result", function.get("response")
        # Beside `parts`, a `$ref` points at one of them.
        refers = not function.get("parts") and _has_ref(response)
        if refers or not isinstance(response, dict):
            piece.data = {**piece.data, key: {**function, "response": {"output": as_text(response)}}}
            problem = "The response has a '$ref' key." if refers else "The response is not an object."
            self.error("g-ref", piece, problem, "Wrote it as text under 'output'.")

    def _name(self, piece: Piece, name: str) -> None:
        key = function_key(piece.data)
        piece.name, piece.data = name, {**piece.data, key: {**piece.data[key], "name": name}}
        self.error("g-shape", piece, "The function has no name.", f"Named it {shown(name)}.")

    def finish(self) -> None:
        for piece in self.pieces:
            if piece.answer and not piece.answer.name:
                self._name(piece.answer, piece.name)
        if self.changes:
            self._separate_responses()
        opening = list(takewhile(lambda piece: piece.role == "model", self.pieces))
        if any(piece.kind == "call" for piece in opening):
            self.error("g-call-position", opening[0], "The history starts with a call.", "Put a user turn before it.")
            self.pieces.insert(0, self.note(opening[0], NO_START))
        if self.pieces and self.pieces[-1].role == "model":
            self.warn("g-last", self.pieces[-1], "Newer models refuse a history that ends with the model.")
        for role, backwards in groupby(reversed(self.pieces), attrgetter("role")):
            run = list(backwards)
            if role == "user" and run[0].kind != "result":  # Gemini checks signatures only in the current turn.
                break
            call = next((piece for piece in reversed(run) if piece.kind == "call"), None)
            if call and not any(map(call.data.get, _SIGNATURE_KEYS)):
                self.warn("g-signature", call, "Gemini 3 and later need the signature of a step's first call.")

    def _separate_responses(self) -> None:
        """Whatever follows a response in its turn moves into a new one."""
        responses_home = None
        for piece in self.pieces:
            if piece.kind == "result":
                responses_home = piece.home
            elif piece.home == responses_home and piece.role == "user":
                piece.home = NEW

    def write(self) -> list[Json]:
        return self.write_blocks("parts", "model")

    def made_up(self, call: Piece) -> Json:
        key = RESULT_KEYS[CALL_KEYS.index(function_key(call.data))]
        return {key: ({"id": call.id} if call.id else {}) | {"name": call.name, "response": {"error": MADE_UP}}}

    def content(self, result: Piece) -> Any:
        response = result.data[function_key(result.data)]["response"]
        if len(response) == 1 and isinstance(text := response.get("output", response.get("error")), str):
            return text
        return as_text(response)

    def rename(self, piece: Piece, new_id: str) -> None:
        key = function_key(piece.data)
        piece.id, piece.data = new_id, {**piece.data, key: {**piece.data[key], "id": new_id}}

    def text(self, text: str, role: Role) -> Json:
        return {"text": text}


def function_key(part: Json) -> str:
    """The key under which a part holds a call or a response, if it does."""
    for key in _FUNCTION_KEYS:
        if part.get(key) is not None:
            return key
    return ""


def _has_data(piece: Piece) -> bool:
    """Whether a part holds anything. Raises for an object that is no part of Gemini's at all."""
    part = piece.data
    for tag in _TAGS:
        if tag in part:
            raise malformed(piece.index, piece.part, f"has the field '{tag}', which no part of Gemini's has")
    if part.get("text") is not None:
        string(piece, part, "text")
        return True
    for key in _OBJECT_KEYS:
        if (value := part.get(key)) is not None:
            if not isinstance(value, dict):
                raise malformed(piece.index, piece.part, f"has a '{key}' that is not an object")
            return True
    for key, value in part.items():
        if value and key not in ("thought", *_SIGNATURE_KEYS):
            raise malformed(piece.index, piece.part, f"has {shown(key)}, but no text, file, call or response")
    return False


def _has_ref(value: Any) -> bool:
    if isinstance(value, dict):
        return "$ref" in value or any(map(_has_ref, value.values()))
    return isinstance(value, list) and any(map(_has_ref, value))
