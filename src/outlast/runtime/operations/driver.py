"""Running one tool, asking its `verify`, and recording what came of it."""

import asyncio
import inspect
from functools import partial

from msgspec.structs import replace

from outlast import events as ev
from outlast.core import gate
from outlast.core.compaction import list_children
from outlast.core.context import more, to_show
from outlast.core.state import CallState, Doubt
from outlast.core.values import Happened, NotHappened
from outlast.messages import ToolMessage, text_of
from outlast.runtime import tracing
from outlast.runtime.jobs import Job
from outlast.runtime.scope import Scope
from outlast.runtime.sessions.journal import log
from outlast.runtime.sessions.locking import outcome_of, record_doubt, unsettled
from outlast.toolsets import outcomes
from outlast.toolsets.tool import AnyTool, ToolContext

VERIFY_SECONDS = 60


def answer(scope: Scope, result: ev.CallResult) -> None:
    shown = to_show(result.content, scope.agent.limits.result_chars)
    scope.journal.record(result if shown is None else replace(result, shown=shown))


async def run_tool(scope: Scope, call: CallState, tool: AnyTool, run: gate.Run) -> None:
    tree, id = scope.tree, call.call.id
    borrowed = run.key if run.key != call.key else None
    scope.journal.record(ev.CallStarted(id, tool.name, run.attempt, tool.if_interrupted, borrowed, tool.verifiable))
    if len(scope.state.open_turn.open) > 1:
        await asyncio.sleep(0)  # So that its siblings' starts share this sync.
    await scope.journal.sync()
    with tracing.tool_call(scope, call) as span:
        outcome = await _attempt(scope, id, tool, run)
        if span:
            span.returned(call.call, outcome)
    if isinstance(outcome, outcomes.Unknown):
        await record_doubt(tree, gate.doubt_about(call, scope.journal.id, outcome.cause))
        return
    earlier = [d.record for d in tree.root.state.doubts.values() if d.record.key == run.key and not d.resolution]
    if earlier and outcome.is_error:
        # A failed retry proves nothing of the attempt before it. The doubt stays, and with it the key.
        outcome = outcome._replace(content=f"{text_of(outcome.content)}\nAn earlier attempt may have taken effect.")
    else:
        for doubt in earlier:
            tree.admit(ev.Resolved(doubt.call, True, "retry", *outcome))
    answer(scope, ev.CallResult(id, tool.name, *outcome))


async def _attempt(scope: Scope, id: str, tool: AnyTool, run: gate.Run) -> outcomes.Known | outcomes.Unknown:
    context = ToolContext(run.key, run.attempt, scope.journal.id, scope.deps)
    arguments = run.arguments | dict.fromkeys(tool.parameters.context_parameters, context)
    job = Job(partial(tool.function, **arguments), tool.is_async)
    unsettled[id, run.attempt] = (job, tool)
    in_time = await scope.watch(job, lambda: scope.interrupted, tool.timeout)
    outcome = None
    if job.ending.done():
        del unsettled[id, run.attempt]
        outcome = outcome_of(job, tool)
    # An error raised on the way out of an interruption says nothing of the effect.
    if outcome is None or (not in_time and (isinstance(outcome, outcomes.Unknown) or outcome.is_error)):
        outcome = outcomes.Unknown(
            "it was interrupted" if scope.interrupted else f"it timed out after {tool.timeout} s"
        )
    return outcome


async def verify(scope: Scope, tool: AnyTool, doubt: Doubt) -> None:
    """Resolve the doubt if the tool's `verify` can."""
    record = doubt.record
    if tool.verify is None:
        return
    await scope.journal.sync()
    try:
        context = ToolContext(record.key, record.attempt, record.session_id, scope.deps)
        job = Job(
            partial(tool.verify, context, tool.validate(record.arguments)), inspect.iscoroutinefunction(tool.verify)
        )
        in_time = await scope.watch(job, lambda: scope.interrupted, VERIFY_SECONDS)
        found = job.future.result() if in_time and not job.future.cancelled() else None
    except Exception:
        log.warning("The verify of %s failed, so the outcome stays unknown.", tool.name, exc_info=True)
        return
    if isinstance(found, Happened):
        scope.tree.admit(ev.Resolved(record.call, True, "verify", *outcomes.returned(found.output)))
    elif isinstance(found, NotHappened):
        # A retry that began meanwhile makes the answer stale.
        if gate.trusts_absence(doubt):
            scope.tree.admit(ev.Resolved(record.call, False, "verify", attempt=record.attempt))
    elif found is not None:
        log.warning("The verify of %s returned %r, not Happened(...), NotHappened() or None.", tool.name, found)


def list_agents(scope: Scope, call: CallState) -> ev.CallResult:
    return ev.CallResult(call.call.id, call.call.name, list_children(scope.state) or "You have no sub-agents yet.")


async def read_result(scope: Scope, call: CallState, id: int, offset: int) -> ev.CallResult:
    await scope.journal.sync()
    event = await scope.journal.event(id)
    result = event.message if isinstance(event, ev.Imported) else event
    if not isinstance(result, ev.CallResult | ToolMessage) or id in scope.state.withheld:
        return gate.refusal(call.call, f"There is no result with id={id} to read.")
    whole = text_of(result.content)
    if not 0 <= offset < len(whole):
        return gate.refusal(call.call, f"The offset must be from 0 to {len(whole) - 1}.")
    end = offset + (scope.agent.limits.result_chars or len(whole))
    return ev.CallResult(
        call.call.id, call.call.name, whole[offset:end] + (more(id, end, len(whole)) if end < len(whole) else "")
    )
