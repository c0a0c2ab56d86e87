"""Pages of sessions, for people who look for one."""

from typing import Protocol, runtime_checkable

from outlast.journal.listing import Listing, Page, PageQuery
from outlast.journal.store import Store


@runtime_checkable
class Pages(Protocol):
    """An optional ability of a `Store`: a page whose cost does not follow the size of the store."""

    async def page(self, query: PageQuery) -> Page:
        """Root sessions in descending order of `(updated, id)`. Only `id_contains` may have to look at every id."""


async def read_page(store: Store, query: PageQuery) -> Page:
    """A page of any store. One without `Pages` is listed whole for it."""
    if isinstance(store, Pages):
        return await store.page(query)
    return Listing(await store.summaries()).page(query)
