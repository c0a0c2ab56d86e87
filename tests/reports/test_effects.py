"""Reading the ledger: `outlast.effects`, the command and the route."""

import asyncio
import csv
import io
import json
from datetime import datetime

import pytest
from typer.testing import CliRunner

import outlast
from outlast import Agent, ToolError, UsageError, tool
from outlast.admin.salvage.command import salvage
from outlast.cli.commands import app
from outlast.journal import open_store
from outlast.testing import ScriptedModel
from tests.server.chat.desk import serving
from tests.support.agents import call, events_of
from tests.support.partly_done import partly_done


@tool
def refund(order: str) -> str:
    """Refund an order."""
    if order == "none":
        raise ToolError("No such order.")
    return order


def refunding(*orders, chosen=refund, **options):
    replies = [[call("refund", f"c{n}", order=order)] for n, order in enumerate(orders)]
    return Agent(ScriptedModel([*replies, "Done."]), tools=[chosen], **options)


async def listed(store, words="", **filters):
    found = await outlast.effects(words, store=store, **filters)
    return [(each.tool, each.arguments, each.state, each.output) for each in found]


async def test_an_effect_says_what_ran_and_who_approved_it(any_store):
    agent = refunding("4711", "none", chosen=tool(approval=lambda args: args["order"] == "4711")(refund.function))
    session = agent.session("s", store=any_store, context={"customer": "Zoë"})
    [asked] = (await session.run("Go.")).pending
    assert await listed(any_store) == []
    await session.approve(asked.id, by="maria", arguments={"order": "4712"})
    await session.resume()
    assert await listed(any_store, "ZOË") == [
        ("refund", {"order": "none"}, "failed", "The call failed: No such order."),
        ("refund", {"order": "4712"}, "done", "4712"),
    ]
    [paid] = await outlast.effects(store=any_store, by="maria")
    assert isinstance(paid, outlast.Effect) and (paid.approved_by, paid.context) == (("maria",), {"customer": "Zoë"})
    assert await listed(any_store, "4711") == []


async def test_withheld_text_is_neither_shown_nor_found_even_in_a_sub_agent(tmp_path):
    helper = refunding("private", name="helper")
    session = Agent(ScriptedModel([[call("helper", message="Refund.")], "Done."]), subagents=[helper]).session(
        "s", store=tmp_path
    )
    await session.run("Go.")
    assert len(await listed(tmp_path, "private")) == 1
    await session.withhold((await events_of(session, "reply"))[0].seq)
    assert (await listed(tmp_path), await listed(tmp_path, "private")) == ([("refund", {}, "done", None)], [])


async def test_a_callbacks_token_is_masked(tmp_path):
    token = f"s~cb{'7' * 32}"
    await refunding(token).run("Go.", session="s", store=tmp_path)
    assert await listed(tmp_path) == [("refund", {"order": "s~[masked]"}, "done", "s~[masked]")]
    assert await listed(tmp_path, "7" * 32) == []


@pytest.mark.parametrize("nested", [False, True])
async def test_the_steps_that_a_person_has_undone_are_undone(tmp_path, nested):
    async def states():
        return [(tool, state) for tool, _, state, _ in reversed(await listed(tmp_path))]

    _, session, id = await partly_done(tmp_path, mail=False, nested=nested)
    assert await states() == [("ship", "unknown"), ("sold_out", "failed"), ("book", "done"), ("bill", "done")]
    await session.undo(id)
    steps, undos = [("book", "undone"), ("bill", "undone")], [("bill", "done"), ("book", "done")]
    assert await states() == [("ship", "failed"), ("sold_out", "failed"), *steps, *undos]


@pytest.mark.parametrize(
    "bad", [{"words": "?!"}, {"words": 7}, {"state": "nice"}, {"limit": 0}, {"since": datetime(2030, 1, 1)}]
)
async def test_a_bad_search_is_refused(tmp_path, bad):
    with pytest.raises(UsageError):
        await outlast.effects(store=tmp_path, **bad)


FORMULAS = ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", "a;=1", "a\n=1"]


async def test_the_command_pages_and_its_csv_holds_no_formula(tmp_path):
    await refunding(*FORMULAS, "\x1b[2J").run("Go.", session="s", store=tmp_path)

    async def run(*arguments):
        return await asyncio.to_thread(CliRunner().invoke, app, ["effects", "--store", str(tmp_path), *arguments])

    shown = await run("--limit", "1")
    assert "done     refund" in shown.stdout and "\x1b" not in shown.stdout and "--after" in shown.stderr
    first = json.loads((await run("--json", "--limit", "1", "--since", "2020-01-01")).stdout)
    rows = list(csv.DictReader(io.StringIO((await run("--csv", "--after", first["next"])).stdout)))
    assert [row["output"] for row in reversed(rows)] == [
        "'=1+1", "'+1", "'-1", "'@SUM(A1)", "'\t'=1", "a;'=1", "a\n'=1",
    ]  # fmt: skip
    assert isinstance((await run("--until", "soon")).exception, UsageError)


async def test_the_route_pages_as_json_and_csv(tmp_path):
    await (agent := refunding("1", "2", "3")).run("Go.", session="s", store=tmp_path)
    async with serving(tmp_path, [agent], token="t") as client:
        http = client("t")
        first = (await http.get("/effects", params={"limit": 1, "tool": "refund"})).json()
        second = await http.get("/effects", params={"limit": 1, "after": first["next"], "format": "csv"})
        last = (await http.get("/effects", params={"after": second.headers["Outlast-Next"]})).json()
        bad = [await http.get("/effects", params=each) for each in ({"after": "x"}, {"since": "2030-01-01"})]
    [row] = csv.DictReader(io.StringIO(second.text))
    assert (first["effects"][0]["output"], row["output"], last["effects"][0]["output"]) == ("3", "2", "1")
    assert last["next"] is None and {response.status_code for response in bad} == {422}


async def test_a_fork_and_a_salvage_add_no_effect_and_a_salvage_can_stand_in_for_its_source(tmp_path):
    session = refunding("1").session("s", store=tmp_path)
    await session.run("Go.")
    with pytest.raises(outlast.ModelError):
        await session.run("Again.")
    await session.fork((await events_of(session, "checkpoint"))[-1].seq, "fork")
    await salvage(store := open_store(tmp_path), "s")
    await salvage(store, "s-salvaged")
    assert [each.session_id for each in await outlast.effects(store=store)] == ["s"]
    (tmp_path / "s.jsonl").unlink()
    assert await listed(store) == [("refund", {"order": "1"}, "done", "1")]
