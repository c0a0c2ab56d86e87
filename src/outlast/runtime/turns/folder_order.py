"""The calls of one reply that use the same folder run in order, unless both only read."""

from collections.abc import Callable, Mapping

from outlast.core.operations.operation import Operation
from outlast.toolsets.tool import AnyTool


class FolderOrder:
    def __init__(self, tool_named: Callable[[str], AnyTool | None]) -> None:
        self._tool_named = tool_named
        self._earlier: dict[tuple[str, bool], str | None] = {}
        """For a call's id: the nearest call before it in its folder, or with True, the nearest that writes."""

    def predecessor(self, call: Operation, read_only: bool, open_calls: Mapping[str, Operation]) -> str | None:
        """The nearest open call that this one must follow."""
        if (call.id, read_only) not in self._earlier:
            self._link(open_calls)
        passed = [call.id]
        while (found := self._earlier.get((passed[-1], read_only))) and found not in open_calls:
            passed.append(found)
        self._earlier |= {(id, read_only): found for id in passed}  # So that no search passes these again.
        return found

    def _link(self, open_calls: Mapping[str, Operation]) -> None:
        last: dict[tuple[int, str, bool], str] = {}
        self._earlier = {}
        for call in open_calls.values():
            if (tool := self._tool_named(call.tool)) and tool.folder:
                for only_writers in (False, True):
                    self._earlier[call.id, only_writers] = last.get(chain := (call.seq, tool.folder, only_writers))
                    if not (only_writers and tool.read_only):
                        last[chain] = call.id
