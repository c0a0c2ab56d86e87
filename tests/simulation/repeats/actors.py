"""What programs and people do to a conversation, all through the public API."""

import asyncio
from contextlib import suppress

from outlast import NotPending, UsageError
from outlast import events as ev
from tests.simulation.repeats.oracle import WOKEN
from tests.simulation.repeats.tools import action_of, look_up


async def run(shop, conversation, session):
    _returned(shop, conversation, await session.run(shop.unique("Any news? ")))


async def resume(shop, conversation, session):
    _returned(shop, conversation, await session.resume())


def _returned(shop, conversation, result):
    shop.count(f"caller: got {result.status}")
    can_go_on = result.status != "waiting" or result.pending or result.wake_at
    shop.require(can_go_on, WOKEN, conversation.name, "waits, but for no person and no time")
    if result.pending or (result.unknown and shop.random.random() < 0.4):
        shop.later(("answer", conversation), shop.absence())
    elif result.wake_at:
        shop.later(("resume", conversation), (result.wake_at - shop.time()).total_seconds())


async def send(shop, conversation, session):
    await session.send(shop.unique("Any news? "))
    if not shop.scenario.runners:
        shop.later(("resume", conversation))


async def cancel(shop, conversation, session):
    conversation.was_stopped = True
    await session.cancel()


async def suspend(shop, conversation, session):
    await session.suspend(shop.random.choice((0, 0.01, 1)))


async def rewind(shop, conversation, session):
    if checkpoints := await session.checkpoints():
        conversation.was_stopped = True
        with suppress(UsageError):  # It was read before its sync, and then lost.
            await session.rewind(shop.random.choice(checkpoints))
            await run(shop, conversation, session)


async def compact(shop, conversation, session):
    if await session.compact(summarize=shop.random.random() < 0.5):
        shop.count("history: compacted")
    await run(shop, conversation, session)


async def withhold(shop, conversation, session):
    if results := [event.seq async for event in session.events() if isinstance(event, ev.CallResult)]:
        with suppress(UsageError):
            await session.withhold(results[-1])
            await run(shop, conversation, session)


async def fork(shop, conversation, session):
    if checkpoints := await session.checkpoints():
        new = shop.conversation(shop.unique("fork")[:-1], "fork")
        shop.oracle.forking(conversation, new)
        with suppress(UsageError):
            forked = await session.fork(shop.random.choice(checkpoints), new.name)
            shop.open_to_callers.append(new)
            await run(shop, new, forked)


async def answer(shop, conversation, session):
    """A person, who is honest, and waits for a request that may still land."""
    if not (questions := await session.pending()):
        return
    pending, random = questions[0] if shop.calm else shop.random.choice(questions), shop.random
    await asyncio.sleep(shop.pause() * random.choice((1, 1, 20)))
    shop.trace("person reads", pending)
    if pending.kind == "unknown_outcome" and not (pending.held and random.random() < 0.3):
        await _resolve(shop, session, pending)
    elif pending.earlier and pending.earlier.state == "unknown" and not shop.calm and random.random() < 0.6:
        shop.count("person: looks into another session's doubt")
        for request in shop.oracle.under(pending.earlier.idempotency_key)[-1:]:
            shop.later(("answer", request.conversation))
        await asyncio.sleep(0.1)
    else:
        if is_approved := random.random() < 0.75:
            _note_approval(shop, conversation, pending)
        await (session.approve(pending.id) if is_approved else session.deny(pending.id, "no"))
    if conversation.kind == "scope":
        shop.later(("run", conversation))
    elif not shop.scenario.runners:
        shop.later(("resume", conversation), shop.absence())


async def resolve_all(shop, conversation, session):
    for pending in await session.pending():
        if pending.kind == "unknown_outcome":
            with suppress(NotPending):  # Several calls were held behind one doubt.
                await _resolve(shop, session, pending)


async def _resolve(shop, session, pending):
    while any(request.may_land for request in shop.oracle.under(pending.idempotency_key)):
        await asyncio.sleep(0.5)
    await session.resolve(pending.id, look_up(shop, pending.idempotency_key))


def _note_approval(shop, conversation, pending):
    action = action_of(pending.tool, (pending.held or pending).arguments)
    if pending.held:
        shop.count("person: frees a held call")
        shop.oracle.freed(conversation, action, pending.idempotency_key)
    elif pending.kind == "repeat":
        if pending.earlier:  # Else a power cut has taken the start that held it.
            shop.oracle.freed(conversation, action, pending.earlier.idempotency_key)
    elif "may be a repeat" in pending.message:
        shop.oracle.asked(conversation, action, shop.oracle.quoted_in(pending.message))
    else:
        shop.oracle.approved(conversation, action, pending.arguments["cents"])


ACTIONS = {
    each.__name__: each
    for each in (run, resume, send, cancel, suspend, rewind, compact, withhold, fork, answer, resolve_all)
}
