"""`crash_test` on resumable tools: steps, waits, undo and background work."""

import itertools
from datetime import UTC, datetime

import pytest

from outlast import Agent, ToolContext, WaitExpired, tool
from outlast.runtime import clock
from outlast.testing import CrashTestFailed, ScriptedModel, crash_test
from tests.support.agents import call


def effect(name, **options):
    async def function(ctx: ToolContext, note: str = ""):
        ctx.deps.append(name)

    return tool(function, name=name, undo=lambda ctx, *_: ctx.deps.append(f"un{name}"), **options)


def shipper(body, **options):
    async def ship(ctx: ToolContext):
        return await body(ctx)

    return Agent(ScriptedModel([call("ship"), *["Done."] * 3]), tools=[tool(ship, resumable=True, **options)])


@pytest.mark.slow
def test_it_crashes_at_every_step_wait_and_undo():
    async def body(ctx):
        pickup = await ctx.callback("pickup")
        await ctx.step("book", effect("book"), note=pickup.token)
        await ctx.sleep("rest", 86_400)
        raise ValueError([await pickup.wait(), await ctx.wait("dock"), await ctx.ask("go", "Go on?", bool)])

    def check(trial):
        assert trial.deps == ["book", "unbook"] and not trial.unknown and not trial.warnings
        assert any("[1, None, False]" in line for line in trial.timeline)

    supply = {"pickup": len, "dock": None, "go": False}
    crashed = {trial.boundary for trial in crash_test(shipper(body), "Go", setup=list, check=check, supply=supply)}
    assert crashed >= {
        *(f"{when} the effect of ship#1/{name}" for when in ("before", "after") for name in ("book", "undo book")),
        *(f"before call_result of ship#1/{name}" for name in ("rest", "pickup answer", "dock", "go")),
    }
    assert abs(clock.now() - datetime.now(UTC)).total_seconds() < 3600


def test_a_step_that_is_wrongly_marked_retry_is_caught_in_the_background_too():
    agent = shipper(lambda ctx: ctx.step("book", effect("book", if_interrupted="retry")), background=True)
    with pytest.raises(CrashTestFailed, match="ship#1/book ran twice") as caught:
        crash_test(agent, "Go", setup=list, check=lambda trial: trial.deps == ["book"])
    assert all(trial.deps == ["book", "book"] for trial in caught.value.failures)


def test_a_wait_that_is_not_supplied_expires_or_is_named():
    async def body(ctx):
        try:
            await ctx.wait("dock", timeout=60)
        except WaitExpired:
            await ctx.wait("never")

    with pytest.raises(CrashTestFailed, match=r"supply=\{'never'"):
        crash_test(shipper(body), "Go")


def test_a_body_whose_arguments_differ_fails_with_a_warning():
    numbers = itertools.count()
    agent = shipper(lambda ctx: ctx.step("book", effect("book"), note=str(next(numbers))))
    with pytest.warns(match="differs when it runs again"), pytest.raises(CrashTestFailed, match="same on every run"):
        crash_test(agent, "Go", setup=list, only="after call_result of ship#1/book")


def test_a_body_that_takes_another_path_gets_a_warning():
    async def body(ctx):
        if not ctx.deps:  # It reads the world outside a step.
            await ctx.step("book", effect("book"))

    with pytest.warns(match="without reaching the step 'book'"):
        crash_test(shipper(body), "Go", setup=list, only="after call_result of ship#1/book")
