"""The PostgreSQL store's snapshots, blobs and single lines."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable
from contextlib import suppress

import psycopg

from outlast.core.ids import check_session_id
from outlast.errors import SessionEnded, StoreError
from outlast.journal import data
from outlast.journal.postgres.pool import Row, threads

# Each row of `chunks` holds whole lines, so the first that ends past the offset holds all of that line.
_LINE = r"""
    select substring(tail for position('\x0a'::bytea in tail)) from (
        select substring(lines from (length(lines) - (stop - $2) + 1)::integer) as tail from outlast.chunks
        where session_id = $1 and stop > $2::bigint order by stop limit 1
    ) as chunk
"""


class TreeData(ABC):
    """The part of `PostgresStore` that needs nothing but queries."""

    @abstractmethod
    async def _rows(self, query: str, *parameters: object) -> list[Row]: ...

    @abstractmethod
    def _grouped(self, query: str, id: str, /, *parameters: object) -> Awaitable[list[Row]]: ...

    async def _bytes(self, query: str, *parameters: object) -> bytes | None:
        rows = await self._rows(query, *parameters)
        return rows[0][0] if rows else None

    async def _add(self, query: str, root_id: str, *parameters: object) -> bytes | None:
        """Run a query that gives something to a root, which a tombstone refuses."""
        try:
            return await self._bytes(query, check_session_id(root_id), *parameters)
        except StoreError as error:
            if isinstance(error.__cause__, psycopg.errors.ObjectNotInPrerequisiteState):
                raise data.was_deleted(root_id) from None
            raise

    async def save_snapshot(self, root_id: str, session_id: str, snapshot: bytes) -> None:
        query = """
            insert into outlast.snapshots values ($1, $2, $3)
            on conflict (root_id, session_id) do update set data = excluded.data returning null
        """
        if len(snapshot) <= data.LARGEST_BYTES:
            with suppress(SessionEnded):
                await self._add(query, root_id, check_session_id(session_id), snapshot)

    async def load_snapshot(self, root_id: str, session_id: str) -> bytes | None:
        query = "select data from outlast.snapshots where root_id = $1 and session_id = $2"
        rows = await self._grouped(query, check_session_id(root_id), check_session_id(session_id))
        return rows[0][0] if rows else None

    async def put_blob(self, root_id: str, blob: bytes) -> str:
        name = await threads.run(data.name_blob, blob)
        query = "insert into outlast.blobs values ($1, $2, $3) on conflict do nothing returning null"
        await self._add(query, root_id, name, blob)
        return name

    async def get_blob(self, root_id: str, name: str) -> bytes | None:
        query = "select data from outlast.blobs where root_id = $1 and name = $2"
        blob = await self._bytes(query, check_session_id(root_id), name) if data.is_blob_name(name) else None
        return await threads.run(data.checked_blob, root_id, name, blob)

    async def blob_names(self, root_id: str) -> list[str]:
        query = "select name from outlast.blobs where root_id = $1 order by name"
        return [name for (name,) in await self._rows(query, check_session_id(root_id))]

    async def read_line(self, session_id: str, offset: int) -> bytes:
        return await self._bytes(_LINE, check_session_id(session_id), offset) or b""
