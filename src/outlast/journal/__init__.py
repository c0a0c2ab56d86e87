"""Where journals are kept."""

import os
import re
from functools import cache

from outlast.errors import UsageError
from outlast.journal.files import FileStore
from outlast.journal.store import Log, Store, Writer
from outlast.journal.summary import SessionState, Summary

__all__ = ["FileStore", "Log", "SessionState", "Store", "StoreLike", "Summary", "Writer", "open_store"]

StoreLike = Store | str | os.PathLike[str] | None
"""What `store=` takes: a folder, a `postgresql://` URL, a `Store`, or None for the default."""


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
        return FileStore(store)
    if not isinstance(store, Store):
        raise UsageError(f"A store is a folder, a postgresql:// URL or a Store, not a {type(store).__name__}.")
    return store


@cache
def _postgres(url: str) -> Store:
    from outlast.journal.postgres import PostgresStore

    return PostgresStore(url)
