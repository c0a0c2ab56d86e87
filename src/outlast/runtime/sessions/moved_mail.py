"""Which of the mail that reaches a moved session goes with it.

A move closes the journal, then adds a seal to the inbox, and takes along the items ahead of the seal. The seal stays.
So the order of the inbox tells each sender at once whether its item counts, even if the move is then killed.
"""

from itertools import takewhile

from outlast.errors import SessionEnded
from outlast.journal import Store

# As mail it is a suspend of no turn, which does nothing. Stored seals are found by these very bytes.
_SEAL = b'{"type":"suspend","turn":0,"grace":0,"item":"seal"}'


async def seal_inbox(store: Store, root_id: str) -> list[bytes]:
    """Returns the items that go with the session, which are the same on every later call."""
    await store.post(root_id, _SEAL, "seal")
    return list(takewhile(_SEAL.__ne__, await store.inbox(root_id)))


async def check_in_time(store: Store, root_id: str, item: bytes) -> None:
    """Raise `SessionEnded` if an item that has been posted came too late to go with its session."""
    items = await store.inbox(root_id)
    if _SEAL in items and item in items[items.index(_SEAL) :]:
        summary = await store.summary(root_id)
        raise SessionEnded(f"Session {root_id} was moved to {summary and summary.detail}, and takes nothing more.")
