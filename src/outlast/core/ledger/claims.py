"""What an attempt asks of the ledger just before it starts, and what the ledger answers.

A store only finds rivals and adds up charges. `core/calls/repeats.py` says what a rival means.
"""

from datetime import datetime

from msgspec import Struct

from outlast import events as ev
from outlast.core.text import digest

HOLD_SECONDS = 24 * 3600
"""For this long a success holds a match with no `once`, and a doubt holds equal arguments with no `identity`."""


def effect_id(session_id: str, call: str) -> str:
    """Names a call in the whole store, and tells nothing about it."""
    return digest(session_id, call)[:24]


class Bound(Struct, frozen=True):
    """The charges on this counter that were made after `since`, with the claim's own, must not pass `limit`.

    Those of running, parked, unknown and done calls of the claim's `tools` count, each call once.
    """

    counter: str
    limit: int
    since: datetime | None


class Claim(Struct, frozen=True, kw_only=True):
    """Only the writer of its tree makes one. It is void if that writer stops before the start is in the journal."""

    root_id: str
    session_id: str
    call: str
    attempt: int
    seq: int
    """The `seq` of its session's newest event. The start comes after that."""
    process: str
    at: datetime
    key: str
    tools: tuple[str, ...]
    """Its tool's name, and then the earlier names."""
    identity: str | None
    """The fingerprint of its identity."""
    arguments: tuple[str, ...]
    """The fingerprints of its arguments: as given and, if it has no identity, as validated."""
    context: str
    """The fingerprint of its root's context."""
    done_since: datetime | None = None
    """A success with its identity is a rival if it ended after this. With None, no success is."""
    own_tree: bool = False
    """Whether the running, parked and done calls of its own tree are rivals too."""
    series: str | None = None
    """The successes of roots whose ids begin with this are no rivals. They are the firings of one schedule."""
    held_by: tuple[str, ...] = ()
    """The effects that have held it. Each is a rival however it stands, or else the call that has replaced it is."""
    passed: dict[str, ev.EffectState] = {}
    """The rivals that do not stop it, for as long as they stand like this."""
    replaces: tuple[str, ...] = ()
    charges: tuple[ev.Charge, ...] = ()
    bounds: tuple[Bound, ...] = ()
    only_check: bool = False
    """Whether to answer without recording anything."""

    @property
    def id(self) -> str:
        return effect_id(self.session_id, self.call)

    @property
    def is_recorded(self) -> bool:
        """Other claims need not wait for a first attempt that has no identity, no charge and nothing to take over.

        A later attempt competes with the calls that its doubt has held.
        """
        return not self.only_check and bool(self.identity or self.charges or self.replaces or self.attempt > 1)


class Rival(Struct, frozen=True, kw_only=True):
    """Another call that a claim may repeat. It is of one of the claim's `tools`, is no undo, and is one of these:

    - In another tree, with the claim's identity: running, parked, unknown, or ruled out and not yet replaced.
    - With the claim's identity: the newest success that `done_since` and `series` admit, in another tree.
    - The same two in its own tree, if `own_tree` is set, but neither unknown nor ruled out.
    - In another tree, with equal arguments and context: unknown since less than `HOLD_SECONDS` ago, or a resumable call
      that began in that time and whose body was cut off, by a suspend or the end of its process. Or running, in a
      process that is `silent`.
    - Named by `held_by`.

    A call is unknown also if its process has ended and nobody has yet recorded the doubt.
    """

    id: str
    state: ev.EffectState
    ended: datetime | None = None
    """When it was found to be done."""
    attempt: int = 1
    """Its latest."""
    by_identity: bool = False
    """Whether it has the claim's identity."""
    same_arguments: bool = False
    was_resolved: bool = False
    """Whether it has been in doubt, and a resolution gave it its state."""
    root_id: str = ""
    """This and the rest are empty once its session has been deleted."""
    session_id: str = ""
    call: str = ""
    key: str = ""
    agent: str = ""
    """That of its root."""


class Refusal(Struct, frozen=True):
    """Why a claim was not granted. Nothing has been recorded."""

    rivals: tuple[Rival, ...] = ()
    """All of them, if any is not among the claim's `passed`."""
    overdrawn: dict[int, datetime | None] = {}
    """For each bound that it would pass, by its index: when the charge was made that must leave the window to make
    room. None if no such time will come."""
    replaced: bool = False
    """Whether another call runs or has run in this one's place."""


class EndedHold(Struct, frozen=True):
    """An open `effect` wait with no answer, whose effect no longer stands as the wait says."""

    root_id: str
    call: str
    question: str
