"""A user's program, with a `Model` and a `Store` of its own, written against the release.

It runs under both versions, so it must use nothing newer. If a change to Outlast needs an edit here, that change breaks
users' programs too.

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
from outlast import Agent, Happened, Model, NotHappened, OutlastError, Session, ToolCall, ToolContext, Usage, tool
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


class OwnStore:
    """It has the released methods and no others. With `appends`, its process is killed after that many."""

    def __init__(self, inner, appends=None):
        self._inner, self.appends_left = inner, appends

    def locate(self, session_id):
        return self._inner.locate(session_id)

    async def read(self, session_id, offset=0):
        return await self._inner.read(session_id, offset)

    async def wait(self, session_id, size):
        await self._inner.wait(session_id, size)

    async def create(self, session_id, lines, replacing=0):
        await self._inner.create(session_id, lines, replacing)

    async def acquire(self, root_id, takeover=None):
        return OwnWriter(await self._inner.acquire(root_id, takeover), self)

    async def post(self, root_id, item, claim=None):
        return await self._inner.post(root_id, item, claim)

    async def inbox(self, root_id):
        return await self._inner.inbox(root_id)

    async def summary(self, session_id):
        return await self._inner.summary(session_id)

    async def summaries(self, *, states=(), unsettled=False, after="", limit=None):
        return await self._inner.summaries(states=states, unsettled=unsettled, after=after, limit=limit)


class OwnWriter:
    def __init__(self, inner, store):
        self._inner, self._store = inner, store

    async def open(self, session_id, size):
        return OwnLog(await self._inner.open(session_id, size), self._store)

    def has_mail(self):
        return self._inner.has_mail()

    async def clear_mail(self, items):
        await self._inner.clear_mail(items)

    async def release(self):
        await self._inner.release()


class OwnLog:
    def __init__(self, inner, store):
        self._inner, self._store = inner, store

    async def append(self, lines):
        await self._inner.append(lines)
        if self._store.appends_left is not None:
            self._store.appends_left -= 1
            if not self._store.appends_left:
                die()

    async def close(self):
        await self._inner.close()


class Shop:
    """`kill` is "before" or "after" the next payment, or a number of appends."""

    def __init__(self, store, folder, session="s", kill=None, own_store=False):
        self.folder, self.kill, self.store = Path(folder), kill, open_store(store)
        if own_store or isinstance(kill, int):
            self.store = OwnStore(self.store, kill if isinstance(kill, int) else None)
        tools = [
            self._payment("pay"),
            self._payment("again", if_interrupted="retry"),
            self._payment("asks", if_interrupted="ask", identity=["order"]),
            self._payment("checked", verify=lambda ctx, arguments: self._look_up(arguments["order"])),
            self._payment("big", approval=True),
        ]
        self.agent = Agent(Stubborn(), tools=tools, subagents=[Agent(Stubborn(), name="clerk", tools=tools)])
        self.session = self.agent.session(session, store=self.store)

    def _payment(self, name, **options):
        def pay(order: str, ctx: ToolContext, cents: int = 500) -> str:
            if self.kill == "before":
                die()
            allowed = name != "big" or (self.folder / f"approved-{order}").exists()
            line = {"tool": name, "order": order, "cents": cents, "key": ctx.idempotency_key, "allowed": allowed}
            with open(self.folder / "ledger", "a") as ledger:
                ledger.write(json.dumps(line) + "\n")
            if self.kill == "after":
                die()
            return f"done:{order}."

        return tool(pay, name=name, **options)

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

    async def work(self, prompts):
        """Finish these sessions beside other processes that do the same. Returns the errors that it met."""
        met = []
        for id, prompt in prompts.items():
            self.session = self.agent.session(id, store=self.store)
            try:
                await self.finish(prompt)
            except OutlastError as error:
                met.append(describe(error))
        return met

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


def describe(error):
    return {"message": str(error), "kinds": [kind.__name__ for kind in type(error).__mro__]}


def main():
    source, action, arguments, options = json.loads(sys.argv[1])
    assert Path(outlast.__file__).is_relative_to(source), f"this is the Outlast at {outlast.__file__}"
    try:
        answer = {"value": asyncio.run(getattr(Shop(**options), action)(*arguments))}
    except OutlastError as error:
        answer = describe(error)
    print(msgspec.json.encode(answer).decode())
