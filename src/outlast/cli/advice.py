"""Print the questions that wait for a person, and the commands that answer them."""

import os
import re
import shlex
import shutil
import sys
from dataclasses import dataclass
from typing import NamedTuple
from urllib.parse import unquote

from outlast.cli.terminal import BOLD, CYAN, DIM, YELLOW, Screen
from outlast.core.text import as_json
from outlast.core.tokens import mask
from outlast.core.values import Pending
from outlast.reports.wording import instant

_TITLES = {
    "approval": "Needs approval",
    "repeat": "Possible repeat",
    "question": "Question",
    "unknown_outcome": "Outcome unknown",
}


def without_password(store: str) -> str:
    if "://" not in store:
        return store
    address, _, query = re.sub(r"^(\w+://[^:@/]*):[^@/]*@", r"\1@", store).partition("?")
    kept = [pair for pair in query.split("&") if not re.search("password|secret|_key", unquote(pair.split("=")[0]))]
    return f"{address}?{'&'.join(kept)}".removesuffix("?")


class Choice(NamedTuple):
    """One way to decide a pending item."""

    key: str
    """What a person types for it in `outlast chat`."""
    meaning: str
    command: str
    options: tuple[str, ...] = ()


def choices(pending: Pending) -> list[Choice]:
    """There are none for a tool's question, which takes a value."""
    found = []
    if pending.retryable:
        found += [Choice("y", "try again", "approve"), Choice("n", "give it up", "deny")]
    if pending.kind == "unknown_outcome":
        found.append(Choice("h", "it happened", "resolve", ("--happened",)))
        found.append(Choice("d", "it did not happen", "resolve", ("--not-happened",)))
    if pending.undoable:
        found.append(Choice("u", "undo its finished steps", "undo"))
    if pending.held:
        found += [Choice("y", "run the held call anyway", "approve"), Choice("n", "refuse the held call", "deny")]
    if pending.kind in ("approval", "repeat"):
        by = ("--by", "NAME") if pending.approvers > 1 else ()
        found += [Choice("y", "approve", "approve", by), Choice("n", "deny", "deny")]
    return found


@dataclass(frozen=True)
class Advice:
    """Prints suggested commands for one session, repeating the current command's `--store` and `-A`."""

    screen: Screen
    session_id: str
    store: str | None
    agent: str | None = None
    tokens: bool = False
    """Whether callback tokens are printed."""
    chat_options: tuple[str, ...] = ()
    """Those that made the agent, if `outlast chat` did. Only that command can then resume the session."""

    def command(self, name: str, *arguments: str, comment: str = "") -> None:
        by_path = os.path.basename(sys.argv[0]) == "outlast" and not shutil.which("outlast")
        words = [sys.argv[0] if by_path else "outlast", *name.split(), self.session_id, *arguments]
        if self.store is not None:
            words += ["--store", without_password(self.store)]
            if words[-1] != self.store:
                comment = f"{comment} (set PGPASSWORD)".lstrip()
        self.screen.line("  ", (shlex.join(words), CYAN), (f"  # {comment}" if comment else "", DIM))

    def resume(self, lead: str) -> None:
        self.screen.line(lead)
        if self.chat_options:
            self.command("chat -s", *self.chat_options)
        else:
            self.command("resume", "-A", self.agent or os.environ.get("OUTLAST_AGENT") or "MODULE:NAME")

    def question(self, pending: Pending) -> None:
        """Print one question. Its arguments are never shortened, because the person approves exactly those."""
        screen = self.screen
        where = "" if pending.session_id == self.session_id else f" (in {pending.session_id})"
        title = "Cannot go on" if pending.retryable else _TITLES[pending.kind]
        shown = str if self.tokens else mask
        screen.line((f"{title}{where}: ", YELLOW), (shown(f"{pending.tool} {as_json(pending.arguments)}"), BOLD))
        screen.prose(shown(pending.message), indent=2)
        if pending.schema and pending.kind == "question":
            screen.line(f"  The answer's schema: {as_json(pending.schema)}")
        if earlier := pending.earlier:
            call = shown(f"{earlier.tool} {as_json(earlier.arguments)}")
            screen.line(
                f"  The earlier call ({earlier.state}, in {earlier.session_id}, {instant(earlier.at)}): ", (call, BOLD)
            )
        if pending.approvers > 1:
            screen.line(
                f"  It needs {pending.approvers} approvers. So far: {', '.join(pending.approved_by) or 'none'}."
            )
        if pending.expires_at:
            screen.line(f"  It expires at {instant(pending.expires_at)}.")
        if pending.idempotency_key:
            screen.line(f"  Its idempotency key: {pending.idempotency_key}")
        if pending.held:
            screen.line("  The held call: ", (shown(f"{pending.held.name} {as_json(pending.held.arguments)}"), BOLD))

    def answers(self, pending: Pending) -> None:
        if pending.kind == "question":
            is_text = (pending.schema or {}).get("type") == "string"
            self.command("answer", pending.id, *(["--text", "TEXT"] if is_text else ["JSON"]))
        for _, meaning, command, options in choices(pending):
            is_plain = options or meaning == command
            self.command(command, pending.id, *options, comment="" if is_plain else meaning)

    def ask(self, questions: list[Pending]) -> None:
        for pending in questions:
            self.screen.line()
            self.question(pending)
            self.screen.line("Answer with one of:")
            self.answers(pending)
