"""Recording approvals, denials and answers in a turn that waits, at a cost that does not depend on what else waits.

Each ends one request and changes nothing beside it. So only the sub-agents above that request are read, and the new
closing line follows from the one before.
"""

from outlast import events as ev
from outlast.core.state.session import State
from outlast.core.tree import pending
from outlast.core.tree.state import READING_MAIL
from outlast.journal import codec
from outlast.runtime.sessions.journal import Journal
from outlast.runtime.sessions.tree import TreeWriter


def _closing_of_wait(state: State) -> ev.InFlightEnd | None:
    """The last line, if it is this format's account of a turn that waits."""
    closing = state.runs.last_stop
    is_open = state.turn and not state.turn.stopping and state.format == ev.FORMAT
    return closing if is_open and closing and closing.seq == state.seq and closing.reason == "waiting" else None


def _as_answers(root: Journal, items: list[bytes]) -> list[ev.Decided | ev.Answered]:
    """Empty if there is any other mail among them."""
    decoded = [codec.decode_mail(item, root.id) for item in items]
    answers = [each for each in decoded if isinstance(each, ev.Decided | ev.Answered)]
    return answers if len(answers) == len(items) else []


async def take_answers(root: Journal, items: list[bytes]) -> bool:
    """Move the inbox, last seen to hold `items`, into the journal. False if that needs the whole tree."""
    if not (_closing_of_wait(root.state) and _as_answers(root, items)):
        return False
    writer = await root.store.acquire(root.id)
    try:
        await root.refresh(writer)
        tree, before, items = TreeWriter(root), _closing_of_wait(root.state), await root.store.inbox(root.id)
        answers = _as_answers(root, items)
        calls = {answer.call for answer in answers}
        if not (before and calls and all(await tree.load_requests(*sorted(calls)))):
            return False
        try:
            await root.open(writer)
            root.record(ev.InFlightStart(READING_MAIL))
            for answer in answers:
                tree.admit(answer)
            ended = sum(pending.request(tree.state, id) is None for id in calls)
            runnable, wake_at = (True, None) if ended else (before.runnable, before.wake_at)
            root.record(ev.InFlightEnd("waiting", runnable, before.undecided - ended, wake_at=wake_at))
            await root.sync()
            await writer.clear_mail(items)
        finally:
            await root.close()
        return True
    finally:
        await writer.release()
