"""A tool of each policy, acting on a service that remembers every effect. `ctx.deps` is the world."""

import asyncio
from typing import NamedTuple

from outlast import Happened, NotHappened, OutcomeUnknown, ToolContext, tool
from tests.simulation.loop import current
from tests.simulation.oracle import RESULT_SECONDS


class Kind(NamedTuple):
    name: str
    policy: str = "report"
    identity: tuple | None = None
    verified: bool = False
    approved_above: int | None = None
    timeout: float | None = None

    def needs_approval(self, arguments):
        return self.approved_above is not None and arguments["cents"] > self.approved_above


KINDS = (
    Kind("pay"),
    Kind("ship", identity=("order",), timeout=0.5),
    Kind("put", "retry", timeout=0.5),
    Kind("book", "retry", identity=("order",)),
    Kind("store", "retry", verified=True, approved_above=2),
    Kind("wire", "ask", timeout=0.5),
    Kind("sell", "ask", identity=("order",), verified=True),
    Kind("mail", verified=True, timeout=0.5),
    Kind("refund", identity=("order",), approved_above=1),
)


LOST = (ConnectionResetError, OutcomeUnknown)


def truth(world, key):
    """What an honest look at the service shows: Happened, NotHappened, or None while a call may still land."""
    runs = world.oracle.runs_by_key.get(key, ())
    if any(run.acted for run in runs):
        return Happened(world.unique("found"))
    return None if any(run.running for run in runs) else NotHappened()


async def _verify(ctx, arguments):
    world = ctx.deps
    world.oracle.user_code()
    await asyncio.sleep(world.pause())
    if world.fault("verify: cannot tell"):
        return None
    if world.fault("verify: raises"):
        raise RuntimeError("the service is down")
    found = truth(world, ctx.idempotency_key)
    runs = world.oracle.runs_by_key.get(ctx.idempotency_key, ())
    # A real one cannot see a call that was left running, so the runtime must not believe it then. It can only know
    # to if the disk let it say so.
    if found is None and all(not run.process.troubled and len(run.call.starts) == 1 for run in runs if run.running):
        found = NotHappened() if len(runs) == 1 else None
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
        await asyncio.sleep(world.random.choice((0.1, 1.1, 2.5)))
        return True
    return False


def _make(kind):
    async def act(order: int, cents: int, ctx: ToolContext) -> str:
        world, process = ctx.deps, current.get()
        arguments = {"order": order, "cents": cents}
        run = world.oracle.tool_began(kind, ctx.session_id, arguments, ctx.idempotency_key, ctx.attempt)
        world.trace("tool", "begins", run.call, ctx.attempt)
        stubborn, output = world.random.random() < 0.3, world.unique("done")
        try:
            late = await _work(world, stubborn)
            if world.fault("tool: unknown before its effect"):
                raise ConnectionResetError
            failed = not late and world.fault("tool: fails")
            if not failed:
                process.point()
                world.oracle.tool_acted(kind, run)
                world.trace("tool", "acts", run.call)
                process.point()
                late = late or await _work(world, stubborn)
                if world.fault("tool: unknown after its effect"):
                    raise OutcomeUnknown("no answer")
            run.output = output
            if not late:
                world.loop.call_later(RESULT_SECONDS, world.oracle.result_due, run)
            if failed:
                raise ValueError(output)
            return output + " and more" * 60 if world.fault("tool: long result") else output
        finally:
            run.ended = True

    def approval(arguments):
        current.get().oracle.user_code()
        return kind.needs_approval(arguments)

    return tool(
        act,
        name=kind.name,
        if_interrupted=kind.policy,
        identity=kind.identity,
        verify=_verify if kind.verified else None,
        approval=approval,
        timeout=kind.timeout,
    )


TOOLS = [_make(kind) for kind in KINDS]
