"""The one activity: advance a session as far as it goes, with a heartbeat."""

import asyncio
import logging
from contextlib import suppress
from datetime import timedelta
from typing import Any

from temporalio import activity
from temporalio.exceptions import ApplicationError

from outlast.core.text import describe
from outlast.errors import (
    JournalDamaged,
    JournalWriteError,
    MissingExtra,
    ModelError,
    OutlastError,
    SessionBusy,
    UsageError,
)
from outlast.journal.postgres import PostgresStore
from outlast.session import Session, take_over

BEATS = 5
"""In each heartbeat timeout."""
_LONGEST_PAUSE = 60
_ATTEMPTS_AT_A_BUG = 4
log = logging.getLogger("outlast.fleet")


async def advance(session: Session[Any], store: PostgresStore, grace: float) -> None:
    """Work that is left when this returns needs no word to Temporal: the journal's last line put it in the outbox."""
    if activity.is_worker_shutdown():
        raise ApplicationError("The worker is shutting down.")
    helpers = [asyncio.create_task(_beat()), asyncio.create_task(_suspend_on_shutdown(session, grace))]
    try:
        summary = await store.summary(session.id)
        if summary and (summary.runnable or summary.state in ("running", "damaged")):
            result = await take_over(session, _takeover_token())
            log.info("Session %s: %s", session.id, result.status)
    except Exception as error:
        why = str(error) if isinstance(error, OutlastError) else describe(error)
        kind, pause = type(error).__name__, _pause(error, activity.info().attempt)
        if pause is None:
            log.error("Session %s is given up: %r", session.id, why, exc_info=not isinstance(error, OutlastError))
            await store.give_up(session.id, why, damaged=isinstance(error, JournalDamaged))
            # Its text may quote a prompt or a result, which Temporal is not to hold.
            raise ApplicationError(f"{kind}: the store says why.", type=kind, non_retryable=True) from None
        log.warning("Session %s was not advanced here, and is left to the next attempt: %r", session.id, why)
        raise ApplicationError(kind, type=kind, next_retry_delay=timedelta(seconds=pause)) from None
    finally:
        for helper in helpers:
            helper.cancel()
        await asyncio.gather(*helpers, return_exceptions=True)


def _takeover_token() -> int | None:
    """The server's time of this attempt, which orders it across activities and workflow runs.

    A first attempt has no predecessor to displace, so it lets a sender who has the lock finish. If the server's clock
    steps back, the token is refused, and a later attempt brings a later one.
    """
    info = activity.info()
    return None if info.attempt == 1 else int(info.started_time.timestamp() * 1e6)


def _pause(error: Exception, attempt: int) -> float | None:
    """The seconds until the next try, or None if no try can succeed before somebody mends the cause."""
    backoff = min(2.0 ** min(attempt - 1, 10), _LONGEST_PAUSE)
    if isinstance(error, ModelError):
        return max(backoff, error.retry_after or 0) if error.kind == "transient" else None
    if isinstance(error, SessionBusy | JournalWriteError):
        return 1
    if isinstance(error, OutlastError):
        return None if isinstance(error, JournalDamaged | UsageError | MissingExtra) else backoff
    return backoff if attempt < _ATTEMPTS_AT_A_BUG else None  # It may be a race, or one worker's alone.


async def _beat() -> None:
    timeout = activity.info().heartbeat_timeout
    while timeout:
        activity.heartbeat()
        await asyncio.sleep(timeout.total_seconds() / BEATS)


async def _suspend_on_shutdown(session: Session[Any], grace: float) -> None:
    await activity.wait_for_worker_shutdown()
    while True:  # The turn may not have begun yet.
        with suppress(OutlastError):
            if await session.suspend(grace):
                return
        await asyncio.sleep(0.1)
