"""The fold from a journal's events to its parts of the ledger's entries. Both stores use it, live and to rebuild.

It can go on from any line, and tolerates lost lines: a damaged journal still has effects.
"""

from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from outlast import events as ev
from outlast.core import ids
from outlast.core.equality import fingerprint
from outlast.core.ledger.claims import effect_id
from outlast.core.ledger.entries import DoubtRecord, Finding, LedgerEntry, Progress, Subject
from outlast.core.ledger.words import checksums, signed_by, words_in
from outlast.core.operations.doubts import ANY_TOOL
from outlast.core.operations.reversal import reversal_id
from outlast.core.state.matches import recorded_match
from outlast.messages import Call


class ContextVersion(Struct, array_like=True):
    since: datetime | None = None
    offset: int = 0
    fingerprint: str = fingerprint({})
    words: str = ""
    is_shared: bool = False
    """Whether a sub-agent has worked under it. That journal may be read much later."""


class OpenCall(Struct, omit_defaults=True):
    arguments_at: int
    is_guarded: bool = False
    undoes: str | None = None
    is_held: bool = False
    is_copy: bool = False
    progress: Progress | None = None


class Hold(NamedTuple):
    question: str
    effect: str
    state: ev.EffectState | None


class Bookmark(Struct, omit_defaults=True):
    """How far a journal has been read, and what its next lines may refer to. It holds no text."""

    id: str
    root_id: str
    offset: int = 0
    last_line: tuple[int, int] = (0, 0)
    """Its length and checksum, which show whether the journal has been cut or replaced."""
    own_from: int = 0
    """In a fork, the offset at which the copy of its source ends."""
    agent: str = ""
    nonce: str = ""
    process: str | None = None
    contexts: list[ContextVersion] = []
    open: dict[str, OpenCall] = {}
    withholds: bool = False
    end: str | None = None
    doubts: dict[str, tuple[str, DoubtRecord]] = {}
    """By call, with the id of its effect."""
    steps: dict[str, str] = {}
    """The effect of each undoable step of a partly done call, by its own id and by its id in a reversal."""
    approvals: dict[str, list[tuple[int, str]]] = {}
    """By call: the offset of each, and the checksums of who gave it. Those of sub-agents' calls stay."""
    answered: set[str] = set()
    """The questions of sub-agents' calls."""


def arguments_in(event: ev.Event | None, call: str) -> dict[str, Any] | None:
    """Those that this event gives to the call."""
    if isinstance(event, ev.Replied):
        return next((part.arguments for part in event.parts if isinstance(part, Call) and part.id == call), None)
    return event.arguments if isinstance(event, ev.Proposed | ev.CallEdited | ev.Doubted) else None


class Projection:
    """Moves a bookmark on, and collects the changes. `root` has been read later than this journal's lines were."""

    def __init__(self, bookmark: Bookmark, root: Bookmark) -> None:
        self.bookmark, self._root = bookmark, root
        self.holds: dict[str, Hold | None] = {}
        """By call. None ends a hold."""
        self.answered: list[str] = []
        """Questions whose holds end, in whichever journal of the tree."""
        self._progress: dict[str, Progress] = {}
        self._doubts: dict[str, DoubtRecord] = {}
        self._results: dict[str, int] = {}
        self._retained: dict[str, ev.Retained] = {}

    def lines_needed(self, events: Iterable[tuple[int, ev.Event]]) -> set[int]:
        """The offsets of the earlier lines that hold the arguments of these events' starts."""
        calls = (self.bookmark.open.get(event.call) for _, event in events if type(event) is ev.CallStarted)
        return {call.arguments_at for call in calls if call}

    def add(self, offset: int, event: ev.Event, lines: Mapping[int, ev.Event]) -> None:
        """`lines` has the events that were added before, and those of `lines_needed`."""
        mark = self.bookmark
        match event:
            case ev.SessionStart() | ev.ContextSet():
                self._context(offset, event)
            case ev.Withheld():
                mark.withholds = True
            case _ if offset < mark.own_from:
                pass
            case ev.Replied():
                mark.open |= {part.id: OpenCall(offset) for part in event.parts if isinstance(part, Call)}
            case ev.CallStarted():
                self._started(event, lines)
            case ev.CallResult():
                self._result(offset, event)
            case ev.Proposed():
                mark.open[event.call] = OpenCall(offset, event.kind == "guarded", self._undone_by(event))
            case ev.InFlightStart():
                mark.process = event.process
            case ev.CallEdited() | ev.CallWaiting() | ev.BodyEntered():
                self._moved(offset, event)
            case ev.ChildPrepared():
                self._end_hold(event.call)
                self._context_at(event.ts).is_shared = True
            case ev.Doubted():
                self._doubted(offset, event)
            case ev.Resolved() if event.call in mark.doubts:
                id, doubt = mark.doubts[event.call]
                words = _names(event.person) if event.person else ""
                doubt.finding = Finding(event.happened, event.is_error, event.by, event.ts, offset, words)
                self._doubts[id] = doubt
            case ev.Decided() | ev.Released() | ev.Expired():
                self._answer(offset, event)
            case ev.Retained():
                self._retained[event.effect] = event
            case ev.SessionEnd():
                mark.end = event.reason

    @property
    def ids(self) -> set[str]:
        """Of the entries that change."""
        return {*self._progress, *self._doubts, *self._results, *self._retained}

    def apply(self, entry: LedgerEntry) -> None:
        entry.progress = self._progress.get(entry.id, entry.progress)
        if doubt := self._doubts.get(entry.id):
            entry.doubts[self.bookmark.id] = doubt
        if kept := self._retained.get(entry.id):
            entry.retained = self.bookmark.id, kept
        if claim := entry.reservation and entry.reservation.claim:
            has_started = entry.progress and entry.progress.attempt >= claim.attempt
            if has_started or self._results.get(entry.id, 0) > claim.seq:
                entry.reservation = None

    def _undone_by(self, event: ev.Proposed) -> str | None:
        if event.kind != "undo":
            return None
        step = ids.step_id(event.parent or "", "step", event.name)
        return self._root.steps.get(step) or effect_id(self.bookmark.id, step)

    def _context(self, offset: int, event: ev.SessionStart | ev.ContextSet) -> None:
        mark, context = self.bookmark, event.context or {}
        if isinstance(event, ev.SessionStart):
            mark.agent, mark.nonce = event.agent, event.nonce
        version = ContextVersion(event.ts, offset, fingerprint(context), checksums(words_in(context)))
        mark.contexts = [*(each for each in mark.contexts if each.is_shared), version]

    def _context_at(self, time: datetime) -> ContextVersion:
        versions = self._root.contexts or [ContextVersion()]
        if self._root is self.bookmark:
            return versions[-1]
        shared = [each for each in versions if each.is_shared] or versions
        return next((each for each in reversed(shared) if each.since and each.since <= time), shared[0])

    def _subject(
        self, event: ev.CallStarted | ev.Doubted, session_id: str, arguments: dict[str, Any], offset: int, undo: bool
    ) -> Subject:
        context, match, given = self._context_at(event.ts), recorded_match(event, arguments), fingerprint(arguments)
        identity = None if event.identity is None else match
        key = ids.call_key(self.bookmark.nonce, event.call) if event.key is None else event.key
        return Subject(
            event.tool, identity, self._root.id, session_id, event.call, key, self._root.agent,
            (given, match) if match and not identity else (given,), context.fingerprint, undo,
            f"{checksums(words_in(arguments))} {context.words}", event.seq, offset, context.offset,
        )  # fmt: skip

    def _started(self, event: ev.CallStarted, lines: Mapping[int, ev.Event]) -> None:
        mark, root = self.bookmark, self._root
        call = mark.open.setdefault(event.call, OpenCall(0))
        self._end_hold(event.call)
        if event.read_only:
            return
        id, earlier = effect_id(mark.id, event.call), call.progress
        arguments = arguments_in(lines.get(call.arguments_at), event.call) or {}
        subject = self._subject(event, mark.id, arguments, call.arguments_at, bool(call.undoes))
        if event.copied_from:
            copy = DoubtRecord(
                replace(subject, session_id=event.copied_from), event.attempt, event.ts, None, event.charges
            )
            mark.doubts[event.call], call.is_copy = (effect_id(event.copied_from, event.call), copy), True
            return
        if earlier:
            subject = replace(subject, key=event.key or earlier.subject.key, seq=earlier.subject.seq)
        if approvals := root.approvals.get(event.call, []):
            subject = replace(subject, words=" ".join([subject.words, *(words for _, words in approvals)]))
        successor_of = dict(earlier.successor_of) if earlier else {}
        if event.key:
            successor_of |= {other: False for other, doubt in root.doubts.values() if doubt.subject.key == event.key}
            successor_of.pop(id, None)
        self._progress[id] = call.progress = Progress(
            subject, earlier.first_at if earlier else event.ts, event.ts, event.attempt, event.owner or mark.process,
            event.once, event.charges, successor_of | dict.fromkeys(event.replaces, True), call.undoes,
            tuple([offset for offset, _ in approvals]), call.is_guarded, event.resumable, event.undoable,
        )  # fmt: skip

    def _result(self, offset: int, event: ev.CallResult) -> None:
        mark, id = self.bookmark, effect_id(self.bookmark.id, event.call)
        self._end_hold(event.call)
        mark.approvals.pop(event.call, None)
        self._results[id] = event.seq
        if (call := mark.open.pop(event.call, None)) and call.is_copy:
            original, copy = mark.doubts[event.call]
            copy.finding, self._doubts[original] = Finding(True, False, "salvage", event.ts, offset, ""), copy
        elif call and (progress := call.progress):
            progress.ended, progress.failed, progress.result_at = event.ts, event.is_error, offset
            self._progress[id] = progress

    def _moved(self, offset: int, event: ev.CallEdited | ev.CallWaiting | ev.BodyEntered) -> None:
        call = self.bookmark.open.setdefault(event.call, OpenCall(0))
        self._end_hold(event.call)
        if isinstance(event, ev.CallEdited):
            call.arguments_at = offset
            return
        if isinstance(event, ev.CallWaiting) and event.effect and event.question not in self._root.answered:
            call.is_held, self.holds[event.call] = True, Hold(event.question, event.effect, event.effect_state)
        if progress := call.progress:
            # A body that was suspended waits for nothing. It has been cut off, as by a kill.
            progress.waits = isinstance(event, ev.CallWaiting) and (event.kind != "operations" or bool(event.on))
            progress.process = progress.process if progress.waits else self.bookmark.process
            self._progress[effect_id(self.bookmark.id, event.call)] = progress

    def _end_hold(self, name: str) -> None:
        if (call := self.bookmark.open.get(name)) and call.is_held:
            call.is_held, self.holds[name] = False, None

    def _doubted(self, offset: int, event: ev.Doubted) -> None:
        if event.kind == "conflict" or event.tool == ANY_TOOL:  # Neither is a call.
            return
        id = effect_id(event.session_id, event.call)
        subject = self._subject(event, event.session_id, event.arguments, offset, event.kind == "undo")
        self._doubts[id] = DoubtRecord(subject, event.attempt, event.ts, None, event.charges)
        self.bookmark.doubts[event.call] = id, self._doubts[id]
        for step in event.steps:
            if step.undoable:  # The first doubt that lists a step is about the call that ran it.
                effect = self.bookmark.steps.setdefault(
                    step.undoable.call, effect_id(event.session_id, step.undoable.call)
                )
                self.bookmark.steps[ids.step_id(reversal_id(event.call), "step", step.name)] = effect

    def _answer(self, offset: int, event: ev.Decided | ev.Released | ev.Expired) -> None:
        mark = self.bookmark
        if isinstance(event, ev.Decided) and event.approved and event.by:
            earlier = mark.approvals.get(event.call, []) if event.arguments is None else []  # An edit counts anew.
            mark.approvals[event.call] = [*earlier, (offset, _names(event.by))]
        if event.call not in mark.open:
            mark.answered.add(event.question)
            self.answered.append(event.question)
        elif (hold := self.holds.get(event.call)) is None:
            self.answered.append(event.question)
        elif hold.question == event.question:
            self._end_hold(event.call)


def _names(person: str) -> str:
    return checksums([signed_by(person), *words_in(person)])


def forget(entry: LedgerEntry, session_id: str) -> None:
    """Take out what this journal has contributed."""
    entry.doubts.pop(session_id, None)
    if entry.progress and entry.progress.subject.session_id == session_id:
        entry.progress = None
    if entry.retained and entry.retained[0] == session_id:
        entry.retained = None
