"""Delivering notifications. No lock is held while a receiver is called, and each delivery is recorded afterwards."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from weakref import WeakValueDictionary

from outlast import events as ev
from outlast.core.text import clip, describe, digest
from outlast.core.tree import notifications
from outlast.core.tree.notifications import Notification
from outlast.core.tree.pending import FOR_A_PERSON
from outlast.errors import OutlastError
from outlast.journal import Store, codec
from outlast.runtime.jobs import called, in_background
from outlast.runtime.sessions import inbox
from outlast.runtime.sessions.journal import Journal, Listener, log
from outlast.runtime.sessions.locking import deliver_mail
from outlast.runtime.sessions.recent import RecentJournals
from outlast.runtime.sessions.tree import load_tree
from outlast.service.webhooks import Webhook

Receiver = Callable[[Notification], object]
_Borrow = Callable[[], AbstractAsyncContextManager[Journal]]

RECEIVER_SECONDS = 15.0
PATIENCE_SECONDS = 2.0
"""How long `run` waits for deliveries once its turn has stopped, so that a script does not exit ahead of them."""
MID_RUN_SECONDS = 0.5
"""How long after a call begins to wait it is reported, if its run has not ended by then."""
_FRESH_SECONDS = 0.5
_delivering: WeakValueDictionary[tuple[object, str, str], asyncio.Lock] = WeakValueDictionary()


async def deliver(
    store: Store, session_id: str, receivers: Sequence[Receiver | None], journals: RecentJournals | None = None
) -> bool:
    """Give each receiver what it has not had yet. False if something is still owed, and is to be tried again.

    A function's deliveries are recorded under its position, so None keeps the place of one that is absent.
    """
    named = {_name(each, position): each for position, each in enumerate(receivers) if each is not None}
    kept, lock = journals or RecentJournals(), asyncio.Lock()

    @asynccontextmanager
    async def journal() -> AsyncIterator[Journal]:
        """It is given back while a receiver is called, since a run that finds it taken has to fold another."""
        async with lock:
            with kept.borrowed(store, session_id) as root:
                yield root

    return all(await asyncio.gather(*(_deliver_to(store, session_id, journal, *entry) for entry in named.items())))


def _name(receiver: Receiver, position: int) -> str:
    return f"webhook {digest(receiver.url)[:16]}" if isinstance(receiver, Webhook) else f"function {position}"


async def _deliver_to(store: Store, session_id: str, journal: _Borrow, name: str, receiver: Receiver) -> bool:
    delivered_all = True
    async with _delivering.setdefault((asyncio.get_running_loop(), store.locate(session_id), name), asyncio.Lock()):
        try:
            owed, read_at = await _owed(journal, name), time.monotonic()
            for key, notification in list(owed.items()):
                if time.monotonic() - read_at > _FRESH_SECONDS:
                    owed, read_at = await _owed(journal, name), time.monotonic()
                if key not in owed:
                    continue  # It was decided, or its session deleted, while the receiver was slow.
                try:
                    await called(receiver, notification, timeout=RECEIVER_SECONDS)
                except Exception as error:
                    log.warning("A notification of session %s was not delivered: %s", session_id, describe(error))
                    delivered_all = False  # The others are still tried: the receiver may refuse only this one.
                else:
                    await inbox.post(store, session_id, ev.Notified(notification.id, name))
                    async with journal() as root:
                        await deliver_mail(root)
        except OutlastError as error:
            log.warning("The notifications of session %s have to wait: %s", session_id, error)
            return False
    return delivered_all


async def _owed(journal: _Borrow, name: str) -> dict[str, Notification]:
    """By id. The inbox is read first, since an item moves from there to the journal."""
    async with journal() as root:
        mail = [codec.decode_mail(item, root.id) for item in await root.store.inbox(root.id)]
        view, on_their_way = await load_tree(root), {m.delivery for m in mail if isinstance(m, ev.Notified)}

        def is_delivered(id: str) -> bool:
            return (key := ev.Notified(id, name).delivery) in on_their_way or key in root.state.shared.notified

        return {each.id: each for each in notifications.owed(view.state, is_delivered)}


async def give_up(store: Store, session_id: str, reason: str) -> None:
    """Record that a runner has stopped trying to resume this session's turn. `deliver` then reports that."""
    root = Journal(store, session_id)
    await root.refresh()
    turn, earlier = notifications.work_in_hand(root.state), root.state.shared.gave_up
    if turn and not root.state.end and not (earlier and earlier.turn == turn):
        await inbox.post(store, session_id, ev.GaveUp(turn, clip(reason, 1_000)))
        await deliver_mail(root)


def asks_a_person(event: ev.Event) -> bool:
    if isinstance(event, ev.CallWaiting):
        return event.kind in FOR_A_PERSON
    return isinstance(event, ev.Proposed) and event.kind == "question"


@asynccontextmanager
async def around_run(
    store: Store, session_id: str, receiver: Receiver, journals: RecentJournals
) -> AsyncIterator[Listener]:
    """Deliver what a run leaves pending. The listener also reports a wait that begins while other calls go on."""
    loop, timer = asyncio.get_running_loop(), None

    def start() -> asyncio.Future[bool]:
        nonlocal timer
        timer = None
        return in_background(deliver(store, session_id, [receiver], journals))

    def listen(event: ev.Event) -> None:
        nonlocal timer
        if timer is None and asks_a_person(event):
            timer = loop.call_later(MID_RUN_SECONDS, start)

    async def finish() -> None:
        with suppress(OutlastError):
            if (summary := await store.summary(session_id)) and summary.undecided:
                await asyncio.wait([start()], timeout=PATIENCE_SECONDS)

    try:
        try:
            yield listen
        finally:
            if timer:
                timer.cancel()
    except Exception:
        await finish()
        raise
    await finish()
