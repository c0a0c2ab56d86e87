"""`outlast worker`, `submit` and `copy`."""

import asyncio
import logging
from importlib.util import find_spec
from typing import Annotated

import typer

from outlast.admin.moving import move
from outlast.cli import exits
from outlast.cli.options import (
    AgentOption,
    ContextOption,
    DepsOption,
    JsonOption,
    RequestIdOption,
    SessionOption,
    StoreOption,
    WebhookOption,
    context_of,
    load_agent,
    load_object,
    text_or_stdin,
    webhook_of,
)
from outlast.cli.signals import stop_on_signal
from outlast.cli.terminal import complain, count, dump_json, err, out
from outlast.cli.turns import TurnReporter
from outlast.errors import MissingExtra, OutlastError, UsageError
from outlast.journal import SessionQuery, Store, open_store
from outlast.session import GRACE_SECONDS

app = typer.Typer()


@app.command()
def worker(
    agent: AgentOption,
    store: StoreOption = None,
    temporal: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Default: $TEMPORAL_ADDRESS, else localhost:7233.")
    ] = None,
    namespace: Annotated[str | None, typer.Option(help="Default: $TEMPORAL_NAMESPACE, else default.")] = None,
    profile: Annotated[str | None, typer.Option(help="A profile in Temporal's client configuration file.")] = None,
    task_queue: Annotated[
        str | None, typer.Option(envvar="TEMPORAL_TASK_QUEUE", help="Default: one for this agent and database.")
    ] = None,
    max_concurrent_activities: Annotated[int, typer.Option(help="How many sessions run here at once.")] = 100,
    heartbeat_timeout: Annotated[float, typer.Option(help="Seconds until a silent worker is replaced.")] = 15,
    grace: Annotated[float, typer.Option(help="Seconds that running tools get after SIGTERM.")] = GRACE_SECONDS,
    deps: DepsOption = None,
    webhook: WebhookOption = None,
) -> None:
    """Run an agent's sessions from PostgreSQL, as one worker of a fleet that Temporal coordinates."""
    if not find_spec("temporalio"):  # Check this first: the temporal extra includes the postgres one.
        raise MissingExtra("temporal")
    from outlast.fleet.worker import connect, run_worker

    loaded, dependencies, receiver = load_agent(agent), load_object(deps) if deps else None, webhook_of(webhook)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("outlast.fleet").setLevel(logging.INFO)
    logging.getLogger("temporalio.activity").setLevel(logging.ERROR)  # Its warnings repeat ours, with a traceback.

    async def work() -> None:
        await run_worker(
            loaded,
            await connect(temporal, namespace, profile),
            stop_on_signal(),
            store=store,
            deps=dependencies,
            task_queue=task_queue,
            max_concurrent_activities=max_concurrent_activities,
            heartbeat_timeout=heartbeat_timeout,
            grace=grace,
            webhook=receiver,
        )

    asyncio.run(work())


@app.command(epilog=exits.HELP)
def submit(
    agent: AgentOption,
    prompt: Annotated[
        str | None, typer.Argument(metavar="PROMPT", help="- reads standard input. With none, the session is resumed.")
    ] = None,
    session: SessionOption = None,
    request_id: RequestIdOption = None,
    context: ContextOption = None,
    wait: Annotated[bool, typer.Option("--wait", help="Wait until the turn ends, or waits for a person.")] = False,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Hand a turn to the fleet's workers."""
    from outlast.fleet import Fleet

    if session is None and (prompt is None or request_id is not None):
        raise UsageError("Resuming, and --request-id, both need a --session.")
    if context is not None and prompt is None:
        raise UsageError("--context goes with a prompt.")
    fleet, text = Fleet(load_agent(agent), store=store), None if prompt is None else text_or_stdin(prompt)
    opened = fleet.agent.session(session, store=fleet.store)
    id = opened.id

    async def hand_over() -> int:
        request = request_id
        if text is None:
            await fleet.resume(id)
        else:
            request = await fleet.submit(text, session=id, request_id=request, context=context_of(context))
        if wait:
            if session is None:
                err.line(f"Session {id}")
            result = await fleet.result(id, request)
            return TurnReporter(opened, store, agent, as_json).report(result, advise_resume=False)
        out.line(dump_json({"status": "submitted", "session_id": id, "request_id": request}) if as_json else id)
        return 0

    raise typer.Exit(asyncio.run(hand_over()))


@app.command()
def copy(
    to: Annotated[str, typer.Option(help="The destination: a folder or a postgresql:// URL.")],
    sessions: Annotated[list[str] | None, typer.Argument(help="The root sessions to move.")] = None,
    everything: Annotated[bool, typer.Option("--all", help="Move every session of the store.")] = False,
    store: StoreOption = None,
) -> None:
    """Move sessions, with their children, to another store. The source keeps a closed copy."""
    if bool(sessions) == everything:
        raise UsageError("Name the sessions to move, or give --all.")
    if asyncio.run(_move_all(open_store(store), open_store(to), sessions)):
        raise typer.Exit(exits.ERROR)


async def _move_all(source: Store, destination: Store, ids: list[str] | None) -> int:
    """Move the sessions, and return how many could not be moved."""
    await destination.sessions(SessionQuery(limit=1))  # If it is unreachable, fail once, and not for each session.
    if not ids:
        summaries = (await source.sessions(SessionQuery(order="id"))).sessions
        ids = [s.id for s in summaries if s.state != "moved" or s.detail == destination.locate(s.id)]
    failures = 0
    for id in ids:
        try:
            moved = await move(id, source, destination)
        except OutlastError as error:
            failures += 1
            complain(f"{id}: {error}")
            continue
        how = f"{count(moved.events, 'event')} in {count(moved.journals, 'journal')}, verified"
        out.line(f"{id} -> {destination.locate(id)}: {how if moved.events else 'already there'}")
    return failures
