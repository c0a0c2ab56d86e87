"""One row of the ledger, as people and programs read it."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal


@dataclass(frozen=True, kw_only=True)
class Effect:
    """A call, a step or an undo that has started, and is not `read_only`."""

    id: str
    tool: str
    arguments: dict[str, Any]
    output: Any
    state: Literal["running", "done", "failed", "unknown", "undone"]
    at: datetime
    """When it started."""
    session_id: str
    context: dict[str, Any]
    idempotency_key: str
    approved_by: tuple[str, ...]
    resolved_by: str | None
    """The person who said what became of it, or else `verify`, `retry` or `late_result`."""
