"""Finding what a tool raised. LangChain turns exceptions into messages, in which a timeout would look harmless."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import ToolMessage
from langchain_core.tools import BaseTool, ToolException
from langchain_core.tracers.context import register_configure_hook

from outlast.errors import OutcomeUnknown, ToolError
from outlast.integrations.shared import behind_signal, functions_of
from outlast.toolsets.outcomes import HostErrors


def _unwrap(error: BaseException) -> BaseException:
    error = behind_signal(error, (ToolException,), ("langchain", "langgraph"))
    # LangChain reports invalid arguments just as it does a ValidationError that the tool raised after its effect.
    functions = {name.rpartition(".")[2] for name in functions_of(error)}
    never_ran = "_parse_input" in functions and not functions & {"_run", "_arun"}
    return ToolError(str(error)) if never_ran else error


HOST_ERRORS = HostErrors((ToolException,), _unwrap)


_watcher: ContextVar[Any] = ContextVar("error_watcher", default=None)
register_configure_hook(_watcher, inheritable=False)


@dataclass(eq=False)
class ErrorWatcher(BaseCallbackHandler):
    """Keeps the last exception of one attempt's tool."""

    run_inline = raise_error = ignore_chain = ignore_chat_model = ignore_llm = True
    name: str
    tool: BaseTool | None
    """None if middleware that is listed after the guard supplies it."""
    leaves_doubt: Callable[[BaseException], bool]
    last: BaseException | None = None
    started: bool = False
    running: UUID | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        for setting in _HANDLERS if self.tool else ():
            if (own := getattr(self.tool, setting)) and not isinstance(own, _NotingHandler):
                vars(self.tool)[setting] = _NotingHandler(setting, own)  # A copy of the tool would not keep its state.
        token = _watcher.set(self)
        try:
            yield
        finally:
            _watcher.reset(token)

    def failure(self, result: Any) -> BaseException | None:
        """The exception that this result stands for. No message makes a success of one that leaves a doubt."""
        if not (isinstance(result, ToolMessage) and result.status == "error"):
            return self.last if self.last and self.leaves_doubt(self.last) else None
        if self.started and not (self.last or self.tool):
            return OutcomeUnknown("The guard could not see why the tool failed. List GuardMiddleware last.")
        return self.last or ToolException(result.text)

    def on_tool_start(self, serialized: dict[str, Any], input_str: str, *, run_id: UUID, **details: Any) -> None:
        """Middleware that is listed after the guard can run the tool again, and the guard would not know."""
        if self.running or serialized["name"] != self.name:
            return
        if self.last and self.leaves_doubt(self.last):
            raise OutcomeUnknown("An earlier attempt may have taken effect. List GuardMiddleware last.") from self.last
        self.running, self.started, self.last = run_id, True, None

    def on_tool_end(self, output: Any, *, run_id: UUID, **details: Any) -> None:
        if run_id == self.running:
            self.running = None

    def on_tool_error(self, error: BaseException, *, run_id: UUID, **details: Any) -> None:
        if run_id == self.running:
            self.running, self.last = None, error


_HANDLERS: dict[str, Callable[[BaseException], Any]] = {
    "handle_tool_error": lambda error: error.args[0] if error.args else "Tool execution error",
    "handle_validation_error": lambda error: "Tool input validation error",
}
"""A tool's settings that turn an error into a message, and what LangChain makes of it if they are just True."""


@dataclass(frozen=True)
class _NotingHandler:
    """Does what the tool's own setting does. No callback hears of an error that such a setting handles."""

    setting: str
    own: Any

    def __call__(self, error: BaseException) -> Any:
        if (watcher := _watcher.get()) and getattr(watcher.tool, self.setting, None) == self:
            watcher.last = error
        if isinstance(self.own, str):
            return self.own
        return _HANDLERS[self.setting](error) if self.own is True else self.own(error)
