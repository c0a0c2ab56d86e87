"""The store contract: snapshots, blobs and deletion."""

import asyncio
import hashlib
import itertools

import pytest

from outlast.agent import Agent
from outlast.errors import SessionBusy, SessionEnded, SessionExists, SessionNotFound, UsageError
from outlast.journal import FileStore, SessionQuery
from outlast.journal.data import copy_blobs
from outlast.journal.query import NOT_DELETED
from outlast.testing.scripted import ScriptedModel
from outlast.testing.stores.journals import (
    SECRET,
    head,
    line,
    listed,
    pieces,
    plant_tree,
    read_all,
    ready,
    rest,
    summaries,
)


class DataTests:
    async def test_a_snapshot_is_replaced_whole_and_kept_for_each_session(self, store, other):
        assert await store.load_snapshot("s", "s") is None
        values = [bytes([n]) * 300_000 for n in range(6)]
        await asyncio.gather(*(store.save_snapshot("s", "s", value) for value in values))
        await store.save_snapshot("s", "c", b"")
        assert await other.load_snapshot("s", "s") in values
        assert (await other.load_snapshot("s", "c"), await other.load_snapshot("t", "c")) == (b"", None)
        assert await summaries(store) == await store.blob_names("s") == []

    async def test_a_blob_belongs_to_one_root_and_can_be_copied(self, store, other, tmp_path):
        blob, elsewhere = bytes(range(256)) * 9000, FileStore(tmp_path / "elsewhere")
        name, again = await asyncio.gather(store.put_blob("s", blob), other.put_blob("s", blob))
        assert name == again == hashlib.sha256(blob).hexdigest()
        assert (await other.get_blob("s", name), await other.blob_names("s")) == (blob, [name])
        assert await other.get_blob("t", name) is await other.get_blob("t", f"../s/{name}") is None
        for destination in store, elsewhere:
            await copy_blobs(store, "s", destination, "t")
            assert await destination.get_blob("t", name) == blob

    async def test_a_deletion_leaves_only_a_tombstone_and_spares_a_fork(self, holds_text, store, other):
        await plant_tree(store)
        await store.create("fork", pieces(head("fork"), line("child_prepared", agent_id="c"), line("fork"), rest()))
        kept = await store.put_blob("fork", b"kept")
        await store.create("twin", pieces(head("twin"), line("child_prepared", agent_id="c"), line("fork"), rest()))
        await store.delete("twin")
        assert await store.read("c") and holds_text(SECRET)
        for _ in range(2):
            await store.delete("s")
        assert not holds_text(SECRET)
        assert [await other.summary(id) for id in ("c", "g")] == [None, None]
        assert (await other.summary("s")).state == "deleted" and await other.get_blob("fork", kept) == b"kept"
        page = await other.sessions(SessionQuery(counts=True, states=NOT_DELETED))
        assert ([each.id for each in page.sessions], page.counts) == (["fork"], {"completed": 1, "deleted": 2})
        assert await listed(other, states=["deleted"]) == ["s", "twin"] and await ready(other) == []

    async def test_a_tombstone_takes_nothing_and_runs_nothing(self, holds_text, store):
        agent = Agent(ScriptedModel(["Paid.", "Paid again."]), name="a")
        session = agent.session("s", store=store)
        await session.run(SECRET, request_id="1")
        await store.delete("s")
        await store.save_snapshot("s", "s", SECRET.encode())
        retries = session.run(SECRET, request_id="1"), agent.session("s", store=store).send(SECRET)
        for attempt in store.post("s", line(text=SECRET)[:-1]), store.put_blob("s", SECRET.encode()), *retries:
            with pytest.raises(SessionEnded):
                await attempt
        with pytest.raises(SessionExists):
            await store.create("s", pieces(head()))
        assert not holds_text(SECRET) and (await store.summary("s")).state == "deleted"

    async def test_what_races_a_deletion_is_removed_or_refused(self, holds_text, store, other):
        await plant_tree(store)

        async def keep_adding(add):
            with pytest.raises(SessionEnded):
                for number in itertools.count():
                    await add("s", line(text=SECRET, n=number)[:-1])
                    await asyncio.sleep(0.002)

        await asyncio.gather(keep_adding(other.post), keep_adding(other.put_blob), store.delete("s"))
        assert not holds_text(SECRET)

    async def test_a_refused_deletion_changes_nothing(self, store):
        await plant_tree(store)
        await store.create("new", pieces(head("new"), line("format", format=99)))
        before, writer = await read_all(store), await store.acquire("s")
        with pytest.raises(SessionBusy):
            await store.delete("s")
        await writer.release()
        for session_id, size, error in (
            ("s", len(head()), SessionBusy),
            ("c", None, UsageError),
            ("new", None, UsageError),
        ):
            with pytest.raises(error):
                await store.delete(session_id, size)
        with pytest.raises(SessionNotFound):
            await store.delete("none")
        assert (await read_all(store), await listed(store)) == (before, ["new", "s"])
        assert await store.read("g") and await store.inbox("s") and await store.blob_names("s")
