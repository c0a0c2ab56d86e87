"""`Agent`: a model with instructions, tools and sub-agents."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Generic

from outlast.core.tree.notifications import Notification
from outlast.core.values import Limits, Result
from outlast.journal import StoreLike
from outlast.runtime import clock
from outlast.runtime.definition import AgentDefinition, Instructions, Models, Tools
from outlast.runtime.schedules import Schedule
from outlast.runtime.sessions.journal import Listener
from outlast.session import OutputT, Prompt, Session
from outlast.toolsets.hooks import Hooks


class Agent(AgentDefinition, Generic[OutputT]):
    """A definition. One object serves any number of sessions at once.

    Args:
        model: `anthropic:NAME`, `openai:NAME`, `openai-chat:NAME` or a `Model`. In a list, each takes over a request
            that the one before it fails.
        name: Recorded in each session, which no agent of another name may run. As a sub-agent, its tool's name.
        description: What a parent's model is told of it.
        instructions: A string, or `instructions(ctx)`, which is asked once a turn and whose answer is recorded.
        tools: Functions, with or without `@tool`, MCP servers, and a `Workspace`.
        output_type: The type of `Result.output`, if not text.
        on_event: Called with each event of its sessions and their children, on the event loop, so keep it quick. An
            async function is not awaited, and an exception is only logged.
        background: As a sub-agent, it works in the background: its parent's model gets a receipt and goes on.
        talk_while_waiting: A new message gets a reply while the turn waits, and withdraws no approval or timer.
            By default that is so while a resumable call has begun, in this agent or a sub-agent.
        deps_from: Makes `ctx.deps` from the session's context, in whichever process runs a turn. It takes the place of
            `deps=`, and may be async.
        hooks: Checks on its inputs, calls, results and replies.
        on_waiting: Gets a `Notification`, at least once, for each new `Pending` of its sessions and their sub-agents,
            and for each turn that a runner gives up. It may be async, or a `Webhook`.
        schedules: Prompts that a `Runner`, a server or a fleet starts by the clock, each firing in a new session.
    """

    def __init__(
        self,
        model: Models,
        *,
        name: str = "agent",
        description: str = "",
        instructions: Instructions = "",
        tools: Tools = (),
        subagents: Iterable["Agent[Any]"] = (),
        output_type: type[OutputT] | None = None,
        limits: Limits | None = None,
        on_event: Listener | None = None,
        background: bool = False,
        talk_while_waiting: bool | None = None,
        deps_from: Callable[[dict[str, Any]], Any] | None = None,
        hooks: Hooks | None = None,
        on_waiting: Callable[[Notification], object] | None = None,
        schedules: Iterable[Schedule] = (),
    ) -> None:
        super().__init__(
            model,
            name,
            description,
            instructions,
            tools,
            subagents,
            output_type,
            limits,
            on_event,
            background,
            talk_while_waiting,
            deps_from=deps_from,
            hooks=hooks,
            on_waiting=on_waiting,
            schedules=schedules,
        )

    def __repr__(self) -> str:
        return f"<Agent {self.name} on {self.model.name}>"

    def session(
        self,
        id: str | None = None,
        *,
        store: StoreLike = None,
        deps: Any = None,
        context: Mapping[str, Any] | None = None,
        created_by: str | None = None,
    ) -> Session[OutputT]:
        """The session of this id, or one with a fresh id. Nothing is read or written yet. See `Session`."""
        if id is None:
            id = f"{clock.now():%Y%m%d-%H%M%S}-{clock.token()[:10]}"
        return Session(id, store=store, agent=self, deps=deps, context=context, created_by=created_by)

    async def run(
        self,
        prompt: Prompt,
        *,
        session: str | None = None,
        request_id: str | None = None,
        store: StoreLike = None,
        deps: Any = None,
        wait: bool = False,
        context: Mapping[str, Any] | None = None,
        created_by: str | None = None,
    ) -> Result[OutputT]:
        """Run one turn. After a crash, the same call goes on where it stopped. See `Session.run`."""
        opened = self.session(session, store=store, deps=deps, context=context, created_by=created_by)
        return await opened.run(prompt, request_id, wait=wait)

    def run_sync(
        self,
        prompt: Prompt,
        *,
        session: str | None = None,
        request_id: str | None = None,
        store: StoreLike = None,
        deps: Any = None,
        wait: bool = False,
        context: Mapping[str, Any] | None = None,
        created_by: str | None = None,
    ) -> Result[OutputT]:
        """`run`, for code with no event loop. See `Session.sync`."""
        opened = self.session(session, store=store, deps=deps, context=context, created_by=created_by)
        return opened.sync.run(prompt, request_id, wait=wait)
