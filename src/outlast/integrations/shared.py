"""What the plug-ins have in common: reading a host's history, and passing questions and answers through its pause."""

import hashlib
import math
import traceback
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from outlast.core.text import digest
from outlast.core.values import Happened, NotHappened, Pending
from outlast.errors import OutcomeUnknown, ToolError, UsageError
from outlast.guard import Held
from outlast.guard.host import Host, RecordedResult
from outlast.toolsets.outcomes import ExceptionTypes
from outlast.toolsets.tool import AnyTool

Answer = bool | Happened | NotHappened
ANSWERS = (
    'An answer is True, False, Happened(output), NotHappened(), or {"decision": ...} with "approve", "deny", '
    '"happened" or "not_happened".'
)


class CallRef(NamedTuple):
    id: str
    tool: str
    arguments: Any = None


class HostMessage(NamedTuple):
    """One message of a host's history."""

    calls: Sequence[CallRef] = ()
    answers: Sequence[str] = ()
    """The ids of the calls whose results it holds."""


def dangling(history: Iterable[HostMessage]) -> dict[int, list[CallRef]]:
    """The calls that have no result, by the index of their message. A result answers the newest call with its id."""
    unanswered: dict[int, list[CallRef]] = {}
    newest: dict[str, tuple[int, CallRef]] = {}
    for index, entry in enumerate(history):
        for call in entry.calls:
            unanswered.setdefault(index, []).append(call)
            newest[call.id] = index, call
        for id in entry.answers:
            if found := newest.pop(id, None):
                unanswered[found[0]].remove(found[1])
    return {index: calls for index, calls in unanswered.items() if calls}


def reply_id(position: int, calls: Iterable[CallRef]) -> str:
    """The same when a host replays a reply. Its position tells it from a later reply that reuses the call ids."""
    return digest(position, [[call.id, call.tool, repr(call.arguments)] for call in calls])[:20]


@dataclass
class Results:
    """The call ids of the successful results that one run's history has shown.

    A host may save its history only when the run ends. Until then a kill would lose this run's results, so they
    must go on answering repeats.
    """

    saved: list[str] = field(default_factory=list)
    unsaved: list[str] = field(default_factory=list)

    def show(self, ids: Iterable[str]) -> None:
        """Take in the history as it is now. A result that has been trimmed from it still counts."""
        self.unsaved = list(((Counter(ids) - Counter(self.saved)) | Counter(self.unsaved)).elements())

    @property
    def all(self) -> list[str]:
        return self.saved + self.unsaved


@dataclass
class Delivered:
    """The results that one run has had. Its history may be trimmed or summarised before the guard next looks at it."""

    before: list[str] | None = None
    """The call ids of those that the history held at the run's first call."""
    since: set[tuple[int, str]] = field(default_factory=set)
    """The step and the call id of each later one."""

    def trimmed(self, history: Iterable[HostMessage], step: float = math.inf) -> list[str]:
        """The ids of the results from before this step that are gone with their calls. A lost one leaves its call."""
        had = Counter([*(self.before or ()), *(id for at, id in tuple(self.since) if at < step)])
        return list((had - Counter(call.id for entry in history for call in entry.calls)).elements())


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
        # An approved call keeps its id when its outcome becomes unknown, and then takes no yes or no.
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


def with_context(tool: AnyTool, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """A `@tool` function's keyword arguments, for the guarded call that is running."""
    return {**arguments, **dict.fromkeys(tool.parameters.context_parameters, Host.context())}
