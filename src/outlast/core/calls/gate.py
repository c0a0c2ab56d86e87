"""The gate: which calls in doubt a new call may be repeating. `starting.py` decides what follows from that."""

from collections.abc import Hashable, Iterator
from typing import Any, Literal, NamedTuple, Protocol

from outlast import events as ev
from outlast.core.equality import frozen
from outlast.core.operations.doubts import ANY_TOOL
from outlast.core.operations.operation import Doubt


class Rules(Protocol):
    """What a decision may know of a tool: its options, and none of its code."""

    name: str
    kind: Literal["function", "delegation", "builtin"]
    if_interrupted: ev.Policy
    identity: tuple[str, ...] | None
    read_only: bool
    resumable: bool
    background: bool
    settle: float
    approval_timeout: float | None

    @property
    def verifiable(self) -> bool: ...

    @property
    def undoable(self) -> bool: ...

    @property
    def may_need_approval(self) -> bool: ...


Relation = Literal["same", "namesake", "vanished"]
"""How a doubt's tool relates to a new call's: it is that very tool, another agent's of that name, or it is gone."""


class Match(NamedTuple):
    doubt: Doubt
    relation: Relation
    by: Literal["arguments", "identity", "name"]
    """The closest thing that the two calls have in common."""


class Gate:
    """The doubts that concern one tool, indexed so that a new call looks only at those that it may repeat."""

    def __init__(self, tool: Rules) -> None:
        self._tool = tool
        self._by_arguments: dict[Hashable, list[tuple[Doubt, Relation]]] = {}
        self._by_identity: dict[tuple[str, ...], dict[Hashable, list[tuple[Doubt, Relation]]]] = {}
        self._by_name: list[tuple[Doubt, Relation, bool]] = []

    def add(self, earlier: Doubt, relation: Relation, validated: dict[str, Any] | None) -> None:
        """`validated` is what this gate's tool makes of the doubt's arguments, or None if they do not fit it."""
        entry, doubt = (earlier, relation), earlier.event
        if doubt.tool == ANY_TOOL or doubt.kind == "undo":
            self._by_name.append((*entry, True))
            return
        for key in {frozen(doubt.arguments), frozen(doubt.arguments if validated is None else validated)}:
            self._by_arguments.setdefault(key, []).append(entry)
        if relation == "vanished":
            if doubt.arguments:  # Its successor may take more, so the arguments that it had stand for an identity.
                key = frozen(list(doubt.arguments.values()))
                self._by_identity.setdefault(tuple(doubt.arguments), {}).setdefault(key, []).append(entry)
            return
        if validated is None or self._tool.identity is None:
            self._by_name.append((*entry, validated is None))
        if validated is not None:
            for names in _identities(self._tool, doubt, validated):
                key = frozen([validated[name] for name in names])
                self._by_identity.setdefault(names, {}).setdefault(key, []).append(entry)

    def matches(self, arguments: dict[str, Any], validated: dict[str, Any]) -> Iterator[Match]:
        """Each doubt once, the closest first."""
        seen: set[str] = set()
        for doubt, relation, by in self._candidates(arguments, validated):
            if doubt.id not in seen:
                seen.add(doubt.id)
                yield Match(doubt, relation, by)

    def _candidates(
        self, arguments: dict[str, Any], validated: dict[str, Any]
    ) -> Iterator[tuple[Doubt, Relation, Literal["arguments", "identity", "name"]]]:
        for key in (frozen(arguments), frozen(validated)):
            for entry in self._by_arguments.get(key, ()):
                yield *entry, "arguments"
        for names, entries in self._by_identity.items():
            for entry in entries.get(frozen([validated.get(name) for name in names]), ()):
                yield *entry, "identity"
        for doubt, relation, incomparable in self._by_name:
            # A tool that is safe to retry and declares no identity is held only where the calls cannot be compared.
            if incomparable or not may_retry(self._tool, doubt.event):
                yield doubt, relation, "name"


def _identities(tool: Rules, doubt: ev.Doubted, validated: dict[str, Any]) -> set[tuple[str, ...]]:
    """The arguments to compare. A deploy may have changed `identity`, so the old one and the new one both count.

    An argument that the earlier call left out is compared only if it was part of the identity then. Otherwise nothing
    shows what value that call had for it.
    """
    declared = [names for names in (doubt.identity, tool.identity) if names is not None]
    known = (doubt.arguments.keys() | set(doubt.identity or ())) & validated.keys()
    return {tuple(name for name in names if name in known) for names in declared}


def may_retry(tool: Rules, doubt: ev.Doubted) -> bool:
    """Whether the policy was `retry` both when the call started and now."""
    return tool.if_interrupted == doubt.policy == "retry"
