"""`ToolContext`: what a tool knows about its call, and how a resumable tool takes steps and waits."""

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Generic, Protocol, overload

from typing_extensions import TypeVar

from outlast.core.text import as_json, scrub
from outlast.errors import UsageError
from outlast.events import OperationKind
from outlast.toolsets.scratch import Scratch
from outlast.toolsets.values import Duration, checked_name, json_value

T = TypeVar("T")
DepsT = TypeVar("DepsT", default=Any)


class StepRunner(Protocol):
    """The runtime's side of a resumable call."""

    async def reach(
        self,
        kind: OperationKind,
        name: str,
        arguments: dict[str, Any],
        *,
        tool: Callable[..., Any] | None = None,
        until: Duration | datetime | None = None,
    ) -> Any:
        """The value of a step or a wait: from the journal if it is there, and otherwise once it has one."""


@dataclass(frozen=True)
class Callback:
    """An address for one answer from outside, such as a webhook's. `ctx.callback` makes it.

    The token reveals only the root session's id. It is masked for the model, in spans and in `outlast show`, but the
    journal holds it in full. A fork and a salvage need new tokens.
    """

    token: str
    """Whoever has this can answer, with `outlast.complete` or `POST /callbacks/{token}`."""
    _name: str = field(repr=False)
    _steps: StepRunner = field(repr=False, compare=False)

    async def wait(self, timeout: Duration | None = None) -> Any:
        """The answer's value, even if it came earlier. Raises `WaitExpired`, or `StepFailed` if it is an error."""
        return await self._steps.reach("callback", f"{self._name} answer", {"token": self.token}, until=timeout)


@dataclass(frozen=True)
class ToolContext(Generic[DepsT]):
    """A tool's parameter of this type is filled in by Outlast, and hidden from the model.

    Its methods work only in a `resumable` tool. Each takes a name, by which a later run of the tool finds the
    recorded result. A name has up to 200 printable characters, and one that is used again, as in a loop, is numbered.
    The value of a step, a signal, a callback or an answer has up to 1 MiB of JSON.

    The tool is suspended once no step is running and all its branches wait. A branch that then awaits something other
    than these methods gets 5 more seconds. After that it is cancelled, and it runs again when the call wakes.
    """

    idempotency_key: str
    """The same for each attempt at one call, and for no other call anywhere."""
    attempt: int
    session_id: str
    deps: DepsT
    """The caller's object. It is never stored."""
    root_id: str = ""
    """The session that the user ran. It differs from `session_id` inside a sub-agent."""
    call_id: str = ""
    """The id of this call in the journal."""
    steps: StepRunner | None = field(default=None, repr=False, compare=False)
    context: dict[str, Any] = field(default_factory=dict, hash=False)
    """The session's context, which a sub-agent shares. Changing this copy changes nothing."""
    tool: str = ""
    """The name of the tool that is called."""
    approved_by: tuple[str, ...] = ()
    """The names that were given with this call's approvals, also as a repeat."""
    scratch: Scratch | None = field(default=None, repr=False, compare=False)
    """Only for Outlast's own workspace tools."""

    async def step(self, name: str, tool: Callable[..., Any], /, **arguments: Any) -> Any:
        """Call a tool or a plain function as one effect, and return its value as its return type describes it.

        The tool's options apply, as they do to a model's call. Raises `StepFailed` if it fails or is denied, and
        `UsageError` if an argument would not arrive as it is given.

        A `datetime` keeps its offset, but not the name of its zone. Bytes that are not UTF-8 need pydantic's
        `Base64Bytes`. If the result is refused, the step's `undo` gets `None` as the output. If a recorded result no
        longer fits its type, the call waits for a person. A step cannot be resumable: to share code, call the other
        function with this `ctx`.
        """
        steps = self._resumable(name)
        if not callable(tool):
            raise UsageError(f"The step {name!r} needs a tool or a function, not {type(tool).__name__}.")
        return await steps.reach("step", name, arguments, tool=tool)

    async def sleep(self, name: str, until: Duration | datetime, /) -> None:
        """Wait for a number of seconds or a `timedelta`, or until a `datetime` with a time zone.

        A negative duration is a deadline that has passed. Once the deadline is recorded, later runs keep it.
        """
        await self._resumable(name).reach("timer", name, {}, until=until)

    async def wait(self, name: str, timeout: Duration | None = None) -> Any:
        """Take the oldest value that `Session.signal` has sent under this name. Raises `WaitExpired`."""
        return await self._resumable(name).reach("signal", name, {"name": name}, until=timeout)

    async def callback(self, name: str) -> Callback:
        """Make an unguessable address for one answer. It is on record before you can pass it to anyone."""
        steps = self._resumable(name)
        return Callback(await steps.reach("token", name, {}), name, steps)

    @overload
    async def ask(self, name: str, question: str, *, timeout: Duration | None = None) -> str: ...
    @overload
    async def ask(self, name: str, question: str, answer: type[T], timeout: Duration | None = None) -> T: ...
    @overload
    async def ask(self, name: str, question: str, answer: Any, timeout: Duration | None = None) -> Any: ...
    async def ask(self, name: str, question: str, answer: Any = str, timeout: Duration | None = None) -> Any:
        """Ask a person for a value of the type `answer`, which `Session.answer` gives. Raises `WaitExpired`."""
        from outlast.toolsets.hints import Shape

        steps, shape = self._resumable(name), Shape(answer, f"the answer to {name!r}")
        if not isinstance(question, str) or not question.strip():
            raise UsageError(f"The question {name!r} needs some text.")
        text = question
        while True:
            asked = json_value({"question": scrub(text), "schema": shape.schema}, f"The question {name!r}")
            value = await steps.reach("question", name, asked, until=timeout)
            try:
                return shape.parse(as_json(value))
            except ValueError as error:  # The type has a validator that its schema could not express.
                text = f"{question}\nThe last answer was not accepted: {error}"

    def _resumable(self, name: str) -> StepRunner:
        if self.steps is None:
            raise UsageError(
                "Steps and waits work only in the body of a tool that is declared with @tool(resumable=True), "
                "while an agent runs it."
            )
        checked_name(name, "a step or a wait")
        return self.steps
