"""A body that runs again must take the path that it took before, whatever its timeouts, races and deploys."""

import asyncio
import threading

import pytest

from outlast import Agent, Limits, NotHappened, Session, ToolContext, complete, tool
from outlast.errors import ToolError
from outlast.runtime.steps import replay
from outlast.testing import Clock
from tests.support.agents import Crash, Watched, call, until
from tests.support.depot import SHIP, Depot


async def with_wait_for(awaitable):
    await asyncio.wait_for(awaitable, 0.3)


async def with_timeout(awaitable):
    async with asyncio.timeout(0.3):
        await awaitable


@pytest.mark.parametrize("limited", [with_wait_for, with_timeout])
async def test_a_step_that_the_body_timed_out_times_out_on_a_replay_too(tmp_path, limited):
    depot, timed_out = Depot(tmp_path), asyncio.Event()

    async def quote():
        await timed_out.wait()

    async def body(ctx):
        try:
            await limited(ctx.step("quote", quote))
        except TimeoutError:
            timed_out.set()
            await ctx.step("by post", depot.effect("post"))
            await ctx.wait("sent")
        else:
            await ctx.step("by air", depot.effect("air"))

    session = depot.deploy(body)
    await session.run("Go")
    await session.signal("sent")
    assert (await session.resume()).status == "completed" and depot.ledger == ["post"]


async def test_a_person_is_asked_if_new_code_waits_for_a_step_that_the_old_code_timed_out(tmp_path, monkeypatch):
    depot, timed_out = Depot(tmp_path), asyncio.Event()
    monkeypatch.setattr(replay, "_LONGEST_LINGER", 0)

    async def quote():
        await timed_out.wait()
        return "Quoted."

    async def old(ctx):
        with pytest.raises(TimeoutError):
            await with_timeout(ctx.step("quote", quote))
        timed_out.set()
        await ctx.wait("sent")

    await depot.deploy(old).run("Go")
    session = depot.deploy(lambda ctx: ctx.step("quote", quote))
    await session.signal("sent")
    [stuck] = (await session.resume()).pending
    assert "had cancelled" in stuck.message


async def test_a_slow_branch_of_a_task_group_reaches_its_step_before_the_body_is_suspended(tmp_path):
    depot = Depot(tmp_path)

    async def slow(ctx):
        await asyncio.sleep(0.3)
        await ctx.step("book", depot.effect("book"))

    async def body(ctx):
        async with asyncio.TaskGroup() as group:
            group.create_task(slow(ctx))
            group.create_task(ctx.wait("booked"))

    assert (await depot.deploy(body).run("Go")).status == "waiting" and depot.ledger == ["book"]


async def test_only_a_busy_branch_delays_a_suspension_however_deep_it_is(tmp_path, monkeypatch):
    depot, loop, made = Depot(tmp_path), asyncio.get_running_loop(), []
    monkeypatch.setattr(replay, "_LONGEST_LINGER", 3600)

    def own_factory(loop, coroutine, **options):
        made.append(coroutine.__name__)
        return asyncio.Task(coroutine, loop=loop, **options)

    async def slow(ctx):
        await asyncio.sleep(0.2)
        await ctx.step("book", depot.effect("book"))

    async def nested(ctx):
        await asyncio.gather(slow(ctx), ctx.wait("booked"))

    async def body(ctx):
        await asyncio.gather(nested(ctx), ctx.wait("paid"))

    loop.set_task_factory(own_factory)
    assert (await asyncio.wait_for(depot.deploy(body).run("Go"), 20)).status == "waiting" and depot.ledger == ["book"]
    assert "slow" in made and loop.get_task_factory() is own_factory


async def test_a_step_that_is_cancelled_before_its_start_never_starts(tmp_path):
    depot, given_up = Depot(tmp_path), asyncio.Event()

    async def occupy():
        await given_up.wait()

    async def body(ctx):
        first = asyncio.create_task(ctx.step("occupy", occupy))
        await asyncio.sleep(0)
        with pytest.raises(TimeoutError):
            await with_timeout(ctx.step("book", depot.effect("book")))
        given_up.set()
        await first
        await ctx.step("mail", depot.effect("mail"))

    result = await depot.deploy(body, agent={"limits": Limits(calls=1)}).run("Go")
    assert result.status == "completed" and depot.ledger == ["mail"]


async def test_a_wait_that_loses_to_a_step_gives_back_the_signal_that_it_took(tmp_path):
    async def look():
        return "Nothing."

    async def body(ctx):
        await ctx.wait("begin")
        racers = [asyncio.create_task(each) for each in (ctx.step("look", look), ctx.wait("scan"))]
        await asyncio.wait(racers, return_when=asyncio.FIRST_COMPLETED)
        scans = [racers[1].result()] if racers[1].done() else []
        for racer in racers:
            racer.cancel()
        await ctx.wait("go on")
        while "last" not in scans:
            scans.append(await ctx.wait("scan"))
        return " ".join(scans)

    depot = Depot(tmp_path)
    session = depot.deploy(body)
    await session.run("Go")
    for name, value in ("scan", "first"), ("scan", "second"), ("scan", "last"), ("begin", None):
        await session.signal(name, value)
    await session.resume()
    await session.signal("go on")
    await session.resume()
    assert depot.model.results == ["first second last"]


async def test_a_dropped_step_does_not_slow_the_steps_after_it(tmp_path, monkeypatch):
    depot = Depot(tmp_path)
    monkeypatch.setattr(replay, "_LONGEST_LINGER", 3600)  # So that lingering would hang the test.

    def version(*names):
        async def body(ctx):
            await asyncio.gather(*(ctx.step(name, depot.effect(name)) for name in "ab"))
            for name in names:
                await (ctx.wait(name) if name == "go" else ctx.step(name, depot.effect(name)))

        return depot.deploy(body)

    await version("dropped", "moved", "kept", "go").run("Go")
    session = version("kept", "go", "moved", "new")
    await session.signal("go")
    assert (await asyncio.wait_for(session.resume(), 20)).status == "completed"
    assert depot.ledger == ["a", "b", "dropped", "moved", "kept", "new"]


@pytest.mark.parametrize(("aliases", "ledger"), [([], ["rail"]), (["rail"], ["rail", "undone by road"])])
async def test_a_step_is_not_undone_by_another_tool_that_a_deploy_put_in_its_place(tmp_path, aliases, ledger):
    depot = Depot(tmp_path)

    def version(step):
        async def body(ctx):
            await ctx.step("book", step)
            await ctx.wait("go")

        return depot.deploy(body)

    await version(depot.effect("rail", undo=True)).run("Go")
    road = tool(lambda: None, name="road", aliases=aliases, undo=lambda *_: depot.ledger.append("undone by road"))
    session = version(road)
    await session.cancel()
    assert depot.ledger == ledger and len(await session.pending()) == (not aliases)


async def test_a_repeat_does_not_take_over_the_answer_to_another_question(tmp_path):
    depot, prices = Depot(tmp_path, SHIP, SHIP, "Done.", bill=[ToolError("declined")]), [10, 900]

    async def body(ctx):
        await ctx.step("book", depot.effect("book"))
        price = await ctx.step("quote", tool(lambda: prices.pop(0), name="quote", undo=lambda *_: None))
        if await ctx.ask("confirm", f"Bill ${price}?", answer=bool):
            await ctx.step("bill", depot.effect("bill"), note=str(price))

    session = depot.deploy(body)
    await session.answer((await session.run("Go")).pending[0].id, True)
    await session.approve((await session.resume()).pending[0].id)
    assert [question.message for question in (await session.resume()).pending] == ["Bill $900?"]


async def test_a_reworded_repeat_with_the_same_identity_goes_on_from_the_finished_steps(tmp_path):
    depot = Depot(tmp_path, bill=[ToolError("declined")])

    @tool(resumable=True, identity=["order"])
    async def ship(order: str, note: str, ctx: ToolContext) -> None:
        for name in "book", "bill":
            await ctx.step(name, depot.effect(name), order=order)

    model = Watched([call("ship", order="7", note="now")], [call("ship", order="7", note="at once")], "Done.")
    session = Agent(model, tools=[ship]).session("s", store=tmp_path)
    await session.resolve((await session.run("Go")).pending[0].id, NotHappened())
    assert (await session.resume()).unknown == [] and depot.ledger == ["book", "bill", "bill"]


@pytest.mark.parametrize("answer", ["approve", "deny", "nobody"])
async def test_an_approved_call_that_sleeps_is_asked_about_again_if_a_deploy_adds_a_default(tmp_path, answer):
    depot = Depot(tmp_path)

    async def old(order: str, ctx: ToolContext):
        await ctx.step("book", depot.effect("book", undo=True))
        await ctx.wait("go")

    async def new(order: str, ctx: ToolContext, wipe: bool = True):
        await old(order, ctx)
        await ctx.step("wipe", depot.effect("wipe"))

    def deploy(body):
        ship = tool(body, name="ship", resumable=True, approval=True, approval_timeout=60)
        return Agent(depot.model, tools=[ship]).session("s", store=tmp_path)

    with Clock() as clock:
        session = deploy(old)
        await session.approve((await session.run("Go")).pending[0].id)
        await session.resume()
        await (session := deploy(new)).signal("go")
        [again] = (result := await session.resume()).pending
        assert (again.kind, again.arguments, depot.ledger) == ("approval", {"order": "7", "wipe": True}, ["book"])
        if answer == "nobody":
            clock.advance(result.wake_at)
        else:
            await getattr(session, answer)(again.id)
        result = await session.resume()
    assert result.status == "completed"
    assert (depot.ledger, len(result.unknown)) == ((["book", "wipe"], 0) if answer == "approve" else (["book"], 1))


async def test_a_cancel_that_interrupts_the_verify_of_a_new_prompt_still_undoes(tmp_path):
    depot, lookups = Depot(tmp_path), []

    async def look_up(ctx, arguments):
        lookups.append(ctx.idempotency_key)
        if len(lookups) == 1:
            await Session("s", store=tmp_path).cancel()
            await asyncio.sleep(3600)
        return NotHappened()

    async def bill():
        raise Crash

    async def body(ctx):
        await ctx.step("book", depot.effect("book", undo=True))
        await ctx.step("bill", tool(bill, settle=0, verify=look_up))

    session = depot.deploy(body)
    with pytest.raises(Crash):
        await session.run("Go")
    assert (await asyncio.wait_for(session.run("Hi"), 20)).status == "cancelled"
    assert depot.ledger == ["book", "unbook"]


async def test_a_step_that_changes_its_arguments_still_matches_its_record(tmp_path):
    def pack(items: list):
        items[0]["packed"] = True

    async def body(ctx):
        for name in "ab":
            await ctx.step(name, pack, items=[{"id": 1}])
            await ctx.wait("go")

    session = Depot(tmp_path).deploy(body)
    await session.run("Go")
    for _ in "ab":
        await session.signal("go")
        result = await session.resume()
    assert result.status == "completed"


async def test_a_repeat_does_not_take_over_the_callback_of_a_step_that_was_undone(tmp_path):
    depot, tokens = Depot(tmp_path, SHIP, SHIP, "Done.", bill=[ToolError("declined")]), []

    async def body(ctx):
        await ctx.step("book", depot.effect("book"))
        built = await ctx.callback("built")
        tokens.append(built.token)
        await ctx.step("build", depot.effect("build", undo=True), note=built.token)
        await built.wait()
        await ctx.step("bill", depot.effect("bill"))

    session = depot.deploy(body)
    await session.run("Go")
    await complete(tokens[-1], "first", store=tmp_path)
    await session.approve((await session.resume()).pending[0].id)
    assert (await session.resume()).status == "waiting"
    await complete(tokens[-1], "second", store=tmp_path)
    assert (await session.resume()).status == "completed"
    assert depot.ledger == ["book", "build", "bill", "unbuild", "build", "bill"]


async def test_a_body_may_clean_up_slowly_when_it_is_suspended(tmp_path):
    async def body(ctx):
        try:
            await ctx.wait("go")
        finally:
            await asyncio.sleep(1.2)

    result = await Depot(tmp_path).deploy(body).run("Go")
    assert (result.status, result.pending) == ("waiting", [])


async def test_a_person_is_told_of_a_step_that_lands_after_its_call_was_undone(tmp_path):
    release = threading.Event()

    async def body(ctx):
        await ctx.step("book", tool(lambda: release.wait(), name="book", timeout=0.01, undo=lambda *_: None))

    session = Depot(tmp_path).deploy(body)
    [unknown] = (await session.run("Go")).pending
    await session.resolve(unknown.id, NotHappened())
    await session.cancel()
    assert await session.pending() == []
    release.set()
    async with asyncio.timeout(20):
        while not (pending := await session.pending()):
            await asyncio.sleep(0.02)
    assert "nothing has undone it" in pending[0].message


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("undoable", [True, False])
async def test_a_step_that_lands_while_earlier_ones_are_being_undone_is_not_lost(tmp_path, nested, undoable):
    depot, release = Depot(tmp_path), threading.Event()

    def bill():
        release.wait()
        depot.ledger.append("bill")

    async def unpack(*_):
        release.set()
        await until(lambda: b"late_result" in (tmp_path / "s.jsonl").read_bytes())
        depot.ledger.append("unpack")

    async def body(ctx):
        await ctx.step("book", depot.effect("book", undo=True))
        await ctx.step("pack", tool(lambda: depot.ledger.append("pack"), name="pack", undo=unpack))
        unbill = (lambda *_: depot.ledger.append("unbill")) if undoable else None
        await ctx.step("bill", tool(bill, timeout=0.01, undo=unbill))

    session = depot.deploy(body, nested=nested)
    [unknown] = (await session.run("Go")).pending
    await session.resolve(unknown.id, NotHappened())
    await session.cancel()
    assert depot.ledger == ["book", "pack", "bill", "unpack", *["unbill"] * undoable, "unbook"]
    left = [each.message for each in await session.pending()]
    assert left == [] if undoable else "bill({}) ran and was not undone" in "".join(left)
