"""A call with a start and no result: the policies, `verify`, timeouts and the gate."""

import asyncio
import sys
import threading
import time

import httpx2
import pytest

from outlast import Agent, Happened, NotHappened, NotPending, OutcomeUnknown, Session, ToolContext, UsageError, tool
from outlast.errors import ToolError
from tests.support.agents import Crash, Watched, call, events_of, until

REFUND = [call("refund", order=7, cents=500)]


class Shop:
    """A refund tool that takes effect, then meets the next of `faults`."""

    def __init__(self, store, *replies, faults=(Crash,), **options):
        self.store, self.model, self.faults, self.runs = store, Watched(*replies), list(faults), []
        self.deploy(**options)

    def deploy(self, **options):
        async def refund(order: int, cents: int, ctx: ToolContext):
            self.runs.append((order, ctx.idempotency_key, ctx.attempt))
            if self.faults:
                raise self.faults.pop(0)
            return "refunded"

        self.session = Agent(self.model, tools=[tool(refund, **options)]).session("s", store=self.store)

    async def crash(self):
        with pytest.raises(Crash):
            await self.session.run("Refund order 7")
        return self

    @property
    def keys(self):
        return len({key for _, key, _ in self.runs})


async def test_by_default_the_model_is_told_and_goes_on(any_store):
    shop = await Shop(any_store, REFUND, "Unsure.").crash()
    [before] = await shop.session.pending()
    assert (await shop.session.resume()).output == "Unsure."
    assert len(shop.runs) == 1 and "[unknown]" in shop.model.results[0]
    assert await shop.session.pending() == [before] and before.idempotency_key == shop.runs[0][1]


async def test_retry_uses_the_same_key_and_asks_after_three_attempts(tmp_path):
    shop = Shop(tmp_path, REFUND, "Done.", faults=[Crash] * 3, if_interrupted="retry")
    for _ in range(3):
        await shop.crash()
    [pending] = (await shop.session.resume()).pending
    await shop.session.resolve(pending.id, NotHappened())
    assert (await shop.session.resume()).output == "Done."
    assert ([attempt for *_, attempt in shop.runs], shop.keys, await shop.session.pending()) == ([1, 2, 3, 4], 1, [])


@pytest.mark.parametrize(("then", "now"), [("retry", "report"), ("report", "retry")])
async def test_retry_needs_both_the_recorded_and_the_current_policy(tmp_path, then, now):
    shop = await Shop(tmp_path, REFUND, "Unsure.", if_interrupted=then).crash()
    shop.deploy(if_interrupted=now)
    await shop.session.resume()
    assert len(shop.runs) == 1


async def test_a_removed_tool_is_answered_from_the_journal(tmp_path):
    shop = await Shop(tmp_path, REFUND, "Unsure.", if_interrupted="retry").crash()
    await Agent(shop.model).session("s", store=tmp_path).resume()
    assert "may have taken effect" in shop.model.results[0]


async def test_ask_waits_for_a_person_and_the_first_answer_stands(any_store):
    shop = await Shop(any_store, REFUND, "Done.", if_interrupted="ask").crash()
    result = await shop.session.resume()
    [pending] = result.pending
    assert (result.status, pending.kind, pending.tool, pending.held) == ("waiting", "unknown_outcome", "refund", None)
    operator = Session("s", store=any_store)
    with pytest.raises(UsageError, match="resolve it"):
        await operator.approve(pending.id)
    await operator.resolve(pending.id, Happened({"id": "re_1"}))
    with pytest.raises(NotPending):
        await operator.resolve(pending.id, NotHappened())
    await shop.session.resume()
    assert (shop.model.results, len(shop.runs)) == (['{"id":"re_1"}'], 1)


async def test_a_crashed_call_can_be_resolved_before_any_resume(any_store):
    shop = await Shop(any_store, REFUND, "Done.").crash()
    await shop.session.resolve((await shop.session.pending())[0].id, Happened("by hand"))
    assert (await shop.session.store.summary("s")).state == "crashed"
    await shop.session.resume()
    assert shop.model.seen == "Refund order 7\n\nby hand"


@pytest.mark.parametrize(
    ("verify", "runs", "told"),
    [
        (lambda ctx, arguments: Happened(f"found {arguments['order']}"), 1, "found 7"),
        (lambda ctx, arguments: NotHappened(), 2, "refunded"),
        (lambda ctx, arguments: None, 1, "[unknown]"),
        (lambda ctx, arguments: False, 1, "[unknown]"),
        (lambda ctx, arguments: 1 / 0, 1, "[unknown]"),
    ],
)
async def test_verify_decides_if_it_can(tmp_path, verify, runs, told):
    shop = await Shop(tmp_path, REFUND, "Done.", settle=0, verify=verify).crash()
    await shop.session.resume()
    assert (len(shop.runs), shop.keys) == (runs, 1) and shop.model.results[0].startswith(told)


@pytest.mark.parametrize(("found", "told"), [(Happened("found"), "found"), (NotHappened(), "[not_started]")])
async def test_a_new_prompt_asks_verify_and_runs_nothing(tmp_path, found, told):
    async def verify(ctx, arguments):
        return found

    shop = await Shop(tmp_path, REFUND, "Hello.", settle=0, verify=verify, if_interrupted="retry").crash()
    await shop.session.run("Hi")
    assert len(shop.runs) == 1 and shop.model.results[0].startswith(told)


def wrapped(cause):
    error = RuntimeError("the payment failed")
    error.__cause__ = ExceptionGroup("several", [ValueError(), cause])
    return error


@pytest.mark.parametrize(
    ("fault", "options", "unknown"),
    [
        (OutcomeUnknown("no reply"), {"unknown_on": []}, True),
        (TimeoutError(), {}, True),
        (ConnectionResetError(), {}, True),
        (asyncio.CancelledError(), {}, True),
        (wrapped(httpx2.ReadTimeout("slow")), {}, True),
        (httpx2.RemoteProtocolError("gone"), {}, True),
        (httpx2.ConnectError("refused"), {}, True),
        (wrapped(KeyError()), {"unknown_on": [LookupError]}, True),
        (TimeoutError(), {"unknown_on": [LookupError]}, True),
        (ValueError(), {"unknown_on": [LookupError]}, False),
        (ToolError("No such order."), {}, False),
    ],
)
async def test_which_exceptions_leave_a_doubt(tmp_path, fault, options, unknown):
    shop = Shop(tmp_path, REFUND, "Done.", faults=[fault], **options)
    await shop.session.run("Go")
    assert ("[unknown]" in shop.model.results[0], len(await shop.session.pending())) == (unknown, unknown)


async def test_a_sync_tool_that_exits_ends_only_itself(tmp_path):
    model = Watched([call("leave")], "Unsure.")
    await Agent(model, tools=[tool(lambda: sys.exit(2), name="leave")]).run("Go", store=tmp_path)
    assert "[unknown]" in model.results[0] and "exit(2)" in model.results[0]


async def test_a_timeout_is_unknown_even_if_the_tool_turns_it_into_an_error(tmp_path):
    @tool(timeout=0.01)
    async def deploy():
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            raise RuntimeError("aborted") from None

    model = Watched([call("deploy")], "Unsure.")
    await Agent(model, tools=[deploy]).run("Go", store=tmp_path)
    assert "[unknown]" in model.results[0] and "timed out" in model.results[0]


def test_a_thread_left_running_is_not_verified_away_and_its_late_result_counts(any_store):
    release, runs = threading.Event(), []

    @tool(timeout=0.01, settle=0, verify=lambda ctx, arguments: NotHappened())
    def deploy():
        runs.append(threading.current_thread())
        release.wait()
        return "deployed late"

    model = Watched([call("deploy")], [call("deploy")], "Done.")
    agent = Agent(model, tools=[deploy])
    assert agent.run_sync("Go", session="s", store=any_store).status == "waiting"
    release.set()
    runs[0].join()
    assert agent.run_sync("Go", session="s", store=any_store).status == "completed"
    assert len(runs) == 1 and "deployed late" in model.results[1]


async def held(store, second=REFUND, **options):
    shop = await Shop(store, REFUND, second, "Done.", REFUND, "Again.", **options).crash()
    return shop, await shop.session.resume()


@pytest.mark.parametrize(("cents", "differs"), [("500", False), (499, True)])
async def test_a_repeat_is_held_and_happened_answers_it(tmp_path, cents, differs):
    shop, result = await held(tmp_path, [call("refund", order=7, cents=cents)])
    [pending] = result.pending
    assert (pending.arguments["cents"], pending.held.arguments["cents"]) == (500, cents)
    assert "identity" in pending.message and "retry" in pending.message
    await shop.session.resolve(pending.id, Happened("re_1"))
    await shop.session.resume()
    first, second = shop.model.results
    assert len(shop.runs) == 1 and first.startswith("[unknown]")
    assert '"cents":500' in second and "re_1" in second and ("separate action" in second) == differs
    assert (await shop.session.run("Once more")).output == "Again." and shop.keys == 2


@pytest.mark.parametrize(("cents", "keys"), [(500, 1), (499, 2)])
async def test_not_happened_runs_the_held_call(tmp_path, cents, keys):
    shop, result = await held(tmp_path, [call("refund", order=7, cents=cents)])
    await shop.session.resolve(result.pending[0].id, NotHappened())
    await shop.session.resume()
    assert (len(shop.runs), shop.keys) == (2, keys) and "did not take effect" in shop.model.seen


@pytest.mark.parametrize(("answer", "runs"), [("approve", 2), ("deny", 1)])
async def test_approve_and_deny_answer_a_held_call_and_the_doubt_stays(tmp_path, answer, runs):
    shop, result = await held(tmp_path)
    await getattr(shop.session, answer)(result.pending[0].id)
    await shop.session.resume()
    assert (len(shop.runs), shop.keys) == (runs, runs)
    again = await shop.session.run("Once more")
    assert again.status == "waiting" and again.pending[0].id != result.pending[0].id


@pytest.mark.parametrize(("order", "status"), [(7, "waiting"), (8, "completed")])
async def test_identity_narrows_the_gate(tmp_path, order, status):
    _, result = await held(tmp_path, [call("refund", order=order, cents=1)], identity=["order"])
    assert result.status == status


async def test_the_gate_asks_verify_again(tmp_path):
    answers = [None, Happened("re_1")]
    shop, result = await held(tmp_path, settle=0, verify=lambda ctx, arguments: answers.pop(0))
    assert (result.status, len(shop.runs)) == ("completed", 1) and "re_1" in shop.model.results[1]


@pytest.mark.parametrize(
    ("cents", "identity", "status", "keys", "doubts"),
    [(500, None, "completed", 1, 0), (1, None, "waiting", 1, 1), (1, ["order"], "waiting", 1, 1)],
)
async def test_the_gate_and_a_retry_tool(tmp_path, cents, identity, status, keys, doubts):
    second = [call("refund", order=7, cents=cents)]
    shop = await Shop(tmp_path, REFUND, second, "Done.", if_interrupted="retry", identity=identity).crash()
    assert ((await shop.session.run("Hi")).status, shop.keys) == (status, keys)
    assert len(await shop.session.pending()) == doubts


async def test_a_resolution_that_lands_while_the_model_writes_still_applies(tmp_path):
    shop = await Shop(tmp_path, REFUND, REFUND, "Done.").crash()
    [pending], reply = await shop.session.pending(), shop.model.reply

    async def slow_reply(request, on_text):
        if request.replies == 1:
            await Session("s", store=tmp_path).resolve(pending.id, Happened("re_1"))
            await until(lambda: not (tmp_path / "s.inbox").exists())
        return await reply(request, on_text)

    shop.model.reply = slow_reply
    assert (await shop.session.resume()).status == "completed"
    assert len(shop.runs) == 1 and "re_1" in shop.model.results[1]


async def test_news_of_a_resolution_is_appended_once(tmp_path):
    shop = await Shop(tmp_path, REFUND, "Unsure.", "Good.", "Bye.").crash()
    await shop.session.resume()
    before = shop.model.requests[-1]
    await shop.session.resolve((await shop.session.pending())[0].id, Happened("re_1"))
    await shop.session.run("Well?")
    await shop.session.run("Thanks")
    assert shop.model.requests[-1][: len(before)] == before and shop.model.seen.count("re_1") == 1
    assert len(await events_of(shop.session, "call_result")) == 1


async def test_a_failed_retry_keeps_the_doubt_and_its_key(tmp_path):
    shop = Shop(tmp_path, REFUND, REFUND, "Done.", faults=[Crash, ToolError()], if_interrupted="retry")
    await shop.crash()
    await shop.session.resume()
    assert "earlier attempt may have taken effect" in shop.model.results[0]
    assert (len(shop.runs), shop.keys, await shop.session.pending()) == (3, 1, [])


async def test_an_async_tool_behind_a_plain_wrapper_is_interrupted_and_stays_unknown(tmp_path):
    threads, interrupted = [], []

    async def deploy():
        try:
            await asyncio.Event().wait()
        finally:
            interrupted.append(True)

    def wrapper():
        threads.append(threading.current_thread())
        return deploy()

    session = Agent(Watched([call("wrapper")], "Unsure."), tools=[tool(wrapper, timeout=1)]).session(store=tmp_path)
    await session.run("Go")
    await until(lambda: interrupted and not threads[0].is_alive())
    assert len(await session.pending()) == 1


async def test_a_late_result_stands_when_the_retry_is_interrupted_too(tmp_path):
    first_may_end, runs = threading.Event(), []

    @tool(if_interrupted="retry", timeout=2)
    def pay(ctx: ToolContext):
        runs.append(threading.current_thread())
        if ctx.attempt == 1:
            first_may_end.wait()
            return "paid"
        first_may_end.set()
        runs[0].join()
        while (tmp_path / "s.inbox").exists():
            time.sleep(0.01)
        raise OutcomeUnknown

    model = Watched([call("pay")], "Done.")
    session = Agent(model, tools=[pay]).session("s", store=tmp_path)
    await session.run("Go")
    assert (len(runs), model.results) == (2, ["paid"])


@pytest.mark.parametrize(("stop", "status"), [("cancel", "cancelled"), ("suspend", "suspended")])
async def test_a_stop_while_the_old_turn_is_closed_holds_for_the_new_one(tmp_path, stop, status):
    async def verify(ctx, arguments):
        await getattr(Session("s", store=tmp_path), stop)()

    shop = await Shop(tmp_path, REFUND, "Hello.", settle=0, verify=verify).crash()
    assert ((await shop.session.run("Hi")).status, len(shop.model.requests)) == (status, 1)
    assert (await shop.session.resume()).output == ("Hello." if stop == "suspend" else None)


async def test_a_resolution_that_comes_while_the_agent_connects_reaches_the_model_before_it_is_asked(tmp_path):
    shop = await Shop(tmp_path, REFUND, "I cannot tell.", "It was refunded.").crash()
    [unknown] = (await shop.session.resume()).unknown

    async def slow_deps(context):
        operator = Session("s", store=tmp_path)
        await operator.resolve(unknown.id, Happened("receipt 41"))
        while not await events_of(operator, "resolution"):
            await asyncio.sleep(0.01)

    await Agent(shop.model, deps_from=slow_deps).run("Was it refunded?", session="s", store=tmp_path)
    assert "did take effect. Its output: receipt 41" in shop.model.seen


@pytest.mark.parametrize(("order", "paid"), [(7, []), (8, [8])])
async def test_a_tool_that_is_renamed_and_given_another_parameter_is_still_held(tmp_path, order, paid):
    shop = await Shop(tmp_path, REFUND, [call("pay_back", order=order, cents=500, rush=True)], "Done.").crash()
    ledger = []

    def pay_back(order: int, cents: int, rush: bool = False):
        ledger.append(order)

    result = await Agent(shop.model, tools=[pay_back]).session("s", store=tmp_path).resume()
    assert (ledger, result.status) == (paid, "completed" if paid else "waiting")
