"""Timers, signals, callbacks, questions, and approvals that expire."""

import asyncio
import threading
from datetime import date, datetime, timedelta

import pytest

from outlast import Agent, NotPending, RequestConflict, Session, StepFailed, UsageError, WaitExpired, complete, tools
from outlast.journal import FileStore
from outlast.testing import Clock
from tests.support.agents import Watched, call, events_of, until
from tests.support.depot import SHIP, Depot

nested = pytest.mark.parametrize("nested", [False, True], ids=["root", "sub-agent"])
HOUR = timedelta(hours=1)


@pytest.fixture
def clock():
    with Clock() as clock:
        yield clock


def catching(wait):
    async def body(ctx):
        try:
            return await wait(ctx)
        except (WaitExpired, StepFailed) as error:
            return f"{type(error).__name__}: {error}"

    return body


@nested
async def test_a_sleep_holds_nothing_and_keeps_its_first_deadline(any_store, clock, nested):
    session = Depot(any_store).deploy(lambda ctx: ctx.sleep("nap", HOUR), nested=nested)
    deadline, tasks = clock.now() + HOUR, asyncio.all_tasks()
    result = await session.run("Go")
    summary = await session.store.summary("s")
    assert (result.status, result.pending, result.unknown, result.wake_at) == ("waiting", [], [], deadline)
    assert (summary.runnable, summary.undecided, summary.wake_at) == (False, 0, deadline)
    assert asyncio.all_tasks() <= tasks and "outlast-tool" not in [thread.name for thread in threading.enumerate()]
    clock.advance(3599)
    events = len(await events_of(session))
    assert (await session.resume()).wake_at == deadline and len(await events_of(session)) == events
    clock.advance(1)
    assert (await session.resume()).status == "completed"


@pytest.mark.parametrize(
    ("until", "told"), [(datetime(2030, 1, 1), "time zone"), (float("nan"), "duration"), ("1h", "duration")]
)
async def test_a_bad_time_is_named(tmp_path, until, told):
    depot = Depot(tmp_path)
    await depot.deploy(lambda ctx: ctx.sleep("nap", until)).run("Go")
    assert told in depot.model.results[0]


async def test_wait_stays_through_a_timer_and_a_signal_until_a_person_is_needed(any_store):
    async def body(ctx):
        await ctx.sleep("nap", 0.05)
        await ctx.ask("sure", f"Is {await ctx.wait('weight')} right?")

    session = Depot(any_store).deploy(body)
    await session.send("Go")
    running = asyncio.create_task(session.resume(wait=True))
    await Session("s", store=any_store).signal("weight", 12)
    assert [pending.message for pending in (await running).pending] == ["Is 12 right?"]


@nested
async def test_signals_queue_in_order_and_once_for_each_request(any_store, nested):
    async def body(ctx):
        return [await ctx.wait("scan") for _ in range(3)]

    depot = Depot(any_store)
    session = depot.deploy(body, nested=nested)
    await session.send("Go")
    for value in ("early", "early", None):
        await session.signal("scan", value, request_id=value)
    with pytest.raises(RequestConflict):
        await session.signal("scan", "other", request_id="early")
    with pytest.raises(UsageError, match="JSON"):
        await session.signal("scan", float("nan"))
    assert (await session.resume()).status == "waiting"
    await Session("s", store=any_store).signal("scan", {"kg": 1})
    assert (await session.store.summary("s")).runnable
    await session.resume()
    assert depot.model.results == ['["early",null,{"kg":1}]']


@pytest.mark.parametrize(("sent_after", "first"), [(3599, "value"), (3601, "WaitExpired")])
async def test_a_signal_is_judged_by_when_it_was_sent_and_a_late_one_stays_queued(tmp_path, clock, sent_after, first):
    async def body(ctx):
        return [
            await catching(lambda ctx: ctx.wait("scan", HOUR))(ctx),
            await catching(lambda ctx: ctx.wait("scan", 0))(ctx),
        ]

    depot = Depot(tmp_path)
    session = depot.deploy(body)
    await session.run("Go")
    clock.advance(sent_after)
    await session.signal("scan", "value")
    clock.advance(10 * HOUR)
    await session.resume()
    assert depot.model.results[0].startswith(f'["{first}') and depot.model.results[0].count("value") == 1


@pytest.mark.parametrize(("sent_after", "told"), [(10, '["signal","next"]'), (7200, '["timer","signal"]')])
async def test_the_loser_of_a_race_is_withdrawn_and_takes_no_signal(tmp_path, clock, sent_after, told):
    async def body(ctx):
        racers = [asyncio.ensure_future(each) for each in (ctx.wait("scan"), ctx.sleep("nap", HOUR))]
        [winner], losers = await asyncio.wait(racers, return_when=asyncio.FIRST_COMPLETED)
        for loser in losers:
            loser.cancel()
        await ctx.wait("go")
        return [winner.result() or "timer", await ctx.wait("scan")]

    depot = Depot(tmp_path)
    session = depot.deploy(body)
    await session.run("Go")
    clock.advance(sent_after)
    for value in ("signal", "next"):
        await session.signal("scan", value)
    clock.advance(2 * HOUR)
    assert (await session.resume()).wake_at is None
    await session.signal("go")
    await session.resume()
    assert depot.model.results == [told]


class Courier(Depot):
    def start(self, timeout=None, before_waiting=None, **options):
        async def wait(ctx):
            pickup = await ctx.callback("pickup")
            self.token = pickup.token
            if before_waiting:
                await ctx.step("notify", before_waiting, token=pickup.token)
            return [await pickup.wait(timeout), pickup.token]

        return self.deploy(catching(wait), **options).run("Go")


@nested
async def test_a_callback_takes_one_answer_and_the_model_never_sees_its_token(any_store, nested):
    courier = Courier(any_store)
    assert (await courier.start(nested=nested)).pending == []
    for _ in range(2):
        await complete(courier.token, {"kg": 12}, store=any_store)
        await courier.session.resume()
    assert courier.model.results == ['[{"kg":12},"s~[masked]"]']
    with pytest.raises(NotPending, match="another answer"):
        await complete(courier.token, {"kg": 13}, store=any_store)


async def test_a_callback_may_be_answered_before_its_wait_begins(tmp_path):
    async def notify(token: str):
        await complete(token, error="no truck", store=tmp_path)

    courier = Courier(tmp_path)
    await courier.start(before_waiting=notify)
    assert "StepFailed" in courier.model.results[0] and "no truck" in courier.model.results[0]


async def test_a_forged_token_and_a_forks_are_void(tmp_path):
    courier = Courier(tmp_path)
    await courier.start()
    await courier.session.run("Never mind")
    await courier.session.fork((await courier.session.checkpoints())[-1], "fork")
    secret = courier.token[1:]
    for token in ("", "s", f"s{secret[:-32]}{'0' * 32}", f"other{secret}", f"fork{secret}", f"../s{secret}", None):
        with pytest.raises(NotPending, match="No callback has this token"):
            await complete(token, store=tmp_path)


@pytest.mark.parametrize("in_time", [True, False])
async def test_a_callback_is_judged_by_when_it_was_answered(tmp_path, clock, in_time):
    courier = Courier(tmp_path)
    await courier.start(HOUR)
    if in_time:
        await complete(courier.token, 12, store=tmp_path)
    clock.advance(2 * HOUR)
    if not in_time:
        with pytest.raises(NotPending, match="expired"):
            await complete(courier.token, 12, store=tmp_path)
    assert (await courier.session.resume()).unknown == []
    assert courier.model.results[0].startswith("[12," if in_time else "WaitExpired")


@nested
async def test_a_question_takes_only_an_answer_that_fits(any_store, nested):
    async def body(ctx):
        return (await ctx.ask("when", "Which day?", answer=date)).year

    depot = Depot(any_store)
    session = depot.deploy(body, nested=nested)
    [pending] = (await session.run("Go")).pending
    assert (pending.kind, pending.message, pending.schema["format"]) == ("question", "Which day?", "date")
    operator = Session("s", store=any_store)
    for wrong in (operator.answer(pending.id, "Monday"), operator.answer(pending.id, 5), operator.approve(pending.id)):
        with pytest.raises(UsageError):
            await wrong
    await operator.answer(pending.id, date(2030, 1, 1))
    with pytest.raises(NotPending):
        await operator.answer(pending.id, "2031-01-01")
    await session.resume()
    assert depot.model.results == ["2030"]


async def test_parallel_questions_have_their_own_ids_and_an_expiry_is_recorded(tmp_path, clock):
    async def body(ctx):
        answers = await asyncio.gather(*(catching(lambda ctx: ctx.ask("q", "Well?", timeout=HOUR))(ctx) for _ in "ab"))
        return [*answers, await ctx.wait("go")]

    depot = Depot(tmp_path)
    session = depot.deploy(body)
    first, second = (await session.run("Go")).pending
    await session.answer(second.id, "yes")
    clock.advance(2 * HOUR)
    with pytest.raises(NotPending, match="expired"):
        await session.answer(first.id, "too late")
    assert (await session.resume()).pending == []
    await session.signal("go", 1)
    await session.resume()
    assert depot.model.results[0].startswith('["WaitExpired') and depot.model.results[0].endswith('"yes",1]')


@pytest.mark.parametrize("in_time", [True, False])
async def test_an_approval_expires(any_store, clock, in_time):
    depot = Depot(any_store, [call("book")], "Done.")
    session = depot.deploy(None, depot.effect("book", approval=True, approval_timeout=HOUR))
    result = await session.run("Go")
    assert result.wake_at == result.pending[0].expires_at == clock.now() + HOUR
    if in_time:
        await session.approve(result.pending[0].id)
    clock.advance(2 * HOUR)
    with pytest.raises(NotPending):
        await session.approve(result.pending[0].id)
    assert (await session.resume()).status == "completed"
    assert (depot.ledger, "expired" in depot.model.results[0]) == (["book"] * in_time, not in_time)


async def test_a_timer_fires_while_another_call_is_running(tmp_path, clock):
    depot, release = Depot(tmp_path, [*SHIP, call("slow", "d")], "Done."), asyncio.Event()

    async def slow():
        await until(lambda: b'"operations"' in (tmp_path / "s.jsonl").read_bytes())
        clock.advance(HOUR)
        await release.wait()

    async def body(ctx):
        await ctx.sleep("nap", HOUR)
        release.set()

    assert (await depot.deploy(body, slow).run("Go")).status == "completed"


async def test_the_ready_made_tools(tmp_path, clock):
    model = Watched([call("sleep", seconds=1800)], [call("ask_user", question="Which order?")], "Done.")
    session = Agent(model, tools=[tools.sleep, tools.ask_user]).session(store=tmp_path)
    clock.advance((await session.run("Go")).wake_at)
    await session.answer((await session.resume()).pending[0].id, "7")
    await session.resume()
    assert model.results == ["1800 seconds have passed.", "7"]


async def test_a_wait_is_durable_before_its_expiry_is(tmp_path):
    """Or a crash between the two would leave an expiry that ends the wait's next try at once."""
    journals = []

    class Watching(FileStore):
        async def post(self, *args, **kwargs):
            journals.append((tmp_path / "s.jsonl").read_text())
            return await super().post(*args, **kwargs)

    depot = Depot(Watching(tmp_path))
    await depot.deploy(catching(lambda ctx: ctx.wait("go", timeout=1e-6))).run("Go")
    [journal] = journals
    assert '"kind":"signal"' in journal and "WaitExpired" in depot.model.results[0]
