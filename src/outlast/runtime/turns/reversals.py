"""Carrying out a reversal: the undo of a partly done call, which a person has asked for."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from outlast import events as ev
from outlast.core.calls.facts import Action
from outlast.core.operations.operation import Operation
from outlast.core.text import describe
from outlast.errors import JournalWriteError, OutlastError
from outlast.runtime.agent_run import AgentRun
from outlast.runtime.operations.driver import Driver
from outlast.runtime.operations.relations import RepeatFinder
from outlast.runtime.sessions import processes
from outlast.runtime.sessions.recovery import recover
from outlast.runtime.turns.calls import CallDriver
from outlast.runtime.turns.connection import ToolsetHolder
from outlast.runtime.turns.folder_order import FolderOrder
from outlast.toolsets.context import ToolContext


def next_reversal(run: AgentRun) -> Operation | None:
    return None if run.tree.halt or run.state.runs.suspending else run.tree.state.ready_reversal(run.state)


async def run_alone(root: AgentRun) -> None:
    """Carry out those that are ready, in a run that leaves any open turn as it is."""
    tree, journal = root.tree, root.journal
    if not next_reversal(root):
        return
    journal.record(ev.InFlightStart("undoing a partly done call", process=await processes.own_id(journal.store)))
    recover(tree)
    try:
        while call := next_reversal(root):
            await carry_out(root, call)
    except Exception as error:
        with suppress(JournalWriteError):
            tree.end_run(journal, "failed", str(error) if isinstance(error, OutlastError) else describe(error))
            await journal.sync()
        raise
    tree.end_run(journal, tree.halt or "suspended")


async def carry_out(root: AgentRun, call: Operation) -> None:
    """Return when it has ended, waits for a person, or was interrupted."""
    if call.reversal is None:
        raise TypeError("Only a reversal runs outside a turn.")
    doubt = call.reversal.doubt
    run = _ReversalRun(root.tree, root.journal, root.agent, root.deps, root)
    for name in filter(None, doubt.owner.split("/")):
        if (agent := run.agent.subagent(name)) is None:
            break  # With no tool, each undo goes to a person.
        run = _ReversalRun(root.tree, root.journal, agent, run.deps, run)
    else:
        run.tools = run.agent.by_name(run.agent.functions)
    run.session_id = doubt.session_id if doubt.owner else root.journal.id
    await root.journal.sync()
    await run.make_deps()
    toolsets = ToolsetHolder(run)
    try:
        if not run.agent.toolsets or run.tool(call.tool) or await toolsets.connect():
            tool = run.tool(call.tool)
            relations = RepeatFinder(run, tool) if tool else None
            await _ReversalDriver(run, call, relations, _never_delegates, FolderOrder(run.tool)).drive()
    finally:
        await toolsets.close()
    if root.tree.failure:
        raise root.tree.failure


class _ReversalRun(AgentRun):
    """The agent that made the call, writing to the root's journal. The end of a turn does not interrupt it."""

    session_id = ""

    @property
    def interrupted(self) -> bool:
        return self.tree.halt is not None

    undo_interrupted = interrupted

    def context(self, *arguments: Any, **options: Any) -> ToolContext:
        return replace(super().context(*arguments, **options), session_id=self.session_id)


class _ReversalDriver(CallDriver):
    def decide(self) -> Action:
        return Driver.decide(self)


async def _never_delegates(_: CallDriver) -> None:
    raise TypeError("A reversal has no sub-agent.")
