"""Events of earlier formats, as the present one would have written them. No other code knows those formats."""

import re
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from outlast import events as ev

_CHILD_ID = re.compile(r"(.+-)?[0-9a-f]{16}")


def _wait(wait: ev.CallWaiting) -> ev.CallWaiting:
    """Format 1 names no kind. A wait that is for no doubt is for approval."""
    return replace(wait, kind="approval") if wait.kind == "doubt" and wait.doubt is None else wait


def _doubt(doubt: ev.Doubted) -> ev.Doubted:
    """Format 1 names no owner. A sub-agent's stays unknown, since the id of its session does not give its path."""
    is_roots = doubt.owner == ev.UNKNOWN_AGENT and not _CHILD_ID.fullmatch(doubt.session_id)
    return replace(doubt, owner="") if is_roots else doubt


UPGRADES: dict[type[ev.Event], Callable[[Any], ev.Event]] = {ev.CallWaiting: _wait, ev.Doubted: _doubt}
"""Each leaves an event of the present format as it is, since a line does not say which format it has."""


def upgraded(event: ev.Event) -> ev.Event:
    upgrade = UPGRADES.get(type(event))
    return upgrade(event) if upgrade else event
