"""Telling a dead process from one that has only lost its connection."""

import os
from contextlib import suppress
from functools import cache
from pathlib import Path

import psycopg

from outlast.journal.postgres.pool import Cursor, value
from outlast.journal.store import ProcessState

_MARK_DEAD = """
    update outlast.processes set dead = true
    where holder = any ($1::bigint[]) and holder not in (select holder from outlast.locked_holders)
"""
SILENT = """
    select holder from outlast.processes where not dead and holder in (select holder from outlast.holders) and (
        holder = any ($1::text::bigint[]) or seen < now() - interval '3 seconds'
        or pg_backend_pid() = $2::bigint and holder not in (select holder from outlast.locked_holders)
    )
"""
"""The processes that keep their trees, but may be dead. A missing lock shows nothing to one who is behind a pooler."""
_STATE = f"""select case
    when $3::bigint in ({SILENT}) then 'silent'
    when $3 in (select holder from outlast.holders) then 'alive'
    when (select dead from outlast.processes where holder = $3) then 'ended'
    else 'lost'
end"""


@cache
def machine() -> str | None:
    """A name for all the processes that share our process ids. Only Linux gives one that is safe."""
    try:
        if os.readlink("/proc/self") == str(os.getpid()):  # Otherwise /proc shows another namespace.
            return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        pass
    return None


os.register_at_fork(after_in_child=machine.cache_clear)


def has_ended(pid: int) -> bool:
    if os.access(f"/proc/{pid}/exe", os.F_OK):  # One system call, for a living process of this user.
        return False
    try:
        os.kill(pid, 0)  # Signal 0 only asks whether the process exists.
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0] == b"Z"
    except OSError as error:
        return isinstance(error, ProcessLookupError)


def silent_parameters(cursor: Cursor, ended: list[int]) -> tuple[object, ...]:
    """For `SILENT`. The server takes a moment to drop the locks of the holders that have `ended`."""
    return f"{{{','.join(map(str, ended))}}}", cursor.connection.info.backend_pid


async def mark_dead(cursor: Cursor) -> list[int]:
    """Record which processes of this machine have ended, which spares them the grace. Returns their holders."""
    await cursor.execute("select holder, pid from outlast.processes where machine = $1 and not dead", [machine()])
    if ended := [holder for holder, pid in await cursor.fetchall() if has_ended(pid)]:
        # One who may only read sees these processes as alive until their grace is over.
        with suppress(psycopg.errors.InsufficientPrivilege, psycopg.errors.ReadOnlySqlTransaction):
            await cursor.execute(_MARK_DEAD, [ended])
    return ended


async def state(cursor: Cursor, holder: int) -> ProcessState:
    found: ProcessState = await value(cursor, _STATE, *silent_parameters(cursor, await mark_dead(cursor)), holder)
    return found
