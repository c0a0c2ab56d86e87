"""What a session and its sub-agents wait for, apart from people."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

from outlast.core.tree.state import TreeState
from outlast.reports.wording import subject


@dataclass(frozen=True)
class Wait:
    """An open timer, signal, callback or background task."""

    session_id: str
    operation: str
    """Its id, which `Session.signal` takes as `wait`."""
    kind: str
    """`timer`, `signal`, `callback` or `task`."""
    title: str
    tool: str
    """The tool that waits, or that runs in the background."""
    arguments: dict[str, Any]
    """Those of that tool's call."""
    until: datetime | None = None
    signal: str | None = None
    """The name of the signal that it waits for."""
    token: str | None = None
    """The secret with which its callback is answered."""


def open_waits(tree: TreeState) -> list[Wait]:
    found = []
    for state, each in () if tree.root.end else tree.open_operations():
        proposal, parent, wait = each.proposal, each.parent, each.wait
        if each.receipt:
            found.append(Wait(state.id, each.id, "task", f"Task {each.id}", each.tool, each.arguments))
        elif proposal and parent and wait and each.kind in ("timer", "signal", "callback"):
            call = parent.tool, parent.arguments
            signal, token = each.arguments.get("name"), each.arguments.get("token")
            found.append(Wait(state.id, each.id, each.kind, subject(proposal), *call, wait.until, signal, token))
    return found
