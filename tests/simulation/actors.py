"""What programs and people do to the session, all through the public API."""

import asyncio
from contextlib import suppress

import outlast
from outlast import UsageError
from tests.simulation.people import answer_one
from tests.simulation.workflows import SIGNAL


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


async def resume_and_stay(world, session):
    """A caller who waits through timers, for a while."""
    with suppress(TimeoutError):
        async with asyncio.timeout(1.5):
            _returned(world, await session.resume(wait=True))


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
    world.oracle.returned(result)
    random = world.random
    if world.calm or random.random() < 0.1:
        return
    if result.status == "waiting" and world.scenario.punctual:
        world.perhaps_deploy()
        undoing = any("undo" in pending.message for pending in result.pending)
        if undoing and random.random() < world.scenario.impatience:
            world.later(run)
            return
        if world.plan and random.random() < (0.6 if undoing else 0.2):
            world.later(random.choice((run, rewind) if undoing else (cancel, cancel, run, send)))
        world.later(answer if result.pending else random.choice((signal, call_back)))
        if result.wake_at:
            world.later(resume, (result.wake_at - world.time()).total_seconds())
    elif result.unknown and world.scenario.about_payments:
        world.perhaps_deploy()
        world.later(run if world.calls_left > 0 and random.random() < 0.7 else answer)


async def answer(world, session):
    """A person, who may have a colleague on the same question."""
    if not (questions := await session.pending()):
        return
    pending, random = questions[0] if world.calm else world.random.choice(questions), world.random
    if not world.calm and random.random() < 0.25:
        world.later(answer)
    await answer_one(world, session, pending)
    # After an early answer, a late result has a chance only if nobody resumes at once.
    early = any(request.missed for request in world.business.under(pending.idempotency_key))
    if not world.calm and random.random() < (0.4 if early else 0.9):
        world.later(resume)


async def signal(world, session):
    if not world.plan:
        return
    value = world.unique("signal")
    request_id = world.random.choice((None, value))
    for _ in range(world.random.randint(1, 2) if request_id else 1):
        await session.signal(SIGNAL, value, request_id)
        world.oracle.signalled(value, world.time())
    world.later(resume)


async def call_back(world, session):
    """A service answers the callbacks whose tokens it has, also those that it has answered before."""
    for token in world.waits.tokens[None if world.calm else -2 :]:
        value = world.random.choice(("light", "light", "heavy"))
        with suppress(outlast.NotPending):
            await outlast.complete(token, value, store=session.store)
            world.count("callback: answered")
            world.waits.delivered(token, value)
            world.later(resume)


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
    world.business.cancel_asked()
    if await session.cancel():
        world.oracle.cancelled(turn)
        if world.plan:
            world.later(resume)


async def suspend(world, session):
    await session.suspend(world.random.choice((0, 0.01, 1)))


async def rewind(world, session):
    if checkpoints := await session.checkpoints():
        with suppress(UsageError):  # It was read before its sync and then lost, or an undo must come first.
            await session.rewind(world.random.choice(checkpoints))
            if world.scenario.about_payments:
                world.later(run)


async def compact(world, session):
    await session.compact(summarize=world.random.random() < 0.5)


async def read(world, session):
    await session.pending()
    await session.store.summaries()
    await session.checkpoints()


WEIGHTS = {
    run: 3,
    resume: 3,
    resume_and_stay: 0.5,
    signal: 0.5,
    call_back: 0.5,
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
