"""The queries that list sessions. Each reads about as many rows as it returns, and the open sessions."""

from collections.abc import Collection
from datetime import UTC, datetime

from outlast import events as ev
from outlast.core.ids import NAME
from outlast.journal.listing import Page, PageQuery, oldest_first
from outlast.journal.postgres.pool import Cursor
from outlast.journal.postgres.processes import mark_dead
from outlast.journal.summary import SessionState, Summary, read_closing, read_head, summarize

_LIVE = """coalesce(
    (select holder from outlast.trees where trees.id = sessions.root_id) in (select holder from outlast.holders), false
)"""
_UPDATED = """coalesce(
    (select written from outlast.chunks where state = 'open' and session_id = id order by stop desc limit 1),
    updated
)"""
_SESSIONS = """(
    select id, root_id, is_root, agent, head, rest, state, format, updated from outlast.sessions
    union all select id, id, true, '', '{"agent":""}', null, 'open', 1::bigint, posted from outlast.unmade
) as sessions"""
_SUMMARY = f"""
    select id, head, rest, format, outlast.has_mail(id), {_UPDATED}, state = 'open' and {_LIVE} from {_SESSIONS}
"""
_TOO_NEW = f"format > {ev.FORMAT}"
_WITH_MAIL = """
    select root_id from outlast.inbox
    where not exists (select from outlast.sessions where id = inbox.root_id and reason in ('ended', 'moved'))
"""
_UNSETTLED = f"""
    select id from outlast.sessions where is_root and (head is null or not settled)
    union select id from outlast.sessions where is_root and {_TOO_NEW}
    union {_WITH_MAIL}
"""
# The planner takes a range with hidden ends for a narrow one. So it uses the index, and plans once, not for each call.
_READY = f"""{_SUMMARY} where is_root and ($2::text is null or agent in ($2, '')) and id = any (array(
    select id from outlast.sessions where is_root and runnable
    union all select id from outlast.sessions
        where is_root and wake_at between (select '-infinity'::timestamptz) and (select $1::timestamptz)
    union all select id from outlast.sessions where is_root and state = 'open' and not {_LIVE}
    union all {_WITH_MAIL}
))"""
_GROUPS = f"""
    select agent, state, format, sum(sessions)::bigint as sessions,
        case when {_TOO_NEW} then 'too_new' else state end as listed
    from outlast.counts where $1::text is null or agent = $1 group by agent, state, format having sum(sessions) > 0
"""
_OPEN = f"""
    select id, {_UPDATED} as updated,
        case when {_TOO_NEW} then 'too_new' when {_LIVE} then 'running' else 'crashed' end as listed
    from {_SESSIONS} where is_root and state = 'open' and ($1::text is null or agent = $1)
"""
_COUNTS = f"""
    select listed, sum(sessions)::bigint from (
        select listed, sessions from ({_GROUPS}) as groups union all select listed, 1 from ({_OPEN}) as open
    ) as counted group by listed
"""
# The newest of each group come from an index, in order, and the newest of those make the page.
_ON_PAGE = """(updated, id) < ($3, $4) and strpos(lower(id), $5) > 0 order by updated desc, id desc limit $6"""
_PAGE = f"""{_SUMMARY} where id = any (array(
    select id from (
        select newest.* from ({_GROUPS}) as groups, lateral (
            select id, updated from outlast.sessions
            where is_root and state <> 'open' and coalesce(agent, '') = groups.agent and state = groups.state
                and format = groups.format and {_ON_PAGE}
        ) as newest where listed = any ($2)
        union all (select id, updated from ({_OPEN}) as open where listed = any ($2) and {_ON_PAGE})
    ) as candidates order by updated desc, id desc limit $6
))"""


async def _summaries(cursor: Cursor, query: str, *parameters: object) -> list[Summary]:
    await cursor.execute(query, parameters)
    return [
        summarize(
            id,
            head and read_head(head),
            closing and read_closing(closing),
            updated.astimezone(UTC),
            live=live,
            mail=mail,
            format=format,
        )
        for id, head, closing, format, mail, updated, live in await cursor.fetchall()
    ]


async def summary(cursor: Cursor, session_id: str) -> Summary | None:
    found = await _summaries(cursor, f"{_SUMMARY} where id = $1", session_id)
    if found and found[0].state == "running" and await mark_dead(cursor):
        found = await _summaries(cursor, f"{_SUMMARY} where id = $1", session_id)
    return found[0] if found else None


async def summaries(
    cursor: Cursor, states: Collection[SessionState], unsettled: bool, after: str, limit: int | None
) -> list[Summary]:
    await mark_dead(cursor)
    query, parameters = f"{_SUMMARY} where is_root and id > $1", list[object]((after, limit))
    if unsettled:
        query += f" and id = any (array({_UNSETTLED}))"
    if states:
        known = f"not {_TOO_NEW} and state = any ($3) and (state <> 'open' or {_LIVE} = any ($4))"
        query += f" and ({known} or {_TOO_NEW})" if "too_new" in states else f" and {known}"
        stored = {"open" if state in ("running", "crashed") else state for state in states}
        parameters += list(stored), [state == "running" for state in states if state in ("running", "crashed")]
    return await _summaries(cursor, f"{query} order by id limit $2", *parameters)


async def ready(cursor: Cursor, now: datetime, agent: str | None) -> list[Summary]:
    await mark_dead(cursor)
    return oldest_first(summary for summary in await _summaries(cursor, _READY, now, agent) if summary.is_ready(now))


async def page(cursor: Cursor, query: PageQuery) -> Page:
    if query.agent and not NAME.fullmatch(query.agent):
        return Page([], {})
    await mark_dead(cursor)
    counts: dict[SessionState, int] = dict(await (await cursor.execute(_COUNTS, [query.agent])).fetchall())
    part = query.id_contains.lower()
    if not (part.isascii() and part.isprintable()):  # No id holds it, and the server would refuse a NUL.
        return Page([], counts)
    start = query.start() or (datetime.max.replace(tzinfo=UTC), "")
    found = await _summaries(cursor, _PAGE, query.agent, list(query.wanted_states()), *start, part, query.limit + 1)
    return query.page_of(reversed(oldest_first(found)), counts)
