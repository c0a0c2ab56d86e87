"""`run`, `resume` and `chat`: the commands that need an agent's code."""

import asyncio
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from outlast import events as ev
from outlast.agent import Agent
from outlast.cli import exits
from outlast.cli.chat import chat
from outlast.cli.options import (
    AgentOption,
    ContextOption,
    JsonOption,
    RequestIdOption,
    SessionOption,
    StoreOption,
    WebhookOption,
    context_of,
    load_agent,
    place_of,
    text_or_stdin,
    webhook_of,
)
from outlast.cli.signals import stop_on_signal
from outlast.cli.terminal import BOLD, DIM, Screen, complain, err, prints_aside
from outlast.cli.turns import TurnReporter
from outlast.errors import OutlastError, UsageError
from outlast.journal import SessionQuery, Store, open_store
from outlast.messages import Attachment
from outlast.runner import Runner
from outlast.runtime import clock
from outlast.runtime.sessions import holds
from outlast.service.timetable import Timetable
from outlast.service.webhooks import Webhook

app = typer.Typer()

WaitOption = Annotated[
    bool, typer.Option("--wait", help="Stay through timers, signals and callbacks, until a person is needed.")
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
    context: ContextOption = None,
    wait: WaitOption = False,
    webhook: WebhookOption = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Run one turn. Ctrl-C cancels it, and SIGTERM suspends it."""
    if request_id is not None and session is None:
        raise UsageError("A request id counts within one session, so --request-id needs --session.")
    text, attachments = text_or_stdin(prompt), [Attachment.from_path(path) for path in attach or ()]
    opened = load_agent(agent).session(session, store=store, context=context_of(context))
    reporter = TurnReporter(opened, store, agent, as_json, wait=wait, webhook=webhook_of(webhook))
    if session is None:
        err.line((f"Session {reporter.session.id}", DIM))
    raise typer.Exit(asyncio.run(reporter.turn([text, *attachments] if attachments else text, request_id)))


@app.command(epilog=exits.HELP)
@_own_exit_codes()
def resume(
    agent: AgentOption,
    session: Annotated[str | None, typer.Argument(metavar="SESSION", help="The session's id.")] = None,
    everything: Annotated[bool, typer.Option("--all", help="Each session of this agent that has work to do.")] = False,
    follow: Annotated[
        bool, typer.Option("--follow", help="With --all: go on until stopped, waking sleepers and firing schedules.")
    ] = False,
    wait: WaitOption = False,
    webhook: WebhookOption = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Continue a session after a crash, a suspension, a decision or a message."""
    if everything == (session is not None):
        raise UsageError("Name one session, or give --all.")
    if (follow and not everything) or (wait and everything):
        raise UsageError("--wait goes with one session, and --follow with --all.")
    loaded, receiver = load_agent(agent), webhook_of(webhook)

    def reporter(id: str | None) -> TurnReporter:
        return TurnReporter(loaded.session(id, store=store), store, agent, as_json, wait=wait, webhook=receiver)

    if follow:
        raise typer.Exit(asyncio.run(_follow(loaded, open_store(store), receiver, reporter)))
    raise typer.Exit(
        asyncio.run(_resume_all(loaded, open_store(store), reporter) if everything else reporter(session).turn())
    )


async def _resume_all(agent: Agent[Any], store: Store, reporter_of: Callable[[str], TurnReporter]) -> int:
    """One pass over what a runner would run now, a session at a time."""
    for summary in (await store.sessions(SessionQuery(unsettled=True, order="id"))).sessions:
        # A damaged session's agent cannot be read, so it may be ours.
        if summary.state == "damaged" or (summary.state == "too_new" and summary.agent in (agent.name, "")):
            complain(f"Session {summary.id} is left out: {summary.detail}.")
        elif not summary.agent:
            complain(f"Session {summary.id} has a message but no agent yet: resume it by name to make it this one's.")
    await Timetable(store, [agent]).fire_due()
    await holds.release_all(store)
    due = await store.sessions(SessionQuery(agents=[agent.name], ready_at=clock.now(), order="id"))
    codes = []
    for summary in due.sessions:
        err.line((f"Session {summary.id}", BOLD), (f" ({summary.state})", DIM))
        reporter = reporter_of(summary.id)
        try:
            codes.append(await reporter.turn())
        except Exception as error:
            codes.append(reporter.failed(error))
        if reporter.signal:
            return codes[-1] or 128 + reporter.signal
    if not codes:
        err.line(f"No session of the agent {agent.name} in {place_of(store)} has work to do.")
    return min(filter(None, codes), default=0)


async def _follow(
    agent: Agent[Any], store: Store, webhook: Webhook | None, reporter_of: Callable[[str], TurnReporter]
) -> int:
    """Turns run side by side here, so only their results are shown."""

    def report(id: str, event: ev.Event) -> None:
        if isinstance(event, ev.Finished):
            err.line((f"Session {id}", BOLD), (f" ({event.result.status})", DIM))
            reporter_of(id).report(event.result, advise_resume=False, answers=answers)

    stop = stop_on_signal()
    with open(os.dup(1), "w", encoding=sys.stdout.encoding, errors=sys.stdout.errors) as kept, prints_aside():
        answers = Screen(lambda: kept)  # The real standard output, while what tools print goes to standard error.
        async with Runner(agent, store=store, webhook=webhook, on_event=report):
            err.line((f"Running the sessions of the agent {agent.name} in {place_of(store)}. Ctrl-C stops.", DIM))
            await stop.wait()
    return 0


app.command()(_own_exit_codes()(chat))
