"""The fold of one turn: its calls, its replies, and what it has used."""

from msgspec import Struct, field

from outlast import events as ev
from outlast.core.operations.operation import Operation
from outlast.core.operations.phases import Inconsistent
from outlast.messages import NO_USAGE, Call, Usage


class TurnRecord(Struct):
    """What is kept of a turn after it has ended."""

    usage: Usage = NO_USAGE
    answer: int = 0
    """The `seq` of its last reply."""
    end: ev.TurnEnd | None = None

    @classmethod
    def refused(cls, event: ev.InputRefused) -> "TurnRecord":
        """Stands for the turn that a refused input never got."""
        return cls(end=ev.TurnEnd("stopped", f"refused ({event.reason})"))


class Turn(Struct, eq=False):
    seq: int
    prompt: str
    """A digest."""
    talks: bool | None = None
    record: TurnRecord = field(default_factory=TurnRecord)
    inputs: list[int] = []
    request_ids: set[str] = set()
    """Those of its inputs."""
    steps: int = 0
    seconds: float = 0.0
    """How long its earlier runs took."""
    batch: list[Operation] = []
    """The calls of the last reply, until the model can be sent a result or a receipt for each."""
    open: dict[str, Operation] = {}
    """The model's calls that have no result."""
    unanswered: dict[str, Operation] = {}
    """Those of them that have no receipt either. The model cannot be asked while there are any."""
    tasks: dict[str, Operation] = {}
    """The calls that got a receipt, until the model has been told of their outcome."""
    finished_tasks: list[Operation] = []
    reply: ev.Replied | None = None
    """The last reply, if it had no calls and nothing has been said since."""
    last_reply: ev.Replied | None = None
    unreported: list[tuple[Call, ev.ReconciliationReason]] = []
    """The calls with a synthetic result that no reconciliation event has listed yet."""
    failed_rounds: int = 0
    warned: bool = False
    stalls: int = 0
    """Malformed or paused replies in a row."""
    invalid_answers: int = 0
    stopping: ev.TurnStopping | None = None
    instructions: str | None = None
    """What the agent's function gave for this turn."""
    enabled: dict[str, bool] = {}

    def require_answers(self) -> None:
        if self.unanswered:
            raise Inconsistent("a call is still open")

    def replied(self, event: ev.Replied, nonce: str) -> None:
        self.require_answers()
        self.last_reply = event
        self.steps += 1
        self.record.usage += event.usage
        self.record.answer = event.seq
        for part in event.parts:
            if isinstance(part, Call):
                operation = self.open[part.id] = self.unanswered[part.id] = Operation(
                    part, nonce, event.seq, event.as_of, None, event.ts
                )
                self.batch.append(operation)
        self.reply = None if self.batch else event
        self.stalls = self.stalls + 1 if not self.batch and event.stop in ("tool_use", "pause") else 0

    def noticed(self, event: ev.Notice) -> None:
        if event.topic == "failures":
            self.warned = True
        elif event.topic == "output":
            self.invalid_answers += 1
        elif event.topic == "tasks":
            while self.finished_tasks:
                del self.tasks[self.finished_tasks.pop().id]

    def reconciled(self, event: ev.ReconciliationEvent) -> None:
        self.unreported = [entry for entry in self.unreported if entry[1] != event.reason]
        if event.is_malformed:
            self.reply = None

    def sent_to_background(self, event: ev.CallReceipt) -> None:
        if (operation := self.unanswered.pop(event.call, None)) is None:
            raise Inconsistent(f"call {event.call} cannot get a receipt")
        operation.apply(event)
        self.tasks[event.call] = operation

    def closed(self, call: Call, event: ev.CallResult) -> None:
        operation = self.open.pop(call.id)
        if event.reason:
            self.unreported.append((call, event.reason))
        if event.child:
            self.record.usage += event.child.usage
        if not self.unanswered.pop(call.id, None):
            self.finished_tasks.append(operation)

    def take_answered(self) -> list[Operation]:
        """The last reply's calls, once each of them is answered. They join the history together and in order."""
        if self.unanswered or not self.batch:
            return []
        batch, self.batch, self.warned = self.batch, [], False
        worked = any(call.receipt or (call.result and not call.result.is_error) for call in batch)
        self.failed_rounds = 0 if worked else self.failed_rounds + 1
        return batch
