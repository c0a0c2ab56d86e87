"""The store contract: journals, their writers and the inbox."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

from outlast.agent import Agent
from outlast.errors import SessionBusy, SessionExists, UsageError
from outlast.journal import Store
from outlast.testing.scripted import ScriptedModel
from outlast.testing.stores.journals import (
    FILLER,
    eventually,
    head,
    line,
    listed,
    pieces,
    read_all,
    rest,
    summaries,
    try_acquire,
    write,
)


class WritingTests:
    async def test_an_empty_store_has_nothing(self, store):
        assert isinstance(store, Store)
        assert (await store.read("s"), await store.inbox("s")) == (b"", [])
        assert (await store.summary("s"), await summaries(store)) == (None, [])
        assert "ticket-42" in store.locate("ticket-42")

    @pytest.mark.parametrize("bad", ["", "../s", "a\0", "x" * 129])
    async def test_a_bad_id_is_refused(self, store, bad):
        for call in store.read(bad), store.acquire(bad), store.post(bad, b"{}"), store.create(bad, pieces(head())):
            with pytest.raises(UsageError):
                await call

    async def test_lines_come_back_exactly_from_any_line_on(self, log, other):
        lines = [head(), b'{"nul":"\\u0000"}\n', "\u2028 \r \0 \\ ' %s é\n".encode(), b"\xff\n", line()]
        await log.append(b"".join(lines[1:4]))
        await log.append(lines[4])
        assert await read_all(other) == b"".join(lines)
        for index, first in enumerate(lines):
            assert (await other.read("s", len(b"".join(lines[:index])))).startswith(first)
        assert await other.read("s", len(b"".join(lines))) == b""

    async def test_a_large_journal_comes_in_whole_lines(self, log, other):
        lines = [line(text="x" * size) for size in (700_000, 10, 5_000_000, 700_000, 700_000)]
        for each in lines:
            await log.append(each)
        assert await read_all(other) == head() + b"".join(lines)

    async def test_a_later_writer_goes_on_from_the_end(self, store, other):
        await write(store, "s", head())
        await write(other, "s", line(n=1))
        await write(store, "s", line(n=2))
        assert await read_all(other) == head() + line(n=1) + line(n=2)

    async def test_a_tree_has_one_writer(self, store, other):
        writer = await store.acquire("s")
        for rival in store, other:
            with pytest.raises(SessionBusy):
                await rival.acquire("s")
        await (await other.acquire("t")).release()
        await writer.release()
        await (await other.acquire("s")).release()

    async def test_of_racing_writers_one_wins(self, store, other):
        [winner] = filter(None, await asyncio.gather(*(try_acquire(each) for each in [store, other] * 8)))
        await winner.release()

    async def test_a_child_is_written_under_its_roots_lock_and_is_not_listed(self, writer, log, other):
        child = await writer.open("c", 0)
        await asyncio.gather(child.append(head("c", parent="s", root="s")), log.append(line()))
        await child.close()
        summary = await other.summary("c")
        assert (summary.state, summary.parent) == ("running", "s")
        assert await listed(other) == ["s"]

    async def test_a_follower_is_woken_by_an_append(self, log, other):
        async def follow():
            while not (more := await other.read("s", len(head()))):
                await other.wait("s", len(head()))
            return more

        await asyncio.wait_for(other.wait("s", 0), 20)
        follower = asyncio.create_task(follow())
        await summaries(other)
        await log.append(line())
        assert await asyncio.wait_for(follower, 20) == line()

    async def test_create_makes_a_journal_that_can_go_on(self, store):
        lines = [head(), *[line(text="x" * 600_000)] * 4, rest("waiting", undecided=1)]
        await store.create("s", pieces(*lines))
        assert (await store.summary("s")).state == "waiting"
        with pytest.raises(SessionExists):
            await store.create("s", pieces(head()))
        await write(store, "s", rest())
        assert await read_all(store) == b"".join(lines) + rest()

    async def test_create_makes_all_or_nothing(self, store, other):
        async def failing():
            for _ in range(3):
                yield head() + line(text="x" * 2_000_000)
            assert await other.read("s") == b""
            raise KeyError

        with pytest.raises(KeyError):
            await store.create("s", failing())
        assert (await store.read("s"), await summaries(store)) == (b"", [])
        results = await asyncio.gather(*(s.create("s", pieces(head())) for s in (store, other)), return_exceptions=True)
        assert {type(result) for result in results} == {type(None), SessionExists}

    async def test_many_creates_may_read_from_their_own_store(self, store):
        async def source():
            yield await read_all(store)

        await write(store, "s", head())
        await asyncio.gather(*(store.create(f"copy{n}", source()) for n in range(20)))
        assert len(await summaries(store)) == 21

    async def test_mail_is_noticed_kept_in_order_and_cleared(self, writer, log, other):
        assert not writer.has_mail()
        items = [b'{"n":1}', b'{"n":2}', b'{"n":3}']
        for item in items:
            assert await other.post("s", item) is None
        await log.append(line())
        assert writer.has_mail()
        assert (await other.inbox("s"), await other.inbox("t")) == (items, [])
        await writer.clear_mail(items[:2])
        assert writer.has_mail()
        assert await other.inbox("s") == items[2:]
        await writer.clear_mail(items[2:])
        await eventually(lambda: not writer.has_mail())
        await other.post("s", b"{}")
        await eventually(writer.has_mail)

    async def test_a_writer_that_has_gone_knows_of_the_mail_that_it_left(self, writer, log, other):
        await log.append(head())
        await other.post("s", b"{}")
        await writer.release()
        assert writer.has_mail()

    async def test_a_release_that_is_expected_comes_no_sooner_than_the_closing_line(self, writer, log, other):
        writer.expect_release()
        await log.append(head())
        with pytest.raises(SessionBusy):
            await other.acquire("s")
        await other.post("s", b"{}")
        await log.append(rest())
        await writer.release()
        assert writer.has_mail()
        await (await other.acquire("s")).release()
        assert (await other.summary("s")).state != "crashed"

    async def test_a_journal_that_has_changed_is_not_found_unchanged(self, store, other):
        first, second = head(), line(n=1)
        await write(other, "s", first + second)
        writer = await store.acquire("s")
        assert not writer.found_unchanged(0, b"")
        assert not writer.found_unchanged(len(first), first)
        assert not writer.found_unchanged(len(first + second), line(n=2))
        assert not writer.found_unchanged(len(first + second + second), second)
        await writer.release()

    async def test_mail_waits_for_the_next_writer_and_makes_a_session_runnable(self, store):
        await write(store, "s", head() + rest())
        assert not (await store.summary("s")).runnable
        await store.post("s", b"{}")
        assert [summary.runnable for summary in await summaries(store)] == [True]
        writer = await store.acquire("s")
        assert writer.has_mail()
        await writer.release()

    async def test_mail_that_outlives_the_maker_of_its_session_is_listed_and_answered(self, store, other):
        agent = Agent(ScriptedModel(["Heard."]), name="a")
        maker = await store.acquire("s")
        assert await summaries(other) == []
        await agent.session("s", store=other).send("Hello?")
        assert await listed(other, states=["running"]) == ["s"]
        await maker.release()

        [summary] = await summaries(other, states=["crashed"])
        assert (summary, summary.agent, summary.runnable) == (await other.summary("s"), "", True)
        assert abs(summary.updated - datetime.now(UTC)) < timedelta(hours=1)
        assert await listed(other, after="s") == await listed(other, states=["completed"]) == []
        assert (await agent.session("s", store=other).resume()).output == "Heard."
        assert [(summary.agent, summary.state) for summary in await summaries(other)] == [("a", "completed")]

    async def test_of_racing_claims_one_stands(self, log, store, other):
        claim = "call \0 \n é"
        posts = [each.post("s", b'{"n":%d}' % n, claim) for n, each in enumerate([store, other] * 6)]
        answers = await asyncio.gather(*posts)
        [winner] = await store.inbox("s")
        assert (answers.count(None), answers.count(winner)) == (1, 11)
        assert await store.post("s", b"{}", "another") is None

    async def test_items_posted_while_the_inbox_is_drained_arrive_once_and_never_jump_ahead(
        self, writer, log, store, other
    ):
        items, taken = [b'{"n":%d}' % n for n in range(80)], []
        posting = asyncio.gather(*(other.post("s", item) for item in items))
        while not posting.done() or await store.inbox("s"):
            seen = await store.inbox("s")
            assert (await store.inbox("s"))[: len(seen)] == seen
            await writer.clear_mail(seen)
            taken += seen
            await asyncio.sleep(0)
        await posting
        assert sorted(taken) == sorted(items)

    def test_one_store_serves_many_threads_and_loops(self, store):
        def work(name):
            for _ in range(3):
                asyncio.run(write(store, name, head(name)))
            return asyncio.run(read_all(store, name))

        names = [f"s{n}" for n in range(16)]
        with ThreadPoolExecutor(16) as threads:
            assert list(threads.map(work, names)) == [head(name) * 3 for name in names]

    async def test_one_line_is_read_at_its_offset(self, log, other):
        lines = [head(), line(n=1), FILLER, line(text="é" * 100_000), line(n=2)]
        await log.append(b"".join(lines[1:4]))
        await log.append(lines[4])
        assert [await other.read_line("s", len(b"".join(lines[:n]))) for n in range(6)] == [*lines, b""]
