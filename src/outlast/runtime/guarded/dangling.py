"""What to put in a host's history for a call that has no result there."""

from outlast import events as ev
from outlast.core.operations.reconciliation import synthetic_result
from outlast.core.state.guarded import GuardedCall, success
from outlast.messages import Call
from outlast.runtime.guarded.requests import RecordedResult
from outlast.runtime.guarded.scopes import ScopeJournal, calls_of
from outlast.runtime.sessions.tree import TreeWriter


async def recorded(scope: ScopeJournal, call_id: str, tool: str, seen: list[str]) -> RecordedResult:
    """The call's own result if the journal has one. Otherwise a synthetic one, which says only what that proves."""

    def synthetic(outcome: ev.Outcome, reason: ev.ReconciliationReason = "exception-before-results") -> RecordedResult:
        return RecordedResult.of(synthetic_result(Call(call_id, call_id, tool, {}), reason, outcome))

    def is_wanted(call: GuardedCall) -> bool:
        return call.operation.tool == tool and any(claim.call_id == call_id for claim in call.claims)

    def from_state(tree: TreeWriter) -> RecordedResult | None:
        if (call := next(filter(is_wanted, reversed(calls_of(tree.state).calls.values())), None)) is None:
            return None
        operation = call.operation
        if found := success(operation):
            if call_id not in call.awaited:  # It was in doubt, and the host can see its outcome only from now on.
                tree.root.record(ev.Claimed(operation.id, call_id, shown=seen.count(call_id)))
            return RecordedResult.of(found)
        ruled_out = operation.resolution and not operation.may_be_acting
        return synthetic("unknown" if operation.started and not ruled_out else "not_started")

    still_matters = await scope.read(lambda tree_state: any(map(is_wanted, calls_of(tree_state).calls.values())))
    if still_matters and (known := await scope.write(from_state)):
        return known
    operations: set[str] = set()
    newest, result = None, None
    async for event in scope.events():
        if isinstance(event, ev.Proposed) and event.tool == tool:
            operations.add(event.call)
        elif isinstance(event, ev.Claimed) and event.call_id == call_id and event.call in operations:
            newest, result = event.call, result if event.call == newest else None
        elif isinstance(event, ev.CallResult | ev.Resolved) and event.call == newest:
            result = event if isinstance(event, ev.CallResult) or event.happened else result
    # A call that is not on record may have been made before the guard was added.
    return RecordedResult.of(result) if result else synthetic("unknown", "unknown")
