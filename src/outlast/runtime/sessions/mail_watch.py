"""Noticing mail and deadlines while a run is busy with a tool or a model."""

import asyncio

from outlast.runtime.sessions.tree import TreeWriter

MAIL_SECONDS = 0.2


class MailWatch:
    """An async context manager. It looks a few times a second."""

    def __init__(self, tree: TreeWriter) -> None:
        self._tree = tree
        self._reader: asyncio.Task[None] | None = None

    async def __aenter__(self) -> None:
        self._look_later()

    async def __aexit__(self, *_: object) -> None:
        self._timer.cancel()
        if self._reader:
            await self._reader

    def _look_later(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(MAIL_SECONDS, self._look)

    def _look(self) -> None:
        self._look_later()
        if (not self._reader or self._reader.done()) and self._tree.writer.has_mail():
            self._reader = asyncio.create_task(self._read())
        self._tree.notify_if_due()

    async def _read(self) -> None:
        try:
            await self._tree.read_mail()
        except Exception as error:
            self._tree.fail(error)
