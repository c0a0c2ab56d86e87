"""A disk that lets a test act just after a write."""

import asyncio

from outlast.journal.disk import Disk


class CancellingDisk(Disk):
    """Cancels the task in `tasks` once a journal in `folder` holds `mark`."""

    def __init__(self, folder, mark, tasks):
        self._folder, self._mark, self._tasks = folder, mark, tasks

    async def offload(self, function, *args, **_):
        value = function(*args)
        if self._tasks and any(self._mark in path.read_bytes() for path in self._folder.glob("*.jsonl")):
            self._tasks.pop().cancel()
            await asyncio.sleep(0)
        return value
