"""`outlast worker`, `submit` and `copy`."""

import asyncio
import json
import logging
import signal
import sys
from typing import Annotated, Any

import msgspec
import typer

from outlast.cli.options import AgentOption, JsonOption, StoreOption, load_agent, load_object
from outlast.errors import OutlastError, UsageError
from outlast.journal import Store, open_store
from outlast.runtime.moving import move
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
    heartbeat_timeout: Annotated[float, typer.Option(help="Seconds of silence before another takes over.")] = 15,
    grace: Annotated[float, typer.Option(help="Seconds that running tools get after SIGTERM.")] = GRACE_SECONDS,
    deps: Annotated[str | None, typer.Option(metavar="MODULE:NAME", help="What tools get as ctx.deps.")] = None,
) -> None:
    """Run an agent's sessions from PostgreSQL, as one of a fleet that Temporal watches."""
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


@app.command()
def submit(
    agent: AgentOption,
    prompt: Annotated[str | None, typer.Argument(help="Without one, the fleet resumes the session.")] = None,
    session: Annotated[str | None, typer.Option(help="Default: a new session.")] = None,
    request_id: Annotated[str | None, typer.Option(help="Makes the command safe to repeat.")] = None,
    wait: Annotated[bool, typer.Option("--wait", help="Wait until the turn ends, or waits for a person.")] = False,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Hand a turn to the fleet's workers."""
    from pydantic_core import to_jsonable_python

    from outlast.fleet import Fleet

    if prompt is None and session is None:
        raise UsageError("Give a prompt, or a --session to resume.")
    fleet = Fleet(load_agent(agent), store=store)
    id = fleet.agent.session(session, store=fleet.store).id

    async def hand_over() -> dict[str, Any]:
        request = request_id
        if prompt is None:
            await fleet.resume(id)
        else:
            request = await fleet.submit(prompt, session=id, request_id=request)
        if not wait:
            return {"status": "submitted", "session_id": id, "request_id": request}
        result = await fleet.result(id, request)
        return {**msgspec.to_builtins(result, enc_hook=to_jsonable_python), "request_id": request}

    report = asyncio.run(hand_over())
    if as_json:
        print(json.dumps(report))
        return
    if (output := report.get("output")) is not None:
        print(_plain(output if isinstance(output, str) else json.dumps(output)))
    reason = f" ({report['reason']})" if report.get("reason") else ""
    print(_plain(f"{id}: {report['status']}{reason}"), file=sys.stderr if wait else sys.stdout)
    for pending in report.get("pending", ()):
        line = f"{pending['id']}  {pending['kind']}  {pending['tool']}({json.dumps(pending['arguments'])})"
        print(_plain(line), file=sys.stderr)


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
        raise typer.Exit(1)


async def _move_all(source: Store, destination: Store, ids: list[str] | None) -> int:
    """Return how many could not be moved."""
    await destination.summaries(limit=1)  # One that is out of reach is reported once.
    if not ids:
        summaries = await source.summaries()
        ids = [s.id for s in summaries if s.state != "moved" or s.detail == destination.locate(s.id)]
    failures = 0
    for id in ids:
        try:
            moved = await move(id, source, destination)
        except OutlastError as error:
            failures += 1
            print(_plain(f"outlast: {id}: {error}"), file=sys.stderr)
            continue
        how = f"{moved.events} events in {moved.journals} journals, verified" if moved.events else "already there"
        print(_plain(f"{id} -> {destination.locate(id)}: {how}"))
    return failures


def _plain(text: str) -> str:
    return "".join(char if char.isprintable() or char in "\n\t" else ascii(char)[1:-1] for char in text)
