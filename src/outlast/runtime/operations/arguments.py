"""The arguments that an operation runs with."""

from typing import Any

from outlast.core.calls import starting
from outlast.core.calls.facts import Facts
from outlast.core.operations.operation import Operation
from outlast.toolsets.tool import AnyTool


def validated_arguments(tool: AnyTool, operation: Operation, facts: Facts) -> dict[str, Any]:
    """The function's keyword arguments. This also sets `facts.shown`, or `facts.problem` if they are invalid."""
    try:
        arguments = tool.validate(operation.arguments)
        if tool.approval or operation.questions:
            arguments, facts.shown = _as_shown(tool, operation, arguments)
        return arguments
    except Exception as error:
        facts.problem = f"The arguments are invalid, so the call was not run. {error}"
        return {}


def _as_shown(tool: AnyTool, operation: Operation, arguments: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """A default that is made afresh each time, such as a UUID, keeps the value that the person was shown."""
    from outlast.toolsets.hints import jsonable

    shown, asked = jsonable(arguments), starting.last_approval(operation)
    if asked and asked.arguments not in (None, shown):
        again, approved = jsonable(tool.validate(operation.arguments)), asked.arguments or {}
        if fresh := {name: approved[name] for name in shown if name in approved and again.get(name) != shown[name]}:
            arguments = tool.validate(operation.arguments | fresh)
            shown = jsonable(arguments)
    return arguments, shown
