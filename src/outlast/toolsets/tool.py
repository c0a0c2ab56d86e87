"""A tool: a function, its schema, and what to do when a call of it is interrupted."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any, Generic, ParamSpec, Protocol, TypedDict, Unpack, get_args, overload

from typing_extensions import TypeVar

from outlast.core.ids import NAME
from outlast.errors import UsageError
from outlast.events import Policy

P = ParamSpec("P")
R = TypeVar("R")
DepsT = TypeVar("DepsT", default=Any)


@dataclass(frozen=True)
class ToolContext(Generic[DepsT]):
    """Filled in for a parameter of this type, and hidden from the model."""

    idempotency_key: str
    """The same for each attempt at one call, and for no other call anywhere."""
    attempt: int
    session_id: str
    deps: DepsT
    """The caller's object. It is never stored."""


class ToolOptions(TypedDict, total=False):
    if_interrupted: Policy
    verify: Callable[[ToolContext, dict[str, Any]], Any] | None
    identity: Sequence[str] | None
    approval: bool | Callable[[dict[str, Any]], object]
    timeout: float | None
    unknown_on: Iterable[type[BaseException]] | type[BaseException] | None


def problem_with(options: ToolOptions) -> str | None:
    """What would be wrong for any tool."""
    if strange := set(options) - set(ToolOptions.__annotations__):
        return f"there is no option {min(strange)!r}"
    if options.get("if_interrupted", "report") not in get_args(Policy):
        return f"if_interrupted must be one of {get_args(Policy)}"
    if (timeout := options.get("timeout")) is not None and not (isinstance(timeout, int | float) and timeout > 0):
        return "timeout must be a positive number of seconds"
    if (verify := options.get("verify")) is not None and not callable(verify):
        return "verify must be a function of (ctx, arguments)"
    if inspect.iscoroutinefunction(options.get("approval")):
        return "approval must be True, False or a plain function, not an async one"
    return None


class Parameters(Protocol):
    description: str
    schema: dict[str, Any]
    context_parameters: list[str]

    def validate(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """The function's keyword arguments. An error's message is for the model."""


class Tool(Generic[P, R]):
    """Made by `@tool`. Calling it calls the function, with no journal."""

    def __init__(self, function: Callable[P, R], name: str, parameters: Parameters, options: ToolOptions) -> None:
        self.function, self.name, self.parameters = function, name, parameters
        self.description = parameters.description
        self.is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
        self.if_interrupted = options.get("if_interrupted", "report")
        self.verify = options.get("verify")
        self.approval = options.get("approval", False)
        self.timeout = options.get("timeout")
        identity, unknown_on = options.get("identity"), options.get("unknown_on")
        self.identity = None if identity is None else (identity,) if isinstance(identity, str) else tuple(identity)
        self.unknown_on = (
            None if unknown_on is None else tuple(unknown_on) if isinstance(unknown_on, Iterable) else (unknown_on,)
        )
        if problem := self._problem(options):
            raise UsageError(f"The tool {name!r} is badly defined: {problem}.")

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.function(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<tool {self.name}>"

    @property
    def verifiable(self) -> bool:
        return self.verify is not None

    def validate(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return self.parameters.validate(arguments)

    def needs_approval(self, validated: dict[str, Any]) -> bool:
        # A copy, so that what runs is what was recorded.
        return bool(self.approval(dict(validated)) if callable(self.approval) else self.approval)

    def _problem(self, options: ToolOptions) -> str | None:
        if not NAME.fullmatch(self.name):
            return "a name has 1 to 64 ASCII letters, digits, '_' and '-'; set one with tool(function, name=...)"
        if inspect.isgeneratorfunction(self.function) or inspect.isasyncgenfunction(self.function):
            return "it must return its result, not yield it"
        if missing := set(self.identity or ()) - set(self.parameters.schema.get("properties", ())):
            return f"identity names {min(missing)!r}, which is not among its arguments"
        if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in self.unknown_on or ()):
            return "unknown_on must hold exception types"
        return problem_with(options)


AnyTool = Tool[..., Any]


class Toolset(ABC):
    """Tools that need a connection. It is held while a turn runs, and not while it waits."""

    @abstractmethod
    def connect(self) -> AbstractAsyncContextManager[Sequence[AnyTool]]: ...


@overload
def tool(
    function: Callable[P, R], /, *, name: str | None = None, description: str | None = None,
    **options: Unpack[ToolOptions],
) -> Tool[P, R]: ...  # fmt: skip
@overload
def tool(
    *, name: str | None = None, description: str | None = None, **options: Unpack[ToolOptions]
) -> Callable[[Callable[P, R]], Tool[P, R]]: ...
def tool(
    function: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    description: str | None = None,
    **options: Unpack[ToolOptions],
) -> Any:
    """Make a tool of a function, sync or async. Its hints and docstring give the schema.

    Args:
        if_interrupted: For a call that started and has no result: `report` that to the model, `retry` it under the
            same key, or `ask` a person.
        verify: `verify(ctx, arguments)` looks up what became of such a call: `Happened(output)`, `NotHappened()`, or
            `None` if it cannot tell.
        identity: The arguments that make two calls the same action. Without it, an unknown outcome holds every new
            call of the tool.
        approval: Whether a person must approve a call: a bool, or a function of the validated arguments.
        timeout: Seconds after which the outcome counts as unknown.
        unknown_on: The exception types that leave the outcome unknown, in place of timeouts and lost connections.
    """

    def make(function: Callable[..., Any]) -> AnyTool:
        from outlast.toolsets.hints import Signature

        if isinstance(function, Tool):
            function = function.function
        if not callable(function):
            raise UsageError(f"A tool must be a function, not {function!r}.")
        called = name or str(getattr(getattr(function, "func", function), "__name__", type(function).__name__))
        made = Tool(function, called, Signature(function, called, ToolContext), options)
        made.description = made.description if description is None else description
        return made

    return make if function is None else make(function)
