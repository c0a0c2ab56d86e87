"""The store contract: summaries and queries."""

import asyncio
import itertools
from datetime import UTC, datetime, timedelta
from random import Random

import pytest

from outlast import events
from outlast.journal import SessionQuery
from outlast.testing.stores.journals import (
    FILLER,
    NOON,
    head,
    line,
    listed,
    pieces,
    ready,
    rest,
    summaries,
    write,
)


class ListTests:
    async def test_a_summary_follows_the_last_line(self, log, other):
        await log.append(rest("waiting", undecided=2, detail="why \0"))
        summary = await other.summary("s")
        assert (summary.state, summary.agent, summary.undecided, summary.detail) == ("waiting", "a", 2, "why \0")
        assert abs(summary.updated - datetime.now(UTC)) < timedelta(hours=1)
        for lines, state in (rest() + line(), "running"), (line(), "running"), (line() + rest("stopped"), "stopped"):
            await log.append(lines)
            assert (await other.summary("s")).state == state

    async def test_summaries_are_filtered_and_paged_in_order_of_id(self, log, store):
        journals = {
            "b": head("b") + rest(),
            "a.1": head("a.1"),
            "a": head("a") + rest("waiting"),
            "Z": b"junk\n" + rest(),
        }
        for session_id, lines in journals.items():
            await write(store, session_id, lines)
        assert await listed(store) == ["Z", "a", "a.1", "b", "s"]
        assert await listed(store, after="a", limit=2) == ["a.1", "b"]
        for state, session_id in {"completed": "b", "crashed": "a.1", "running": "s", "damaged": "Z"}.items():
            assert await listed(store, states=[state], limit=1) == [session_id]
        assert await listed(store, states={"running", "crashed", "waiting"}, after="a") == ["a.1", "s"]

    async def test_the_unsettled_are_those_that_may_need_a_writer_or_a_person(self, log, store):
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
    async def test_a_newer_format_is_listed_as_such_and_is_never_ready(self, store, appends):
        for lines in appends:
            await write(store, "s", lines)
        await store.create("copy", pieces(*appends))
        await store.post("s", b"{}")
        for summary in await store.summary("s"), await store.summary("copy"):
            assert (summary.state, summary.runnable) == ("too_new", False)
            assert "upgrade" in summary.detail
        assert await listed(store, states=["too_new"]) == await listed(store, unsettled=True) == ["copy", "s"]
        assert await listed(store, states=["crashed", "damaged", "suspended", "waiting"]) == await ready(store) == []
        page = await store.sessions(SessionQuery(counts=True, states=["too_new"]))
        assert (len(page.sessions), page.counts) == (2, {"too_new": 2})

    async def test_only_a_line_of_its_own_raises_the_format(self, store):
        lookalike = line("reply", format=99, arguments={"type": "format", "format": 99})
        await write(store, "s", head() + lookalike + line("format", format=events.FORMAT))
        assert (await store.summary("s")).state == "crashed"

    async def test_a_runner_is_offered_what_is_runnable_or_due(self, log, store, other):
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
        assert await ready(other, noon - timedelta(seconds=1)) == ["crashed", "paused", "theirs"]
        for session_id in "asks", "shut", "unmade":
            await (await store.acquire(session_id)).release()
            await store.post(session_id, b"{}")
        assert await ready(other, noon, "a") == ["asks", "crashed", "due", "paused", "unmade"]
        await write(store, "due", rest())
        assert await ready(other, noon, "b") == ["theirs", "unmade"]
        assert "due" not in await ready(other, noon)

    async def test_pages_go_by_recent_activity_and_filter_and_count(self, writer, log, store, other):
        async def page(**query):
            found = await other.sessions(SessionQuery(counts=True, **query))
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
        assert await page(agents=["b"]) == (["b_2", "b1"], {"completed": 1, "waiting": 1})
        assert await page(words="B_") == await page(words=" 2  B ") == (["b_2"], {"completed": 1})
        assert await page(words="A c", states=["waiting"]) == ([], {"crashed": 1})
        assert await page(words="%") == await page(words="\0") == ([], {})
        assert await page(agents=["\0"]) == ([], {})
        await asyncio.sleep(0.02)
        await write(store, "b1", line() + rest())
        assert await page(limit=2) == (["b1", "s"], {"running": 1, "crashed": 1, "completed": 3})

    async def test_following_the_pages_shows_each_session_once(self, store, other):
        ids = [f"s{n}" for n in range(12)]
        await asyncio.gather(*(write(store, id, head(id) + rest(("idle", "failed")[len(id) % 2])) for id in ids))
        pages = [await other.sessions(SessionQuery(counts=True, limit=4))]
        while pages[-1].next:
            pages.append(await other.sessions(SessionQuery(counts=True, limit=4, after=pages[-1].next)))
        newest_first = sorted(await summaries(store), key=lambda summary: (summary.updated, summary.id), reverse=True)
        assert [summary for page in pages for summary in page.sessions] == newest_first
        assert (len(pages), pages[0].counts) == (3, {"idle": 10, "failed": 2})

    async def test_a_summary_says_who_made_the_session_however_long_its_first_line(self, store):
        await store.create("s", pieces(head(context={"a": "x" * 16_000}, created_by="ada"), rest()))
        assert [(each.state, each.created_by) for each in await summaries(store)] == [("completed", "ada")]
        await store.delete("s")
        assert (await store.summary("s")).created_by == "ada" and b"xxx" not in await store.read("s")

    async def test_every_query_gives_what_the_summaries_say(self, log, store, other):
        random, noon = Random(1), datetime.fromisoformat(NOON)
        names = None, "ada", 'a"da', "ad", "\\é" * 90
        endings = (
            b"", rest(), rest("waiting", undecided=1), rest("waiting", wake_at=NOON), rest("failed", detail="why"),
            rest("suspended", runnable=True), line("session_end", reason="ended"), line("format", format=99),
        )  # fmt: skip
        ids = ["s", *(f"{random.choice(('a', 'a.', 'B@'))}{number}" for number in range(32))]
        for number, id in enumerate(ids[1:]):
            first = line(
                "session_start", agent=random.choice(("a", "b", events.GUARD)), created_by=random.choice(names)
            )
            await write(store, id, (b"junk\n" if number == 9 else first) + endings[number % len(endings)])
        for id in "s", *random.sample(ids, 12):
            await store.post(id, b"{}")
        everything = [await store.summary(id) for id in ids]
        since = sorted(each.updated for each in everything)[16]
        filters = [
            ({"states": ["waiting", "crashed"]}, lambda s: s.state in ("waiting", "crashed")),
            ({"states": ["running", "too_new", "damaged"]}, lambda s: s.state in ("running", "too_new", "damaged")),
            ({"agents": ["a", ""]}, lambda s: s.agent in ("a", "")),
            *(
                ({"created_by": name}, lambda s, name=name: s.created_by == name)
                for name in (*names[1:], "", "\0\ud800")
            ),
            ({"id_prefix": "a."}, lambda s: s.id.startswith("a.")),
            ({"words": "b@1"}, lambda s: "B@1" in s.id),
            ({"ready_at": noon}, lambda s: s.is_ready(noon)),
            ({"unsettled": True}, lambda s: not s.settled),
            ({"active_since": since}, lambda s: s.updated >= since),
        ]
        for (one, holds), (another, also_holds) in itertools.combinations_with_replacement(filters, 2):
            if one is not another and one.keys() == another.keys():
                continue
            order, found, after = random.choice(("newest", "id", "id_descending")), [], ""
            while after is not None:
                page = await other.sessions(SessionQuery(**one | another, order=order, after=after, limit=5))
                found, after = found + page.sessions, page.next
            wanted = [each for each in everything if holds(each) and also_holds(each)]
            wanted.sort(key=lambda s: (s.updated, s.id) if order == "newest" else s.id, reverse=order != "id")
            assert found == wanted, (one, another, order)
