"""The blobs of one folded journal: those to store before its next lines, and those that its state still needs."""

from typing import Any, TypeVar

from outlast.core.state.session import State
from outlast.core.state.snapshot import pack
from outlast.errors import JournalWriteError, StoreError
from outlast.journal import Store, attachments
from outlast.messages import Attachment, as_reference

T = TypeVar("T")


class JournalBlobs:
    def __init__(self, store: Store) -> None:
        self._store = store
        self.has_references = False
        """Whether the state may hold attachments whose bytes have not been loaded."""
        self.unstored: dict[str, bytes] = {}
        self._stored: set[str] = set()

    @property
    def used(self) -> bool:
        return self.has_references or bool(self._stored)

    def set_apart(self, event: T) -> T:
        """The event for the journal's line. It is the same object if it has no attachment."""
        return attachments.set_apart(event, self.unstored)

    async def store_all(self, root_id: str) -> None:
        """Make durable what `set_apart` has taken out of lines."""
        while self.unstored:
            name, data = self.unstored.popitem()
            if name not in self._stored:
                try:
                    self._stored.add(await self._store.put_blob(root_id, data))
                except StoreError as error:
                    raise JournalWriteError(f"An attachment of session {root_id} was not stored. {error}") from error

    async def load_live(self, root_id: str, state: State) -> None:
        """Load the attachments that the state still holds. Those that compaction has dropped are never read."""
        if not self.has_references or state.end:
            return
        live: list[Attachment] = []
        pack(state, lambda struct: live.extend(attachments.within(struct)))  # Only to visit every object.
        self._stored |= await attachments.load(self._store, root_id, live)
        self.has_references = False

    def for_snapshot(self, struct: Any) -> Any:
        """A part of the state with references again. An attachment that its journal has inline stays so."""
        return attachments.replaced(struct, self._reference_if_stored) if self._stored else struct

    def _reference_if_stored(self, attachment: Attachment) -> Attachment:
        reference = as_reference(attachment)
        return reference if reference.blob and reference.blob.name in self._stored else attachment
