"""The four hooks, and instructions, tools and approvals that depend on the context."""

import asyncio
import threading
from functools import partial

import pytest

from outlast import (
    Agent,
    Attachment,
    Happened,
    Hooks,
    OutcomeUnknown,
    Refuse,
    Replace,
    RequestConflict,
    Session,
    StepFailed,
    ToolContext,
    UsageError,
    tool,
)
from outlast.core.text import digest
from outlast.events import TextDelta
from outlast.messages import Reply, Text
from outlast.testing import ScriptedModel
from tests.support.agents import Crash, Watched, call, events_of, until
from tests.support.dying import stored
from tests.support.stores import holds_text

CARD = "4111-1111"


def redact(ctx, text):
    return Replace(text.replace(CARD, "[card]")) if CARD in text else None


def counted(hook, asked):
    def ask(ctx, value):
        asked.append(value)
        return hook(ctx, value)

    return ask


def under_parent(child, **options):
    return Agent(Watched([call(child.name, message="Do it")], "Done."), subagents=[child], **options)


# Input


@pytest.mark.parametrize("way", ["run", "first send", "later send", "send while running"])
async def test_a_replaced_input_is_never_stored_and_a_retry_matches_by_its_id(tmp_path, way):
    asked, text = [], f"My card is {CARD}"

    async def pause():
        for _ in range(2):
            await agent.session("s", store=tmp_path).send(text, "r1")
            assert CARD.encode() not in stored(tmp_path)
            await until(lambda: not list(tmp_path.glob("*.inbox")))

    script = {"later send": ["Hi."], "send while running": [[call("pause")]]}.get(way, [])
    agent = Agent(Watched(*script, "Noted."), tools=[pause], hooks=Hooks(input=counted(redact, asked)))
    session = agent.session("s", store=tmp_path)
    if script:
        await session.run("Hello")
    if way.endswith("send"):
        await session.send(text, "r1")
    for _ in range(2):
        assert (await session.run(text, "r1")).output == "Noted."
    assert asked.count(text) == 1 and agent.model.seen.count("My card is [card]") == 1
    assert CARD.encode() not in stored(tmp_path) and digest(text).encode() not in stored(tmp_path)


async def test_a_retry_without_an_id_matches_by_the_replaced_text(tmp_path):
    agent = Agent(Watched([call("pay")]), tools=[tool(lambda: 1, name="pay", approval=True)], hooks=Hooks(input=redact))
    first, again = [await agent.run(f"Use {CARD}", session="s", store=tmp_path) for _ in range(2)]
    assert first.pending == again.pending != []


async def test_an_input_that_passed_still_conflicts_with_another_under_its_id(tmp_path):
    session = Agent(Watched("Hi."), hooks=Hooks(input=redact)).session(store=tmp_path)
    await session.run("Hello", "r1")
    with pytest.raises(RequestConflict):
        await session.run("Other", "r1")


@pytest.mark.parametrize("hook", [lambda ctx, text: Refuse("no cards"), lambda ctx, text: int(text), lambda c, t: t])
async def test_a_refused_input_is_recorded_without_its_text_and_withdraws_nothing(tmp_path, hook):
    asked = []
    check = counted(lambda ctx, text: hook(ctx, text) if CARD in text else None, asked)
    agent = Agent(Watched([call("pay")]), tools=[tool(lambda: 1, name="pay", approval=True)], hooks=Hooks(input=check))
    session = agent.session(store=tmp_path)
    waiting = await session.run("Pay")
    for _ in range(2):
        result = await session.run(CARD, "r1")
        assert result.status == "stopped" and result.reason.startswith("refused (")
        with pytest.raises(UsageError, match="refused"):
            await session.send(CARD, "r2")
    assert asked == ["Pay", CARD, CARD] and CARD.encode() not in stored(tmp_path)
    assert await session.pending() == waiting.pending


@pytest.mark.parametrize("in_turn", [False, True])
async def test_a_message_sent_without_agent_code_is_hooked_before_any_model_sees_it(tmp_path, in_turn):
    async def send():
        for text in (f"Card {CARD}", "rude", "Thanks"):
            await Session("s", store=tmp_path).send(text)

    asked = []
    hook = counted(lambda ctx, text: Refuse("rude") if text == "rude" else redact(ctx, text), asked)
    agent = Agent(Watched([call("send")] if in_turn else "Hi.", *"abc"), tools=[send], hooks=Hooks(input=hook))
    session = agent.session("s", store=tmp_path)
    await session.run("Hello")
    if not in_turn:
        await send()
        await session.resume()
    await session.run("Bye")
    await (await session.fork((await session.checkpoints())[-1], "fork")).run("Forked")
    assert "Card [card]\nThanks" in agent.model.seen and "rude" not in agent.model.seen
    assert asked == ["Hello", f"Card {CARD}", "rude", "Thanks", "Bye", "Forked"]


async def test_a_queue_that_is_all_refused_starts_no_turn(tmp_path):
    agent = Agent(Watched("Hi."), hooks=Hooks(input=lambda ctx, text: Refuse("no") if text == "rude" else None))
    session = agent.session("s", store=tmp_path)
    await session.run("Hello")
    await Session("s", store=tmp_path).send("rude")
    assert (await session.resume()).reason == "refused (no)"
    assert len(agent.model.requests) == 1 and not (await session.store.summary("s")).runnable


async def test_an_input_hook_gets_the_context_and_can_drop_an_attachment(tmp_path):
    def text_only(ctx, parts):
        return Replace([ctx.deps, *(part for part in parts if isinstance(part, str))])

    agent = Agent(Watched("Hi."), hooks=Hooks(input=text_only), deps_from=lambda context: context["user"])
    session = agent.session(store=tmp_path, context={"user": "ann"})
    await session.send(["Look", Attachment(b"scan", "image/png")])
    await session.resume()
    assert agent.model.requests[0][0].content == "ann\n\nLook"


async def test_a_sub_agent_can_refuse_its_task(tmp_path):
    clerk = Agent(Watched(), name="clerk", hooks=Hooks(input=lambda ctx, text: Refuse("not mine")))
    agent = under_parent(clerk)
    assert (await agent.run("Go", store=tmp_path)).output == "Done."
    assert "refused (not mine)" in agent.model.results[0]


# Calls


def payer(where, hook, **options):
    paid = []

    @tool(**options)
    def pay(cents: int):
        paid.append(cents)

    @tool(resumable=True)
    async def settle(ctx: ToolContext):
        await ctx.step("pay", pay, cents="500")

    hooks = Hooks(call=lambda ctx, asked: hook(ctx, asked) if asked.name == "pay" else None)
    model = Watched([call("settle") if where == "step" else call("pay", cents="500")], "Done.")
    clerk = Agent(model, name="clerk", tools=[pay, settle], hooks=None if where == "child" else hooks)
    return under_parent(clerk, hooks=hooks) if where == "child" else clerk, model, paid


@pytest.mark.parametrize("where", ["call", "step", "child"])
async def test_a_call_hook_comes_before_approval_and_is_asked_once(tmp_path, where):
    asked = []
    halve = counted(lambda ctx, asked: Replace({"cents": asked.arguments["cents"] // 2}), asked)
    agent, model, paid = payer(where, halve, approval=True)
    [pending] = (await agent.run("Go", session="s", store=tmp_path)).pending
    assert pending.arguments == {"cents": 250}
    await Session("s", store=tmp_path).approve(pending.id)
    await agent.session("s", store=tmp_path).resume()
    assert paid == [250] and len(asked) == 1 and '{"cents":250}' in model.results[0]


@pytest.mark.parametrize("where", ["call", "step", "child"])
@pytest.mark.parametrize("answer", [Refuse("too much"), Replace({"cents": "many"}), Replace(5), True])
async def test_a_refused_call_does_not_run_and_asks_nobody(tmp_path, where, answer):
    agent, model, paid = payer(where, lambda ctx, asked: answer, approval=True)
    assert (await agent.run("Go", store=tmp_path)).output == "Done."
    assert not paid and "refused" in model.results[0]


async def test_a_persons_edit_is_hooked_and_what_the_hook_makes_of_it_needs_approval(tmp_path):
    agent, _, paid = payer(
        "call", lambda c, asked: Replace({"cents": min(asked.arguments["cents"], 99)}), approval=True
    )
    session = agent.session(store=tmp_path)
    await session.approve((await session.run("Go")).pending[0].id, arguments={"cents": 200})
    [again] = (await session.resume()).pending
    assert again.arguments == {"cents": 99} and not paid
    await session.approve(again.id, arguments={"cents": 7})
    await session.resume()
    assert paid == [7]


@pytest.mark.parametrize("kind", ["call", "output"])
async def test_a_cancel_does_not_wait_for_a_hook(tmp_path, kind):
    began, paid = asyncio.Event(), []

    async def hang(ctx, value):
        began.set()
        await asyncio.Event().wait()

    pay = tool(lambda: paid.append(1), name="pay")
    session = Agent(Watched([CARD, call("pay")]), tools=[pay], hooks=Hooks(**{kind: hang})).session(store=tmp_path)
    running = asyncio.create_task(session.run("Go"))
    await began.wait()
    await session.cancel()
    assert (await running).status == "cancelled" and not paid
    assert (CARD.encode() in stored(tmp_path)) == (kind == "call")


# Results


@pytest.mark.parametrize("inside", [False, True], ids=["root", "sub-agent"])
@pytest.mark.parametrize(
    "way", ["plain", "error", "unknown", "late", "verify", "background", "step", "body", "body error", "undo"]
)
async def test_a_replaced_result_is_never_stored(tmp_path, way, inside):
    release, secret = threading.Event(), f"card {CARD}"

    def lookup():
        if way in ("error", "unknown", "verify"):
            raise (ValueError if way == "error" else TimeoutError)(secret)
        if way == "late":
            release.wait()
        return {"card": secret}

    async def body(ctx: ToolContext):
        if way == "step":
            return (await ctx.step("look", lookup))["card"].upper()
        if way == "undo":
            await ctx.step("book", tool(lambda: 1, name="book", undo=lambda *_: secret))
        if way != "body":
            raise ValueError(secret)
        return secret

    options = {
        "late": {"timeout": 0.01},
        "verify": {"verify": lambda ctx, arguments: Happened(secret)},
        "background": {"background": True},
    }.get(way, {})
    resumable = way in ("step", "body", "body error", "undo")
    made = tool(body, name="look", resumable=True) if resumable else tool(lookup, name="look", **options)
    model, hooks = Watched([call("look")], *["Done."] * 3), Hooks(result=redact)
    agent = Agent(model, name="clerk", tools=[made], hooks=None if inside else hooks)
    session = (under_parent(agent, hooks=hooks) if inside else agent).session(store=tmp_path)
    await session.run("Go")
    if way == "late":
        release.set()
        await until(lambda: b'"late_result"' in stored(tmp_path) and not list(tmp_path.glob("*.inbox")))
    else:
        assert "card [card]" in model.seen.lower()
    assert CARD.encode() not in stored(tmp_path) and b"card [card]" in stored(tmp_path)


async def test_a_sub_agents_answer_is_hooked_as_a_result_before_its_own_journal_has_it(tmp_path):
    agent = under_parent(Agent(Watched(f"It is {CARD}"), name="clerk"), hooks=Hooks(result=redact))
    streamed = [event async for event in agent.session(store=tmp_path).stream("Go")]
    assert agent.model.results[0].endswith("\nIt is [card]")
    assert CARD.encode() not in stored(tmp_path) and CARD not in repr(streamed)


async def test_a_result_hook_that_raises_never_hides_that_the_call_ran(tmp_path):
    ledger = []

    @tool(undo=lambda *_: ledger.append("undone"))
    def pay():
        ledger.append("paid")
        return CARD

    @tool(resumable=True)
    async def settle(ctx: ToolContext):
        with pytest.raises(StepFailed, match="did run"):
            await ctx.step("pay", pay)
        raise ValueError

    agent = Agent(
        Watched([call("pay")], [call("settle")], "Done."),
        tools=[pay, settle],
        hooks=Hooks(result=lambda ctx, text: int(text) if ctx.tool == "pay" else None),
    )
    await agent.run("Go", session="s", store=tmp_path)
    first = (await events_of(Session("s", store=tmp_path), "call_result"))[0]
    assert "did run" in first.content and not first.is_error
    assert ledger == ["paid", "paid", "undone"] and CARD.encode() not in stored(tmp_path)


# Output


async def test_no_text_is_streamed_or_stored_ahead_of_the_output_hook(tmp_path):
    clerk = Agent(Watched("For my parent only"), name="clerk")
    model = Watched(["Card 4111", "-1111, wait", call("clerk", message="Go")], f"It is {CARD}")
    agent = Agent(model, subagents=[clerk], hooks=Hooks(output=redact))
    events = [event async for event in agent.session(store=tmp_path).stream("Go")]
    assert [event.text for event in events if isinstance(event, TextDelta)] == ["Card [card], wait", "It is [card]"]
    assert events[-1].result.output == "It is [card]" and b"4111-" not in stored(tmp_path)


async def test_a_refused_output_stops_the_turn_and_runs_none_of_its_calls(tmp_path):
    paid = []
    hooks = Hooks(output=lambda ctx, text: Refuse("a card") if CARD in text else None)
    agent = Agent(Watched([CARD, call("pay")], "Sorry."), tools=[tool(lambda: paid.append(1), name="pay")], hooks=hooks)
    session = agent.session(store=tmp_path)
    result = await session.run("Go")
    assert (result.status, result.reason, paid) == ("stopped", "refused (a card)", [])
    assert (await session.run("Well?")).output == "Sorry." and CARD.encode() not in stored(tmp_path)


# Instructions, tools and approvals that depend on the context


async def test_instructions_and_enabled_are_asked_once_a_turn(tmp_path):
    asked, ran, world = [], [], {"open": False}

    def instructions(ctx):
        asked.append("instructions")
        return f"Serve {ctx.context['user']}, open: {world['open']}"

    async def is_open(ctx):
        asked.append(ctx.tool)
        return world["open"]

    @tool(if_interrupted="retry")
    def die(ctx: ToolContext):
        if ctx.attempt == 1:
            raise Crash

    model = Watched([call("die")], [call("export")], "No.", [call("export")], "Yes.", "Bye.")
    export = tool(lambda: ran.append(1), name="export", enabled=is_open)
    agent = Agent(model, instructions=instructions, tools=[die, export])
    with pytest.raises(Crash):
        await agent.run("Go", session="s", store=tmp_path, context={"user": "ann"})
    world["open"] = True
    session = agent.session("s", store=tmp_path)
    await session.resume()
    assert (model.last.instructions, [spec.name for spec in model.last.tools]) == ("Serve ann, open: False", ["die"])
    assert asked == ["instructions", "export"] and not ran and "not available" in model.results[-1]
    await session.run("Again")
    await session.run("And again")
    assert ran == [1] and model.last.instructions == "Serve ann, open: True"
    assert stored(tmp_path).count(b"Serve ann, open: True") == 1


@pytest.mark.parametrize("private", [False, True])
async def test_a_disabled_tool_does_not_run_as_a_step(tmp_path, private):
    ran = []
    export = tool(lambda: ran.append(1), name="export", enabled=lambda ctx: ctx.context["pro"])

    @tool(resumable=True)
    async def job(ctx: ToolContext):
        await ctx.step("export", export)

    agent = Agent(Watched([call("job")], "Done."), tools=[job] if private else [job, export])
    for pro in (False, True):
        await agent.run("Go", store=tmp_path, context={"pro": pro})
        assert len(ran) == pro


@pytest.mark.parametrize(
    "approval, waits",
    [
        (lambda arguments, ctx: arguments["cents"] > ctx.context["limit"], True),
        (lambda arguments, limit=100: arguments["cents"] > limit, False),
        (lambda arguments: arguments["account"] != "secret", False),
    ],
)
async def test_approval_gets_ctx_only_if_it_requires_it_and_sees_what_a_partial_bound(tmp_path, approval, waits):
    def pay(cents: int, account: str): ...

    bound = tool(partial(pay, account="secret"), approval=approval, identity=["account", "cents"])
    agent = Agent(Watched([call("pay", cents=50)], "Done."), tools=[bound])
    result = await agent.run("Go", store=tmp_path, context={"limit": 10})
    assert [pending.message for pending in result.pending] == ["This call needs approval."] * waits
    assert b"secret" not in stored(tmp_path)


@pytest.mark.parametrize("stop", ["truncated", "pause"])
async def test_a_sub_agents_unfinished_answer_passes_the_result_hook_too(tmp_path, stop):
    clerk = Agent(ScriptedModel([Reply((Text(f"It is {CARD}"),), stop), "That is all."]), name="clerk")
    await under_parent(clerk, hooks=Hooks(result=redact)).run("Go", store=tmp_path)
    assert holds_text(str(tmp_path), "It is [card]")
    assert not holds_text(str(tmp_path), CARD)


async def test_an_error_that_is_cut_short_in_a_card_number_leaves_no_part_of_it(tmp_path):
    def charge(padding: int):
        raise OutcomeUnknown(f"{CARD} {'x' * padding}{CARD} was sent.")

    for padding in range(460, 475, 3):
        agent = Agent(Watched([call("charge", padding=padding)], "Done."), tools=[charge], hooks=Hooks(result=redact))
        [unknown] = (await agent.run("Go", store=tmp_path)).unknown
        assert "[card] xxx" in unknown.message
    assert not holds_text(str(tmp_path), "x4")


async def test_a_listener_that_masks_the_arguments_in_an_event_does_not_change_the_call(tmp_path):
    paid = []

    def pay(card: str):
        paid.append(card)

    session = Agent(Watched([call("pay", card=CARD)], "Done."), tools=[tool(pay, approval=True)]).session(
        "s", store=tmp_path
    )
    async for event in session.stream("Go"):
        for holder in (event, *getattr(event, "parts", ())):
            if getattr(holder, "arguments", None):
                holder.arguments["card"] = "****"
    await session.approve((await session.pending())[0].id)
    await session.resume()
    assert paid == [CARD]
