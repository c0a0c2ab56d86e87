"""Getting a reply from the model: retries, and the ways out when it refuses a history."""

import asyncio
from functools import partial

from outlast import events as ev
from outlast.core import compaction
from outlast.core.replies import record_of
from outlast.core.text import digest, scrub
from outlast.errors import ModelError
from outlast.messages import AssistantMessage, Reply, UserMessage, text_of
from outlast.models import Request, ToolSpec
from outlast.runtime import tracing
from outlast.runtime.definition import READ_RESULT, builtin, read_result
from outlast.runtime.jobs import Job
from outlast.runtime.scope import Scope
from outlast.runtime.sessions.journal import log

LONGEST_PAUSE = 120


class ModelCaller:
    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._specs: list[ToolSpec] = []
        self._prefix = ""
        self._cache_key = digest(scope.state.start.nonce)
        self._compact_at = scope.agent.limits.context_tokens

    async def ask(self) -> None:
        """Record a reply, or a change that the next request needs, or nothing if the turn is paused."""
        scope, state = self._scope, self._scope.state
        if self._compact_at is not None and state.context.tokens >= self._compact_at:
            await self._compact_early()
            return
        root = scope.tree.root.state
        as_of = root.seq if root.doubts else 0
        request = self._request()
        await scope.journal.sync()
        try:
            reply = await send(scope, request)
        except ModelError as error:
            await self._mend(error)
            return
        if reply:
            nonce, taken = state.start.nonce, state.context.labels
            scope.journal.record(record_of(reply, nonce=nonce, seq=state.seq + 1, taken=taken, as_of=as_of))

    def _request(self) -> Request:
        scope, state, agent = self._scope, self._scope.state, self._scope.agent
        schema = agent.output.schema if agent.output else None
        offer_cut_results(scope)
        if not self._prefix or len(self._specs) != len(scope.tools):
            self._specs = [
                ToolSpec(tool.name, scrub(tool.description), tool.parameters.schema) for tool in scope.tools.values()
            ]
            self._prefix = digest(agent.instructions, self._specs, schema)
        if (state.configured.model, state.configured.prefix) != (agent.model.name, self._prefix):
            scope.journal.record(ev.Configured(agent.model.name, self._prefix))
        return Request(
            messages=state.context.messages,
            instructions=agent.instructions,
            tools=self._specs,
            output_schema=schema,
            bound_from=state.context.bound_from,
            memo=state.context.memo,
            cache_key=self._cache_key,
            replies=state.replies,
        )

    async def _compact_early(self) -> None:
        scope, context = self._scope, self._scope.state.context
        cut = compaction.plan_cut(scope.state, scope.tree.root.state)
        if cut and cut.freed > context.estimate // 5 and (event := await _try_summary(scope, cut)):
            scope.journal.record(event)
            self._compact_at = scope.agent.limits.context_tokens
        else:
            self._compact_at = context.tokens + context.tokens // 10 + 1  # The history still works: try again later.

    async def _mend(self, error: ModelError) -> None:
        scope, state = self._scope, self._scope.state
        if error.kind == "overflow" and (cut := compaction.plan_cut(state, scope.tree.root.state)):
            event = await _try_summary(scope, cut) or cut.event()
            if scope.paused:
                return
            if cut.shrinks(event):
                scope.journal.record(event)
                return
        if error.kind == "reasoning" and any(
            isinstance(m, AssistantMessage) and m.origin for m in state.context.messages
        ):
            scope.journal.record(ev.ReasoningDropped())
            return
        if error.kind in ("transient", "fatal"):
            raise error
        id = scope.journal.id
        raise ModelError(
            f"{error} If one item of the history is the cause, keep it out with `outlast withhold {id} SEQ` or "
            f"Session.withhold(seq). The newest has seq {state.context.messages[-1].seq}, and `outlast show {id}` "
            "lists all.",
            error.kind,
        ) from error


def offer_cut_results(scope: Scope) -> None:
    """The tool for reading on is declared only once there is something to read."""
    if scope.state.has_cut_results:
        scope.tools.setdefault(READ_RESULT, builtin(read_result))


async def summarise(scope: Scope, cut: compaction.Cut) -> ev.Compacted | None:
    request = Request(messages=[UserMessage(cut.transcript())], instructions=compaction.INSTRUCTIONS, purpose="summary")
    await scope.journal.sync()
    if (reply := await send(scope, request)) is None:
        return None
    if reply.stop not in ("end", "truncated") or not (summary := scrub(text_of(reply.parts)).strip()):
        raise ModelError("The model gave no summary.")
    return cut.event(summary, reply.usage)


async def _try_summary(scope: Scope, cut: compaction.Cut) -> ev.Compacted | None:
    try:
        event = await summarise(scope, cut)
    except ModelError as error:
        log.info("No summary for session %s: %s", scope.journal.id, error)
        return None
    return event if event and cut.shrinks(event) else None


async def send(scope: Scope, request: Request) -> Reply | None:
    """None if the turn was paused first. A request has no effects, so it gets no grace."""
    if scope.paused:
        return None
    job = Job(partial(_with_retries, scope, request), is_async=True)
    await scope.watch(job, lambda: scope.paused)
    reply: Reply | None = job.future.result() if job.future.done() and not job.future.cancelled() else None
    return reply


async def _with_retries(scope: Scope, request: Request) -> Reply:
    model, journal = scope.agent.model, scope.journal

    def on_text(text: str) -> None:
        if journal.listeners and text and request.purpose == "turn":
            journal.emit(ev.TextDelta(scrub(text)))

    failures = 0
    while True:
        try:
            with tracing.model_call(scope, request) as span:
                reply = await model.reply(request, on_text)
                if span:
                    span.replied(request, reply)
                return reply
        except ModelError as error:
            if error.kind != "transient" or failures >= model.retries or (error.retry_after or 0) > LONGEST_PAUSE:
                raise
            # Sessions that failed together spread out, by their nonces.
            jitter = 0.75 + int(digest(scope.state.start.nonce, failures)[:2], 16) / 1024
            delay = min(0.5 * 2**failures, 30) * jitter if error.retry_after is None else error.retry_after
            journal.emit(ev.Retrying(str(error), delay))
        failures += 1
        await asyncio.sleep(delay)
