"""Commands that reach a session from outside, whether or not a process is running it."""

import asyncio
from collections.abc import Awaitable, Callable, Collection
from typing import Annotated, Any, get_args

import typer

from outlast.cli import many
from outlast.cli.advice import Advice
from outlast.cli.options import RequestIdOption, SessionArgument, StoreOption, from_json, text_or_stdin
from outlast.cli.terminal import out
from outlast.core.tokens import root_of
from outlast.core.values import Happened, NotHappened
from outlast.errors import UsageError
from outlast.session import GRACE_SECONDS, Session
from outlast.session import complete as complete_callback

app = typer.Typer()
_DONE = {"approve": "Approved.", "deny": "Denied.", "resolve": "Resolved."}

PendingArgument = Annotated[str, typer.Argument(metavar="ID", help="The question's id, from `outlast pending`.")]
ValueArgument = Annotated[str | None, typer.Argument(metavar="JSON", help="The value, or - for standard input.")]
ByOption = Annotated[str | None, typer.Option("--by", metavar="NAME", help="Who you are, for the journal.")]
TextOption = Annotated[str | None, typer.Option("--text", metavar="TEXT", help="A string, in place of JSON.")]


def _value(given: str | None, text: str | None) -> Any:
    """Text has an option of its own, since nothing else could tell the number 7 from the string "7"."""
    if given is None:
        return text
    if text is not None:
        raise UsageError("Give either a JSON value or --text.")
    return from_json(text_or_stdin(given), "The value")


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


def _decide(
    store: str | None,
    chosen: many.Selection,
    verb: str,
    kinds: Collection[many.Kind],
    act: Callable[[Session, str], Awaitable[None]],
) -> None:
    if chosen.session and (id := chosen.id):
        _record(chosen.session, store, _DONE[verb], lambda session: act(session, id))
    else:
        many.decide_all(store, chosen, verb, kinds, act)


@app.command()
def approve(
    session: many.SessionArgument = None,
    id: many.IdArgument = None,
    arguments: Annotated[
        str | None, typer.Option("--arguments", metavar="JSON", help="Run it with these in place of all its own.")
    ] = None,
    agent: many.AgentFilter = None,
    tool: many.ToolFilter = None,
    kind: many.KindFilter = None,
    yes: many.YesOption = False,
    by: ByOption = None,
    store: StoreOption = None,
) -> None:
    """Let a waiting call run, with the arguments that you were shown.

    With no --kind, the filters find only approvals, and no call that is held as a possible repeat.
    """
    edited = None if arguments is None else from_json(text_or_stdin(arguments), "--arguments")
    if arguments is not None and not isinstance(edited, dict):
        raise UsageError("--arguments takes a JSON object.")
    if arguments is not None and id is None:
        raise UsageError("--arguments is for one call, so give its session and id.")
    chosen = many.Selection(session, id, agent, tool, kind, yes)
    _decide(store, chosen, "approve", ["approval"], lambda on, id: on.approve(id, by=by, arguments=edited))


@app.command()
def deny(
    session: many.SessionArgument = None,
    id: many.IdArgument = None,
    reason: Annotated[str | None, typer.Option("--reason", metavar="TEXT", help="Why, for the model.")] = None,
    agent: many.AgentFilter = None,
    tool: many.ToolFilter = None,
    kind: many.KindFilter = None,
    yes: many.YesOption = False,
    by: ByOption = None,
    store: StoreOption = None,
) -> None:
    """Refuse a waiting call."""
    chosen = many.Selection(session, id, agent, tool, kind, yes)
    _decide(store, chosen, "deny", get_args(many.Kind), lambda on, id: on.deny(id, reason, by=by))


@app.command()
def resolve(
    session: many.SessionArgument = None,
    id: many.IdArgument = None,
    happened: Annotated[bool, typer.Option("--happened", help="It took effect, and must not run again.")] = False,
    not_happened: Annotated[bool, typer.Option("--not-happened", help="It had no effect, and may run.")] = False,
    output: Annotated[str | None, typer.Option("--output", metavar="TEXT", help="Its result, for the model.")] = None,
    follow_up: Annotated[bool, typer.Option("--follow-up", help="Have an idle session tell its model.")] = False,
    agent: many.AgentFilter = None,
    tool: many.ToolFilter = None,
    kind: many.KindFilter = None,
    yes: many.YesOption = False,
    by: ByOption = None,
    store: StoreOption = None,
) -> None:
    """Say whether a call of unknown outcome took effect."""
    if happened == not_happened:
        raise UsageError("Give either --happened or --not-happened.")
    if not_happened and output is not None:
        raise UsageError("A call that did not happen has no --output.")
    outcome = NotHappened() if not_happened else Happened() if output is None else Happened(output)
    chosen = many.Selection(session, id, agent, tool, kind, yes)
    _decide(
        store,
        chosen,
        "resolve",
        ["unknown_outcome"],
        lambda on, id: on.resolve(id, outcome, follow_up=follow_up, by=by),
    )


@app.command()
def undo(session: SessionArgument, id: PendingArgument, by: ByOption = None, store: StoreOption = None) -> None:
    """Have the finished steps of a partly done call undone, newest first."""
    _record(session, store, "The undo is recorded.", lambda opened: opened.undo(id, by=by))


@app.command()
def answer(
    session: SessionArgument,
    id: PendingArgument,
    value: ValueArgument = None,
    text: TextOption = None,
    by: ByOption = None,
    store: StoreOption = None,
) -> None:
    """Answer a tool's question."""
    if value is None and text is None:
        raise UsageError("Give the answer as a JSON value, or with --text.")
    given = _value(value, text)
    _record(session, store, "Answered.", lambda opened: opened.answer(id, given, by=by))


@app.command()
def signal(
    session: SessionArgument,
    name: Annotated[str, typer.Argument(metavar="NAME", help="The name that the tool gives to ctx.wait.")],
    value: ValueArgument = None,
    text: TextOption = None,
    request_id: RequestIdOption = None,
    wait: Annotated[
        str | None, typer.Option("--wait", metavar="ID", help="Give it to this wait alone, from `outlast show`.")
    ] = None,
    store: StoreOption = None,
) -> None:
    """Queue a value for a tool that waits for it, now or later."""
    given = _value(value, text)
    _record(session, store, "Signalled.", lambda opened: opened.signal(name, given, request_id, wait=wait))


@app.command()
def complete(
    token: Annotated[str, typer.Argument(metavar="TOKEN", help="From ctx.callback, or `outlast show --tokens`.")],
    value: ValueArgument = None,
    text: TextOption = None,
    error: Annotated[str | None, typer.Option("--error", metavar="TEXT", help="Make the wait fail.")] = None,
    store: StoreOption = None,
) -> None:
    """Answer a callback. Giving the same answer again changes nothing."""
    if (session := root_of(token)) is None:
        raise UsageError("That is not a callback's token. `outlast show SESSION --tokens` prints them.")
    if error is not None and (value, text) != (None, None):
        raise UsageError("Give either a value or --error.")
    given = _value(value, text)
    _record(session, store, "Completed.", lambda on: complete_callback(token, given, store=on.store, error=error))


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
def cancel(session: SessionArgument, by: ByOption = None, store: StoreOption = None) -> None:
    """End the open turn and those of its sub-agents. A cancelled turn cannot be resumed."""
    opened = Session(session, store=store)

    async def stop() -> None:
        if not await opened.cancel(by=by):
            out.line("No turn is open, so nothing was cancelled.")
        elif (summary := await opened.store.summary(session)) and summary.runnable and summary.state != "cancelled":
            Advice(out, session, store).resume("Cancelled. Its finished steps are undone when you run:")
        else:
            out.line("Cancelled.")

    asyncio.run(stop())


@app.command()
def suspend(
    session: SessionArgument,
    grace: Annotated[
        float, typer.Option("--grace", metavar="SECONDS", help="How long running tools may take to finish.")
    ] = GRACE_SECONDS,
    store: StoreOption = None,
) -> None:
    """Pause the running turn. It can be resumed later."""
    found = asyncio.run(Session(session, store=store).suspend(grace))
    out.line("Asked to suspend." if found else "No turn is running, so nothing was suspended.")
