"""The fold of the calls that a new one may repeat: those that are running, and the newest success of each action.

Each is kept under its match keys, so finding one costs the same however long the session is.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from msgspec import Struct, field
from msgspec.structs import replace

from outlast import events as ev
from outlast.core.equality import fingerprint, identity_fingerprint
from outlast.core.operations.operation import Operation
from outlast.core.state.archive import Archive
from outlast.messages import AssistantMessage, Call, Message, ToolMessage


def match_keys(names: Iterable[str], given: str, match: str | None) -> tuple[str, ...]:
    """Two calls match if they share a key. That of the arguments as `given` survives a change to the tool's code."""
    keys: tuple[str, ...] = ()
    for name in names:
        keys += (f"{name} {given}",) if match in (None, given) else (f"{name} {given}", f"{name} {match}")
    return keys


def recorded_match(event: ev.CallStarted | ev.Doubted, arguments: dict[str, Any]) -> str | None:
    """The fingerprint of a call's identity, or of its validated arguments if those differ from the given ones."""
    return event.match or (None if event.identity is None else identity_fingerprint(event.identity, arguments))


def keys_of(doubt: ev.Doubted) -> tuple[str, ...]:
    return match_keys((doubt.tool,), fingerprint(doubt.arguments), recorded_match(doubt, doubt.arguments))


def located(successes: Mapping[str, ev.Success | None], session_id: str) -> dict[str, ev.Success]:
    """A session's successes as another journal must refer to them."""
    found = ((key, success) for key, success in successes.items() if success)
    return {key: replace(success, session=success.session or session_id, before=None) for key, success in found}


class Matches(Struct):
    running: dict[str, list[Operation]] = {}
    successes: Archive[ev.Success | None] = field(default_factory=lambda: Archive(ev.Success | None))
    unreported: dict[str, ev.Success | None] | None = None
    """For a sub-agent: the successes of its newest turn, which its parent takes over."""
    told: Archive[int] = field(default_factory=lambda: Archive(int))
    """For a call that the model has had a notice about, the `seq` of the newest such message."""
    imported: dict[str, tuple[Call, int]] = {}
    """The calls of the last imported reply by their labels, each with its `seq`."""
    restored: Archive[None] = field(default_factory=lambda: Archive(None))
    """The calls whose changes to files a rewind has taken back, so that their successes no longer count."""

    def began(self, operation: Operation, match: str | None) -> None:
        """It has started, or has gone to the background."""
        self._stop_running(operation)
        operation.match_keys = match_keys((operation.tool,), operation.fingerprint, match)
        for key in operation.match_keys:
            self.running.setdefault(key, []).append(operation)

    def _stop_running(self, operation: Operation) -> None:
        for key in operation.match_keys:
            self.running[key].remove(operation)
            if not self.running[key]:
                del self.running[key]

    def closed(self, operation: Operation, result: ev.CallResult) -> None:
        self._stop_running(operation)
        started = operation.started
        if result.child:
            self.add(result.child.successes)
        elif result.is_error:
            return
        elif operation.kind == "undo" and operation.parent:
            self._undone(operation.parent.body.steps.get(operation.name))
        elif started and not started.read_only:
            asked = operation.review.edit.seq if operation.review.edit else operation.seq
            success = ev.Success(operation.id, result.ts.timestamp(), asked, result.seq)
            for key in operation.match_keys:
                before = self.successes.get(key) if started.undoable and operation.parent else None
                self._set(key, replace(success, before=replace(before, before=None)) if before else success)

    def _undone(self, step: Operation | None) -> None:
        for key in step.match_keys if step else ():
            if step and (newest := self.successes.get(key)) and newest.call == (step.stands_for or step.id):
                self._set(key, newest.before)

    def resolved(self, doubt: ev.Doubted, resolution: ev.Resolved) -> None:
        """A retry needs no entry here, since it has a result of its own."""
        if resolution.happened and not resolution.is_error and resolution.by != "retry" and doubt.kind != "undo":
            at, doubted_at = resolution.ts.timestamp(), (doubt.arose or doubt.ts).timestamp()
            success = ev.Success(doubt.call, at, doubt.seq, resolution.seq, doubted_at=doubted_at)
            self.add(dict.fromkeys(keys_of(doubt), success))

    def import_message(self, message: Message, at: float) -> None:
        if isinstance(message, AssistantMessage):
            self.imported = {part.label: (part, message.seq) for part in message.parts if isinstance(part, Call)}
        elif isinstance(message, ToolMessage) and not message.is_error and message.label in self.imported:
            call, asked = self.imported[message.label]
            [key] = match_keys((call.name,), fingerprint(call.arguments), None)
            self._set(key, ev.Success(call.id, at, asked, message.seq))

    def add(self, successes: Mapping[str, ev.Success]) -> None:
        for key, success in successes.items():
            if (known := self.successes.get(key)) is None or known.acted_at <= success.acted_at:
                self._set(key, success)

    def _set(self, key: str, success: ev.Success | None) -> None:
        self.successes[key] = success
        if self.unreported is not None:
            self.unreported[key] = success
