"""Who makes a call, as the ledger must know it."""

from contextvars import ContextVar

from outlast.core.calls.facts import Claimant
from outlast.core.equality import fingerprint
from outlast.core.state.session import State
from outlast.runtime.schedules import FIRING_ID
from outlast.toolsets.context import ToolContext

running: ContextVar[tuple[ToolContext, ...]] = ContextVar("running_calls", default=())
"""The calls whose functions are running here, outermost first."""


def claimant(root: State, inside: str | None = None) -> Claimant:
    keys = [context.idempotency_key for context in running.get()]
    series = f"{root.id.rpartition('@')[0]}@" if FIRING_ID.fullmatch(root.id) else None
    return Claimant(
        root.id, root.start.agent, fingerprint(root.context), series, (*keys, inside) if inside else tuple(keys)
    )
