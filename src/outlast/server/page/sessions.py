"""The search in Sessions. A list matches only ids and agents, so this adds what contexts, effects and cards name."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from outlast.errors import UsageError
from outlast.journal import Page, SessionQuery, Store
from outlast.journal.effect_query import EffectQuery
from outlast.reports import effects
from outlast.server.page import search

MOST_FOUND = 200


async def in_ledger(store: Store, words: str) -> tuple[set[str], bool]:
    """The roots whose context or newest effects have these words, and whether there are more."""
    try:
        query = EffectQuery(words=words, limit=MOST_FOUND)
    except UsageError:  # Such as "-", which can still be part of an id.
        return set(), False
    page = await effects.page(store, query)
    roots = await store.roots_with_context(words, MOST_FOUND + 1)
    return {*roots, *(effect.root_id for effect in page.effects)}, page.next is not None or len(roots) > MOST_FOUND


async def listed(store: Store, query: SessionQuery, also: Iterable[str]) -> Page:
    """The answer to a query for the newest, as if the roots `also` had its words."""
    page, end = await store.sessions(query), query.newer_end()
    others = [
        summary
        for id in also
        if (summary := await store.summary(id))
        and not search.finds(query.words, summary.id, summary.agent)
        and (not query.agents or summary.agent in query.agents)
    ]
    counts = Counter(page.counts) + Counter(summary.state for summary in others)
    others = [each for each in others if each.state in query.states and (not end or (each.updated, each.id) < end)]
    found = sorted([*page.sessions, *others], key=lambda summary: (summary.updated, summary.id), reverse=True)
    merged = query.page_of(found, dict(counts))
    return replace(merged, next=merged.next or page.next)
