"""`outlast salvage`: whatever is damaged, the new session runs and repeats no effect."""

import asyncio
import json
import random
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from outlast import (
    Agent,
    Happened,
    JournalDamaged,
    NotHappened,
    OutcomeUnknown,
    Session,
    SessionBusy,
    SessionExists,
    SessionNotFound,
    ToolContext,
    UsageError,
    tool,
)
from outlast.admin.salvage.command import salvage
from outlast.errors import ToolError
from outlast.journal import open_store
from tests.support import forks
from tests.support.agents import Crash, Watched, call
from tests.support.ledger import Ledger, assert_sound, insistent, of_type, read, settle
from tests.support.strict_server import MODELS, PROTOCOLS, StrictServer

ORDERS = ["a", "b", "c", "d", "e"]


def payer(ledger, **options):
    @tool(**options)
    async def pay(order: str, ctx: ToolContext) -> str:
        ledger.add(order, ctx.idempotency_key)
        if order == "b":
            raise OutcomeUnknown
        if order == "crash":
            raise Crash
        return f"paid {order}."

    return pay


@pytest.fixture
def ledger(tmp_path):
    return Ledger(tmp_path / "ledger")


async def paid_once(store, ledger, **options):
    """The lines of a session that paid one order."""
    agent = Agent(Watched([call("pay", order="a")], "Paid."), name="clerk", tools=[payer(ledger, **options)])
    await agent.run("Pay a.", session="s", request_id="mail-1", store=store)
    return (await open_store(store).read("s")).splitlines(keepends=True)


def spoil(lines, *types):
    return b"".join(b"\0\0\0\n" if json.loads(line)["type"] in types else line for line in lines)


def again(ledger, **options):
    """An agent that asks for the same payment until it reads that it was made."""

    def line(request):
        return "Paid." if "paid a." in str(request.messages) else [call("pay", order="a")]

    return Agent(Watched(*[line] * 9), name="clerk", tools=[payer(ledger, **options)])


def outlast(*arguments):
    command = [Path(sys.executable).with_name("outlast"), "salvage", *map(str, arguments)]
    return forks.run(command, capture_output=True, text=True)


def damages(data, rng):
    lines = data.splitlines(keepends=True)
    for at in range(len(lines)):
        yield b"".join([*lines[:at], lines[at][: len(lines[at]) // 2], b"\n", *lines[at + 1 :]])
    for _ in range(30):
        start, (here, there) = rng.randrange(len(data)), sorted(rng.sample(range(len(lines) - 1), 2))
        size = min(rng.choice([1, 40, 400, 4000]), len(data) - start)
        yield rng.choice(
            [
                data[:start] + b"\0" * size + data[start + size :],
                b"".join(lines[:here] + lines[there:]),
                b"".join(lines[:there] + lines[here:]),
                b"".join(lines[:here] + lines[here : there + 1][::-1] + lines[there + 1 :]),
                b"".join([line for line in lines[:-1] if rng.random() < 0.8] + lines[-1:]),
            ]
        )


@pytest.mark.slow
@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_damage_anywhere_leaves_a_session_that_runs_and_repeats_nothing(protocol, tmp_path, ledger, monkeypatch):
    with StrictServer(insistent(["a"]), thinking=True) as server:
        server.patch(monkeypatch)
        agent = Agent(MODELS[protocol], tools=[payer(ledger)])
        session = agent.session("s", store=tmp_path)
        await session.run("First. " * 100)
        server.script = insistent(["b", "c"], ["d"])
        await settle(session, ledger, await session.run("Second."))
        assert await session.compact(summarize=False)
        await session.run("Taken back.")
        await session.rewind((await session.checkpoints())[-1])
        server.script = insistent(["e"])
        await session.run("Third.")
        assert ledger.orders() == ORDERS

        original = tmp_path / "s.jsonl"
        for number, data in enumerate(damages(original.read_bytes(), random.Random(protocol))):
            original.write_bytes(data)
            report = await salvage(session.store, "s", f"new{number}", "agent")
            assert report.losses
            assert original.read_bytes() == data

            # It asks for all that the salvaged journal does not show as paid.
            kept = (tmp_path / f"new{number}.jsonl").read_text()
            server.script = insistent(*([order] for order in ORDERS if f"paid {order}." not in kept))
            new = agent.session(report.session_id, store=tmp_path)
            await new.resume()
            result = await new.run("Pay what is left.")
            assert result.status in ("completed", "waiting"), number
            assert ledger.orders() == ORDERS, number
            assert server.refusals == [], number
            await new.cancel()
            assert_sound(tmp_path / f"new{number}.jsonl")


async def test_a_lost_result_is_a_doubt_under_its_original_key_in_any_store(any_store, tmp_path, ledger):
    data = spoil(await paid_once(tmp_path, ledger), "call_result")

    async def chunks():
        yield data

    store = open_store(any_store)
    await store.create("s", chunks())
    with pytest.raises(JournalDamaged):
        await Session("s", store=store).pending()
    done = outlast("s", "--store", any_store, "--json")
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report["losses"][0]["line"] == data.split(b"\n").index(b"\0\0\0") + 1
    assert [(doubt["tool"], doubt["arguments"]) for doubt in report["doubts"]] == [("pay", {"order": "a"})]
    assert await store.read("s") == data

    session = again(ledger).session("s-salvaged", store=store)
    assert (await session.run("Pay a.", request_id="mail-1")).output == "Paid."
    result = await session.run("Again.")
    assert [pending.idempotency_key for pending in result.pending] == [ledger.entries()[0][1]]
    assert (await settle(session, ledger, result)).status == "completed"
    assert ledger.orders() == ["a"]


async def test_a_hidden_call_holds_every_tool_until_a_person_answers(tmp_path, ledger):
    lines = await paid_once(tmp_path, ledger)
    (tmp_path / "s.jsonl").write_bytes(spoil(lines, "reply", "call_started", "call_result"))
    assert "Every tool is held" in outlast("s", "--store", tmp_path).stdout
    session = again(ledger, if_interrupted="retry").session("s-salvaged", store=tmp_path)
    [pending] = (await session.run("Again.")).pending
    assert (pending.tool, pending.held.name) == ("*", "pay")
    await session.resolve(pending.id, Happened("paid a."))
    assert (await session.resume()).status == "completed"
    assert ledger.orders() == ["a"]


async def test_a_zeroed_end_may_hide_calls(tmp_path, ledger):
    lines = await paid_once(tmp_path, ledger)
    (tmp_path / "s.jsonl").write_bytes(b"".join(lines[:4]) + b"\0" * 900)
    assert [doubt.tool for doubt in (await salvage(open_store(tmp_path), "s")).doubts] == ["*"]


async def test_a_lost_key_frees_no_repeat_by_retry_or_verify(tmp_path, ledger):
    def by_key(ctx, arguments):
        return Happened() if ("a", ctx.idempotency_key) in ledger.entries() else NotHappened()

    options = {"if_interrupted": "retry", "settle": 0, "verify": by_key}
    (tmp_path / "s.jsonl").write_bytes(
        spoil(await paid_once(tmp_path, ledger, **options), "session_start", "call_result")
    )
    with pytest.raises(UsageError, match="--agent-name"):
        await salvage(open_store(tmp_path), "s")
    await salvage(open_store(tmp_path), "s", agent="clerk")
    result = await again(ledger, **options).run("Again.", session="s-salvaged", store=tmp_path)
    assert result.status == "waiting"
    assert ledger.orders() == ["a"]


async def test_records_that_share_a_line_are_kept(tmp_path, ledger):
    lines = await paid_once(tmp_path, ledger)
    (tmp_path / "s.jsonl").write_bytes(b"".join([lines[0][:-9], *lines[1:5], lines[5][:-1], *lines[6:]]))
    report = await salvage(open_store(tmp_path), "s")
    assert (report.events_read, report.doubts) == (len(lines) - 1, [])
    assert read(tmp_path / "s-salvaged.jsonl")[0]["agent"] == "clerk"


async def test_a_failed_retry_does_not_hide_the_lost_doubt_before_it(tmp_path, ledger):
    @tool(if_interrupted="retry")
    def pay(ctx: ToolContext) -> str:
        ledger.add("a", ctx.idempotency_key)
        raise OutcomeUnknown if ctx.attempt == 1 else ToolError

    await Agent(Watched([call("pay")], "Failed."), tools=[pay]).run("Pay.", session="s", store=tmp_path)
    original = tmp_path / "s.jsonl"
    original.write_bytes(spoil(original.read_bytes().splitlines(keepends=True), "doubt"))
    [doubt] = (await salvage(open_store(tmp_path), "s")).doubts
    assert ledger.entries() == [("a", doubt.key)] * 2


async def test_a_reply_whose_calls_share_an_id_counts_as_unreadable(tmp_path, ledger):
    records = [json.loads(line) for line in await paid_once(tmp_path, ledger)]
    of_type(records, "reply")[0]["parts"] *= 2
    (tmp_path / "s.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    assert [doubt.tool for doubt in (await salvage(open_store(tmp_path), "s")).doubts] == ["*"]


async def test_a_history_whose_first_message_is_lost_still_starts_with_the_user(tmp_path):
    agent = Agent(Watched("One.", "Two."))
    await agent.session("s", store=tmp_path).send("Hello.")
    await agent.session("s", store=tmp_path).resume()
    original = tmp_path / "s.jsonl"
    original.write_bytes(spoil(original.read_bytes().splitlines(keepends=True), "message"))
    await salvage(open_store(tmp_path), "s")
    await agent.run("More.", session="s-salvaged", store=tmp_path)
    assert agent.model.seen.startswith("[Outlast] A message is lost here.\nOne.")


@pytest.mark.parametrize("lost", ["configured", "doubt", "the child"])
async def test_unknown_calls_of_children_carry_over(lost, tmp_path, ledger):
    script = Watched([call("pay", order="b")], [call("pay", order="crash")])
    child = Agent(script, name="helper", tools=[payer(ledger, identity=["order"])])
    with suppress(Crash):
        await Agent(Watched([call("helper", message="Pay.")]), subagents=[child]).run("Go", session="s", store=tmp_path)
    original = tmp_path / "s.jsonl"
    original.write_bytes(spoil(original.read_bytes().splitlines(keepends=True), lost))
    if lost == "the child":
        next(tmp_path.glob("helper-*.jsonl")).unlink()
    await salvage(open_store(tmp_path), "s")
    pending = await Session("s-salvaged", store=tmp_path).pending()
    keys = {(p.arguments["order"], p.idempotency_key) for p in pending if p.tool == "pay"}
    assert keys == set(ledger.entries()[: 1 if lost == "the child" else 2])
    assert {p.tool for p in pending} >= ({"helper", "*"} if lost == "the child" else {"helper"})


async def test_a_cancel_and_a_message_in_the_inbox_and_a_withheld_item_carry_over(tmp_path, ledger):
    agent = Agent(Watched([call("pay", order="a")], "Hello."), tools=[payer(ledger, approval=True)])
    session = agent.session("s", store=tmp_path)
    await session.run("Poison.")
    turn = of_type(read(tmp_path / "s.jsonl"), "turn_start")[0]["seq"]
    await session.withhold(turn)
    writer = await session.store.acquire("s")
    await session.cancel()
    await session.send("Greet me.")
    await writer.release()
    original = tmp_path / "s.jsonl"
    original.write_bytes(spoil(original.read_bytes().splitlines(keepends=True), "configured"))
    assert (await salvage(session.store, "s")).doubts == []
    assert (await agent.session("s-salvaged", store=tmp_path).resume()).output == "Hello."
    assert "Greet me." in agent.model.seen and "[not_started]" in agent.model.seen
    assert "Poison." not in agent.model.seen


async def test_mail_that_cannot_be_read_is_reported_and_salvage_keeps_the_rest(tmp_path):
    agent = Agent(Watched("One.", "Two."))
    session = agent.session("s", store=tmp_path)
    await session.run("Go.")
    await session.store.post("s", b'{"type":"mesage"}')
    await session.send("Again.")
    before = (tmp_path / "s.jsonl").read_bytes()
    with pytest.raises(JournalDamaged, match=r"inbox of session s is damaged.*outlast salvage"):
        await session.resume()
    assert (tmp_path / "s.jsonl").read_bytes() == before
    assert [loss.problem for loss in (await salvage(session.store, "s")).losses] == [
        "item 1 of its inbox cannot be read"
    ]
    assert (await agent.session("s-salvaged", store=tmp_path).resume()).output == "Two."


async def test_a_fork_or_import_with_any_line_lost_keeps_its_doubt(tmp_path, ledger, monkeypatch):
    def asks(order):
        function = {"name": "pay", "arguments": json.dumps({"order": order})}
        return {"role": "assistant", "tool_calls": [{"id": order, "type": "function", "function": function}]}

    history = [{"role": "user", "content": "Pay."}, asks("z"), {"role": "tool", "tool_call_id": "z", "content": "ok"}]
    with StrictServer() as server:
        server.patch(monkeypatch)
        agent = Agent(MODELS["anthropic"], tools=[payer(ledger)])
        source = agent.session("imported", store=tmp_path)
        await source.import_history([*history, asks("a")], format="openai-chat")
        await source.resume()
        await source.run("Hello.")
        await source.fork((await source.checkpoints())[-1], "fork")
        server.script = insistent(["a"])
        for id in ("imported", "fork"):
            lines = (tmp_path / f"{id}.jsonl").read_bytes().splitlines(keepends=True)
            for at in range(len(lines)):
                (tmp_path / f"{id}.jsonl").write_bytes(b"".join([*lines[:at], b"?\n", *lines[at + 1 :]]))
                await salvage(source.store, id, f"{id}{at}", "agent")
                assert (await agent.run("Pay a.", session=f"{id}{at}", store=tmp_path)).status == "waiting"
        assert (server.refusals, ledger.orders()) == ([], [])


async def test_refusals_make_no_session(any_store, ledger):
    store = open_store(any_store)
    with pytest.raises(SessionNotFound):
        await salvage(store, "s")
    lines = await paid_once(any_store, ledger)
    writer = await store.acquire("s")
    with pytest.raises(SessionBusy):
        await salvage(store, "s")
    await writer.release()
    with pytest.raises(SessionExists):
        await salvage(store, "s", "s")

    async def newer():
        yield lines[0].replace(b'"format":3', b'"format":99')

    await store.create("newer", newer())
    done = await asyncio.to_thread(outlast, "newer", "--store", any_store)
    assert (done.returncode, "upgrade it" in done.stderr) == (1, True)
    assert [summary.id for summary in await store.summaries()] == ["newer", "s"]
