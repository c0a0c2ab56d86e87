"""The routes that act on a session. Each answers once what it was given is durable."""

from collections.abc import Mapping
from typing import Annotated, Any

from fastapi import APIRouter, HTTPException, Path, Query

from outlast.core.text import clip
from outlast.core.values import Happened, NotHappened
from outlast.errors import SessionExists, UsageError
from outlast.journal import Summary
from outlast.runtime.sessions.tenancy import checked_context
from outlast.server import schemas
from outlast.server.callers import Access, Admitted
from outlast.server.runner import ServerRunner
from outlast.server.schemas import Accepted, CancelResponse, Id, IdempotencyKey, PendingId
from outlast.session import Session
from outlast.toolsets.values import MAX_NAME_LENGTH


async def session_for_message(
    runner: ServerRunner, access: Access, id: str, agent: str | None, claimed: dict[str, Any] | None
) -> Session[Any]:
    """The session that a caller's message goes to, which may be a new one. `claimed` is the context in the request."""
    context, summary = access.context(claimed), await runner.store.summary(id)
    if agent is not None and agent not in runner.agents:
        raise UsageError(f"This server has no agent {clip(agent, 80)!r}. It has {', '.join(runner.agents) or 'none'}.")
    if summary is None or not summary.agent:
        # Two callers may race to create one id. The session itself settles that, under its lock.
        chosen = runner.agents.get(agent or next(iter(runner.agents), ""))
        return Session(id, store=runner.store, agent=chosen, deps=runner.deps, context=context, created_by=access.by())
    if not access.sees(summary):
        raise SessionExists(f"The session id {id} is taken.")
    if not summary.parent and summary.agent not in ([agent] if agent else runner.agents or [summary.agent]):
        raise UsageError(f"Session {id} belongs to the agent {summary.agent!r}.")
    session = runner.session(summary)
    if context is not None and _context_applies(access, summary) and summary.state != "deleted":
        await _check_context(session, context)
    return session


def _context_applies(access: Access, summary: Summary) -> bool:
    """An operator's own context must never reach another caller's session."""
    return access.caller is None or access.made(summary)


async def _check_context(session: Session[Any], context: Mapping[str, Any]) -> None:
    if checked_context(context) != await session.context():
        raise UsageError(
            f"Session {session.id} has another context. Change it between turns: PUT /sessions/{session.id}/context."
        )


def add_routes(router: APIRouter, runner: ServerRunner) -> None:
    def woken(id: str) -> Accepted:
        runner.wake(id)
        return Accepted(session_id=id)

    async def as_operator(access: Access, id: str) -> Session[Any]:
        return runner.session(await access.find(id, as_operator=True))

    @router.post("/sessions/{id}/messages", status_code=202)
    async def send_message(
        access: Admitted, id: Id, message: schemas.MessageBody, key: IdempotencyKey = None
    ) -> Accepted:
        """Start a turn or steer the running one. The answer comes once the message is durable."""
        session = await session_for_message(runner, access, id, message.agent, message.context)
        with runner.place_for(id):
            await session.send(message.text, key)
        return Accepted(session_id=id)

    @router.post("/sessions/{id}/pending/{pending_id}/approve", status_code=202)
    async def approve(
        access: Admitted, id: Id, pending_id: PendingId, approval: schemas.ApprovalBody | None = None
    ) -> Accepted:
        """Let a call run, perhaps with other arguments. For operators."""
        session, approval = await as_operator(access, id), approval or schemas.ApprovalBody()
        await session.approve(pending_id, by=access.by(approval.by), arguments=approval.arguments)
        return woken(id)

    @router.post("/sessions/{id}/pending/{pending_id}/deny", status_code=202)
    async def deny(
        access: Admitted, id: Id, pending_id: PendingId, denial: schemas.DenialBody | None = None
    ) -> Accepted:
        """Refuse a call. For operators."""
        session, denial = await as_operator(access, id), denial or schemas.DenialBody()
        await session.deny(pending_id, denial.reason, by=access.by(denial.by))
        return woken(id)

    @router.post("/sessions/{id}/pending/{pending_id}/resolve", status_code=202)
    async def resolve(access: Admitted, id: Id, pending_id: PendingId, resolution: schemas.ResolutionBody) -> Accepted:
        """Say what became of a call of unknown outcome. For operators."""
        session = await as_operator(access, id)
        happened = Happened(resolution.output) if "output" in resolution.model_fields_set else Happened()
        outcome = happened if resolution.happened else NotHappened()
        await session.resolve(pending_id, outcome, follow_up=resolution.follow_up, by=access.by(resolution.by))
        return woken(id)

    @router.post("/sessions/{id}/pending/{pending_id}/undo", status_code=202)
    async def undo(
        access: Admitted, id: Id, pending_id: PendingId, signed: schemas.SignedBody | None = None
    ) -> Accepted:
        """Have the finished steps of a partly done call undone. For operators."""
        await access.find(id, as_operator=True)
        # With no agent it only records the request, so the undos run in the runner and outlast this connection.
        await Session(id, store=runner.store).undo(pending_id, by=access.by(signed.by if signed else None))
        return woken(id)

    @router.post("/sessions/{id}/pending/{pending_id}/answer", status_code=202)
    async def answer(access: Admitted, id: Id, pending_id: PendingId, answer: schemas.AnswerBody) -> Accepted:
        """Answer a tool's question."""
        await runner.session(await access.find(id)).answer(pending_id, answer.value, by=access.by(answer.by))
        return woken(id)

    @router.post("/sessions/{id}/signals/{name:path}", status_code=202)
    async def signal(
        access: Admitted,
        id: Id,
        name: Annotated[str, Path(min_length=1, max_length=MAX_NAME_LENGTH)],
        signal: schemas.SignalBody | None = None,
        key: IdempotencyKey = None,
    ) -> Accepted:
        """Queue a value for `ctx.wait(name)`. For operators, since a tool takes it as a fact, such as a payment."""
        session, signal = await as_operator(access, id), signal or schemas.SignalBody()
        await session.signal(name, signal.value, key, wait=signal.wait)
        return woken(id)

    @router.post("/sessions/{id}/cancel", status_code=202)
    async def cancel(access: Admitted, id: Id, signed: schemas.SignedBody | None = None) -> CancelResponse:
        """End the open turn for good."""
        summary = await access.find(id)
        return CancelResponse(cancelled=await runner.cancel(summary, access.by(signed.by if signed else None)))

    @router.post("/sessions/{id}/resume", status_code=202)
    async def resume(access: Admitted, id: Id) -> Accepted:
        """Try a failed turn again now."""
        await runner.retry(await access.find(id))
        return Accepted(session_id=id)

    @router.put("/sessions/{id}/context")
    async def set_context(access: Admitted, id: Id, new: schemas.ContextBody | None = None) -> Accepted:
        """Replace the context between turns. A server that identifies its callers records the owner's present one."""
        summary, context = await access.find(id), access.context(new.context if new else None)
        if not _context_applies(access, summary):
            raise HTTPException(403, "A session takes its context only from the caller who made it.")
        if context is None and access.caller is None:
            raise UsageError('Give the new context: {"context": {...}}.')
        await runner.session(summary).set_context(context or {})
        return Accepted(session_id=id)

    @router.delete("/sessions/{id}")
    async def delete(
        access: Admitted,
        id: Id,
        force: Annotated[bool, Query(description="Also with an open turn, an unknown outcome or unread mail.")] = False,
    ) -> Accepted:
        """Remove a session with its sub-agents and attachments, for good. For operators."""
        await (await as_operator(access, id)).delete(force=force)
        return Accepted(session_id=id)
