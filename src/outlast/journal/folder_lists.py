"""The table `sessions` of the file store's database, and the queries on it."""

from sqlite3 import Connection

import msgspec

from outlast.journal.query import Page, SessionQuery, microseconds, storable
from outlast.journal.summary import SessionState, Summary

_LONG_AGO = -(2**63)
_ORDERS = {"newest": "updated desc, id desc", "id": "id", "id_descending": "id desc"}
_summaries = msgspec.json.Decoder(Summary)


def put(db: Connection, session_id: str, summary: Summary | None) -> None:
    """Replace a root's row. With None, remove it."""
    db.execute("delete from sessions where id = ?", (session_id,))
    if summary:
        due = _LONG_AGO if summary.runnable else summary.wake_at and microseconds(summary.wake_at)
        encoded = msgspec.json.encode(msgspec.structs.replace(summary, detail=None))
        filters = summary.state, microseconds(summary.updated), summary.agent, summary.created_by, due
        row = session_id, *filters, not summary.settled, summary.detail is not None, encoded
        db.execute("insert into sessions values (?, ?, ?, ?, ?, ?, ?, ?, ?)", row)


def select(db: Connection, query: SessionQuery) -> tuple[Page, set[str]]:
    """The page, and the sessions on it whose `detail` is left to be read from their journals."""
    conditions, parameters = ["true"], list[object]()

    def where(condition: str, *values: object) -> None:
        conditions.append(condition.replace("*", ", ".join("?" * len(values))))
        parameters.extend(values)

    if query.agents:
        where("agent in (*)", *map(storable, query.agents))
    for word in query.lowercase_words():
        where("instr(lower(id || ' ' || agent), ?)", word)
    counts: dict[SessionState, int] = {}
    if query.counts:
        source = "(select *, 1 as sessions from sessions)" if query.lowercase_words() else "counts"
        counting = f"select state, sum(sessions) from {source} where sessions and {' and '.join(conditions)} group by 1"
        counts = dict(db.execute(counting, parameters).fetchall())
    if query.states:
        where("state in (*)", *query.states)
    if query.created_by is not None:
        where("created_by = cast(? as text)", query.created_by.encode(errors="surrogatepass"))
    if prefix := storable(query.id_prefix):
        where("id >= ? and id < ?", prefix, f"{prefix}~")  # No id holds a later character.
    if query.ready_at:
        where("due <= ?", microseconds(query.ready_at))
    if query.unsettled:
        where("unsettled")
    if query.active_since:
        where("updated >= ?", microseconds(query.active_since))
    if query.order == "newest" and (end := query.newer_end()):
        where("(updated, id) < (?, ?)", microseconds(end[0]), end[1])
    elif query.after:
        where("id > ?" if query.order == "id" else "id < ?", storable(query.after))
    rows = db.execute(
        f"select summary, has_detail from sessions {_index(query)} where {' and '.join(conditions)} "
        f"order by {_ORDERS[query.order]} limit {-1 if query.limit is None else query.limit + 1}",
        parameters,
    ).fetchall()
    found = [_summaries.decode(summary) for summary, _ in rows]
    return query.page_of(found, counts), {summary.id for summary, row in zip(found, rows, strict=True) if row[1]}


def _index(query: SessionQuery) -> str:
    """The planner has no statistics, so it cannot know which filters leave few rows."""
    if query.ready_at:
        return "indexed by by_due"
    if query.active_since:
        return "indexed by by_activity"
    if query.created_by is not None:
        return "indexed by by_creator_and_activity" if query.order == "newest" else "indexed by by_creator"
    return "indexed by unsettled" if query.unsettled else ""
