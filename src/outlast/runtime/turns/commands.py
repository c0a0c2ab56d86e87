"""What a caller asks of a root session, as its writer or from outside."""

import asyncio
from typing import Any

from outlast import events as ev
from outlast.core.state import Receipt, State
from outlast.core.text import digest
from outlast.core.values import Result
from outlast.errors import NotPending, OutlastError, RequestConflict, SessionEnded, UsageError
from outlast.journal import codec
from outlast.messages import Content
from outlast.runtime.scope import Scope
from outlast.runtime.sessions.closing import answer_of
from outlast.runtime.sessions.locking import deliver_mail, sealed
from outlast.runtime.sessions.tree import Tree, View
from outlast.runtime.turns import loop


def check_open(state: State) -> None:
    if state.end:
        how = f"was moved to {state.end.detail}" if state.end.reason == "moved" else "has ended"
        raise SessionEnded(f"Session {state.id} {how}, and takes nothing more.")


def seen_before(state: State, request_id: str | None, content: Content) -> bool:
    if request_id not in state.requests:
        return False
    if state.requests[request_id][0] != digest(content):
        raise _conflict(request_id)
    return True


def _conflict(request_id: str | None) -> RequestConflict:
    return RequestConflict(f"The request id {request_id!r} was already used with another prompt.")


async def run(scope: Scope, prompt: Content, request_id: str | None) -> Result[Any]:
    state = scope.state
    if request_id is not None and seen_before(state, request_id, prompt):
        if not state.requests[request_id][1]:  # Sent, and still queued.
            await resume(scope)
        receipt = state.requests[request_id][1]
        return await (result(scope, receipt) if receipt and receipt.end else resume(scope))
    check_open(state)
    if state.turn and request_id is None and state.turn.prompt == digest(prompt):
        return await resume(scope)
    if not state.turn and not state.rest and state.last and request_id is None and state.last.prompt == digest(prompt):
        # The turn ended, but its process died before it could return.
        return await resume(scope)
    async with scope.tree.watching_mail():
        if not state.turn or await loop.supersede(scope):
            await loop.start_turn(scope, prompt, request_id)
    return await result(scope)


async def resume(scope: Scope) -> Result[Any]:
    tree, state = scope.tree, scope.state
    if state.end and state.end.reason == "moved":
        check_open(state)
    if state.end:
        return await result(scope)
    async with tree.watching_mail():
        # Lists go by the last marker, so one that a failed writer left too hopeful must be replaced.
        if state.turn and (tree.family.runnable(state) or not state.rest or state.rest.runnable):
            await loop.resume_turn(scope)
        elif not state.turn and state.queue:
            await loop.start_turn(scope, None)
        elif not state.rest:
            tree.leave(scope.journal, "idle")
    return await result(scope)


async def result(scope: Scope, receipt: Receipt | None = None) -> Result[Any]:
    state, family = scope.state, scope.tree.family
    receipt = receipt or (state.last.receipt if state.last else Receipt(end=ev.TurnEnd("stopped", "no_turn")))
    if receipt.end is None:
        waiting = family.waiting(state)
        return Result(
            "waiting" if waiting else "suspended", None, state.id, None, family.pending(), family.usage(state)
        )
    output = None
    if receipt.end.status == "completed":
        text = await answer_of(scope.journal, receipt)
        try:
            output = scope.agent.parse_output(text)
        except ValueError as error:
            raise OutlastError(f"The recorded answer does not fit the agent's output type: {error}") from error
    return Result(receipt.end.status, output, state.id, receipt.end.reason, usage=receipt.usage)


async def queue(tree: Tree, content: Content, request_id: str | None) -> None:
    """A session's first message needs no inbox, since its sender holds the session to make it."""
    if not seen_before(tree.root.state, request_id, content):
        check_open(tree.root.state)
        async with tree.errand(tree.root, "taking a message"):
            tree.admit(ev.MessageQueued(content, request_id))


async def send(view: View, content: Content, request_id: str | None) -> None:
    root = view.root
    if seen_before(root.state, request_id, content):
        return
    check_open(root.state)
    mail, item = sealed(ev.MessageQueued(content, request_id))
    rival = await root.store.post(root.id, item, None if request_id is None else f"request {digest(request_id)}")
    if rival and digest(getattr(codec.decode_mail(rival, root.id), "content", None)) != digest(content):
        raise _conflict(request_id)
    await deliver_mail(root)
    await root.refresh()
    if not seen_before(root.state, request_id, content) and root.state.end and mail.item not in root.state.items:
        check_open(root.state)


async def decide(view: View, pending_id: str, answer: ev.Decided | ev.Resolved) -> None:
    """Record an answer, whose `call` is yet to be filled in, or raise `NotPending`."""
    root = view.root
    for _ in range(100):
        check_open(root.state)
        summary = await root.store.summary(root.id)
        live = summary is not None and summary.state == "running"
        await view.load()
        call, doubt = view.family.question(pending_id, live)
        if isinstance(answer, ev.Decided):
            if call is None:
                raise UsageError(f"{pending_id} is an unknown outcome, not an approval: resolve it instead.")
            mail, item = sealed(ev.Decided(call, answer.approved, answer.reason))
        elif doubt is None:
            raise UsageError(f"{pending_id} is an approval, not an unknown outcome: approve or deny it instead.")
        else:
            mail, item = sealed(
                ev.Resolved(doubt.call, answer.happened, "person", answer.content, attempt=doubt.attempt)
            )
        # All answers that touch one doubt share a claim, so each is judged after the one before has landed.
        rival = await root.store.post(root.id, item, f"answer {doubt.call if doubt else call}")
        await deliver_mail(root)
        if rival is None:
            await view.load()
            unrecorded = doubt is not None and any(d.call == doubt.call for d in view.family.interrupted())
            if view.family.admit(mail) or unrecorded:
                return
            await root.refresh()  # A child, read after the root, may already have acted on this very answer.
            if mail.item in root.state.items:
                return
            break
        await asyncio.sleep(0.03)
    raise NotPending(f"{pending_id!r} was decided by someone else first, or withdrawn.")
