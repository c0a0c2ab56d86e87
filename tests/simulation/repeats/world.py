"""A shop whose chats, forks, schedules and guarded loops share one store, one bank and a few orders."""

import asyncio
from datetime import datetime

from outlast import Agent, Guard, Limits, Runner, Schedule
from outlast.journal import SessionQuery
from tests.simulation.ledger import RUNS_END
from tests.simulation.loop import Process
from tests.simulation.machine import ALWAYS_POSSIBLE, Machine
from tests.simulation.repeats import actors, stories, tools
from tests.simulation.repeats.hosts import Host
from tests.simulation.repeats.model import ForgetfulModel, instructions
from tests.simulation.repeats.oracle import WOKEN, Conversation, RepeatOracle

_ACTIONS = 7
_SCHEDULE = Schedule("often", "* * * * * *", "Pay what is due.")


class Shop(Machine):
    """An action is a pair: the name of what is done, and the conversation that it is done to."""

    def __init__(self, seed, tracing):
        super().__init__(seed, tracing)
        self.scenario = story = stories.chosen(seed, self.random)
        self.oracle, self.tools, self.calls_left = RepeatOracle(self._fail, self.count), tools.defined(), 10
        self._conversations, self._guards, self._sessions, self.hosts = {}, {}, {}, {}
        self.open_to_callers = [self.conversation(f"chat{number}", "chat") for number in range(story.chats)]
        self.open_to_callers += [self._scope(f"scope{number}", tells) for number, tells in enumerate(story.hosts)]
        self.is_at_rest = False
        """Whether all turns have ended, and all doubts are resolved."""
        self._agent = None

    def conversation(self, id, kind="firing"):
        """By the id of its root session. Only a schedule makes one that the shop has not heard of."""
        if id not in self._conversations:
            due = datetime.fromisoformat(id.rpartition("@")[2]) if kind == "firing" else None
            self._conversations[id] = Conversation(id, kind, due)
            self.count(f"conversation: {kind}")
        return self._conversations[id]

    def _scope(self, name, tells):
        scope = self._conversations[Guard(self.store).session(name).id] = Conversation(name, "scope")
        self.hosts[name] = Host(self, scope, tells)
        return scope

    def absence(self):
        """For how many seconds somebody stays away."""
        span = self.scenario.span
        return span.total_seconds() * self.random.choice((0, 0, 0, 0.3, 0.6, 0.99, 1.01)) if span else 0

    def _define_agent(self):
        story, model = self.scenario, ForgetfulModel(self)
        common = {
            "instructions": instructions,
            "tools": [self.tools[name] for name in story.tools],
            "limits": Limits(context_tokens=story.context_tokens),
        }
        clerk = Agent(model, name="clerk", **common)
        helper = Agent(model, name="helper", subagents=[clerk], **common)
        hooks, schedules = tools.HOOKS if story.hooked else None, [_SCHEDULE] if story.scheduled else []
        return Agent(model, name="lead", subagents=[helper, clerk], hooks=hooks, schedules=schedules, **common)

    # Processes

    def _process(self, may_be_old=True):
        living = [process for process in self.processes if not process.dead]
        if may_be_old and living and self.random.random() < 0.5:
            return self.random.choice(living)
        self.processes.append(Process(f"p{len(self.processes) + 1}", self._fuse(), self.crash))
        return self.processes[-1]

    def crash(self, process):
        self._kill(process)
        if self.scenario.mortality and self.random.random() < 0.3:
            self._lose_power()
        if self.open_to_callers:
            self.later((self.random.choice(("run", "resume")), self.random.choice(self.open_to_callers)))

    def _kill(self, process):
        super()._kill(process)
        self.oracle.died(process, self.time())

    def _guard(self, process):
        if process not in self._guards:
            name = "wires" if self.scenario.misspelt else "wire"
            self._guards[process] = Guard(self.store, tools={name: {"approval": True}}, deps=self)
        return self._guards[process]

    def _session(self, process, conversation):
        """Each process keeps its own, which has to catch up with what others wrote."""
        if conversation.kind == "scope":
            return self._guard(process).session(conversation.name)
        if (process, conversation) not in self._sessions:
            self._sessions[process, conversation] = self._agent.session(conversation.name, store=self.store, deps=self)
        return self._sessions[process, conversation]

    def _start(self, action):
        process = self._process()
        self.loop.spawn(process, self._act(process, *action))

    async def _act(self, process, name, conversation):
        self.trace("begins", name, conversation.name)
        try:
            if (host := self.hosts.get(conversation.name)) and name not in ("answer", "resolve_all"):
                if name == "rewind":
                    host.rewind()
                await host.take_turn(self._guard(process))
            else:
                self.count(f"action: {name}")
                await actors.ACTIONS[name](self, conversation, self._session(process, conversation))
            self.trace("ends", name, conversation.name)
        except (Exception, asyncio.CancelledError) as error:
            self.trace("ends", name, conversation.name, "with", repr(error))
            if not (process.dead or isinstance(error, ALWAYS_POSSIBLE)):
                self._surprise(error)

    async def _keep_a_runner(self):
        """As a supervisor would: when its process dies, another is started."""
        while not self.calm:
            process = self._process(may_be_old=False)
            process.fuse = process.fuse and process.fuse * 4
            self.loop.spawn(process, self._run_runner())
            while not (process.dead or self.calm):
                await asyncio.sleep(0.2)

    async def _run_runner(self):
        self.count("runner: started")
        async with Runner(self._agent, store=self.store, deps=self, grace=self.random.choice((0, 2))):
            while not self.calm:
                await asyncio.sleep(0.2)

    # The run

    async def _direct(self):
        random, story = self.random, self.scenario
        self._agent = self._define_agent()
        for _ in range(story.runners):
            self.loop.spawn(None, self._keep_a_runner())
        for conversation in self.open_to_callers:
            self._start(("run", conversation))
        for _ in range(_ACTIONS):
            await asyncio.sleep(random.choice((0.01, 0.05, 0.3, 0.3, 1.2)) + self.absence())
            if story.mortality and random.random() < 0.05:
                self._lose_power()
            firings = [each for each in self._conversations.values() if each.kind == "firing"]
            if firings and random.random() < 0.3:
                self._start(("answer", random.choice(firings)))
            elif self.open_to_callers:
                self._start((random.choice(story.actions), random.choice(self.open_to_callers)))
        await asyncio.sleep(1)
        self._calm_down()
        await self._quiet(WOKEN, 200)
        await asyncio.sleep(tools.LATE_SECONDS)
        if story.mortality and random.random() < 0.3:
            self._lose_power()  # The ledger must be rebuilt from the journals.
        await self._finish()
        self.oracle.finish()
        await self._ask_from_a_new_session()
        self.require(not self.disk.descriptors, RUNS_END, "a file is left open")

    async def _finish(self):
        """Do only what the store's list asks for, as a fleet and its operators would."""
        for _ in range(60):
            page = await self.loop.spawn(self._process(), self.store.sessions(SessionQuery()))
            unfinished = [each for each in page.sessions if each.runnable or each.state == "waiting"]
            if not unfinished:
                break
            for summary in unfinished:
                is_ready = summary.is_ready(self.time())
                self._start(("resume" if is_ready else "answer", self.conversation(summary.id)))
            await self._quiet(WOKEN, 200)
            if (times := [each.wake_at for each in unfinished if each.wake_at]) and len(times) == len(unfinished):
                await asyncio.sleep((min(times) - self.time()).total_seconds())
        else:
            self._fail(WOKEN, f"{unfinished[0].id} is still {unfinished[0].state}")

    async def _ask_from_a_new_session(self):
        """What has been paid must still be held, and nothing else may be."""
        if not (names := [name for name in self.scenario.tools if self.tools[name].identity or self.tools[name].caps]):
            return
        for conversation in list(self._conversations.values()):
            self._start(("resolve_all", conversation))
        await self._quiet(WOKEN)
        await asyncio.sleep(2 * self.absence())
        self.is_at_rest, host, process = True, self.hosts[self._scope("last", "ids").name], self._process()
        for name in names:
            for order in range(1, self.scenario.orders + 1):
                await self.loop.spawn(process, host.ask_for(self._guard(process), name, order))
