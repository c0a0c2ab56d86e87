"""What one agent works with while it runs one session's turn."""

import asyncio
import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from outlast import events as ev
from outlast.core.calls.facts import Claimant
from outlast.core.operations.operation import Operation
from outlast.core.state.session import State
from outlast.errors import HookFailed
from outlast.runtime.claimants import claimant
from outlast.runtime.definition import AgentDefinition
from outlast.runtime.jobs import Interrupted, Job, called
from outlast.runtime.sessions.journal import Journal, log
from outlast.runtime.sessions.tree import TreeWriter
from outlast.toolsets.context import ToolContext
from outlast.toolsets.hooks import Hook
from outlast.toolsets.tool import AnyTool

DEPS_SECONDS = 60


class AgentRun:
    """For a sub-agent, `parent` is the scope above it and `call` is the call that delegates to it."""

    def __init__(
        self,
        tree: TreeWriter,
        journal: Journal,
        agent: AgentDefinition,
        deps: Any,
        parent: "AgentRun | None" = None,
        call: Operation | None = None,
    ) -> None:
        self.tree, self.journal, self.agent, self.deps, self.parent = tree, journal, agent, deps, parent
        self.call, self._has_deps = call, agent.deps_from is None
        self.call_hooks: tuple[Hook, ...] = _chain(agent.hooks.call, parent.call_hooks if parent else ())
        self.result_hooks: tuple[Hook, ...] = _chain(agent.hooks.result, parent.result_hooks if parent else ())
        self.hides_text_below: bool = bool(agent.hooks.output or (parent and parent.hides_text_below))
        """Whether this agent or one above it has an `output` hook, which a sub-agent's stream must not get round."""
        self.checks_replies = self.hides_text_below or bool(parent and parent.result_hooks)
        """Whether a hook must see a reply before anyone else does."""
        self.depth: int = min(agent.limits.depth, parent.depth - 1) if parent else agent.limits.depth
        """How many levels of children may still start below."""
        self.agent_path: str = tree.state.agent_path(journal.state) if parent else ""
        self.claimant: Claimant = parent.claimant if parent else claimant(tree.root.state)
        self.tools: dict[str, AnyTool] = {}
        self.tool_slots = asyncio.Semaphore(agent.limits.calls)
        self.child_slots = asyncio.Semaphore(agent.limits.children)

    @property
    def state(self) -> State:
        return self.journal.state

    @property
    def offered(self) -> list[AnyTool]:
        """The tools that the model is told of in this turn."""
        enabled = self.state.turn.enabled if self.state.turn else {}
        return [tool for name, tool in self.tools.items() if enabled.get(name, True)]

    def result_hooks_for(self, doubt: ev.Doubted) -> tuple[Hook, ...]:
        """This agent's `result` hooks, and those of whichever agents the call in doubt was made under."""
        root, hooks = self, self.result_hooks
        while root.parent:
            root = root.parent
        agent: AgentDefinition | None = root.agent
        for name in filter(None, doubt.owner.split("/")):
            if agent := agent and agent.subagent(name):
                hooks = _chain(agent.hooks.result, hooks)
        return hooks

    def tool(self, name: str) -> AnyTool | None:
        """The tool that has this name, or once had it."""
        return self.tools.get(name) or next((tool for tool in self.tools.values() if name in tool.aliases), None)

    def context(
        self, call: str = "", key: str = "", attempt: int = 0, session_id: str | None = None, tool: str = ""
    ) -> ToolContext:
        session_id, operation = session_id or self.journal.id, self.state.open.get(call)
        names = operation.review.all_approvers if operation else ()
        return ToolContext(
            key, attempt, session_id, self.deps, self.tree.root.id, call, None, self._recorded(), tool, names
        )

    async def deps_of(self, other: State) -> tuple[Any] | None:
        """What this agent's tools would get in another root session. None if that cannot be known."""
        run, own = self, self.tree.root.state
        while run.parent and run.agent.deps_from is None:
            run = run.parent
        if make := run.agent.deps_from:
            return (await called(make, copy.deepcopy(other.context), timeout=DEPS_SECONDS),)
        is_same_user = (own.context, own.start.created_by) == (other.context, other.start.created_by)
        return (self.deps,) if self.deps is None or is_same_user else None

    def _recorded(self) -> dict[str, Any]:
        context = self.tree.root.state.context
        return copy.deepcopy(context) if context else {}

    async def make_deps(self) -> None:
        """Call `deps_from`, once for each run. A sub-agent that has none shares the deps of its parent."""
        if self.parent and self.agent.deps_from is None:
            await self.parent.make_deps()
            self.deps = self.parent.deps
        elif not self._has_deps and (make := self.agent.deps_from):
            with self.hiding_errors("deps_from"):
                self.deps = await called(make, self._recorded(), timeout=DEPS_SECONDS)
            self._has_deps = True

    @contextmanager
    def hiding_errors(self, function: str) -> Iterator[None]:
        """An error's text may quote a credential, so only the log gets it."""
        try:
            yield
        except Interrupted:
            raise
        except Exception as error:
            log.warning("The %s function failed in session %s.", function, self.journal.id, exc_info=True)
            raise HookFailed(f"The {function} function failed with {type(error).__name__}. See the log.") from error

    async def called(self, function: Callable[..., Any], *arguments: Any, timeout: float) -> Any:
        """What a user's function returns. Raises `Interrupted` if the turn is stopped first."""

        def stopped() -> bool:
            return self.interrupted and not self.undoing

        async def watch(job: Job) -> None:
            if not await self.watch(job, stopped, timeout) and stopped():
                raise Interrupted

        return await called(function, *arguments, timeout=timeout, watch=watch)

    @property
    def interrupted(self) -> bool:
        """Whether even a running tool must stop."""
        turn = self.journal.state.turn
        if self.tree.halt or (turn and turn.stopping):
            return True
        return bool(self.parent and ((self.call and self.call.cancelled) or self.parent.interrupted))

    @property
    def paused(self) -> bool:
        """Whether nothing new may start."""
        return self.interrupted or self.tree.root.state.runs.suspending is not None

    @property
    def undo_interrupted(self) -> bool:
        """Whether a running undo must stop. A cancel is the one interruption that lets it go on."""
        if self.tree.halt or (self.call and self.call.cancelled):
            return True
        if (turn := self.journal.state.turn) and turn.stopping and turn.stopping.reason != "cancelled":
            return True
        return bool(self.parent and self.parent.undo_interrupted)

    @property
    def undoing(self) -> bool:
        """Whether the turn was cancelled, and its calls may still move in order to undo their steps."""
        if self.undo_interrupted or self.tree.root.state.runs.suspending:
            return False
        return self.tree.state.owes_undo(self.state)

    @property
    def overspent(self) -> str | None:
        """The name of a budget that this turn, or one above it, has used up."""
        limits = self.agent.limits
        if limits.tokens is not None and self.tree.state.usage(self.state).total_tokens >= limits.tokens:
            return "tokens"
        if limits.dollars is not None and (self.tree.state.usage(self.state).dollars or 0) >= limits.dollars:
            return "dollars"
        return self.parent.overspent if self.parent else None

    async def watch(self, job: Job, give_up: Callable[[], bool], timeout: float | None = None) -> bool:
        """Wait for a job. If it has to be stopped, say so with False."""
        loop = asyncio.get_running_loop()
        deadline = None if timeout is None else loop.time() + timeout
        try:
            while not (job.future.done() or give_up() or (deadline is not None and loop.time() >= deadline)):
                await self.tree.sleep(job.ended, deadline)
            return job.future.done()
        finally:
            await job.stop()


def _chain(own: Hook | None, above: tuple[Hook, ...]) -> tuple[Hook, ...]:
    """An agent's own hook comes first, so that those above it have the last word. A shared one runs once."""
    return above if own is None or own in above else (own, *above)
