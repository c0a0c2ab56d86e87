"""The file store's `Log`. It tells the ledger of the lines that no claim has announced."""

from collections.abc import Awaitable
from contextlib import suppress
from typing import TypeVar

from outlast.errors import StoreError
from outlast.journal.folder_index import FolderIndex
from outlast.journal.folder_looks import FolderLook
from outlast.journal.ledger.tables import is_urgent
from outlast.journal.linefile import LineFile
from outlast.journal.summary import last_line, read_closing

T = TypeVar("T")


class FolderLog:
    """`claims` has, for each call that has claimed and not yet started, a look at the database that has its claim."""

    def __init__(
        self, claims: dict[bytes, FolderLook], index: FolderIndex, session_id: str, file: LineFile, size: int
    ) -> None:
        self._claims, self._index, self._session_id, self._file, self._size = claims, index, session_id, file, size
        self._last_lines: bytes | None = None

    async def append(self, lines: bytes) -> None:
        self._size, self._last_lines = self._size + len(lines), b""
        if is_urgent(lines):
            await self._or_fail(self._index.urge([self._session_id], self._size))
        await self._file.append(lines)
        self._last_lines = lines
        if (claims := self._claims) and b'"call_started"' in lines:
            looks, version = (
                [claims.pop(call) for call in list(claims) if call in lines],
                self._index.database.version(),
            )
            tokens = {look.token for look in looks if look.version != version}
            if tokens and tokens != {await self._or_fail(self._index.token())}:
                raise self._file.fail("the ledger was rebuilt between a call's claim and its start")

    async def _or_fail(self, work: Awaitable[T]) -> T:
        try:
            return await work
        except (OSError, StoreError) as error:
            raise self._file.fail(str(error).removesuffix(".")) from error

    async def close(self) -> None:
        await self._file.close()
        lines, self._last_lines = self._last_lines, None
        if lines is not None and not read_closing(last_line(lines)):  # Its process lives, so no death will show this.
            with suppress(OSError, StoreError):
                await self._index.urge([self._session_id], self._size)
