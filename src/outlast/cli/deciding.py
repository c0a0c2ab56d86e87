"""Commands that reach a session from outside, whether or not a process is running it."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Annotated

import typer

from outlast.cli.advice import Advice
from outlast.cli.options import RequestIdOption, SessionArgument, StoreOption, text_or_stdin
from outlast.cli.terminal import out
from outlast.core.values import Happened, NotHappened
from outlast.errors import UsageError
from outlast.session import GRACE_SECONDS, Session

app = typer.Typer()

PendingArgument = Annotated[str, typer.Argument(metavar="ID", help="The question's id, from `outlast pending`.")]


def _record(session_id: str, store: str | None, done: str, act: Callable[[Session], Awaitable[None]]) -> None:
    async def record() -> None:
        session = Session(session_id, store=store)
        await act(session)
        summary = await session.store.summary(session_id)
        if summary and summary.runnable:
            Advice(out, session_id, store).resume(f"{done} Go on with:")
        else:
            out.line(done)

    asyncio.run(record())


@app.command()
def approve(session: SessionArgument, id: PendingArgument, store: StoreOption = None) -> None:
    """Let a waiting call run, with the arguments that you were shown."""
    _record(session, store, "Approved.", lambda opened: opened.approve(id))


@app.command()
def deny(
    session: SessionArgument,
    id: PendingArgument,
    reason: Annotated[str | None, typer.Option("--reason", metavar="TEXT", help="Why, for the model.")] = None,
    store: StoreOption = None,
) -> None:
    """Refuse a waiting call."""
    _record(session, store, "Denied.", lambda opened: opened.deny(id, reason))


@app.command()
def resolve(
    session: SessionArgument,
    id: PendingArgument,
    happened: Annotated[bool, typer.Option("--happened", help="It took effect, and must not run again.")] = False,
    not_happened: Annotated[bool, typer.Option("--not-happened", help="It had no effect, and may run.")] = False,
    output: Annotated[str | None, typer.Option("--output", metavar="TEXT", help="Its result, for the model.")] = None,
    store: StoreOption = None,
) -> None:
    """Say whether a call of unknown outcome took effect."""
    if happened == not_happened:
        raise UsageError("Give either --happened or --not-happened.")
    if not_happened and output is not None:
        raise UsageError("A call that did not happen has no --output.")
    outcome = NotHappened() if not_happened else Happened() if output is None else Happened(output)
    _record(session, store, "Resolved.", lambda opened: opened.resolve(id, outcome))


@app.command()
def send(
    session: SessionArgument,
    text: Annotated[str | None, typer.Argument(metavar="TEXT", help="Default: standard input.")] = None,
    request_id: RequestIdOption = None,
    store: StoreOption = None,
) -> None:
    """Send a message to the running turn, or leave it for the next turn."""
    message = text_or_stdin(text)
    _record(session, store, "Sent.", lambda opened: opened.send(message, request_id))


@app.command()
def cancel(session: SessionArgument, store: StoreOption = None) -> None:
    """End the open turn and those of its sub-agents. A cancelled turn cannot be resumed."""
    found = asyncio.run(Session(session, store=store).cancel())
    out.line("Cancelled." if found else "No turn is open, so nothing was cancelled.")


@app.command()
def suspend(
    session: SessionArgument,
    grace: Annotated[
        float, typer.Option("--grace", metavar="SECONDS", help="How long running tools may take to finish.")
    ] = GRACE_SECONDS,
    store: StoreOption = None,
) -> None:
    """Pause the running turn. It can be resumed later."""
    if not 0 <= grace < float("inf"):
        raise UsageError(f"--grace is a number of seconds from 0 up, not {grace}.")
    found = asyncio.run(Session(session, store=store).suspend(grace))
    out.line("Asked to suspend." if found else "No turn is running, so nothing was suspended.")
