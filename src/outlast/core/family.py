"""A root with its running children: who waits for whom, what a person can decide, and what mail still counts."""

from collections.abc import Iterator

from msgspec.structs import replace

from outlast import events as ev
from outlast.core.gate import CRASH, doubt_about, signature, undoubted
from outlast.core.state import CallState, Receipt, State
from outlast.core.values import Pending
from outlast.errors import NotPending
from outlast.messages import NO_USAGE, ToolCall, Usage

_HELD = (
    "A new call is held because it may repeat this one. Resolve this one, or approve or deny the new call. "
    'A tool is asked about less if it has an `identity`, or `if_interrupted="retry"`.'
)


class Family:
    def __init__(self, root: State) -> None:
        self.root = root
        self.children: dict[str, State] = {}
        """Each readable child that an open call delegates to, at any depth."""

    def delivery(self, call: CallState) -> tuple[State, Receipt] | None:
        """The child, and its turn for this call, once the message has reached it."""
        child = self.children.get(call.child.agent_id) if call.child else None
        receipt = child.requests.get(call.key, ("", None))[1] if child else None
        return (child, receipt) if child and receipt else None

    def open_calls(self, state: State | None = None) -> Iterator[tuple[State, CallState]]:
        state = state or self.root
        for call in state.turn.open.values() if state.turn else ():
            yield state, call
            if delivered := self.delivery(call):
                yield from self.open_calls(delivered[0])

    def is_open(self, call_id: str) -> bool:
        return any(call.call.id == call_id for _, call in self.open_calls())

    def blocked(self, call: CallState) -> bool:
        """Whether only a person can move this call on."""
        if delivered := self.delivery(call):
            return delivered[0].rest is not None and self.waiting(delivered[0])
        if call.waiting is None:
            return False
        if call.waiting.doubt != call.call.id and call.call.id in self.root.decisions:
            return False
        if call.waiting.doubt is None:
            return True
        # A reader may see a child that is ahead of the root that it read.
        doubt = self.root.doubts.get(call.waiting.doubt)
        return doubt is not None and not doubt.resolution

    def waiting(self, state: State) -> bool:
        turn = state.turn
        return bool(turn and turn.open and not turn.stopping and all(map(self.blocked, turn.open.values())))

    def runnable(self, state: State) -> bool:
        return not state.end and (not self.waiting(state) if state.turn else bool(state.queue))

    def usage(self, state: State) -> Usage:
        """Of the open turn so far, with the children that it has not heard back from."""
        deliveries = (self.delivery(call) for _, call in self.open_calls(state))
        own = state.turn.receipt.usage if state.turn else NO_USAGE
        return sum((delivered[1].usage for delivered in deliveries if delivered), own)

    def pending(self) -> list[Pending]:
        """What the open turn waits for."""
        return [pending for pending, _ in self._questions()]

    def undecided(self, live: bool = True) -> list[Pending]:
        """That, and the unknown outcomes that hold nothing up. With no `live` writer, started calls are among them."""
        questions = list(self._questions())
        covered = {call.waiting.doubt for _, call in questions if call.waiting}
        rest = [doubt for doubt in self.doubts(live) if doubt.call not in covered]
        return [pending for pending, _ in questions] + [_unknown(doubt) for doubt in rest]

    def doubts(self, live: bool) -> list[ev.Doubted]:
        unresolved = {call: doubt.record for call, doubt in self.root.doubts.items() if not doubt.resolution}
        return list((unresolved if live else unresolved | {d.call: d for d in self.interrupted()}).values())

    def interrupted(self) -> Iterator[ev.Doubted]:
        """The doubts that a dead writer left unrecorded."""
        return (doubt_about(call, state.id, CRASH) for state, call in self.open_calls() if undoubted(call, self.root))

    def _questions(self) -> Iterator[tuple[Pending, CallState]]:
        if not self.root.turn or self.root.turn.stopping:
            return
        for state, call in self.open_calls():
            if not call.waiting or not self.blocked(call):
                continue
            asked = call.call
            if call.waiting.doubt is None:
                message = call.waiting.detail or "This call needs approval."
                yield Pending(asked.id, "approval", asked.name, asked.arguments, state.id, message=message), call
            else:
                held = None if call.waiting.doubt == asked.id else ToolCall(asked.id, asked.name, asked.arguments)
                yield _unknown(self.root.doubts[call.waiting.doubt].record, held), call

    def question(self, pending_id: str, live: bool) -> tuple[str | None, ev.Doubted | None]:
        """What a pending id lets a person approve or deny, and what it lets them resolve."""
        for pending, call in self._questions():
            if pending.id == pending_id and call.waiting:
                doubt = self.root.doubts[call.waiting.doubt].record if call.waiting.doubt else None
                return (None if call.attempt else call.call.id), doubt
        for doubt in self.doubts(live):
            if _doubt_id(doubt) == pending_id:
                return None, doubt
        now = ", ".join(pending.id for pending in self.undecided(live)[:10]) or "nothing"
        raise NotPending(
            f"{pending_id!r} is not pending in session {self.root.id}: it is unknown, already decided or withdrawn. "
            f"Pending now: {now}."
        )

    def admit(self, mail: ev.Posted) -> ev.Posted | None:
        """The event to record for this mail, or None if its moment has passed."""
        root = self.root
        if root.end or mail.item in root.items:
            return None
        if isinstance(mail, ev.MessageQueued):
            return None if mail.request_id in root.requests else mail
        if isinstance(mail, ev.TurnStopping | ev.SuspendRequested):
            return mail if root.turn and root.turn.seq == mail.turn and not root.turn.stopping else None
        if isinstance(mail, ev.Decided):
            asked = any(call.call.id == mail.call and not call.attempt for _, call in self._questions())
            return mail if asked else None
        doubt = root.doubts.get(mail.call)
        if not doubt or doubt.resolution or mail.attempt not in (None, doubt.record.attempt):
            return None
        return replace(mail, news=not self.is_open(mail.call))


def _doubt_id(doubt: ev.Doubted) -> str:
    # Each attempt is a new question, so that a slow answer to the last one cannot free this one.
    return doubt.call if doubt.attempt == 1 else f"{doubt.call}.{doubt.attempt}"


def _unknown(record: ev.Doubted, held: ToolCall | None = None) -> Pending:
    message = f"The call {signature(record)} may have taken effect: {record.cause}."
    return Pending(
        id=f"{_doubt_id(record)}-{held.id}" if held else _doubt_id(record),
        kind="unknown_outcome",
        tool=record.tool,
        arguments=record.arguments,
        session_id=record.session_id,
        held=held,
        message=f"{message} {_HELD}" if held else message,
        idempotency_key=record.key or None,
    )
