"""Pages of sessions, for people who look for one."""

from typing import Protocol, runtime_checkable

from outlast.journal.listing import Listing, Page, PageQuery
from outlast.journal.store import Store
from outlast.journal.summary import Summary


@runtime_checkable
class Pages(Protocol):
    """An optional ability of a `Store`: a page whose cost does not follow the size of the store."""

    async def page(self, query: PageQuery) -> Page:
        """Root sessions in descending order of `(updated, id)`. Only `id_contains` may have to look at every id."""


@runtime_checkable
class UnsettledIndex(Protocol):
    """An optional ability of a `Store` whose `summaries(unsettled=True)` has to look at every session."""

    async def unsettled(self) -> list[Summary]:
        """The same roots in any order, from an index. A writer's death may take a moment to show."""


async def read_unsettled(store: Store) -> list[Summary]:
    return await (store.unsettled() if isinstance(store, UnsettledIndex) else store.summaries(unsettled=True))


async def read_page(store: Store, query: PageQuery) -> Page:
    """A page of any store. One without `Pages` is listed whole for it."""
    if isinstance(store, Pages):
        return await store.page(query)
    return Listing(await store.summaries()).page(query)
