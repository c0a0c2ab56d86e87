"""What a person can answer, and which answer each pending id takes."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from outlast import events as ev
from outlast.core.operations.doubts import call_text, doubt_id, signature
from outlast.core.operations.operation import Operation
from outlast.core.operations.reversal import has_undo
from outlast.core.state.session import State
from outlast.core.tree.state import TreeState
from outlast.core.values import Pending
from outlast.errors import NotPending
from outlast.messages import ToolCall

FOR_A_PERSON = ("approval", "repeat", "effect", "question", "doubt")
"""The kinds of wait that a person can end."""
_HELD = "A new call is held because it may repeat this one. Resolve this one, or approve or deny the new call."
_ADVICE = ' A tool is asked about less if it has an `identity`, or `if_interrupted="retry"`.'
_REPEAT = (
    "This call may repeat an action that has already been done, or begun. Approve it only if it is a separate one."
)
_Among = Callable[[State], Iterable[Operation]]
"""Which of a session's open operations to look at."""


class PendingItem(NamedTuple):
    pending: Pending
    operation: Operation | None = None
    """The operation that an approval, a denial or an answer would free."""
    wait: ev.CallWaiting | None = None
    doubt: ev.Doubted | None = None
    """The doubt that a resolution would settle."""
    for_program: bool = False
    """Whether a program, and not a model, would get that resolution's output. `find` sets it."""


def holding_up(tree: TreeState, only: str | None = None) -> Iterator[PendingItem]:
    """What the open turn waits for, or just what the operation with the id `only` does."""
    for state, operation, wait in _waits(tree, _all if only is None else partial(_on_path, tree.path_to(only))):
        if wait.kind != "doubt":
            yield PendingItem(_request(state, operation, wait), operation, wait)
            continue
        doubt = tree.root.shared.doubts[wait.doubt or ""].event
        if wait.doubt == operation.id:
            yield PendingItem(unknown(doubt, schema=wait.schema), doubt=doubt)
        else:
            held = ToolCall(operation.id, operation.tool, operation.arguments)
            hold = unknown(doubt, held, wait.schema)
            if operation.review.edit:  # A slow answer to a hold from before the edit must not free this one.
                hold = replace(hold, id=f"{hold.id}.{operation.review.edit.seq}")
            yield PendingItem(hold, operation, wait, doubt)


def _all(state: State) -> Iterable[Operation]:
    return state.open.values()


def _on_path(path: dict[str, Operation], state: State) -> Iterable[Operation]:
    return filter(None, [path.get(state.id)])


def awake_waits(tree: TreeState) -> Iterator[tuple[State, Operation, ev.CallWaiting]]:
    return _waits(tree, lambda state: tree.awake(state, state.open))


def _waits(tree: TreeState, among: _Among) -> Iterator[tuple[State, Operation, ev.CallWaiting]]:
    """Those that a person can end."""
    undoing = tree.reversals()
    for state, operation in _asking(tree, tree.root, among):
        if (wait := operation.wait) and wait.kind in FOR_A_PERSON and wait.doubt not in undoing:
            yield state, operation, wait


def _asking(tree: TreeState, state: State, among: _Among, stopping: bool = False) -> Iterator[tuple[State, Operation]]:
    """The blocked operations. In a turn that is stopping, only those that an undo waits for still need an answer."""
    stopping = stopping or bool(state.turn and state.turn.stopping)
    for operation in among(state):
        above = operation.parent or operation
        if delivered := tree.delivery(operation):
            yield from _asking(tree, delivered[0], among, stopping or operation.cancelled)
        elif above.cancelled or not tree.blocked(state, operation):
            continue
        elif operation.parent and above.wait and above.wait.on and operation.id not in above.wait.on:
            continue  # The body no longer reaches this step, so an answer would free nothing.
        elif not stopping or (above.wait and above.wait.kind == "undo" and operation.id in above.wait.on):
            yield state, operation


def undecided(tree: TreeState) -> list[PendingItem]:
    """What the turn waits for, and then the unknown outcomes that hold nothing up."""
    questions = list(holding_up(tree))
    covered = {question.doubt.call for question in questions if question.doubt}
    return questions + [PendingItem(unknown(d), doubt=d) for d in tree.doubts() if d.call not in covered]


def count(tree: TreeState) -> int:
    """How many `undecided` would give, without the cost of describing each."""
    behind = [wait.doubt if wait.kind == "doubt" else None for _, _, wait in awake_waits(tree)]
    unknowns = {doubt.call for doubt in tree.doubts()}
    return tree.resting_requests(tree.root) + len(behind) + len(unknowns.difference(behind))


def request(tree: TreeState, operation_id: str) -> PendingItem | None:
    """What this operation asks of a person, if the answer would let the turn move and would touch no doubt.

    The tree need hold only the sub-agents above the operation.
    """
    for item in holding_up(tree, operation_id):
        parent = item.operation and item.operation.parent
        if not item.doubt and (not parent or (parent.wait and operation_id in parent.wait.on)):
            return item
    return None


def branches(tree: TreeState) -> dict[str, list[str]]:
    """For each operation of a sub-agent that is awake and waits for a person: the sub-agents from the root down."""
    below = (each for state, each, _ in awake_waits(tree) if state is not tree.root)
    return {each.id: [*tree.path_to(each.id)][-2::-1] for each in below}


def operation_named(pending_id: str) -> str:
    """Most pending ids name the operation that waits."""
    return str(pending_id).rpartition("-")[2].partition(".")[0]


def find(tree: TreeState, pending_id: str) -> PendingItem:
    unknowns = (PendingItem(unknown(doubt), doubt=doubt) for doubt in tree.doubts())
    for question in chain(holding_up(tree, operation_named(pending_id)), holding_up(tree), unknowns):
        if question.pending.id == pending_id:
            is_step = (question.doubt and question.doubt.kind == "step") or (
                question.operation and question.operation.parent
            )
            return question._replace(for_program=bool(is_step or tree.root.guarded))
    now = ", ".join(question.pending.id for question in undecided(tree)[:10]) or "nothing"
    raise NotPending(
        f"{pending_id!r} is not pending in session {tree.root.id}: it is unknown, already decided or withdrawn. "
        f"Pending now: {now}."
    )


def _request(state: State, operation: Operation, wait: ev.CallWaiting) -> Pending:
    id, arguments = wait.question or operation.id, operation.arguments
    if wait.kind == "question" and (parent := operation.parent):
        text, schema = arguments["question"], arguments["schema"]
        return Pending(
            id, "question", parent.tool, parent.arguments, state.id, message=text, schema=schema, expires_at=wait.until
        )
    if wait.kind == "effect":
        return Pending(id, "repeat", operation.tool, arguments, state.id, message=_REPEAT)
    shown = arguments if wait.arguments is None else wait.arguments
    message = wait.detail or "This call needs approval."
    return Pending(
        id,
        "approval",
        operation.tool,
        shown,
        state.id,
        message=message,
        schema=wait.schema,
        expires_at=wait.until,
        approvers=wait.approvers,
        approved_by=operation.review.approved_by if wait.kind == "approval" else (),
        over_cap=bool(wait.over_caps),
    )


def unknown(doubt: ev.Doubted, held: ToolCall | None = None, schema: dict[str, Any] | None = None) -> Pending:
    id, advice = doubt_id(doubt), _ADVICE if doubt.identity is None else ""
    return Pending(
        id=f"{id}-{held.id}" if held else id,
        kind="unknown_outcome",
        tool=doubt.tool,
        arguments=doubt.arguments,
        session_id=doubt.session_id,
        held=held,
        message=f"{_describe(doubt)} {_HELD}{advice}" if held else _describe(doubt),
        idempotency_key=doubt.key or None,
        still_running=doubt.left_running,
        undoable=has_undo(doubt),
        retryable=doubt.kind in ("undo", "stuck") and not held,
        schema=schema or doubt.schema,
    )


def _describe(doubt: ev.Doubted) -> str:
    call = call_text(doubt.tool, doubt.arguments)
    match doubt.kind:
        case "conflict":
            return f"The call {call} needs checking: {doubt.cause}. Resolve this once you have looked into it."
        case "stuck":
            return f"The call {call} cannot go on: {doubt.cause}. Approve to try it again, or deny to give it up."
        case "undo":
            return f"The undo of {call} did not finish: {doubt.cause}. Approve to run it again, or deny to abandon it."
        case "partial":
            return f"The call {call} ended early, and {doubt.cause}."
    running = " It may still be running." if doubt.left_running else ""
    return f"The call {signature(doubt)} may have taken effect: {doubt.cause}.{running}"
