"""Which of a tree's children to ask about a call or an action, so that no decision has to ask them all."""

from collections.abc import Iterable

from outlast import events as ev
from outlast.core.state.session import State
from outlast.messages import Call

UNDOS = "undos"
"""The key of the children that have begun an undo."""


class ChildIndex:
    """The ids of children, by operation id and by match key. It may name too many, but never too few."""

    def __init__(self) -> None:
        self._by_key: dict[str, dict[str, None]] = {}
        self._unlisted: dict[str, None] = {}
        """Those with archived successes. They are always asked, since listing their keys would decode their past."""

    def add(self, id: str, child: State) -> None:
        successes = child.matches.successes
        self._list(id, (*child.open, *child.matches.running, *successes.recent, *([UNDOS] if child.undos else [])))
        self._list(id, (step.id for step in child.steps()))
        if successes.buckets:
            self._unlisted[id] = None

    def note(self, child: State, event: ev.Event) -> None:
        """Follows the fold of each new event of a child."""
        match event:
            case ev.Replied():
                self._list(child.id, (part.id for part in event.parts if isinstance(part, Call)))
            case ev.Proposed():
                self._list(child.id, (event.call, UNDOS) if event.kind == "undo" else (event.call,))
            case ev.CallStarted() | ev.CallReceipt():
                self._list(child.id, child.open[event.call].match_keys)
            case ev.CallResult() if event.child:
                self._list(child.id, event.child.successes)

    def _list(self, id: str, keys: Iterable[str]) -> None:
        for key in keys:
            self._by_key.setdefault(key, {})[id] = None

    def under(self, keys: Iterable[str]) -> Iterable[str]:
        return self._unlisted | {id: None for key in keys for id in self._by_key.get(key, ())}
