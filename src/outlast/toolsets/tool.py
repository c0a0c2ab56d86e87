"""A tool: a function, its schema, and what to do when a call of it is interrupted."""

import functools
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from typing import Any, Generic, Literal, ParamSpec, Protocol, TypedDict, TypeVar, Unpack, get_args, overload

from outlast.core.ids import NAME
from outlast.core.ledger.caps import Cap
from outlast.errors import UsageError
from outlast.events import Policy
from outlast.toolsets.context import ToolContext
from outlast.toolsets.values import Duration, seconds_of

P = ParamSpec("P")
R = TypeVar("R")
ExceptionTypes = Iterable[type[BaseException]] | type[BaseException] | None
SETTLE_SECONDS = 60.0
CONTEXT = "context."
_DURATIONS = ("timeout", "settle", "approval_timeout")


class ToolOptions(TypedDict, total=False):
    if_interrupted: Policy
    verify: Callable[[ToolContext, dict[str, Any]], Any] | None
    identity: Sequence[str] | None
    once: bool | Duration | None
    caps: Sequence[Cap]
    concurrency: int | None
    approval: int | Callable[[dict[str, Any]], object] | Callable[[dict[str, Any], ToolContext], object]
    timeout: Duration | None
    unknown_on: ExceptionTypes
    fails_on: ExceptionTypes
    settle: Duration
    read_only: bool
    aliases: Sequence[str]
    approval_timeout: Duration | None
    resumable: bool
    undo: Callable[[ToolContext, dict[str, Any], Any], Any] | None
    background: bool
    enabled: Callable[[ToolContext], object] | None


def problem_with(options: ToolOptions) -> str | None:
    """What would be wrong for any tool."""
    if strange := set(options) - set(ToolOptions.__annotations__):
        return f"there is no option {min(strange)!r}"
    if options.get("if_interrupted", "report") not in get_args(Policy):
        return f"if_interrupted must be one of {get_args(Policy)}"
    for name in _DURATIONS:
        try:
            if (given := options.get(name)) is not None and not seconds_of(given) and name != "settle":
                raise UsageError
        except UsageError:
            return f"{name} must be a positive number of seconds, or a timedelta"
    if not all(isinstance(options.get(name, False), bool) for name in ("read_only", "resumable", "background")):
        return "read_only, resumable and background must be True or False"
    if not all(isinstance(alias, str) and NAME.fullmatch(alias) for alias in _listed(options.get("aliases")) or ()):
        return "aliases must hold the tool's earlier names"
    if (undo := options.get("undo")) is not None and not callable(undo):
        return "undo must be a function of (ctx, arguments, output)"
    if options.get("read_only") and (options.get("verify") or undo or options.get("if_interrupted") == "ask"):
        return "a read_only tool has no effect to verify, undo or ask about"
    if options.get("resumable") and (options.get("timeout") or options.get("read_only") or undo):
        return "timeout, read_only and undo belong on the steps of a resumable tool"
    if (verify := options.get("verify")) is not None and not callable(verify):
        return "verify must be a function of (ctx, arguments)"
    if (enabled := options.get("enabled")) is not None and not callable(enabled):
        return "enabled must be a function of (ctx)"
    if (once := options.get("once")) not in (None, False):
        if options.get("identity") is None:
            return "once needs an identity, which says what it is that happens once"
        with suppress(UsageError):
            once = once is True or seconds_of(once) > 0
        if once is not True:
            return "once must be True, False, or a positive number of seconds or a timedelta"
    if (most := options.get("concurrency")) is not None and (type(most) is not int or most < 1):
        return "concurrency must be a whole number from 1 up"
    if most and options.get("resumable"):
        return "concurrency belongs on the steps of a resumable tool"
    if not all(isinstance(cap, Cap) for cap in _listed(options.get("caps")) or ()):
        return "caps must be a list of Cap"
    if options.get("read_only") and (options.get("once") or options.get("caps")):
        return "a read_only tool is not in the ledger, so it can have neither once nor caps"
    return None


def _listed(given: Any) -> tuple[Any, ...] | None:
    """An option that takes several values also takes one."""
    if given is None:
        return None
    return tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)


def named_arguments(options: ToolOptions) -> list[str]:
    """Those that `identity` and `caps` refer to. They name a part of the session's context as `context.KEY`."""
    caps = [cap for cap in _listed(options.get("caps")) or () if isinstance(cap, Cap)]
    names = [*(_listed(options.get("identity")) or ()), *(name for cap in caps for name in cap.by)]
    return [name for name in names if not str(name).startswith(CONTEXT)] + [cap.sum for cap in caps if cap.sum]


def approvers(said: object) -> int:
    """How many people must approve, by the value of `approval` or the answer of its function."""
    return said if type(said) is int and said >= 0 else int(bool(said))


def _requires_two(function: Callable[..., Any]) -> bool:
    """A second parameter with a default, as in `lambda args, limit=100: ...`, is not meant for `ctx`."""
    try:
        inspect.signature(function).bind(None)
    except TypeError:
        return True
    except ValueError:  # A built-in with no signature.
        pass
    return False


class Parameters(Protocol):
    description: str
    schema: dict[str, Any]
    context_parameters: list[str]

    def validate(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """The function's keyword arguments. An error's message is for the model."""


class Tool(Generic[P, R]):
    """Made by `@tool`. Calling it calls the function, with no journal."""

    kind: Literal["function", "delegation", "builtin"] = "function"
    """The runtime answers the calls of a sub-agent or of one of its own tools in other ways."""
    folder: str | None = None
    """The folder of this machine that it acts on, as a workspace's tools do.

    The folder is part of its identity, in which text is compared exactly. Its calls keep the order of their reply.
    Each attempt gets a `ctx.scratch`, and its `verify` may wait for as long as that attempt's work goes on.
    """

    def __init__(self, function: Callable[P, R], name: str, parameters: Parameters, options: ToolOptions) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function, self.name, self.parameters = function, name, parameters
        self.__name__: str = name
        self.description = parameters.description
        self.is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
        self.if_interrupted = options.get("if_interrupted", "report")
        self.verify, self.undo = options.get("verify"), options.get("undo")
        self.approval: int | Callable[..., object] = options.get("approval", False)
        self.enabled = options.get("enabled")
        self.bound: dict[str, Any] = getattr(parameters, "bound", {})
        """What a `functools.partial` has set. `approval`, `verify` and `undo` get it, but no model or journal does."""
        identity = _listed(options.get("identity"))
        self.context_identity = tuple(name for name in identity or () if str(name).startswith(CONTEXT))
        fixed = (*self.bound, *self.context_identity)
        self.identity: tuple[str, ...] | None = identity and tuple(name for name in identity if name not in fixed)
        """The arguments in it that a call can choose."""
        self.caps: tuple[Cap, ...] = _listed(options.get("caps")) or ()
        self.options, self.concurrency = options, options.get("concurrency")
        self.aliases: tuple[str, ...] = _listed(options.get("aliases")) or ()
        self.unknown_on: tuple[type[BaseException], ...] | None = _listed(options.get("unknown_on"))
        self.fails_on: tuple[type[BaseException], ...] | None = _listed(options.get("fails_on"))
        self.read_only, self.resumable = options.get("read_only", False), options.get("resumable", False)
        self.background = options.get("background", False)
        if problem := self._problem(options):
            raise UsageError(f"The tool {name!r} is badly defined: {problem}.")
        once = options.get("once")
        self.once: float | bool | None = once if isinstance(once, bool | None) else seconds_of(once)
        timeout, settle, expiry = (None if (d := options.get(name)) is None else seconds_of(d) for name in _DURATIONS)
        self.timeout, self.approval_timeout = timeout, expiry
        self.settle = SETTLE_SECONDS if settle is None else settle

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.function(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<tool {self.name}>"

    @property
    def __signature__(self) -> inspect.Signature:
        """Other frameworks make their schema from this, so it leaves out the `ToolContext` parameter."""
        whole, hidden = inspect.signature(self.function), self.parameters.context_parameters
        return whole.replace(parameters=[each for each in whole.parameters.values() if each.name not in hidden])

    @property
    def names(self) -> tuple[str, ...]:
        """Its name, and its earlier ones."""
        return (self.name, *self.aliases)

    @property
    def verifiable(self) -> bool:
        return self.verify is not None

    @property
    def undoable(self) -> bool:
        return self.undo is not None

    @property
    def may_need_approval(self) -> bool:
        return bool(self.approval)

    def validate(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return self.parameters.validate(arguments)

    def approval_call(self, validated: dict[str, Any], context: ToolContext) -> functools.partial[object] | None:
        """Its `approval` function with the arguments filled in, if it has one."""
        if not callable(self.approval):
            return None
        arguments = self.bound | validated  # A copy, so that what runs is what was recorded.
        return functools.partial(self.approval, arguments, *([context] if _requires_two(self.approval) else []))

    def _problem(self, options: ToolOptions) -> str | None:
        if not NAME.fullmatch(self.name):
            return "a name has 1 to 64 ASCII letters, digits, '_' and '-'; set one with tool(function, name=...)"
        if inspect.isgeneratorfunction(self.function) or inspect.isasyncgenfunction(self.function):
            return "it must return its result, not yield it"
        if missing := set(named_arguments(options)) - {*self.parameters.schema.get("properties", ()), *self.bound}:
            return f"identity or a cap names {min(missing)!r}, which is not among its arguments"
        for option, kinds in (("unknown_on", self.unknown_on), ("fails_on", self.fails_on)):
            if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in kinds or ()):
                return f"{option} must hold exception types"
        if self.resumable and not self.is_async:
            return "a resumable tool must be an async function"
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

    A parameter is described by its entry in the docstring, or by `Annotated[int, "text"]`. Each key of an unpacked
    `TypedDict` is a parameter. The model does not see a `ToolContext`, an argument that `functools.partial` has bound,
    or a parameter with a default whose type JSON cannot express. A list or an object that the model sends as JSON text
    is decoded, unless the parameter also accepts a string.

    The model gets a string as it is, an `Attachment` as an attachment, and any other result as JSON, with binary data
    in base64 and secrets masked.

    Args:
        if_interrupted: For a call that started and has no result: `report` that to the model, `retry` it under the
            same key, or `ask` a person. A retry after an error waits half a second, and the next one a second.
        verify: `verify(ctx, arguments)` looks up what became of such a call: `Happened(output)`, `NotHappened()`, or
            `None` if it cannot tell. It is never asked about a call of another agent's tool of the same name.
        identity: The arguments that make two calls the same action, in any session. `context.KEY` takes a part from
            the session's context. Without it, an unknown outcome holds every new call of the tool in its session.
        once: For how long a success holds every call with its identity: `True` for ever, or a duration. By default
            it holds those of other sessions for 24 hours, and with `False` it holds none.
        caps: Bounds on what its calls may add up to, in the whole store.
        concurrency: How many calls of this name may run at once in this process. The others have not started.
        approval: Whether a person must approve a call, or how many must. Or a function of the validated
            arguments that says so. If it requires two parameters, the second is `ctx`. If it returns None or
            raises, a person decides.
        timeout: Seconds after which the outcome counts as unknown.
        unknown_on: The exception types that leave the outcome unknown, as timeouts and lost connections do. Unless
            there is a `fails_on`, every other then proves that nothing happened.
        fails_on: The exception types that prove that nothing happened, as `ToolError` does.
        settle: How many seconds after an interruption a request may still land. Until then, `verify`'s
            `NotHappened` does not count. The default is 60.
        read_only: The tool has no effect. An interrupted call is tried again, and nobody is asked about it.
        aliases: The tool's earlier names, so that calls which were recorded under them still belong to it.
        approval_timeout: Seconds after which an unanswered approval is refused as expired.
        resumable: The tool's effects are steps (`ctx.step`), and it may wait for days. After a crash or a wait its
            body runs again from the top, and finished steps give their recorded results.
        undo: `undo(ctx, arguments, output)` reverses a finished step, if its resumable call raises or is cancelled.
            The step's other options, such as `verify` and `approval`, do not apply to the undo.
        background: The model gets a receipt at once and goes on. It is told of the outcome later.
        enabled: `enabled(ctx)` says, once a turn, whether the tool is offered to the model and may run.
    """

    def make(function: Callable[..., Any]) -> AnyTool:
        from outlast.toolsets.hints import Signature, layers_of

        if isinstance(function, Tool):
            function = function.function
        if not callable(function):
            raise UsageError(f"A tool must be a function, not {function!r}.")
        called = name or function_name(function)
        if inner := next((layer for layer in layers_of(function) if isinstance(layer, Tool)), None):
            raise UsageError(f"{called} wraps {inner!r}, whose options would be lost; wrap the plain function instead.")
        made = Tool(function, called, Signature(function, called, ToolContext), options)
        if description is not None:
            made.description = made.__doc__ = description
        return made

    return make if function is None else make(function)


def function_name(function: Any) -> str:
    return str(getattr(getattr(function, "func", function), "__name__", type(function).__name__))
