"""People who answer what a session asks, through the public API. They are honest, but may be slow or hasty."""

import asyncio

from outlast import Happened, NotHappened, UsageError
from tests.simulation.tools import look_up
from tests.simulation.workflows import WORKFLOW


async def answer_one(world, session, pending):
    random = world.random
    await asyncio.sleep(world.pause() * random.choice((1, 1, 20)))
    world.business.shown(pending)
    if pending.kind == "question":
        value = world.unique("reply")
        await session.answer(pending.id, value)
        world.count("person: answers a question")
        world.oracle.answered(pending.id, "answer", value=value)
    elif pending.undoable and random.random() < world.scenario.undoing:
        await _undo(world, session, pending)
    elif pending.kind == "approval" or (pending.held and random.random() < world.scenario.freeing):
        await _decide(world, session, pending, approved=random.random() < 0.7)
    elif found := _find_out(world, pending):
        if "deny to" in pending.message and not pending.held and isinstance(found, NotHappened):
            await _try_again_or_give_up(world, session, pending)
            return
        await session.resolve(pending.id, found, follow_up=not world.calm and random.random() < 0.3)
        world.count("person: resolves")
        fields = {"happened": True, "content": found.output} if isinstance(found, Happened) else {"happened": False}
        world.oracle.answered(pending.id, "resolution", **fields)


async def _decide(world, session, pending, approved):
    in_time = pending.expires_at is None or world.time() <= world.oracle.deadline(pending)
    edit = None
    if approved and pending.held:
        world.business.freed(pending.arguments, pending.held.arguments)
    elif approved and world.oracle.asks_about_a_repeat(pending.id):
        world.business.freed(pending.arguments, pending.arguments)
    elif approved:
        edit = _perhaps_edit(world, pending)
        if in_time:
            world.business.approved(edit or pending.arguments)
    world.oracle.deciding(pending.id, (pending.held or pending).arguments)
    try:
        await (session.approve(pending.id, arguments=edit) if approved else session.deny(pending.id, "no"))
    except UsageError:
        if pending.held or not world.oracle.calls[pending.id.partition(".")[0]].decisions:
            raise
        return  # A colleague approved it, so it can no longer be edited, or the id now names its unknown outcome.
    world.count(f"person: {'approves' if approved else 'denies'}")
    world.oracle.answered(pending.id, "decision", approved=approved)


async def _undo(world, session, pending):
    world.business.undo_asked(pending.arguments["order"])
    try:
        await session.undo(pending.id)
    except UsageError:  # A step or an undo is in doubt, or a repeat has taken the steps over.
        world.count("person: is refused an undo")
        return
    world.count("person: undoes")
    world.business.undo_accepted(pending.arguments["order"])


def _perhaps_edit(world, pending):
    """Not in the background: there, a model's repeat of the original arguments would rightly be a new action."""
    if world.scenario.background or world.scenario.talks or world.random.random() < 0.75:
        return None
    world.count("person: edits")
    return pending.arguments | {"cents": pending.arguments["cents"] + 1}


async def _try_again_or_give_up(world, session, pending):
    """For an undo that did not finish, or a body that no longer fits its journal."""
    again = world.random.random() < 0.6
    await (session.approve(pending.id) if again else session.deny(pending.id, "leave it"))
    world.count(f"person: {'tries again' if again else 'gives up'}")
    world.oracle.answered(pending.id, "resolution", happened=not again)


def _find_out(world, pending):
    """What the services show, or None if a careful person would wait for a request that may still land."""
    if pending.tool == WORKFLOW:
        by_hand = Happened(f"receipt {pending.arguments['order']}/0. I finished it myself.")
        return by_hand if world.random.random() < 0.2 else NotHappened()
    key = pending.idempotency_key
    found = look_up(world, key)
    if isinstance(found, Happened) or not any(request.may_land for request in world.business.under(key)):
        return found
    if not world.fault("person: answers early"):
        return None
    world.business.person_found_nothing(key)
    return found
