"""What one agent, running one journal's turn, works with."""

import asyncio
from collections.abc import Callable
from typing import Any

from outlast.core.state import State
from outlast.runtime.definition import AgentDefinition
from outlast.runtime.jobs import Job
from outlast.runtime.sessions.journal import Journal
from outlast.runtime.sessions.tree import Tree
from outlast.toolsets.tool import AnyTool


class Scope:
    def __init__(
        self, tree: Tree, journal: Journal, agent: AgentDefinition, deps: Any, parent: "Scope | None" = None
    ) -> None:
        self.tree, self.journal, self.agent, self.deps, self.parent = tree, journal, agent, deps, parent
        self.depth: int = min(agent.limits.depth, parent.depth - 1) if parent else agent.limits.depth
        """How many levels of children may still start below."""
        self.tools: dict[str, AnyTool] = {}

    @property
    def state(self) -> State:
        return self.journal.state

    @property
    def interrupted(self) -> bool:
        """Whether even a running tool must stop."""
        turn = self.journal.state.turn
        return bool(self.tree.halt or (turn and turn.stopping) or (self.parent and self.parent.interrupted))

    @property
    def paused(self) -> bool:
        """Whether nothing new may start."""
        return self.interrupted or self.tree.root.state.suspending is not None

    @property
    def overspent(self) -> str | None:
        """The name of a budget that this turn, or one above it, has used up."""
        limits = self.agent.limits
        if limits.tokens is not None and self.tree.family.usage(self.state).total_tokens >= limits.tokens:
            return "tokens"
        if limits.dollars is not None and (self.tree.family.usage(self.state).dollars or 0) >= limits.dollars:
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
