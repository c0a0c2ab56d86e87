"""What a host hands to the guard, and what it gets back."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec

from outlast import events as ev
from outlast.core.operations.outcome import Succeeded
from outlast.core.text import as_json, clip, scrub
from outlast.core.values import Pending
from outlast.errors import OutlastError, UsageError
from outlast.toolsets import outcomes, results
from outlast.toolsets.tool import AnyTool, Tool, ToolOptions, named_arguments, problem_with
from outlast.toolsets.values import arguments_for

_NEED_AN_AGENT = ("resumable", "background", "undo", "enabled")


class Held(OutlastError):
    """A guarded call was not run, because a person must first answer `pending`. Make the call again after that."""

    def __init__(self, pending: Pending, scope: str) -> None:
        super().__init__(pending, scope)
        self.pending, self.scope = pending, scope

    def __str__(self) -> str:
        pending = self.pending
        return (
            f"This call was not run: it is held until a person decides. {pending.message} "
            "Tell the user. Do not decide it yourself, or reach the same effect in another way. "
            f"It is pending as {pending.id}, and `outlast pending {pending.session_id}` shows a person how to answer."
        )


@dataclass(frozen=True)
class HostCall:
    """One tool call, as its host sees it."""

    scope: str
    tool: str
    arguments: Mapping[str, Any]
    call_id: str | None = None
    reply: str | None = None
    """Names the model's reply, and no other. A call cannot have seen the results of the others in its reply."""
    seen: Sequence[str] | None = None
    """The call id of each real, successful result in the host's history. None if the history is not visible."""
    definition: AnyTool | ToolOptions | None = None
    unsaved: Sequence[str] = ()
    """The same for later results, which the host may yet lose. They count as seen for this call alone."""
    visible: Collection[str] | None = None
    """Those of them all that the model's request held, if the host may have trimmed or summarised some away."""
    inside: str | None = None
    """The idempotency key of a call in another process that has made this one."""
    keeps_trimmed_ids: bool = False
    """Whether `seen` also has the results that were trimmed away. One that it lacks was then lost, as by a rewind."""

    def checked(self, tool: AnyTool) -> "HostCall":
        """The same call, with nothing in it that a journal could not hold."""
        if not isinstance(self.arguments, Mapping):
            raise UsageError(f"The arguments of a call are a dict, not {clip(repr(self.arguments), 100)}.")
        if not all(isinstance(name, str | None) for name in (self.call_id, self.reply)):
            raise UsageError(f"call_id and reply are strings, not {clip(repr((self.call_id, self.reply)), 100)}.")
        return dataclasses.replace(
            self,
            arguments=arguments_for(tool.parameters, dict(self.arguments), f"The arguments of {self.tool}"),
            call_id=scrub(self.call_id) or None,
            reply=scrub(self.reply) or None,
            seen=None if self.seen is None else checked_ids(self.seen),
        )


def checked_options(tools: Mapping[str, ToolOptions] | None) -> dict[str, ToolOptions]:
    if not isinstance(tools, Mapping | None):
        raise UsageError('tools maps a name to @tool options, as in {"refund": {"identity": ["order"]}}.')
    for name, options in (tools or {}).items():
        guarded_tool(name, None, options)
    return dict(tools or {})


def checked_ids(seen: Sequence[str]) -> list[str]:
    if isinstance(seen, str):
        raise UsageError("seen is a list of call ids, not one string.")
    return list(seen)


class RecordedResult(NamedTuple):
    """What to tell the model about a call whose handler did not run just now."""

    value: Any
    is_error: bool = False
    is_notice: bool = False
    """Whether `value` is a notice about an earlier call, and not a result of this tool."""
    form: ev.ValueForm = "text"

    @property
    def text(self) -> str:
        return self.value if isinstance(self.value, str) else as_json(self.value)

    @classmethod
    def of(cls, event: ev.CallResult | ev.Resolved) -> "RecordedResult":
        is_notice = isinstance(event, ev.CallResult) and event.repeats is not None
        return cls(results.data_of(event), event.is_error, is_notice, event.form)


def stored_result(value: Any, encode: Callable[[Any], Any] = lambda value: value) -> Succeeded:
    """A value that a host's model will read. `encode` first takes it out of whatever its host has wrapped it in."""
    from outlast.toolsets.json_forms import shown

    try:
        return results.as_data(shown(encode(value)))
    except Exception as error:
        return outcomes.unencodable(error)


class _Unchecked:
    """The parameters of a host's own tool. The host validates them."""

    description = ""

    def __init__(self, names: Sequence[str]) -> None:
        self.schema: dict[str, Any] = {"properties": dict.fromkeys(names)}
        self.context_parameters: list[str] = []

    def validate(self, arguments: dict[str, Any]) -> dict[str, Any]:
        copy: dict[str, Any] = msgspec.json.decode(as_json(arguments))  # A handler must not change the record.
        return copy


def is_validated_by_host(tool: AnyTool) -> bool:
    return isinstance(tool.parameters, _Unchecked)


def _handled_by_host() -> None:
    """Stands in for the function of a host's own tool, which Outlast never calls."""


def guarded_tool(name: str, definition: AnyTool | ToolOptions | None, overrides: ToolOptions | None) -> AnyTool:
    """The tool whose options apply to a host's calls of this name."""
    if not isinstance(name, str) or not name:
        raise UsageError(f"A tool's name is a string that is not empty, not {name!r}.")
    if not isinstance(overrides, Mapping | None):
        raise UsageError(f"The options of the tool {name!r} are a dict of @tool options, not {overrides!r}.")
    given = definition.options if isinstance(definition, Tool) else definition or {}
    options: Any = {**given, **(overrides or {})}
    if refused := next((option for option in _NEED_AN_AGENT if options.get(option)), None):
        raise UsageError(f"The tool {name!r} cannot be guarded: `{refused}` works only in Outlast's own Agent.")
    if problem := problem_with(options):
        raise UsageError(f"The tool {name!r} is badly defined: {problem}.")
    if isinstance(definition, Tool):
        made = Tool(definition.function, definition.name, definition.parameters, options)
    else:
        made = Tool(_handled_by_host, "guarded", _Unchecked(named_arguments(options)), options)
    made.name = scrub(name)  # A host may allow names that a model's provider would not.
    return made
