"""What the plug-ins have in common: passing questions and answers through a host's pause, and reading its errors."""

import hashlib
import traceback
from typing import Any

from outlast.core.values import Happened, NotHappened, Pending
from outlast.errors import OutcomeUnknown, ToolError, UsageError
from outlast.guard import Held
from outlast.guard.host import Host, RecordedResult
from outlast.integrations.history import CallRef
from outlast.toolsets.outcomes import ExceptionTypes

Answer = bool | Happened | NotHappened
ANSWERS = (
    'An answer is True, False, Happened(output), NotHappened(), or {"decision": ...} with "approve", "deny", '
    '"happened" or "not_happened".'
)


def missing_scope(name: str, example: str) -> UsageError:
    return UsageError(
        f"Outlast's guard needs a {name} that is the same after a restart, so that it can find the conversation's "
        f"earlier calls. Pass one, as in {example}."
    )


def question(pending: Pending, call: CallRef) -> dict[str, Any]:
    """A hold as JSON, for the host's pause to carry."""
    return {
        "outlast": pending.kind,
        "id": pending.id,
        "session_id": pending.session_id,
        "message": pending.message,
        "tool": pending.tool,
        "arguments": pending.arguments,
        "idempotency_key": pending.idempotency_key,
        "held": {"id": call.id, "tool": call.tool, "arguments": call.arguments},
    }


def fingerprint(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=16).hexdigest()


def read_answer(given: Any) -> tuple[Answer, str | None]:
    """An answer and its reason. Nothing else counts as a yes, however truthy it is."""
    match given:
        case bool() | Happened() | NotHappened():
            return given, None
        case {"decision": "approve"}:
            return True, None
        case {"decision": "deny"}:
            return False, given.get("reason")
        case {"decision": "happened"}:
            return Happened(given["output"]) if "output" in given else Happened(), None
        case {"decision": "not_happened"}:
            return NotHappened(), None
    raise UsageError(ANSWERS)


async def pass_on(host: Host, scope: str, pending_id: str, answer: Answer, reason: str | None = None) -> None:
    """Give the guard an answer that came through the host's pause. One that is out of date changes nothing."""
    try:
        await host.answer(scope, pending_id, answer, reason)
    except UsageError:
        # A yes has no name, so it does not count where several people must approve. The call stays held.
        if not isinstance(answer, bool):
            raise


def functions_of(error: BaseException) -> list[str]:
    """The full name of each function from the one that caught the error to the one that raised it."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return [f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}" for frame in frames]


def behind_signal(error: BaseException, signals: ExceptionTypes, packages: tuple[str, ...]) -> BaseException:
    """A signal that a tool raised is its author's word. One that these packages made of an exception is not."""
    made_by_host = isinstance(error, signals) and any(name.startswith(packages) for name in functions_of(error)[-1:])
    return error.__cause__ if made_by_host and error.__cause__ else error


def not_run(error: Held | OutcomeUnknown | ToolError) -> RecordedResult:
    """What the model is told of a hold that cannot pause the run, an outcome that is unknown, or a failure."""
    if isinstance(error, Held | ToolError):
        return RecordedResult(str(error), is_error=True)
    return RecordedResult(f"The outcome of this call is unknown: it may have taken effect. {error}", is_error=True)
