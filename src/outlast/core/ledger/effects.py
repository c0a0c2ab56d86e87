"""One row of the ledger, as people and programs read it."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

from outlast.events import EffectState

ShownState = Literal["running", "done", "failed", "unknown", "undone"]
SHOWN_AS: dict[EffectState, ShownState] = {
    "running": "running", "parked": "running", "done": "done", "failed": "failed", "ruled_out": "failed",
    "unknown": "unknown", "undone": "undone",
}  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class Effect:
    """A call, a step or an undo that has started, and is not `read_only`."""

    id: str
    tool: str
    arguments: dict[str, Any]
    """Empty, like `output`, if they have been withheld."""
    output: Any
    """What it returned, or its error. None while there is neither."""
    state: ShownState
    """`running` includes a resumable call that waits, and `failed` one that was found not to have happened."""
    at: datetime
    """When it started."""
    session_id: str
    root_id: str
    """Another than `session_id` if a sub-agent made the call."""
    seq: int
    """Where the timeline of its session shows its start."""
    context: dict[str, Any]
    idempotency_key: str
    approved_by: tuple[str, ...]
    resolved_by: str | None
    """The person who said what became of it, or else `verify`, `retry` or `late_result`."""
    is_undo: bool = False
    """Whether it takes back a step. It then has that step's `tool` and `arguments`."""
