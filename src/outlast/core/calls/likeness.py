"""Finding the calls that resemble a new one, where more than a match counts, as for calls in doubt."""

from collections.abc import Hashable, Iterator
from typing import Any, Generic, TypeVar

from outlast import events as ev
from outlast.core.calls.repeats import Likeness
from outlast.core.equality import frozen
from outlast.core.state.matches import recorded_match

T = TypeVar("T")
Identity = tuple[str, ...] | None
Start = ev.CallStarted | ev.Doubted


class LikenessIndex(Generic[T]):
    """Earlier calls as one tool sees them, indexed so that a new call looks only at those that it may repeat."""

    def __init__(self, identity: Identity) -> None:
        self._identity = identity
        self._by_arguments: dict[Hashable, list[T]] = {}
        self._by_identity: dict[tuple[str, ...], dict[Hashable, list[T]]] = {}
        self._by_match: dict[str | None, list[T]] = {}
        self._by_name: list[T] = []

    def add(self, call: T, arguments: dict[str, Any], validated: dict[str, Any] | None, start: Start | None) -> None:
        """`validated` is what the tool now makes of the arguments, or None if they do not fit it."""
        identity = start.identity if start else None
        if start and identity is not None:  # A deploy may have changed a default that it ran with.
            self._by_match.setdefault(recorded_match(start, arguments), []).append(call)
        self._add_arguments(call, arguments, validated)
        if validated is None or self._identity is None:
            self._by_name.append(call)
        if validated is None:
            return
        # A deploy may have changed `identity`, so the old one and the new one both count. An argument that the call
        # left out is compared only if it was part of the identity then. Otherwise nothing shows what value it had.
        known = (arguments.keys() | set(identity or ())) & validated.keys()
        for declared in dict.fromkeys(names for names in (identity, self._identity) if names is not None):
            self._add_identity(call, {name: validated[name] for name in declared if name in known})

    def add_of_vanished_tool(self, call: T, arguments: dict[str, Any], validated: dict[str, Any] | None) -> None:
        self._add_arguments(call, arguments, validated)
        if arguments:  # Its successor may take more, so the arguments that it had stand for an identity.
            self._add_identity(call, arguments)

    def add_for_every_call(self, call: T) -> None:
        self._by_name.append(call)

    def _add_arguments(self, call: T, arguments: dict[str, Any], validated: dict[str, Any] | None) -> None:
        for key in {frozen(arguments), frozen(arguments if validated is None else validated)}:
            self._by_arguments.setdefault(key, []).append(call)

    def _add_identity(self, call: T, values: dict[str, Any]) -> None:
        self._by_identity.setdefault(tuple(values), {}).setdefault(frozen(list(values.values())), []).append(call)

    def alike(
        self, arguments: dict[str, Any], validated: dict[str, Any], match: str | None
    ) -> Iterator[tuple[T, Likeness]]:
        """Each call once, the closest first."""
        seen: set[int] = set()
        for calls, likeness in self._candidates(arguments, validated, match):
            for call in calls:
                if id(call) not in seen:
                    seen.add(id(call))
                    yield call, likeness

    def _candidates(
        self, arguments: dict[str, Any], validated: dict[str, Any], match: str | None
    ) -> Iterator[tuple[list[T], Likeness]]:
        for key in (frozen(arguments), frozen(validated)):
            yield self._by_arguments.get(key, []), "arguments"
        for names, calls in self._by_identity.items():
            yield calls.get(frozen([validated.get(name) for name in names]), []), "identity"
        yield self._by_match.get(match, []), "identity"
        yield self._by_name, "name"
