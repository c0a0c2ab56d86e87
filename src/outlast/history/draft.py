"""A history while it is being repaired.

Each format takes its messages apart into one flat list of pieces, and runs its rules over that. A rule reports an
error and repairs it in one step, so `check` and `repair` are one pass and cannot disagree. The input never changes.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from itertools import groupby
from operator import attrgetter, is_
from typing import Any, ClassVar, Literal

import msgspec
from msgspec import Struct

from outlast.core.text import scrub
from outlast.errors import UsageError
from outlast.history.values import MAX_DEPTH, Json, shown, too_deep, without

MAX_MESSAGES = 1_000_000

MADE_UP = (
    "No result was recorded for this tool call, so its outcome is unknown: it may have run. "
    "Check whether it took effect before you repeat it."
)
NO_START = "[The start of this conversation is missing.]"

# Values of `Piece.home` for a piece that goes into a new message, not into one of the input.
NEW, NEW_RESULTS = -1, -2

Role = Literal["system", "user", "model", "tool"]


class Problem(Struct, frozen=True, gc=False):
    """Something in a history that a provider refuses (an error), or that only some refuse (a warning)."""

    rule: str
    """Its id, such as `a-answered`. `check` lists them all."""
    severity: Literal["error", "warning"]
    index: int
    """The message's place in the input, from 0."""
    part: int | None
    """The place in that message's `content`, `parts` or `tool_calls`, if the problem lies there."""
    message: str


class Change(Struct, frozen=True, gc=False):
    """What was done about the error of this rule at this place in the input."""

    rule: str
    index: int
    part: int | None
    message: str


class Piece(Struct, eq=False, gc=False):
    """A block, a call or a whole message, as the format has it. Pieces form no cycles."""

    index: int
    part: int | None
    home: int
    """The message that it will be written into."""
    role: Role
    data: Json
    kind: Literal["call", "result", "other"] = "other"
    id: str = ""
    name: str = ""
    answer: "Piece | None" = None
    """A call's result."""
    spill: "Sequence[Piece]" = ()
    """What a result may not hold, and so must follow the results."""


class RepairDraft(ABC):
    """One subclass for each format. The class attributes tell the pairing how that format differs."""

    format: ClassVar[str]
    prefix: ClassVar[str]
    unanswered_rule: ClassVar[str]
    orphan_rule: ClassVar[str]
    id_rule: ClassVar[str]
    result_role: ClassVar[Role]
    ids_required: ClassVar[bool] = True
    ids_legal_rule: ClassVar[str | None] = None
    results_first_rule: ClassVar[str | None] = None
    results_anywhere: ClassVar[bool] = False
    replies_merge: ClassVar[bool] = True

    def __init__(self, messages: Sequence[Any]) -> None:
        if not isinstance(messages, list | tuple):
            raise UsageError(f"A history is a list of messages, not {type(messages).__name__}.")
        if len(messages) > MAX_MESSAGES:
            raise UsageError(f"The history has {len(messages):,} messages. The limit is {MAX_MESSAGES:,}.")
        self.problems: list[Problem] = []
        self.changes: list[Change] = []
        self.pieces: list[Piece] = []
        self.messages = [self._admit(index, message) for index, message in enumerate(messages)]

    @abstractmethod
    def read(self, index: int, message: Json) -> None:
        """Add a message's pieces, and apply the rules that need no context."""

    @abstractmethod
    def finish(self) -> None:
        """Apply the rules that look at the paired history."""

    @abstractmethod
    def write(self) -> list[Json]:
        """Put the pieces together again."""

    @abstractmethod
    def made_up(self, call: Piece) -> Json | None:
        """A result that says `MADE_UP`, unless this kind of call takes no text."""

    @abstractmethod
    def content(self, result: Piece) -> Any:
        """What the tool returned."""

    @abstractmethod
    def rename(self, piece: Piece, new_id: str) -> None:
        """Give a call or a result another id."""

    @abstractmethod
    def text(self, text: str, role: Role) -> Json:
        """The data of a piece of plain text."""

    def note(self, at: Piece, text: str, role: Role = "user") -> Piece:
        return Piece(at.index, at.part, at.home if at.role == role else NEW, role, self.text(text, role))

    def error(self, rule: str, at: Piece, problem: str, change: str) -> None:
        self.problems.append(Problem(rule, "error", at.index, at.part, problem))
        self.changes.append(Change(rule, at.index, at.part, change))

    def warn(self, rule: str, at: Piece, problem: str) -> None:
        self.problems.append(Problem(rule, "warning", at.index, at.part, problem))

    def without_empty_calls(self, at: Piece) -> Json:
        """The message without an empty `tool_calls`, which SDKs and frameworks leave behind."""
        if at.data.get("tool_calls") is None or at.data["tool_calls"]:
            return at.data
        self.error(f"{self.prefix}-shape", at, "The message has an empty 'tool_calls'.", "Removed that field.")
        return without(at.data, "tool_calls")

    def runs(self) -> list[list[Piece]]:
        """The pieces, with neighbours of the same role grouped together."""
        return [list(run) for _, run in groupby(self.pieces, attrgetter("role"))]

    def write_blocks(self, key: str, model_role: str) -> list[Json]:
        """`write`, for the formats whose pieces are the blocks under a message's `key`."""
        written = []
        for (home, role), group in groupby(self.pieces, attrgetter("home", "role")):
            blocks = [piece.data for piece in group]
            message = self.messages[home] if home >= 0 else {"role": model_role if role == "model" else role, key: []}
            old = message[key]
            if isinstance(old, str):
                same = blocks == [self.text(old, role)]
            else:
                same = len(old) == len(blocks) and all(map(is_, old, blocks))
            written.append(message if same else {**message, key: blocks})
        return written

    def _admit(self, index: int, message: Any) -> Json:
        if not isinstance(message, dict):
            raise malformed(index, None, f"is {type(message).__name__}, not an object")
        try:
            try:
                encoded = msgspec.json.encode(message)
            except UnicodeEncodeError:
                message = scrub(message)
                encoded = msgspec.json.encode(message)
                at = Piece(index, None, index, "user", message)
                self.error(f"{self.prefix}-surrogate", at, "A string has a lone surrogate.", "Replaced it by U+FFFD.")
            # A message with few brackets cannot be too deep, and counting them is faster than walking it.
            deep = len(encoded) > 2 * MAX_DEPTH and encoded.count(b"[") + encoded.count(b"{") > MAX_DEPTH
            deep = deep and too_deep(message)
        except RecursionError:
            deep = True
        except (TypeError, ValueError) as error:
            raise malformed(index, None, f"is not plain data ({error}). Dump SDK objects to dicts first") from None
        if deep:
            raise malformed(index, None, f"nests deeper than the limit of {MAX_DEPTH} levels")
        admitted: Json = message
        return admitted


def place(index: int, part: int | None) -> str:
    return f"message {index}" if part is None else f"message {index}, part {part}"


def malformed(index: int, part: int | None, cause: str) -> UsageError:
    return UsageError(f"Not a history in this format: {place(index, part)} (counting from 0) {cause}.")


def role_of(index: int, role: Any, roles: dict[str, Role]) -> Role:
    if isinstance(role, str) and role in roles:
        return roles[role]
    found = "no role" if role is None else f"the role {shown(role)}"
    raise malformed(index, None, f"has {found}, where one of {', '.join(roles)} belongs")


def string(at: Piece, data: Json, key: str) -> str:
    """A field that must be a string if it is there."""
    value = data.get(key)
    if isinstance(value, str):
        return value
    if value is None:
        return ""
    raise malformed(at.index, at.part, f"has {shown(value)} as its '{key}', where a string belongs")


def objects(index: int, message: Json, key: str) -> Iterable[tuple[int, Json]]:
    """The numbered items of a field that must be a list of objects."""
    items = message.get(key)
    if not isinstance(items, list):
        raise malformed(index, None, f"has no '{key}'" if items is None else f"has {shown(items)} as its '{key}'")
    for part, item in enumerate(items):
        if not isinstance(item, dict):
            raise malformed(index, part, f"is {type(item).__name__}, not an object")
    return enumerate(items)
