"""What every seed runs on: processes that can be killed, one disk, a clock, and the dice."""

import asyncio
import contextvars
import gc
import hashlib
import itertools
import logging
import signal
import sys
import traceback
from abc import ABC, abstractmethod
from collections import Counter
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from random import Random

import outlast
from outlast.journal import FileStore
from outlast.runtime import clock
from outlast.runtime.sessions import snapshots
from tests.simulation.disk import FOLDER, SimulatedDisk
from tests.simulation.ledger import APPEND_ONLY, NO_SURPRISE, RUNS_END
from tests.simulation.loop import Killed, Loop, current

ALWAYS_POSSIBLE = (outlast.SessionBusy, outlast.SessionNotFound, outlast.NotPending, outlast.ModelError)
_CPU_SECONDS = 10
_EPOCH = datetime(2030, 1, 1, tzinfo=UTC)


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

    def __init__(self, disk):
        super().__init__(FOLDER, disk=disk)
        self._processes = {}

    async def process_id(self):
        process = current.get()
        self._processes[process.name] = process
        return process.name

    async def process_state(self, name):
        return "ended" if self._processes[name].dead else "alive"


class Machine(ABC):
    """A subclass sets `scenario`, which has the `rates` of faults, the `mortality` and `snapshot_after`."""

    def __init__(self, seed, tracing):
        self.seed, self.random = seed, Random(seed)
        self.counts, self.violation, self.calm = Counter(), None, False
        self._tracing, self._numbers, self._ticks, self._follow_ups = tracing, itertools.count(1), 0, 20
        self.loop, self.processes = Loop(self._surprise), []
        self.disk = SimulatedDisk(self)
        self.store = SimulatedStore(self.disk)

    @abstractmethod
    async def _direct(self):
        """The whole story of the seed."""

    @abstractmethod
    def _start(self, action):
        """Have a process do this."""

    # For the disk, model, tools and actors

    def count(self, name):
        self.counts[name] += 1

    def trace(self, *words):
        if self._tracing:
            process = current.get()
            print(f"{self.loop.time():8.3f} {process.name if process else '-':4}", *words)

    def fault(self, name):
        if self.calm or not (rate := self.scenario.rates.get(name)) or self.random.random() >= rate:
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
        self.require(self._ticks < 20_000, RUNS_END, "the clock is read without end")
        return self.time()

    def token(self):
        return f"{self.random.getrandbits(128):032x}"

    # Processes

    def _fuse(self):
        mortal = not self.calm and self.random.random() < self.scenario.mortality
        return self.random.randrange(self.random.choice((40, 150, 500))) if mortal else None

    def _kill(self, process):
        self.trace("KILL", process.name)
        process.dead = True
        self.disk.drop(process)

    def _lose_power(self):
        self.count("crash: power loss")
        self.trace("POWER LOSS")
        for process in self.processes:
            if not process.dead:
                self._kill(process)
        self.disk.lose_power()

    def _start_unless_calm(self, action):
        if not self.calm:
            self._start(action)

    def _calm_down(self):
        self.trace("CALM")
        self.calm, self.disk.full_until = True, 0
        for process in self.processes:
            process.fuse = None

    async def _quiet(self, rule=RUNS_END, seconds=120):
        deadline = self.loop.time() + seconds
        while busy := [task for task, owner in self.loop.tasks if owner and not owner.dead and not task.done()]:
            self.require(self.loop.time() < deadline, rule, "stuck in", busy[-1].get_coro().__name__)
            await asyncio.wait(busy, timeout=deadline - self.loop.time())

    # The run

    def simulate(self):
        with self._in_place_of_reality():
            self._run()
            journals = sorted((path, file.durable) for path, file in self.disk.files.items() if path.endswith(".jsonl"))
            digest = hashlib.sha256(repr(journals).encode()).hexdigest()
            outcome = Outcome(self.seed, *(self.violation or (None, "")), self.counts.copy(), digest)
            self.dispose()
        return outcome

    def _run(self):
        director = self.loop.spawn(None, self._direct())
        with suppress(Violation):
            ended = self.loop.drain()
            for task, owner in self.loop.tasks:
                # asyncio sets this flag while nobody has looked at a task's error.
                if task._log_traceback and not (owner and (owner.dead or self._may_abandon(owner, task.exception()))):
                    self._surprise(task.exception())
            self.require(ended and director.done(), RUNS_END, "the event loop never came to rest")

    def _may_abandon(self, process, error):
        """Whether the process may leave this error of a task unread."""
        return False

    def require(self, condition, rule, *problem):
        if not condition:
            self._fail(rule, " ".join(map(str, problem)))

    def _fail(self, invariant, problem):
        self.violation = self.violation or (invariant, problem)
        self.loop.stopped = True
        raise Violation

    def _surprise(self, error):
        if self._tracing and not self.violation:
            traceback.print_exception(error, file=sys.stdout)
        damaged = isinstance(error, outlast.JournalDamaged)
        self.violation = self.violation or (APPEND_ONLY if damaged else NO_SURPRISE, repr(error))
        self.loop.stopped = True

    def dispose(self):
        self._tracing = False
        for process in self.processes:
            process.dead = True
        self.loop.unwind()

    @contextmanager
    def _in_place_of_reality(self):
        real, logger = (clock.now, clock.token), logging.getLogger("outlast")
        was_disabled, was_collecting = logger.disabled, gc.isenabled()
        clock.now, clock.token, logger.disabled = self.now, self.token, True
        gc.disable()
        tail_bytes = snapshots.TAIL_BYTES
        if self.scenario.snapshot_after is not None:
            snapshots.TAIL_BYTES = self.scenario.snapshot_after
        handler = signal.signal(signal.SIGVTALRM, lambda *_: self._fail(RUNS_END, "it spins"))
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
