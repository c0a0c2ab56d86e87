"""Bringing a database up to date with the numbered files in `migrations`."""

import asyncio
from functools import cache
from importlib.resources import files
from typing import Any

import psycopg

from outlast.errors import StoreError

# Waiting for less than the server's `deadlock_timeout` means that the migration gives way, and never a writer.
_LOCK_TABLES = """
    set local lock_timeout = '100ms';
    lock outlast.trees, outlast.sessions, outlast.chunks, outlast.outbox, outlast.inbox, outlast.holders;
    set local lock_timeout = 0
"""
_LOCK_TRIES, _LOCK_PAUSE = 120, 0.4
# A role that an administrator gave rights on the tables must not lose the store to a table that is new.
_SHARE_NEW_TABLES = """do $$
declare
    statement text;
begin
    for statement in
        select format('grant %s on %s to %s', privilege_type, added.oid::regclass,
            case grantee when 0 then 'public' else grantee::regrole::text end)
        from pg_class as sessions, aclexplode(sessions.relacl), pg_class as added
        where sessions.oid = 'outlast.sessions'::regclass and added.relnamespace = sessions.relnamespace
            and added.relkind in ('r', 'v') and added.oid <> all (current_setting('outlast.tables')::oid[])
    loop
        execute statement;
    end loop;
end $$"""
_NOTE_TABLES = """select set_config(
    'outlast.tables', array(select oid from pg_class where relnamespace = 'outlast'::regnamespace)::text, true
)"""

Connection = psycopg.AsyncConnection[tuple[Any, ...]]


@cache
def migrations() -> list[str]:
    """The scripts in order, so that migration 1 comes first."""
    folder = files(__package__).joinpath("migrations")
    return [file.read_text() for file in sorted(folder.iterdir(), key=lambda file: file.name)]


async def migrate(connection: Connection, name: str) -> None:
    """Apply the missing migrations, all or none. Of processes that start at once, one does, and the others wait."""
    if await _applied(connection, name) >= len(migrations()):
        return
    for _ in range(_LOCK_TRIES):
        try:
            async with connection.transaction():
                await connection.execute("select pg_advisory_xact_lock(hashtext('outlast schema'), 0)")
                return await _apply(connection, await _applied(connection, name))
        except psycopg.errors.LockNotAvailable:
            await asyncio.sleep(_LOCK_PAUSE)
    raise StoreError(f"Cannot migrate {name}: a long transaction, such as a backup, holds its tables. Try again.")


async def _value(connection: Connection, query: str) -> Any:
    return (await (await connection.execute(query)).fetchall())[0][0]


async def _has_table(connection: Connection, name: str) -> bool:
    """`to_regclass` may answer from a cache, and miss what another process made while this one waited for its lock."""
    query = "select from pg_tables where schemaname = 'outlast' and tablename = %s"
    return bool((await connection.execute(query, [name])).rowcount)


async def _applied(connection: Connection, name: str) -> int:
    if not await _has_table(connection, "version"):
        return 0
    if (version := await _value(connection, "select number from outlast.version")) > (known := len(migrations())):
        raise StoreError(f"{name} has schema version {version}, and this Outlast knows only {known}. Upgrade it.")
    if not await _has_table(connection, "migrations"):
        return 1  # The first release made migration 1, and kept no record.
    return int(await _value(connection, "select max(number) from outlast.migrations"))


async def _apply(connection: Connection, applied: int) -> None:
    if applied >= len(migrations()):
        return
    if applied:
        await connection.execute(_LOCK_TABLES)
    # An administrator may have made the schema, empty, for a role that cannot.
    elif not await _value(connection, "select exists (select from pg_namespace where nspname = 'outlast')"):
        await connection.execute("create schema outlast")
    await connection.execute("set local statement_timeout = 0")
    await connection.execute(_NOTE_TABLES)
    await connection.execute(
        "create table if not exists outlast.migrations (number integer primary key, applied timestamptz default now())"
    )
    for number, script in enumerate(migrations()[applied:], applied + 1):
        await connection.execute(script.encode())
        await connection.execute("insert into outlast.migrations values (%s)", [number])
    await connection.execute("update outlast.version set number = %s", [len(migrations())])  # Older releases refuse.
    await connection.execute(_SHARE_NEW_TABLES)
