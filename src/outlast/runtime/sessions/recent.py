"""The folded journals of an agent's most recent sessions, so that the next turn of a chat reads only what is new."""

from collections.abc import Iterator
from contextlib import contextmanager
from operator import attrgetter

from outlast.journal import Store
from outlast.runtime.sessions.journal import Journal

_MOST = 128
_MOST_BYTES = 64 * 2**20
"""Of their journals together. A state is never much larger than its journal, and compaction makes it far smaller."""
_CHILD_BYTES = 16 * 2**10
"""What a folded sub-agent takes, however short its journal."""
_size = attrgetter("size")


class RecentJournals:
    """Only a cache: each use checks its journal against the store. Single dictionary operations need no lock."""

    def __init__(self) -> None:
        self._idle: dict[str, Journal] = {}
        self._sizes: dict[str, int] = {}
        """Oldest first. Each is added after its journal and removed before it, so that no journal stays uncounted."""

    @contextmanager
    def borrowed(self, store: Store, session_id: str) -> Iterator[Journal]:
        journal = self.take(store, session_id)
        try:
            yield journal
        finally:
            self.give_back(journal)

    def take(self, store: Store, session_id: str) -> Journal:
        """The caller has it to itself until it gives it back."""
        journal = self._remove(store.locate(session_id))
        return journal if journal and journal.store is store else Journal(store, session_id)

    def give_back(self, journal: Journal) -> None:
        if not journal.is_reusable:
            return
        place = journal.store.locate(journal.id)
        children = _CHILD_BYTES * len(journal.children) + sum(map(_size, journal.children.values()))
        self._idle[place], self._sizes[place] = journal, journal.size + children
        for oldest in list(self._sizes)[:-1]:
            if len(self._sizes) <= _MOST and sum(self._sizes.values()) <= _MOST_BYTES:
                break
            self._remove(oldest)

    def _remove(self, place: str) -> Journal | None:
        self._sizes.pop(place, None)
        return self._idle.pop(place, None)
