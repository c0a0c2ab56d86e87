"""Tools that pay orders over a network that delays, repeats and loses requests. `ctx.deps` is the world."""

import asyncio
from functools import cache

from outlast import Happened, NotHappened, OutcomeUnknown, ToolContext, tool
from outlast.errors import ToolError
from tests.simulation.business import Request
from tests.simulation.loop import current
from tests.simulation.oracle import RESULT_SECONDS

LATE_RESULT_SECONDS = 2
"""Ample for a process to post the result of a tool that it had given up, and for the writer to read it."""


class Declined(ValueError):
    """The service refused, so nothing happened."""


class Garbled(Exception):
    """The service's answer could not be read."""


LOST = (ConnectionResetError, OutcomeUnknown, Garbled, Declined, ToolError)


def look_up(world, key, service=None):
    """What a service's ledger shows now. It cannot show a request that is still on its way."""
    paid = [r for r in world.business.under(key) if r.receipt and service in (None, r.tool.service)]
    return Happened(paid[0].receipt) if paid else NotHappened()


async def _verify(kind, ctx):
    world, key = ctx.deps, ctx.idempotency_key
    world.oracle.user_code()
    await asyncio.sleep(world.pause())
    if world.fault("verify: cannot tell"):
        return None
    if world.fault("verify: raises"):
        raise RuntimeError("the service is down")
    found = look_up(world, key, kind.service)
    if isinstance(found, NotHappened):
        # Outlast must distrust this answer while the function still runs. It can know to only if the disk let the
        # function's process say so.
        if any(request.running and request.process.troubled for request in world.business.under(key)):
            return None
        world.business.verify_found_nothing(kind, key)
    world.trace("verify", "at", kind.service, "finds", found, "under", key[:8])
    await asyncio.sleep(world.pause())
    return found


async def _work(world, stubborn):
    """Take some time, and return whether that was interrupted in vain."""
    try:
        await asyncio.sleep(RESULT_SECONDS + 1 if world.fault("tool: slow") else world.pause())
    except asyncio.CancelledError:
        world.count("tool: interrupted")
        if not stubborn:
            raise
        world.count("tool: ignores the interruption")
        await asyncio.sleep(world.random.choice((0.1, 1.1, 1.6, 2.5)))
        return True
    return False


def _land(world, request, run):
    world.trace("LANDS", request)
    request.delay = None
    world.business.landed(request)
    world.oracle.tool_acted(run)


def _send(world, request, run):
    if world.fault("network: request lands late"):
        request.delay = world.random.choice((0.05, 0.6, 0.6, 2))
        world.outside(request.delay, _land, world, request, run)
        return
    _land(world, request, run)
    if request.tool.honours_keys and world.fault("network: request lands twice"):
        world.outside(world.random.choice((0.05, 2)), world.business.landed, request)


def _lose_the_answer(world, kind):
    if not kind.fails_on:
        raise world.random.choice((OutcomeUnknown, ConnectionResetError, Garbled))("no answer")
    if world.random.random() < 0.5:
        raise Garbled
    raise Declined from ConnectionResetError()


def _hand_in(world, request):
    if not request.process.troubled:
        world.business.receipt_handed_in(request)


async def _pay(kind, ctx, undoes=None, **arguments):
    world, process = ctx.deps, current.get()
    request = Request(kind, arguments, ctx.idempotency_key, process, undoes)
    world.trace("tool", "begins", request, "attempt", ctx.attempt)
    if not kind.read_only:
        world.business.began(request)
    run = world.oracle.tool_began(request, ctx.call_id, ctx.attempt)
    stubborn, output = world.random.random() < 0.5, world.unique("done")
    try:
        late = await _work(world, stubborn)
        if world.fault("tool: unknown before its effect"):
            raise ConnectionResetError
        failed = world.fault("tool: fails")
        if not failed and not kind.read_only:
            process.point()
            _send(world, request, run)
            process.point()
            late = late or await _work(world, stubborn)
            if not request.receipt or world.fault("tool: unknown after its effect"):
                _lose_the_answer(world, kind)
            if undoes and world.fault("undo: unknown after its effect"):
                _lose_the_answer(world, kind)
            output = f"{request.receipt} {output}"
        run.output = output
        if not late:
            world.loop.call_later(RESULT_SECONDS, world.oracle.result_due, run)
        elif request.receipt:
            world.loop.call_later(LATE_RESULT_SECONDS, _hand_in, world, request)
        if failed:
            raise (Declined if kind.fails_on else ToolError)(output)
        return output + " and more" * 60 if world.fault("tool: long result") else output
    finally:
        request.returned = True
        world.trace("tool", "ends", request)


@cache
def tool_of(kind):
    async def first_version(order: int, cents: int, ctx: ToolContext) -> str:
        return await _pay(kind, ctx, order=order, cents=cents)

    async def with_rush(order: int, cents: int, ctx: ToolContext, rush: bool = kind.rush) -> str:
        return await _pay(kind, ctx, order=order, cents=cents, rush=rush)

    async def verify(ctx, arguments):
        return await _verify(kind, ctx)

    async def undo(ctx, arguments, output):
        return await _pay(kind.undo, ctx, undoes=output, **arguments)

    async def approval(arguments):
        current.get().oracle.user_code()
        return kind.needs_approval(arguments)

    function = first_version if kind.rush is None else with_rush
    common = {"name": kind.name, "aliases": kind.aliases, "timeout": kind.timeout, "background": kind.background}
    if kind.read_only:
        return tool(function, read_only=True, **common)
    return tool(
        function,
        **common,
        if_interrupted=kind.policy,
        identity=kind.identity,
        verify=verify if kind.verified else None,
        settle=kind.settle,
        approval=approval,
        approval_timeout=kind.approval_timeout,
        undo=undo if kind.undoable else None,
        fails_on=[Declined] if kind.fails_on else None,
    )
