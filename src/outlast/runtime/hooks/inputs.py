"""The `input` hook. It sees a prompt before it is stored, and a message that came without agent code afterwards."""

from msgspec.structs import replace

from outlast import events as ev
from outlast.errors import UsageError
from outlast.messages import Content
from outlast.runtime.agent_run import AgentRun
from outlast.runtime.hooks.asking import Asker, HookInvoker, plain
from outlast.runtime.jobs import called
from outlast.runtime.sessions import inbox
from outlast.runtime.sessions.locking import check_open
from outlast.toolsets.hooks import Refuse
from outlast.toolsets.outcomes import prompt_of


async def checked(
    run: AgentRun, content: Content, request_id: str | None, call: HookInvoker = called
) -> ev.MessageQueued | ev.InputRefused:
    """The input as it may be stored."""
    if (hook := run.agent.hooks.input) is None:
        return ev.MessageQueued(content, request_id)
    await run.make_deps()
    answer = await Asker("input", run.context(), call).ask(hook, plain(content), prompt_of)
    if isinstance(answer, Refuse):
        return ev.InputRefused(answer.reason, request_id)
    if answer is None or answer.value == content:
        return ev.MessageQueued(content, request_id, "passed")
    return ev.MessageQueued(answer.value, request_id, "replaced")


async def check_queue(run: AgentRun, call: HookInvoker = called) -> ev.InputRefused | None:
    """Check the queued messages that the hook has not seen, with any that come meanwhile. Returns the last refusal."""
    refusal = None
    while messages := run.state.inputs.unchecked:
        for message in messages:
            await run.journal.sync()
            item = await checked(run, message.content, message.request_id, call)
            if isinstance(item, ev.InputRefused):
                refusal = run.journal.record(ev.InputRefused(item.reason, item.request_id, message.seq))
            else:
                run.journal.record(ev.InputChecked(message.seq, item.content if item.hook == "replaced" else None))
    return refusal


async def check_before_turn(run: AgentRun) -> ev.InputRefused | None:
    """A new turn begins by delivering the queue."""
    if not (run.agent.hooks.input and run.state.inputs.unchecked):
        return None
    await run.make_deps()
    async with run.tree.editing(run.journal, "checking its messages"):
        return await check_queue(run)


async def record_refusal(run: AgentRun, refusal: ev.InputRefused) -> None:
    async with run.tree.editing(run.journal, "refusing an input"):
        run.journal.record(refusal)


async def send(run: AgentRun, message: ev.MessageQueued, as_writer: bool) -> None:
    """`Session.send`, for a session that has its agent's code."""
    state, content, request_id = run.state, message.content, message.request_id
    if inbox.seen_before(state, request_id, content):
        refusal = state.inputs.refusals.get(request_id or "")
    else:
        check_open(state)
        item = await checked(run, content, request_id)
        if isinstance(item, ev.MessageQueued):
            item = replace(item, interactive=message.interactive)
        await (inbox.queue(run.tree, item) if as_writer else inbox.send(run.journal, item))
        refusal = item if isinstance(item, ev.InputRefused) else None
    if refusal and not refusal.repeats:
        raise UsageError(f"The message was refused: {refusal.reason}")
