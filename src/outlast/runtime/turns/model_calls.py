"""Getting the turn's next reply, and changing the history when a provider cannot take it."""

from collections.abc import Iterable
from functools import partial

import msgspec
from msgspec.structs import replace

from outlast import events as ev
from outlast.core.prompt import compaction, remedies
from outlast.core.prompt.compaction import Cut
from outlast.core.prompt.replies import record_of
from outlast.core.text import digest, scrub
from outlast.errors import ModelError
from outlast.messages import Reply, UserMessage
from outlast.models.base import AttachmentTooLarge, Kept, Model, Request, RequestTooLarge, ToolSpec
from outlast.runtime.agent_run import AgentRun
from outlast.runtime.hooks import replies
from outlast.runtime.jobs import Interrupted
from outlast.runtime.sessions.journal import log
from outlast.runtime.turns.sending import Sender


class ModelCaller:
    def __init__(self, run: AgentRun) -> None:
        self._run, self._sender = run, Sender(run, run.journal.record)
        # A reader that does not know `Replied.model` takes this for each reply's author. For a list of models it
        # matches none of them, so that reader sends no reasoning to the wrong one.
        self._name = ", ".join([model.name for model in run.agent.models])
        self._specs: list[ToolSpec] = []
        self._prefix = ""
        self._prefix_bytes = self._tool_count = 0
        self._cache_key = digest(run.state.start.nonce)
        self._compact_at = run.agent.limits.context_tokens

    async def ask(self) -> None:
        """Record a reply, or a change that the next request needs, or nothing if the turn is paused."""
        run = self._run
        if self._compact_at is not None and run.state.history.tokens >= self._compact_at:
            await self._compact_early()
            return
        root = run.tree.root.state
        as_of = root.seq if root.shared.doubts else 0
        request = self._request()
        await run.journal.sync()
        await self._sender.in_order(partial(self._ask_model, request, as_of))

    def _request(self) -> Request:
        run, state, agent = self._run, self._run.state, self._run.agent
        schema = agent.output.schema if agent.output else None
        instructions = agent.instructions if isinstance(agent.instructions, str) else state.instructions
        if not self._prefix or self._tool_count != len(run.tools):
            self._tool_count = len(run.tools)
            self._specs = [ToolSpec(tool.name, scrub(tool.description), tool.parameters.schema) for tool in run.offered]
            self._prefix = digest(instructions, self._specs, schema)
            self._prefix_bytes = len(msgspec.json.encode((instructions, self._specs, schema)))
        if (state.configured.model, state.configured.prefix) != (self._name, self._prefix):
            run.journal.record(ev.Configured(self._name, self._prefix))
        return Request(
            messages=state.history.messages,
            instructions=instructions,
            tools=self._specs,
            output_schema=schema,
            bound_from=state.history.bound_from,
            cache_key=self._cache_key,
            replies=state.replies,
        )

    def _kept(self, model: Model) -> Kept:
        """Each model of a list has its own, since two of them may use the same keys for different bytes."""
        by_model, key = self._run.state.history.kept, id(model)
        if key not in by_model:
            by_model[key] = (Kept(), model)  # Holding the model keeps its id from being used again.
        kept: Kept = by_model[key][0]
        return kept

    async def _ask_model(self, request: Request, as_of: int, model: Model) -> None:
        run, state, root = self._run, self._run.state, self._run.tree.root.state
        limits = model.size_limits
        too_large = limits is not None and remedies.exceeds(state.history.load, limits, self._prefix_bytes)
        if limits and too_large and await self._apply(remedies.for_limits(state, root, limits, self._prefix_bytes)):
            return
        try:
            reply = await self._sender.send(model, request, self._kept(model))
        except ModelError as error:
            await self._mend(error, model)
            return
        if reply and run.checks_replies:
            reply = await self._checked(reply, model)
        if reply:
            event = record_of(
                reply, nonce=state.start.nonce, seq=state.seq + 1, taken=state.history.labels, as_of=as_of
            )
            run.journal.record(event if reply.model == self._name else replace(event, model=reply.model))

    async def _checked(self, reply: Reply, model: Model) -> Reply | None:
        try:
            return await replies.checked(self._run, reply)
        except Interrupted:
            self._sender.bill(reply.usage, reply.model or model.name, "The turn stopped before its output hook ended.")
            return None

    async def _mend(self, error: ModelError, model: Model) -> None:
        """Change the history so that the next request may pass, or raise the error with advice."""
        if error.kind in ("transient", "fatal"):
            raise error
        state, root, id = self._run.state, self._run.tree.root.state, self._run.journal.id
        if isinstance(error, AttachmentTooLarge):
            options = remedies.for_one_attachment(state)
        elif isinstance(error, RequestTooLarge):
            options = remedies.for_too_large(state, root, model.size_limits)
        else:
            options = remedies.for_error(state, root, error.kind)
        if not await self._apply(options):
            raise ModelError(
                f"{error} If one item of the history is the cause, keep it out with `outlast withhold {id} SEQ` or "
                f"Session.withhold(seq). The newest has seq {state.history.messages[-1].seq}, and `outlast show {id}` "
                "lists all.",
                error.kind,
            ) from error

    async def _apply(self, options: Iterable[remedies.Remedy]) -> bool:
        """Record the first remedy that works. False if none does, and the turn can still go on."""
        run = self._run
        for remedy in options:
            if not isinstance(remedy, Cut):
                run.journal.record(remedy)
                return True
            if await self._compact(remedy) or run.paused or run.overspent:
                return True
            if remedy.shrinks(excerpts := remedy.event()):
                run.journal.record(excerpts)
                return True
        return False

    async def _compact_early(self) -> None:
        run = self._run
        cut = compaction.worthwhile_cut(run.state, run.tree.root.state)
        if cut and await self._compact(cut):
            self._compact_at = run.agent.limits.context_tokens
        else:
            self._compact_at = compaction.next_try(run.state.history.tokens)

    async def _compact(self, cut: Cut) -> bool:
        """Record a summary, if a model gives one that is shorter than what it replaces."""
        run = self._run
        await run.journal.sync()
        try:
            event = await summarise(self._sender, cut, must_shrink=True)
        except ModelError as error:
            log.info("No summary for session %s: %s", run.journal.id, error)
            return False
        if event:
            run.journal.record(event)
        return event is not None


async def summarise(sender: Sender, cut: Cut, must_shrink: bool = False) -> ev.Compacted | None:
    """The event for a summary. None if it is too long to keep, or if the turn cannot go on."""
    messages = [UserMessage(cut.transcript())]

    async def ask(model: Model) -> ev.Compacted | None:
        request = Request(messages=messages, instructions=compaction.INSTRUCTIONS, purpose="summary")
        if (reply := await sender.send(model, request, Kept())) is None:
            return None
        event = cut.summarised(reply)
        if event and (cut.shrinks(event) or not must_shrink):
            return event
        sender.bill(reply.usage, reply.model or model.name, "Its summary was too long." if event else "No summary.")
        if event is None:
            raise ModelError("The model gave no summary.")
        return None

    return await sender.in_order(ask)


async def compact_on_request(run: AgentRun, cut: Cut) -> bool:
    """Summarise while no turn is running. What the attempts cost is recorded even if they all fail."""
    tree, events = run.tree, list[ev.Event]()
    try:
        if event := await summarise(Sender(run, events.append), cut):
            events.append(event)
    finally:
        if events:
            async with tree.editing(tree.root, "compacting"):
                for recorded in events:
                    tree.root.record(recorded)
    return event is not None
