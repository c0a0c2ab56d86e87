"""The one activity: advance a session as far as it goes, with a heartbeat."""

import asyncio
import logging
from contextlib import suppress
from dataclasses import astuple
from datetime import datetime, timedelta
from functools import partial
from typing import Any

from temporalio import activity
from temporalio.exceptions import ApplicationError

from outlast.errors import JournalDamaged, JournalTooNew, OutlastError, StoreError
from outlast.journal.postgres import PostgresStore
from outlast.runtime import clock
from outlast.service.notifier import Notifier
from outlast.service.retry_rules import Failures, reason_of
from outlast.session import Session, take_over

BEATS = 5
"""In each heartbeat timeout."""
_SHORTEST_TIMER, _LONGEST_TIMER = 0.05, timedelta(days=365).total_seconds()
log = logging.getLogger("outlast.fleet")


async def advance(
    session: Session[Any], agent: str, store: PostgresStore, notifier: Notifier, grace: float
) -> float | None:
    """Returns the seconds for which the session sleeps, if it does.

    Other work that is left needs no word to Temporal: the journal's last line has put it in the outbox.
    """
    if activity.is_worker_shutdown():
        raise ApplicationError("The worker is shutting down.")
    # Heartbeats carry the failures from attempt to attempt. An attempt that a kill or a freeze ended is no failure.
    failures = Failures(*activity.info().heartbeat_details)
    helpers = [asyncio.create_task(_beat(failures)), asyncio.create_task(_suspend_on_shutdown(session, grace))]
    try:
        wake_at = await _run_if_due(session, store, notifier)
    except (Exception, BaseExceptionGroup) as error:
        helpers[0].cancel()
        activity.heartbeat(*astuple(failures := failures.after(error)))
        if failures.given_up:  # First, since the mail that records this would clear the store's own note.
            await notifier.give_up(session.id, agent, reason_of(error))
        raise await _verdict(session, store, error, failures) from None
    finally:
        for helper in helpers:
            helper.cancel()
        await asyncio.gather(*helpers, return_exceptions=True)
    if wake_at is None:
        return None
    # A duration, and not an instant, since Temporal's clock may differ from this one.
    return min(max((wake_at - clock.now()).total_seconds(), _SHORTEST_TIMER), _LONGEST_TIMER)


async def _run_if_due(session: Session[Any], store: PostgresStore, notifier: Notifier) -> datetime | None:
    """Returns when the session is next due."""
    if (summary := await store.summary(session.id)) is None:
        return None
    # A running session's writer may be a lost worker. For the other two states, opening the journal says what is wrong.
    if not (summary.is_ready(clock.now()) or summary.state in ("running", "damaged", "too_new")):
        return summary.wake_at
    # A first attempt has no predecessor to displace, so it lets a sender who has the lock finish.
    token = None if activity.info().attempt == 1 else _token()
    result = await take_over(session, token, partial(notifier.notice, session.id, summary.agent))
    log.info("Session %s: %s", session.id, result.status)
    if result.pending or result.unknown:
        notifier.check(session.id, summary.agent)
    return result.wake_at


def _token() -> int:
    """The server's time of this attempt, which orders it across activities and workflow runs.

    If the server's clock steps back, the store refuses the token, and a later attempt brings a later one.
    """
    return int(activity.info().started_time.timestamp() * 1e6)


async def _verdict(
    session: Session[Any], store: PostgresStore, error: BaseException, failures: Failures
) -> ApplicationError:
    """What Temporal is told. It gets only the error's type, as the text may quote a prompt or a result."""
    why, kind = reason_of(error), type(error).__name__
    try:
        if failures.given_up and await store.give_up(session.id, why, isinstance(error, JournalDamaged), _token()):
            log.error("Session %s is given up: %r", session.id, why, exc_info=not isinstance(error, OutlastError))
            return ApplicationError(f"{kind}: the store says why.", type=kind, non_retryable=True)
    except StoreError as lost:
        why = f"{why} That could not be noted: {lost}"
    whom = "a newer worker" if isinstance(error, JournalTooNew) else "the next attempt"
    log.warning("Session %s was not advanced here, and is left to %s: %r", session.id, whom, why)
    pause = 1 if failures.given_up else failures.pause  # The store refused to give up, so look at it again.
    return ApplicationError(kind, type=kind, next_retry_delay=timedelta(seconds=pause))


async def _beat(failures: Failures) -> None:
    timeout = activity.info().heartbeat_timeout
    while timeout:
        activity.heartbeat(*astuple(failures))
        await asyncio.sleep(timeout.total_seconds() / BEATS)


async def _suspend_on_shutdown(session: Session[Any], grace: float) -> None:
    await activity.wait_for_worker_shutdown()
    while True:  # The turn may not have begun yet.
        with suppress(OutlastError):
            if await session.suspend(grace):
                return
        await asyncio.sleep(0.1)
