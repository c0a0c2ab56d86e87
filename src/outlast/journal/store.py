"""What the runtime asks of a store. `outlast.testing.stores.StoreContract` tests all of it."""

from collections.abc import AsyncIterable, Collection
from typing import Literal, Protocol, runtime_checkable

from outlast.core.ledger.claims import Claim, EndedHold, Refusal
from outlast.events import EffectState
from outlast.journal.effect_query import EffectQuery, Listed
from outlast.journal.query import Page, SessionQuery
from outlast.journal.summary import Summary

ProcessState = Literal["alive", "silent", "ended", "lost"]
"""`alive`: the process shows that it lives. `silent`: it has stopped doing so, but keeps its work for a grace period.
`ended`: it is known to be dead. `lost`: its grace is over, but what it started may still take effect."""
KEEPS_ITS_WORK: tuple[ProcessState, ...] = ("alive", "silent")


class Log(Protocol):
    """One journal, open for writing. Its owner makes one call at a time, and never cancels one."""

    async def append(self, lines: bytes) -> None:
        """Add whole lines, and return once they are durable. After a `JournalWriteError`, every append fails."""

    async def close(self) -> None: ...


class Writer(Protocol):
    """The right to write a root session and all its children."""

    def found_unchanged(self, size: int, last_line: bytes) -> bool:
        """Whether the root's journal has this size and ends so, which saves a `read`. It is always right to say False.

        Ask before `open`.
        """

    async def open(self, session_id: str, size: int) -> Log:
        """Open a journal of this tree, or make it. `size` is how much `read` gave.

        Those bytes are made durable, and an unfinished line after them is cut off.
        """

    def has_mail(self) -> bool:
        """Whether the inbox may hold anything. Called at every step and five times a second, so it must be cheap.

        It must be true for an item that was posted before the last append began, and soon after for any other.
        It also turns true once the writer is displaced, and `clear_mail` then raises `WriterDisplaced`.
        After `release`, it must be true for an item whose sender went on to find this writer in its way.
        """

    async def clear_mail(self, items: Collection[bytes]) -> None:
        """Remove these items, the oldest in the inbox, which the journal now holds. A crash may undo it."""

    def expect_release(self) -> None:
        """The root's next append that ends with a closing line will be the writer's last, so it may release as well.

        `release` is called all the same, so it is always right to do nothing.
        """

    async def release(self) -> None:
        """Give up the right to write. It raises nothing, also after a failed append."""


@runtime_checkable
class Store(Protocol):
    """Journals by session id. It may be used from any thread and event loop. Faults raise `StoreError`."""

    def locate(self, session_id: str) -> str:
        """Where a journal is, for messages to the user. It holds no password."""

    async def read(self, session_id: str, offset: int = 0) -> bytes:
        """Some of the whole lines from a byte offset on: nothing only at the end, or if there is no journal.

        From an offset inside a line, it begins with the rest of that line.
        """

    async def read_line(self, session_id: str, offset: int) -> bytes:
        """The first line of what `read` would give, with its line feed."""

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

    # The inbox

    async def post(self, root_id: str, item: bytes, claim: str | None = None) -> bytes | None:
        """Add one line, without its line feed, to the inbox, durably.

        If an item there already has this `claim`, add nothing and return that item. Raises `SessionEnded` for a
        deleted session.
        """

    async def inbox(self, root_id: str) -> list[bytes]:
        """The items, oldest first. A later call never shows a new item ahead of these."""

    # Lists

    async def summary(self, session_id: str) -> Summary | None:
        """How one session stands, without reading its journal whole."""

    async def sessions(self, query: SessionQuery) -> Page:
        """The roots that fit the query, with every write that was finished before this call.

        A runner asks four times a second, so the cost must follow the size of the answer and not that of the store.
        """

    # The ledger. Its answers reflect every append that finished before the call, provided that each start was claimed
    # or came with `create`. They also reflect the death of a process, which may take a moment to be noticed.

    async def claim(self, claim: Claim) -> Refusal | None:
        """Judge an attempt, and record it if it is granted and `is_recorded`, as one step for all processes.

        None grants it. Every attempt asks, so it must be nearly free for one with no identity and no bounds. A claim
        that is recorded needs the tree's writer, from this same object, and otherwise raises `WriterDisplaced`.
        """

    async def void_claim(self, claim: Claim) -> None:
        """Take back a granted claim whose attempt will not start. An earlier attempt counts as it did before."""

    async def effect_state(self, id: str) -> EffectState | None:
        """None if there is no such effect. One that has only been claimed is `running`."""

    async def ended_holds(self) -> list[EndedHold]:
        """A runner asks a few times a second, so a hold whose effect is at rest must cost nothing."""

    async def effects(self, query: EffectQuery) -> list[Listed]:
        """Up to `limit` effects that have started, newest first, without those of a deleted or moved session.

        Some may not fit `words`, `by` or `state`: the caller has their text, and judges those again.
        """

    async def roots_with_context(self, words: str, limit: int) -> list[str]:
        """Up to `limit` roots whose present context has all these whole words, in any letter case. It may scan."""

    # Processes

    async def process_id(self) -> str:
        """An id that is `alive` until this process ends. It is fit to store in a journal.

        It is asked for at every call, so only the first time may do real work. A forked child gets another id.
        """

    async def process_state(self, process_id: str) -> ProcessState:
        """An id that another kind of store gave out is `lost`."""

    # Snapshots: one cached value beside each journal

    async def save_snapshot(self, root_id: str, session_id: str, snapshot: bytes) -> None:
        """Replace the snapshot of a session in this root's tree. It needs no writer, and a crash may undo it.

        It does nothing for a deleted root, or for more than 256 MiB.
        """

    async def load_snapshot(self, root_id: str, session_id: str) -> bytes | None:
        """Exactly what some earlier `save_snapshot` gave, not always the latest. None if there is none intact."""

    # Blobs: bytes outside the journal. Each belongs to one root, serves its whole tree, and is deleted with it.

    async def put_blob(self, root_id: str, blob: bytes) -> str:
        """Store the bytes durably, and return their name, which is their SHA-256 in hex.

        Call it before writing the line or mail that names the blob. It needs no writer, the root need not exist yet,
        and a repeat is harmless. Raises `SessionEnded` for a deleted root, and `UsageError` past 256 MiB.
        """

    async def get_blob(self, root_id: str, name: str) -> bytes | None:
        """None if this root has no such blob. Raises `BlobDamaged` if its bytes no longer match its name."""

    async def blob_names(self, root_id: str) -> list[str]:
        """The names of all this root's blobs, sorted."""

    # Deletion

    async def delete(self, root_id: str, size: int | None = None) -> None:
        """Remove a root's journal, its children's, and its mail, blobs and snapshots, and leave a tombstone.

        The tombstone is a journal that holds only the id, the agent's name, `created_by`, the time, and a `retained`
        line for each effect that a hold or a cap still needs. It reads as an ended session with the detail "deleted",
        and is listed as `deleted`. `Store.post` raises `SessionEnded` for it.

        This takes the tree's lock itself, so release it first. The store does not judge whether a turn or a doubt is
        open: give as `size` the bytes of the root's journal on which you judged that. Raises `SessionBusy` if the
        journal has changed since, or has unread mail or a writer. Without a `size`, only a writer counts. Raises
        `SessionNotFound` if there is none, and `UsageError` for a child or a newer format. Deleting a tombstone again
        succeeds.

        A crash leaves either the whole session or its tombstone, perhaps with files that `finish_deletions` removes.
        """

    async def finish_deletions(self) -> None:
        """Remove what an interrupted `delete` or `create` left, and what tombstones no longer need to retain.

        It is cheap: a runner and a prune call it first.
        """
