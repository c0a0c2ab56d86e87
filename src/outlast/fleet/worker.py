"""A worker: it relays its agent's outbox to Temporal, and advances the sessions that Temporal gives it."""

import asyncio
import math
import random
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

from outlast.agent import Agent
from outlast.errors import MissingExtra, OutlastError, StoreError, UsageError
from outlast.fleet.client import shared_store
from outlast.journal import StoreLike
from outlast.journal.postgres import PostgresStore
from outlast.runtime import clock
from outlast.service.duties import Duties
from outlast.service.notifications import Receiver
from outlast.session import GRACE_SECONDS

try:
    from temporalio import activity
    from temporalio.client import Client
    from temporalio.envconfig import ClientConfig
    from temporalio.service import RPCError
    from temporalio.worker import PollerBehaviorSimpleMaximum, Worker

    from outlast.fleet.activity import BEATS, advance, log
    from outlast.fleet.workflow import Order, SessionWorkflow
except ImportError as error:
    raise MissingExtra("temporal") from error

_PATIENCE = timedelta(seconds=10)
_OVERDUE = timedelta(seconds=5)


async def connect(address: str | None = None, namespace: str | None = None, profile: str | None = None) -> Client:
    """A Temporal client. What is not given, such as TLS and the API key, comes from Temporal's variables and file."""
    try:
        options = ClientConfig.load_client_connect_config(profile)
    except (RuntimeError, OSError) as error:
        raise UsageError(f"Temporal's client settings cannot be read: {error}") from error
    options["target_host"] = address = address or options.get("target_host") or "localhost:7233"
    options["namespace"] = namespace or options.get("namespace") or "default"
    try:
        return await asyncio.wait_for(Client.connect(**options), _PATIENCE.seconds)
    except (RuntimeError, ValueError, TimeoutError) as error:
        raise OutlastError(f"Cannot reach Temporal at {address}: {str(error) or 'it does not answer'}") from error


async def run_worker(
    agent: Agent[Any],
    client: Client,
    stop: asyncio.Event,
    *,
    store: StoreLike = None,
    deps: Any = None,
    task_queue: str | None = None,
    max_concurrent_activities: int = 100,
    heartbeat_timeout: float = 15,
    grace: float = GRACE_SECONDS,
    webhook: Receiver | None = None,
) -> None:
    """Work until `stop` is set. Then suspend the running turns, whose tools get `grace` seconds, and return."""
    if not (max_concurrent_activities >= 1 and 1 <= heartbeat_timeout <= 3600 and 0 <= grace < math.inf):
        raise UsageError("A worker needs an activity, a heartbeat timeout of 1 to 3600 s, and a grace of 0 s or more.")
    shared = shared_store(store)
    duties = Duties(shared, [agent], webhook)
    # On a task queue shared by mistake, this name keeps a session from workers that could not find or run it.
    name = f"outlast-{agent.name}-{await shared.identity()}"

    @activity.defn(name=name)
    async def advance_session(session_id: str) -> float | None:
        session = agent.session(session_id, store=shared, deps=deps)
        return await advance(session, agent.name, shared, duties.notifier, grace)

    worker = Worker(
        client,
        task_queue=task_queue or name,
        workflows=[SessionWorkflow],
        activities=[advance_session],
        max_concurrent_activities=max_concurrent_activities,
        max_heartbeat_throttle_interval=timedelta(seconds=heartbeat_timeout / BEATS),
        graceful_shutdown_timeout=timedelta(seconds=grace) + _PATIENCE,
        # A lost worker delays each task that is tied to it: by its cache, or by a poll that it left open.
        max_cached_workflows=0,
        workflow_task_poller_behavior=PollerBehaviorSimpleMaximum(1),
        activity_task_poller_behavior=PollerBehaviorSimpleMaximum(1),
        disable_eager_activity_execution=True,
    )

    async def wake(session_id: str) -> None:
        await client.start_workflow(
            SessionWorkflow.run,
            Order(session_id, name, heartbeat_timeout),
            id=f"{name}/{session_id}",
            task_queue=worker.task_queue,
            task_timeout=min(timedelta(seconds=heartbeat_timeout), _PATIENCE),
            start_signal="wake",
            rpc_timeout=_PATIENCE,
        )

    await duties.begin()
    working = asyncio.create_task(worker.run())
    loops = stop.wait(), _relay(shared, agent.name, wake), _wake_stranded(shared, agent.name), *duties.loops()
    others = [asyncio.create_task(loop) for loop in loops]
    log.info("Working for the agent %s on the task queue %s", agent.name, worker.task_queue)
    try:
        done, _ = await asyncio.wait([working, *others], return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            task.result()
    except RuntimeError as error:
        raise OutlastError(f"Cannot work in Temporal's namespace {client.namespace!r}: {error}") from error
    finally:
        for task in others:
            task.cancel()
        if not working.done():
            await worker.shutdown()
        await asyncio.gather(working, *others, return_exceptions=True)


async def _relay(store: PostgresStore, agent: str, wake: Callable[[str], Awaitable[None]]) -> None:
    """Every worker relays, so none is needed. A row goes only once Temporal has its signal; a second is harmless."""
    while True:
        try:
            await store.wait_for_outbox(agent)
            await asyncio.sleep(random.uniform(0.01, 0.1))  # So that the workers seldom all send the same signal.
            entries = await store.outbox(agent=agent)
            errors = await asyncio.gather(*map(wake, entries), return_exceptions=True)
            if sent := {id: entries[id] for id, error in zip(entries, errors, strict=True) if not error}:
                await store.acknowledge(sent)
            for error in filter(None, errors):
                raise error
        except (StoreError, RPCError) as error:
            log.warning("Wake-ups stay in the outbox for now: %s", error)
            await asyncio.sleep(1)


async def _wake_stranded(store: PostgresStore, agent: str) -> None:
    """Temporal has no timer for a session that fell asleep outside the fleet."""
    while True:
        with suppress(StoreError):  # The relay reports a lost database.
            await store.wake_stranded(agent, clock.now() - _OVERDUE)
        await asyncio.sleep(_OVERDUE.seconds)
