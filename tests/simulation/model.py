"""A model that delegates, repeats itself and misbehaves as its seed says, and answers plainly once faults stop."""

import asyncio
import re
from collections import Counter

import msgspec

from outlast import Model, ModelError, ToolCall, Usage
from outlast.messages import Opaque, Reply, Text
from tests.simulation.business import orders_with_receipts
from tests.simulation.kinds import family
from tests.simulation.ledger import SECRET, instant
from tests.simulation.workflows import WORKFLOW

_NOT_TOOLS = ("helper", "clerk", "list_agents", "read_result", "wait_for_task", "cancel_task")
_TASK_ID = re.compile(r"as task (\w+)")
_AGENT_ID = re.compile(r"agent_id: ((\w+)-\w+)")
_CUT = re.compile(r"id=(\d+) and offset=(\d+)")
_BROKEN_ARGUMENTS = ('{"order": 1, "cen', "[1]", '{"order": NaN}', {"order": "\ud800"}, None)


class SimulatedModel(Model):
    name = "simulated:model"
    retries = 1
    api_key = SECRET

    def __init__(self, world):
        self._world, self._random = world, world.random
        self._orders = {}
        """For each order that it has asked for, the tool's first name and the latest arguments."""
        self._times_asked = Counter()
        self._told_paid = set()

    async def reply(self, request, on_text):
        world, messages = self._world, msgspec.to_builtins(request.messages)
        text = " ".join(str(message.get("content")) for message in messages)
        self._told_paid |= orders_with_receipts(text)
        world.waits.model_was_shown(text)
        if request.purpose == "summary":
            await asyncio.sleep(world.pause())
            if world.fault("model: no summary"):
                raise ModelError("no summary")
            return Reply((Text("So far, so good."),))
        journal = world.oracle.requested(request.cache_key, (request.instructions, list(request.tools)), messages)
        unpaid = {order: times for order, times in self._times_asked.items() if self._seems_unpaid(order, journal)}
        tasks = [call for call in journal.open.values() if self._is_only_task(call)]
        on_text("Well")
        await asyncio.sleep(1 if world.fault("model: slow") else world.pause())
        for fault, kind in (("cut stream", "transient"), ("bad key", "fatal"), ("stale reasoning", "reasoning")):
            if world.fault(f"model: {fault}"):
                raise ModelError(fault, kind, retry_after=self._random.choice((None, 0.01)))
        if len(messages) > 4 and world.fault("model: overflow"):
            raise ModelError("too long", "overflow")
        parts, stop = self._compose(messages, {tool.name: tool for tool in request.tools}, unpaid, tasks)
        return Reply(tuple(parts), stop, Usage(10 * len(messages), 10))

    def _seems_unpaid(self, order, journal):
        """Whether every call for the order had ended with no receipt when this request was made."""
        calls = [call for call in self._world.oracle.calls.values() if call.arguments.get("order") == order]
        if order in self._told_paid or len({(call.session, call.reply) for call in calls}) < self._times_asked[order]:
            return False
        return all(
            call.result
            and order not in orders_with_receipts(call.result["content"])
            and ((call.session is journal and not call.receipt) or instant(call.result) < journal.settled_at)
            for call in calls
        )

    def _is_only_task(self, call):
        """Whether it runs in the background, and is the one call that was ever made for its order."""
        return call.receipt and self._times_asked[call.arguments.get("order")] == 1

    def _compose(self, messages, tools, unpaid, tasks):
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
            to_repeat = list(unpaid)[-3:]
            wanted = [
                self._call(messages, tools, to_repeat) for _ in range(random.choice(world.scenario.calls_per_reply))
            ]
            for name, arguments in wanted:
                world.calls_left -= 1
                if "order" in arguments:
                    self._note(arguments["order"], unpaid)
                parts += self._spoiled(name, arguments)
            if tasks and random.random() < 0.4:
                world.count("reply: repeats an open task")
                task = random.choice(tasks)
                self._note(task.arguments["order"], {task.arguments["order"]: 1})
                parts += self._spoiled(task.name, task.arguments)
        if world.fault("reply: truncated"):
            return parts, "truncated"
        return parts, "tool_use" if isinstance(parts[-1], ToolCall) and random.random() < 0.9 else "end"

    def _note(self, order, unpaid):
        """Outlast stops a repeat only if the first call's outcome was unknown. Any other is the model's own choice."""
        if self._times_asked[order] and unpaid.get(order) != self._times_asked[order]:
            self._world.business.asked_again_on_purpose(order)
        self._times_asked[order] += 1

    def _call(self, messages, tools, to_repeat):
        world, random = self._world, self._random
        results = "\n".join(message["content"] for message in messages if message["role"] == "tool")
        children = [name for name in tools if name in ("helper", "clerk")]
        if children and random.random() < world.scenario.delegating:
            arguments = {"message": world.unique("task")}
            if (known := _AGENT_ID.findall(results)) and random.random() < 0.6:
                agent_id, name = random.choice(known)
                return random.choice((name, name, name, children[0])), arguments | {"agent_id": agent_id}
            return random.choice(children), arguments
        if (cut := _CUT.search(results)) and random.random() < 0.2:
            return "read_result", {"id": int(cut[1]), "offset": int(cut[2])}
        if "wait_for_task" in tools and (tasks := _TASK_ID.findall(results)) and random.random() < 0.3:
            return random.choice(("wait_for_task", "cancel_task")), {"task_id": random.choice(tasks[-2:])}
        if children and random.random() < 0.03:
            return "list_agents", {}
        names = {family(name): name for name in tools if name not in _NOT_TOOLS}
        if to_repeat and random.random() < 0.85:
            world.count("reply: repeats a call")
            order = to_repeat.pop(random.randrange(len(to_repeat)))
        elif self._orders and random.random() < 0.08:
            order = random.choice(list(self._orders)[-3:])
        else:
            order = len(self._orders) + 1
            first_name = WORKFLOW if WORKFLOW in names and random.random() < 0.6 else random.choice(list(names))
            self._orders[order] = first_name, {"order": order, "cents": random.randint(1, 3)}
        first_name, arguments = self._orders[order]
        if first_name == WORKFLOW:
            world.business.paid_in_steps.add(order)
            return WORKFLOW, arguments
        arguments = arguments | random.choice(({}, {"cents": random.randint(1, 3)}))
        self._orders[order] = first_name, arguments
        if "rush" in tools[names[first_name]].schema["properties"] and random.random() < 0.3:
            arguments = arguments | {"rush": random.random() < 0.5}
        return names[first_name], arguments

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
