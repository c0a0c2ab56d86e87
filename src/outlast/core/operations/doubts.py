"""A doubt says that an operation may have taken effect. How one is recorded, and how it is put into words."""

from outlast import events as ev
from outlast.core.operations.operation import Operation
from outlast.core.operations.reconciliation import synthetic_result
from outlast.core.text import as_json, clip
from outlast.core.tokens import mask
from outlast.messages import Call, Content, text_of

MAX_ATTEMPTS = 3
ANY_TOOL = "*"
CRASH = "its process stopped before a result was recorded"


def doubt_about(
    operation: Operation, session_id: str, agent_path: str, cause: str, left_running: bool = False
) -> ev.Doubted:
    """`agent_path` is the path of the agent that makes the call: see `TreeState.agent_path`."""
    started, proposal = operation.started, operation.proposal
    if reversal := (operation.parent or operation).reversal:  # The root's journal holds it, whoever made the call.
        session_id, agent_path = reversal.doubt.session_id, reversal.doubt.owner
    return ev.Doubted(
        operation.id,
        session_id,
        operation.tool,
        operation.arguments,
        operation.key,
        cause,
        max(operation.attempt, 1),
        started.policy if started else "report",
        left_running,
        agent_path,
        started.identity if started else None,
        "undo" if operation.kind == "undo" else "step" if operation.kind == "step" else "call",
        operation.parent.tool if operation.parent and proposal and proposal.private else None,
        match=started.match if started else None,
        scratch=started.scratch if started else None,
        charges=started.charges if started else (),
    )


def doubt_id(doubt: ev.Doubted) -> str:
    """Each attempt is a new question, so that a slow answer about the last one cannot free this one."""
    return doubt.call if doubt.attempt == 1 else f"{doubt.call}.{doubt.attempt}"


def trusts_absence(doubt: ev.Doubted) -> bool:
    """Whether a `NotHappened` from `verify` may let the call run again.

    It may not if the call could still be running, if its key is unknown and so cannot be looked up, or after so many
    attempts that the tool may be what kills its process.
    """
    return bool(doubt.key) and not doubt.left_running and doubt.attempt < MAX_ATTEMPTS


def closing_result(operation: Operation, reason: ev.ReconciliationReason) -> ev.CallResult:
    """The result for an operation that is not to run again. It says only what the journal proves."""
    if found := operation.happened:
        return ev.CallResult(operation.id, operation.tool, found.content, found.is_error, form=found.form)
    if doubt := operation.unresolved:
        return synthetic(operation, reason, "unknown", doubt.cause)
    if operation.started and operation.started.read_only:
        return synthetic(operation, reason, "not_started", "it was interrupted, and it only reads")
    return synthetic(operation, reason, "not_started")


def synthetic(
    operation: Operation, reason: ev.ReconciliationReason, outcome: ev.Outcome, cause: str = ""
) -> ev.CallResult:
    call = operation.call or Call(operation.id, operation.id, operation.tool, operation.arguments)
    return synthetic_result(call, reason, outcome, cause)


def refusal(operation: Operation, text: str) -> ev.CallResult:
    """An error result for a call that is not run. If an earlier attempt may have run, the result says that instead."""
    if operation.unresolved:
        return closing_result(operation, "exception-before-results")
    return ev.CallResult(operation.id, operation.tool, text, is_error=True)


def call_text(tool: str, arguments: dict[str, object]) -> str:
    return f"{tool}({clip(mask(as_json(arguments)), 2_000)})"


def signature(doubt: ev.Doubted) -> str:
    if doubt.tool == ANY_TOOL:
        return "(lost with part of the journal)"
    return ("to undo " if doubt.kind == "undo" else "") + call_text(doubt.tool, doubt.arguments)


def verdict(found: ev.Resolved | ev.CallResult) -> str:
    if isinstance(found, ev.Resolved) and not found.happened:
        return "did not take effect."
    return (
        f"{'ran and failed. Its error' if found.is_error else 'did take effect. Its output'}: {quoted(found.content)}"
    )


def quoted(output: Content) -> str:
    return clip(mask(text_of(output)), 10_000)
