"""Going through a long list of sessions."""

from collections.abc import AsyncIterator
from dataclasses import replace

from outlast.journal import SessionQuery, Store, Summary


async def each_session(store: Store, query: SessionQuery) -> AsyncIterator[Summary]:
    """All that fit the query. Its `limit` is only how many are fetched at a time."""
    while True:
        page = await store.sessions(query)
        for summary in page.sessions:
            yield summary
        if page.next is None:
            return
        query = replace(query, after=page.next)
