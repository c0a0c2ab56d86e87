"""One session in a storm of work and faults, then a calm in which everything must come to an end."""

import asyncio

import outlast
from outlast import Agent
from tests.simulation import actors
from tests.simulation import ledger as rules
from tests.simulation.business import RULES, Business
from tests.simulation.kinds import at_another_service, redeployed
from tests.simulation.ledger import ROOT, SECRET
from tests.simulation.loop import Process, current
from tests.simulation.machine import ALWAYS_POSSIBLE, Machine
from tests.simulation.model import SimulatedModel
from tests.simulation.oracle import Oracle
from tests.simulation.scenario import Scenario
from tests.simulation.tools import LOST, tool_of
from tests.simulation.waits import WAITS_KEPT, Waits
from tests.simulation.workflows import replanned, workflow_tool

BUSINESS_RULES = (*RULES, WAITS_KEPT)


class World(Machine):
    def __init__(self, seed, tracing, only):
        super().__init__(seed, tracing)
        random = self.random
        self._business_only = only in BUSINESS_RULES
        self.oracle = Oracle(self._fail, self.count, self.trace, current.get, lambda: self.disk.holder(ROOT))
        self.business = Business(self._fail, self.count)
        self.waits = Waits(self._fail, self.loop.time)
        self.disk.watcher = self.oracle
        self.scenario = scenario = Scenario(seed, random)
        self._kinds, self.plan, self.calls_left = scenario.kinds, scenario.plan, scenario.calls
        self._weights = [weight * (random.random() < 0.7) + 0.01 for weight in actors.WEIGHTS.values()]
        if scenario.only_actions:
            self._weights = [scenario.only_actions.count(action.__name__) for action in actors.WEIGHTS]
        self._model = SimulatedModel(self)
        self._agent = self._deploy()
        self._sessions, self._crashed_at = {}, None
        self.prompts = []
        self.password = SECRET

    # Processes

    def _deploy(self):
        common = {"limits": self.scenario.limits, "instructions": self.unique("version")}
        workflow = [workflow_tool("workflow" in self.scenario.background)] if self.plan else []
        clerks_kinds = map(at_another_service, self._kinds) if self.scenario.two_services else self._kinds
        clerk = Agent(self._model, name="clerk", tools=[*map(tool_of, clerks_kinds), *workflow], **common)
        common["tools"] = [*map(tool_of, self._kinds), *workflow]
        helper = Agent(
            self._model, name="helper", subagents=[clerk], background="helper" in self.scenario.background, **common
        )
        return Agent(
            self._model, name="lead", subagents=[helper, clerk], talk_while_waiting=self.scenario.talks, **common
        )

    def perhaps_deploy(self):
        """New processes get the new code, and those that live on keep the old."""
        if self.calm or self.random.random() >= self.scenario.deploy_rate:
            return
        if self.plan and (self.scenario.deploy or self.random.random() < 0.5):
            self.plan, change = replanned(self.plan, self.random, self.scenario.deploy)
        else:
            index = self.random.randrange(len(self._kinds))
            old = self._kinds[index]
            self._kinds[index], change = redeployed(old, self.random, self.scenario.deploy)
            if self.plan and self.plan.step == old:
                self.plan = self.plan._replace(step=self._kinds[index])
        self.count(f"deploy: {change}")
        self.oracle.deployed = True
        self.trace("DEPLOY", change, self._kinds)
        self._agent = self._deploy()

    def _process(self, reader=False):
        """A new one, or one whose `Session` has to catch up with what others wrote."""
        random, living = self.random, [process for process in self._sessions if not (process.dead or process.reader)]
        if living and not reader and random.random() < 0.4:
            return random.choice(living)
        process = Process(f"p{len(self.processes) + 1}", self._fuse(), self._crash, self.oracle, reader, self.plan)
        self.processes.append(process)
        self._sessions[process] = self._agent.session(ROOT, store=self.store, deps=self)
        return process

    def _crash(self, process):
        root = self.oracle.journals[ROOT]
        if self.disk.holder(ROOT) is process:
            self.count("crash: of the writer")
            if root.stopping:
                self.count("crash: during a cancel")
            if self._crashed_at == root.settled_at:
                self.count("crash: during recovery")
            self._crashed_at = root.settled_at
        self._kill(process)
        if self.random.random() < 0.35:
            self._lose_power()
        if self.random.random() < 0.7:
            self.later(actors.resume)

    def _kill(self, process):
        self.oracle.interruptions += self.disk.holder(ROOT) is process
        super()._kill(process)

    def _lose_power(self):
        super()._lose_power()
        self.oracle.power_lost()

    def _start(self, action):
        process = self._process(reader=action is actors.read)
        self.loop.spawn(process, self._act(action, process))

    async def _act(self, action, process):
        self.count(f"action: {action.__name__}")
        self.trace("begins", action.__name__)
        try:
            await action(self, self._sessions[process])
            self.trace("ends", action.__name__)
        except (Exception, asyncio.CancelledError) as error:
            if process.dead:
                return
            self.trace("ends", action.__name__, "with", repr(error))
            self.count(f"caller: got {type(error).__name__}")
            disk_error = isinstance(error, outlast.JournalWriteError | outlast.StoreError)
            self.oracle.interruptions += disk_error
            if not isinstance(error, ALWAYS_POSSIBLE) and not (disk_error and process.troubled):
                self._surprise(error)

    # The run

    async def _direct(self):
        random = self.random
        self._start(actors.run)
        await asyncio.sleep(random.choice((0, 0.01, 0.02, 0.05)))
        for _ in range(self.scenario.actions):
            await asyncio.sleep(self.pause() * random.choice((1, 2, 3, 5, 40)))
            if self.scenario.mortality and random.random() < 0.05:
                self._lose_power()
            self.perhaps_deploy()
            self._start(random.choices(list(actors.WEIGHTS), self._weights)[0])
        await asyncio.sleep(self.scenario.storm_ends_after)
        self.plan = self.plan and self.plan._replace(bug=None)
        self._calm_down()
        await self._quiet()
        await asyncio.sleep(3)  # The network delivers what it still holds.
        if self.scenario.mortality and random.random() < 0.3:
            self._lose_power()  # Whatever was acknowledged must outlive it.
        await self._finish()

    async def _finish(self):
        """Do only what the store's list asks for, as a fleet would."""
        for _ in range(80):
            summary = await self.loop.spawn(self._process(reader=True), self.store.summary(ROOT))
            listed = await self.loop.spawn(self._process(reader=True), self.store.summaries())
            is_listed = [each for each in listed if each.id == ROOT] == ([summary] if summary else [])
            self.oracle.require(is_listed, rules.RUNS_END, "the index has", listed, "and the journal", summary)
            is_undoing = summary and summary.undecided and self.oracle.journals[ROOT].open
            if not summary or not (summary.runnable or summary.state == "waiting" or is_undoing):
                break
            for action in await self._what_is_needed(summary):
                self._start(action)
            await self._quiet()
        else:
            self._fail(rules.RUNS_END, f"the session is still {summary.state}")
        self.disk.write_back()
        self.oracle.finish()
        if summary:
            self.business.finish(self.oracle.stored().decode(), await self._pending())
        self.oracle.require(not self.disk.descriptors, rules.RUNS_END, "a file is left open")

    async def _what_is_needed(self, summary):
        if summary.runnable:
            return [actors.resume]
        if summary.wake_at and self.random.random() < 0.5:
            await asyncio.sleep((summary.wake_at - self.time()).total_seconds())
            return [actors.resume]
        return [actors.answer, actors.signal, actors.call_back]

    async def _pending(self):
        reader = self._process(reader=True)
        return await self.loop.spawn(reader, self._sessions[reader].pending())

    def _may_abandon(self, process, error):
        """Only a failed writer may abandon a tool, and asyncio then logs what that raises."""
        return process.troubled and isinstance(error, LOST)

    def _fail(self, invariant, problem):
        if not self._business_only or invariant in (*BUSINESS_RULES, rules.RUNS_END):
            super()._fail(invariant, problem)


def simulate(seed, trace=False, only=None):
    """If `only` is a rule of the business oracle, the journal oracle stays silent."""
    return World(seed, trace, only).simulate()
