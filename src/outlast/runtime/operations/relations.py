"""Relating a new call to the calls in doubt. That takes the agents' definitions and their validators."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from outlast import events as ev
from outlast.core.calls.gate import Gate, Match, Relation
from outlast.core.equality import frozen
from outlast.core.operations.doubts import ANY_TOOL
from outlast.core.operations.operation import Operation
from outlast.runtime.agent_run import AgentRun
from outlast.runtime.definition import AgentDefinition
from outlast.toolsets.tool import AnyTool


class RepeatFinder:
    """For the calls of one tool in one scope. `within` is the resumable tool that a private step's tool belongs to."""

    def __init__(self, run: AgentRun, tool: AnyTool, within: AnyTool | None = None) -> None:
        self._run, self.tool, self._within = run, tool, within
        self._gate, self._indexed = Gate(tool), 0
        self._task_arguments: dict[str, dict[str, Any] | None] = {}

    def matches(self, arguments: dict[str, Any], validated: dict[str, Any]) -> Iterator[Match]:
        """Each doubt's arguments are validated once, however many calls are compared with it."""
        doubts = self._run.tree.root.state.shared.doubts
        for doubt in reversed(list(islice(reversed(doubts.values()), len(doubts) - self._indexed))):
            if relation := self._relation(doubt.event):
                self._gate.add(doubt, relation, self._validated(doubt.event.arguments))
        self._indexed = len(doubts)
        return self._gate.matches(arguments, validated)

    def verifier(self, doubt: ev.Doubted) -> AnyTool | None:
        """Only the tool that made a call may say what became of it."""
        tool = self._maker(doubt)
        return tool if tool and tool.verifiable else None

    def repeated_task(self, operation: Operation, validated: dict[str, Any]) -> Operation | None:
        """The background call that this one repeats, if the model has not yet been sent that call's outcome."""
        tree_state, identity = self._run.tree.state, self.tool.identity
        for state in (tree_state.root, *tree_state.children.values()):
            for task in state.turn.tasks.values() if state.turn else ():
                if task.tool not in self.tool.names or (state is self._run.state and task.seq >= operation.seq):
                    continue
                if task.id not in self._task_arguments:
                    self._task_arguments[task.id] = self._validated(task.arguments)
                earlier = self._task_arguments[task.id]
                names = validated.keys() if identity is None else identity
                if earlier is not None and all(frozen(earlier.get(n)) == frozen(validated.get(n)) for n in names):
                    return task
        return None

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
