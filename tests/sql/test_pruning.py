"""Old keys go, but never one that a call may still need."""

from pathlib import Path

import pytest

from outlast import Happened, Session
from outlast.sql import Database
from tests.sql.shop import WAYS, ask, credit_tool, credits, engine_for, query
from tests.sql.test_interruptions import kill


@pytest.mark.parametrize("way", WAYS)
async def test_a_key_is_kept_until_its_call_has_ended(url, store, way):
    kill(url, store, way, "sync", "after the commit")
    async with engine_for(url, is_async=way == "step") as engine:
        db = Database(engine)
        assert await db.prune(0, store=store) == 0
        assert await ask(way, credit_tool(engine), store) == "Credited 500."
        assert [await db.prune(store=store), await db.prune(0, store=store)] == [0, 1]
    assert (credits(url), query(url, "select * from outlast_effects")) == ([("7", 500)], [])


async def test_a_key_is_kept_while_a_fork_is_in_doubt_about_it(sqlite, store):
    kill(sqlite, store, "call", "sync", "after the commit")
    source = Session("s", store=store)
    fork = await source.fork((await source.checkpoints())[0], "fork")
    async with engine_for(sqlite) as engine:
        await ask("call", credit_tool(engine), store)
        assert await Database(engine).prune(0, store=store) == 0
        [doubt] = await fork.pending()
        await fork.resolve(doubt.id, Happened())
        assert await Database(engine).prune(0, store=store) == 1


async def test_the_keys_of_another_store_and_of_a_damaged_journal_are_kept(sqlite, store, tmp_path):
    kill(sqlite, str(tmp_path / "other"), "call", "sync", "after the commit")
    async with engine_for(sqlite) as engine:
        await ask("call", credit_tool(engine), store)  # The same session id.
        assert await Database(engine).prune(0, store=store) == 1
        await ask("call", credit_tool(engine), tmp_path / "other")
        journal = Path(tmp_path, "other", "s.jsonl")
        journal.write_text(journal.read_text().replace("\n", "\nbroken\n", 1))
        assert await Database(engine).prune(0, store=tmp_path / "other") == 0
    assert len(credits(sqlite)) == 2


async def test_the_keys_of_a_deleted_session_go(sqlite, store):
    async with engine_for(sqlite) as engine:
        await ask("call", credit_tool(engine), store)
        await Session("s", store=store).delete()
        assert await Database(engine).prune(0, store=store) == 1
