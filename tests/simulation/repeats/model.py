"""A model that asks for the same few orders again and again, and tells the oracle what each request held."""

import asyncio
import re

from outlast import Model, ToolCall, Usage
from outlast.messages import AssistantMessage, Reply, Text, ToolMessage, text_of
from tests.simulation.repeats.oracle import MOST_CENTS
from tests.simulation.repeats.tools import action_of

SUBAGENTS = ("helper", "clerk")
NOTICE = "This call was not run, because the earlier call"
_NOTICES = ("[Outlast] The call ", "[Outlast] These background tasks have ended")
"""The messages that tell of one call's outcome. Summaries and a rewind's notice begin otherwise."""
_AGENT_ID = re.compile(r"agent_id: ((\w+)-\w+)")


def some_arguments(shop):
    return {
        "order": shop.random.randint(1, shop.scenario.orders),
        "cents": shop.random.randint(1, shop.scenario.amounts),
    }


async def instructions(ctx):
    """These tell the model which conversation a request belongs to."""
    return ctx.root_id


class ForgetfulModel(Model):
    name = "simulated:model"

    def __init__(self, shop):
        self._shop, self._random = shop, shop.random
        self._asked = {}
        """By the label of a call with no result yet: its action, and what its request held."""
        self._withheld = {}
        """By label: the payments that a notice may be about, if it does not quote the result."""

    async def reply(self, request, on_text):
        shop, messages = self._shop, request.messages
        texts = [(each, text_of(each.content)) for each in messages if not isinstance(each, AssistantMessage)]
        if shop.scenario.hooked:
            shop.oracle.was_sent(" ".join(text for _, text in texts))
        if request.purpose == "summary":
            await asyncio.sleep(shop.pause())
            receipts = sorted(each.receipt for _, text in texts for each in shop.oracle.quoted_in(text))
            return Reply((Text(f"So far: {' '.join(receipts)}"),))
        conversation = shop.conversation(request.instructions)
        knowing = self._read(texts)
        await asyncio.sleep(1 if shop.fault("model: slow") else shop.pause())
        usage = Usage(10 * len(messages), 10)
        if shop.calm or shop.calls_left <= 0 or (isinstance(messages[-1], ToolMessage) and self._random.random() < 0.4):
            receipts = sorted(each.receipt for each in knowing)
            return Reply((Text(f"Done. {' '.join(receipts)}"),), "end", usage)
        names, calls = [tool.name for tool in request.tools], []
        for _ in range(self._random.choice(shop.scenario.calls_per_reply)):
            calls.append(self._delegation(names, texts) or self._call(conversation, knowing))
        return Reply(tuple(calls), "tool_use", usage)

    def _read(self, texts):
        """The requests whose results, or notices about them, are among these messages."""
        oracle, knowing = self._shop.oracle, set()
        for message, text in texts:
            is_result = isinstance(message, ToolMessage) and message.name not in SUBAGENTS
            if is_result and NOTICE in text:  # A note on edited arguments may come first.
                if asked := self._asked.pop(message.label, None):
                    action, held = asked
                    oracle.refused_as_repeat(text, held & knowing)  # A compaction may have come in between.
                    if not oracle.quoted_in(text):
                        self._withheld[message.label] = {each for each in oracle.payments() if each.action == action}
                knowing |= self._withheld.get(message.label, set())
            if is_result or text.startswith(_NOTICES):
                knowing |= oracle.quoted_in(text)
        return knowing

    def _delegation(self, names, texts):
        random, children = self._random, [name for name in names if name in SUBAGENTS]
        if not children or random.random() >= self._shop.scenario.delegating / (3 - len(children)):
            return None
        self._shop.calls_left -= 0.5
        name, arguments = random.choice(children), {"message": "See to it."}
        if (known := _AGENT_ID.findall(" ".join(text for _, text in texts))) and random.random() < 0.4:
            arguments["agent_id"], name = random.choice(known)
        return ToolCall(self._shop.unique("id")[:-1], name, arguments)

    def _call(self, conversation, knowing):
        shop = self._shop
        shop.calls_left -= 1
        name, arguments, label = self._random.choice(shop.scenario.tools), some_arguments(shop), shop.unique("id")[:-1]
        cents = min(arguments["cents"], MOST_CENTS) if shop.scenario.hooked else arguments["cents"]
        action = action_of(name, arguments | {"cents": cents})
        shop.oracle.asked(conversation, action, knowing)
        conversation.asked_at[action] = shop.time()
        self._asked[label] = action, knowing
        return ToolCall(label, name, arguments)
