"""Check and repair the plain message lists that providers take. Needs no agent, and does no I/O."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from outlast.history.draft import Change, Problem
from outlast.history.formats import Format, mend

__all__ = ["Change", "Format", "Problem", "Repaired", "check", "repair"]


class Repaired(Struct, frozen=True):
    """A history that has no errors left, and the changes that made it so."""

    messages: list[dict[str, Any]]
    """A new list. Whatever needed no change is shared with the input, not copied."""
    changes: list[Change]


def check(messages: Sequence[Any], *, format: Format) -> list[Problem]:
    """What a provider would refuse (errors) or might (warnings), in order. Raises `UsageError` for a non-history."""
    return sorted(mend(messages, format).problems, key=_position)


def repair(messages: Sequence[Any], *, format: Format) -> Repaired:
    """Repair every error that `check` finds, and leave the warnings. The input is not changed."""
    draft = mend(messages, format)
    return Repaired(draft.write() if draft.changes else list(messages), sorted(draft.changes, key=_position))


def _position(finding: Problem | Change) -> tuple[int, int]:
    return finding.index, -1 if finding.part is None else finding.part
