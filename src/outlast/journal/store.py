"""What the runtime asks of a store: durable lines of bytes, one writer for each tree, and an inbox."""

from collections.abc import AsyncIterable, Collection
from typing import Protocol, runtime_checkable

from outlast.journal.summary import SessionState, Summary


class Log(Protocol):
    """One journal, open for writing. Its owner makes one call at a time, and never cancels one."""

    async def append(self, lines: bytes) -> None:
        """Add whole lines, and return once they are durable. After a `JournalWriteError`, every append fails."""

    async def close(self) -> None: ...


class Writer(Protocol):
    """The right to write a root session and all its children.

    It may have a true attribute `predecessor_may_be_alive`. An earlier writer then lost the tree without being known
    to have died, so the calls that it left unfinished may still take effect.
    """

    async def open(self, session_id: str, size: int) -> Log:
        """Open a journal of this tree, or make it. `size` is how much `read` gave.

        Those bytes are made durable, and an unfinished line after them is cut off.
        """

    def has_mail(self) -> bool:
        """Whether the inbox may hold anything. Called at every step and five times a second, so it must be cheap.

        It must be true for an item that was posted before the last append began, and soon after for any other.
        It also turns true once the writer is displaced, and `clear_mail` then raises `WriterDisplaced`.
        """

    async def clear_mail(self, items: Collection[bytes]) -> None:
        """Remove these items, the oldest in the inbox, which the journal now holds. A crash may undo it."""

    async def release(self) -> None:
        """Give up the right to write. It raises nothing, also after a failed append."""


@runtime_checkable
class Store(Protocol):
    """Journals by session id. It may be used from any thread and event loop. Faults raise `StoreError`."""

    def locate(self, session_id: str) -> str:
        """Where a journal is, for messages to the user. It holds no password."""

    async def read(self, session_id: str, offset: int = 0) -> bytes:
        """Some of the whole lines from a byte offset on: nothing only at the end, or if there is no journal."""

    async def wait(self, session_id: str, size: int) -> None:
        """Return when the journal may have grown past `size`. Returning early is allowed."""

    async def create(self, session_id: str, lines: AsyncIterable[bytes], replacing: int = 0) -> None:
        """Make a whole journal, durably, or none of it. Raise `SessionExists` if the id is taken.

        It may take the place of one that has no more than `replacing` bytes, as when a moved session comes back.
        """

    async def acquire(self, root_id: str, takeover: int | None = None) -> Writer:
        """Become the one writer of a tree, or raise `SessionBusy` at once.

        A store that can fence lets a `takeover` token displace a live writer, whose next append then raises
        `WriterDisplaced`, and refuses a token lower than one that it has seen. Other stores ignore the token.
        """

    async def post(self, root_id: str, item: bytes, claim: str | None = None) -> bytes | None:
        """Add one line, without its line feed, to the inbox, durably.

        If an item there already has this `claim`, add nothing and return that item. A store that can delete raises
        `SessionEnded` for a deleted session.
        """

    async def inbox(self, root_id: str) -> list[bytes]:
        """The items, oldest first. A later call never shows a new item ahead of these."""

    async def summary(self, session_id: str) -> Summary | None:
        """How one session stands, without reading its journal whole."""

    async def summaries(
        self,
        *,
        states: Collection[SessionState] = (),
        unsettled: bool = False,
        after: str = "",
        limit: int | None = None,
    ) -> list[Summary]:
        """The root sessions, in order of id: those past `after` that are in any of `states`, if given.

        With `unsettled`, only those that are not `Summary.settled`.
        """
