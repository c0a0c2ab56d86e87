"""A loop of the user's own, which sends its model's calls through the guard and may lose what comes back."""

import asyncio
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple

from outlast import CallRefused, Held, OutcomeUnknown, ToolError, UsageError
from tests.simulation.loop import current
from tests.simulation.repeats.model import NOTICE, some_arguments
from tests.simulation.repeats.tools import PLAIN_WIRE, SessionTerminated, action_of

_NEED_AN_AGENT = ("notify", "ship")
_TOOL_ERRORS = (ToolError, KeyError, SessionTerminated, TimeoutError, OutcomeUnknown)


class HostCall(NamedTuple):
    id: str
    reply: str
    tool: str
    arguments: dict


@dataclass(eq=False)
class Asking:
    """A call that is with the guard."""

    call: HostCall
    process: object
    knowing: set = field(default_factory=set)
    """The requests that its host has known of since it asked."""


asking = ContextVar("asking")
"""A guarded tool runs in its caller's task, so this says who asked for a payment."""


class Host:
    """Any number of processes may run it at once. `tells` is one of `HOSTS`."""

    def __init__(self, shop, conversation, tells):
        self._shop, self.conversation, self.tells = shop, conversation, tells
        conversation.shows_history = tells == "seen"
        self._results = []
        """Its saved history: the id and the text of each successful result and each notice."""
        self._unanswered = []
        """The calls that its saved history has no answer for."""
        self._received = []
        """Each request whose result has come back, with the process that got it and the reply that asked."""
        self._under_way = []

    def rewind(self):
        del self._results[self._shop.random.randint(0, len(self._results)) :]

    async def take_turn(self, guard):
        """After a crash, it either makes its unanswered calls again or asks its model anew."""
        shop, random = self._shop, self._shop.random
        names = [name for name in shop.scenario.tools if name not in _NEED_AN_AGENT] or ["refund"]
        calls = [call for call in self._unanswered if call.reply == self._unanswered[-1].reply]
        if not calls or random.random() < 0.5:
            reply = shop.unique("reply")
            calls = [
                HostCall(shop.unique("id"), reply, random.choice(names), some_arguments(shop))
                for _ in range(random.choice(shop.scenario.calls_per_reply))
            ]
            self._unanswered += calls
        history = list(self._results)
        if random.random() < 0.5:
            await asyncio.gather(*(self._make(guard, call, history) for call in calls))
        else:
            for call in calls:
                await self._make(guard, call, history)

    async def ask_for(self, guard, name, order):
        call = HostCall(self._shop.unique("id"), self._shop.unique("reply"), name, {"order": order, "cents": 1})
        await self._make(guard, call, [])

    async def _make(self, guard, call, history):
        shop, entry = self._shop, Asking(call, current.get())
        ids = {} if self.tells == "bare" else {"call_id": call.id, "reply": call.reply}
        if self.tells == "seen":
            ids["seen"] = [id for id, _ in history]
            entry.knowing.update(shop.oracle.quoted_in(" ".join(text for _, text in history)))
        tool = PLAIN_WIRE if call.tool == "wire" else shop.tools[call.tool]
        shop.trace("host asks", self.conversation.name, call, ids.get("seen"))
        asking.set(entry)
        self._under_way.append(entry)
        self._spread_knowledge()
        try:
            async with asyncio.timeout(shop.pause() * 3 if shop.fault("host: gives up waiting") else None):
                text = await guard.call(tool, call.arguments, scope=self.conversation.name, **ids)
        except Held:
            if shop.is_at_rest:
                shop.oracle.was_held_at_rest(action_of(call.tool, call.arguments), call.arguments["cents"], shop.time())
            shop.count("host: is held")
            shop.later(("answer", self.conversation))
            return
        except CallRefused as refusal:
            if text := str(refusal) if str(refusal).startswith(NOTICE) else None:
                shop.count("host: gets a notice")
        except UsageError:
            if not shop.scenario.misspelt:
                raise
            shop.count("host: is told of a misspelt name")
            text = None
        except _TOOL_ERRORS:
            text = None
        finally:
            if not entry.process.dead:
                self._under_way.remove(entry)
        shop.trace("host gets", call.id, text)
        self._received += [(request, current.get(), call.reply) for request in shop.oracle.quoted_in(text or "")]
        self._spread_knowledge()
        await asyncio.sleep(shop.pause())
        if shop.fault("host: loses a result"):
            shop.crash(current.get())
            current.get().point()
        if call in self._unanswered:
            self._unanswered.remove(call)
            self._results += [(call.id, text)] if text else []

    def runs_a_tool(self):
        """Returns what its caller knows."""
        self._spread_knowledge()
        return asking.get().knowing

    def returned(self, request):
        self._received.append((request, current.get(), asking.get().call.reply))
        self._spread_knowledge()

    def _spread_knowledge(self):
        """A host that shows no history knows a result or a notice for as long as the process that received it lives."""
        self._under_way = [each for each in self._under_way if not each.process.dead]
        for entry in self._under_way:
            for request, process, reply in self._received if self.tells != "seen" else ():
                if not process.dead and (self.tells == "bare" or reply != entry.call.reply):
                    entry.knowing.add(request)
