"""A hold as a LangGraph interrupt.

`interrupt()` matches answers to questions by their order within a node. The guard's questions change from one run of a
node to the next, so an old "yes" would then approve a new question. Here an answer goes only to the question that the
checkpoint shows as asked.
"""

from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple
from langgraph.errors import GraphInterrupt
from langgraph.types import Interrupt

from outlast.core.values import Happened, Pending
from outlast.errors import UsageError
from outlast.guard.host import Host
from outlast.integrations.history import CallRef
from outlast.integrations.langchain import internals
from outlast.integrations.shared import fingerprint, pass_on, question, read_answer

_BY_ID = "This step has had that answer before. To give it again, use Command(resume={interrupt.id: answer})."


class NodePause:
    """The pause of one tool call, in one run of its node."""

    def __init__(self, config: RunnableConfig, scope: str, call: CallRef) -> None:
        self._settings, self._scope, self._call = config.get("configurable", {}), scope, call
        self.checkpointer: BaseCheckpointSaver[Any] | None = self._settings.get(internals.CHECKPOINTER) or None
        self._scratchpad: Any = self._settings.get(internals.SCRATCHPAD)
        self._by_id = self._settings.get(internals.RESUME_MAP) or {}
        self._bare = self._scratchpad and self._scratchpad.get_null_resume(False)
        self._problem: str | None = None

    @property
    def checkpoint(self) -> RunnableConfig | None:
        """Where the question is kept. None if the run was given no answer, so that there is no need to look."""
        if not self.checkpointer or (self._bare is None and not self._by_id):
            return None
        namespace = self._settings["checkpoint_ns"].rpartition("|")[0]
        id = self._settings[internals.CHECKPOINT_MAP][namespace]
        return {"configurable": self._settings | {"checkpoint_ns": namespace, "checkpoint_id": id}}

    async def pass_on_answer(self, host: Host, checkpoint: CheckpointTuple | None) -> None:
        if not (asked := self._asked(checkpoint)):
            return
        if asked.id in self._by_id:
            given = self._by_id[asked.id]
        elif self._by_id or self._scratchpad.get_null_resume(True) is None:
            return
        elif asked.value.get("earlier_answer") == _meaning(self._bare):
            self._problem = _BY_ID  # LangGraph keeps a bare answer, and offers it again on every later resume.
            return
        else:
            given = self._bare
        try:
            await pass_on(host, self._scope, asked.value["id"], *read_answer(given))
        except UsageError as error:
            self._problem = str(error)

    def _asked(self, checkpoint: CheckpointTuple | None) -> Interrupt | None:
        for task, channel, written in (checkpoint.pending_writes if checkpoint else None) or ():
            if channel == internals.INTERRUPT and task == self._settings[internals.TASK_ID]:
                for interrupt in written:
                    match interrupt.value:
                        case {"outlast": _, "held": {"id": self._call.id}}:
                            return Interrupt(interrupt.value, interrupt.id)
        return None

    def interrupt(self, pending: Pending) -> GraphInterrupt:
        value = question(pending, self._call)
        if self._bare is not None:
            value["earlier_answer"] = _meaning(self._bare)
        if self._problem:
            value["problem"] = self._problem
        id = fingerprint(f"{pending.session_id} {pending.id} {self._call.id}")
        return GraphInterrupt((Interrupt(value, id),))


def _meaning(given: Any) -> str:
    """A checkpointer gives an answer back in another form, such as a list for a tuple. Its decision stays."""
    try:
        answer, _ = read_answer(given)
    except UsageError:
        return fingerprint(repr(given))
    return fingerprint(type(answer).__name__ if isinstance(answer, Happened) else repr(answer))
