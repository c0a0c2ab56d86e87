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
        self._records: dict[str, ev.Doubted] = {}
        self._resolutions: dict[str, ev.Resolved] = {}
        for event in self._root.events:
            if isinstance(event, ev.Doubted):
                self._records[event.call] = event
                self._resolutions.pop(event.call, None)
            elif isinstance(event, ev.Resolved):
                self._resolutions[event.call] = event
        self._doubted_tools = {record.tool for record in self._records.values()}
        self.results: dict[str, ev.CallResult] = {}
        """One for each operation."""
        for readable in journals:
            for operation in reversed(readable.operations.values()):  # Steps come before their parent.
                result = self.results[operation.id] = self._result(readable, operation)
                operation.phase = Closed(result)
                if record := self._records.get(operation.id):
                    operation.doubt = Doubt(record, record.seq, self._resolutions.get(operation.id))
        if hiding := [readable.id for readable in journals if readable.hides_calls]:
            cause = f"damage to the journal of {', '.join(hiding[:5])} may hide a call of any tool"
            id = ids.call_id(start.nonce, 0, 0)
            self._records[id] = ev.Doubted(id, start.id, doubts.ANY_TOOL, {}, "", cause)
        # Oldest first, since a repeat of a partly done call goes on from the last doubt that it matches.
        places = {id: place for place, id in enumerate(id for each in journals for id in each.operations)}
        self._records = dict(sorted(self._records.items(), key=lambda item: places.get(item[0], -1)))
        self.doubts = [record for call, record in self._records.items() if call not in self._resolutions]

    def events(self) -> Iterator[ev.Event]:
        """The doubts that still matter, with their resolutions."""
        for call, record in self._records.items():
            if (resolution := self._resolutions.get(call)) is None:
                yield record
            elif resolution.news:
                yield from (record, replace(resolution, follow_up=False))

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
        body = Endings(call, readable.id, "", SharedState())
        steps, left = body.doubt("partial", "").steps, body.left_behind()
        if (readable.hides_calls and readable.last_loss > call.seq) or not call.started:
            steps, left = (
                (*steps, LOST_STEPS),
                "; ".join(filter(None, (left, "steps whose record is lost may have run"))),
            )
        if result and (not left or (result.outcome != "unknown" and "partly done" not in text_of(result.content))):
            return result  # It ended with nothing left behind.
        if not left and not steps and call.id not in self._records:
            return doubts.synthetic(call, "exception-before-results", "not_started")
        self._doubt(readable, call)
        cause = f"it is partly done: {left or 'it was waiting'}"
        self._records[call.id] = replace(self._records[call.id], kind="partial", steps=steps, cause=cause)
        return result or doubts.synthetic(call, "unknown", "unknown", cause)

    def _doubt_is_lost(self, readable: ReadableEvents, result: ev.CallResult) -> bool:
        """For a result that left a doubt open. Only a resolution that came after it can have settled that doubt."""
        if (resolution := self._resolutions.get(result.call)) is None:
            record = self._records.get(result.call)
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
        found = doubts.doubt_about(call, readable.id, "", LOST)
        earlier = self._records.get(call.id)
        # A lost start may have named the key of an earlier doubt.
        derived = call.nonce and (call.id in readable.starts or call.tool not in self._doubted_tools)
        key = earlier.key if earlier else call.borrowed_key or (call.key if derived else "")
        self._records[call.id] = replace(
            earlier or replace(found, owner=readable.owner),
            key=key or ids.call_key(self._start.nonce, call.id),
            cause=LOST if key else LOST + _NO_KEY,
            attempt=found.attempt,
            policy=found.policy if key else "report",
            # With this set, `verify` cannot free the call by finding nothing, as it would under a wrong key.
            left_running=maybe_running or not key or bool(earlier and earlier.left_running),
        )
        if not settled:
            self._resolutions.pop(call.id, None)
