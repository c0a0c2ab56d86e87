"""Reaching a session from outside: messages, signals and answers go through its inbox, whoever its writer is."""

import asyncio
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from outlast import events as ev
from outlast.core import tokens
from outlast.core.state.inputs import ANY_TEXT, fingerprint
from outlast.core.state.session import State
from outlast.core.text import clip, digest
from outlast.core.tree import mail, pending
from outlast.core.tree.pending import PendingItem
from outlast.core.tree.state import TreeState
from outlast.errors import NotPending, RequestConflict, UsageError
from outlast.journal import Store, codec
from outlast.messages import Content
from outlast.runtime import clock
from outlast.runtime.sessions.journal import Journal
from outlast.runtime.sessions.locking import check_open, deliver_mail
from outlast.runtime.sessions.moved_mail import check_in_time
from outlast.runtime.sessions.tree import TreeReader, TreeWriter

_ANSWER_TRIES = 100
Input = ev.MessageQueued | ev.InputRefused
Verdict = ev.Decided | ev.Resolved | ev.Answered | ev.UndoRequested


def sealed(item: ev.Posted) -> ev.Posted:
    """The item with an id of its own, and the time of sending."""
    return codec.scrubbed(replace(item, item=clock.token(), posted=clock.now()))


async def post(store: Store, root_id: str, item: ev.Posted, claim: str | None = None) -> ev.Posted | None:
    """Store an item durably. If one with the same claim is still in the inbox, store nothing and return that one."""
    line = codec.encode_mail(item if item.item else sealed(item))
    rival = await store.post(root_id, line, claim)
    await check_in_time(store, root_id, rival or line)
    return None if rival is None else codec.decode_mail(rival, root_id)


# Messages and signals


def seen_before(state: State, request_id: str | None, content: Content) -> bool:
    if request_id is None or request_id not in state.inputs.requests:
        return False
    if state.inputs.requests[request_id].fingerprint not in (ANY_TEXT, digest(content)):
        raise _conflict(request_id, "prompt")
    return True


def _conflict(request_id: str | None, what: str) -> RequestConflict:
    return RequestConflict(f"The request id {request_id!r} was already used with another {what}.")


async def queue(tree: TreeWriter, item: Input) -> None:
    """Add a message as the writer. A session's first message takes this way, since its sender makes the session."""
    if not _is_recorded(tree.root.state, item):
        check_open(tree.root.state)
        async with tree.editing(tree.root, "taking a message"):
            tree.admit(item)


def _fingerprint(item: ev.Posted) -> str:
    if isinstance(item, ev.Signalled):
        return digest(item.name, item.value)
    return fingerprint(item.content, item.hook) if isinstance(item, ev.MessageQueued) else ANY_TEXT


def _check_same(item: Input | ev.Signalled, known: str) -> None:
    if known != (own := _fingerprint(item)) and ANY_TEXT not in (known, own):
        raise _conflict(item.request_id, "signal" if isinstance(item, ev.Signalled) else "prompt")


def _is_recorded(state: State, item: Input | ev.Signalled) -> bool:
    if item.request_id is None:
        return False
    if isinstance(item, ev.Signalled):
        known = state.shared.signal_requests.get(item.request_id)
    else:
        known = seen.fingerprint if (seen := state.inputs.requests.get(item.request_id)) else None
    if known is not None:
        _check_same(item, known)
    return known is not None


async def send(root: Journal, item: Input | ev.Signalled) -> None:
    """Deliver a message or a signal once for each request id."""
    what, request_id = ("signal" if isinstance(item, ev.Signalled) else "request"), item.request_id
    if root.state.guarded:
        raise UsageError(f"Session {root.id} is a guard's scope. It has no turns, so nothing would read this.")
    if _is_recorded(root.state, item):
        return
    check_open(root.state)
    posted = sealed(item)
    claim = None if request_id is None else f"{what} {digest(request_id)}"
    if rival := await post(root.store, root.id, posted, claim):
        _check_same(item, _fingerprint(rival))
    await deliver_mail(root)
    await root.refresh()
    if not _is_recorded(root.state, item) and root.state.has_ended and posted.item not in root.state.items:
        check_open(root.state)


# Answers


def claim_of(answer: Verdict | ev.Expired, doubt: ev.Doubted | None = None) -> str:
    """All answers that touch one doubt or one question share a claim, so each is judged after the one before it."""
    if isinstance(answer, ev.Answered | ev.Expired) and tokens.root_of(answer.question):
        return f"answer {digest(answer.question)}"
    return f"answer {doubt.call if doubt else answer.call}"


async def answer(view: TreeReader, pending_id: str, reply: Callable[[PendingItem], Verdict]) -> None:
    """Record the answer that `reply` makes for a pending question, or raise `NotPending`."""
    root = view.root
    for _ in range(_ANSWER_TRIES):
        check_open(root.state)
        question = pending.find(await _tree_for(view, pending_id), pending_id)
        if (expiry := question.pending.expires_at) and expiry < clock.now():
            raise NotPending(f"{pending_id!r} expired at {expiry:%Y-%m-%d %H:%M:%S %Z}.")
        made = reply(question)
        item = sealed(made)
        rival = await post(root.store, root.id, item, claim_of(made, question.doubt))
        await deliver_mail(root)
        if rival is None:
            if await _counts(view, item, question.doubt):
                return
            break
        await asyncio.sleep(0.03)
    raise NotPending(f"{pending_id!r} was decided by someone else first, or withdrawn.")


async def _tree_for(view: TreeReader, pending_id: str) -> TreeState:
    """As much of the tree as it takes to judge an answer to this id."""
    await view.root.refresh()
    [found] = await view.load_requests(pending.operation_named(pending_id))
    if not (found and found.pending.id == pending_id):
        await view.load()
    return view.state


async def request_undo(view: TreeReader, pending_id: str, by: str | None) -> None:
    def request(question: PendingItem) -> ev.UndoRequested:
        doubt = question.doubt
        if doubt and not (obstacle := mail.obstacle_to_undo(view.state, doubt)):
            return ev.UndoRequested(doubt.call, by)
        raise UsageError(f"{pending_id} cannot be undone: {obstacle if doubt else 'it is no partly done call'}.")

    await answer(view, pending_id, request)


async def _counts(view: TreeReader, item: ev.Posted, doubt: ev.Doubted | None = None) -> bool:
    """Whether an item that has been posted is in the journal, or will be admitted when it is read."""
    if item.item in view.root.state.items:
        return True
    tree = await _tree_for(view, item.question if isinstance(item, ev.Decided | ev.Answered) and not doubt else "")
    unrecorded = doubt is not None and (call := tree.find(doubt.call)) and call.may_be_acting
    if unrecorded or mail.admit(tree, item):
        return True
    await view.root.refresh()  # A child, read after the root, may already have acted on this very answer.
    return item.item in view.root.state.items


async def signal_wait(view: TreeReader, wait_id: str, signal: ev.Signalled) -> None:
    """Give a signal's value to one wait. It never joins the queue, so no other wait can take it."""
    root, operation = view.root, view.state.find(wait_id)
    check_open(root.state)
    if not (operation and operation.wait and operation.kind == "signal" and operation.arguments["name"] == signal.name):
        raise NotPending(f"Session {root.id} has no open wait {clip(wait_id, 200)!r} for the signal {signal.name!r}.")
    made = ev.Answered(wait_id, operation.wait.question or wait_id, signal.value)
    if mail.admit(view.state, item := sealed(made)):
        rival = await post(root.store, root.id, item, claim_of(made))
        await deliver_mail(root)
        if rival is None and await _counts(view, item):
            return
    raise NotPending(f"The wait {wait_id!r} already has a value, has expired or was withdrawn.")


async def complete(view: TreeReader, token: str, value: Any, error: str | None) -> None:
    """Answer a callback. The same answer again changes nothing."""
    root = view.root
    for _ in range(_ANSWER_TRIES):
        await view.load()
        if (issued := root.state.shared.tokens.get(token)) is None:
            raise unknown_token()
        if isinstance(given := issued.answer, ev.Answered) and digest(given.value, given.error) == digest(value, error):
            return
        if given:
            how = "already has another answer" if isinstance(given, ev.Answered) else "has expired or was withdrawn"
            raise NotPending(f"This callback {how}.")
        check_open(root.state)
        made = ev.Answered(issued.call, token, value, error)
        if not mail.admit(view.state, item := sealed(made)):
            raise NotPending("This callback has expired.")
        rival = await post(root.store, root.id, item, claim_of(made))
        await deliver_mail(root)
        if rival is None and await _counts(view, item):
            return
        await asyncio.sleep(0.03)
    raise NotPending("This callback was answered by someone else first.")


def unknown_token() -> NotPending:
    """The same error whether or not the session exists, so that a guess learns nothing."""
    return NotPending("No callback has this token.")
