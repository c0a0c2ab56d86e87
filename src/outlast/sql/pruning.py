"""Which keys no call can need any more. Only the store can say, and a key that it does not know is kept."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from sqlalchemy import Row

from outlast.errors import JournalDamaged
from outlast.journal import Store
from outlast.journal.effect_query import EffectQuery
from outlast.journal.query import SessionQuery
from outlast.runtime.sessions.journal import Journal
from outlast.runtime.sessions.tree import load_tree


async def needless(store: Store, rows: Sequence[Row[Any]]) -> list[Row[Any]]:
    by_session: dict[str, list[Row[Any]]] = {}
    for row in rows:
        by_session.setdefault(row.session_id, []).append(row)
    known = await _in_ledger(store, {row.key for row in rows})
    found, open_keys = list[Row[Any]](), set[str]()
    for root_id, own in by_session.items():
        summary = await store.summary(root_id)
        if summary and summary.state == "deleted":  # The ledger has forgotten its keys.
            found += own
        elif summary and summary.state != "moved" and (keys := await _open_keys(store, root_id)) is not None:
            found += (row for row in own if row.key in known)
            open_keys |= keys
    # A fork inherits doubts, and a call may run under the key of another session's. This comes second, so that a fork
    # which is made meanwhile is not missed.
    for summary in (await store.sessions(SessionQuery(unsettled=True, order="id"))).sessions:
        open_keys |= await _open_keys(store, summary.id) or set()
    return [row for row in found if row.key not in open_keys]


async def _in_ledger(store: Store, keys: set[str]) -> set[str]:
    """Another store may use the same table, and the same session ids."""
    known, query = set[str](), EffectQuery(limit=500)
    while len(known) < len(keys) and (page := await store.effects(query)):
        known |= keys.intersection(subject.key for listed in page if (subject := listed.entry.subject))
        query = replace(query, after=page[-1].place)
    return known


async def _open_keys(store: Store, root_id: str) -> set[str] | None:
    """Those of the tree's open calls and unresolved doubts. None if a journal cannot be read."""
    try:
        view = await load_tree(Journal(store, root_id))
    except JournalDamaged:
        return None
    keys = {operation.key for _, operation in view.state.open_operations()}
    return None if view.unreadable else keys.union(view.root.state.shared.unresolved.values())
