"""What the ledger knows of one effect, and the state that this adds up to.

Several journals can speak of one effect: its own, its root's, and those that inherited its doubt. Each has its own part
of the entry, so they may be read in any order. An entry holds no text, only fingerprints and the offsets of lines.
"""

from datetime import datetime
from typing import Literal

from msgspec import Struct

from outlast import events as ev
from outlast.core.ledger.claims import Claim, Rival

OPEN: tuple[ev.EffectState, ...] = ("running", "parked", "unknown")
Trouble = Literal["abandoned", "silent"]
"""Of a running attempt: nobody will finish it, or its process may have died."""


class Subject(Struct, frozen=True, array_like=True):
    """Which call it is, and what it matches."""

    tool: str
    identity: str | None
    root_id: str
    session_id: str = ""
    call: str = ""
    key: str = ""
    agent: str = ""
    arguments: tuple[str, ...] = ()
    context: str = ""
    is_undo: bool = False
    words: str = ""
    seq: int = 0
    """Of its first start, or else of its doubt."""
    arguments_at: int = 0
    """In the journal that this part of the entry comes from."""
    context_at: int = 0
    """In the root's journal."""


class Progress(Struct, omit_defaults=True):
    """What the call's own journal says, once it has started."""

    subject: Subject
    first_at: datetime
    at: datetime
    """Like the next fields, this is of the latest attempt."""
    attempt: int = 1
    process: str | None = None
    once: float | bool | None = None
    charges: tuple[ev.Charge, ...] = ()
    successor_of: dict[str, bool] = {}
    """The effects in whose place it runs: True for those of other trees, False for the one whose key it took here."""
    undoes: str | None = None
    decisions_at: tuple[int, ...] = ()
    """Its approvals, in the root's journal."""
    is_guarded: bool = False
    resumable: bool = False
    undoable: bool = False
    waits: bool = False
    ended: datetime | None = None
    failed: bool = False
    result_at: int = 0


class Finding(Struct, frozen=True, array_like=True):
    """A resolution."""

    happened: bool
    failed: bool
    by: str
    at: datetime
    offset: int
    words: str


class DoubtRecord(Struct, omit_defaults=True):
    """A doubt, as one root's journal has it. A success that a salvage has copied is kept as a resolved one."""

    subject: Subject
    """Stands in if the call's own journal is gone, or has lost its start."""
    attempt: int
    at: datetime
    finding: Finding | None = None
    charges: tuple[ev.Charge, ...] = ()


class Reservation(Struct, frozen=True):
    """A granted claim, until its start is read or it is found to be void."""

    claim: Claim
    writer: str


class Standing(Struct, frozen=True):
    state: ev.EffectState | None
    """None if it is no effect."""
    since: datetime | None = None
    """When it was found to be done, or fell into doubt. For a body cut off, or a silent process, when it began."""
    finding: Finding | None = None
    """The resolution that decided the state."""
    found_in: str = ""


class LedgerEntry(Struct, omit_defaults=True):
    id: str
    progress: Progress | None = None
    doubts: dict[str, DoubtRecord] = {}
    """By the root that holds each."""
    reservation: Reservation | None = None
    successors: dict[str, bool] = {}
    """The other end of `Progress.successor_of`."""
    undone_by: set[str] = set()
    retained: tuple[str, ev.Retained] | None = None
    """With the id of the tombstone that has it."""

    @property
    def subject(self) -> Subject | None:
        if self.progress:
            return self.progress.subject
        if self.doubts:
            return self.doubts[self.home].subject
        if self.reservation:
            claim = self.reservation.claim
            return Subject(
                claim.tools[0], claim.identity, claim.root_id, claim.session_id, claim.call, claim.key,
                arguments=claim.arguments, context=claim.context,
            )  # fmt: skip
        return Subject(self.retained[1].tool, self.retained[1].identity, self.retained[0]) if self.retained else None

    @property
    def home(self) -> str:
        """The journal that `subject.arguments_at` points into."""
        if self.progress:
            return self.progress.subject.session_id
        return min(self.doubts, key=lambda root: (self.doubts[root].subject.session_id != root, self.doubts[root].at))

    @property
    def started_at(self) -> datetime | None:
        """None if no journal shows it."""
        return self.progress.first_at if self.progress else min((d.at for d in self.doubts.values()), default=None)

    @property
    def predecessors(self) -> dict[str, bool]:
        claimed = dict.fromkeys(self.reservation.claim.replaces, True) if self.reservation else {}
        return (self.progress.successor_of if self.progress else {}) | claimed

    @property
    def linked(self) -> list[str]:
        """The entries that keep a note of this one, since they are found without it."""
        undone = self.progress and self.progress.undoes
        return [*self.predecessors, undone] if undone else list(self.predecessors)

    def link(self, other: "LedgerEntry") -> None:
        """Bring the other's note of this one up to date."""
        other.successors.pop(self.id, None)
        other.undone_by.discard(self.id)
        if other.id in (predecessors := self.predecessors):
            other.successors[self.id] = predecessors[other.id]
        if self.progress and other.id == self.progress.undoes and self.standing().state == "done":
            other.undone_by.add(self.id)

    @property
    def journals(self) -> list[str]:
        """Those whose next lines may change it."""
        subject = self.subject
        return [id for id in (*self.doubts, subject.root_id, subject.session_id) if id] if subject else []

    def standing(self, trouble: Trouble | None = None) -> Standing:
        found = self._recorded(trouble)
        if found.state == "done":
            return Standing("undone", found.since, found.finding, found.found_in) if self.undone_by else found
        return Standing("running") if self.reservation else found

    def _recorded(self, trouble: Trouble | None) -> Standing:
        own, abandoned = self.progress, trouble == "abandoned"
        if own is None and self.retained and (self.retained[1].done or not self.doubts):
            return Standing("done" if self.retained[1].done else "unknown", self.retained[1].at)
        if own is None:
            return self._by_doubts(0) if self.doubts else Standing(None)
        doubt = self.doubts.get(own.subject.root_id)
        is_current = doubt is not None and doubt.attempt >= own.attempt
        if own.ended and not own.failed and (own.resumable or not is_current):
            return Standing("done", own.ended)
        if doubt and own.resumable and not own.ended and doubt.finding:
            doubt = None  # It was stuck, and goes on or unwinds.
        elif doubt and (is_current or (own.ended and not doubt.finding)):  # A failed retry settles nothing.
            return self._by_doubts(doubt.attempt)
        if own.ended and not (doubt and doubt.finding and doubt.finding.happened and not doubt.finding.failed):
            return Standing("failed", own.ended)
        if (found := self._by_doubts(own.attempt)).state == "done" and not (
            own.resumable and found.found_in == own.subject.root_id
        ):
            return found
        if own.waits or (abandoned and own.resumable):
            return Standing("parked", None if own.waits else own.at)
        return found if abandoned else Standing("running", own.at if trouble else None)

    def _by_doubts(self, attempt: int) -> Standing:
        """Whoever says that it happened is believed. That it did not is believed only about the latest attempt."""
        attempt = attempt or max(doubt.attempt for doubt in self.doubts.values())
        found: list[tuple[int, Standing]] = []
        for root_id, doubt in self.doubts.items():
            if (finding := doubt.finding) and finding.happened and not finding.failed:
                found.append((0, Standing("done", finding.at, finding, root_id)))
            elif finding and doubt.attempt >= attempt:
                state: ev.EffectState = "failed" if finding.happened else "ruled_out"
                found.append((2 - finding.happened, Standing(state, finding.at, finding, root_id)))
        if found:
            return min(found, key=lambda each: (each[0], each[1].since))[1]
        times = [doubt.at for doubt in self.doubts.values() if doubt.attempt >= attempt]
        return Standing("unknown", min(times, default=self.progress.at if self.progress else None))

    def charged(self, standing: Standing) -> tuple[tuple[ev.Charge, ...], datetime | None]:
        """The charges that count, and when they were made."""
        if standing.state == "running" and self.reservation:
            return self.reservation.claim.charges, self.reservation.claim.at
        own, finding = self.progress, standing.finding
        if standing.state not in (*OPEN, "done"):
            return (), None
        if own is None and self.retained:
            return self.retained[1].charges, self.retained[1].charged
        if own is None and self.reservation:  # A sub-agent's doubt is in the root's journal, which may be read first.
            return self.reservation.claim.charges, self.reservation.claim.at
        if finding and finding.by == "retry" and (own is None or own.failed):
            return (), None  # The call that repeated it under its key counts for both.
        if own is None:
            return max(((doubt.charges, doubt.at) for doubt in self.doubts.values()), key=lambda each: len(each[0]))
        return own.charges, finding.at if finding and finding.by != "salvage" else own.at

    def as_rival(self, claim: Claim, standing: Standing) -> Rival | None:
        if (subject := self.subject) is None or standing.state is None:
            return None
        return Rival(
            id=self.id,
            state=standing.state,
            ended=standing.since if standing.state == "done" else None,
            attempt=max([self.progress.attempt if self.progress else 1, *(d.attempt for d in self.doubts.values())]),
            by_identity=claim.identity is not None and subject.identity == claim.identity,
            same_arguments=not set(subject.arguments).isdisjoint(claim.arguments),
            was_resolved=standing.finding is not None,
            root_id=subject.session_id and subject.root_id,
            session_id=subject.session_id,
            call=subject.call,
            key=subject.key,
            agent=subject.agent,
        )
