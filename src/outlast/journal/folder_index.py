"""The file store's index. It lives in the memory of the process that asks, so writers do nothing to keep it."""

import os
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from outlast.journal.disk import DirectoryWatch, Disk
from outlast.journal.folder_summaries import read_root, read_roots
from outlast.journal.listing import Listing

T = TypeVar("T")
_RECHECK_SECONDS = 0.5


class FolderIndex:
    """Lists the folder once, and from then on reads only the sessions whose files the system says have changed.

    Where the system cannot say, or has lost track, the folder is listed again.
    """

    def __init__(self, disk: Disk, folder: str) -> None:
        self._disk, self._folder = disk, folder
        self._reset()

    def __reduce__(self) -> tuple[type["FolderIndex"], tuple[Disk, str]]:
        """A `FileStore` may be pickled, as `multiprocessing` does. Its copy builds an index of its own."""
        return FolderIndex, (self._disk, self._folder)

    def _reset(self) -> None:
        self._pid, self._lock = os.getpid(), threading.Lock()
        self._listing = Listing()
        self._watch: DirectoryWatch | None = None
        self._unreadable: set[str] = set()
        self._recheck_at = 0.0

    def ask(self, question: Callable[[Listing], T]) -> T:
        """Bring the listing up to date and answer from it. This blocks."""
        if self._pid != os.getpid():  # A forked child would take notices that are meant for its parent.
            self._reset()
        with self._lock:
            # If reading fails, the notices that were taken are gone. With no watch, the next call starts afresh.
            watch, self._watch = self._watch, None
            if (names := watch.changed() if watch else None) is None:
                watch = self._disk.watch(self._folder)  # Before the listing, so that no change falls in between.
                summaries = list(read_roots(self._disk, self._folder))
                self._listing = Listing(summaries)
                self._unreadable = {summary.id for summary in summaries if summary.state == "damaged"}
            else:
                changed = {name[:-6] for name in names if name.endswith((".jsonl", ".inbox"))}
                for session_id in changed | self._to_recheck():
                    self._listing.put(session_id, summary := read_root(self._disk, self._folder, session_id))
                    self._unreadable.discard(session_id)
                    if summary and summary.state == "damaged":
                        self._unreadable.add(session_id)
            self._watch = watch
            return question(self._listing)

    def _to_recheck(self) -> set[str]:
        """No notice tells that a dead writer's lock has gone, or that an error in reading a file has passed."""
        if time.monotonic() < self._recheck_at:
            return set()
        self._recheck_at = time.monotonic() + _RECHECK_SECONDS
        return self._unreadable.union(self._listing.running())
