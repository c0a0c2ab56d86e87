"""Reading a host's history: which calls have results, and which of those the model was shown."""

import json
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from outlast.core.text import digest

MALFORMED = "malformed_arguments"


class CallRef(NamedTuple):
    id: str
    tool: str
    arguments: Any = None


class HostMessage(NamedTuple):
    """One message of a host's history."""

    calls: Sequence[CallRef] = ()
    answers: Sequence[str] = ()
    """The ids of the calls whose results it holds."""
    successes: Sequence[str] = ()
    """Those of them that are no errors."""


def dangling(history: Iterable[HostMessage]) -> dict[int, list[CallRef]]:
    """The calls that have no result, by the index of their message. A result answers the newest call with its id."""
    unanswered: dict[int, list[CallRef]] = {}
    newest: dict[str, tuple[int, CallRef]] = {}
    for index, entry in enumerate(history):
        for call in entry.calls:
            unanswered.setdefault(index, []).append(call)
            newest[call.id] = index, call
        for id in entry.answers:
            if found := newest.pop(id, None):
                unanswered[found[0]].remove(found[1])
    return {index: calls for index, calls in unanswered.items() if calls}


def visible(
    history: Sequence[HostMessage], call_id: str, identity: Sequence[str] | None, sent: Iterable[str] | None = None
) -> set[str] | None:
    """The call ids of the results that the model had before it when it made this call. None if it did not make it.

    `history` ends with that reply. `sent` has the id of each result in the request, if that was not the history itself.
    """
    asked = [call for call in history[-1].calls if call.id == call_id] if history else []
    if not asked:
        return None
    left = Counter((id for entry in history for id in entry.successes) if sent is None else sent)
    ids = [call.id for entry in history for call in entry.calls]
    if len(set(ids)) == len(ids):
        return set(left)
    # This model reuses its ids, so one counts only for a result of a call like this one. Trimming keeps the newest.
    newest: dict[str, CallRef] = {}
    answered: list[CallRef] = []
    for entry in history:
        newest |= {call.id: call for call in entry.calls}
        answered += (newest[id] for id in entry.successes if id in newest)
    found, actions = set(), [_action(call, identity) for call in asked]
    for earlier in reversed(answered):
        if left[earlier.id] > 0 and _action(earlier, identity) in actions:
            found.add(earlier.id)
        left[earlier.id] -= 1
    return found | set(+left)


def _action(call: CallRef, identity: Sequence[str] | None) -> object:
    arguments = parsed(call.arguments)
    return call.tool, [arguments.get(name) for name in identity] if identity else arguments


def parsed(arguments: Any) -> dict[str, Any]:
    """A model's arguments. Text that is no JSON object is kept whole, as a tool may yet make something of it."""
    if not isinstance(arguments, str):
        return arguments or {}
    try:
        value = json.loads(arguments or "{}")
    except (ValueError, RecursionError):
        value = None
    return value if isinstance(value, dict) else {MALFORMED: arguments}


def reply_id(stamp: object, calls: Iterable[CallRef]) -> str:
    """The same when a host replays a reply. `stamp`, such as its id or time, tells it from one that reuses its ids."""
    return digest(stamp, [[call.id, call.tool, repr(call.arguments)] for call in calls])[:20]


@dataclass
class Results:
    """The call ids of the successful results that one run's history has shown.

    A host may save its history only when the run ends. Until then a kill would lose this run's results, so they
    must go on answering repeats.
    """

    saved: list[str] = field(default_factory=list)
    unsaved: list[str] = field(default_factory=list)

    def show(self, ids: Iterable[str]) -> None:
        """Take in the history as it is now. A result that has been trimmed from it still counts."""
        self.unsaved = list(((Counter(ids) - Counter(self.saved)) | Counter(self.unsaved)).elements())

    @property
    def all(self) -> list[str]:
        return self.saved + self.unsaved


@dataclass
class Delivered:
    """The results that one run has had. Its history may be trimmed or summarised before the guard next looks at it."""

    before: list[str] | None = None
    """The call ids of those that the history held at the run's first call."""
    since: set[tuple[int, str]] = field(default_factory=set)
    """The step and the call id of each later one."""
    sent: list[str] | None = None
    """The call ids of those that the last request to the model held."""

    def trimmed(self, history: Iterable[HostMessage], step: float = math.inf) -> list[str]:
        """The ids of the results from before this step that are gone with their calls. A lost one leaves its call."""
        had = Counter([*(self.before or ()), *(id for at, id in tuple(self.since) if at < step)])
        return list((had - Counter(call.id for entry in history for call in entry.calls)).elements())
