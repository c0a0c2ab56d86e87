"""`run`, `resume` and `chat`: the commands that need an agent's code."""

import asyncio
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer

from outlast import events as ev
from outlast.agent import Agent
from outlast.cli import exits
from outlast.cli.advice import Advice
from outlast.cli.live import Live
from outlast.cli.options import (
    AgentOption,
    JsonOption,
    RequestIdOption,
    StoreOption,
    load_agent,
    place_of,
    text_or_stdin,
)
from outlast.cli.terminal import BOLD, DIM, YELLOW, complain, dump_json, err, out, plain_data, prints_aside
from outlast.core.text import describe
from outlast.core.values import Happened, NotHappened, Pending, Result
from outlast.errors import ModelError, NotPending, OutlastError, UsageError
from outlast.journal import open_store
from outlast.messages import Attachment
from outlast.runtime.signals import with_signals
from outlast.session import Prompt, Session

app = typer.Typer()

SessionOption = Annotated[
    str | None,
    typer.Option("--session", "-s", metavar="ID", help="The session to create or continue. Default: a new one."),
]


@contextmanager
def _own_exit_codes() -> Iterator[None]:
    """Turn a tool's `sys.exit` into an error, so that its exit code is not mistaken for the turn's status."""
    try:
        yield
    except SystemExit as error:
        raise OutlastError(f"The agent's code called exit({error.code!r}). The session can be resumed.") from error


@app.command(epilog=exits.HELP)
@_own_exit_codes()
def run(
    agent: AgentOption,
    prompt: Annotated[str | None, typer.Argument(metavar="PROMPT", help="Default: standard input.")] = None,
    session: SessionOption = None,
    request_id: RequestIdOption = None,
    attach: Annotated[
        list[Path] | None, typer.Option("--attach", metavar="FILE", help="An image or a PDF. May be repeated.")
    ] = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Run one turn. Ctrl-C cancels it, and SIGTERM suspends it."""
    if request_id is not None and session is None:
        raise UsageError("A request id counts within one session, so --request-id needs --session.")
    text, attachments = text_or_stdin(prompt), [Attachment.from_path(path) for path in attach or ()]
    driver = _Driver(load_agent(agent).session(session, store=store), store, agent, as_json)
    if session is None:
        err.line((f"Session {driver.session.id}", DIM))
    raise typer.Exit(asyncio.run(driver.turn([text, *attachments] if attachments else text, request_id)))


@app.command(epilog=exits.HELP)
@_own_exit_codes()
def resume(
    agent: AgentOption,
    session: Annotated[str | None, typer.Argument(metavar="SESSION", help="The session's id.")] = None,
    everything: Annotated[bool, typer.Option("--all", help="Each session of this agent that has work to do.")] = False,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Continue a session after a crash, a suspension, a decision or a message."""
    if everything == (session is not None):
        raise UsageError("Name one session, or give --all.")
    loaded = load_agent(agent)
    if everything:
        raise typer.Exit(asyncio.run(_resume_all(loaded, store, agent, as_json)))
    raise typer.Exit(asyncio.run(_Driver(loaded.session(session, store=store), store, agent, as_json).turn()))


async def _resume_all(agent: Agent[Any], store: str | None, spec: str, as_json: bool) -> int:
    codes = []
    for summary in await open_store(store).summaries(unsettled=True):
        if summary.state == "damaged":  # Its agent's name cannot be read, so it may be ours.
            complain(f"Session {summary.id} is left out: {summary.detail}.")
        elif not summary.agent:
            complain(f"Session {summary.id} has a message but no agent yet: resume it by name to make it this one's.")
        if not summary.runnable or summary.agent != agent.name:
            continue
        err.line((f"Session {summary.id}", BOLD), (f" ({summary.state})", DIM))
        driver = _Driver(agent.session(summary.id, store=store), store, spec, as_json)
        try:
            codes.append(await driver.turn())
        except Exception as error:
            codes.append(driver.failed(error))
        if driver.signal:
            return codes[-1] or 128 + driver.signal
    if not codes:
        err.line(f"No session of the agent {agent.name} in {place_of(open_store(store))} has work to do.")
    return min(filter(None, codes), default=0)


@app.command()
@_own_exit_codes()
def chat(agent: AgentOption, session: SessionOption = None, store: StoreOption = None) -> None:
    """Talk to an agent, and answer its approvals in place. Ctrl-C cancels a turn, and Ctrl-D leaves."""
    driver = _Driver(load_agent(agent).session(session, store=store), store, agent)
    opened, code, line = driver.session, 0, ""
    if sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401  (It gives `input` line editing.)
    err.line((f"Session {opened.id}. Ctrl-C cancels a turn, and Ctrl-D leaves.", DIM))
    with asyncio.Runner() as runner:
        while True:
            summary = runner.run(opened.store.summary(opened.id))
            if line or (summary and (summary.runnable or summary.state == "waiting")):
                try:
                    result = runner.run(driver.advance(line or None))
                    while result and result.status == "waiting" and _settle(runner, driver, result.pending[0]):
                        result = runner.run(driver.advance())
                except ModelError as error:
                    complain(f"{error} An empty line tries again.")
                    code = exits.ERROR
                else:
                    code = driver.report(result)
                    if not result or result.status in ("waiting", "suspended") or driver.signal == signal.SIGTERM:
                        raise typer.Exit(code)
            if (typed := _read("> ")) is None:
                raise typer.Exit(code if code == exits.ERROR else 0)
            line = typed


def _read(prompt: str) -> str | None:
    """Read a line, or return None on Ctrl-C or the end of input."""
    try:
        return input(prompt if sys.stdin.isatty() else "").removeprefix("\ufeff").strip()
    except (EOFError, KeyboardInterrupt):
        err.line()
        return None
    except UnicodeDecodeError as error:
        raise UsageError("Standard input is not UTF-8 text.") from error


def _settle(runner: asyncio.Runner, driver: "_Driver", pending: Pending) -> bool:
    """Ask one question and record the answer. Return False if the person leaves it for later."""
    session = driver.session
    choices = {"h": "it happened", "d": "it did not happen"} if pending.kind == "unknown_outcome" else {}
    if pending.held:
        choices |= {"y": "run the held call anyway", "n": "refuse it"}
    choices = (choices or {"y": "approve", "n": "deny"}) | {"l": "later"}
    driver.advice.question(pending)
    choice: str | None = ""
    while choice not in choices:
        err.line("  ".join(f"[{key}] {meaning}" for key, meaning in choices.items()))
        if (choice := _read("? ")) is None:
            return False
        choice = {"yes": "y", "no": "n"}.get(choice.lower(), choice.lower())
    details = {"h": "Its output, if you know it: ", "n": "A reason for the model, if any: "}
    if choice == "l" or (detail := _read(details[choice]) if choice in details else "") is None:
        return False
    try:
        if choice in ("y", "n"):
            runner.run(session.approve(pending.id) if choice == "y" else session.deny(pending.id, detail))
        else:
            outcome = NotHappened() if choice == "d" else Happened(detail) if detail else Happened()
            runner.run(session.resolve(pending.id, outcome))
    except NotPending as error:
        complain(error)
    return True


class _Driver:
    """Runs turns and reports on them. Progress goes to standard error, and only the answer to standard output."""

    def __init__(self, session: Session[Any], store: str | None, agent: str, as_json: bool = False) -> None:
        self.session, self.advice, self._as_json = session, Advice(err, session.id, store, agent), as_json
        self.signal: signal.Signals | None = None
        self._live = Live(err)

    async def turn(self, prompt: Prompt | None = None, request_id: str | None = None) -> int:
        try:
            return self.report(await self.advance(prompt, request_id))
        except OutlastError as error:
            return self.failed(error)

    async def advance(self, prompt: Prompt | None = None, request_id: str | None = None) -> Result[Any] | None:
        """Run or resume a turn. Return None if a signal interrupted it."""
        session, live = self.session, Live(err)
        self._live = live

        async def watch() -> Any:
            result = None
            async for event in session.stream(prompt, request_id):
                if isinstance(event, ev.Finished):
                    result = event.result
                elif not self._as_json:
                    live.feed(event)
            return result

        try:
            with prints_aside():
                stoppers: Any = {signal.SIGINT: session.cancel, signal.SIGTERM: session.suspend}
                result, self.signal = await with_signals(watch(), stoppers)
        finally:
            live.end_line()
        return result

    def report(self, result: Result[Any] | None) -> int:
        if result is None:
            self.advice.resume("Interrupted. If work is left, go on with:")
            return 128 + (self.signal or signal.SIGINT)
        if self._as_json:
            out.json(plain_data(result) | {"usage": msgspec.structs.asdict(result.usage)})
        if result.status == "completed":
            seen_already = self._live.answer_shown and os.path.sameopenfile(1, 2)
            if not self._as_json and not seen_already:
                out.line(result.output if isinstance(result.output, str) else dump_json(plain_data(result.output)))
        elif result.status == "waiting":
            self.advice.ask(result.pending)
            self.advice.resume("The turn is waiting, and holds no process. Then go on with:")
        elif result.status == "suspended":
            self.advice.resume("The turn is suspended. Go on with:")
        else:
            reason = "" if result.reason in (None, result.status) else f": {result.reason}"
            err.line((f"The turn was {result.status}{reason}.", YELLOW))
        return exits.BY_STATUS[result.status]

    def failed(self, error: Exception) -> int:
        message = str(error) if isinstance(error, OutlastError) else describe(error)
        complain(message)
        if self._as_json:
            out.json(
                {"status": "error", "session_id": self.session.id, "error": type(error).__name__, "reason": message}
            )
        if isinstance(error, ModelError):
            self.advice.resume("Nothing is lost. Go on with:")
        return exits.for_error(error)
