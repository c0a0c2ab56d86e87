"""A resumable tool whose body follows the plan of its deploy: steps, sleeps, signals, callbacks and questions."""

import asyncio
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from outlast import StepFailed, ToolContext, WaitExpired, tool
from tests.simulation.business import LINES
from tests.simulation.kinds import Kind
from tests.simulation.loop import current
from tests.simulation.tools import tool_of
from tests.simulation.waits import EXPIRED

WORKFLOW, SIGNAL = "fulfil", "go"


class Plan(NamedTuple):
    stages: tuple
    """Each a function below, with the number that names it."""
    step: Kind
    bug: str | None = None
    """What a bad deploy got wrong."""


class Stage(NamedTuple):
    """One stage of one run of the body."""

    ctx: ToolContext
    plan: Plan
    order: int
    cents: int
    number: int

    @property
    def name(self):
        return f"stage {self.number}"

    @property
    def timeout(self):
        return (None, 0.05, 1)[(self.order + self.number) % 3]

    def pay(self, part=0):
        line, cents = self.order * LINES + self.number * 2 + part, self.cents + (self.plan.bug == "other arguments")
        return self.ctx.step(f"line {line}", tool_of(self.plan.step), order=line, cents=cents)

    def got(self, value, address=None):
        self.ctx.deps.waits.got(self.ctx.idempotency_key, self.name, value, address)

    async def receive(self, wait, address=None):
        try:
            value = await wait
        except WaitExpired:
            value = EXPIRED
        self.got(value, address)
        return value


async def pay(stage):
    stage.got(output := await stage.pay())
    return output


async def try_to_pay(stage):
    with suppress(StepFailed):
        await stage.pay()


async def pay_two(stage):
    stage.got(outputs := await asyncio.gather(stage.pay(0), stage.pay(1)))
    return outputs


async def sleep(stage):
    waits, seconds = stage.ctx.deps.waits, stage.timeout or 4
    waits.fell_asleep(stage.order, stage.name)
    await stage.ctx.sleep(stage.name, seconds)
    waits.woke(stage.order, stage.name, seconds)


async def pay_while_sleeping(stage):
    await asyncio.gather(pay(stage), sleep(stage))


async def wait_for_signal(stage):
    value = await stage.receive(stage.ctx.wait(SIGNAL, stage.timeout))
    if value != EXPIRED:
        stage.ctx.deps.waits.took_signal(value, f"{stage.name} of order {stage.order}")


async def race(stage):
    """The loser is cancelled. If that is the wait for a signal, the signal must stay queued."""
    branches = [asyncio.ensure_future(branch(stage)) for branch in (wait_for_signal, sleep)]
    try:
        await asyncio.wait(branches, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for branch in branches:
            branch.cancel()
    await next(branch for branch in branches if branch.done())


async def wait_for_callback(stage):
    callback = await stage.ctx.callback(stage.name)
    stage.ctx.deps.waits.token_handed_out(callback.token, stage.order)
    await stage.receive(callback.wait(stage.timeout), callback.token)
    return callback.token  # It ends up in the call's result, where the model must not see it.


async def ask(stage):
    question = f"May {stage.name} of order {stage.order} go on?"
    await stage.receive(stage.ctx.ask(stage.name, question, timeout=stage.timeout))


async def fail_if_cheap(stage):
    if stage.cents < 3:
        raise ValueError("out of stock")


STAGES = (
    pay, pay, try_to_pay, pay_two, sleep, pay_while_sleeping, wait_for_signal, race, wait_for_callback, ask,
    fail_if_cheap, fail_if_cheap,
)  # fmt: skip


def new_plan(step, random):
    favourites = random.sample(STAGES, 3)
    return Plan(tuple(enumerate([pay, *random.choices(favourites, k=random.randint(1, 4))])), step)


def replanned(plan, random, change=None):
    """The body's next version, and what changed."""
    if plan.bug:
        return plan._replace(bug=None), "mends a body"
    if change == "breaks a body" or random.random() < 0.5:
        return plan._replace(bug=random.choice(("other arguments", "raises"))), "breaks a body"
    at = random.randint(0, len(plan.stages))
    return plan._replace(stages=(*plan.stages[:at], (len(plan.stages), pay), *plan.stages[at:])), "adds a step"


async def _body(order: int, cents: int, ctx: ToolContext) -> str:
    world, plan = ctx.deps, current.get().plan
    world.oracle.body_entered(ctx.call_id)
    world.waits.body_entered(order, ctx.idempotency_key)
    if plan.bug == "raises":
        raise NameError("a bad deploy")
    try:
        notes = [await stage(Stage(ctx, plan, order, cents, number)) for number, stage in plan.stages]
    except Exception:
        world.business.order_failed(order)
        raise
    result = f"receipt {order}/0. {world.unique('end')} {notes}"
    world.business.order_completed(result)
    return result


@cache
def workflow_tool(background):
    return tool(_body, name=WORKFLOW, resumable=True, background=background)
