"""What every store promises."""

import asyncio
import hashlib
import itertools
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from datetime import UTC, datetime, timedelta

import pytest

from outlast import Agent, events
from outlast.errors import SessionBusy, SessionEnded, SessionExists, SessionNotFound, UsageError
from outlast.journal.data import Blobs, Deletion, Snapshots, copy_blobs, read_line
from outlast.journal.listing import PageQuery
from outlast.journal.owners import OwnerLocks
from outlast.journal.pages import read_page
from outlast.journal.ready import watch_ready
from outlast.journal.store import Store
from outlast.testing import ScriptedModel
from tests.support.stores import (
    SECRET,
    ReleasedStore,
    eventually,
    head,
    holds_text,
    line,
    open_store,
    pieces,
    plant_tree,
    read_all,
    rest,
    try_acquire,
    writer_process,
)

NOON = "2030-01-01T12:00:00+02:00"
FILLER = line(text="x" * 10_000)


@pytest.fixture
def store(any_store):
    return open_store(any_store)


@pytest.fixture
def other(any_store):
    """The same journals, as another process would see them."""
    return open_store(any_store)


@pytest.fixture
async def writer(store):
    writer = await store.acquire("s")
    yield writer
    await writer.release()


@pytest.fixture
async def log(writer):
    log = await writer.open("s", 0)
    await log.append(head())
    yield log
    await log.close()


async def write(store, session_id, lines):
    writer = await store.acquire(session_id)
    log = await writer.open(session_id, len(await read_all(store, session_id)))
    await log.append(lines)
    await log.close()
    await writer.release()


async def listed(store, **filters):
    return [summary.id for summary in await store.summaries(**filters)]


async def ready(store, now=None, agent=None):
    async with aclosing(watch_ready(store, agent, lambda: now or datetime.now(UTC))) as watch:
        return sorted(summary.id for summary in await anext(watch))


async def test_an_empty_store_has_nothing(store):
    assert isinstance(store, Store)
    assert (await store.read("s"), await store.inbox("s")) == (b"", [])
    assert (await store.summary("s"), await store.summaries()) == (None, [])
    assert "ticket-42" in store.locate("ticket-42")


@pytest.mark.parametrize("bad", ["", "../s", "a\0", "x" * 129])
async def test_a_bad_id_is_refused(store, bad):
    for call in store.read(bad), store.acquire(bad), store.post(bad, b"{}"), store.create(bad, pieces(head())):
        with pytest.raises(UsageError):
            await call


async def test_lines_come_back_exactly_from_any_line_on(log, other):
    lines = [head(), b'{"nul":"\\u0000"}\n', "\u2028 \r \0 \\ ' %s é\n".encode(), b"\xff\n", line()]
    await log.append(b"".join(lines[1:4]))
    await log.append(lines[4])
    assert await read_all(other) == b"".join(lines)
    for index, first in enumerate(lines):
        assert (await other.read("s", len(b"".join(lines[:index])))).startswith(first)
    assert await other.read("s", len(b"".join(lines))) == b""


async def test_a_large_journal_comes_in_whole_lines(log, other):
    lines = [line(text="x" * size) for size in (700_000, 10, 5_000_000, 700_000, 700_000)]
    for each in lines:
        await log.append(each)
    assert await read_all(other) == head() + b"".join(lines)


async def test_a_later_writer_goes_on_from_the_end(store, other):
    await write(store, "s", head())
    await write(other, "s", line(n=1))
    await write(store, "s", line(n=2))
    assert await read_all(other) == head() + line(n=1) + line(n=2)


async def test_a_tree_has_one_writer(store, other):
    writer = await store.acquire("s")
    for rival in store, other:
        with pytest.raises(SessionBusy):
            await rival.acquire("s")
    await (await other.acquire("t")).release()
    await writer.release()
    await (await other.acquire("s")).release()


async def test_of_racing_writers_one_wins(store, other):
    [winner] = filter(None, await asyncio.gather(*(try_acquire(each) for each in [store, other] * 8)))
    await winner.release()


async def test_a_killed_writer_loses_nothing_acknowledged_and_frees_its_session(any_store, store):
    with writer_process(any_store, "append") as process:
        for _ in range(20):
            last = process.stdout.readline()
        assert await try_acquire(store) is None
        assert (await store.summary("s")).state == "running"
        process.kill()
        acknowledged = int([last, *process.stdout][-1]) + 1
    await (await eventually(lambda: try_acquire(store))).release()
    summary = await store.summary("s")
    assert (summary.state, summary.runnable) == ("crashed", True)
    await write(store, "s", rest())
    first, *middle, last = (await read_all(store)).splitlines(keepends=True)
    assert (first, last) == (head(), rest())
    assert middle == [line(n=n) for n in range(len(middle))]
    assert len(middle) - acknowledged in (0, 1)


async def test_a_forked_child_neither_frees_nor_keeps_the_session(any_store, store):
    with writer_process(any_store, "fork") as process:
        assert await try_acquire(store) is None
        process.kill()
        await (await eventually(lambda: try_acquire(store))).release()


async def test_a_child_is_written_under_its_roots_lock_and_is_not_listed(writer, log, other):
    child = await writer.open("c", 0)
    await asyncio.gather(child.append(head("c", parent="s", root="s")), log.append(line()))
    await child.close()
    summary = await other.summary("c")
    assert (summary.state, summary.parent) == ("running", "s")
    assert await listed(other) == ["s"]


async def test_a_follower_is_woken_by_an_append(log, other):
    async def follow():
        while not (more := await other.read("s", len(head()))):
            await other.wait("s", len(head()))
        return more

    await asyncio.wait_for(other.wait("s", 0), 20)
    follower = asyncio.create_task(follow())
    await other.summaries()
    await log.append(line())
    assert await asyncio.wait_for(follower, 20) == line()


async def test_create_makes_a_journal_that_can_go_on(store):
    lines = [head(), *[line(text="x" * 600_000)] * 4, rest("waiting", undecided=1)]
    await store.create("s", pieces(*lines))
    assert (await store.summary("s")).state == "waiting"
    with pytest.raises(SessionExists):
        await store.create("s", pieces(head()))
    await write(store, "s", rest())
    assert await read_all(store) == b"".join(lines) + rest()


async def test_create_makes_all_or_nothing(store, other):
    async def failing():
        for _ in range(3):
            yield head() + line(text="x" * 2_000_000)
        assert await other.read("s") == b""
        raise KeyError

    with pytest.raises(KeyError):
        await store.create("s", failing())
    assert (await store.read("s"), await store.summaries()) == (b"", [])
    results = await asyncio.gather(*(s.create("s", pieces(head())) for s in (store, other)), return_exceptions=True)
    assert {type(result) for result in results} == {type(None), SessionExists}


async def test_many_creates_may_read_from_their_own_store(store):
    async def source():
        yield await read_all(store)

    await write(store, "s", head())
    await asyncio.gather(*(store.create(f"copy{n}", source()) for n in range(20)))
    assert len(await store.summaries()) == 21


async def test_mail_is_noticed_kept_in_order_and_cleared(writer, log, other):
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


async def test_mail_waits_for_the_next_writer_and_makes_a_session_runnable(store):
    await write(store, "s", head() + rest())
    assert not (await store.summary("s")).runnable
    await store.post("s", b"{}")
    assert [summary.runnable for summary in await store.summaries()] == [True]
    writer = await store.acquire("s")
    assert writer.has_mail()
    await writer.release()


@pytest.mark.slow
async def test_mail_that_outlives_the_maker_of_its_session_is_listed_and_answered(store, other):
    agent = Agent(ScriptedModel(["Heard."]), name="a")
    maker = await store.acquire("s")
    assert await other.summaries() == []
    await agent.session("s", store=other).send("Hello?")
    assert await listed(other, states=["running"]) == ["s"]
    await maker.release()

    [summary] = await other.summaries(states=["crashed"])
    assert (summary, summary.agent, summary.runnable) == (await other.summary("s"), "", True)
    assert abs(summary.updated - datetime.now(UTC)) < timedelta(hours=1)
    assert await listed(other, after="s") == await listed(other, states=["completed"]) == []
    assert (await agent.session("s", store=other).resume()).output == "Heard."
    assert [(summary.agent, summary.state) for summary in await other.summaries()] == [("a", "completed")]


async def test_of_racing_claims_one_stands(log, store, other):
    claim = "call \0 \n é"
    posts = [each.post("s", b'{"n":%d}' % n, claim) for n, each in enumerate([store, other] * 6)]
    answers = await asyncio.gather(*posts)
    [winner] = await store.inbox("s")
    assert (answers.count(None), answers.count(winner)) == (1, 11)
    assert await store.post("s", b"{}", "another") is None


@pytest.mark.slow
async def test_items_posted_while_the_inbox_is_drained_arrive_once_and_never_jump_ahead(writer, log, store, other):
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


async def test_a_summary_follows_the_last_line(log, other):
    await log.append(rest("waiting", undecided=2, detail="why \0"))
    summary = await other.summary("s")
    assert (summary.state, summary.agent, summary.undecided, summary.detail) == ("waiting", "a", 2, "why \0")
    assert abs(summary.updated - datetime.now(UTC)) < timedelta(hours=1)
    for lines, state in (rest() + line(), "running"), (line(), "running"), (line() + rest("stopped"), "stopped"):
        await log.append(lines)
        assert (await other.summary("s")).state == state


async def test_summaries_are_filtered_and_paged_in_order_of_id(log, store):
    journals = {"b": head("b") + rest(), "a.1": head("a.1"), "a": head("a") + rest("waiting"), "Z": b"junk\n" + rest()}
    for session_id, lines in journals.items():
        await write(store, session_id, lines)
    assert await listed(store) == ["Z", "a", "a.1", "b", "s"]
    assert await listed(store, after="a", limit=2) == ["a.1", "b"]
    for state, session_id in {"completed": "b", "crashed": "a.1", "running": "s", "damaged": "Z"}.items():
        assert await listed(store, states=[state], limit=1) == [session_id]
    assert await listed(store, states={"running", "crashed", "waiting"}, after="a") == ["a.1", "s"]


async def test_the_unsettled_are_those_that_may_need_a_writer_or_a_person(log, store):
    endings = {
        "asks": rest("completed", undecided=1), "crashed": b"", "done": rest(), "failed": rest("failed"),
        "mailed": rest(), "paused": rest("suspended", runnable=True), "shut": line("session_end", reason="ended"),
    }  # fmt: skip
    for session_id, ending in endings.items():
        await write(store, session_id, head(session_id) + ending)
    await store.create("junk", pieces(b"junk\n" + rest()))
    await store.create("made", pieces(head("made") + rest()))
    for session_id in ("mailed", "shut"):
        await store.post(session_id, b"{}")
    assert await listed(store, unsettled=True) == ["asks", "crashed", "failed", "junk", "mailed", "paused", "s"]
    assert await listed(store, unsettled=True, states=["completed"], after="asks", limit=1) == ["mailed"]
    await write(store, "crashed", rest())
    await write(store, "done", line())
    assert await listed(store, unsettled=True, limit=2) == ["asks", "done"]


def test_one_store_serves_many_threads_and_loops(store):
    def work(name):
        for _ in range(3):
            asyncio.run(write(store, name, head(name)))
        return asyncio.run(read_all(store, name))

    names = [f"s{n}" for n in range(16)]
    with ThreadPoolExecutor(16) as threads:
        assert list(threads.map(work, names)) == [head(name) * 3 for name in names]


# Formats


@pytest.mark.slow
@pytest.mark.parametrize(
    "appends",
    [
        [head().replace(b'"format": 1', b'"format": 99') + rest("suspended", runnable=True)],
        [line("session_start", format=99)],
        [head(), line("format", format=99), rest("waiting", wake_at="2000-01-01T00:00:00Z")],
        [head(), FILLER, line("format", format=99), FILLER, rest("hibernating", format=99)],
        [head(), FILLER, line("format", format=99), FILLER],
    ],
    ids=["first line", "strange first line", "later line", "closed and long", "crashed and long"],
)
async def test_a_newer_format_is_listed_as_such_and_is_never_ready(store, appends):
    for lines in appends:
        await write(store, "s", lines)
    await store.create("copy", pieces(*appends))
    await store.post("s", b"{}")
    for summary in await store.summary("s"), await store.summary("copy"):
        assert (summary.state, summary.runnable) == ("too_new", False)
        assert "upgrade" in summary.detail
    assert await listed(store, states=["too_new"]) == await listed(store, unsettled=True) == ["copy", "s"]
    assert await listed(store, states=["crashed", "damaged", "suspended", "waiting"]) == await ready(store) == []
    page = await store.page(PageQuery(states=["too_new"]))
    assert (len(page.sessions), page.counts) == (2, {"too_new": 2})


async def test_only_a_line_of_its_own_raises_the_format(store):
    lookalike = line("reply", format=99, arguments={"type": "format", "format": 99})
    await write(store, "s", head() + lookalike + line("format", format=events.FORMAT))
    assert (await store.summary("s")).state == "crashed"


# Owner locks


async def test_an_owner_lock_is_held_until_its_process_dies(any_store, store, other):
    mine = await store.owner()
    assert (isinstance(store, OwnerLocks), await store.owner(), await other.owner_state(mine)) == (True, mine, "held")
    with writer_process(any_store, "own") as process:
        theirs = json.loads((await read_all(store)).splitlines()[-1])["owner"]
        assert theirs != mine and await store.owner_state(theirs) == "held"
        process.kill()

        async def has_ended():
            return await store.owner_state(theirs) == "ended"

        await eventually(has_ended)
    assert await store.owner_state(mine) == "held"
    writer = await store.acquire("s")
    assert not getattr(writer, "predecessor_may_be_alive", False)
    await writer.release()


@pytest.mark.parametrize("name", ["", "../s.jsonl", "\0", "postgres-7", "postgres-" + "9" * 19])
async def test_a_strange_owner_is_not_taken_for_dead(store, name):
    assert await store.owner_state(name) == "lost"


# What is ready


@pytest.fixture(params=["itself", "as a released store"])
def view(request, other):
    return other if request.param == "itself" else ReleasedStore(other)


async def test_a_runner_is_offered_what_is_runnable_or_due(log, store, view):
    endings = {
        "crashed": b"", "done": rest(), "asks": rest("waiting", undecided=1), "due": rest("waiting", wake_at=NOON),
        "paused": rest("suspended", runnable=True), "later": rest("waiting", wake_at="9999-12-31T23:59:59-23:00"),
        "shut": line("session_end", reason="ended"), "sly": rest("waiting", detail=f'"wake_at":"{NOON}" é \\'),
    }  # fmt: skip
    for session_id, ending in endings.items():
        await write(store, session_id, head(session_id) + ending)
    await write(store, "theirs", line("session_start", agent="b"))
    noon = datetime.fromisoformat(NOON)
    assert ((await store.summary("due")).wake_at, (await store.summary("due")).runnable) == (noon, False)
    assert await ready(view, noon - timedelta(seconds=1)) == ["crashed", "paused", "theirs"]
    for session_id in "asks", "shut", "unmade":
        await (await store.acquire(session_id)).release()
        await store.post(session_id, b"{}")
    assert await ready(view, noon, "a") == ["asks", "crashed", "due", "paused", "unmade"]
    await write(store, "due", rest())
    assert await ready(view, noon, "b") == ["theirs", "unmade"]
    assert "due" not in await ready(view, noon)


@pytest.mark.slow
async def test_a_waiting_runner_learns_of_mail_a_crash_and_a_time(any_store, store, view):
    now = [datetime.fromisoformat(NOON) - timedelta(seconds=1)]
    async with aclosing(watch_ready(view, "a", lambda: now[0])) as watch:

        async def until_ready(*ids):
            async with asyncio.timeout(20):
                while sorted(summary.id for summary in await anext(watch)) != list(ids):
                    pass

        assert await anext(watch) == []
        await write(store, "asks", head("asks") + rest("waiting", undecided=1))
        await write(store, "due", head("due") + rest("waiting", wake_at=NOON))
        with writer_process(any_store, "pause"):
            assert await anext(watch) == []
            await store.post("asks", b"{}")
            await until_ready("asks")
        now[0] += timedelta(seconds=1)
        await until_ready("asks", "due", "s")


# Pages


@pytest.mark.slow
async def test_pages_go_by_recent_activity_and_filter_and_count(writer, log, store, view):
    async def page(**query):
        found = await read_page(view, PageQuery(**query))
        return [summary.id for summary in found.sessions], found.counts

    assert await page() == (["s"], {"running": 1})
    journals = [("a1", "a", rest()), ("b1", "b", rest("waiting")), ("b_2", "b", rest()), ("c", "a", b"")]
    for session_id, agent, ending in journals:
        await write(store, session_id, line("session_start", agent=agent) + ending)
        await asyncio.sleep(0.02)  # Longer than a tick of the file system's clock.
    await (await writer.open("child", 0)).append(head("child", parent="s", root="s") + rest())
    await log.append(line())
    counts = {"running": 1, "crashed": 1, "completed": 2, "waiting": 1}
    assert await page() == (["s", "c", "b_2", "b1", "a1"], counts)
    assert await page(states=["completed", "crashed"]) == (["c", "b_2", "a1"], counts)
    assert await page(agent="b") == (["b_2", "b1"], {"completed": 1, "waiting": 1})
    assert await page(id_contains="B_") == (["b_2"], counts)
    assert await page(id_contains="%") == await page(id_contains="\0") == ([], counts)
    assert await page(agent="\0") == ([], {})
    await asyncio.sleep(0.02)
    await write(store, "b1", line() + rest())
    assert await page(limit=2) == (["b1", "s"], {"running": 1, "crashed": 1, "completed": 3})


async def test_following_the_pages_shows_each_session_once(store, view):
    ids = [f"s{n}" for n in range(12)]
    await asyncio.gather(*(write(store, id, head(id) + rest(("idle", "failed")[len(id) % 2])) for id in ids))
    pages = [await read_page(view, PageQuery(limit=4))]
    while pages[-1].next:
        pages.append(await read_page(view, PageQuery(limit=4, after=pages[-1].next)))
    newest_first = sorted(await store.summaries(), key=lambda summary: (summary.updated, summary.id), reverse=True)
    assert [summary for page in pages for summary in page.sessions] == newest_first
    assert (len(pages), pages[0].counts) == (3, {"idle": 10, "failed": 2})


@pytest.mark.parametrize("bad", [{"limit": 0}, {"states": ["nice"]}, {"after": "s"}, {"after": "9" * 30 + "~s"}])
def test_a_bad_page_query_is_refused(bad):
    with pytest.raises(UsageError):
        PageQuery(**bad)


# Snapshots, blobs, single lines and deletion


async def test_a_snapshot_is_replaced_whole_and_kept_for_each_session(store, other):
    assert all(isinstance(store, ability) for ability in (Snapshots, Blobs, Deletion))
    assert await store.load_snapshot("s", "s") is None
    values = [bytes([n]) * 300_000 for n in range(6)]
    await asyncio.gather(*(store.save_snapshot("s", "s", value) for value in values))
    await store.save_snapshot("s", "c", b"")
    assert await other.load_snapshot("s", "s") in values
    assert (await other.load_snapshot("s", "c"), await other.load_snapshot("t", "c")) == (b"", None)
    assert await store.summaries() == await store.blob_names("s") == []


async def test_a_blob_belongs_to_one_root_and_can_be_copied(store, other, tmp_path):
    blob, elsewhere = bytes(range(256)) * 9000, open_store(str(tmp_path / "elsewhere"))
    name, again = await asyncio.gather(store.put_blob("s", blob), other.put_blob("s", blob))
    assert name == again == hashlib.sha256(blob).hexdigest()
    assert (await other.get_blob("s", name), await other.blob_names("s")) == (blob, [name])
    assert await other.get_blob("t", name) is await other.get_blob("t", f"../s/{name}") is None
    for destination in store, elsewhere:
        await copy_blobs(store, "s", destination, "t")
        assert await destination.get_blob("t", name) == blob
    await copy_blobs(store, "none", ReleasedStore(elsewhere), "u")
    with pytest.raises(UsageError, match="cannot keep"):
        await copy_blobs(store, "s", ReleasedStore(elsewhere), "u")


async def test_one_line_is_read_at_its_offset(log, view):
    lines = [head(), line(n=1), FILLER, line(text="é" * 100_000), line(n=2)]
    await log.append(b"".join(lines[1:4]))
    await log.append(lines[4])
    assert [await read_line(view, "s", len(b"".join(lines[:n]))) for n in range(6)] == [*lines, b""]


async def test_a_deletion_leaves_only_a_tombstone_and_spares_a_fork(any_store, store, other):
    await plant_tree(store)
    await store.create("fork", pieces(head("fork"), line("child_prepared", agent_id="c"), line("fork"), rest()))
    kept = await store.put_blob("fork", b"kept")
    await store.create("twin", pieces(head("twin"), line("child_prepared", agent_id="c"), line("fork"), rest()))
    await store.delete("twin")
    assert await store.read("c") and holds_text(any_store, SECRET)
    for _ in range(2):
        await store.delete("s")
    assert not holds_text(any_store, SECRET)
    assert [await other.summary(id) for id in ("c", "g")] == [None, None]
    assert (await other.summary("s")).state == "deleted" and await other.get_blob("fork", kept) == b"kept"
    page = await other.page(PageQuery())
    assert ([each.id for each in page.sessions], page.counts) == (["fork"], {"completed": 1, "deleted": 2})
    assert await listed(other, states=["deleted"]) == ["s", "twin"] and await ready(other) == []


async def test_a_tombstone_takes_nothing_and_runs_nothing(any_store, store):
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
    assert not holds_text(any_store, SECRET) and (await store.summary("s")).state == "deleted"


async def test_what_races_a_deletion_is_removed_or_refused(any_store, store, other):
    await plant_tree(store)

    async def keep_adding(add):
        with pytest.raises(SessionEnded):
            for number in itertools.count():
                await add("s", line(text=SECRET, n=number)[:-1])
                await asyncio.sleep(0.002)

    await asyncio.gather(keep_adding(other.post), keep_adding(other.put_blob), store.delete("s"))
    assert not holds_text(any_store, SECRET)


async def test_a_refused_deletion_changes_nothing(store):
    await plant_tree(store)
    await store.create("new", pieces(head("new"), line("format", format=99)))
    before, writer = await read_all(store), await store.acquire("s")
    with pytest.raises(SessionBusy):
        await store.delete("s")
    await writer.release()
    for session_id, size, error in ("s", len(head()), SessionBusy), ("c", None, UsageError), ("new", None, UsageError):
        with pytest.raises(error):
            await store.delete(session_id, size)
    with pytest.raises(SessionNotFound):
        await store.delete("none")
    assert (await read_all(store), await listed(store)) == (before, ["new", "s"])
    assert await store.read("g") and await store.inbox("s") and await store.blob_names("s")


async def test_a_summary_says_who_made_the_session_however_long_its_first_line(store):
    await store.create("s", pieces(head(context={"a": "x" * 16_000}, created_by="ada"), rest()))
    assert [(each.state, each.created_by) for each in await store.summaries()] == [("completed", "ada")]
    await store.delete("s")
    assert (await store.summary("s")).created_by == "ada" and b"xxx" not in await store.read("s")
