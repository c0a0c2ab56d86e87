"""The store contract: claims, caps and holds."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest

from outlast import events as ev
from outlast.core import ids
from outlast.core.ledger.claims import EndedHold, Refusal
from outlast.errors import WriterDisplaced
from outlast.journal.effect_query import EffectQuery
from outlast.reports.effects import effect, effects, page
from outlast.testing.stores.calls import HOUR, NOW, Script
from outlast.testing.stores.journals import SECRET, eventually, pieces, read_all


class LedgerTests:
    @pytest.fixture
    async def begin(self, store, other):
        """Begins a session. They take turns between two objects on the store."""
        scripts = []

        async def begin(id, context=None):
            scripts.append(await Script((store, other)[len(scripts) % 2], id).begin(context))
            return scripts[-1]

        yield begin
        for script in scripts:
            await script.stop()

    @pytest.fixture
    async def a(self, begin):
        return await begin("a")

    @pytest.fixture
    async def b(self, a, begin):
        return await begin("b")

    # Rivals

    async def test_a_claim_is_a_rival_from_its_grant_until_its_success_is_old(self, a, b):
        assert await a.ask() is None
        assert await b.rivals() == {"a": "running"}
        assert await b.rivals(order=8) == await b.rivals(tools=("mail",)) == {}
        await a.start()
        assert await b.rivals(tools=("pay", "refund")) == {"a": "running"}
        await a.finish()
        [rival] = (await b.ask()).rivals
        assert (rival.id, rival.state, rival.ended, rival.agent) == (a.effect(), "done", NOW, "a")
        assert (rival.by_identity, rival.same_arguments, rival.was_resolved) == (True, True, False)
        assert await b.store.effect_state(b.effect()) is None
        assert await b.rivals(done_since=NOW) == await b.rivals(done_since=None) == await b.rivals(series="a") == {}
        assert await b.ask(passed={a.effect(): "running"})
        assert await b.ask(passed={a.effect(): "done"}) is None

    async def test_only_the_newest_success_is_a_rival_and_its_own_trees_only_if_asked(self, a, b):
        await a.do("first")
        a.now += HOUR
        await a.do("second")
        assert [rival.call for rival in (await b.ask()).rivals] == ["second"]
        assert await a.rivals() == {}
        assert [rival.call for rival in (await a.ask(own_tree=True)).rivals] == ["second"]

    async def test_of_claims_at_one_instant_one_wins(self, begin):
        scripts = [await begin(f"s{number}") for number in range(6)]
        assert (await asyncio.gather(*(script.ask() for script in scripts))).count(None) == 1
        capped = (script.ask("d", identity=False, amount=2, limit=5) for script in scripts)
        assert (await asyncio.gather(*capped)).count(None) == 2

    async def test_a_claim_that_never_starts_blocks_nobody(self, a, b):
        await a.ask()
        await a.store.void_claim(a.claim_of())
        assert await b.rivals() == {}
        await a.ask()
        await a.finish(is_error=True)
        assert await b.rivals() == {}
        await a.ask("d", amount=5)
        await a.stop()
        with pytest.raises(WriterDisplaced):
            await a.ask("e")
        await a.begin()
        assert await b.ask(identity=False, amount=5, limit=5) is None
        assert await b.rivals("d") == {}

    async def test_a_void_retry_leaves_the_doubt_and_a_failed_one_too(self, a, b):
        await a.start()
        await a.doubt()
        assert await a.ask(attempt=2) is None
        assert await b.rivals() == {"a": "running"}
        await a.store.void_claim(a.claim_of(attempt=2))
        assert await b.rivals() == {"a": "unknown"}
        await a.start(attempt=2)
        await a.finish(is_error=True)
        assert await b.rivals() == {"a": "unknown"}

    async def test_a_doubt_holds_equal_arguments_in_an_equal_context_for_a_day(self, a, b, begin):
        await a.start(identity=False)
        assert await b.ask(identity=False) is None
        await a.doubt(identity=False)
        assert await b.rivals(identity=False) == {"a": "unknown"}
        assert await b.rivals(order=8, identity=False) == await a.rivals("d", identity=False) == {}
        assert await (await begin("tenant", {"shop": 2})).rivals(identity=False) == {}
        b.now += 25 * HOUR
        assert await b.rivals(identity=False) == {}
        assert await b.rivals(identity=False, held_by=(a.effect(),)) == {"a": "unknown"}

    @pytest.mark.parametrize("identity", [True, False])
    async def test_a_call_whose_writer_has_gone_is_unknown_or_parked(self, a, b, identity):
        await a.start(identity=identity)
        await a.start("r", 8, identity=identity, started={"resumable": True})
        await a.start("g", 9, identity=identity, kind="guarded")
        await a.stop()
        assert await b.rivals(identity=identity) == {"a": "unknown"}
        assert [await b.store.effect_state(a.effect(call)) for call in "crg"] == ["unknown", "parked", "running"]

    async def test_a_sub_agents_call_has_its_doubt_and_its_context_in_the_root(self, begin):
        a, b = await begin("a", {"shop": 1}), await begin("b", {"shop": 1})
        child = await a.child("child")
        await child.start(identity=False)
        await child.doubt(identity=False)
        a.now += HOUR
        await a.add(ev.ContextSet({"shop": 2}))
        [rival] = (await b.ask(identity=False)).rivals
        assert (rival.root_id, rival.session_id, rival.key) == ("a", "child", ids.call_key("child", "c"))
        await child.resolve(True)
        assert await b.store.effect_state(child.effect()) == "done"

    async def test_a_happened_starts_the_windows(self, a, b):
        await a.start(amount=3, per=HOUR)
        await a.doubt()
        a.now = b.now = NOW + 48 * HOUR
        await a.resolve(True)
        [rival] = (await b.ask()).rivals
        assert (rival.state, rival.ended, rival.was_resolved) == ("done", a.now, True)
        assert await b.ask(order=8, amount=3, limit=5, per=HOUR) == Refusal(overdrawn={0: a.now})

    async def test_one_call_takes_the_place_of_one_that_is_ruled_out(self, a, b, begin):
        await a.start()
        await a.doubt()
        await a.resolve(False)
        assert await b.rivals() == {"a": "ruled_out"}
        in_place = {"passed": {a.effect(): "ruled_out"}, "replaces": (a.effect(),)}
        assert await b.ask(**in_place) is None
        await b.store.void_claim(b.claim_of(**in_place))
        assert await a.rivals(attempt=2) == {}
        await b.start(**in_place)
        assert await a.ask(attempt=2) == Refusal(replaced=True)
        assert await (await begin("third")).rivals(held_by=(a.effect(),)) == {"b": "running"}

    async def test_a_repeat_under_the_same_key_settles_the_earlier_call_and_counts_once(self, a, b):
        await a.start(amount=2)
        await a.doubt()
        await a.add(ev.CallResult("c", "refund", "", True, "unknown"))
        await a.start("again", amount=2, started={"key": "key-a-c"})
        await a.resolve(True, by="retry")
        await a.finish("again")
        assert await b.store.effect_state(a.effect()) == "done"
        assert await b.ask("d", 8, amount=3, limit=5) is None
        assert await b.ask("e", 9, amount=1, limit=5)

    async def test_an_undone_step_counts_for_nothing(self, a, b):
        step = ids.step_id("p", "step", "pay")
        await a.do(step, parent="p", amount=5, started={"undoable": True})
        assert await b.rivals() == {"a": "done"}
        await b.hold(a.effect(step), "done")
        assert await b.store.ended_holds() == []
        await a.add(ev.Proposed("u", "undo", "refund", {"order": 7}, "p", "pay"), ev.CallStarted("u", "refund"))
        await a.finish("u")
        assert len(await b.store.ended_holds()) == 1
        assert await b.store.effect_state(a.effect(step)) == "undone"
        assert await b.ask(amount=5, limit=5) is None

    async def test_a_partly_done_call_is_unknown_and_a_waiting_one_is_parked(self, a, b):
        await a.start(started={"resumable": True})
        await a.add(ev.CallWaiting("c", "refund", kind="operations", on=("step",)))
        assert await b.rivals() == {"a": "parked"}
        await a.add(ev.BodyEntered("c"))
        assert await b.rivals() == {"a": "running"}
        await a.doubt(kind="partial")
        await a.finish(is_error=True)
        assert await b.rivals() == {"a": "unknown"}

    async def test_a_forks_past_is_not_its_own_but_its_resolution_counts(self, a, b, store):
        await a.do("paid", 8, amount=2)
        await a.start()
        await a.doubt()
        fork = Script(store, "fork")
        copied = (await read_all(store, "a")).split(b"\n", 1)[1]
        first = fork.lines(ev.SessionStart(ev.FORMAT, "fork", "a", "nonce"))
        fork.seq = a.seq
        await store.create("fork", pieces(first, copied, fork.lines(ev.Forked("a"), a.doubt_of())))
        assert await b.ask("d", 9, amount=3, limit=5) is None
        assert [rival.id for rival in (await b.ask()).rivals] == [a.effect()]
        assert await store.effect_state(fork.effect("paid")) is None
        await fork.begin()
        await fork.end(ev.Resolved("c", True, "person"), ev.InFlightEnd("idle"))
        await a.resolve(False)
        assert await b.rivals() == {"a": "done"}

    async def test_a_journal_that_is_made_whole_brings_its_effects(self, a, store):
        moved = Script(store, "moved")
        asked = ev.Proposed("c", "step", "refund", {"order": 7}), ev.CallStarted("c", "refund", identity=("order",))
        first = moved.lines(ev.SessionStart(ev.FORMAT, "moved", "a", "n"), *asked)
        done = moved.lines(ev.CallResult("c", "refund", ""), ev.InFlightEnd("idle"))
        assert await a.rivals() == {}
        await store.create("moved", pieces(first, b"a damaged line\n", done))
        assert await a.rivals() == {"moved": "done"}
        await store.create("moved", pieces(first, moved.lines(ev.InFlightEnd("idle"))), replacing=10**6)
        assert await a.rivals() == {"moved": "unknown"}

    # Caps

    async def test_a_cap_counts_what_may_have_happened_in_its_window(self, a, b):
        cap = {"identity": False, "limit": 10, "per": 3 * HOUR}
        await a.do("done", 1, amount=3, **cap)
        a.now += HOUR
        await a.start("unknown", 2, amount=3, **cap)
        await a.doubt("unknown", 2, identity=False)
        await a.start("fails", 3, amount=4, **cap)
        b.now = a.now
        assert await b.ask(amount=3, **cap) == Refusal(overdrawn={0: NOW})
        assert await b.ask(amount=4, **cap) == Refusal(overdrawn={0: NOW + HOUR})
        assert await b.ask(amount=11, **cap) == Refusal(overdrawn={0: None})
        assert await b.ask(amount=10, only_check=True, tools=("mail",), **cap) is None
        await a.finish("fails", is_error=True)
        assert await b.ask(amount=5, **cap)
        assert await b.ask(amount=4, only_check=True, **cap) is None
        b.now = NOW + 3 * HOUR
        assert await b.ask(amount=7, only_check=True, **cap) is None
        assert await b.ask(amount=8, **cap)
        assert await b.ask(amount=5, **cap | {"per": None}) == Refusal(overdrawn={0: None})
        assert await a.ask("unknown", 2, attempt=2, amount=7, **cap) is None  # Each call counts once.

    async def test_a_total_does_not_overflow(self, a):
        for number in range(12):
            await a.do(f"c{number}", number, amount=10**18)
        assert await a.ask(order=99, amount=0, limit=10**18) == Refusal(overdrawn={0: None})

    # Holds

    async def test_a_hold_is_listed_from_when_its_effect_moves_until_it_is_answered(self, a, b, store):
        await a.start()
        child = await b.child("child")
        await b.hold(a.effect(), "running")
        await child.hold(a.effect(), "running", "k")
        assert await store.ended_holds() == []
        await a.doubt()
        assert await store.ended_holds() == [EndedHold("b", "h", "h.1"), EndedHold("b", "k", "k.1")]
        await b.add(ev.Released("k", "k.1"), ev.CallResult("h", "refund", "", True))
        await b.hold(a.effect(), "unknown", "later")
        assert await store.ended_holds() == await store.ended_holds() == []
        await a.resolve(False)
        assert await store.ended_holds() == [EndedHold("b", "later", "later.1")]

    async def test_a_hold_ends_with_its_effects_writer_or_session(self, a, b, store):
        await a.start(identity=False)
        await b.hold(a.effect(), "running")
        assert await store.ended_holds() == []
        await a.stop()
        assert len(await store.ended_holds()) == 1
        await b.add(ev.Released("h", "h.1"))
        await b.hold(a.effect(), "unknown", "k")
        assert await store.ended_holds() == []
        await store.delete("a")
        assert await store.ended_holds() == [EndedHold("b", "k", "k.1")]
        assert await store.effect_state(a.effect()) is None

    # Deletion

    async def test_a_deleted_session_leaves_only_what_holds_and_caps_need(self, begin, store, holds_text):
        a, b = await begin("a", {"user": SECRET}), await begin("b")
        a.now = NOW - 30 * HOUR
        await a.do("old", 1, amount=100, per=HOUR)
        await (await a.child("child")).do("for-ever", 2, started={"once": True})
        a.now = NOW
        await a.do("recent", 3, amount=4, per=HOUR)
        await a.do("repeatable", 4, started={"once": False})
        await a.start("lost", SECRET)
        await a.ask("unstarted", 6)
        await a.stop()
        assert len(await effects(SECRET, store=store)) == 5
        await store.delete("a")
        assert not holds_text(SECRET) and await effects(store=store) == []
        assert (await read_all(store, "a")).count(b'"retained"') == 3
        always = {"done_since": NOW - 999 * HOUR}
        found = [await b.rivals(order=order, **always) for order in (1, 2, 3, 4, SECRET, 6)]
        assert found == [{}, {"": "done"}, {"": "done"}, {}, {"": "unknown"}, {}]
        assert await b.ask(order=9, amount=2, limit=5, per=99 * HOUR) == Refusal(overdrawn={0: NOW})
        b.now += 25 * HOUR
        assert await b.rivals(order=SECRET) == {}

    async def test_a_tombstone_gives_up_what_is_no_longer_needed(self, a, store):
        a.now = datetime.now(UTC) - HOUR + timedelta(seconds=0.5)
        await a.do("soon", 1, identity=False, amount=1, per=HOUR)
        await a.do("never", 2, started={"once": True})
        await a.end()
        await store.delete("a")

        async def has_expired():
            await store.finish_deletions()
            return await store.effect_state(a.effect("soon")) is None

        await eventually(has_expired)
        assert (await read_all(store, "a")).count(b'"retained"') == 1
        assert (await store.effect_state(a.effect("never")), (await store.summary("a")).state) == ("done", "deleted")

    # Reading

    async def test_effects_are_listed_newest_first_with_their_text(self, begin, store):
        a = await begin("a", {"shop": "Straße"})
        child = await a.child("child")
        await a.add(ev.Decided("c", True, by="Ann Lee"))
        await child.do(order="ORD-4711")
        a.now += HOUR
        await a.start("lost", 47110, identity=False)
        await a.doubt("lost", 47110, identity=False)
        await a.resolve(True, "lost", content="[1]", form="json", person="bo")
        a.now += HOUR
        await a.start("open", 3)
        await a.do("reads", 4, identity=False, started={"read_only": True})
        await a.ask("claimed", 5)

        async def orders(words="", **filters):
            return [each.arguments["order"] for each in await effects(words, store=store, **filters)]

        assert await orders() == await orders("STRASSE order", tool="refund") == [3, 47110, "ORD-4711"]
        assert await orders("4711") == await orders("ord-4711 lee") == await orders(by="Ann Lee") == ["ORD-4711"]
        assert await orders("4711-ord") == await orders(by="Ann") == await orders(tool="\0") == []
        assert await orders(by="bo") == await orders(since=NOW + HOUR, until=a.now) == [47110]
        assert await orders(state="running") == await orders(limit=1) == [3]
        await a.stop()
        assert (await orders(state="running"), await orders(state="unknown")) == ([], [3])
        first = await page(store, EffectQuery(limit=2))
        [paid] = (last := await page(store, EffectQuery(limit=2, after=first.next))).effects
        assert last.next is None and paid == await effect(store, child.effect())
        assert (paid.session_id, paid.root_id, paid.seq, paid.at) == ("child", "a", 4, NOW)
        assert (paid.output, paid.context, paid.approved_by) == ("the result of c", {"shop": "Straße"}, ("Ann Lee",))
        assert (first.effects[1].output, first.effects[1].resolved_by) == ([1], "bo")

    async def test_a_root_is_found_by_the_words_of_its_present_context(self, begin, store):
        _, moved = await begin("a", {"shop": "North End"}), await begin("b", {"shop": "north"})
        assert sorted(await store.roots_with_context("NORTH", 5)) == ["a", "b"]
        await moved.add(ev.ContextSet({"shop": "south"}))
        assert await store.roots_with_context("shop north", 5) == ["a"]
        assert len(await store.roots_with_context("shop", 1)) == 1

    async def test_an_empty_store_has_an_empty_ledger(self, store):
        assert (await store.ended_holds(), await store.effect_state("\0")) == ([], None)
        assert await effects("a word", store=store) == []
