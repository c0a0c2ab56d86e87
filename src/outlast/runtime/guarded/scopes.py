"""The journals of a guard's scopes, which any number of threads and processes write in turn."""

import hashlib
import logging
import os
import re
import threading
import time
import weakref
from collections import OrderedDict
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, TypeVar

from outlast import events as ev
from outlast.core.calls.facts import Recalled
from outlast.core.state.guarded import GuardedCalls
from outlast.core.text import clip
from outlast.core.tree.state import TreeState
from outlast.errors import JournalDamaged, JournalWriteError, OutlastError, SessionBusy, StoreError, UsageError
from outlast.journal import Store, attachments, codec
from outlast.runtime import event_loops, logs
from outlast.runtime.guarded.fair_lock import FairLock
from outlast.runtime.operations.recall import recall
from outlast.runtime.sessions import locking
from outlast.runtime.sessions.journal import Journal, log
from outlast.runtime.sessions.recovery import recover
from outlast.runtime.sessions.tenancy import Tenant
from outlast.runtime.sessions.tree import TreeWriter, load_tree

T = TypeVar("T")
KEPT_SCOPES = 256
"""How many scopes stay folded in memory while no call uses them."""
WRITER_SECONDS = 30.0
"""How long a call waits for another process to release the scope's writer."""


def session_id(scope: str) -> str:
    """Readable where the scope allows it, and different for different scopes even if a disk ignores case."""
    if not isinstance(scope, str) or not scope:
        raise UsageError(f"A scope is a string that names the conversation, not {clip(repr(scope), 100)}.")
    readable = re.sub(r"[^A-Za-z0-9_]+", "-", scope[:48]).strip("-")
    exact = hashlib.blake2b(scope.encode(errors="surrogatepass"), digest_size=10).hexdigest()
    return "-".join(filter(None, ("scope", readable, exact)))


def calls_of(tree_state: TreeState) -> GuardedCalls:
    return tree_state.root.guarded or GuardedCalls()


class ScopeJournal:
    """One scope's folded journal. The callers of this process take turns with it, in order of arrival."""

    def __init__(self, store: Store, id: str, tenant: Tenant) -> None:
        self.store, self.id, self._tenant = store, id, tenant
        self.context: dict[str, Any] = {}
        """As of its last write."""
        self._journal = Journal(store, id)
        self._lock = FairLock(id, patience=2 * WRITER_SECONDS)

    async def read(self, look: Callable[[TreeState], T]) -> T:
        async with self._lock:
            view = await load_tree(self._journal)
            return look(view.state)

    async def write(self, work: Callable[[TreeWriter], T]) -> T:
        async def at_once(tree: TreeWriter) -> T:
            return work(tree)

        return await self.write_async(at_once)

    async def write_async(self, work: Callable[[TreeWriter], Awaitable[T]]) -> T:
        """Do `work` as the writer, once dead owners' calls are on record as doubts. What it records is then durable."""

        async def recover_and_work() -> T:
            state = tree.root.state
            locking.check_open(state)
            recover(tree)
            self.context = state.context
            result = await work(tree)
            if state.runs.last_stop is None or state.runs.last_stop.seq != state.seq:
                tree.end_run(tree.root, "idle")
                tree.writer.expect_release()
            return result

        async with self._lock:
            tree = TreeWriter(self._journal)
            return await locking.write(
                tree, recover_and_work, agent=ev.GUARD, may_create=True, patience=WRITER_SECONDS, tenant=self._tenant
            )

    def write_when_possible(self, work: Callable[[TreeWriter], object]) -> None:
        """Go on trying for as long as this process lives. Once it has ended, others know that its calls have too."""

        def keep_trying() -> None:
            pause = 0.05
            while True:
                time.sleep(pause := min(2 * pause, 5))
                try:
                    event_loops.run(self.write(work))
                except (StoreError, JournalWriteError, SessionBusy):
                    continue
                except OutlastError as error:
                    log.warning("The scope %s takes no more writes: %s", self.id, error)
                return

        threading.Thread(target=keep_trying, name="outlast-guard", daemon=True).start()

    async def events(self, offset: int = 0) -> AsyncIterator[ev.Event]:
        """The events from a byte offset on, for results that the folded state no longer holds."""
        async for chunk in codec.chunks(self.store, self.id, offset):
            for _, event in codec.decode(chunk, self.store.locate(self.id), 0):
                await attachments.load(self.store, self.id, attachments.within(event))
                yield event

    def note_recorded_answer(self, result: ev.CallResult) -> None:
        text = "a call to %(tool)s has been made before, and gets its recorded result."
        logs.note(logging.INFO, "recorded_answer", text, self._journal.state, tool=result.tool, call_id=result.call)

    async def recall(self, success: ev.Success) -> Recalled:
        async with self._lock:
            return await recall(self._journal, success)

    async def result(self, seq: int) -> ev.CallResult:
        async with self._lock:
            if isinstance(event := await self._journal.event(seq), ev.CallResult):
                return event
        raise JournalDamaged(f"{self.store.locate(self.id)} has lost its event {seq}.")


class Scopes:
    """The scopes that are in use, and the most recently used ones. No descriptor stays open between writes."""

    def __init__(self, store: Store, tenant: Tenant) -> None:
        self._store, self._tenant = store, tenant
        self._reset()

    def _reset(self) -> None:
        self._pid, self._lock = os.getpid(), threading.Lock()
        self._in_use: weakref.WeakValueDictionary[str, ScopeJournal] = weakref.WeakValueDictionary()
        self._recent: OrderedDict[str, ScopeJournal] = OrderedDict()

    def __getitem__(self, scope: str) -> ScopeJournal:
        if self._pid != os.getpid():  # A forked child lacks the threads that would finish its parent's turns.
            self._reset()
        with self._lock:
            if not isinstance(scope, str) or (journal := self._in_use.get(scope)) is None:
                journal = self._in_use[scope] = ScopeJournal(self._store, session_id(scope), self._tenant)
            self._recent[scope] = journal
            self._recent.move_to_end(scope)
            if len(self._recent) > KEPT_SCOPES:
                self._recent.popitem(last=False)
        return journal
