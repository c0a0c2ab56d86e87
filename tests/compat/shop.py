"""A user's program, with a `Model` and a `Store` of its own. It also runs under old releases, to write fixtures.

A prompt is a plan, such as `<pay a> <clerk big b>`: pay order a, then have the sub-agent pay order b with `big`.
"""

import asyncio
import json
import os
import re
import signal
import sys
from pathlib import Path

import msgspec

import outlast
from outlast import Agent, Happened, Model, NotHappened, Session, ToolCall, ToolContext, Usage, tool
from outlast.journal import open_store
from outlast.messages import AssistantMessage, Reply, Text, UserMessage, text_of


def die():
    os.kill(os.getpid(), signal.SIGKILL)


class Stubborn(Model):
    """It asks for each step of the plan until it has seen that order done, so only Outlast prevents a repeat."""

    def __init__(self):
        self.name = "custom:stubborn"

    async def reply(self, request, on_text):
        seen = " ".join(text_of(m.content) for m in request.messages if not isinstance(m, AssistantMessage))
        prompts = " ".join(text_of(m.content) for m in request.messages if isinstance(m, UserMessage))
        plan = re.findall(r"<(clerk )?(\w+) ([\w-]+)>", prompts)
        for delegated, name, order in plan:
            if f"done:{order}." not in seen:
                call = ("clerk", {"message": f"<{name} {order}>"}) if delegated else (name, {"order": order})
                return Reply((ToolCall(f"c{request.replies}", *call),), "tool_use", Usage(10, 5))
        answer = " ".join(dict.fromkeys(f"done:{order}." for *_, order in plan))
        on_text(answer)
        return Reply((Text(answer),), "end", Usage(10, 5))


class Shop:
    """`kill` is "before" or "after" the next payment."""

    def __init__(self, store, folder, session="s", kill=None):
        self.folder, self.kill, self.store = Path(folder), kill, open_store(store)
        tools = [
            self._payment("pay"),
            self._payment("again", if_interrupted="retry"),
            self._payment("asks", if_interrupted="ask", identity=["order"]),
            self._payment("checked", settle=0, verify=lambda ctx, arguments: self._look_up(arguments["order"])),
            self._payment("big", approval=True),
        ]
        if hasattr(outlast, "Guard"):  # The first release has neither guards nor steps.
            tools.append(self._instalments())
        self.agent = Agent(Stubborn(), tools=tools, subagents=[Agent(Stubborn(), name="clerk", tools=tools)])
        self.session = self.agent.session(session, store=self.store)

    def _pay(self, name, order, cents, key):
        if self.kill == "before":
            die()
        allowed = name != "big" or (self.folder / f"approved-{order}").exists()
        line = {"tool": name, "order": order, "cents": cents, "key": key, "allowed": allowed}
        with open(self.folder / "ledger", "a") as ledger:
            ledger.write(json.dumps(line) + "\n")
        if self.kill == "after":
            die()
        return f"done:{order}."

    def _payment(self, name, **options):
        def pay(order: str, ctx: ToolContext, cents: int = 500) -> str:
            return self._pay(name, order, cents, ctx.idempotency_key)

        return tool(pay, name=name, **options)

    def _instalments(self):
        @tool(resumable=True)
        async def instalments(order: str, ctx: ToolContext) -> str:
            await ctx.step("deposit", self._payment("part"), order=f"{order}-deposit")
            await ctx.sleep("month", 30 * 24 * 3600)
            return await ctx.step("balance", self._payment("part"), order=order)

        return instalments

    async def guarded(self, name, order):
        """Make a guarded call in the scope of that order. Returns its result, or the question that holds it."""

        def pay(order: str) -> str:
            return self._pay(name, order, 500, outlast.current_key())

        guard, guarded = outlast.Guard(store=self.store), tool(pay, name=name, approval=name == "big")
        self.session = guard.session(order)
        try:
            return await guard.call(guarded, {"order": order}, scope=order, call_id="call_1")
        except outlast.Held as held:
            return held.pending

    async def finish_guarded(self, name, order):
        if not isinstance(held := await self.guarded(name, order), str):
            await self.answer(held.id, held.kind, order)
        return await self.guarded(name, order)

    def _look_up(self, order):
        ledger = self.folder / "ledger"
        paid = ledger.exists() and f'"order": "{order}"' in ledger.read_text()
        return Happened(f"done:{order}.") if paid else NotHappened()

    async def _after_the_dead(self):
        """PostgreSQL learns a moment late that a writer was killed."""
        async with asyncio.timeout(60):
            while (summary := await self.store.summary(self.session.id)) and summary.state == "running":
                await asyncio.sleep(0.005)

    async def run(self, prompt):
        await self._after_the_dead()
        return await self.session.run(prompt, request_id=prompt)

    async def resume(self):
        await self._after_the_dead()
        return await self.session.resume()

    async def send(self, text):
        await self.session.send(text, request_id=text)

    async def pending(self):
        await self._after_the_dead()
        return await self.session.pending()

    async def answer(self, id, kind, order):
        """Answer as a careful person would, who denies each order that starts with "bad"."""
        if kind != "approval":
            await self.session.resolve(id, self._look_up(order))
        elif order.startswith("bad"):
            await self.session.deny(id, f"done:{order}.")
        else:
            (self.folder / f"approved-{order}").touch()
            await self.session.approve(id)

    async def finish(self, prompt=None):
        """Run the prompt, or resume, and answer every question until the turn ends."""
        result = await (self.run(prompt) if prompt else self.resume())
        for _ in range(30):
            if result.status != "waiting":
                break
            question = result.pending[0]
            await self.answer(question.id, question.kind, question.arguments["order"])
            result = await self.resume()
        return result

    async def end(self):
        await self.session.end()

    async def delete(self):
        await self.session.delete()

    async def survey(self):
        """The state of each root session, and what it waits for."""
        return {
            summary.id: {"state": summary.state, "pending": await Session(summary.id, store=self.store).pending()}
            for summary in await self.store.summaries()
        }

    async def finish_all(self, ids):
        outputs = {}
        for id in ids:
            self.session = self.agent.session(id, store=self.store)
            outputs[id] = (await self.finish()).output
        return outputs

    async def journals(self):
        """The type of each event, for the session and then for each of its children."""
        ids, types = [self.session.id], []
        for id in ids:
            events = [event async for event in Session(id, store=self.store).events()]
            children = dict.fromkeys(re.findall(r"clerk-[0-9a-f]{16}", repr(events)))
            ids += [child for child in children if child not in ids and await self.store.read(child)]
            types.append([event.type for event in events])
        return types

    async def maintain(self):
        """Use the parts of a store that a turn does not. Returns the state of each session."""
        await self.session.fork((await self.session.checkpoints())[0], "fork")
        await self.session.end()
        return {summary.id: summary.state for summary in await self.store.summaries()}


def main():
    source, action, arguments, options = json.loads(sys.argv[1])
    assert Path(outlast.__file__).is_relative_to(source), f"this is the Outlast at {outlast.__file__}"
    print(msgspec.json.encode(asyncio.run(getattr(Shop(**options), action)(*arguments))).decode())
