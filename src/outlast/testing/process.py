"""A simulated process: a store and a copy of an agent that stop working at one boundary.

Nothing is thrown into a tool, since a kill runs no `except` or `finally`. Tools that are running at the boundary
finish, and their results are lost: that is a kill a moment later, with a slow disk. So a ledger of any kind is left as
a real crash can leave it.
"""

import asyncio
import copy
import dataclasses
import inspect
import threading
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from outlast import events as ev
from outlast.core.operations.outcome import Succeeded
from outlast.core.text import describe
from outlast.core.values import Happened, NotHappened
from outlast.errors import SessionBusy
from outlast.journal import FileStore, Log, Writer, codec
from outlast.messages import Reply
from outlast.models import Model, Request
from outlast.runtime.agent_run import AgentRun
from outlast.runtime.definition import AgentDefinition
from outlast.runtime.jobs import Job
from outlast.runtime.operations.driver import watcher
from outlast.runtime.sessions import processes
from outlast.testing.witness import Execution, Witness
from outlast.toolsets import outcomes
from outlast.toolsets.context import StepRunner, ToolContext
from outlast.toolsets.tool import AnyTool

PATIENCE_SECONDS = 30
_CONTEXT = "crash test context"


class Killed(BaseException):
    """Unwinds the runtime of a process that has died."""


class Process:
    def __init__(self, folder: str, witness: Witness, crash_at: str | None) -> None:
        self.store, self.witness, self.crash_at = _KillingStore(folder, self), witness, crash_at
        self.boundaries: list[str] = []
        self.dead = False
        self.lock = threading.RLock()
        """Sync tools reach their boundaries in threads."""
        self._running = 0

    def survives(self, boundary: str) -> bool:
        with self.lock:
            if not self.dead:
                self.boundaries.append(boundary)
                self.dead = boundary == self.crash_at
            return not self.dead

    async def quiet(self) -> bool:
        """Wait until no tool runs, and say whether that came."""
        with suppress(TimeoutError):
            async with asyncio.timeout(PATIENCE_SECONDS):
                while self._running:
                    await asyncio.sleep(0.002)
        return not self._running

    async def halt_if_dead(self) -> None:
        if self.dead:
            await self.quiet()
            raise Killed

    def bury(self) -> None:
        """Leave nothing that the next process could not have known."""
        self.dead = True
        running = processes.current.running
        running -= {(call, attempt) for call, attempt in list(running) if call in self.witness.calls}

    def adopt(self, agent: AgentDefinition) -> None:
        """Make a copy of an agent live and die with this process."""
        agent.model = [_KillableModel(model, self) for model in agent.models]

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Have the runtime call each tool, step and undo through this process."""
        previous = watcher.set(self._watch)
        try:
            yield
        finally:
            watcher.reset(previous)

    def _watch(self, run: AgentRun, tool: AnyTool) -> AnyTool:
        if run.journal.store is not self.store:
            return tool  # It belongs to another session, which one of the tools runs.

        async def body(**arguments: Any) -> Any:
            context = arguments.pop(_CONTEXT)
            steps = _CountedSteps(context.steps, self.witness.body_entered(context.call_id))
            contexts = dict.fromkeys(tool.parameters.context_parameters, dataclasses.replace(context, steps=steps))
            value = await tool.function(**arguments | contexts)
            self.witness.body_returned(context.call_id)
            return value

        def function(**arguments: Any) -> Any:
            if not (execution := self._begin(tool, arguments.pop(_CONTEXT))):
                return asyncio.sleep(0) if tool.is_async else None
            try:
                value = tool.function(**arguments)
            except BaseException as error:
                self._end(tool, execution, error=error)
                raise
            return awaited(execution, value) if inspect.isawaitable(value) else self._end(tool, execution, value)

        async def awaited(execution: Execution, work: Awaitable[Any]) -> Any:
            try:
                value = await work
            except BaseException as error:
                self._end(tool, execution, error=error)
                raise
            return self._end(tool, execution, value)

        async def verify(context: ToolContext, arguments: dict[str, Any]) -> Any:
            if self.dead or not tool.verify:
                return None
            try:
                job = Job(partial(tool.verify, context, arguments), inspect.iscoroutinefunction(tool.verify))
                found = await job.future
            except Exception as error:
                self.witness.verify_failed(tool, f"raised {describe(error)}")
                raise
            if not isinstance(found, Happened | NotHappened | None):
                self.witness.verify_failed(tool, f"returned {found!r}")
            return found

        twin = copy.copy(tool)
        twin.function, twin.parameters = body if tool.resumable else function, copy.copy(tool.parameters)
        twin.parameters.context_parameters = [*tool.parameters.context_parameters, _CONTEXT]
        twin.verify = verify if tool.verify else None
        return twin

    def _begin(self, tool: AnyTool, context: ToolContext) -> Execution | None:
        with self.lock:
            execution = None if self.dead else self.witness.execution(tool, context)
            if not execution or not self.survives(f"before {execution.name}"):
                return None
            self.witness.began(tool, execution)
            self._running += 1
            return execution

    def _end(self, tool: AnyTool, execution: Execution, value: Any = None, error: BaseException | None = None) -> Any:
        if error is None:
            execution.outcome, execution.value = Succeeded(""), value
        elif isinstance(error, Exception):
            execution.outcome = outcomes.raised(error, tool)
        with self.lock:
            self.survives(f"after {execution.name}")
            self._running -= 1
        return value


@dataclasses.dataclass
class _CountedSteps:
    """Counts the steps and waits that one run of a body reaches."""

    steps: StepRunner
    reached: Counter[str]

    async def reach(self, kind: ev.OperationKind, name: str, arguments: dict[str, Any], **options: Any) -> Any:
        self.reached[f"the {kind} {name!r}"] += 1
        return await self.steps.reach(kind, name, arguments, **options)


class _KillableModel(Model):
    def __init__(self, model: Model, process: Process) -> None:
        self._model, self._process, self.name, self.retries = model, process, model.name, model.retries
        self.size_limits, self.prices = model.size_limits, model.prices

    async def reply(self, request: Request, on_text: Callable[[str], None]) -> Reply:
        await self._process.halt_if_dead()
        return await self._model.reply(request, lambda text: None if self._process.dead else on_text(text))


class _KillingStore(FileStore):
    def __init__(self, folder: str, process: Process) -> None:
        super().__init__(folder)
        self._process = process

    async def acquire(self, root_id: str, takeover: int | None = None) -> Writer:
        if self._process.dead:
            raise SessionBusy("The process is dead.")
        return _KillingWriter(await super().acquire(root_id, takeover), self._process)

    async def post(self, root_id: str, item: bytes, claim: str | None = None) -> bytes | None:
        return None if self._process.dead else await super().post(root_id, item, claim)


class _KillingWriter:
    def __init__(self, writer: Writer, process: Process) -> None:
        self._writer, self._process = writer, process

    def __getattr__(self, name: str) -> Any:
        return getattr(self._writer, name)

    async def open(self, session_id: str, size: int) -> Log:
        await self._process.halt_if_dead()
        return _KillingLog(await self._writer.open(session_id, size), session_id, self._process)

    async def clear_mail(self, items: Collection[bytes]) -> None:
        await self._process.halt_if_dead()
        await self._writer.clear_mail(items)


class _KillingLog:
    def __init__(self, log: Log, session_id: str, process: Process) -> None:
        self._log, self._id, self._process = log, session_id, process

    async def append(self, lines: bytes) -> None:
        """Each line has its own boundaries: which lines share a write depends on timing, and a write can tear."""
        process, kept = self._process, b""
        with process.lock:
            for line in lines.splitlines(keepends=True):
                if process.dead:
                    break
                event = codec.decoder.decode(line)
                name = process.witness.name(self._id, event)
                if process.survives(f"before {name}"):
                    kept += line
                    process.witness.appended(self._id, event, line)
                    process.survives(f"after {name}")
        if kept:
            await self._log.append(kept)
        await process.halt_if_dead()

    async def close(self) -> None:
        await self._log.close()
