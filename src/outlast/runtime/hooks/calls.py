"""The `call` and `result` hooks. Those of an agent also cover its steps and its sub-agents."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import msgspec

from outlast import events as ev
from outlast.core.operations import amendments
from outlast.core.operations.doubts import refusal
from outlast.core.operations.operation import Operation
from outlast.core.operations.outcome import AttemptOutcome, Failed, KnownOutcome, Succeeded, Unknown
from outlast.core.text import as_json, clip
from outlast.messages import ToolCall, text_of
from outlast.runtime.agent_run import AgentRun
from outlast.runtime.hooks.asking import Asker, plain
from outlast.runtime.jobs import called
from outlast.toolsets.context import ToolContext
from outlast.toolsets.hooks import Hook, Refuse, Replace
from outlast.toolsets.outcomes import content_of
from outlast.toolsets.tool import AnyTool
from outlast.toolsets.values import arguments_for

DISABLED = "This tool is not available now, so the call was not run."
_CUT_MARGIN = 100
"""A long cause reaches a hook cut short, and no hook can recognise half a card number. So its end is dropped."""


def is_disabled(run: AgentRun, tool: AnyTool) -> bool:
    return run.tools.get(tool.name) is tool and not run.state.open_turn.enabled.get(tool.name, True)


def is_private_switch(run: AgentRun, tool: AnyTool) -> bool:
    """Whether it has an `enabled` that was not asked when the turn began, since only a step knows of the tool."""
    return tool.enabled is not None and run.tools.get(tool.name) is not tool


async def check(run: AgentRun, operation: Operation, tool: AnyTool, asker: Asker) -> ev.Event:
    """The answer of all the hooks about a call whose arguments are valid."""
    from outlast.toolsets.json_forms import shown as show

    def fitting(value: Any) -> dict[str, Any]:
        if isinstance(value, ToolCall) and value.name != tool.name:
            raise ValueError("A hook can replace the arguments of a call, but not its tool.")
        given = value.arguments if isinstance(value, ToolCall) else value
        if not isinstance(given, Mapping):
            raise TypeError("A call's replacement is a dict of all its arguments, or a ToolCall.")
        kept = amendments.unchanged(given, validated)
        replaced = amendments.restored(given, validated, arguments)
        replaced = arguments_for(tool.parameters, replaced, "The replacement", kept=kept)
        tool.validate(replaced)
        return arguments if given == validated else replaced

    arguments, validated = operation.arguments, dict[str, Any]()
    if is_private_switch(run, tool):
        answer = await asker.ask(partial(_if_enabled, tool), None, fitting)
        if isinstance(answer, Refuse):
            return refusal(operation, DISABLED)
    for hook in run.call_hooks:
        # A hook judges the values that the tool would get: the number 500, even if the model wrote "500".
        validated = show(tool.validate(arguments))
        shown = ToolCall(operation.id, tool.name, msgspec.json.decode(as_json(validated)))
        answer = await asker.ask(hook, shown, fitting)
        if isinstance(answer, Refuse):
            return refusal(operation, f"This call was refused, so it was not run: {answer.reason}")
        if answer:
            arguments = answer.value
    return ev.CallChecked(operation.id) if arguments == operation.arguments else ev.CallEdited(operation.id, arguments)


async def _if_enabled(tool: AnyTool, context: ToolContext, _: None) -> Refuse | None:
    return None if tool.enabled and await called(tool.enabled, context) else Refuse(DISABLED)


async def result(hooks: tuple[Hook, ...], context: ToolContext, known: KnownOutcome) -> KnownOutcome:
    """The result as it may be stored. Nothing interrupts these hooks, since the result would be lost."""
    for hook in hooks:
        answer = await Asker("result", context).ask(hook, plain(known.content), partial(_replacing, known))
        if isinstance(answer, Refuse):
            if isinstance(known, Failed):
                return Failed(f"The call failed, and its error was withheld: {answer.reason}")
            # It does not become an error, since a model that reads an error would run the call again.
            return Succeeded(f"The call did run, but its result was withheld: {answer.reason}", "unusable")
        if isinstance(answer, Replace):
            known = answer.value
    return known


async def outcome(hooks: tuple[Hook, ...], context: ToolContext, ended: AttemptOutcome) -> AttemptOutcome:
    """As `result`, for an attempt. The hooks also see the cause of an unknown outcome, if that quotes an error."""
    if not isinstance(ended, Unknown):
        return await result(hooks, context, ended)
    if not ended.quotes_error:
        return ended
    cause = await result(hooks, context, Succeeded(ended.cause))
    if not isinstance(cause, Succeeded) or cause.form == "unusable":
        return Unknown("it raised an error that was withheld", ended.left_running)
    text = text_of(cause.content)
    is_cut = ended.cause.endswith("…") and text.endswith("…")
    return Unknown(clip(text, max(len(text) - _CUT_MARGIN, 1)) if is_cut else text, ended.left_running)


def _replacing(original: KnownOutcome, value: Any) -> KnownOutcome:
    """A step whose value was JSON goes on getting JSON, as long as the new text can be read as that."""
    content = content_of(value)
    if isinstance(original, Failed):
        return Failed(content)
    if not isinstance(content, str):
        return Succeeded(content, "unusable")
    if isinstance(value, str) and original.form not in ("json", "verbatim"):
        return Succeeded(content, original.form)
    try:
        msgspec.json.decode(content, type=msgspec.Raw)
    except (ValueError, RecursionError):
        return Succeeded(content)
    return Succeeded(content, "verbatim" if original.form == "verbatim" else "json")
