"""Results that their own run could not record: the tool outlived its timeout, or its writer lost the session."""

from outlast import events as ev
from outlast.core.operations.outcome import AttemptOutcome, Failed, KnownOutcome, Unknown, resolution
from outlast.errors import OutlastError
from outlast.journal import Store
from outlast.runtime.sessions import inbox
from outlast.runtime.sessions.journal import Journal, log
from outlast.runtime.sessions.locking import deliver_mail


def as_mail(start: ev.CallStarted, outcome: KnownOutcome) -> ev.Resolved:
    # A failure speaks for the call only if it was its one attempt.
    attempt = 1 if isinstance(outcome, Failed) else None
    return resolution(start.call, outcome, "late_result", attempt=attempt, ran=start.attempt)


async def post(store: Store, root_id: str, start: ev.CallStarted, outcome: AttemptOutcome) -> None:
    if isinstance(outcome, Unknown):
        return
    try:
        await inbox.post(store, root_id, as_mail(start, outcome))
        await deliver_mail(Journal(store, root_id))
    except OutlastError as error:
        log.warning("The late result of %s in session %s was not recorded: %s", start.tool, root_id, error)
