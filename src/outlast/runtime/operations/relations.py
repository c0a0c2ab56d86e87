"""Finding the calls of a tree that a new one may repeat. That takes the agents' definitions and their validators."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from outlast import events as ev
from outlast.core.calls.gate import in_doubt
from outlast.core.calls.likeness import LikenessIndex
from outlast.core.calls.repeats import EarlierCall, Relation
from outlast.core.operations.doubts import ANY_TOOL
from outlast.core.operations.operation import Doubt, Operation
from outlast.core.state.matches import match_keys
from outlast.runtime.agent_run import AgentRun
from outlast.runtime.definition import AgentDefinition
from outlast.toolsets.tool import AnyTool


class RepeatFinder:
    """For the calls of one tool in one run. `within` is the resumable tool that a private step's tool belongs to."""

    def __init__(self, run: AgentRun, tool: AnyTool, within: AnyTool | None = None) -> None:
        self._run, self.tool, self._within = run, tool, within
        self._doubts: LikenessIndex[tuple[Doubt, Relation]] = LikenessIndex(tool.identity)
        self._indexed = 0

    def earlier(self, asker: Operation, validated: dict[str, Any], match: str | None) -> Iterator[EarlierCall]:
        """Steps are their author's own word, so only a doubt stops one."""
        tree, state, tool = self._run.tree.state, self._run.state, self.tool
        given = match if match and tool.folder else asker.fingerprint  # In another folder, it is another action.
        keys = match_keys(tool.names, given, match) if asker.call else ()
        for _, call in tree.running_matches(keys):
            # Of two in the background, the one that has begun goes first, and otherwise the older.
            goes_first = call.started or call.child or not asker.receipt or (call.seq, call.id) < (asker.seq, asker.id)
            if call is not asker and goes_first and (call.under_way or not call.unresolved):
                is_parked = call.receipt or call.resumable or call.parent
                yield EarlierCall(call.id, "parked" if is_parked else "running", "arguments", operation=call)
        if tree.root.shared.doubts:
            for (doubt, relation), likeness in self._indexed_doubts().alike(asker.arguments, validated, match):
                if tool.folder and doubt.event.scratch and doubt.event.match != match:
                    continue
                is_retrying = (own := tree.find(doubt.id)) is not None and own.under_way
                yield in_doubt(doubt, likeness, relation, asker, tool, is_retrying)
        if success := tree.newest_success(keys):
            yield EarlierCall(success.call, "done", "arguments", state.was_shown(success, asker.seq), success=success)

    def _indexed_doubts(self) -> LikenessIndex[tuple[Doubt, Relation]]:
        """Each doubt's arguments are validated once, however many calls are compared with it."""
        root = self._run.tree.root.state
        doubts, turn_began = root.shared.doubts, root.turn.seq if root.turn else 0
        for doubt in reversed(list(islice(reversed(doubts.values()), len(doubts) - self._indexed))):
            event = doubt.event
            is_past = event.kind == "call" and doubt.happened and doubt.happened.seq < turn_began  # Now a success.
            if is_past or (relation := self._relation(event)) is None:
                continue
            if event.tool == ANY_TOOL or event.kind == "undo":
                self._doubts.add_for_every_call((doubt, relation))
            elif relation == "vanished":
                self._doubts.add_of_vanished_tool((doubt, relation), event.arguments, self._validated(event.arguments))
            else:
                self._doubts.add((doubt, relation), event.arguments, self._validated(event.arguments), event)
        self._indexed = len(doubts)
        return self._doubts

    def verifier(self, doubt: ev.Doubted) -> AnyTool | None:
        """Only the tool that made a call may say what became of it."""
        tool = self._maker(doubt)
        return tool if tool and tool.verifiable else None

    def _validated(self, arguments: dict[str, Any]) -> dict[str, Any] | None:
        try:
            return self.tool.validate(arguments)
        except Exception:  # A deploy has changed the schema, or the call was another tool's.
            return None

    def _relation(self, doubt: ev.Doubted) -> Relation | None:
        maker = self._maker(doubt)
        if maker and (maker is self.tool or maker.function is self.tool.function) and maker.name == self.tool.name:
            return "same"
        if doubt.tool == ANY_TOOL or doubt.tool in self.tool.names or (maker and maker.name in self.tool.names):
            return "namesake"
        return "vanished" if maker is None and self._is_gone(doubt) else None

    def _maker(self, doubt: ev.Doubted) -> AnyTool | None:
        """The tool that made this call, as it is defined now, if it can be reached from here."""
        agent, run = self._agent_of(doubt), self._run
        if doubt.within is not None:
            # Such a tool is known only to the body that it is a step of.
            same_body = self._within and doubt.within in self._within.names and doubt.tool in self.tool.names
            return self.tool if same_body and agent and _tool_of(run, agent, doubt.within) is self._within else None
        return _tool_of(run, agent, doubt.tool) if agent else None

    def _is_gone(self, doubt: ev.Doubted) -> bool:
        agent = self._agent_of(doubt)
        if agent is None:
            return True
        if agent.toolsets and agent is not self._run.agent:
            return False  # It may be on a server that is not connected from here.
        if doubt.within is not None and self._within and doubt.within in self._within.names:
            return True  # The body may have renamed the step's function.
        return _tool_of(self._run, agent, doubt.within or doubt.tool) is None

    def _agent_of(self, doubt: ev.Doubted) -> AgentDefinition | None:
        root = self._run
        if doubt.session_id == root.journal.id:
            return root.agent
        while root.parent:
            root = root.parent
        agent: AgentDefinition | None = root.agent
        for part in filter(None, doubt.owner.split("/")):
            agent = agent and agent.subagent(part)
        return agent


def _tool_of(run: AgentRun, agent: AgentDefinition, name: str) -> AnyTool | None:
    if agent is run.agent:
        return run.tool(name)
    if found := next((item for item in agent.functions if name in item.names), None):
        return found
    # Two agents that share a server share its tools.
    tool = run.tool(name)
    from_a_server = tool is not None and tool.kind == "function" and tool not in run.agent.tools
    if from_a_server and all(toolset in agent.toolsets for toolset in run.agent.toolsets):
        return tool
    return _tool_of(run.parent, agent, name) if run.parent else None
