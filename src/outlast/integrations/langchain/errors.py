"""Finding what a tool raised. LangChain turns exceptions into messages, in which a timeout would look harmless."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler, BaseCallbackManager
from langchain_core.tools import BaseTool, ToolException
from langchain_core.tools.base import _handle_tool_error, _handle_validation_error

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


@dataclass(eq=False)
class ErrorWatcher(BaseCallbackHandler):
    """Keeps the last exception of one attempt's tool."""

    run_inline = raise_error = True
    leaves_doubt: Callable[[BaseException], bool]
    last: BaseException | None = None

    def watching(self, tool: BaseTool) -> BaseTool:
        """A copy of the tool that reports here."""
        if isinstance(callbacks := tool.callbacks, BaseCallbackManager):
            callbacks = callbacks.copy()
            callbacks.add_handler(self, inherit=False)
        else:
            callbacks = [*(callbacks or ()), self]
        update = {
            "callbacks": callbacks,
            "handle_tool_error": self._noting(_handle_tool_error, tool.handle_tool_error),
            "handle_validation_error": self._noting(_handle_validation_error, tool.handle_validation_error),
        }
        return tool.model_copy(update=update)

    def _noting(self, handle: Callable[..., Any], setting: Any) -> Any:
        """No callback hears of an error that the tool's own setting handles."""

        def note(error: BaseException) -> Any:
            self.last = error
            return handle(error, flag=setting)

        return note if setting else setting

    def on_tool_start(self, *args: Any, **kwargs: Any) -> None:
        """Middleware that is listed after the guard can run the tool again, and the guard would not know."""
        if self.last and self.leaves_doubt(self.last):
            raise OutcomeUnknown("An earlier attempt may have taken effect. List GuardMiddleware last.") from self.last

    def on_tool_error(self, error: BaseException, **kwargs: Any) -> None:
        self.last = error
