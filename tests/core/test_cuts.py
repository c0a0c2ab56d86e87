"""A real journal is cut at every line and inside every line, and each cut is taken up again."""

from itertools import accumulate

import pytest

from outlast import Agent, JournalDamaged, OutcomeUnknown, Session, SessionNotFound, ToolContext, tool
from outlast.testing import ScriptedModel
from tests.support.agents import call
from tests.support.ledger import Ledger, assert_sound, insistent, of_type, read, settle
from tests.support.strict_server import MODELS, StrictServer

BATCHES = (["a"], ["b", "c", "d"])
ORDERS = ["a", "b", "c", "d"]
CASES = [("anthropic", "report"), ("openai-responses", "ask"), ("openai-chat", "retry"), ("anthropic", "verify")]


def make_agent(protocol, kind):
    def pay(order: str, ctx: ToolContext) -> str:
        # A `retry` tool's service drops a key that it has seen.
        if kind != "retry" or (order, ctx.idempotency_key) not in ctx.deps.entries():
            ctx.deps.add(order, ctx.idempotency_key)
        return f"paid {order}."

    def verify(ctx, arguments):
        return ctx.deps.verdict(arguments["order"])

    options = {"settle": 0, "verify": verify} if kind == "verify" else {"if_interrupted": kind}
    return Agent(MODELS[protocol], tools=[tool(pay, approval=lambda args: args["order"] == "d", **options)])


def orders_in(records, type):
    replies = of_type(records, "reply")
    asked = {part["id"]: part["arguments"]["order"] for r in replies for part in r["parts"] if part["kind"] == "call"}
    return {asked[record["call"]] for record in of_type(records, type)}


@pytest.mark.slow
@pytest.mark.parametrize("then", ["resume", "prompt"])
@pytest.mark.parametrize(("protocol", "kind"), CASES)
async def test_every_cut_goes_on_with_each_effect_once(protocol, kind, then, tmp_path, monkeypatch):
    with StrictServer(insistent(*BATCHES), thinking=True) as server:
        server.patch(monkeypatch)
        agent, first = make_agent(protocol, kind), Ledger(tmp_path / "ledger")
        session = agent.session("s", store=tmp_path, deps=first)
        await settle(session, first, await session.run("Pay all. €"))
        assert first.orders() == ORDERS
        data = (tmp_path / "s.jsonl").read_bytes()
        lines = data.splitlines(keepends=True)
        ends = list(accumulate(map(len, lines)))
        # In turn: one byte in, the middle, all but the closing brace, and all but the line feed.
        inside = [
            end - (len(line) - 1, len(line) // 2, 2, 1)[n % 4]
            for n, (end, line) in enumerate(zip(ends, lines, strict=True))
        ]

        for cut in sorted([*ends, *inside]):
            folder = tmp_path / str(cut)
            folder.mkdir()
            (folder / "s.jsonl").write_bytes(data[:cut])
            whole = data[: data.rfind(b"\n", 0, cut + 1) + 1]
            before = read(tmp_path / "s.jsonl")[: whole.count(b"\n")]
            # A call with a result has acted. One with only a start has at a line's end, and has not inside a line.
            acted = orders_in(before, "call_started" if cut in ends else "call_result")
            ledger = Ledger(folder / "ledger")
            for order, key in first.entries():
                if order in acted:
                    ledger.add(order, key)

            session = agent.session("s", store=folder, deps=ledger)
            if not before:
                with pytest.raises(SessionNotFound):
                    await session.resume()
            if then == "resume" and of_type(before, "turn_start"):
                result = await session.resume()
            else:
                result = await session.run("Is all paid?")
            assert (await settle(session, ledger, result)).output == "Done.", cut
            assert ledger.orders() == ORDERS, cut
            assert server.refusals == [], cut
            assert (folder / "s.jsonl").read_bytes().startswith(whole), cut
            started = {record["call"] for record in of_type(before, "call_started")}
            for record in of_type(assert_sound(folder / "s.jsonl"), "call_result"):
                if record.get("outcome") == "unknown":
                    assert record["call"] in started, cut
                elif record.get("outcome") == "not_started" and kind != "verify":
                    assert record["call"] not in started, cut


async def test_a_wait_for_a_doubt_that_is_not_on_record_is_damage(tmp_path):
    @tool(if_interrupted="ask")
    def pay() -> str:
        raise OutcomeUnknown

    await Agent(ScriptedModel([[call("pay")]]), tools=[pay]).run("Pay.", session="s", store=tmp_path)
    path = tmp_path / "s.jsonl"
    path.write_bytes(path.read_bytes().replace(b'"doubt":"', b'"doubt":"x'))
    with pytest.raises(JournalDamaged):
        await Session("s", store=tmp_path).pending()
