"""`outlast worker`, `submit` and `copy`."""

import asyncio
import logging
import signal
from importlib.util import find_spec
from typing import Annotated, Any

import msgspec
import typer

from outlast.cli import exits
from outlast.cli.advice import Advice
from outlast.cli.options import (
    AgentOption,
    JsonOption,
    RequestIdOption,
    StoreOption,
    load_agent,
    load_object,
    text_or_stdin,
)
from outlast.cli.running import SessionOption
from outlast.cli.terminal import complain, count, dump_json, err, out, plain_data
from outlast.core.values import Result
from outlast.errors import MissingExtra, OutlastError, UsageError
from outlast.journal import Store, open_store
from outlast.runtime.maintenance.moving import move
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
    deps: Annotated[str | None, typer.Option(metavar="MODULE:NAME", help="What tools get as ctx.deps.")] = None,
) -> None:
    """Run an agent's sessions from PostgreSQL, as one worker of a fleet that Temporal coordinates."""
    if not find_spec("temporalio"):  # Check this first: the temporal extra includes the postgres one.
        raise MissingExtra("temporal")
    from outlast.fleet.worker import connect, run_worker

    loaded, dependencies = load_agent(agent), load_object(deps) if deps else None
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("outlast.fleet").setLevel(logging.INFO)
    logging.getLogger("temporalio.activity").setLevel(logging.ERROR)  # Its warnings repeat ours, with a traceback.

    async def work() -> None:
        client, stop = await connect(temporal, namespace, profile), asyncio.Event()

        def stop_gently(number: signal.Signals) -> None:
            signal.signal(number, signal.SIG_DFL)  # A second one ends the process at once.
            stop.set()

        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stop_gently, number)
        await run_worker(
            loaded,
            client,
            stop,
            store=store,
            deps=dependencies,
            task_queue=task_queue,
            max_concurrent_activities=max_concurrent_activities,
            heartbeat_timeout=heartbeat_timeout,
            grace=grace,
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
    wait: Annotated[bool, typer.Option("--wait", help="Wait until the turn ends, or waits for a person.")] = False,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Hand a turn to the fleet's workers."""
    from outlast.fleet import Fleet

    if session is None and (prompt is None or request_id is not None):
        raise UsageError("Resuming, and --request-id, both need a --session.")
    fleet, text = Fleet(load_agent(agent), store=store), None if prompt is None else text_or_stdin(prompt)
    id = fleet.agent.session(session, store=fleet.store).id

    async def hand_over() -> int:
        request = request_id
        if text is None:
            await fleet.resume(id)
        else:
            request = await fleet.submit(text, session=id, request_id=request)
        if wait:
            if session is None:
                err.line(f"Session {id}")
            return _report(await fleet.result(id, request), Advice(err, id, store, agent), as_json)
        out.line(dump_json({"status": "submitted", "session_id": id, "request_id": request}) if as_json else id)
        return 0

    raise typer.Exit(asyncio.run(hand_over()))


def _report(result: Result[Any], advice: Advice, as_json: bool) -> int:
    if as_json:
        out.json(plain_data(result) | {"usage": msgspec.structs.asdict(result.usage)})
    elif result.status == "completed":
        out.line(result.output if isinstance(result.output, str) else dump_json(plain_data(result.output)))
    elif result.status == "waiting":
        advice.ask(result.pending)
    else:
        err.line(f"The turn was {result.status}: {result.reason}.")
    return exits.BY_STATUS[result.status]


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
    await destination.summaries(limit=1)  # Fail once here if it is unreachable, and not once for each session.
    if not ids:
        summaries = await source.summaries()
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
