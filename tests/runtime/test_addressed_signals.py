"""A signal that names its wait reaches that wait alone."""

import asyncio
import sys

import pytest

from outlast import NotPending, Session, Wait
from outlast.testing import Clock
from tests.support import forks
from tests.support.agents import call
from tests.support.depot import Depot

TWO = [call("ship", order="7"), call("ship", order="8")]


def deploy(depot, timeout=None, **options):
    async def body(ctx):
        return f"got {await ctx.wait('paid', timeout)}"

    return depot.deploy(body, **options)


@pytest.mark.parametrize("nested", [False, True], ids=["root", "sub-agent"])
async def test_it_passes_an_older_wait_and_is_taken_once(any_store, nested):
    session = deploy(depot := Depot(any_store, TWO, "Done."), nested=nested)
    await session.run("Go")
    first, second = await Session("s", store=any_store).waits()
    assert isinstance(second, Wait) and (second.signal, second.arguments) == ("paid", {"order": "8"})
    sent = await asyncio.gather(
        *(session.signal("paid", "eight", wait=second.operation) for _ in range(3)), return_exceptions=True
    )
    assert sorted(type(each).__name__ for each in sent) == ["NoneType", "NotPending", "NotPending"]
    assert (await session.resume()).status == "waiting" and await session.waits() == [first]
    await session.signal("paid", "queued")
    await session.resume()
    assert depot.model.results == ["got queued", "got eight"]


async def test_it_is_never_queued_for_another_wait(tmp_path):
    with Clock() as clock:
        session = deploy(Depot(tmp_path, TWO, TWO, "Done."), timeout=60)
        await session.run("Go")
        first, second = await session.waits()
        for name, wait in (("sent", first.operation), ("paid", "nothing"), ("paid", "")):
            with pytest.raises(NotPending, match="no open wait"):
                await session.signal(name, wait=wait)
        await session.signal("paid", wait=first.operation)
        clock.advance(61)
        with pytest.raises(NotPending, match="expired"):
            await session.signal("paid", wait=second.operation)
        await session.cancel()
        assert (await session.run("Again")).status == "waiting" and len(await session.waits()) == 2


async def test_the_command_line_shows_each_wait_and_signals_one(tmp_path):
    def outlast(*arguments):
        command = [sys.executable, "-m", "outlast.cli", *arguments, "--store", str(tmp_path)]
        return forks.run(command, capture_output=True, text=True, check=True).stdout

    session = deploy(Depot(tmp_path, TWO, "Done."))
    await session.run("Go")
    [line] = [line for line in outlast("show", "s").splitlines() if "--wait" in line and '"8"' in line]
    outlast("signal", "s", "paid", *line.split()[-2:])
    await session.resume()
    assert [wait.arguments for wait in await session.waits()] == [{"order": "7"}]
