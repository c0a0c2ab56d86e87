"""The folded journals of an agent's most recent sessions, so that the next turn of a chat reads only what is new."""

from outlast.journal import Store
from outlast.runtime.sessions.journal import Journal

_MOST = 128
_MOST_BYTES = 64 * 2**20
"""Of their journals together. A state is never much larger than its journal, and compaction makes it far smaller."""


class RecentJournals:
    """Only a cache: each use checks its journal against the store. Single dictionary operations need no lock."""

    def __init__(self) -> None:
        self._idle: dict[str, Journal] = {}

    def take(self, store: Store, session_id: str) -> Journal:
        """The caller has it to itself until it gives it back."""
        journal = self._idle.pop(store.locate(session_id), None)
        return journal if journal and journal.store is store else Journal(store, session_id)

    def give_back(self, journal: Journal) -> None:
        self._idle[journal.store.locate(journal.id)] = journal
        kept = list(self._idle.items())
        size = sum([each.size for _, each in kept])
        for number, (place, oldest) in enumerate(kept[:-1]):
            if len(kept) - number <= _MOST and size <= _MOST_BYTES:
                break
            self._idle.pop(place, None)
            size -= oldest.size
