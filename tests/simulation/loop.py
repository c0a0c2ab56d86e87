"""An event loop in virtual time, whose callbacks belong to processes that can be killed."""

import asyncio
import contextvars
import heapq
import itertools
from collections import deque
from contextlib import suppress

from outlast.runtime import jobs
from outlast.runtime.sessions import processes

current = contextvars.ContextVar("process", default=None)
MOST_STEPS = 200_000


class Killed(BaseException):
    """Unwinds the callback in which a process died. Nothing that it tries on the way has any effect."""


class Process:
    def __init__(self, name, fuse, on_blown, oracle=None, reader=False, plan=None):
        self.name, self._on_blown, self.oracle, self.reader = name, on_blown, oracle, reader
        self.plan = plan
        """The body that its deploy gives the resumable tool."""
        self.fuse = fuse
        """How many more crash points it passes, or None."""
        self.dead = False
        self.troubled = False
        """Whether the disk has ever failed it."""
        self.calls = processes.ProcessCalls()

    def point(self, weight=1):
        """A place at which the process may die. The weight makes that likelier."""
        if self.fuse is not None and not self.dead:
            self.fuse -= weight
            if self.fuse < 0:
                self._on_blown(self)
        if self.dead:
            raise Killed


class _Handle:
    """A scheduled callback, with none of the debugging aids that make those of asyncio slower."""

    __slots__ = ("arguments", "callback", "context")

    def __init__(self, callback, arguments, context):
        self.callback, self.arguments = callback, arguments
        self.context = contextvars.copy_context() if context is None else context

    def cancel(self):
        self.callback = None


class Loop(asyncio.AbstractEventLoop):
    def __init__(self, on_error):
        self._now, self._order = 0.0, itertools.count()
        self._ready, self._timers = deque(), []
        self._on_error, self._task_factory = on_error, None
        self._real_process = processes.current
        self.tasks = []
        """All of them, with their processes. Were a dead one collected, its `finally` blocks would run."""
        self.stopped = False

    def time(self):
        return self._now

    def get_debug(self):
        return False

    def is_closed(self):
        return False

    def create_future(self):
        return asyncio.Future(loop=self)

    def get_task_factory(self):
        return self._task_factory

    def set_task_factory(self, factory):
        self._task_factory = factory

    def create_task(self, coro, *, context=None, **options):
        factory = self._task_factory or (lambda loop, coro, **options: asyncio.Task(coro, loop=loop, **options))
        task = factory(self, coro, context=context, **options)
        self.tasks.append((task, context[current] if context else current.get()))
        return task

    def spawn(self, process, coro):
        context = contextvars.Context()
        context.run(current.set, process)
        return self.create_task(coro, context=context)

    def call_soon(self, callback, *args, context=None):
        handle = _Handle(callback, args, context)
        self._ready.append(handle)
        return handle

    call_soon_threadsafe = call_soon

    def call_later(self, delay, callback, *args, context=None):
        return self.call_at(self._now + delay, callback, *args, context=context)

    def call_at(self, when, callback, *args, context=None):
        handle = _Handle(callback, args, context)
        heapq.heappush(self._timers, (when, next(self._order), handle))
        return handle

    def call_exception_handler(self, context):
        """Ignore what asyncio would log. `Machine` looks at the errors of tasks itself."""

    def drain(self):
        """Run until stopped or until nothing is left to run. False if that takes too many steps."""
        ready, timers = self._ready, self._timers
        asyncio._set_running_loop(self)
        try:
            for _ in range(MOST_STEPS):
                if self.stopped or not (ready or timers):
                    return True
                if not ready:
                    self._now = max(self._now, timers[0][0])
                    while timers and timers[0][0] <= self._now + 1e-9:
                        self._now = max(self._now, timers[0][0])
                        ready.append(heapq.heappop(timers)[2])
                if (handle := ready.popleft()).callback:
                    self._run(handle)
            return False
        finally:
            self.stopped = True
            asyncio._set_running_loop(None)

    def unwind(self):
        """End every task that is left, now that it can touch nothing."""
        asyncio._set_running_loop(self)
        for task, _ in self.tasks:
            while not task.done() and task.get_coro().cr_frame:
                with suppress(Exception, Killed, asyncio.CancelledError):
                    contextvars.Context().run(task.get_coro().throw, Killed())
            jobs._background.discard(task)
        processes.current = self._real_process
        asyncio._set_running_loop(None)

    def _run(self, handle):
        process = handle.context.get(current)
        try:
            if process:
                process.point()
                processes.current = process.calls
            handle.context.run(handle.callback, *handle.arguments)
        except (Exception, Killed, asyncio.CancelledError) as error:
            if not self.stopped and not (process and process.dead):
                self._on_error(error)
