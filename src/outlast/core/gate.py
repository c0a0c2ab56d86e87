"""What comes next for one open call: the table of interrupted calls, the gate, and approvals."""

from collections.abc import Callable, Container, Mapping
from typing import Any, NamedTuple, Protocol

from outlast import events as ev
from outlast.core.reconciliation import synthetic_result
from outlast.core.state import CallState, Doubt, State
from outlast.core.text import as_json, clip, describe
from outlast.messages import Call, text_of

MAX_ATTEMPTS = 3
ANY_TOOL = "*"
CRASH = "its process stopped before a result was recorded"


class Rules(Protocol):
    """What a decision may know of a tool."""

    if_interrupted: ev.Policy
    identity: tuple[str, ...] | None

    @property
    def verifiable(self) -> bool: ...

    def validate(self, arguments: dict[str, Any]) -> dict[str, Any]: ...

    def needs_approval(self, validated: dict[str, Any]) -> bool: ...


class Run(NamedTuple):
    arguments: dict[str, Any]
    key: str
    attempt: int


class Verify(NamedTuple):
    doubt: Doubt


CallStep = Run | Verify | ev.CallWaiting | ev.CallResult


def next_for_call(
    call: CallState, root: State, tools: Mapping[str, Rules], verified: Container[str], is_open: Callable[[str], bool]
) -> CallStep:
    """An event to record, or an effect. A started call must have its doubt on record: see `undoubted`.

    `verified` holds the calls that `verify` has been asked about, for this call's sake, to no avail.
    """
    tool = tools.get(call.call.name)
    if call.attempt and (step := _after_interruption(call, root.doubts[call.call.id], tool, verified)):
        return step
    if call.call.fault:
        return refusal(call.call, call.call.fault)
    if tool is None:
        known = ", ".join(tools) or "none"
        return refusal(
            call.call, f"There is no tool named {call.call.name}, so it was not run. The tools are: {known}."
        )
    try:
        arguments = tool.validate(call.call.arguments)
    except Exception as error:
        return refusal(call.call, f"The arguments are invalid, so the call was not run. {error}")
    if call.attempt:
        return Run(arguments, call.key, call.attempt + 1)
    return _first_start(call, root, tool, arguments, verified, is_open)


def refusal(call: Call, text: str) -> ev.CallResult:
    return ev.CallResult(call.id, call.name, text, is_error=True)


def undoubted(call: CallState, root: State) -> bool:
    """Whether a call that is not running has a start that the root knows nothing of."""
    doubt = root.doubts.get(call.call.id)
    return call.attempt > 0 and (doubt is None or (doubt.record.attempt < call.attempt and not succeeded(doubt)))


def succeeded(doubt: Doubt | None) -> bool:
    """Whether some attempt is known to have worked, which leaves nothing to doubt about a later one."""
    return bool(doubt and (found := _happened(doubt)) and not found.is_error)


def doubt_about(call: CallState, session_id: str, cause: str, left_running: bool = False) -> ev.Doubted:
    made = call.call
    attempt = max(call.attempt, 1)
    return ev.Doubted(
        made.id, session_id, made.name, made.arguments, call.key, cause, attempt, call.policy, left_running
    )


def trusts_absence(doubt: Doubt) -> bool:
    """Whether `verify` may free a call.

    A thread may yet act, a key that is not known cannot be looked up, and a tool that kills its host needs a person.
    """
    return bool(doubt.record.key) and not doubt.record.left_running and doubt.record.attempt < MAX_ATTEMPTS


def closing_result(call: CallState, root: State, reason: ev.ReconciliationReason) -> ev.CallResult:
    """The result for a call that is not to run again."""
    doubt = root.doubts[call.call.id] if call.attempt else None
    if doubt and (found := _happened(doubt)):
        return ev.CallResult(call.call.id, call.call.name, found.content, found.is_error)
    if doubt and not doubt.resolution:
        return synthetic_result(call.call, reason, "unknown", doubt.record.cause)
    return synthetic_result(call.call, reason, "not_started")


def _happened(doubt: Doubt) -> ev.Resolved | None:
    return doubt.resolution if doubt.resolution and doubt.resolution.happened else None


def _after_interruption(call: CallState, doubt: Doubt, tool: Rules | None, verified: Container[str]) -> CallStep | None:
    """None if the call may run again."""
    if found := _happened(doubt):
        return ev.CallResult(call.call.id, call.call.name, found.content, found.is_error)
    if doubt.resolution:
        return None
    if tool and tool.verifiable and call.call.id not in verified:
        return Verify(doubt)
    policies = {call.policy, tool.if_interrupted if tool else "report"}
    if "ask" in policies or call.attempt >= MAX_ATTEMPTS:
        return ev.CallWaiting(call.call.id, call.call.name, doubt=call.call.id)
    if tool and policies == {"retry"} and _validated(tool, call.call.arguments) is not None:
        return None
    return synthetic_result(call.call, "exception-before-results", "unknown", doubt.record.cause)


def _first_start(
    call: CallState,
    root: State,
    tool: Rules,
    arguments: dict[str, Any],
    verified: Container[str],
    is_open: Callable[[str], bool],
) -> CallStep:
    id, name = call.call.id, call.call.name
    decision = root.decisions.get(id)
    if decision and not decision.approved:
        reason = f" The reason given: {decision.reason}" if decision.reason else ""
        return refusal(call.call, f"A person denied this call, so it was not run.{reason}")
    run = Run(arguments, call.key, 1)
    for doubt, equal in _doubts_against(call, root, tool, arguments):
        repeatable = equal and _retries(tool, doubt) and doubt.record.attempt < MAX_ATTEMPTS
        if found := _happened(doubt):
            if not decision:
                return _already_done(call.call, doubt, found, equal)
        elif doubt.resolution or repeatable:
            # A call that could be, or was, run again in its own right keeps its key to itself.
            closed = doubt.resolution.news if doubt.resolution else not is_open(doubt.record.call)
            if equal and closed and doubt.record.key:
                run = Run(arguments, doubt.record.key, doubt.record.attempt + 1)
        elif not decision:
            if tool.verifiable and doubt.record.tool == name and doubt.record.call not in verified:
                return Verify(doubt)
            return ev.CallWaiting(id, name, doubt=doubt.record.call)
    if decision:
        return run
    try:
        return ev.CallWaiting(id, name) if tool.needs_approval(arguments) else run
    except Exception as error:
        return ev.CallWaiting(id, name, detail=f"Its approval function raised {clip(describe(error), 300)}")


def _doubts_against(call: CallState, root: State, tool: Rules, arguments: dict[str, Any]) -> list[tuple[Doubt, bool]]:
    """The doubts that stood when the call was asked for and that it may repeat, each with whether it is equal."""
    found = []
    for doubt in root.doubts.values():
        stood = doubt.since <= call.as_of and (not doubt.resolution or doubt.resolution.seq > call.as_of)
        if not stood or doubt.record.tool not in (call.call.name, ANY_TOOL):
            continue
        earlier = _validated(tool, doubt.record.arguments) if doubt.record.tool != ANY_TOOL else None
        equal = earlier is not None and (doubt.record.arguments == call.call.arguments or earlier == arguments)
        if earlier is None or equal:
            found.append((doubt, equal))
        elif tool.identity is None:
            if not _retries(tool, doubt):
                found.append((doubt, False))
        elif all(earlier.get(name) == arguments.get(name) for name in tool.identity):
            found.append((doubt, False))
    return sorted(found, key=lambda entry: not entry[1])


def _retries(tool: Rules, doubt: Doubt) -> bool:
    return tool.if_interrupted == doubt.record.policy == "retry"


def _validated(tool: Rules, arguments: dict[str, Any]) -> dict[str, Any] | None:
    try:
        return tool.validate(arguments)
    except Exception:  # A deploy has changed the schema.
        return None


def _already_done(call: Call, doubt: Doubt, found: ev.Resolved, equal: bool) -> ev.CallResult:
    text = f"This call was not run, because the earlier call {signature(doubt.record)} {verdict(found)}"
    if not equal:
        text += "\nThe two calls differ. If you meant this one as a separate action, ask for it again."
    return ev.CallResult(call.id, call.name, text, found.is_error)


def signature(doubt: ev.Doubted) -> str:
    if doubt.tool == ANY_TOOL:
        return "(lost with part of the journal)"
    return f"{doubt.tool}({clip(as_json(doubt.arguments), 2_000)})"


def verdict(resolution: ev.Resolved) -> str:
    if not resolution.happened:
        return "did not take effect."
    ending = "ran and failed. Its error" if resolution.is_error else "did take effect. Its output"
    return f"{ending}: {clip(text_of(resolution.content), 10_000)}"
