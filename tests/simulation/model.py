"""A model that delegates, repeats itself and misbehaves as its seed says, and answers plainly once faults stop."""

import asyncio
import re

import msgspec

from outlast import Model, ModelError, ToolCall, Usage
from outlast.messages import Opaque, Reply, Text
from tests.simulation.ledger import SECRET

_AGENT_ID = re.compile(r"agent_id: ((\w+)-\w+)")
_CUT = re.compile(r"id=(\d+) and offset=(\d+)")
_BROKEN_ARGUMENTS = ('{"order": 1, "cen', "[1]", '{"order": NaN}', {"order": "\ud800"}, None)


class SimulatedModel(Model):
    name = "simulated:model"
    retries = 1
    api_key = SECRET

    def __init__(self, world):
        self._world, self._random = world, world.random
        self._asked = []

    async def reply(self, request, on_text):
        world = self._world
        if request.purpose == "summary":
            await asyncio.sleep(world.pause())
            if world.fault("model: no summary"):
                raise ModelError("no summary")
            return Reply((Text("So far, so good."),))
        messages, names = msgspec.to_builtins(request.messages), [tool.name for tool in request.tools]
        world.oracle.requested(request.cache_key, (request.instructions, list(request.tools)), messages)
        on_text("Well")
        await asyncio.sleep(1 if world.fault("model: slow") else world.pause())
        for fault, kind in (("cut stream", "transient"), ("bad key", "fatal"), ("stale reasoning", "reasoning")):
            if world.fault(f"model: {fault}"):
                raise ModelError(fault, kind, retry_after=self._random.choice((None, 0.01)))
        if len(messages) > 4 and world.fault("model: overflow"):
            raise ModelError("too long", "overflow")
        parts, stop = self._compose(messages, names)
        return Reply(tuple(parts), stop, Usage(10 * len(messages), 10))

    def _compose(self, messages, names):
        world, random = self._world, self._random
        for fault, stop in (("empty", "end"), ("tool stop with no calls", "tool_use"), ("refusal", "refused")):
            if world.fault(f"reply: {fault}"):
                return [], stop
        parts = [Opaque({"signature": "s"})] if random.random() < 0.2 else []
        if world.fault("reply: pause"):
            return [*parts, Text("Wait.")], "pause"
        if world.calm or world.calls_left <= 0 or (messages[-1]["role"] == "tool" and random.random() < 0.3):
            parts.append(Text(world.unique("answer") + "\0\u2028"))
        else:
            # The oracle tells the calls of one reply apart by their arguments.
            wanted = [self._call(messages, names) for _ in range(random.choice((1, 1, 2, 3)))]
            for index, (name, arguments) in enumerate(wanted):
                if (name, arguments) not in wanted[:index]:
                    world.calls_left -= 1
                    parts += self._spoiled(name, arguments)
        if world.fault("reply: truncated"):
            return parts, "truncated"
        return parts, "tool_use" if isinstance(parts[-1], ToolCall) and random.random() < 0.9 else "end"

    def _call(self, messages, names):
        world, random = self._world, self._random
        results = "\n".join(message["content"] for message in messages if message["role"] == "tool")
        children = [name for name in names if name in ("helper", "clerk")]
        if children and random.random() < world.delegating:
            arguments = {"message": world.unique("task")}
            if (known := _AGENT_ID.findall(results)) and random.random() < 0.6:
                agent_id, name = random.choice(known)
                return random.choice((name, name, name, children[0])), arguments | {"agent_id": agent_id}
            return random.choice(children), arguments
        if (cut := _CUT.search(results)) and random.random() < 0.2:
            return "read_result", {"id": int(cut[1]), "offset": int(cut[2])}
        if children and random.random() < 0.03:
            return "list_agents", {}
        if self._asked and random.random() < (0.7 if "[unknown]" in results else 0.2):
            world.count("reply: repeats a call")
            name, arguments = random.choice(self._asked[-3:])
            return name, arguments | random.choice(({}, {}, {"cents": random.randint(1, 3)}))
        call = random.choice(world.tool_names), {"order": random.randint(1, 3), "cents": random.randint(1, 3)}
        self._asked.append(call)
        return call

    def _spoiled(self, name, arguments):
        world, random = self._world, self._random
        label = world.unique("id")[:-1]
        if world.fault("reply: reused id"):
            label = "call_0"
        if world.fault("reply: illegal id"):
            label = random.choice(("", "a b", "x" * 99))
        if world.fault("reply: illegal or unknown name"):
            name = random.choice(("", "pay!", "missing"))
        if world.fault("reply: broken arguments"):
            arguments = random.choice(_BROKEN_ARGUMENTS)
        return [ToolCall(label, name, arguments)] * (2 if world.fault("reply: doubled call") else 1)
