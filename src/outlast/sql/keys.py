"""The table of idempotency keys. Each function works inside its caller's transaction."""

import json
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from sqlalchemy import Connection, Row, inspect, text
from sqlalchemy.exc import DBAPIError

from outlast.errors import OutcomeUnknown, UsageError
from outlast.messages import text_of
from outlast.toolsets import results
from outlast.toolsets.context import ToolContext

DDL = """\
create table outlast_effects (
    key text primary key,
    session_id text not null,
    state text not null,
    result text,
    ruled_out text,
    updated double precision not null
)"""
_INSERT = text("""
    insert into outlast_effects (key, session_id, state, updated) values (:key, :session_id, :state, :now)
    on conflict (key) do nothing
""")
# An update, because that locks the row in both databases.
_LOCK = text("update outlast_effects set updated = :now where key = :key")
_READ = text("select state, result, ruled_out from outlast_effects where key = :key")
_START = text("update outlast_effects set state = 'started', session_id = :session_id where key = :key")
_FINISH = text("update outlast_effects set state = 'done', result = :result where key = :key and state = 'started'")
_RULE_OUT = text("update outlast_effects set ruled_out = :ruled_out where key = :key")
_OLD = text("select key, session_id, updated from outlast_effects where updated < :before")
_DELETE = text("delete from outlast_effects where key = :key and updated = :updated")
_PARTLY_COMMITTED = "The tool committed through the database driver, so a part of its work may be there."


class KeyRow(NamedTuple):
    state: Literal["not_run", "started", "done"]
    """Only the attempt's own transaction sees `started`, unless the tool has committed by itself."""
    result: str | None
    ruled_out: dict[str, int]
    """For each call under this key, the last attempt that must no longer run."""


def create_table(connection: Connection) -> None:
    """It looks first, since a role that may not create tables fails even at `create table if not exists`."""
    if not inspect(connection).has_table("outlast_effects"):
        try:
            connection.exec_driver_sql(DDL)
            connection.commit()
        except DBAPIError:
            connection.rollback()
            if not inspect(connection).has_table("outlast_effects"):  # Otherwise another process was quicker.
                raise
    connection.rollback()


def claim(connection: Connection, call: ToolContext) -> str | None:
    """Take the key for this attempt. Returns the result if an earlier attempt has committed."""
    if (row := _insert_or_lock(connection, call, "started")) is None:
        return None
    if call.attempt <= row.ruled_out.get(call.call_id, 0):
        raise OutcomeUnknown("This attempt came too late, and was not run. Another may have taken its place.")
    if row.state == "not_run":
        connection.execute(_START, {"key": call.idempotency_key, "session_id": call.root_id})
    return row.result


def finish(connection: Connection, call: ToolContext, result: str) -> bool:
    """False if the transaction that took the key is gone."""
    return connection.execute(_FINISH, {"key": call.idempotency_key, "result": result}).rowcount == 1


def result_or_rule_out(connection: Connection, call: ToolContext) -> str | None:
    """The committed result. If there is none, this attempt and earlier ones can never take the key afterwards."""
    row = _insert_or_lock(connection, call, "not_run") or KeyRow("not_run", None, {})
    if row.state == "not_run":
        ruled_out = row.ruled_out | {call.call_id: max(call.attempt, row.ruled_out.get(call.call_id, 0))}
        connection.execute(_RULE_OUT, {"key": call.idempotency_key, "ruled_out": json.dumps(ruled_out)})
    return row.result


def read(connection: Connection, call: ToolContext) -> KeyRow | None:
    """Raises `OutcomeUnknown` if a part of the tool's work was committed."""
    if (row := connection.execute(_READ, {"key": call.idempotency_key}).first()) is None:
        return None
    if row.state == "started":
        raise OutcomeUnknown(_PARTLY_COMMITTED)
    return KeyRow(row.state, row.result, json.loads(row.ruled_out or "{}"))


def _insert_or_lock(connection: Connection, call: ToolContext, state: str) -> KeyRow | None:
    """None if the key is new. This waits for any other transaction that has the key."""
    values = {"key": call.idempotency_key, "session_id": call.root_id, "state": state, "now": time.time()}
    while not connection.execute(_INSERT, values).rowcount:
        if connection.execute(_LOCK, values).rowcount:  # Otherwise it has just been pruned.
            return read(connection, call)
    return None


def unused_since(connection: Connection, before: float) -> Sequence[Row[Any]]:
    return connection.execute(_OLD, {"before": before}).all()


def delete(connection: Connection, rows: Sequence[Row[Any]]) -> int:
    """Delete those rows of `unused_since` that no call has used meanwhile, and count them."""
    return sum(connection.execute(_DELETE, {"key": row.key, "updated": row.updated}).rowcount for row in rows)


def encode(function: Callable[..., Any], value: Any) -> str:
    if (stored := results.stored(function, value, limit=None)).form == "unusable":
        why = text_of(stored.content).removeprefix("It ran, but its ")
        raise UsageError(f"The transaction was rolled back, because the tool's {why}")
    return json.dumps([stored.form, stored.content])


def decode(function: Callable[..., Any], result: str) -> Any:
    form, content = json.loads(result)
    data = content if form == "text" else json.loads(content)
    with suppress(ValueError):  # The return type has changed since, but the call has still happened.
        return results.read(function, data, form)
    return data
