"""Sending one request: its attempts, the order of fallback models, and what each attempt cost."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

from msgspec.structs import replace

from outlast import events as ev
from outlast.core import tokens
from outlast.core.prompt import replies
from outlast.core.text import clip, digest, scrub
from outlast.errors import ModelError
from outlast.messages import NO_USAGE, Reply, Usage
from outlast.models.base import BilledError, Kept, Model, RefusalUnderstood, Request
from outlast.runtime import logs, metrics, tracing
from outlast.runtime.agent_run import AgentRun
from outlast.runtime.jobs import Job
from outlast.runtime.sessions.journal import log
from outlast.runtime.turns.pricing import Pricing

T = TypeVar("T")

LONGEST_PAUSE = 120
LONGEST_PAUSE_WITH_FALLBACK = 10
MAX_UNDERSTOOD_REFUSALS = 10
"""A bound for a wrapper that builds a new model for each request, which then never remembers what it learned."""


class Sender:
    """Sends the requests of one agent, from the start or resume of a turn until that run ends."""

    def __init__(self, run: AgentRun, record: Callable[[ev.Billed], object]) -> None:
        self._run, self._record, self._models = run, record, run.agent.models
        self._pricing = Pricing(run)
        self._failing: set[int] = set()
        """The ids of the models whose last request failed. While another can take over, they get no retries."""

    def in_order(self, ask: Callable[[Model], Awaitable[T]]) -> Awaitable[T]:
        """Ask each of the agent's models in turn, until one does not raise `ModelError`."""
        return ask(self._models[0]) if len(self._models) == 1 else self._falling_back(ask)

    async def _falling_back(self, ask: Callable[[Model], Awaitable[T]]) -> T:
        errors: list[ModelError] = []
        for model in self._models:
            if errors:
                log.warning("Session %s falls back to %s: %s", self._run.journal.id, model.name, errors[-1])
                self._retrying(model, errors[-1], 0)
            try:
                return await ask(model)
            except ModelError as error:
                self._failing.add(id(model))
                errors.append(error)
        # If any of them may recover, so may the turn.
        hopeful = next((error for error in errors if error.kind == "transient"), errors[0])
        causes = " ".join(f"({number}) {error}" for number, error in enumerate(errors, 1))
        raise ModelError(f"All {len(errors)} models failed. {causes}", hopeful.kind, hopeful.retry_after) from hopeful

    async def send(self, model: Model, request: Request, kept: Kept) -> Reply | None:
        """The model's reply, checked and priced. None if the turn was paused first, or failures used up its budget."""
        run, failures, understood = self._run, 0, 0
        while not run.paused:
            try:
                # Each attempt gets lists of its own, which the model may change in place.
                own = replace(request, messages=list(request.messages), tools=list(request.tools), kept=kept)
                return await self._attempt(model, own)
            except ModelError as error:
                if isinstance(error, RefusalUnderstood) and (understood := understood + 1) <= MAX_UNDERSTOOD_REFUSALS:
                    self._retrying(model, error, 0)
                    continue
                if isinstance(error, BilledError) and self.bill(error.usage, model.name, str(error)):
                    await run.journal.sync()
                    if run.overspent:
                        return None
                if (delay := self._delay(model, error, failures)) is None:
                    raise
                self._retrying(model, error, delay)
            failures += 1
            await run.watch(Job(partial(asyncio.sleep, delay), is_async=True), lambda: run.paused)
        return None

    def _retrying(self, model: Model, error: ModelError, delay: float) -> None:
        run, text = self._run, "a request failed (%(kind)s), and goes to %(model)s in %(delay).1f s."
        run.journal.emit(ev.Retrying(str(error), delay))
        logs.note(logging.INFO, "model_retry", text, run.state, model=model.name, kind=error.kind, delay=delay)
        if instruments := metrics.instruments():
            instruments.retries.add(1, {"gen_ai.agent.name": run.agent.name, "error.type": error.kind})

    def bill(self, usage: Usage, model: str, reason: str) -> bool:
        """Record the cost of a request whose reply is not kept. False if it cost nothing."""
        if billed := bool(usage.total_tokens or usage.dollars):
            self._record(ev.Billed(usage, model, clip(reason, 300)))
        return billed

    def _delay(self, model: Model, error: ModelError, failures: int) -> float | None:
        """How long to wait before trying the same model again, or None to give it up."""
        has_fallback = model is not self._models[-1]
        if error.kind != "transient" or failures >= model.retries or (has_fallback and id(model) in self._failing):
            return None
        if error.retry_after is not None:
            longest = LONGEST_PAUSE_WITH_FALLBACK if has_fallback else LONGEST_PAUSE
            return error.retry_after if error.retry_after <= longest else None
        # Sessions that failed together spread out, by their nonces.
        jitter = 0.75 + int(digest(self._run.state.start.nonce, failures)[:2], 16) / 1024
        return min(0.5 * 2.0 ** min(failures, 6), 30) * jitter

    async def _attempt(self, model: Model, request: Request) -> Reply | None:
        """A request has no effects, so a pause stops it at once."""
        run = self._run
        if not self._pricing.ready and not await self._pricing.prepare():
            return None
        job = Job(partial(self._call, model, request), is_async=True)
        await run.watch(job, lambda: run.paused)
        if job.future.done() and not job.future.cancelled():
            reply: Reply = job.future.result()
            self._failing.discard(id(model))
            return reply
        if run.paused:
            return None
        raise ModelError(f"{model.name} raised CancelledError, though nothing had cancelled its request.")

    async def _call(self, model: Model, request: Request) -> Reply:
        journal, pricing = self._run.journal, self._pricing

        held_back = ""

        def on_text(text: str) -> None:
            nonlocal held_back
            if journal.listeners and text and request.purpose == "turn" and not self._run.checks_replies:
                text, held_back = tokens.split_unfinished(held_back + scrub(text))
                if text:
                    journal.emit(ev.TextDelta(text))

        with tracing.model_call(self._run, model, request) as span:
            try:
                reply = replies.checked(await model.reply(request, on_text), model.name)
                if held_back:
                    journal.emit(ev.TextDelta(held_back))
            except BilledError as error:
                try:
                    error.usage = pricing.priced(replies.checked_usage(error.usage), model, None)
                except (TypeError, ValueError):
                    error.usage = NO_USAGE
                if span:
                    span.billed(error.usage)
                raise
            if pricing.is_on:
                reply = replace(reply, usage=pricing.priced(reply.usage, model, reply.model))
            if span:
                span.replied(request, reply)
            return reply
