"""Sub-agents, approvals, cancels and messages, across real processes that die."""

import asyncio
import random
import re
import time
from collections import Counter
from contextlib import suppress
from itertools import count

import pytest

from outlast import Agent, NotPending, Session, SessionBusy, ToolContext, tool
from outlast.core.state.session import State
from outlast.messages import UserMessage
from outlast.testing import ScriptedModel
from tests.support.agents import Watched, call, events_of, until
from tests.support.ledger import Ledger, assert_sound, of_type
from tests.support.victims import Nursery, fatal_store, wait_until


@pytest.fixture(scope="module")
def nursery():
    with Nursery() as nursery:
        yield nursery


@pytest.fixture
def ledger(tmp_path):
    return Ledger(tmp_path / "ledger")


def payer(ledger, stall=(), **options):
    @tool(**options)
    async def pay(order: str, ctx: ToolContext) -> str:
        ledger.add(order, ctx.idempotency_key)
        if order in stall:
            await asyncio.Event().wait()
        return f"paid {order}."

    return pay


def follow_up(request):
    return [call("child", message="Once more.", agent_id=re.findall(r"agent_id: ([\w-]+)", str(request.messages))[0])]


def family(ledger, stall=()):
    tools = [
        payer(
            ledger,
            stall,
            identity=["order"],
            settle=0,
            verify=lambda ctx, arguments: ledger.verdict(arguments["order"]),
        )
    ]
    grandchild = Agent(ScriptedModel([[call("pay", order="g")], "Dug."]), name="grandchild", tools=tools)
    script = [
        [call("grandchild", "1", message="Dig."), call("pay", order="c")],
        "Found.",
        [call("pay", order="f")],
        "Too.",
    ]
    child = Agent(ScriptedModel(script), name="child", tools=tools, subagents=[grandchild])
    script = [[call("child", "1", message="Look."), call("pay", order="p")], follow_up, "Done."]
    return Agent(ScriptedModel(script), tools=tools, subagents=[child])


async def run_family(store, ledger, die_at=None, stall=()):
    store = fatal_store(store, *die_at) if die_at else store
    return await family(ledger, stall).run("Go.", session="s", request_id="1", store=store)


async def assert_tree_at_rest(folder):
    """Returns the prompts that each agent got. Each has one journal, and each of their handles is parked."""
    prompts = {}
    for path in folder.glob("*.jsonl"):
        records, state = assert_sound(path), State()
        assert records[0]["agent"] not in prompts
        prompts[records[0]["agent"]] = [record["prompt"] for record in of_type(records, "turn_start")]
        for event in await events_of(Session(path.stem, store=folder)):
            state.apply(event)
        assert all(handle.phase == "parked" for handle in state.children)
    return prompts


@pytest.mark.slow
@pytest.mark.parametrize("share", [0, 0.5, 1], ids=["before", "torn", "after"])
async def test_a_tree_killed_at_every_append_does_everything_once(nursery, share, tmp_path):
    for at in count(1):
        folder, ledger = tmp_path / str(at), Ledger(tmp_path / f"{at}.ledger")
        if not nursery.start(run_family, folder, ledger, (at, share)).killed():
            break
        nursery.start(run_family, folder, ledger, (1 + at % 3, 0.5)).killed()  # Its recovery dies too.
        assert (await run_family(folder, ledger)).output == "Done.", at
        assert ledger.orders() == ["c", "f", "g", "p"], at
        prompts = await assert_tree_at_rest(folder)
        assert prompts == {"agent": ["Go."], "child": ["Look.", "Once more."], "grandchild": ["Dig."]}, at
    assert at > 15


async def cancel_family(folder, ledger, share, at):
    store = fatal_store(folder, -1, share)
    session = family(ledger, stall="cgp").session("s", store=store)
    running = asyncio.create_task(session.run("Go."))
    await until(lambda: len(ledger.orders()) == 3)
    store.disk.left = at
    await session.cancel()
    await running


async def cancel_alone(folder, share, at):
    await Session("s", store=fatal_store(folder, at, share)).cancel()


@pytest.mark.slow
@pytest.mark.parametrize("share", [0.5, 1], ids=["torn", "after"])
@pytest.mark.parametrize("writer", ["live", "dead"])
async def test_a_cancel_killed_at_every_append_is_finished_by_resume(nursery, writer, share, tmp_path):
    for at in count(1):
        folder, ledger = tmp_path / str(at), Ledger(tmp_path / f"{at}.ledger")
        if writer == "live":
            canceller = nursery.start(cancel_family, folder, ledger, share, at)
        else:
            victim = nursery.start(run_family, folder, ledger, stall="cgp")
            wait_until(lambda: len(ledger.orders()) == 3)  # noqa: B023
            assert victim.kill()
            canceller = nursery.start(cancel_alone, folder, share, at)
        if not canceller.killed():
            break
        result = await family(ledger).session("s", store=folder).resume()
        if (at, share) == (1, 0.5):  # The cancel itself was torn, and so never made.
            assert (result.status, ledger.orders()) == ("completed", ["c", "f", "g", "p"])
            continue
        assert (result.status, ledger.orders()) == ("cancelled", ["c", "g", "p"]), at
        assert await assert_tree_at_rest(folder) == {"agent": ["Go."], "child": ["Look."], "grandchild": ["Dig."]}
        assert sorted(p.arguments["order"] for p in await Session("s", store=folder).pending()) == ["c", "g", "p"]
    assert at > 4


async def until_crashed(store):
    """A database learns of a death a moment after the kernel."""
    while (await Session("s", store=store).store.summary("s")).state == "running":
        await asyncio.sleep(0.01)


async def test_a_kill_inside_a_grandchild_resumes_it_where_it_was(nursery, any_store, ledger):
    victim = nursery.start(run_family, any_store, ledger, stall="g")
    wait_until(lambda: "g" in ledger.orders())
    assert victim.kill()
    await until_crashed(any_store)
    assert nursery.start(run_family, any_store, ledger).result().output == "Done."
    assert ledger.orders() == ["c", "f", "g", "p"]


async def test_a_cancel_from_outside_stops_the_whole_tree(nursery, any_store, ledger):
    victim = nursery.start(run_family, any_store, ledger, stall="cgp")
    wait_until(lambda: len(ledger.orders()) == 3)
    assert await Session("s", store=any_store).cancel()
    assert victim.result().status == "cancelled"
    assert (await run_family(any_store, ledger)).status == "cancelled"
    assert ledger.orders() == ["c", "g", "p"]
    assert len({pending.session_id for pending in await Session("s", store=any_store).pending()}) == 3


async def converse(store, prompt):
    child = Agent(Watched("First answer.", "Second answer."), name="child")
    parent = Agent(Watched([call("child", message="Look.")], "One.", follow_up, "Two."), subagents=[child])
    await parent.run(prompt, session="s", store=store)
    return child.model.seen, parent.model.results


def test_a_follow_up_from_a_new_process_reaches_the_same_child(nursery, any_store):
    nursery.start(converse, any_store, "Start.").result()
    seen, (first, second) = nursery.start(converse, any_store, "Go on.").result()
    assert seen == "Look.\nFirst answer.\nOnce more."
    assert second == first.replace("First", "Second")


async def ask_approvals(store, ledger):
    tools = [payer(ledger, approval=lambda arguments: arguments["order"] != "free")]
    script = [[call("pay", order, order=order) for order in ("free", "x", "y", "z")], "Paid some."]
    child = Agent(ScriptedModel(script), name="child", tools=tools)
    parent = Agent(ScriptedModel([[call("child", message="Pay.")], "Done."]), subagents=[child])
    return await parent.run("Go.", session="s", store=store)


async def decide(store, id, approve, barrier=None):
    session = Session("s", store=store)
    await session.pending()
    if barrier:
        barrier.add("ready")
        wait_until(lambda: len(barrier.orders()) == 6)
    try:
        await (session.approve(id) if approve else session.deny(id, "No."))
    except NotPending:
        return None
    return approve


def test_parallel_approvals_in_a_child_are_decided_one_by_one_from_new_processes(nursery, any_store, ledger):
    result = nursery.start(ask_approvals, any_store, ledger).result()
    ids = {pending.arguments["order"]: pending.id for pending in result.pending}
    assert (sorted(ids), ledger.orders()) == (["x", "y", "z"], ["free"])
    for order, approve, left, paid in [("z", True, 2, ["z"]), ("x", False, 1, ["z"]), ("y", True, 0, ["y", "z"])]:
        assert nursery.start(decide, any_store, ids[order], approve).result() is approve
        result = nursery.start(ask_approvals, any_store, ledger).result()
        assert (len(result.pending), ledger.orders()) == (left, ["free", *paid])
    assert result.output == "Done."


@pytest.mark.slow
def test_of_racing_deciders_one_wins_and_its_answer_stands(nursery, any_store, ledger, tmp_path):
    approved = ["free"]
    for pending in nursery.start(ask_approvals, any_store, ledger).result().pending:
        barrier = Ledger(tmp_path / pending.id)
        racers = [nursery.start(decide, any_store, pending.id, n % 2 == 0, barrier) for n in range(6)]
        [answer] = [answer for racer in racers if (answer := racer.result()) is not None]
        approved += [pending.arguments["order"]] * answer
    assert nursery.start(ask_approvals, any_store, ledger).result().output == "Done."
    assert ledger.orders() == sorted(approved)


def listener():
    return Agent(Watched(*["Noted."] * 1000))


async def send_many(store, name):
    for number in range(25):
        await Session("s", store=store).send(f"{name} {number}")
        await asyncio.sleep(0.01)


async def keep_resuming(store):
    session = listener().session("s", store=store)
    while True:
        with suppress(SessionBusy):
            await session.resume()
        await asyncio.sleep(0.005)


@pytest.mark.slow
async def test_messages_arrive_once_and_in_order_while_writers_come_go_and_die(nursery, any_store):
    agent, rng = listener(), random.Random(0)
    await agent.run("Listen.", session="s", store=any_store)
    senders, kills = [nursery.start(send_many, any_store, name) for name in "abcd"], 0
    while kills < 5 or any(sender.code is None for sender in senders):
        writers = [nursery.start(keep_resuming, any_store) for _ in range(2)]
        time.sleep(rng.uniform(0.01, 0.4))  # The moment of a kill, which no assertion depends on.
        kills += all([writer.kill() for writer in writers])  # noqa: C419
    assert [sender.result() for sender in senders] == [None] * 4
    await until_crashed(any_store)
    await agent.session("s", store=any_store).resume()
    await agent.run("That is all.", session="s", store=any_store)
    heard = [message.content for message in agent.model.requests[-1] if isinstance(message, UserMessage)][1:-1]
    assert Counter(text[0] for text in heard) == dict.fromkeys("abcd", 25)
    assert sorted(heard, key=lambda text: text[0]) == [f"{name} {number}" for name in "abcd" for number in range(25)]
