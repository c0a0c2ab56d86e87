"""Where journals are kept."""

import os
import re
from collections.abc import Collection
from dataclasses import replace
from functools import cache, lru_cache

from outlast.errors import SessionNotFound, UsageError
from outlast.journal.files import FileStore
from outlast.journal.query import NOT_DELETED, Page, SessionQuery
from outlast.journal.store import Log, ProcessState, Store, Writer
from outlast.journal.summary import SessionState, Summary

__all__ = [
    "FileStore",
    "Log",
    "Page",
    "ProcessState",
    "SessionQuery",
    "SessionState",
    "Store",
    "StoreLike",
    "Summary",
    "Writer",
    "open_store",
]

StoreLike = Store | str | os.PathLike[str] | None
"""What `store=` takes: a folder, a `postgresql://` URL, a `Store`, or None for the default."""

_METHODS = [name for name in vars(Store) if not name.startswith("_")]
_folder = lru_cache(16)(FileStore)
"""An object remembers which files it has made durable, so a program that names its folder at each turn keeps one."""


def open_store(store: StoreLike = None) -> Store:
    """The store for a folder or a URL. The default is `$OUTLAST_STORE`, else `./.outlast`."""
    if store is None:
        store = os.environ.get("OUTLAST_STORE") or ".outlast"
    if isinstance(store, str) and store.startswith(("postgresql://", "postgres://")):
        return _postgres(store)
    if isinstance(store, str) and "://" in store:
        raise UsageError(f"A store is a folder or a postgresql:// URL, not a {store.partition('://')[0]}:// one.")
    if isinstance(store, str) and re.search(r"(^|\s)(host|dbname|password|user)=", store):
        raise UsageError("Give a database as a postgresql:// URL, not as key=value pairs.")
    if isinstance(store, str | os.PathLike):
        return _folder(os.path.abspath(os.path.expanduser(store)))
    if missing := [name for name in _METHODS if not hasattr(store, name)]:
        lacks = f", which lacks {', '.join(missing)}" if "acquire" not in missing else ""
        raise UsageError(f"A store is a folder, a postgresql:// URL or a Store, not a {type(store).__name__}{lacks}.")
    return store


async def sessions(
    *,
    store: StoreLike = None,
    created_by: str | None = None,
    agent: str | None = None,
    state: SessionState | Collection[SessionState] | None = None,
    limit: int | None = 100,
    after: Summary | str | None = None,
) -> list[Summary]:
    """A store's sessions, the most recently active first. Those of sub-agents are not listed.

    Args:
        state: One state or several. The default is every state but `deleted`.
        limit: None gives them all.
        after: The last summary of the page before. Its id will do, but stands for the place that the session has
            now, so if it has been active meanwhile, the list starts again from there.
    """
    opened, states = open_store(store), [state] if isinstance(state, str) else state or NOT_DELETED
    query = SessionQuery(states=states, agents=() if agent is None else [agent], created_by=created_by, limit=limit)
    if isinstance(after, str):
        found = await opened.summary(after)
        if found is None or created_by not in (None, found.created_by):  # Another's looks like none.
            raise SessionNotFound(f"There is no session {after} to list after.")
        after = found
    return (await opened.sessions(replace(query, after=query.place_of(after)) if after else query)).sessions


@cache
def _postgres(url: str) -> Store:
    from outlast.journal.postgres import PostgresStore

    return PostgresStore(url)
