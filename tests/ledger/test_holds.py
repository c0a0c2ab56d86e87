"""One action, once, across sessions. Every test is judged by what was paid."""

import asyncio
from datetime import timedelta

import pytest

from outlast import (
    Agent,
    CallRefused,
    Guard,
    Happened,
    Held,
    NotHappened,
    Runner,
    Schedule,
    ToolContext,
    ToolError,
    UsageError,
    effects,
    tool,
)
from outlast.core.calls import claiming
from outlast.testing import Clock
from tests.ledger.shop import Shop
from tests.support.agents import Crash, events_of, until

ORDER = {"identity": ["order"]}


async def test_a_second_session_is_held_and_learns_nothing_of_the_first(any_store):
    shop = Shop(any_store, **ORDER)
    await shop.ask("chat", note="private note")
    pending = await shop.held("mail", note="other words")
    assert (pending.kind, pending.earlier.session_id, pending.earlier.output) == ("repeat", "chat", "secret receipt 1")
    await shop.session("mail").deny(pending.id)
    assert (await shop.session("mail").resume()).output == "Done." and shop.paid == ["7"]
    told = repr(await events_of(shop.session("mail"))) + shop.model.seen
    assert not any(text in told for text in ("secret receipt", "private note", "'chat'", shop.keys[0]))


async def test_only_an_operator_is_shown_the_earlier_call(tmp_path):
    shop = Shop(tmp_path, **ORDER)
    await shop.ask("chat")
    assert (await shop.held("mail", created_by="ann")).earlier is None
    assert (await shop.session("mail", created_by="ann").pending())[0].earlier is None
    assert (await shop.session("mail").pending())[0].earlier.session_id == "chat"
    assert [event async for event in shop.session("mail").stream()][-1].result.pending[0].earlier is None


async def test_approving_a_repeat_frees_it_from_one_effect_and_is_no_approval_of_the_call(tmp_path):
    shop = Shop(tmp_path, approval=lambda arguments: arguments["note"] == "large", **ORDER)
    await shop.ask("chat")
    await shop.session("mail").approve((await shop.held("mail", note="large")).id)
    [approval] = (await shop.session("mail").resume()).pending
    await shop.session("third").approve((await shop.held("third")).id)
    await shop.session("third").resume()
    await shop.session("mail").approve(approval.id)
    [again] = (await shop.session("mail").resume()).pending
    assert (approval.kind, again.kind, again.earlier.session_id, shop.paid) == (
        "approval",
        "repeat",
        "third",
        ["7"] * 2,
    )


@pytest.mark.parametrize(
    ("approval", "edit", "names"),
    [(False, None, ("Ann",)), (True, None, ("Ann", "Bo")), (True, {"order": "8"}, ("Bo",))],
)
async def test_a_tool_is_told_who_approved_its_repeat_unless_it_was_edited_since(tmp_path, approval, edit, names):
    shop = Shop(tmp_path, approval=lambda arguments: arguments["note"] == "again" and approval, **ORDER)
    await shop.ask("chat")
    session = shop.session("mail")
    await session.approve((await shop.held("mail", note="again")).id, by="Ann")
    for pending in (await session.resume()).pending:
        await session.approve(pending.id, by="Bo", arguments=edit)
        await session.resume()
    newest, _ = await effects(store=tmp_path)
    assert [context.approved_by for context in shop.contexts] == [(), names] and newest.approved_by == names


async def test_a_guarded_tool_is_told_who_approved_it_in_spite_of_a_doubt(tmp_path):
    shop = Shop(tmp_path)
    shop.faults.append(TimeoutError())
    with pytest.raises(TimeoutError):
        await shop.guard.call(shop.refund, {"order": "7"}, scope="job")
    with pytest.raises(Held) as held:
        await shop.guard.call(shop.refund, {"order": "7"}, scope="job")
    await shop.guard.session("job").approve(held.value.pending.id, by="Ann")
    await shop.guard.call(shop.refund, {"order": "7"}, scope="job")
    assert [context.approved_by for context in shop.contexts] == [(), ("Ann",)]


async def test_twenty_sessions_that_ask_at_once_pay_once(any_store):
    shop = Shop(any_store, **ORDER)
    results = await asyncio.gather(*(shop.ask(f"s{n}") for n in range(20)))
    assert shop.paid == ["7"] and sorted(result.status for result in results) == ["completed", *["waiting"] * 19]


@pytest.mark.parametrize(
    ("once", "hours", "session", "held"),
    [
        (None, 23, "other", True), (None, 25, "other", False), (None, 0, "first", False), (False, 0, "other", False),
        (True, 9000, "other", True), (True, 0, "first", True),
        (timedelta(hours=2), 1, "first", True), (timedelta(hours=2), 3, "other", False),
    ],
)  # fmt: skip
async def test_how_long_a_success_holds(tmp_path, once, hours, session, held):
    shop = Shop(tmp_path, once=once, **ORDER)
    with Clock() as clock:
        await shop.ask("first")
        clock.advance(timedelta(hours=hours))
        assert bool((await shop.ask(session, note="again")).pending) == held
    assert len(shop.paid) == 2 - held


async def test_the_context_keeps_tenants_apart_and_a_missing_key_is_an_error(tmp_path):
    shop = Shop(tmp_path, identity=["context.shop", "order"])
    for id, name in [("a", "north"), ("b", "south")]:
        await shop.ask(id, context={"shop": name, "chat": id})
    await shop.held("c", context={"shop": "north"})
    with pytest.raises(Held):
        await Guard(tmp_path, context={"shop": "south"}).call(shop.refund, {"order": "7"}, scope="job")
    await shop.ask("d")
    assert shop.paid == ["7", "7"] and "needs 'shop' from the session's context" in shop.model.results[0]


@pytest.mark.parametrize(("fault", "paid", "pending"), [(None, 1, 1), (ToolError("No."), 2, 0), (KeyError(), 1, 1)])
async def test_a_running_match_is_waited_for_and_then_judged_afresh(any_store, fault, paid, pending):
    shop = Shop(any_store, **ORDER)
    first = await shop.running()
    second = asyncio.create_task(shop.ask("second"))
    await until(lambda: len(shop.model.requests) == 2)
    await asyncio.sleep(0.05)
    assert shop.paid == ["7"] and not second.done()
    shop.faults += filter(None, [fault])
    shop.may_finish.set()
    await first
    assert (len((await second).pending), len(shop.paid)) == (pending, paid)


async def test_a_runner_releases_a_call_that_gave_up_waiting(any_store, monkeypatch):
    monkeypatch.setattr(claiming, "RUNNING_SECONDS", 0)
    shop = Shop(any_store, once=False, **ORDER)
    first = await shop.running()
    assert (await shop.held("second")).earlier.state == "running"
    async with Runner(shop.agent, store=any_store):
        shop.may_finish.set()
        await first
        await until(lambda: len(shop.paid) == 2)


@pytest.mark.parametrize("options", [ORDER, {}, ORDER | {"once": False}])
async def test_happened_never_releases_a_held_call(tmp_path, options):
    shop = Shop(tmp_path, **options)
    unknown = await shop.doubt()
    assert (await shop.held("second")).earlier.state == "unknown"
    await shop.session("first").resolve(unknown.id, Happened("secret receipt"))
    assert (await shop.session("second").resume()).output == "Done." and shop.paid == ["7"]
    assert "has already been done" in shop.model.results[0] and "secret" not in shop.model.seen


@pytest.mark.parametrize("options", [ORDER, {}])
async def test_after_not_happened_one_held_call_runs_in_its_place_and_it_never_runs_again(any_store, options):
    shop = Shop(any_store, if_interrupted="ask", **options)
    with Clock() as clock:
        unknown = await shop.doubt()
        for id in "second", "third":
            await shop.held(id)
        await shop.session("first").resolve(unknown.id, NotHappened())
        results = await asyncio.gather(shop.session("second").resume(), shop.session("third").resume())
        clock.advance(timedelta(days=2))
        assert (await shop.session("first").resume()).output == "Done."
    assert shop.keys == [unknown.idempotency_key] * 2
    assert sorted(result.status for result in results) == ["completed", "waiting"]


async def test_a_second_attempt_and_the_call_that_it_held_do_not_both_run(any_store, monkeypatch):
    shop = Shop(any_store, if_interrupted="ask")
    unknown, first = await shop.doubt(), shop.session("first")
    await shop.held("second")
    await first.resolve(unknown.id, NotHappened())
    claim = first.store.claim

    async def overtaken(wanted):
        refusal = await claim(wanted)
        if wanted.root_id == "first":  # It may start, and has not yet written that down.
            await shop.session("second").resume()
        return refusal

    monkeypatch.setattr(first.store, "claim", overtaken)
    monkeypatch.setattr(claiming, "RUNNING_SECONDS", 0)
    assert (await first.resume()).output == "Done." and len(shop.paid) == 2


async def test_a_fork_is_held_by_an_attempt_that_came_after_the_one_that_it_ruled_out(tmp_path):
    shop = Shop(tmp_path, if_interrupted="ask", **ORDER)
    unknown, first = await shop.doubt(), shop.session("first")
    fork = await first.fork((await first.checkpoints())[0], "fork")
    for session in first, fork:
        await session.resolve(unknown.id, NotHappened())
    shop.faults.append(TimeoutError())
    await first.resume()
    assert (await shop.held("fork")).earlier.state == "unknown" and len(shop.paid) == 2


async def test_a_success_does_not_expire_while_its_match_waits_for_approval(tmp_path):
    shop = Shop(tmp_path, approval=True, **ORDER)
    with Clock() as clock:
        for id, pending in [(id, await shop.held(id)) for id in ("friday", "monday")]:
            await shop.session(id).approve(pending.id)
            result = await shop.session(id).resume()
            clock.advance(timedelta(days=3))
    assert shop.paid == ["7"] and result.pending[0].earlier.session_id == "friday"


async def test_a_success_does_not_expire_while_its_match_is_held(tmp_path, monkeypatch):
    monkeypatch.setattr(claiming, "RUNNING_SECONDS", 0)
    shop = Shop(tmp_path, **ORDER)
    with Clock() as clock:
        first = await shop.running()
        await shop.held("second")
        shop.may_finish.set()
        await first
        clock.advance(timedelta(days=3))
        assert (await shop.session("second").resume()).pending and shop.paid == ["7"]


async def test_a_success_does_not_expire_while_its_match_is_dead(tmp_path):
    shop = Shop(tmp_path, concurrency=1, **ORDER)
    with Clock() as clock:
        await shop.ask("first")
        shop.faults.append(Crash())
        with pytest.raises(Crash):
            await shop.ask("second", {"order": "8"}, {"order": "7"})
        clock.advance(timedelta(days=3))
        result = await shop.session("second").resume()
    assert shop.paid == ["7", "8"] and "repeat" in [pending.kind for pending in result.pending]


@pytest.mark.parametrize("within", ["a step", "the body"])
async def test_a_suspended_body_holds_equal_arguments_with_no_identity(any_store, within):
    shop, reached, suspended = Shop(any_store), asyncio.Event(), asyncio.Event()

    @tool(resumable=True)
    async def settle(order: str, ctx: ToolContext) -> str:
        await ctx.step("refund", shop.refund, order=order)
        if not reached.is_set():
            await (ctx.step("slow", slow) if within == "a step" else slow())
        await ctx.step("thank", shop.refund, order="thanks")
        return "Settled."

    async def slow() -> None:
        reached.set()
        await (suspended.wait() if within == "a step" else asyncio.sleep(60))

    shop.agent = Agent(shop.model, tools=[settle])
    first = asyncio.create_task(shop.ask("first", tool="settle"))
    await reached.wait()
    await shop.session("first").suspend(grace=10 if within == "a step" else 0)
    while not await events_of(shop.session("first"), "suspend"):
        await asyncio.sleep(0.01)
    suspended.set()
    assert (await first).status == "suspended"
    result = await shop.ask("second", tool="settle")
    assert shop.paid == ["7"] and result.pending[0].earlier.session_id == "first"
    assert (await shop.session("first").resume()).output == "Done."
    assert (await shop.session("second").resume()).pending and shop.paid == ["7", "thanks"]


async def test_a_body_whose_process_died_holds_equal_arguments_with_no_identity(any_store):
    shop = Shop(any_store)
    shop.body_faults.append(Crash())
    with pytest.raises(Crash):
        await shop.ask("first", tool="settle")
    assert (await shop.held("second", tool="settle")).earlier.session_id == "first"
    assert (await shop.session("first").resume()).output == "Done."
    assert (await shop.session("second").resume()).pending and shop.paid == ["7"]


async def test_with_no_identity_only_a_recent_doubt_with_equal_arguments_and_context_holds(tmp_path):
    shop = Shop(tmp_path)
    with Clock() as clock:
        await shop.ask("success", order="8")
        await shop.doubt()
        await shop.held("equal", cents=100)
        for id, other in [("a", {"note": "b"}), ("b", {"context": {"user": 1}}), ("c", {"order": "8"})]:
            assert (await shop.ask(id, **other)).status == "completed"
        clock.advance(timedelta(hours=25))
        assert (await shop.ask("late")).status == "completed"


@pytest.mark.parametrize("options", [ORDER, {}])
async def test_a_call_whose_session_nobody_has_resumed_is_in_doubt(any_store, options):
    shop = Shop(any_store, **options)
    shop.faults.append(Crash())
    with pytest.raises(Crash):
        await shop.ask("first")
    assert (await shop.held("second")).earlier.state == "unknown" and shop.paid == ["7"]


@pytest.mark.parametrize("found", [Happened("secret receipt"), NotHappened()])
async def test_its_own_agent_verifies_the_earlier_call_with_that_sessions_deps(tmp_path, found):
    asked = []

    def verify(ctx, arguments):
        asked.append((ctx.deps, ctx.session_id, arguments["note"]))
        return found

    options = {"verify": verify, "settle": 60, **ORDER}
    shop = Shop(tmp_path, {"deps_from": lambda context: context["bank"]}, **options)
    shop.faults.append(Crash())
    with pytest.raises(Crash):
        await shop.ask("first", context={"bank": "A"}, note="first")
    await Shop(tmp_path, {"name": "stranger"}, **options).held("other")
    assert asked == []
    with Clock() as clock:
        result = await shop.ask("second", context={"bank": "B"})
        assert shop.paid == ["7"] and bool(result.wake_at) == isinstance(found, NotHappened)
        clock.advance(timedelta(seconds=61))
        await shop.session("second").resume()
    assert set(asked) == {("A", "first", "first")} and len(shop.paid) == 1 + isinstance(found, NotHappened)


async def test_agents_steps_and_guards_hold_each_other(any_store):
    shop = Shop(any_store, **ORDER)
    await shop.ask("workflow", tool="settle")
    await shop.guard.call(shop.refund, {"order": "8"}, scope="job")
    with pytest.raises(Held) as held:
        await shop.guard.call(shop.refund, {"order": "7"}, scope="job")
    assert held.value.pending.earlier is None and "secret" not in str(held.value)
    assert [(await shop.held(f"s{n}", order="8", tool=name)).kind for n, name in enumerate(["refund", "settle"])] == [
        "repeat"
    ] * 2
    await shop.guard.session("job").deny(held.value.pending.id)
    with pytest.raises(CallRefused):
        await shop.guard.call(shop.refund, {"order": "7"}, scope="job")
    assert shop.paid == ["7", "8"]


async def test_a_step_that_was_undone_holds_nothing(tmp_path):
    shop = Shop(tmp_path, undo=lambda ctx, arguments, output: shop.paid.pop(), once=True, **ORDER)
    await shop.ask("workflow", tool="settle", fail=True)
    assert (await shop.ask("second")).status == "completed" and shop.paid == ["7"]


async def test_a_renamed_tool_is_held_by_its_old_calls(tmp_path):
    await (shop := Shop(tmp_path, **ORDER)).ask("first")
    renamed = tool(shop.refund.function, name="pay_back", aliases=["refund"], **ORDER)
    with pytest.raises(Held):
        await shop.guard.call(renamed, {"order": "7"}, scope="job")


async def test_a_call_is_not_held_by_the_one_that_it_runs_inside(tmp_path):
    inner = Shop(tmp_path, **ORDER)

    @tool(name="refund", **ORDER)
    async def outer(order: str) -> str:
        return await inner.guard.call(inner.refund, {"order": order}, scope="inner")

    assert await inner.guard.call(outer, {"order": "7"}, scope="outer") == "secret receipt 1"


@pytest.mark.parametrize(("once", "paid"), [(None, 2), (True, 1)])
async def test_an_hourly_job_is_meant_to_repeat_unless_its_tool_has_once(tmp_path, once, paid):
    hourly = Schedule("hourly", "0 * * * *", '[{"order": "7"}]')
    shop = Shop(tmp_path, {"schedules": [hourly]}, once=once, **ORDER)
    ends = []
    with Clock() as clock:
        async with Runner(shop.agent, store=tmp_path, on_event=lambda id, e: e.type == "finished" and ends.append(id)):
            for firings in 1, 2:
                clock.advance(timedelta(hours=1))
                await until(lambda: len(set(ends)) == firings)  # noqa: B023
    assert len(shop.paid) == paid


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"once": True}, "needs an identity"), ({"once": -1, **ORDER}, "once must be")],
)
def test_a_bad_option_is_refused_where_the_tool_is_defined(options, cause):
    with pytest.raises(UsageError, match=cause):
        Shop(None, **options)


async def test_a_second_refund_that_a_person_approves_has_a_key_of_its_own(any_store):
    shop = Shop(any_store, **ORDER)
    shop.faults.append(TimeoutError())
    unknown = await shop.held("first", {"order": "7"}, {"order": "7"})
    await shop.session("first").resolve(unknown.id, NotHappened())
    await shop.ask("second")
    for _ in range(2):
        for pending in (await shop.session("first").resume()).pending:
            await shop.session("first").approve(pending.id)
    await shop.session("first").resume()
    assert shop.keys[:2] == [unknown.idempotency_key] * 2 and len(shop.keys) == 3
    assert shop.keys[2] != unknown.idempotency_key


async def test_once_asks_nobody_again_about_a_call_that_was_held_until_the_first_was_resolved(any_store):
    shop = Shop(any_store, once=True, **ORDER)
    await shop.doubt()
    await shop.session("first").resolve((await shop.held("first")).id, Happened("Refunded."))
    assert (await shop.session("first").resume()).output == "Done." and "Refunded." in shop.model.results[-1]
    assert (await shop.held("first")).kind == "repeat" and shop.paid == ["7"]
