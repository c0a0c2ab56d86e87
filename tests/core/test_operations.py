"""The ways in which an effect could run twice or unapproved. Each test is judged by a ledger of effects."""

import asyncio
import functools
import inspect
import json
import threading
import uuid
from datetime import timedelta
from typing import Annotated

import pytest
from pydantic import AfterValidator, Field

from outlast import (
    Agent,
    Happened,
    JournalTooNew,
    Limits,
    NotHappened,
    NotPending,
    Session,
    ToolContext,
    UsageError,
    WriterDisplaced,
    tool,
)
from outlast.core.calls import interruptions
from outlast.errors import ToolError
from outlast.journal import FileStore
from outlast.testing import Clock
from outlast.toolsets.tool import Toolset
from tests.support.agents import Crash, Watched, call, events_of

REFUND = [call("refund", order=7, cents=500)]


@pytest.fixture(autouse=True)
def short_backoff(monkeypatch):
    monkeypatch.setattr(interruptions, "FIRST_BACKOFF", 0.01)


class Bank:
    """A service whose `refund` pays, and then meets the next of `faults`."""

    def __init__(self, *faults):
        self.paid, self.keys, self.faults = [], [], list(faults)

    def tool(self, **options):
        async def refund(order: int, cents: int, ctx: ToolContext):
            self.paid.append((order, cents))
            self.keys.append(ctx.idempotency_key)
            if self.faults:
                raise self.faults.pop(0)
            return "refunded"

        return tool(refund, **options)

    def verify(self, ctx, arguments):
        return Happened("found") if ctx.idempotency_key in self.keys else NotHappened()


def session(store, model, *tools, **options):
    return Agent(model, tools=tools, **options).session("s", store=store)


# Whose verify


def two_providers(store, stripe_tool, paypal_tool, paypal_order):
    stripe = Agent(Watched(REFUND, "Unsure."), name="stripe", tools=[stripe_tool])
    paypal = Agent(
        Watched([call("refund", order=paypal_order, cents=500)], "Done."), name="paypal", tools=[paypal_tool]
    )
    model = Watched([call("stripe", message="Go")], [call("paypal", message="Go")], "Done.")
    return session(store, model, subagents=[stripe, paypal])


async def test_another_agents_verify_does_not_settle_a_doubt(any_store):
    stripe, paypal = Bank(TimeoutError()), Bank()
    result = await two_providers(any_store, stripe.tool(), paypal.tool(settle=0, verify=paypal.verify), 9).run("Go")
    assert (result.status, len(result.unknown), paypal.paid) == ("waiting", 1, [])


async def test_the_owners_verify_is_asked_for_another_agents_held_call(tmp_path):
    stripe, paypal, answers = Bank(TimeoutError()), Bank(), [None, NotHappened()]
    root = two_providers(tmp_path, stripe.tool(settle=0, verify=lambda *_: answers.pop(0)), paypal.tool(), 7)
    assert (await root.run("Go")).status == "completed"
    assert answers == [] and paypal.paid == [(7, 500)] and paypal.keys != stripe.keys


async def test_another_agents_retry_tool_neither_borrows_the_key_nor_settles_the_doubt(tmp_path):
    stripe, paypal = Bank(Crash()), Bank()
    retry = {"if_interrupted": "retry"}
    root = two_providers(tmp_path, stripe.tool(**retry), paypal.tool(**retry), 7)
    with pytest.raises(Crash):
        await root.run("Go")
    assert ((await root.run("Ask the other one")).status, paypal.paid) == ("waiting", [])


# Evidence outranks opinion


class Slow:
    """A sync refund whose first attempt outlives its timeout."""

    def __init__(self, store, *replies, **options):
        self.release, self.paid, self.threads = threading.Event(), [], []

        def refund(order: int, cents: int):
            self.threads.append(threading.current_thread())
            if len(self.threads) == 1:
                self.release.wait()
            self.paid.append(order)
            return "receipt"

        self.model = Watched(*replies)
        self.first = session(store, self.model, tool(refund, timeout=0.01, **options))
        self.session = session(store, self.model, tool(refund, **options))

    async def finish(self):
        self.release.set()
        await asyncio.to_thread(self.threads[0].join)


async def test_a_late_result_overrides_a_not_happened_that_was_not_acted_on(any_store):
    slow = Slow(any_store, REFUND, "Done.", if_interrupted="ask")
    [pending] = (await slow.first.run("Go")).pending
    assert pending.still_running
    await slow.session.resolve(pending.id, NotHappened())
    await slow.finish()
    result = await slow.session.resume()
    assert (slow.paid, slow.model.results, result.unknown) == ([7], ["receipt"], [])


@pytest.mark.parametrize("cents", [500, 499])
async def test_it_stops_a_held_repeat_too(tmp_path, cents):
    slow = Slow(tmp_path, REFUND, [call("refund", order=7, cents=cents)], "Done.")
    await slow.session.resolve((await slow.first.run("Go")).pending[0].id, NotHappened())
    await slow.finish()
    assert (await slow.session.resume()).status == "completed"
    assert slow.paid == [7] and "receipt" in slow.model.results[1]


@pytest.mark.parametrize("in_a_later_turn", [False, True])
async def test_a_person_is_told_if_it_was_acted_on(tmp_path, in_a_later_turn):
    replies = (REFUND, "Unsure.", REFUND, "Done.", "Fine.") if in_a_later_turn else (REFUND, "Done.", "Fine.")
    slow = Slow(tmp_path, *replies, if_interrupted="report" if in_a_later_turn else "ask")
    await slow.session.resolve((await slow.first.run("Go")).unknown[0].id, NotHappened())
    await (slow.session.run("Again") if in_a_later_turn else slow.session.resume())
    await slow.finish()
    [told] = await slow.session.pending()
    assert slow.paid == [7, 7] and "twice" in told.message and told.arguments == {"order": 7, "cents": 500}
    assert [event.by for event in await events_of(slow.session, "resolution")] == ["person", "late_result"]
    await slow.session.resolve(told.id, Happened())
    assert (await slow.session.run("Thanks")).unknown == []


async def test_a_displaced_writers_result_reaches_the_writer_that_took_over(tmp_path):
    class Displacing(FileStore):
        async def acquire(self, *arguments):
            writer = await super().acquire(*arguments)
            open_log = writer.open

            async def opened(*arguments):
                log = await open_log(*arguments)
                append = log.append

                async def fenced(lines):
                    if b"call_result" in lines:
                        raise WriterDisplaced("Another writer took over.")
                    await append(lines)

                log.append = fenced
                return log

            writer.open = opened
            return writer

    bank, model = Bank(), Watched(REFUND, "Done.")
    with pytest.raises(WriterDisplaced):
        await session(Displacing(tmp_path), model, bank.tool()).run("Go")
    result = await session(tmp_path, model, bank.tool()).resume()
    assert (bank.paid, model.results, result.unknown) == ([(7, 500)], ["refunded"], [])


# Two questions, two answers


async def test_freeing_a_held_call_does_not_approve_it(any_store):
    bank = Bank(TimeoutError())
    model = Watched(REFUND, [call("refund", order=8, cents=5_000_000)], "Done.")
    desk = session(any_store, model, bank.tool(approval=lambda arguments: arguments["cents"] > 10_000))
    [held] = (await desk.run("Go")).pending
    await desk.approve(held.id)
    [approval] = (await desk.resume()).pending
    assert (approval.kind, approval.arguments["cents"], bank.paid) == ("approval", 5_000_000, [(7, 500)])
    await desk.approve(approval.id)
    assert ((await desk.resume()).status, len(bank.paid)) == ("completed", 2)


async def test_freeing_a_call_from_one_doubt_does_not_free_it_from_another(tmp_path):
    bank = Bank(TimeoutError(), TimeoutError())
    both = [call("refund", "a", order=7, cents=1), call("refund", "b", order=8, cents=1)]
    desk = session(tmp_path, Watched(both, [call("refund", order=8, cents=2)], "Done."), bank.tool())
    [first] = (await desk.run("Go")).pending
    await desk.approve(first.id)
    [second] = (await desk.resume()).pending
    assert (first.arguments["order"], second.arguments["order"], len(bank.paid)) == (7, 8, 2)


# What was approved runs


def shipping(store, ran, wipe=None, faults=(), **options):
    faults = list(faults)

    async def ship(service: str, wipe_db: bool = bool(wipe)):
        ran.append((service, wipe_db))
        if faults:
            raise faults.pop()

    async def before(service: str):
        await ship(service, False)

    made = tool(before if wipe is None else ship, name="ship", approval=True, **options)
    return session(store, Watched([call("ship", service="a")], "Done."), made)


@pytest.mark.parametrize("then", [None, False])
async def test_an_approval_is_asked_again_if_a_deploy_changes_what_would_run(any_store, then):
    ran = []
    [first] = (await shipping(any_store, ran, then).run("Go")).pending
    await Session("s", store=any_store).approve(first.id)
    deployed = shipping(any_store, ran, True)
    [second] = (await deployed.resume()).pending
    assert (ran, second.arguments) == ([], {"service": "a", "wipe_db": True}) and second.id != first.id
    with pytest.raises(NotPending):
        await deployed.approve(first.id)
    await deployed.approve(second.id)
    await deployed.resume()
    assert ran == [("a", True)]


async def test_so_is_that_of_a_retry(tmp_path):
    ran = []
    old = shipping(tmp_path, ran, False, [Crash()], if_interrupted="retry")
    await old.approve((await old.run("Go")).pending[0].id)
    with pytest.raises(Crash):
        await old.resume()
    new = shipping(tmp_path, ran, True, if_interrupted="retry")
    [again] = (await new.resume()).pending
    await new.deny(again.id)
    assert len((await new.resume()).unknown) == 1 and ran == [("a", False)]


async def test_a_default_that_is_made_afresh_runs_as_it_was_shown(tmp_path):
    ran = []

    @tool(approval=True)
    def order(reference: uuid.UUID = Field(default_factory=uuid.uuid4)):  # noqa: B008
        ran.append(str(reference))

    desk = session(tmp_path, Watched([call("order")], "Done."), order)
    [pending] = (await desk.run("Go")).pending
    await desk.approve(pending.id)
    assert ((await desk.resume()).status, ran) == ("completed", [pending.arguments["reference"]])


# Deploys


async def after_a_doubt(store, repeat, then, now):
    bank = Bank(TimeoutError())
    model = Watched(REFUND, "Unsure.", [repeat], "Done.")
    await session(store, model, bank.tool(**then)).run("Go")
    return bank, await session(store, model, bank.tool(**now)).run("Again")


@pytest.mark.parametrize(
    ("repeat", "then", "now", "held"),
    [
        (call("pay_back", order=7, cents=500), {}, {"name": "pay_back"}, True),
        (call("pay_back", order=8, cents=500), {}, {"name": "pay_back"}, False),
        (call("pay_back", order=7, cents=1), {}, {"name": "pay_back", "aliases": ["refund"]}, True),
        (call("refund", order=7, cents=1), {}, {"name": "pay_back", "aliases": ["refund"]}, True),
        (call("refund", order=7, cents=1), {"identity": ["order"]}, {"identity": ["order", "cents"]}, True),
        (call("refund", order=8, cents=500), {"identity": ["order"]}, {"identity": ["order", "cents"]}, False),
        (call("refund", order=8, cents=500), {}, {"identity": ["order"]}, False),
    ],
)
async def test_the_gate_follows_a_changed_tool(tmp_path, repeat, then, now, held):
    bank, result = await after_a_doubt(tmp_path, repeat, then, now)
    assert (result.status, len(bank.paid)) == (("waiting", 1) if held else ("completed", 2))


async def test_a_new_argument_in_the_identity_does_not_tell_calls_apart(tmp_path):
    bank, model = Bank(TimeoutError()), Watched(REFUND, "Unsure.", [call("refund", order=7, cents=500, to="EUR")])
    await session(tmp_path, model, bank.tool(identity=["order"])).run("Go")

    @tool(identity=["order", "to"])
    def refund(order: int, cents: int, to: str = "USD"):
        bank.paid.append(order)

    assert ((await session(tmp_path, model, refund).run("Again")).status, len(bank.paid)) == ("waiting", 1)


async def test_an_alias_carries_over_an_approval_and_a_verify(tmp_path):
    bank, model = Bank(Crash()), Watched(REFUND, "Done.")
    old = session(tmp_path, model, bank.tool(approval=True))
    await old.approve((await old.run("Go")).pending[0].id)
    new = session(tmp_path, model, bank.tool(name="pay", aliases="refund", approval=True, settle=0, verify=bank.verify))
    with pytest.raises(Crash):
        await new.resume()
    await new.resume()
    assert (bank.paid, model.results) == ([(7, 500)], ["found"])
    with pytest.raises(UsageError, match="two tools"):
        Agent(model, tools=[bank.tool(), bank.tool(name="pay", aliases=["refund"])])


# The other options


async def test_settle_waits_for_a_request_that_is_still_in_flight(tmp_path):
    landed, model = [], Watched(REFUND, "Done.")
    bank = Bank(TimeoutError())
    desk = session(
        tmp_path, model, bank.tool(settle=timedelta(hours=1), verify=lambda *_: landed[0] if landed else NotHappened())
    )
    with Clock() as clock:
        result = await desk.run("Go")
        assert (result.status, result.pending, result.wake_at) == ("waiting", [], clock.now() + timedelta(hours=1))
        landed.append(Happened("found"))
        clock.advance(3600)
        assert (await desk.resume()).status == "completed"
    assert (bank.paid, model.results) == ([(7, 500)], ["found"])


async def test_a_short_settle_is_waited_out_and_verify_is_asked_again(tmp_path):
    bank, asked = Bank(TimeoutError()), []
    made = bank.tool(settle=0.05, verify=lambda *_: asked.append(1) or NotHappened())
    with Clock():
        assert (await session(tmp_path, Watched(REFUND, "Done."), made).run("Go")).status == "completed"
    assert (len(asked), len(bank.paid), len(set(bank.keys))) == (2, 2, 1)


@pytest.mark.parametrize(
    ("faults", "told"),
    [
        ([asyncio.CancelledError()], "refunded"),
        ([asyncio.CancelledError()] * 3, "failed 3 times"),
        ([TimeoutError()], "The call failed: TimeoutError"),
    ],
)
async def test_a_read_only_tool_is_retried_if_interrupted_and_never_in_doubt(tmp_path, faults, told):
    bank, model = Bank(*faults), Watched(REFUND, REFUND, "Done.")
    result = await session(tmp_path, model, bank.tool(read_only=True)).run("Go")
    assert (result.status, result.unknown) == ("completed", []) and told in model.results[0]


@pytest.mark.parametrize("go_on", ["resume", "run"])
async def test_a_crash_in_a_read_only_tool_leaves_no_doubt(tmp_path, go_on):
    desk = session(tmp_path, Watched(REFUND, "Done."), Bank(Crash()).tool(read_only=True))
    with pytest.raises(Crash):
        await desk.run("Go")
    assert await desk.pending() == []
    assert (await (desk.resume() if go_on == "resume" else desk.run("Hi"))).unknown == []


@pytest.mark.parametrize(("fault", "unknown"), [(KeyError(), 0), (ValueError(), 1)])
async def test_fails_on_names_the_only_plain_failures(tmp_path, fault, unknown):
    result = await session(tmp_path, Watched(REFUND, "Done."), Bank(fault).tool(fails_on=KeyError)).run("Go")
    assert (result.status, len(result.unknown)) == ("completed", unknown)


async def test_retries_back_off(tmp_path, monkeypatch):
    monkeypatch.setattr(interruptions, "FIRST_BACKOFF", 0.05)
    desk = session(tmp_path, Watched(REFUND, "Done."), Bank(*[TimeoutError()] * 2).tool(if_interrupted="retry"))
    await desk.run("Go")
    doubts, starts = await events_of(desk, "doubt"), await events_of(desk, "call_started")
    pauses = [(start.ts - doubt.ts).total_seconds() for doubt, start in zip(doubts, starts[1:], strict=True)]
    assert pauses[0] >= 0.05 and pauses[1] >= 0.1


@pytest.mark.parametrize("follow_up", [False, True])
async def test_a_result_lists_unknown_outcomes_and_a_follow_up_tells_the_model(any_store, follow_up):
    model = Watched(REFUND, "It failed.", "It was paid after all.")
    desk = session(any_store, model, Bank(TimeoutError()).tool())
    result = await desk.run("Go")
    assert (result.status, result.pending, result.unknown) == ("completed", [], await desk.pending())
    await Session("s", store=any_store).resolve(result.unknown[0].id, Happened("re_1"), follow_up=follow_up)
    assert (await desk.store.summary("s")).runnable == follow_up
    for _ in range(2):
        assert (await desk.resume()).output == ("It was paid after all." if follow_up else "It failed.")
    assert ("re_1" in model.seen) == follow_up


# The runtime's own edges


def test_an_async_client_survives_between_calls_of_run_sync(tmp_path):
    loops = []

    async def fetch():
        loops.append(asyncio.get_running_loop())

    agent = Agent(Watched([call("fetch")], "Done."), tools=[fetch])
    agent.run_sync("Go", store=tmp_path)
    thread = threading.Thread(target=agent.run_sync, args=("Go",), kwargs={"store": tmp_path})
    thread.start()
    thread.join()
    assert loops[0] is loops[1] and not loops[0].is_closed()


def test_an_exception_that_the_caller_is_handling_is_not_the_tools(tmp_path):
    agent = Agent(Watched(REFUND, "Done."), tools=[Bank(ToolError("no such order")).tool()])
    try:
        raise TimeoutError
    except TimeoutError:
        assert agent.run_sync("Go", store=tmp_path).unknown == []


async def test_a_sync_tools_cancelled_error_is_its_own(tmp_path):
    def fetch():
        raise asyncio.CancelledError

    result = await session(tmp_path, Watched([call("fetch")], "Done."), fetch).run("Go")
    assert (result.status, len(result.unknown)) == ("completed", 1)


async def test_a_tool_whose_thread_cannot_start_did_not_run(tmp_path, monkeypatch):
    start = threading.Thread.start

    def refuse(thread):
        if thread.name == "outlast-tool":
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", refuse)
    model = Watched([call("mail"), *REFUND], "Done.")
    result = await session(tmp_path, model, tool(lambda: "sent", name="mail"), Bank().tool()).run("Go")
    assert result.unknown == [] and "did not run" in model.results[0] and model.results[1] == "refunded"


class Hanging(Toolset):
    def __init__(self):
        self.entered, self.left = asyncio.Event(), False

    def connect(self):
        return self

    async def __aenter__(self):
        self.entered.set()
        try:
            await asyncio.Event().wait()
        finally:
            self.left = True

    async def __aexit__(self, *_):
        raise AssertionError("It never connected.")


async def test_the_prompt_is_durable_before_a_toolset_connects_and_a_cancel_ends_that(tmp_path):
    server = Hanging()
    running = asyncio.create_task(session(tmp_path, Watched(), server).run("Go"))
    await server.entered.wait()
    assert await Session("s", store=tmp_path).cancel()
    assert ((await running).status, server.left) == ("cancelled", True)


@pytest.mark.parametrize("crash", [False, True])
async def test_a_clock_jump_does_not_count_toward_the_time_limit(tmp_path, crash):
    bank = Bank(*[Crash()] * crash)
    with Clock() as clock:

        async def ntp():
            clock.advance(3600)

        made = bank.tool(if_interrupted="retry") if crash else bank.tool(approval=True)
        desk = session(tmp_path, Watched([call("ntp")], REFUND, "Done."), ntp, made, limits=Limits(seconds=300))
        if crash:
            with pytest.raises(Crash):
                await desk.run("Go")
        else:
            await desk.approve((await desk.run("Go")).pending[0].id)
        assert (await desk.resume()).status == "completed"


async def test_the_gate_validates_each_doubt_once(tmp_path):
    seen = []

    @tool(identity=["order"])
    async def charge(order: Annotated[int, AfterValidator(lambda value: seen.append(value) or value)]):
        raise TimeoutError

    batches = [[call("charge", f"c{order}", order=order) for order in range(first, first + 40)] for first in (0, 40)]
    await session(tmp_path, Watched(*batches, "Done."), charge).run("Go")
    assert max(map(seen.count, seen)) <= 3


def test_a_tool_looks_like_its_function():
    def refund(order: str) -> str:
        """Refund an order."""

    made = tool(refund)
    assert (made.__name__, made.__doc__, made.__module__) == ("refund", "Refund an order.", __name__)
    assert inspect.signature(made) == inspect.signature(refund)
    assert tool(functools.partial(refund, order="7")).__name__ == "refund"


@pytest.mark.parametrize(
    "options",
    [{"settle": -1}, {"fails_on": ["KeyError"]}, {"aliases": ["a b"]}, {"read_only": "yes"}, {"approval_timeout": 0}],
)
def test_a_bad_option_is_named(options):
    with pytest.raises(UsageError, match=next(iter(options))):
        Bank().tool(**options)


# A format that can grow


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize("where", ["root", "child", "inbox"])
async def test_a_newer_format_is_refused_and_nothing_changes(tmp_path, where):
    bank = Bank()
    clerk = Agent(Watched(REFUND, "Paid."), name="clerk", tools=[bank.tool(approval=True)])
    desk = session(tmp_path, Watched([call("clerk", message="Go")], "Done."), subagents=[clerk])
    [pending] = (await desk.run("Go")).pending
    await desk.approve(pending.id)
    if where == "inbox":
        await desk.store.post("s", b'{"type":"mail","format":99,"event":{"type":"veto"}}')
    else:
        path = tmp_path / f"{'s' if where == 'root' else pending.session_id}.jsonl"
        line = {"type": "format", "format": 99, "seq": len(lines_of(path)) + 1, "ts": "2030-01-01T00:00:00Z"}
        path.write_text(path.read_text() + json.dumps(line) + '\n{"type":"veto"}\n')
    before = {path: path.read_bytes() for path in tmp_path.glob("*.*") if path.is_file()}
    with pytest.raises(JournalTooNew, match="upgrade") as raised:
        await desk.resume()
    assert "salvage" not in str(raised.value) and bank.paid == []
    assert before == {path: path.read_bytes() for path in before}
