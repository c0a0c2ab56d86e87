"""Linux's notices of which files in a folder have changed."""

import weakref

from inotify_simple import INotify, flags  # type: ignore[import-untyped]

_CHANGES = flags.MODIFY | flags.CLOSE_WRITE | flags.CREATE | flags.DELETE | flags.MOVED_FROM | flags.MOVED_TO
_OF_THE_FOLDER = flags.DELETE_SELF | flags.MOVE_SELF


class FolderWatch:
    """The kernel queues a notice during each change, so no thread is needed, and no finished change is missed."""

    def __init__(self, folder: str) -> None:
        self._notices = INotify()
        weakref.finalize(self, self._notices.close)
        self._notices.add_watch(folder, _CHANGES | _OF_THE_FOLDER)

    def changed(self) -> set[str] | None:
        """The names that changed since the last call. None if the queue overflowed or the folder itself went away."""
        names = {notice.name for notice in self._notices.read(timeout=0)}
        return None if "" in names else names
