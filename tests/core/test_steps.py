"""Resumable tools: steps, their replay, and undoing them."""

import asyncio
from datetime import date

import pytest

from outlast import (
    Agent,
    Happened,
    NotHappened,
    NotPending,
    Session,
    StepFailed,
    ToolContext,
    UsageError,
    complete,
    tool,
)
from outlast.errors import ToolError
from outlast.testing import Clock
from tests.support.agents import Crash, Watched, call, events_of
from tests.support.depot import SHIP, Depot

nested = pytest.mark.parametrize("nested", [False, True], ids=["root", "sub-agent"])


def in_order(depot, *names, then=None, **options):
    async def body(ctx):
        for name in names:
            await ctx.step(name, depot.effect(name, **options), order="7")
        return await then(ctx) if then else "Shipped."

    return body


async def crash(work):
    with pytest.raises(Crash):
        await work


async def fail(ctx):
    raise ValueError("no truck")


async def sleep(ctx):
    await ctx.sleep("nap", 3600)
    return "Shipped."


@nested
async def test_a_crash_puts_only_the_running_step_in_doubt(any_store, nested):
    depot = Depot(any_store, bill=[Crash()])
    session = depot.deploy(in_order(depot, "book", "bill", "mail"), nested=nested)
    await crash(session.run("Go"))
    result = await session.resume()
    [pending] = result.pending
    assert (pending.kind, pending.tool, result.unknown) == ("unknown_outcome", "bill", [pending])
    await Session("s", store=any_store).resolve(pending.id, Happened())
    assert (await session.resume()).status == "completed"
    assert (depot.ledger, depot.model.results) == (["book", "bill", "mail"], ["Shipped."])


@pytest.mark.parametrize(("options", "runs"), [({"verify": True}, 1), ({"if_interrupted": "retry"}, 2)])
async def test_a_steps_policy_and_verify_apply(tmp_path, options, runs):
    depot = Depot(tmp_path, book=[Crash()])
    session = depot.deploy(in_order(depot, "book", **options))
    await crash(session.run("Go"))
    assert (await session.resume()).status == "completed"
    assert (len(depot.ledger), len(depot.keys)) == (runs, 1)


async def test_a_new_prompt_asks_the_verify_of_a_step(tmp_path):
    depot = Depot(tmp_path, book=[Crash()])
    session = depot.deploy(in_order(depot, "book", "bill", verify=True))
    await crash(session.run("Go"))
    [partly] = (await session.run("Hi")).unknown
    assert partly.tool == "ship" and "ran and was not undone" in depot.model.results[0] and depot.ledger == ["book"]


async def test_values_and_failures_are_alike_on_every_run(tmp_path):
    seen = []

    def broken():
        raise ToolError("gone")

    async def body(ctx):
        seen.append([await ctx.step("value", lambda value=value: value) for value in ((1, 2), "3", None, date.max)])
        for name, function in (("broken", broken), ("odd", lambda: object()), ("big", lambda: "x" * 2**21)):
            with pytest.raises(StepFailed) as raised:
                await ctx.step(name, function)
            seen.append(str(raised.value))
        await ctx.wait("go")

    session = Depot(tmp_path).deploy(body)
    await session.run("Go")
    await session.signal("go")
    await session.resume()
    assert seen[:4] == seen[4:] and seen[0] == [[1, 2], "3", None, "9999-12-31"]
    assert "gone" in seen[1] and "JSON" in seen[2] and "limit" in seen[3]


async def test_a_steps_approval_waits_and_a_denial_raises(tmp_path):
    depot = Depot(tmp_path)
    session = depot.deploy(in_order(depot, "book", "bill", approval=True, undo=True))
    await session.approve((await session.run("Go")).pending[0].id)
    [pending] = (await session.resume()).pending
    await session.deny(pending.id, "too dear")
    assert (await session.resume()).unknown == []
    assert (pending.tool, depot.ledger) == ("bill", ["book", "unbook"]) and "too dear" in depot.model.results[0]


async def test_gathered_steps_replay_in_the_order_of_the_journal(tmp_path):
    orders, fast_done = [], asyncio.Event()

    async def slow():
        await fast_done.wait()

    async def body(ctx):
        order = []

        async def branch(name, function):
            await ctx.step(name, function)
            order.append(name)
            fast_done.set()

        await asyncio.gather(branch("slow", slow), branch("fast", lambda: None), ctx.wait("go"))
        orders.append(order)

    session = Depot(tmp_path).deploy(body)
    assert (await session.run("Go")).status == "waiting"  # Only once the slow step has ended.
    assert await session.pending() == []
    await session.signal("go")
    await session.resume()
    assert orders == [["fast", "slow"]] and len(await events_of(session, "call_started")) == 3


async def test_a_branch_that_is_on_its_way_to_a_step_is_not_suspended(tmp_path):
    depot = Depot(tmp_path)

    async def body(ctx):
        async def later():
            await asyncio.sleep(0.2)
            await ctx.step("book", depot.effect("book"))

        await asyncio.gather(later(), ctx.wait("go"))

    assert ((await depot.deploy(body).run("Go")).status, depot.ledger) == ("waiting", ["book"])


async def test_no_step_starts_while_a_body_unwinds(tmp_path):
    depot = Depot(tmp_path)

    async def body(ctx):
        try:
            await ctx.wait("go")
        finally:
            await ctx.step("clean", depot.effect("clean"))

    session = depot.deploy(body)
    assert ((await session.run("Go")).pending, depot.ledger) == ([], [])
    await session.signal("go")
    await session.resume()
    assert depot.ledger == ["clean"]


# Deploys during a wait


async def sleeping(store, clock, **options):
    depot = Depot(store)
    await depot.deploy(in_order(depot, "book", then=sleep, undo=True), **options).run("Go")
    clock.advance(3600)
    return depot


async def test_new_code_may_add_and_drop_steps(tmp_path):
    with Clock() as clock:
        depot = await sleeping(tmp_path, clock)
        assert (await depot.deploy(in_order(depot, "check", "mail", then=sleep)).resume()).status == "completed"
    assert depot.ledger == ["book", "check", "mail"]


async def test_the_approval_of_a_step_that_new_code_has_dropped_is_no_longer_pending(tmp_path):
    depot = Depot(tmp_path)

    async def before(ctx):
        await asyncio.gather(ctx.step("book", depot.effect("book", approval=True)), ctx.wait("go"))

    assert len((await depot.deploy(before).run("Go")).pending) == 1
    session = depot.deploy(sleep)
    await session.signal("go")
    assert ((await session.resume()).status, await session.pending()) == ("waiting", [])


async def swallow(ctx):
    try:
        await ctx.wait("never")
    except BaseException:
        return "Shipped."


@nested
@pytest.mark.parametrize("fault", ["other arguments", "before it reached", "caught the CancelledError"])
async def test_a_bad_deploy_runs_nothing_and_undoes_nothing(tmp_path, fault, nested):
    with Clock() as clock:
        depot = await sleeping(tmp_path, clock, nested=nested)

        async def other(ctx):
            await asyncio.gather(
                ctx.step("new", depot.effect("new")), ctx.step("book", depot.effect("book"), order="8")
            )

        bad = {"other arguments": other, "before it reached": fail}.get(fault, swallow)
        [pending] = (await depot.deploy(bad, nested=nested).resume()).pending
        assert depot.ledger == ["book"] and fault.replace("other arguments", '"order":"8"') in pending.message
        mended = depot.deploy(in_order(depot, "book", then=sleep, undo=True), nested=nested)
        await mended.approve(pending.id)
        result = await mended.resume()
    assert (result.status, result.unknown, depot.ledger) == ("completed", [], ["book"])


async def test_a_renamed_step_is_not_run_again_unasked(tmp_path):
    with Clock() as clock:
        depot = await sleeping(tmp_path, clock)
        renamed = depot.deploy(lambda ctx: ctx.step("reserve", depot.effect("book"), order="7"))
        [pending] = (await renamed.resume()).pending
    assert depot.ledger == ["book"] and "'book'" in pending.message


async def test_a_body_that_keeps_dying_is_given_to_a_person_who_may_give_it_up(tmp_path):
    depot = Depot(tmp_path)

    async def die(ctx):
        raise Crash

    session = depot.deploy(in_order(depot, "book", then=die, undo=True))
    await crash(session.run("Go"))
    for _ in range(3):
        await crash(session.resume())
    await session.deny((await session.resume()).pending[0].id)
    [partly] = (await session.resume()).unknown
    assert (
        depot.ledger == ["book"] and "partly done" in partly.message and "gave this call up" in depot.model.results[0]
    )


# Undo


@nested
async def test_a_failure_undoes_the_finished_steps_newest_first(any_store, nested):
    depot = Depot(any_store)
    result = await depot.deploy(in_order(depot, "book", "bill", then=fail, undo=True), nested=nested).run("Go")
    assert (depot.ledger, len(depot.keys), result.unknown) == (["book", "bill", "unbill", "unbook"], 4, [])
    assert "no truck" in depot.model.results[0] and "undone" in depot.model.results[0]


@nested
@pytest.mark.parametrize("with_code", [False, True])
async def test_a_cancel_undoes_them_wherever_the_code_is(any_store, nested, with_code):
    depot = Depot(any_store)
    session = depot.deploy(in_order(depot, "book", "bill", then=sleep, undo=True), nested=nested)
    await session.run("Go")
    assert await (session if with_code else Session("s", store=any_store)).cancel()
    assert ((await session.store.summary("s")).runnable, len(depot.ledger)) == ((False, 4) if with_code else (True, 2))
    if not with_code:
        with pytest.raises(UsageError, match="steps to undo"):
            await Session("s", store=any_store).end()
    result = await session.resume()
    assert (result.status, result.unknown, depot.ledger) == ("cancelled", [], ["book", "bill", "unbill", "unbook"])
    if not nested:
        told = (await events_of(session, "call_result"))[-1]
        assert (told.tool, told.outcome) == ("ship", "undone") and "not_started" not in told.content


@nested
@pytest.mark.parametrize("answer_is_lost", [False, True])
async def test_a_stuck_call_that_a_person_settles_during_its_undo_undoes_no_more(tmp_path, nested, answer_is_lost):
    depot = Depot(tmp_path)

    async def unbill(ctx, arguments, output):
        depot.ledger.append("unbill")
        operator = Session("s", store=tmp_path)
        await operator.resolve(stuck.id, Happened("I shipped it myself."))
        while not await events_of(operator, "resolution"):
            await asyncio.sleep(0.01)
        if answer_is_lost:
            raise TimeoutError

    bill = tool(depot.effect("bill").function, name="bill", undo=unbill)

    async def body(ctx):
        await ctx.step("book", depot.effect("book", undo=True), order="7")
        await ctx.step("bill", bill, order="7")
        await ctx.step("mail", depot.effect("mail", undo=True), order="7")
        await ctx.sleep("nap", 60)

    with Clock() as clock:
        await depot.deploy(body, nested=nested).run("Go")
        clock.advance(60)
        [stuck] = (await depot.deploy(fail, nested=nested).resume()).pending
        session = depot.deploy(body, nested=nested)
        await session.cancel()
        result = await session.resume()
    assert (result.status, depot.ledger) == ("cancelled", ["book", "bill", "mail", "unmail", "unbill"])
    assert [pending.tool for pending in result.unknown] == ["bill"] * answer_is_lost
    if not nested:
        told = (await events_of(session, "call_result"))[-1].content
        assert "I shipped it myself." in told and "were undone" in told and "'mail'" in told


@nested
@pytest.mark.parametrize(("found", "undone"), [(Happened({"did": "bill"}), ["unbill"]), (NotHappened(), [])])
async def test_a_step_that_a_cancel_interrupts_is_settled_before_any_undo(tmp_path, nested, found, undone):
    depot, inside = Depot(tmp_path), asyncio.Event()

    async def hang(order: str):
        inside.set()
        await asyncio.Event().wait()

    bill = tool(hang, name="bill", undo=depot.effect("bill", undo=True).undo)
    body = in_order(depot, "book", then=lambda ctx: ctx.step("bill", bill, order="7"), undo=True)
    session = depot.deploy(body, nested=nested)
    running = asyncio.create_task(session.run("Go"))
    await inside.wait()
    await Session("s", store=tmp_path).cancel()
    [pending] = (await running).pending
    assert depot.ledger == ["book"]
    await session.resolve(pending.id, found)
    assert ((await session.resume()).status, depot.ledger) == ("cancelled", ["book", *undone, "unbook"])


@pytest.mark.parametrize("fault", [ValueError("refused"), TimeoutError()])
@pytest.mark.parametrize(("answer", "undos", "unknown"), [("approve", 2, 0), ("deny", 1, 1)])
async def test_an_undo_that_fails_asks_a_person_also_in_a_cancelled_turn(tmp_path, fault, answer, undos, unknown):
    depot = Depot(tmp_path, unbill=[fault])
    session = depot.deploy(in_order(depot, "book", "bill", then=sleep, undo=True, if_interrupted="retry"))
    await session.run("Go")
    await session.cancel()
    [pending] = await session.pending()
    assert depot.ledger == ["book", "bill", "unbill"] and not (await session.store.summary("s")).runnable
    await getattr(session, answer)(pending.id)
    result = await session.resume()
    assert (result.status, len(result.unknown)) == ("cancelled", unknown)
    assert depot.ledger == ["book", "bill", *["unbill"] * undos, "unbook"]


async def test_an_open_undo_holds_new_calls_of_its_tool(tmp_path):
    depot = Depot(tmp_path, SHIP, [call("book", order="8")], "Later.", "Done.", unbook=[TimeoutError()])
    book = depot.effect("book", undo=True, identity=["order"])

    async def body(ctx):
        await ctx.step("book", book, order="7")
        await fail(ctx)

    session = depot.deploy(body, book, agent={"talk_while_waiting": True})
    [pending] = (await session.run("Go")).pending
    assert ((await session.run("Book order 8")).pending, depot.ledger) == ([pending], ["book", "unbook"])
    await session.resolve(pending.id, Happened())
    await session.resume()
    assert depot.ledger == ["book", "unbook", "book"]


# Partly done


@pytest.mark.parametrize("answer", ["approve", "not happened"])
async def test_a_partly_done_call_holds_its_repeat_which_goes_on_from_its_steps(any_store, answer):
    depot = Depot(any_store, SHIP, SHIP, "Done.", mail=[ToolError("no address")])

    async def body(ctx):
        booked = await ctx.step("book", depot.effect("book"), order="7")
        await ctx.step("bill", depot.effect("bill", undo=True), order="7")
        await ctx.step("mail", depot.effect("mail"), order="7")
        return booked

    session = depot.deploy(body)
    [held] = (await session.run("Go")).pending
    assert "partly done" in depot.model.results[0] and held.held.name == "ship"
    await (session.approve(held.id) if answer == "approve" else session.resolve(held.id, NotHappened()))
    assert (await session.resume()).unknown == [] and depot.model.results[1] == '{"did":"book"}'
    assert depot.ledger == ["book", "bill", "mail", "unbill", "bill", "mail"] and len(depot.keys) == 6


async def test_a_stuck_call_and_what_it_leaves_behind_are_different_questions(tmp_path):
    depot = Depot(tmp_path, SHIP, "Hello.")
    with Clock() as clock:
        await depot.deploy(in_order(depot, "book", then=sleep)).run("Go")
        clock.advance(3600)
        session = depot.deploy(fail)
        [stuck] = (await session.resume()).pending
        [partly_done] = (await session.run("Hi")).unknown
    with pytest.raises(NotPending):
        await session.resolve(stuck.id, Happened())
    assert "partly done" in partly_done.message and await session.pending() == [partly_done]


async def test_a_freed_repeat_does_not_start_over_once_a_colleague_has_finished_the_work(tmp_path):
    depot = Depot(tmp_path, SHIP, SHIP, "Done.")
    session = depot.deploy(in_order(depot, "book", then=fail))
    [held] = (await session.run("Go")).pending
    await session.approve(held.id)
    [partly_done] = await session.pending()
    await session.resolve(partly_done.id, Happened("I shipped it myself."))
    assert (await session.resume()).output == "Done."
    assert depot.ledger == ["book"] and "I shipped it myself." in depot.model.results[1]


@pytest.mark.parametrize("resolved", ["before the repeat", "while it is held"])
@pytest.mark.parametrize(("undo", "again"), [(Happened(), ["book"]), (NotHappened(), [])])
async def test_a_repeat_runs_a_step_again_only_if_its_unknown_undo_happened(tmp_path, resolved, undo, again):
    depot = Depot(tmp_path, SHIP, SHIP, "Done.", bill=[ToolError()], unbook=[TimeoutError()])
    session = depot.deploy(in_order(depot, "book", "bill", undo=True))
    [unbook] = (await session.run("Go")).pending
    await session.approve((await session.run("Again")).pending[0].id)
    if resolved == "while it is held":
        assert (await session.resume()).pending[0].held.name == "book"
    await session.resolve(unbook.id, undo)
    assert (await session.resume()).unknown == []
    assert depot.ledger == ["book", "bill", "unbook", *again, "bill"]


@pytest.mark.parametrize("undo", [None, Happened(), NotHappened()], ids=["undone", "found undone", "found to stand"])
@pytest.mark.parametrize("kind", ["signal", "sleep", "question", "callback"])
async def test_a_repeat_waits_afresh_after_a_step_that_was_undone(tmp_path, kind, undo):
    depot = Depot(tmp_path, SHIP, SHIP, "Done.", bill=[ToolError()], unbook=[TimeoutError()] if undo else [])
    tokens = []

    async def body(ctx):
        await ctx.wait("paid")
        await ctx.step("mail", depot.effect("mail"))
        loaded = await ctx.callback("loaded") if kind == "callback" else None
        tokens.append(loaded.token if loaded else "")
        await ctx.step("book", depot.effect("book", undo=True), order="7", note=tokens[-1])
        if kind == "signal":
            await ctx.wait("loaded")
        elif kind == "sleep":
            await ctx.sleep("loading", 3600)
        else:
            await (loaded.wait() if loaded else ctx.ask("loaded", "Is it loaded?", answer=bool))
        await ctx.step("bill", depot.effect("bill"))

    async def load(result):
        if kind == "signal":
            await session.signal("loaded")
        elif kind == "sleep":
            clock.advance(result.wake_at)
        elif kind == "question":
            await session.answer(result.pending[0].id, True)
        else:
            await complete(tokens[-1], store=tmp_path)
        return await session.resume()

    session = depot.deploy(body)
    with Clock() as clock:
        await session.run("Go")
        await session.signal("paid")
        [first] = (await load(await session.resume())).pending
        [held] = (await session.run("Again")).pending if undo else [first]
        await session.approve(held.id)
        if undo:
            await session.resolve(first.id, undo)
        result = await session.resume()
        again = [] if undo == NotHappened() else ["book"]
        if again:
            assert (result.status, depot.ledger) == ("waiting", ["mail", "book", "bill", "unbook", "book"])
            result = await load(result)
    assert (result.status, depot.ledger) == ("completed", ["mail", "book", "bill", "unbook", *again, "bill"])


@pytest.mark.parametrize("ending", ["prompt", "rewind", "fork"])
async def test_no_other_ending_undoes_and_no_repeat_starts_afresh(tmp_path, ending):
    depot = Depot(tmp_path, SHIP, SHIP, "Done.")
    session = depot.deploy(in_order(depot, "book", then=sleep, undo=True))
    await session.run("Go")
    [checkpoint] = await session.checkpoints()
    if ending == "rewind":
        await session.rewind(checkpoint)
    elif ending == "fork":
        session = await session.fork(checkpoint, "fork")
    [held] = (await session.run("Again")).pending
    await session.approve(held.id)
    assert ((await session.resume()).wake_at is not None, depot.ledger) == (True, ["book"])


async def test_a_repeat_takes_over_an_outstanding_callback_and_a_step_in_doubt(tmp_path):
    depot, tokens = Depot(tmp_path, SHIP, SHIP, "Done.", book=[TimeoutError()]), []

    async def body(ctx):
        pickup = await ctx.callback("pickup")
        tokens.append(pickup.token)
        await ctx.step("book", depot.effect("book"), note=pickup.token)
        return await pickup.wait()

    session = depot.deploy(body)
    [step] = (await session.run("Go")).pending
    [held] = (await session.run("Again")).pending
    await session.resolve(step.id, Happened())
    await complete(tokens[0], "12 kg", store=tmp_path)
    await session.approve(held.id)
    assert (await session.resume()).unknown == []
    assert (depot.ledger, len(set(tokens)), depot.model.results[1]) == (["book"], 1, "12 kg")
    assert tokens[0] not in depot.model.seen


@pytest.mark.parametrize(
    ("arguments", "identity", "ledger", "asked"),
    [({}, None, 1, 0), ({"note": "x"}, ["order"], 1, 1), ({"note": "x"}, None, 2, 0)],
)
async def test_an_earlier_calls_happened_answers_a_step_only_if_it_is_equal(
    tmp_path, arguments, identity, ledger, asked
):
    depot = Depot(tmp_path, [call("book", order="7")], SHIP, "Done.", book=[TimeoutError()])
    book = depot.effect("book", identity=identity)
    session = depot.deploy(lambda ctx: ctx.step("book", book, order="7", **arguments), book)
    await session.resolve((await session.run("Go")).pending[0].id, Happened({"id": 1}))
    assert (len((await session.resume()).pending), len(depot.ledger)) == (asked, ledger)


async def test_steps_outside_a_resumable_tool_are_refused(tmp_path):
    ran = []

    async def ship(order: str, ctx: ToolContext):
        await ctx.step("book", lambda: ran.append(1))

    model = Watched(SHIP, "Done.")
    await Agent(model, tools=[ship]).run("Go", store=tmp_path)
    assert ran == [] and "resumable=True" in model.results[0]
    with pytest.raises(UsageError, match="async"):
        tool(lambda: None, name="ship", resumable=True)
