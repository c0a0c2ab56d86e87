"""The store contract: processes that fork and die."""

import asyncio
from contextlib import aclosing
from datetime import datetime, timedelta

import pytest

from outlast.journal.ready import watch_ready
from outlast.testing.stores.calls import Script, forked_call
from outlast.testing.stores.journals import (
    NOON,
    eventually,
    forked_writer,
    head,
    line,
    read_all,
    rest,
    try_acquire,
    write,
)


class ProcessTests:
    async def test_a_killed_writer_loses_nothing_acknowledged_and_frees_its_session(self, open_store, store):
        with forked_writer(open_store, "append") as process:
            for _ in range(20):
                last = process.reports.readline()
            assert await try_acquire(store) is None
            assert (await store.summary("s")).state == "running"
            process.kill()
            acknowledged = int([last, *process.reports][-1]) + 1
        await (await eventually(lambda: try_acquire(store))).release()
        summary = await store.summary("s")
        assert (summary.state, summary.runnable) == ("crashed", True)
        await write(store, "s", rest())
        first, *middle, last = (await read_all(store)).splitlines(keepends=True)
        assert (first, last) == (head(), rest())
        assert middle == [line(n=n) for n in range(len(middle))]
        assert len(middle) - acknowledged in (0, 1)

    async def test_a_forked_child_neither_frees_nor_keeps_the_session(self, open_store, store):
        with forked_writer(open_store, "fork") as process:
            assert await try_acquire(store) is None
            process.kill()
            await (await eventually(lambda: try_acquire(store))).release()

    async def test_a_waiting_runner_learns_of_mail_a_crash_and_a_time(self, open_store, store, other):
        now = [datetime.fromisoformat(NOON) - timedelta(seconds=1)]
        async with aclosing(watch_ready(other, "a", lambda: now[0])) as watch:

            async def until_ready(*ids):
                async with asyncio.timeout(20):
                    while sorted(summary.id for summary in await anext(watch)) != list(ids):
                        pass

            assert await anext(watch) == []
            await write(store, "asks", head("asks") + rest("waiting", undecided=1))
            await write(store, "due", head("due") + rest("waiting", wake_at=NOON))
            with forked_writer(open_store, "pause"):
                assert await anext(watch) == []
                await store.post("asks", b"{}")
                await until_ready("asks")
            now[0] += timedelta(seconds=1)
            await until_ready("asks", "due", "s")

    @pytest.mark.parametrize("name", ["", "../s.jsonl", "\0", "postgres-7", "postgres-" + "9" * 19])
    async def test_a_strange_process_is_not_taken_for_dead(self, store, name):
        assert await store.process_state(name) == "lost"

    async def test_a_process_is_alive_until_it_dies(self, open_store, store, other):
        mine = await store.process_id()
        assert (await store.process_id(), await other.process_state(mine)) == (mine, "alive")
        with forked_writer(open_store, "pause") as process:
            assert process.id != mine and await store.process_state(process.id) == "alive"
            process.kill()

            async def has_ended():
                return await store.process_state(process.id) == "ended"

            await eventually(has_ended)
        assert await store.process_state(mine) == "alive"

    @pytest.mark.parametrize(("kind", "identity"), [("step", True), ("step", False), ("guarded", False)])
    async def test_a_call_is_unknown_once_its_process_has_died(self, open_store, store, kind, identity):
        script = await Script(store, "b").begin()
        await script.do("first", 1, identity=False)
        with forked_call(open_store, kind, identity):
            assert await script.rivals(identity=identity) == ({"a": "running"} if identity else {})

        async def is_unknown():
            return await script.rivals(identity=identity) == {"a": "unknown"}

        await eventually(is_unknown)
        await script.stop()

    async def test_a_claim_dies_with_its_process(self, open_store, store):
        script = await Script(store, "b").begin()
        with forked_call(open_store, "step", identity=True, starts=False):
            assert await script.rivals() == {"a": "running"}

        async def is_granted():
            return await script.ask() is None

        await eventually(is_granted)
        await script.stop()
