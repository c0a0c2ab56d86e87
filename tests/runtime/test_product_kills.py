"""A kill at each write of a turn with a context, all four hooks, an edited approval and notifications."""

import asyncio
from collections import Counter
from contextlib import suppress
from itertools import count

import pytest

from outlast import Agent, Happened, Hooks, NotHappened, Replace, Session, ToolContext, tool
from outlast.runtime.jobs import background_tasks
from tests.support.agents import Crash, Watched, call
from tests.support.dying import DyingStore, stored

CARD = "4111-1111"
PROMPT = f"Refund to {CARD}"
RECORDS = {
    "input": b'"prompt":"Refund to [card]"',
    "late input": b'"type":"input_checked"',
    "call 999": b'"arguments":{"cents":500}}',
    "call 5": b'"type":"call_checked"',
    "result": b"paid 5 to [card]",
    "output": b"Sent to [card]",
    "instructions": b'"type":"turn_prepared"',
}
"""For each question, the bytes that show its answer to be on record."""


class Desk:
    """The world outside the process: what was paid, asked and reported."""

    def __init__(self, folder, where):
        self.folder, self.where = folder, where
        self.paid, self.told, self.asked, self.asked_again = [], [], Counter(), []

    def note(self, question):
        self.asked[question] += 1
        journals = [path.read_bytes() for path in self.folder.glob("*.jsonl")]
        if question == "call 5":  # Other calls are checked too, and only a line after the edit is about this one.
            journals = [journal.partition(b'"decision":')[2] for journal in journals]
        if any(RECORDS[question] in journal for journal in journals):
            self.asked_again.append(question)

    def redact(self, question):
        def hook(ctx, text):
            if CARD in text or "2222" in text:
                self.note("late input" if "2222" in text else question)
                return Replace(text.replace(CARD, "[card]").replace("2222", "[pin]"))

        return hook

    def cap(self, ctx, asked):
        if asked.name == "refund":
            self.note(f"call {asked.arguments['cents']}")
            return Replace({"cents": min(asked.arguments["cents"], 500)})

    def agent(self):
        def found(ctx, arguments):
            return Happened(f"paid {arguments['cents']} to {CARD}") if self.paid else NotHappened()

        @tool(approval=True, settle=0, verify=found)
        def refund(cents: int, ctx: ToolContext):
            self.paid.append((cents, ctx.deps))
            return f"paid {cents} to {CARD}"

        @tool(resumable=True)
        async def settle(ctx: ToolContext):
            return await ctx.step("refund", refund, cents=999)

        asks = call("settle") if self.where == "step" else call("refund", cents=999)
        clerk = Agent(Watched([asks], "Refunded."), name="clerk", tools=[refund])
        self.model = Watched([call("clerk", message="Pay") if self.where == "child" else asks], f"Sent to {CARD}")
        return Agent(
            self.model,
            instructions=lambda ctx: self.note("instructions") or "Be kind.",
            tools=[refund, settle],
            subagents=[clerk],
            deps_from=lambda context: context["user"],
            hooks=Hooks(self.redact("input"), self.cap, self.redact("result"), self.redact("output")),
            on_waiting=self.told.append,
            talk_while_waiting=False,
        )

    async def live(self, store):
        session = self.agent().session("s", store=store, context={"user": "ann"})
        result = await session.run(PROMPT, "r1")
        if result.pending:
            if getattr(store, "died", False):
                raise Crash
            assert result.pending[0].id in [each.pending.id for each in self.told]
            await Session("s", store=store).send("My pin is 2222", "r2")
            await Session("s", store=store).approve(result.pending[0].id, by="mia", arguments={"cents": 5})
            result = await session.run(PROMPT, "r1")
        return result


@pytest.mark.slow
@pytest.mark.parametrize("where", ["call", *(pytest.param(each, marks=pytest.mark.slow) for each in ("step", "child"))])
async def test_a_kill_at_each_write(tmp_path, where):
    for boundary in count():
        desk = Desk(tmp_path / str(boundary), where)
        store = DyingStore(desk.folder, boundary)
        with suppress(Crash):
            await desk.live(store)
        await asyncio.gather(*background_tasks(), return_exceptions=True)
        assert (await desk.live(desk.folder)).output == "Sent to [card]", boundary
        assert desk.paid == [(5, "ann")], boundary
        assert not desk.asked_again and desk.asked.keys() == RECORDS.keys(), boundary
        assert len({each.id for each in desk.told}) == 1, boundary
        assert CARD.encode() not in stored(desk.folder), boundary
        assert not desk.model.requests or "2222" not in desk.model.seen, boundary
        if not store.died:
            break
    assert boundary > 25 and set(desk.asked.values()) == {1} and len(desk.told) == 1
