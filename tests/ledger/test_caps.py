"""Caps, and calls that need several approvers."""

import asyncio
from datetime import timedelta
from decimal import Decimal

import pytest

from outlast import Agent, CallRefused, Cap, Happened, Held, NotPending, ToolError, UsageError
from outlast.testing import Clock
from tests.ledger.shop import Shop
from tests.support.agents import Watched, call

DAY = timedelta(days=1)
DAILY = Cap(250, sum="cents", per=DAY)


def orders(*names, **arguments):
    return [{"order": name} | arguments for name in names]


async def test_the_calls_of_one_reply_and_of_many_sessions_pass_no_cap(any_store):
    shop = Shop(any_store, caps=[DAILY])
    results = await asyncio.gather(*(shop.ask(id, *orders(f"{id}1", f"{id}2", f"{id}3")) for id in "abc"))
    pending = [each for result in results for each in result.pending]
    assert len(shop.paid) == 2 and [(each.kind, each.over_cap) for each in pending] == [("approval", True)] * 7
    assert pending[0].message == "This call would pass the cap of 250 on cents in 1 day."
    await shop.session(pending[0].session_id).approve(pending[0].id)
    await shop.session(pending[0].session_id).resume()
    assert len(shop.paid) == 3


async def test_a_sub_agents_call_counts_once_its_doubt_is_resolved(any_store):
    shop = Shop(any_store, caps=[Cap(1)])
    shop.faults.append(TimeoutError())
    helper = Agent(Watched([call("refund", order="7")], "Done."), name="helper", tools=[shop.refund])
    lead = Agent(Watched([call("helper", message="Refund it.")], "Done."), subagents=[helper])
    session = lead.session("first", store=any_store)
    [doubt] = (await session.run("Go")).unknown
    await session.resolve(doubt.id, Happened("Refunded."))
    assert (await shop.held("second", order="8")).over_cap and shop.paid == ["7"]


async def test_each_customer_has_a_sliding_window(tmp_path):
    shop = Shop(tmp_path, caps=[Cap(1, by=["context.customer"], per=DAY)])
    with Clock() as clock:
        await shop.ask("a", context={"customer": 1})
        await shop.ask("b", context={"customer": 2})
        clock.advance(timedelta(hours=23))
        await shop.held("c", context={"customer": 1})
        clock.advance(timedelta(hours=2))
        await shop.ask("d", context={"customer": 1})
    assert len(shop.paid) == 3


@pytest.mark.parametrize(("fault", "counts"), [(ToolError("No."), False), (TimeoutError(), True)])
async def test_a_doubt_counts_and_a_failure_does_not(any_store, fault, counts):
    shop = Shop(any_store, caps=[Cap(1)])
    shop.faults.append(fault)
    await shop.ask("a")
    assert bool((await shop.ask("b", order="8")).pending) == counts


@pytest.mark.parametrize("cents", [251, None, 10**30])
async def test_an_amount_above_the_limit_or_with_no_number_always_needs_approval(tmp_path, cents):
    shop = Shop(tmp_path, caps=[Cap(250, sum="cents", per=DAY, wait=True)])
    await shop.ask("negative", cents=-10_000)
    await shop.session("s").approve((await shop.held("s", cents=cents)).id)
    assert len(shop.paid) == 1 and (await shop.session("s").resume()).output == "Done." and len(shop.paid) == 2


async def test_an_approval_that_knew_nothing_of_the_cap_does_not_lift_it(tmp_path):
    shop = Shop(tmp_path, caps=[DAILY], approval=True)
    session = shop.session("s")
    for pending in (await shop.ask("s", *orders("1", "2", "3"))).pending:
        await session.approve(pending.id)
    [over] = (await session.resume()).pending
    assert len(shop.paid) == 2 and over.over_cap
    both = await shop.held("later", order="4")
    await shop.session("later").approve(both.id)
    assert both.over_cap and (await shop.session("later").resume()).output == "Done."


@pytest.mark.parametrize("wait", [False, True])
async def test_an_approval_lifts_only_the_caps_that_it_was_asked_about(tmp_path, wait):
    shop = Shop(tmp_path, caps=[DAILY, Cap(1, per=3600, wait=wait)])
    with Clock() as clock:
        session, large = shop.session("s"), await shop.held("s", cents=300)
        await shop.ask("other", order="8")
        await session.approve(large.id)
        result = await session.resume()
        assert shop.paid == ["8"] and bool(result.wake_at) == wait
        await session.approve(result.pending[0].id) if result.pending else clock.advance(timedelta(hours=2))
        assert (await session.resume()).output == "Done." and shop.paid == ["8", "7"]


@pytest.mark.parametrize(("limit", "paid"), [(Decimal("250.00"), ["7"]), (200, [])])
async def test_an_approval_lifts_its_cap_however_a_deploy_writes_it_but_not_a_lower_one(tmp_path, limit, paid):
    before = Shop(tmp_path, caps=[DAILY])
    await before.session("s").approve((await before.held("s", cents=300)).id)
    after = Shop(tmp_path, caps=[Cap(limit, sum="cents", per=86_400)])
    await after.session("s").resume()
    assert after.paid == paid


async def test_an_edit_is_judged_again_by_the_caps(tmp_path):
    shop = Shop(tmp_path, caps=[DAILY])
    session, pending = shop.session("s"), await shop.held("s", cents=300)
    await session.approve(pending.id, arguments={"order": "7", "cents": 900})
    [pending] = (await session.resume()).pending
    await session.approve(pending.id, arguments={"order": "7", "cents": 200})
    assert shop.paid == [] and (await session.resume()).output == "Done." and shop.paid == ["7"]


async def test_with_wait_a_call_takes_its_turn_and_has_not_started(any_store):
    shop = Shop(any_store, caps=[Cap(2, per=timedelta(minutes=10), wait=True)])
    with Clock() as clock:
        result = await shop.ask("s", *orders(*"12345"))
        with pytest.raises(CallRefused, match="rate limit"):
            await shop.guard.call(shop.refund, {"order": "6"}, scope="job")
        for paid in 2, 4:
            assert (len(shop.paid), result.pending, result.unknown) == (paid, [], []) and result.wake_at
            clock.advance(timedelta(minutes=10, seconds=1))
            result = await shop.session("s").resume()
    assert result.output == "Done." and sorted(shop.paid) == list("12345")


async def test_a_short_wait_for_its_turn_needs_no_resume(tmp_path):
    shop = Shop(tmp_path, caps=[Cap(1, per=0.05, wait=True)])
    assert (await shop.ask("s", *orders("1", "2"))).output == "Done."
    await shop.guard.call(shop.refund, {"order": "3"}, scope="job")
    assert len(shop.paid) == 3


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Cap(1, sum="euros"), "'euros', which is not among"), (lambda: Cap(1, by=["user"]), "'user'"),
        (lambda: Cap(1, wait=True), "needs per"), (lambda: Cap(-1), "limit"), (lambda: Cap(1, per=0), "per is"),
        (lambda: 5, "list of Cap"),
    ],
)  # fmt: skip
def test_a_bad_cap_is_refused_where_the_tool_is_defined(make, cause):
    with pytest.raises(UsageError, match=cause):
        Shop(None, caps=[make()])


async def test_two_approvers_are_two_different_names(any_store):
    shop = Shop(any_store, approval=2)
    session, pending = shop.session("s"), await shop.held("s")
    await session.approve(pending.id, by="Ann")
    for name in " ann", None:
        with pytest.raises(UsageError, match=r"2 people, each by name\. It has that of Ann"):
            await session.approve(pending.id, by=name)
    [still] = (await session.resume()).pending
    assert (still.id, still.approvers, still.approved_by, shop.paid) == (pending.id, 2, ("Ann",), [])
    await session.approve(pending.id, by="Bo")
    assert (await session.resume()).output == "Done." and shop.contexts[0].approved_by == ("Ann", "Bo")


async def test_one_person_who_clicks_twice_at_once_counts_once(any_store):
    shop = Shop(any_store, approval=2)
    pending = await shop.held("s")
    await asyncio.gather(*(shop.session("s").approve(pending.id, by="Ann") for _ in range(3)), return_exceptions=True)
    assert (await shop.session("s").resume()).pending[0].approved_by == ("Ann",) and shop.paid == []


@pytest.mark.parametrize("verb", ["approve", "deny"])
async def test_an_approval_is_no_longer_pending_once_its_call_is_in_doubt(tmp_path, verb):
    shop = Shop(tmp_path, approval=True)
    session, pending = shop.session("s"), await shop.held("s")
    await session.approve(pending.id)
    shop.faults.append(TimeoutError())
    await session.resume()
    with pytest.raises(NotPending):
        await getattr(session, verb)(pending.id)
    assert shop.paid == ["7"] and [each.kind for each in await session.pending()] == ["unknown_outcome"]


async def test_one_denial_ends_it(tmp_path):
    shop = Shop(tmp_path, approval=2)
    session, pending = shop.session("s"), await shop.held("s")
    await session.approve(pending.id, by="Ann")
    await session.deny(pending.id, by="Bo")
    with pytest.raises(NotPending):
        await session.approve(pending.id, by="Cy")
    assert (await session.resume()).output == "Done." and shop.paid == []


@pytest.mark.parametrize("first", [500, 5000])
async def test_an_edit_starts_the_count_again(tmp_path, first):
    shop = Shop(tmp_path, approval=lambda arguments: 2 if arguments["cents"] > 1000 else 1)
    session, pending = shop.session("s"), await shop.held("s", cents=first)
    if pending.approvers == 2:
        await session.approve(pending.id, by="Ann")
    await session.approve(pending.id, by="Bo", arguments={"order": "7", "cents": 9000})
    [again] = (await session.resume()).pending
    assert (again.approvers, again.approved_by, shop.paid) == (2, ("Bo",), [])
    await session.approve(again.id, by="Ann")
    assert (await session.resume()).output == "Done." and shop.contexts[0].approved_by == ("Bo", "Ann")


async def test_the_guard_has_caps_and_second_approvers_too(tmp_path):
    shop = Shop(tmp_path, caps=[Cap(1)], approval=2)
    for order in "78":
        for name in "Ann", "Bo":
            with pytest.raises(Held) as held:
                await shop.guard.call(shop.refund, {"order": order}, scope="job")
            assert held.value.pending.over_cap == (order == "8")
            await shop.guard.session("job").approve(held.value.pending.id, by=name)
        await shop.guard.call(shop.refund, {"order": order}, scope="job")
    assert shop.paid == ["7", "8"] and shop.contexts[1].approved_by == ("Ann", "Bo")
