"""One seed: a storm of work and faults, then a calm in which everything must come to an end."""

import asyncio
import contextvars
import gc
import hashlib
import itertools
import logging
import signal
import sys
import traceback
from collections import Counter
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from random import Random

import outlast
from outlast import Agent
from outlast.journal import FileStore
from outlast.runtime import clock
from outlast.runtime.sessions import snapshots
from tests.simulation import actors
from tests.simulation import ledger as rules
from tests.simulation.business import RULES, Business
from tests.simulation.disk import FOLDER, SimulatedDisk
from tests.simulation.kinds import at_another_service, redeployed
from tests.simulation.ledger import ROOT, SECRET
from tests.simulation.loop import Killed, Loop, Process, current
from tests.simulation.model import SimulatedModel
from tests.simulation.oracle import Oracle
from tests.simulation.scenario import Scenario
from tests.simulation.tools import LOST, tool_of
from tests.simulation.waits import WAITS_KEPT, Waits
from tests.simulation.workflows import replanned, workflow_tool

BUSINESS_RULES = (*RULES, WAITS_KEPT)
_CPU_SECONDS = 10
_EPOCH = datetime(2030, 1, 1, tzinfo=UTC)
_ALWAYS_POSSIBLE = (outlast.SessionBusy, outlast.SessionNotFound, outlast.NotPending, outlast.ModelError)


class Violation(Killed):
    """No handler in the runtime can hide one: the world has stopped before it is raised."""


@dataclass
class Outcome:
    seed: int
    invariant: str | None
    problem: str
    counts: Counter
    digest: str
    """Of every durable byte, times included."""

    def __str__(self):
        return f"seed {self.seed}: " + (f"[{self.invariant}] {self.problem}" if self.invariant else "passed")


class SimulatedStore(FileStore):
    """The real one keeps one process lock for each real process."""

    def __init__(self, world):
        super().__init__(FOLDER, disk=world.disk)
        self._processes = {}

    async def process_id(self):
        process = current.get()
        self._processes[process.name] = process
        return process.name

    async def process_state(self, name):
        return "ended" if self._processes[name].dead else "alive"


class World:
    def __init__(self, seed, tracing, only):
        self.random = random = Random(seed)
        self.counts, self.violation, self.calm = Counter(), None, False
        self._tracing, self._numbers, self._ticks = tracing, itertools.count(1), 0
        self.loop = Loop(self._surprise)
        self._business_only = only in BUSINESS_RULES
        self.oracle = Oracle(self._fail, self.count, self.trace, current.get, lambda: self.disk.holder(ROOT))
        self.business = Business(self._fail, self.count)
        self.waits = Waits(self._fail, self.loop.time)
        self.disk = SimulatedDisk(self)
        self._store = SimulatedStore(self)
        self.scenario = scenario = Scenario(seed, random)
        self._kinds, self.plan, self.calls_left = scenario.kinds, scenario.plan, scenario.calls
        self._weights = [weight * (random.random() < 0.7) + 0.01 for weight in actors.WEIGHTS.values()]
        if scenario.only_actions:
            self._weights = [scenario.only_actions.count(action.__name__) for action in actors.WEIGHTS]
        self._model = SimulatedModel(self)
        self._agent = self._deploy()
        self._sessions, self._follow_ups, self._crashed_at = {}, 20, None
        self.prompts = []
        self.password = SECRET

    # For the disk, model, tools and actors

    def count(self, name):
        self.counts[name] += 1

    def trace(self, *words):
        if self._tracing:
            process = current.get()
            print(f"{self.loop.time():8.3f} {process.name if process else '-':4}", *words)

    def fault(self, name):
        if self.calm or not (rate := self.scenario.rates[name]) or self.random.random() >= rate:
            return False
        self.count(name)
        self.trace("FAULT", name)
        return True

    def pause(self):
        """On a coarse grid, so that things often happen at once."""
        return self.random.choice((0, 0.001, 0.002, 0.005, 0.01, 0.03))

    def unique(self, word):
        return f"{word}{next(self._numbers)}."

    def later(self, action, seconds=0):
        if self._follow_ups and not self.calm:
            self._follow_ups -= 1
            self.outside(seconds + self.pause(), self._start_unless_calm, action)

    def outside(self, delay, function, *arguments):
        """Have something happen later that no process's death can stop."""
        self.loop.call_later(delay, function, *arguments, context=contextvars.Context())

    def time(self):
        return _EPOCH + timedelta(seconds=self.loop.time(), microseconds=self._ticks)

    def now(self):
        # No two events share a time, so the oracle can order those of different journals.
        self._ticks += 1
        self.oracle.require(self._ticks < 20_000, rules.RUNS_END, "the clock is read without end")
        return self.time()

    def token(self):
        return f"{self.random.getrandbits(128):032x}"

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
        mortal = not self.calm and random.random() < self.scenario.mortality
        fuse = random.randrange(random.choice((40, 150, 500))) if mortal else None
        process = Process(f"p{len(self._sessions) + 1}", fuse, self._crash, self.oracle, reader, self.plan)
        self._sessions[process] = self._agent.session(ROOT, store=self._store, deps=self)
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
        self.trace("KILL", process.name)
        self.oracle.interruptions += self.disk.holder(ROOT) is process
        process.dead = True
        self.disk.drop(process)

    def _lose_power(self):
        self.count("crash: power loss")
        self.trace("POWER LOSS")
        for process in self._sessions:
            if not process.dead:
                self._kill(process)
        self.disk.lose_power()
        self.oracle.power_lost()

    def _start(self, action):
        process = self._process(reader=action is actors.read)
        self.loop.spawn(process, self._act(action, process))

    def _start_unless_calm(self, action):
        if not self.calm:
            self._start(action)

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
            if not isinstance(error, _ALWAYS_POSSIBLE) and not (disk_error and process.troubled):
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
        self.trace("CALM")
        self.plan = self.plan and self.plan._replace(bug=None)
        self.calm, self.disk.full_until = True, 0
        for process in self._sessions:
            process.fuse = None
        await self._quiet()
        await asyncio.sleep(3)  # The network delivers what it still holds.
        if self.scenario.mortality and random.random() < 0.3:
            self._lose_power()  # Whatever was acknowledged must outlive it.
        await self._finish()

    async def _quiet(self):
        deadline = self.loop.time() + 120
        while busy := [task for task, owner in self.loop.tasks if owner and not owner.dead and not task.done()]:
            self.oracle.require(self.loop.time() < deadline, rules.RUNS_END, "stuck in", busy[-1].get_coro().__name__)
            await asyncio.wait(busy, timeout=deadline - self.loop.time())

    async def _finish(self):
        """Do only what the store's list asks for, as a fleet would."""
        for _ in range(80):
            summary = await self.loop.spawn(self._process(reader=True), self._store.summary(ROOT))
            listed = await self.loop.spawn(self._process(reader=True), self._store.summaries())
            is_listed = [each for each in listed if each.id == ROOT] == ([summary] if summary else [])
            self.oracle.require(is_listed, rules.RUNS_END, "the index has", listed, "and the journal", summary)
            if not summary or not (summary.runnable or summary.state == "waiting"):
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

    def run(self):
        director = self.loop.spawn(None, self._direct())
        with suppress(Violation):
            ended = self.loop.drain()
            for task, owner in self.loop.tasks:
                # asyncio sets this flag while nobody has looked at a task's error.
                if task._log_traceback and not (owner and owner.dead):
                    # Only a failed writer may abandon a tool, and asyncio then logs what that raises.
                    abandoned = owner and owner.troubled and isinstance(task.exception(), LOST)
                    if not abandoned:
                        self._surprise(task.exception())
            self.oracle.require(ended and director.done(), rules.RUNS_END, "the event loop never came to rest")

    def _fail(self, invariant, problem):
        if self._business_only and invariant not in (*BUSINESS_RULES, rules.RUNS_END):
            return
        self.violation = self.violation or (invariant, problem)
        self.loop.stopped = True
        raise Violation

    def _surprise(self, error):
        if self._tracing and not self.violation:
            traceback.print_exception(error, file=sys.stdout)
        damaged = isinstance(error, outlast.JournalDamaged)
        self.violation = self.violation or (rules.APPEND_ONLY if damaged else rules.NO_SURPRISE, repr(error))
        self.loop.stopped = True

    def dispose(self):
        self._tracing = False
        for process in self._sessions:
            process.dead = True
        self.loop.unwind()


@contextmanager
def _in_place_of_reality(world):
    real, logger = (clock.now, clock.token), logging.getLogger("outlast")
    was_disabled, was_collecting = logger.disabled, gc.isenabled()
    clock.now, clock.token, logger.disabled = world.now, world.token, True
    gc.disable()
    tail_bytes = snapshots.TAIL_BYTES
    if world.scenario.snapshot_after is not None:
        snapshots.TAIL_BYTES = world.scenario.snapshot_after
    handler = signal.signal(signal.SIGVTALRM, lambda *_: world.oracle.require(False, rules.RUNS_END, "it spins"))
    signal.setitimer(signal.ITIMER_VIRTUAL, _CPU_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, handler)
        (clock.now, clock.token), logger.disabled = real, was_disabled
        snapshots.TAIL_BYTES = tail_bytes
        if was_collecting:
            gc.enable()


def simulate(seed, trace=False, only=None):
    """If `only` is a rule of the business oracle, the journal oracle stays silent."""
    world = World(seed, trace, only)
    with _in_place_of_reality(world):
        world.run()
        digest = hashlib.sha256(world.oracle.stored()).hexdigest()
        outcome = Outcome(seed, *(world.violation or (None, "")), world.counts.copy(), digest)
        world.dispose()
    return outcome
