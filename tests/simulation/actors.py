"""What programs and people do to the session, all through the public API."""

import asyncio
from contextlib import suppress

from outlast import Happened, ToolCall, UsageError
from tests.simulation.tools import look_up


async def run(world, session):
    """A new prompt, or a client that tries its last one again."""
    if not world.prompts or world.random.random() < 0.7:
        prompt = world.unique("prompt")
        world.prompts.append((prompt, prompt if world.random.random() < 0.6 else None))
    prompt, request_id = world.prompts[-1]
    if request_id is None:
        world.prompts.pop()  # With no id, a second try may rightly be a second turn.
    _returned(world, await session.run(prompt, request_id))


async def resume(world, session):
    _returned(world, await session.resume())


async def stream(world, session):
    async for event in session.stream():
        if event.seq:
            world.oracle.announced(event.origin or session.id, event.seq)


async def abandon(world, session):
    """A caller whose task is cancelled."""
    task = asyncio.create_task(world.random.choice((run, resume))(world, session))
    await asyncio.wait([task], timeout=world.pause() * 3)
    if task.cancel():
        world.count("caller: task cancelled")
    with suppress(asyncio.CancelledError):
        await task


def _returned(world, result):
    world.count(f"caller: got {result.status}")
    world.oracle.returned(result.status, result.output)
    if result.status == "waiting" and not world.calm and world.random.random() < 0.9:
        world.perhaps_deploy()
        world.later(answer)


async def answer(world, session):
    """An honest person, who may be slow, and may have a colleague on the same question."""
    if not (questions := await session.pending()):
        return
    pending, random = questions[0] if world.calm else world.random.choice(questions), world.random
    if not world.calm and random.random() < 0.25:
        world.later(answer)
    await asyncio.sleep(world.pause() * random.choice((1, 1, 20)))
    if pending.kind == "approval" or (pending.held and random.random() < 0.4):
        approved, call = random.random() < 0.7, pending.held or ToolCall(pending.id, pending.tool, pending.arguments)
        if approved and pending.held:
            world.business.freed(pending.arguments, pending.held.arguments)
        elif approved:
            world.business.approved(pending.arguments)
        world.oracle.shown.append((call.id, call.name, call.arguments))
        try:
            await (session.approve(pending.id) if approved else session.deny(pending.id, "no"))
        except UsageError:
            if pending.held or not world.oracle.calls[pending.id].decision:
                raise
            return  # A colleague approved it, and the id now names its unknown outcome.
        world.count(f"person: {'approves' if approved else 'denies'}")
        world.oracle.answered(call.id, {"approved": approved})
    elif found := _find_out(world, pending.idempotency_key):
        await session.resolve(pending.id, found)
        world.count("person: resolves")
        fields = {"happened": True, "content": found.output} if isinstance(found, Happened) else {"happened": False}
        world.oracle.answered(pending.id.partition("-")[0].partition(".")[0], fields)
    # After an early answer, a late result has a chance only if nobody resumes at once.
    early = any(request.missed for request in world.business.under(pending.idempotency_key))
    if not world.calm and random.random() < (0.4 if early else 0.9):
        world.later(resume)


def _find_out(world, key):
    """What the services show, or None if a careful person would wait for a request that may still land."""
    found = look_up(world, key)
    if isinstance(found, Happened) or not any(request.may_land for request in world.business.under(key)):
        return found
    if not world.fault("person: answers early"):
        return None
    world.business.person_found_nothing(key)
    return found


async def watch(world, session):
    """A person who polls, and so sees a question at once, even before it is synced."""
    seen = None
    for _ in range(40):
        if seen != (seen := world.disk.appends) and await session.pending():
            return await answer(world, session)
        await asyncio.sleep(0.003)


async def send(world, session):
    for _ in range(world.random.randint(1, 2)):
        text = world.unique("message")
        request_id = world.random.choice((None, text))
        world.oracle.sending(text)
        for _ in range(world.random.randint(1, 2) if request_id else 1):
            await session.send(text, request_id)
            world.oracle.sent(text)


async def cancel(world, session):
    turn = world.oracle.journals[session.id].turn
    if await session.cancel():
        world.oracle.cancelled(turn)


async def suspend(world, session):
    await session.suspend(world.random.choice((0, 0.01, 1)))


async def rewind(world, session):
    if checkpoints := await session.checkpoints():
        with suppress(UsageError):  # It was read before its sync, and then lost.
            await session.rewind(world.random.choice(checkpoints))


async def compact(world, session):
    await session.compact(summarize=world.random.random() < 0.5)


async def read(world, session):
    await session.pending()
    await session.store.summaries()
    await session.checkpoints()


WEIGHTS = {
    run: 3,
    resume: 3,
    stream: 1,
    abandon: 2,
    answer: 3,
    watch: 1,
    send: 3,
    cancel: 2,
    suspend: 2,
    rewind: 1,
    compact: 1,
    read: 1,
}
