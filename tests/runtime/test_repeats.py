"""A model does an action again only if it has been shown that the action was done. No tool here has an option."""

import asyncio
from contextlib import nullcontext, suppress
from decimal import Decimal

import pytest

from outlast import Agent, Guard, Happened, Held, Hooks, Limits, NotHappened, Replace, ToolContext, ToolError, tool
from outlast.messages import ToolMessage
from tests.support.agents import Crash, Watched, call, events_of

NOTICE = "This call was not run, because the earlier call"
REFUND = [call("refund", order=7)]
TWICE = [*REFUND, call("refund", "c2", order=7)]


class Shop:
    def __init__(self, store, *replies, child=(), agent={}, **options):  # noqa: B006
        self.paid, self.faults = [], []

        @tool(**options)
        async def refund(order: int, euros: Decimal = Decimal(5), note: str = "") -> str:
            await asyncio.sleep(0.001)
            if self.faults and isinstance(self.faults[0], LookupError):
                raise self.faults.pop(0)
            self.paid.append(order)
            if self.faults:
                raise self.faults.pop(0)
            return f"receipt {len(self.paid)}"

        async def nothing(ctx: ToolContext, arguments, output):
            self.paid.pop()

        @tool(resumable=True)
        async def settle(order: int, fail: bool, ctx: ToolContext) -> str:
            await ctx.step("refund", tool(refund.function, undo=nothing), order=order)
            if fail:
                raise ValueError("No stock.")
            return "Settled."

        self.model, self.child = Watched(*replies), Watched(*child)
        helper = Agent(self.child, name="helper", tools=[refund])
        self.agent = Agent(self.model, tools=[refund, settle], subagents=[helper], **agent)
        self.store = store

    @property
    def session(self):
        """A new one each time, so that all it knows comes from the journal."""
        return self.agent.session("s", store=self.store)


def helper(id="h"):
    return call("helper", id, message="Refund it.")


@pytest.mark.parametrize("second", [{"order": 7}, {"order": "7"}, {"order": 7.0, "euros": "5.00"}])
async def test_twice_in_one_reply_is_once_and_the_second_gets_the_result(tmp_path, second):
    shop = Shop(tmp_path, [*REFUND, call("refund", "b", **second), call("refund", "c", order=8)], "Done.")
    await shop.session.run("Go")
    assert sorted(shop.paid) == [7, 8]
    receipt, notice = sorted(
        shop.model.results[:2], key=lambda text: text.startswith(NOTICE)
    )  # Either may start first.
    assert notice.startswith(f"{NOTICE} refund(") and receipt in notice


async def test_a_model_that_has_the_result_may_ask_again(tmp_path):
    shop = Shop(tmp_path, REFUND, REFUND, "Done.", REFUND, "Done.")
    await shop.session.run("Go")
    await shop.session.run("Again")
    assert shop.paid == [7, 7, 7]


async def test_an_identity_makes_reworded_calls_match(tmp_path):
    shop = Shop(tmp_path, [*REFUND, call("refund", "b", order=7, note="Sorry")], "Done.", identity=["order"])
    await shop.session.run("Go")
    assert shop.paid == [7]


async def test_the_second_runs_if_the_first_has_plainly_failed(tmp_path):
    shop = Shop(tmp_path, [*TWICE, call("refund", "c3", order=7)], "Done.", fails_on=[LookupError])
    shop.faults.append(LookupError())
    await shop.session.run("Go")
    assert shop.paid == [7]


@pytest.mark.parametrize("fault", [TimeoutError, Crash])
async def test_the_second_is_held_if_the_first_falls_into_doubt(tmp_path, fault):
    shop = Shop(tmp_path, TWICE, "Done.")
    shop.faults.append(fault())
    with pytest.raises(Crash) if fault is Crash else nullcontext():
        await shop.session.run("Go")
    [pending] = (await shop.session.resume()).pending
    await shop.session.resolve(pending.id, Happened("found"))
    assert (await shop.session.resume()).output == "Done." and shop.paid == [7] and "found" in shop.model.results[1]


async def test_the_second_takes_the_key_of_a_first_whose_retry_has_failed(tmp_path):
    keys, errors = [], [TimeoutError(), ToolError("Try later.")]

    @tool(if_interrupted="retry")
    async def refund(order: int, ctx: ToolContext) -> str:
        keys.append(ctx.idempotency_key)
        if errors:
            raise errors.pop(0)
        return "Refunded."

    await Agent(Watched(TWICE, "Done."), tools=[refund]).session("s", store=tmp_path).run("Go")
    assert len(keys) == 3 and len(set(keys)) == 1


async def test_two_approvals_of_one_action_run_it_once(tmp_path):
    shop = Shop(tmp_path, TWICE, "Done.", approval=True)
    for pending in (await shop.session.run("Go")).pending:
        await shop.session.approve(pending.id)
    assert (await shop.session.resume()).output == "Done." and shop.paid == [7]


@pytest.mark.parametrize(
    "replies", [[[helper(), helper("b")]], [[helper()], [helper()]], [[helper()], REFUND], [REFUND, [helper()]]]
)
async def test_sub_agents_do_not_repeat_each_other_or_their_parent(any_store, replies):
    shop = Shop(any_store, *replies, "Done.", child=[REFUND, "Refunded: receipt 1."])
    await shop.session.run("Go")
    requests = shop.model.requests + shop.child.requests
    notices = [request[-1].content for request in requests if isinstance(request[-1], ToolMessage)]
    assert shop.paid == [7] and any(text.startswith(NOTICE) and "receipt 1" in text for text in notices)


async def rewind(shop):
    await shop.session.rewind((await shop.session.checkpoints())[-2])
    return shop.session


async def fork(shop):
    return await shop.session.fork((await shop.session.checkpoints())[-2], "fork")


async def compact(shop):
    await shop.session.compact(summarize=False)
    return shop.session


async def compact_and_fork(shop):
    await compact(shop)
    await shop.session.run("Thanks")
    return await shop.session.fork((await shop.session.checkpoints())[-1], "fork")


async def withhold(shop):
    await shop.session.withhold((await events_of(shop.session, "call_result"))[0].seq)
    return shop.session


def obeying(request):
    """Refunds when told to, and asks again after a notice only if it was told to insist."""
    *_, last = request.messages
    prompts = [message.content for message in request.messages if type(message).__name__ == "UserMessage"]
    if isinstance(last, ToolMessage):
        return REFUND if last.content.startswith(NOTICE) and prompts[-1] == "Insist" else "Done."
    return REFUND if last.content in ("Refund", "Insist") else "Noted."


@pytest.mark.parametrize("forget", [rewind, fork, compact, compact_and_fork, withhold])
@pytest.mark.parametrize(("prompt", "paid"), [("Refund", [7]), ("Insist", [7, 7])])
async def test_a_result_that_has_left_the_history_comes_back_as_a_notice(tmp_path, forget, prompt, paid):
    shop = Shop(tmp_path, *[obeying] * 9)
    await shop.session.run("Refund")
    await shop.session.run("Small talk. " * 500)
    await (await forget(shop)).run(prompt)
    [notice] = [text for text in shop.model.results if text.startswith(NOTICE)]
    assert shop.paid == paid and ("receipt 1" in notice) == (forget is not withhold)


async def test_an_imported_result_counts_until_it_is_compacted(tmp_path):
    shop = Shop(tmp_path, *[obeying] * 9)
    asked = {"id": "c", "type": "function", "function": {"name": "refund", "arguments": '{"order": 7}'}}
    history = [
        {"role": "user", "content": "Refund"},
        {"role": "assistant", "tool_calls": [asked]},
        {"role": "tool", "tool_call_id": "c", "content": "old receipt"},
        {"role": "assistant", "content": "Done."},
    ]
    await shop.session.import_history(history, format="openai-chat")
    await shop.session.run("Small talk. " * 500)
    await (await compact(shop)).run("Refund")
    assert shop.paid == [] and "old receipt" in shop.model.results[-1]


@pytest.mark.parametrize("undone", [False, True])
async def test_a_model_has_not_seen_a_step_and_an_undone_step_does_not_count(tmp_path, undone):
    shop = Shop(tmp_path, [call("settle", order=7, fail=undone)], REFUND, "Done.")
    await shop.session.run("Go")
    assert shop.paid == [7] and shop.model.results[1].startswith(NOTICE) != undone
    assert ("receipt" in shop.model.results[1]) == undone


async def test_the_askers_hooks_see_a_result_that_another_agent_got(tmp_path):
    shop = Shop(tmp_path, REFUND, [helper()], "Done.", child=[REFUND, "Refunded."])
    shop.agent.subagents[0].hooks = Hooks(result=lambda ctx, text: Replace(text.replace("receipt", "#")))
    await shop.session.run("Go")
    assert "Its output: # 1" in shop.child.results[0]


async def test_a_read_may_be_asked_for_twice(tmp_path):
    shop = Shop(tmp_path, TWICE, "Done.", read_only=True, agent={"limits": Limits(calls=1)})
    await shop.session.run("Go")
    assert shop.paid == [7, 7]


@pytest.mark.parametrize("forget", [rewind, fork])
async def test_a_doubt_that_is_resolved_late_does_not_hide_a_newer_match(tmp_path, forget):
    replies = iter([REFUND, REFUND, "Done.", "Noted.", REFUND, "Done."])
    shop = Shop(tmp_path, *[lambda request: next(replies)] * 6)
    shop.faults.append(ValueError("after paying"))
    [held] = (await shop.session.run("Refund")).pending
    await shop.session.approve(held.id)
    await shop.session.resume()
    await shop.session.run("Thanks")
    session = await forget(shop)
    [doubt] = await session.pending()
    await session.resolve(doubt.id, Happened("receipt 1"))
    await session.run("Refund")
    assert shop.paid == [7, 7] and shop.model.results[-1].startswith(NOTICE) and "receipt 2" in shop.model.results[-1]


async def test_a_notice_that_a_task_has_yet_to_deliver_does_not_cancel_an_earlier_one(tmp_path):
    both = [*REFUND, call("refund", "c2", order=8)]
    shop = Shop(tmp_path, both, "Started.", both, "Held.", REFUND, *["Done."] * 3, background=True)
    reply = shop.model.reply

    async def resolve(order, outcome):
        [held] = [each for each in await shop.session.pending() if each.arguments == {"order": order}]
        await shop.session.resolve(held.id, outcome)

    async def reply_as_people_answer(request, on_text):
        """The second task ends, with a notice about order 7, while the model asks knowingly for that order."""
        if request.replies == 1:
            while len(await events_of(shop.session, "call_result")) < 2:
                await asyncio.sleep(0.005)
        if request.replies == 4:
            await resolve(8, NotHappened())
            while len(await events_of(shop.session, "call_result")) < 4:
                await asyncio.sleep(0.005)
        return await reply(request, on_text)

    shop.model.reply = reply_as_people_answer
    shop.faults += [ValueError("after paying"), ValueError("after paying")]
    await shop.session.run("Go")
    await resolve(7, Happened("receipt 1"))
    await shop.session.resume()
    assert shop.paid.count(7) == 2


@pytest.mark.parametrize("is_guarded", [False, True])
async def test_a_doubt_holds_the_identity_that_it_ran_with_after_a_default_has_changed(tmp_path, is_guarded):
    shipped = []

    async def ask(default, **arguments):
        @tool(identity=["order", "rush"])
        async def ship(order: int, rush: bool = default) -> str:
            shipped.append((order, rush))
            raise TimeoutError

        if not is_guarded:
            model = Watched(*[call("ship", **arguments), "Done."] * 2)
            return await Agent(model, tools=[ship]).run(f"Ship {arguments}.", session="s", store=tmp_path)
        with suppress(TimeoutError, Held):
            await Guard(tmp_path).call(ship, arguments, scope="s")

    await ask(False, order=7)
    await ask(True, order=7, rush=False)
    assert shipped == [(7, False)]
