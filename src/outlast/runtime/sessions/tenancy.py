"""Whose session it is: the context that is recorded with it, and who created it."""

from typing import Any, NamedTuple

from outlast import events as ev
from outlast.core.state.session import State
from outlast.core.text import as_json
from outlast.errors import SessionExists, SessionNotFound, UsageError
from outlast.runtime import clock
from outlast.runtime.schedules import check_not_a_firing
from outlast.toolsets.values import checked_name, json_value

MAX_CONTEXT_BYTES = 16 * 1024


class Tenant(NamedTuple):
    """What a caller says of a session. A new session records it, and an existing one must agree. None says nothing."""

    context: dict[str, Any] | None = None
    created_by: str | None = None

    def first_line(self, session_id: str, agent: str) -> ev.SessionStart:
        check_not_a_firing(session_id)
        # The context shares the first line, so no crash can leave a session without it.
        context = self.context or None
        return ev.SessionStart(ev.FORMAT, session_id, agent, clock.token(), context=context, created_by=self.created_by)

    def check_creator(self, start: ev.SessionStart, where: str, creating: bool = False) -> None:
        """Another person's session looks like no session, except to someone who tries to create its id."""
        if self.created_by in (None, start.created_by):
            return
        if creating:
            raise SessionExists(f"The session id {start.id} is taken.")
        raise SessionNotFound(f"There is no session {start.id} at {where}.")

    def check_context(self, state: State) -> None:
        if state.end and state.end.detail == "deleted":
            return  # Its context is gone, and the caller is to learn that it was deleted.
        if self.context is not None and self.context != state.context:
            raise UsageError(
                f"Session {state.id} has another context. Leave the context out to use the recorded one, "
                "or change it between turns with set_context."
            )


ANYONE = Tenant()


def checked_context(context: object) -> dict[str, Any]:
    plain = json_value(context, "The context")
    if not isinstance(plain, dict):
        raise UsageError(f"A context is a JSON object, such as a dict, not {type(context).__name__}.")
    if (size := len(as_json(plain).encode())) > MAX_CONTEXT_BYTES:
        raise UsageError(f"The context would take {size:,} bytes as JSON, and the limit is {MAX_CONTEXT_BYTES:,}.")
    return plain


def checked_person(name: str | None) -> str | None:
    return None if name is None else checked_name(name, "a person")
