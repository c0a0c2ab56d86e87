"""What became of each operation of a damaged tree. Wherever a lost line may have recorded an effect, it is a doubt."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from outlast import events as ev
from outlast.admin.salvage.readable import ReadableEvents
from outlast.core import ids
from outlast.core.operations import doubts
from outlast.core.operations.operation import WAIT_KINDS, Doubt, Operation
from outlast.core.operations.phases import Closed
from outlast.core.state.shared import SharedState
from outlast.core.steps.endings import Endings
from outlast.core.steps.replay import LOST_STEPS
from outlast.messages import text_of

LOST = "its journal was damaged, and holds no readable result"
_NO_KEY = ". Its idempotency key was lost too, so this one is new"


class SalvagedOutcomes:
    """`journals` holds the root, then its descendants. `start` opens the new journal."""

    def __init__(self, journals: Sequence[ReadableEvents], start: ev.SessionStart) -> None:
        self._root, self._start = journals[0], start
        self._records = {call: doubt.event for call, doubt in self._root.doubts.items()}
        self._resolutions = {call: found for call, found in self._root.resolutions.items() if self._stands(found)}
        self._doubted_tools = {record.tool for record in self._records.values()}
        self.results: dict[str, ev.CallResult] = {}
        """One for each operation."""
        for readable in journals:
            for operation in reversed(readable.operations.values()):  # Steps come before their parent.
                result = self.results[operation.id] = self._result(readable, operation)
                operation.phase = Closed(result)
                if record := self._records.get(operation.id):
                    operation.doubt = Doubt(record, record.seq, self._resolutions.get(operation.id))
        self._hand_over(journals)
        if hiding := [readable for readable in journals if readable.hides_calls]:
            hidden = self._hidden_calls(hiding)
            self._records = {hidden.call: hidden} | self._records
        self.doubts = [record for call, record in self._records.items() if call not in self._resolutions]
        self._unlisted = list(self._unlisted_effects(journals))

    def record(self, call: str) -> tuple[ev.Doubted | None, ev.Resolved | None]:
        """A call's doubt and its resolution, as far as they count."""
        return self._records.get(call), self._resolutions.get(call)

    def events(self) -> Iterator[ev.Event]:
        """The doubts that still matter, with their resolutions, and the effects that the history will not show."""
        yield from self._unlisted
        for call, record in self._records.items():
            if (resolution := self._resolutions.get(call)) is None:
                yield record
            elif resolution.news:
                yield from (record, replace(resolution, follow_up=False))

    def _stands(self, resolution: ev.Resolved) -> bool:
        """A lost line may have been the late result that overturned a verdict of "not happened"."""
        record = self._records.get(resolution.call)
        may_be_late = record is None or record.left_running
        return resolution.happened or not (may_be_late and self._root.last_loss > resolution.seq)

    def _hand_over(self, journals: Sequence[ReadableEvents]) -> None:
        """Only the last call of a chain knows all its steps, so no repeat and no undo may go on from an earlier one."""
        unfinished: set[str] = set()
        for readable in journals:
            unfinished |= readable.operations.keys() - readable.results.keys() - self._root.doubts.keys()
            for call in readable.operations.values():
                earlier, result = call.started and call.started.continues, self.results[call.id]
                known = self._resolutions.get(earlier or "")
                if earlier and earlier in self._records and not (known and known.happened):
                    settled = ev.Resolved(earlier, True, "retry", result.content, result.is_error, news=True)
                    self._resolutions[earlier] = settled
        for id, record in self._records.items():
            hiding = (
                j for j in journals if j.hides_continuations and (j is not self._root or j.last_loss > record.seq)
            )
            if record.kind == "partial" and id not in unfinished and LOST_STEPS not in record.steps and any(hiding):
                self._records[id] = replace(record, steps=(*record.steps, LOST_STEPS))

    def _hidden_calls(self, hiding: Sequence[ReadableEvents]) -> ev.Doubted:
        """The doubt that holds every tool. It lists the steps that ran for a call which is itself lost."""
        cause = f"damage to the journal of {', '.join(each.id for each in hiding[:5])} may hide a call of any tool"
        if tools := sorted({e.tool for each in hiding for id, e in each.starts.items() if id not in each.operations}):
            cause += f", and does hide the arguments of a call of {', '.join(tools[:20])} that had started"
        orphans = (op for each in hiding for op in each.operations.values() if op.kind == "step" and not op.parent)
        steps = tuple(
            ev.FinishedStep(step.name, "step", step.tool, step.arguments, effect=True)
            for step in orphans
            if not (step.started and step.started.read_only) and self.results[step.id].outcome != "not_started"
        )
        id = ids.call_id(self._start.nonce, 0, 0)
        return ev.Doubted(id, self._start.id, doubts.ANY_TOOL, {}, "", cause, steps=steps)

    def _unlisted_effects(self, journals: Sequence[ReadableEvents]) -> Iterator[ev.Event]:
        """Steps, and the calls of sub-agents. Each becomes a settled doubt, so that a repeat of it is noticed."""
        withheld = any(isinstance(event, ev.Withheld) for each in journals for event in each.events)
        for readable in journals:
            delegations = {id for id, start in readable.starts.items() if isinstance(start, ev.ChildPrepared)}
            for call in readable.operations.values():
                unlisted = call.kind == "step" or (call.kind == "call" and readable is not self._root)
                if not unlisted or call.id in delegations or not _stands_done(call):
                    continue
                if call.id in self._resolutions and self._resolutions[call.id].news:
                    continue  # It is carried over anyway.
                found = call.success
                content = found.content if found and not withheld else "(withheld)"
                yield doubts.doubt_about(call, readable.id, readable.owner, "its journal was damaged")
                yield ev.Resolved(call.id, True, "salvage", content)

    def _result(self, readable: ReadableEvents, operation: Operation) -> ev.CallResult:
        id, result, resolution = operation.id, operation.result, self._resolutions.get(operation.id)
        if operation.kind in (*WAIT_KINDS, "token"):  # A wait has no effect.
            return result or doubts.synthetic(operation, "exception-before-results", "not_started")
        if operation.resumable or operation.body.steps:
            return self._resumable(readable, operation)
        if result:
            # A cancelled child's own journal tells what it did.
            unknown = result.outcome == "unknown" and not (result.child and result.child.result == "cancelled")
            failed = result.is_error and not result.outcome
            if (unknown and self._doubt_is_lost(readable, result)) or (failed and self._retried_unseen(operation)):
                self._doubt(readable, operation, maybe_running=True, settled=bool(resolution and resolution.news))
            return replace(result, tool=operation.tool)
        if resolution and resolution.happened:
            return ev.CallResult(id, operation.tool, resolution.content, resolution.is_error, form=resolution.form)
        if id not in readable.starts and readable.last_loss < operation.seq and not readable.hides_calls:
            return doubts.synthetic(operation, "exception-before-results", "not_started")
        self._doubt(readable, operation)
        return doubts.synthetic(operation, "unknown", "unknown", LOST)

    def _resumable(self, readable: ReadableEvents, call: Operation) -> ev.CallResult:
        """An unfinished call becomes partly done. A repeat is then held, and goes on from its steps once freed."""
        result = call.result
        if result and not (result.is_error and self._doubt_is_lost(readable, result)):
            return result
        resolution = self._resolutions.get(call.id)
        body = Endings(call, readable.id, "", SharedState())
        found, left = body.doubt("partial", ""), body.left_behind()
        steps = found.steps
        if (readable.hides_calls and readable.last_loss > call.seq) or not call.started:
            steps, left = (
                (*steps, LOST_STEPS),
                "; ".join(filter(None, (left, "steps whose record is lost may have run"))),
            )
        if result and (not left or (result.outcome != "unknown" and "partly done" not in text_of(result.content))):
            return result  # It ended with nothing left behind.
        if call.reversal and not left:
            return next(event for event in reversed(body.ended_early(None)) if isinstance(event, ev.CallResult))
        if not left and not steps and call.id not in self._records:
            return doubts.synthetic(call, "exception-before-results", "not_started")
        self._doubt(readable, call, settled=bool(resolution and resolution.news))
        cause = f"it is partly done: {left or 'it was waiting'}"
        self._records[call.id] = replace(
            self._records[call.id],
            kind="partial",
            steps=steps,
            void_steps=found.void_steps,
            cause=cause,
            inherited=call.seq < readable.forked_at,
        )
        return result or doubts.synthetic(call, "unknown", "unknown", cause)

    def _doubt_is_lost(self, readable: ReadableEvents, result: ev.CallResult) -> bool:
        """For a result that left a doubt open. Only a resolution that came after it can have settled that doubt."""
        record, resolution = self.record(result.call)
        if record is None or resolution is None:
            return record is None or record.kind == "stuck"
        return not (resolution.news or (readable is self._root and resolution.seq > result.seq))

    def _retried_unseen(self, operation: Operation) -> bool:
        """Whether the doubt about the attempt before this one is lost. A failed retry does not settle it."""
        if not (start := operation.started) or start.key or start.read_only:
            return False
        record = self._records.get(start.call)
        return start.attempt - 1 > (record.attempt if record else 0)

    def _doubt(
        self, readable: ReadableEvents, call: Operation, *, maybe_running: bool = False, settled: bool = False
    ) -> None:
        found = doubts.doubt_about(call, readable.id, readable.owner, LOST)
        earlier = self._records.get(call.id)
        # A lost start may have named the key of an earlier doubt.
        derived = call.nonce and (call.id in readable.starts or call.tool not in self._doubted_tools)
        key = earlier.key if earlier else call.borrowed_key or (call.key if derived else "")
        self._records[call.id] = replace(
            earlier or found,
            key=key or ids.call_key(self._start.nonce, call.id),
            cause=LOST if key else LOST + _NO_KEY,
            attempt=found.attempt,
            policy=found.policy if key else "report",
            # With this set, `verify` cannot free the call by finding nothing, as it would under a wrong key.
            left_running=maybe_running or not key or bool(earlier and earlier.left_running),
        )
        if not settled:
            self._resolutions.pop(call.id, None)


def _stands_done(call: Operation) -> bool:
    undo = call.parent.body.undos.get(call.name) if call.parent else None
    return bool(call.success) and not (call.started and call.started.read_only) and not (undo and undo.success)
