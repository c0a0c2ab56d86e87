"""Results that their own run could not record: the tool outlived its timeout, or its writer lost the session."""

from collections.abc import Awaitable, Callable

from outlast import events as ev
from outlast.core.calls.facts import Returned
from outlast.errors import OutlastError
from outlast.journal import Store
from outlast.runtime.jobs import Job, left_running
from outlast.runtime.sessions import inbox
from outlast.runtime.sessions.journal import Journal, log
from outlast.runtime.sessions.locking import deliver_mail


def post_when_done(
    root: Journal,
    start: ev.CallStarted,
    job: Job,
    outcome: Callable[[], Returned | str],
    check: Callable[[Returned], Awaitable[Returned]] | None = None,
) -> None:
    """Send the job's result to the session's inbox once it has one. Until then, recovery knows that it still runs."""
    store, root_id = root.store, root.id

    async def post_and_forget() -> None:
        try:
            ended = outcome()
            await post(store, root_id, start, await check(ended) if check and isinstance(ended, Returned) else ended)
        finally:
            left_running.pop((start.call, start.attempt), None)

    left_running[start.call, start.attempt] = job
    job.afterwards(post_and_forget)


def resolution(start: ev.CallStarted, outcome: Returned) -> ev.Resolved:
    content, is_error, form = outcome
    # An error speaks for the whole call only if there was no other attempt.
    attempt = 1 if is_error else None
    return ev.Resolved(start.call, True, "late_result", content, is_error, attempt, form=form, ran=start.attempt)


async def post(store: Store, root_id: str, start: ev.CallStarted, outcome: Returned | str) -> None:
    if not isinstance(outcome, Returned):
        return
    try:
        await inbox.post(store, root_id, resolution(start, outcome))
        await deliver_mail(Journal(store, root_id))
    except OutlastError as error:
        log.warning("The late result of %s in session %s was not recorded: %s", start.tool, root_id, error)
