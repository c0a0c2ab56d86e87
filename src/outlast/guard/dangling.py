"""What to put in a host's history for a call that has no result there."""

from outlast import events as ev
from outlast.core.operations.reconciliation import synthetic_result
from outlast.core.state.guarded import GuardedCall
from outlast.messages import Call
from outlast.reports.calls import CallHistory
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
        if found := operation.success:
            if call_id not in call.awaited:  # It was in doubt, and the host can see its outcome only from now on.
                tree.root.record(ev.Claimed(operation.id, call_id, shown=seen.count(call_id)))
            return RecordedResult.of(found)
        ruled_out = operation.doubt and operation.doubt.resolution and not operation.may_be_acting
        return synthetic("unknown" if operation.started and not ruled_out else "not_started")

    still_matters = await scope.read(lambda tree_state: any(map(is_wanted, calls_of(tree_state).calls.values())))
    if still_matters and (known := await scope.write(from_state)):
        return known
    history, newest = CallHistory(keep_final=False), None
    async for event in scope.events():
        for call in history.add(event):
            if isinstance(event, ev.Claimed) and (call.tool, event.call_id) == (tool, call_id):
                newest = call
    outcomes = [each for each in (newest.result, newest.happened) if each] if newest else []
    result = max(outcomes, key=lambda each: each.seq, default=None)
    # A call that is not on record may have been made before the guard was added.
    return RecordedResult.of(result) if result else synthetic("unknown", "unknown")
