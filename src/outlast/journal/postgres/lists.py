"""The queries that list sessions. Each reads about as many rows as it returns, and the open sessions."""

from collections.abc import Iterator
from datetime import UTC

import msgspec

from outlast import events as ev
from outlast.journal.postgres.pool import Cursor
from outlast.journal.postgres.processes import mark_dead
from outlast.journal.query import Page, SessionQuery, storable
from outlast.journal.summary import SessionState, Summary, read_closing, read_head, summarize

_LIVE = """coalesce(
    (select holder from outlast.trees where trees.id = sessions.root_id) in (select holder from outlast.holders), false
)"""
_UPDATED = """coalesce(
    (select written from outlast.chunks where state = 'open' and session_id = id order by stop desc limit 1),
    updated
)"""
_SESSIONS = """(
    select id, root_id, is_root, agent, head, rest, state, format, updated, runnable, wake_at, settled
    from outlast.sessions union all
    select id, id, true, '', '{"agent":""}', null, 'open', 1::bigint, posted, false, null, false from outlast.unmade
) as sessions"""
_SUMMARY = f"""
    select id, head, rest, format, outlast.has_mail(id), {_UPDATED}, state = 'open' and {_LIVE} from {_SESSIONS}
"""
_TOO_NEW = f"format > {ev.FORMAT}"
_WITH_MAIL = """
    select root_id from outlast.inbox
    where not exists (select from outlast.sessions where id = inbox.root_id and reason in ('ended', 'moved', 'deleted'))
"""
_STATE = f"""case
    when {_TOO_NEW} then 'too_new' when state <> 'open' then state when {_LIVE} then 'running' else 'crashed'
end"""
# In these two, indexes give the candidates, and the rest of the condition leaves out those that `summarize` would.
_UNSETTLED = f"""id = any (array(
    select id from outlast.sessions where is_root and (head is null or not settled)
    union all select id from outlast.sessions where is_root and {_TOO_NEW}
    union all {_WITH_MAIL}
)) and (
    agent <> '{ev.GUARD}' or {_TOO_NEW}
    or state in ('open', 'failed', 'damaged') or position('"undecided":' in rest) > 0
)"""
# The planner takes a range with hidden ends for a narrow one. So it uses the index, and plans once, not for each call.
_READY = f"""id = any (array(
    select id from outlast.sessions where is_root and runnable
    union all select id from outlast.sessions
        where is_root and wake_at between (select '-infinity'::timestamptz) and (select {{0}}::timestamptz)
    union all select id from outlast.sessions where is_root and state = 'open' and not {_LIVE}
    union all {_WITH_MAIL}
)) and head is not null and not {_TOO_NEW}
and (wake_at <= {{0}} or agent <> '{ev.GUARD}' and not (state = 'open' and {_LIVE}))"""
_GROUPS = f"""
    select agent as of_agent, state as of_state, format as of_format, sum(sessions)::bigint as sessions,
        case when {_TOO_NEW} then 'too_new' else state end as listed
    from outlast.counts where {{0}} group by agent, state, format having sum(sessions) > 0
"""
_COUNTS = f"""
    select listed, sum(sessions)::bigint from (
        select listed, sessions from ({_GROUPS}) as groups
        union all select {_STATE}, 1 from {{1}} where is_root and state = 'open' and {{0}}
    ) as counted group by listed
"""
_AGENT = "coalesce(agent, '')"


class _QueryValues(list[object]):
    def add(self, value: object) -> str:
        """Returns its placeholder."""
        self.append(value)
        return f"${len(self)}"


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


async def sessions(cursor: Cursor, query: SessionQuery) -> Page:
    await mark_dead(cursor)
    parameters, counts = _QueryValues(), dict[SessionState, int]()
    agents = f"{_AGENT} = any ({parameters.add(list(map(storable, query.agents)))})" if query.agents else "true"
    words = [f"strpos(lower(id || ' ' || {_AGENT}), {parameters.add(word)}) > 0" for word in query.lowercase_words()]
    if query.counts:
        scan = (
            f"select {_STATE}, count(*) from {_SESSIONS} where {' and '.join(['is_root', agents, *words])} group by 1"
        )
        counting = scan if words else _COUNTS.format(agents, _SESSIONS)
        counts = dict(await (await cursor.execute(counting, parameters)).fetchall())
    statement = _select(query, agents, words, parameters)
    return query.page_of(await _summaries(cursor, statement, *parameters), counts)


def _select(query: SessionQuery, agents: str, words: list[str], parameters: _QueryValues) -> str:
    states = parameters.add(list(query.states)) if query.states else None
    limit = "all" if query.limit is None else parameters.add(query.limit + 1)
    filters = " and ".join(["is_root", *words, *_filters(query, parameters)])
    exact = f"{filters} and {agents}".replace("@updated", _UPDATED) + (
        f" and {_STATE} = any ({states})" if states else ""
    )
    if query.order != "newest":
        if states and "too_new" not in query.states:  # The same again, in a form that an index serves.
            stored = {"open" if state in ("running", "crashed") else state for state in query.states}
            exact += f" and state = any ({parameters.add(list(stored))})"
        return f"{_SUMMARY} where {exact} order by id {'' if query.order == 'id' else 'desc'} limit {limit}"
    newest = f"order by {_UPDATED} desc, id desc limit {limit}"
    if query.ready_at or query.unsettled:
        return f"{_SUMMARY} where {exact} {newest}"
    # The newest of each group come from an index, in order. The newest of those and of the open make the page.
    return f"""{_SUMMARY} where id = any (array(
        select id from (
            select newest.* from ({_GROUPS.format(agents)}) as groups, lateral (
                select id, updated from outlast.sessions
                where state <> 'open' and {_AGENT} = of_agent and state = of_state and format = of_format
                    and {filters.replace("@updated", "updated")}
                order by updated desc, id desc limit {limit}
            ) as newest where {f"listed = any ({states})" if states else "true"}
            union all select id, {_UPDATED} from {_SESSIONS} where state = 'open' and {exact}
        ) as candidates order by updated desc, id desc limit {limit}
    )) {newest}"""


def _filters(query: SessionQuery, parameters: _QueryValues) -> Iterator[str]:
    """All but the agents, the words and the states. `@updated` stands for the time of the last write."""
    add = parameters.add
    if query.created_by is not None:
        name = msgspec.json.encode(query.created_by.encode(errors="replace").decode())
        head = b'{"created_by":%b}' % name
        yield f"outlast.creator_of(head) = outlast.creator_of({add(head)})"
    if prefix := storable(query.id_prefix):
        yield f"id >= {add(prefix)} and id < {add(f'{prefix}~')}"  # No id holds a later character.
    if query.ready_at:
        yield _READY.format(add(query.ready_at))
    if query.unsettled:
        yield _UNSETTLED
    if query.active_since:
        yield f"@updated >= {add(query.active_since)}"
    if query.order == "newest" and (end := query.newer_end()):
        yield f"(@updated, id) < ({add(end[0])}, {add(end[1])})"
    elif query.after:
        yield f"id {'>' if query.order == 'id' else '<'} {add(storable(query.after))}"
