"""The world that a crash test's turn waits for: people, signals, callbacks and the passing of time."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from datetime import datetime
from typing import Any

from outlast import events as ev
from outlast.core.values import Pending, Result
from outlast.errors import NotPending
from outlast.runtime import clock
from outlast.session import Session, complete
from outlast.testing.clocks import Clock
from outlast.testing.witness import Witness


class Outside(ExitStack):
    """It outlives the processes of one trial. Leaving it puts the real clock back."""

    def __init__(
        self, witness: Witness, person: Callable[..., Any] | None, supply: Mapping[str, Any], deps: Any
    ) -> None:
        super().__init__()
        self._witness, self._person, self._supply, self._deps = witness, person, supply, deps
        self._clock: Clock | None = None

    async def respond(self, session: Session[Any], result: Result[Any]) -> bool:
        """Give a waiting turn what it waits for, or else let its next deadline pass. False if nothing can move it."""
        waits = self._witness.waits
        moved = [await self._supplied(session, wait) for wait in waits if self._name(wait) is not None]
        supplied = {wait.call for wait in waits if self._name(wait) is not None}
        moved += [await self._answered(session, each) for each in result.pending if each.id not in supplied]
        if any(moved):
            return True
        if result.wake_at:
            self._advance(result.wake_at)
            return True
        for wait in () if self._person and result.pending else waits:  # `answer` may choose to leave it waiting.
            name = _given_name(wait).partition("#")[0]
            self._witness.problems.append(
                f"The turn waits for the {wait.kind} {name!r}, which has no timeout: pass supply={{{name!r}: ...}}."
            )
        return False

    def _name(self, wait: ev.Proposed) -> str | None:
        """The key of `supply` that serves this wait. `poll#2` falls back on `poll`."""
        name = _given_name(wait)
        return next((key for key in (name, name.partition("#")[0]) if key in self._supply), None)

    async def _supplied(self, session: Session[Any], wait: ev.Proposed) -> bool:
        value = self._supply[self._name(wait) or ""]
        value = await call(value, self._deps) if callable(value) else value
        with suppress(NotPending):  # It was answered before the crash, or has lost a race.
            if wait.kind == "signal":
                await session.signal(wait.arguments["name"], value, request_id=wait.call)
            elif wait.kind == "question":
                await session.answer(wait.call, value)
            elif isinstance(value, Exception):
                await complete(wait.arguments["token"], store=session.store, error=str(value))
            else:
                await complete(wait.arguments["token"], value, store=session.store)
            return True
        return False

    async def _answered(self, session: Session[Any], pending: Pending) -> bool:
        answer: Any = self._witness.truth(pending)
        if self._person:
            answer = await call(self._person, pending, answer)
        elif answer is None and pending.kind == "unknown_outcome":
            stuck = self._witness.is_stuck(pending)
            advice = (
                "A body must do the same on every run." if stuck else "Only you can tell whether it did: pass `answer`."
            )
            self._witness.problems.append(f"{pending.message} {advice}")
        if answer is None:
            return False
        with suppress(NotPending):  # An answer to another question may have settled it.
            if pending.kind == "question":
                await session.answer(pending.id, answer)
            elif isinstance(answer, bool):
                await (session.approve(pending.id) if answer else session.deny(pending.id))
            else:
                await session.resolve(pending.id, answer)
        return True

    def _advance(self, to: datetime) -> None:
        """The clock is replaced only now, so that a test with no deadline runs on the real one."""
        self._clock = self._clock or self.enter_context(Clock())
        self._clock.advance(max(to, clock.now()))
        self._witness.tell("> the clock moves on to the next deadline")


def _given_name(wait: ev.Proposed) -> str:
    return "".join(wait.name.rsplit(" answer", 1)) if wait.kind == "callback" else wait.name


async def call(function: Callable[..., Any] | None, *arguments: Any) -> Any:
    """Call a function of the user's, which may be async or missing."""
    value = function(*arguments) if function else None
    return await value if inspect.isawaitable(value) else value
