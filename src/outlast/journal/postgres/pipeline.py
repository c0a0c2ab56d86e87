"""Statements sent together in libpq's pipeline mode, which makes them one round trip and one transaction.

psycopg's cursors take several times the CPU for each statement, and its pipelines more.
"""

import asyncio
from collections.abc import Sequence
from weakref import WeakKeyDictionary

from psycopg import adapt, errors
from psycopg.abc import Transformer
from psycopg.pq import ConnStatus, ExecStatus, Format
from psycopg.pq.abc import PGconn, PGresult

from outlast.journal.postgres.pool import Cursor, Row

_BINARY, _TEXT = Format.BINARY, Format.TEXT  # An enum is slow to look into, and an append has 12 parameters.
_prepared: WeakKeyDictionary[Cursor, tuple[dict[str, bytes], Transformer]] = WeakKeyDictionary()
"""For each connection, the names of its prepared statements, and what decodes its rows."""


class Statement:
    """The server infers the parameters' types. A `str` must be for `text`, and `bytes` for `bytea`."""

    __slots__ = ("formats", "query", "values")

    def __init__(self, query: str, *parameters: object) -> None:
        self.query = query
        self.values = [each if each is None or isinstance(each, bytes) else str(each).encode() for each in parameters]
        self.formats = [_BINARY if isinstance(each, (bytes, str)) else _TEXT for each in parameters]


async def execute(statements: Sequence[Statement], cursor: Cursor) -> list[list[Row]]:
    """The rows of each, once all are committed. If one fails, none has any effect."""
    connection, pgconn = cursor.connection, cursor.connection.pgconn
    names, decoder = _prepared.get(cursor) or _prepared.setdefault(cursor, ({}, adapt.Transformer(connection)))
    if connection.prepare_threshold is not None:
        for query in {statement.query for statement in statements}.difference(names):
            pgconn.enter_pipeline_mode()
            pgconn.send_prepare(name := b"outlast_%d" % len(names), query.encode())
            await _results(pgconn)
            names[query] = name
    pgconn.enter_pipeline_mode()
    for each in statements:
        if each.query in names:
            pgconn.send_query_prepared(names[each.query], each.values, each.formats, Format.BINARY)
        else:
            pgconn.send_query_params(each.query.encode(), each.values, None, each.formats, Format.BINARY)
    rows = []
    for result in await _results(pgconn):
        decoder.set_pgresult(result)
        rows.append(decoder.load_rows(0, result.ntuples, tuple))
    decoder.set_pgresult(None)
    return rows


async def _results(pgconn: PGconn) -> list[PGresult]:
    """End the pipeline, and wait for its commit."""
    results: list[PGresult] = []
    try:
        pgconn.pipeline_sync()
        while not results or results[-1].status != ExecStatus.PIPELINE_SYNC:
            if pgconn.status != ConnStatus.OK:
                raise errors.OperationalError("the connection was lost")
            if pgconn.is_busy():
                await _ready(pgconn.socket, or_writable=bool(pgconn.flush()))
                pgconn.consume_input()
            elif (result := pgconn.get_result()) is not None:
                results.append(result)
        pgconn.exit_pipeline_mode()
    except BaseException:
        pgconn.finish()
        raise
    for result in results:
        if result.status == ExecStatus.FATAL_ERROR:
            raise errors.error_from_result(result)
    return results[:-1]


async def _ready(socket: int, or_writable: bool) -> None:
    loop = asyncio.get_running_loop()
    ready = loop.create_future()

    def stop_watching() -> None:
        loop.remove_reader(socket)
        if or_writable:
            loop.remove_writer(socket)

    def wake() -> None:
        stop_watching()  # Now, or the loop would find the socket ready once more before the task runs.
        if not ready.done():
            ready.set_result(None)

    loop.add_reader(socket, wake)
    if or_writable:
        loop.add_writer(socket, wake)
    try:
        await ready
    except BaseException:
        stop_watching()
        raise
