"""Running one session's turns in a terminal."""

import os
import signal
from contextlib import suppress
from datetime import datetime
from typing import Any

import msgspec

from outlast import events as ev
from outlast.cli import exits
from outlast.cli.advice import Advice
from outlast.cli.live import Live
from outlast.cli.signals import with_signals
from outlast.cli.terminal import DIM, YELLOW, Screen, complain, dump_json, err, out, plain_data, prints_aside
from outlast.core.values import Result
from outlast.errors import ModelError, OutlastError
from outlast.reports.wording import instant
from outlast.service.notifications import deliver
from outlast.service.retry_rules import reason_of
from outlast.service.webhooks import Webhook
from outlast.session import Prompt, Session


def until(wake_at: datetime | None) -> str:
    return f" until {instant(wake_at)} at the latest" if wake_at else ""


def _say_staying(live: Live, closing: ev.InFlightEnd) -> None:
    if closing.reason == "waiting" and not closing.undecided:
        live.end_line()
        err.line((f"Waiting{until(closing.wake_at)}. Ctrl-C cancels the turn.", DIM))


class TurnReporter:
    """Runs turns and reports on them. Progress goes to standard error, and only the answer to standard output."""

    def __init__(
        self,
        session: Session[Any],
        store: str | None,
        agent: str,
        as_json: bool = False,
        *,
        wait: bool = False,
        webhook: Webhook | None = None,
    ) -> None:
        self._wait, self._webhook = wait, webhook
        self.session, self.advice, self._as_json = session, Advice(err, session.id, store, agent), as_json
        self.signal: signal.Signals | None = None
        self._live = Live(err)

    async def turn(self, prompt: Prompt | None = None, request_id: str | None = None) -> int:
        try:
            return self.report(await self.advance(prompt, request_id))
        except OutlastError as error:
            return self.failed(error)
        finally:
            await self._notify()

    async def _notify(self) -> None:
        id = self.session.id
        with suppress(OutlastError):  # The turn has reported a session that cannot be read.
            if self._webhook and not await deliver(self.session.store, id, [self._webhook]):
                complain(f"The webhook was not told of session {id}. The next run or runner with --webhook tells it.")

    async def advance(self, prompt: Prompt | None = None, request_id: str | None = None) -> Result[Any] | None:
        """Run or resume a turn. Return None if a signal interrupted it."""
        session, live = self.session, Live(err)
        self._live = live

        async def watch() -> Result[Any] | None:
            result = None
            async for event in session.stream(prompt, request_id, wait=self._wait):
                if isinstance(event, ev.Finished):
                    result = event.result
                elif not self._as_json:
                    live.feed(event)
                    if self._wait and isinstance(event, ev.InFlightEnd) and not event.origin:
                        _say_staying(live, event)
            return result

        try:
            with prints_aside():
                stoppers: Any = {signal.SIGINT: session._interrupt, signal.SIGTERM: session.suspend}
                result, self.signal = await with_signals(watch(), stoppers)
        finally:
            live.end_line()
        return result and await session._with_earlier(result)

    def report(self, result: Result[Any] | None, advise_resume: bool = True, answers: Screen = out) -> int:
        """Print a result, and return its exit code. A session that a runner looks after needs no `resume`."""
        if result is None:
            self.advice.resume("Interrupted. If work is left, go on with:")
            return 128 + (self.signal or signal.SIGINT)
        if self._as_json:
            answers.json(plain_data(result) | {"usage": msgspec.structs.asdict(result.usage)})
        if result.status == "completed":
            seen_already = self._live.answer_shown and os.path.sameopenfile(1, 2)
            if not self._as_json and not seen_already:
                answers.line(result.output if isinstance(result.output, str) else dump_json(plain_data(result.output)))
        elif result.status == "waiting":
            self.advice.ask(result.pending)
            waiting = f"The turn is waiting{until(result.wake_at)}, and holds no process."
            if advise_resume:
                self.advice.resume(f"{waiting} Then go on with:")
            else:
                err.line(waiting)
        elif result.status == "suspended":
            self.advice.resume("The turn is suspended. Go on with:")
        else:
            reason = "" if result.reason in (None, result.status) else f": {result.reason}"
            err.line((f"The turn was {result.status}{reason}.", YELLOW))
        return exits.BY_STATUS[result.status]

    def failed(self, error: Exception) -> int:
        message = reason_of(error)
        complain(message)
        if self._as_json:
            out.json(
                {"status": "error", "session_id": self.session.id, "error": type(error).__name__, "reason": message}
            )
        if isinstance(error, ModelError):
            self.advice.resume("Nothing is lost. Go on with:")
        return exits.for_error(error)
