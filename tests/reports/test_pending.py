"""The library, the command, the API and the page offer the same things to decide."""

import asyncio
import json
from datetime import timedelta

import pytest

from outlast import Agent, ToolCall, tool
from outlast.cli import reading
from outlast.guard import Guard, Held
from outlast.testing import Clock, ScriptedModel
from tests.server.chat.desk import serving


@tool(approval=True, approval_timeout=60)
def pay() -> str:
    return "Paid."


async def waiting_scope(store):
    guard = Guard(store=store)
    with pytest.raises(Held):
        await guard.call(pay, {}, scope="s")
    return guard.session("s")


async def waiting_turn(store):
    session = Agent(ScriptedModel([ToolCall("1", "pay", {})]), tools=[pay]).session("s", store=store)
    await session.run("Go.")
    return session


async def printed(capfd, command, *arguments, **options):
    capfd.readouterr()
    await asyncio.to_thread(command, *arguments, **options)
    return capfd.readouterr().out


@pytest.mark.parametrize("make", [waiting_scope, waiting_turn])
async def test_nothing_offers_an_expired_approval(tmp_path, capfd, make):
    async def counts():
        shown = json.loads(await printed(capfd, reading.show, session.id, store=str(tmp_path), as_json=True))
        detail = (await http.get(f"/sessions/{session.id}")).json()
        return {
            "library": len(await session.pending()),
            "show": len(shown["pending"]),
            "show's count": shown["undecided"],
            "ls": (await printed(capfd, reading.ls, store=str(tmp_path))).count("1 to decide"),
            "api": len(detail["pending"]),
            "api's count": detail["undecided"],
            "api's list": (await http.get("/sessions")).json()["sessions"][0]["undecided"],
            "page": (await http.get("/view/")).json()["view"].count('<article class="card'),
            "page's list": (await http.get("/view/sessions")).json()["view"].count("1 to decide"),
        }

    with Clock() as clock:
        session = await make(tmp_path)
        async with serving(tmp_path, None, token="t") as client:
            http = client("t")
            before = await counts()
            clock.advance(timedelta(seconds=61))
            assert (before, await counts()) == (dict.fromkeys(before, 1), dict.fromkeys(before, 0))


async def test_show_advises_resume_only_for_a_session_that_takes_it(tmp_path, capfd):
    scope = await waiting_scope(tmp_path)
    clerk = Agent(ScriptedModel([ToolCall("1", "pay", {})]), name="clerk", description="Pays.", tools=[pay])
    root = Agent(ScriptedModel([ToolCall("1", "clerk", {"message": "Go."})]), subagents=[clerk])
    [pending] = (await root.session("root", store=tmp_path).run("Go.")).pending
    for id, advised in [("root", True), (pending.session_id, False), (scope.id, False)]:
        assert ("outlast resume" in await printed(capfd, reading.show, id, store=str(tmp_path))) == advised
