"""One session in real processes, which get SIGKILL, SIGINT and a full disk."""

import asyncio
import os
import resource
import signal
import subprocess
import sys
import threading
from functools import partial

import pytest

from outlast import Agent, JournalWriteError, NotHappened, Session, SessionBusy, StoreError, ToolContext, tool
from outlast.journal.folder_database import FileDatabase
from outlast.testing import ScriptedModel
from tests.support.agents import call
from tests.support.ledger import Ledger, assert_sound, insistent, of_type, read, settle
from tests.support.strict_server import MODELS, PROTOCOLS, Call, Hang, StrictServer
from tests.support.victims import Nursery, die, fatal_store, wait_until


@pytest.fixture(scope="module")
def nursery():
    with Nursery() as nursery:
        yield nursery


@pytest.fixture
def ledger(tmp_path):
    return Ledger(tmp_path / "ledger")


def clerk(model, ledger, stall_before=(), stall_after=()):
    def pay(order: str, ctx: ToolContext) -> str:
        if order in stall_before:
            threading.Event().wait()
        ledger.add(order, ctx.idempotency_key)
        if order in stall_after:
            threading.Event().wait()
        return f"paid {order}."

    return Agent(model, tools=[pay])


async def work(model, store, ledger, prompt=None, die_at=None, **stalls):
    session = clerk(model, ledger, **stalls).session("s", store=fatal_store(store, *die_at) if die_at else store)
    return await settle(session, ledger, await (session.run(prompt) if prompt else session.resume()))


def outcomes(path):
    return [result.get("outcome") for result in of_type(assert_sound(path), "call_result")]


@pytest.mark.parametrize("prompt", [None, "Is it paid?"], ids=["resume", "new prompt"])
@pytest.mark.parametrize("protocol", PROTOCOLS)
class TestSigkill:
    @pytest.fixture
    def server(self):
        with StrictServer(insistent(["a"]), thinking=True) as server:
            yield server
            assert server.refusals == []

    @pytest.fixture
    def start(self, nursery, server, protocol, tmp_path, ledger):
        return partial(nursery.start, work, MODELS[protocol], tmp_path, ledger, env=server.env())

    @pytest.mark.slow
    def test_during_a_model_stream(self, start, server, prompt, tmp_path, ledger):
        hang = server.inject(Hang())
        victim = start("Pay.")
        wait_until(hang.reached.is_set)
        assert victim.kill()
        assert (of_type(read(tmp_path / "s.jsonl"), "reply"), ledger.orders()) == ([], [])
        assert start(prompt).result().output == "Done."
        assert (ledger.orders(), outcomes(tmp_path / "s.jsonl")) == (["a"], [None])

    def test_during_a_lone_call(self, start, server, prompt, tmp_path, ledger):
        victim = start("Pay.", stall_after=["a"])
        wait_until(ledger.orders)
        assert victim.kill()
        assert start(prompt).result().output == "Done."
        assert (ledger.orders(), outcomes(tmp_path / "s.jsonl")) == (["a"], ["unknown", None])
        assert server.requests[1].results[0].text.count("[unknown]") == 1

    def kill_in_parallel_calls(self, start, server, path, ledger):
        server.script = insistent(["done", "acted", "idle"])
        victim = start("Pay.", stall_before=["idle"], stall_after=["acted"])
        wait_until(lambda: len(ledger.orders()) == 2 and of_type(read(path), "call_result"))
        assert victim.kill()

    @pytest.mark.slow
    def test_during_parallel_calls(self, start, server, prompt, tmp_path, ledger):
        self.kill_in_parallel_calls(start, server, tmp_path / "s.jsonl", ledger)
        assert start(prompt).result().output == "Done."
        assert ledger.orders() == ["acted", "done", "idle"]
        assert outcomes(tmp_path / "s.jsonl")[:3] == [None, "unknown", "unknown"]
        assert ["paid done." in result.text for result in server.requests[1].results] == [True, False, False]

    @pytest.mark.slow
    def test_during_recovery_itself(self, start, server, prompt, tmp_path, ledger):
        self.kill_in_parallel_calls(start, server, tmp_path / "s.jsonl", ledger)
        for die_at in [(1, 0.1), (1, 0.3), (1, 0.6), (1, 1.0), (2, 0.5)]:
            assert start(prompt, die_at).killed()
        assert start(prompt).result().output == "Done."
        assert ledger.orders() == ["acted", "done", "idle"]
        assert outcomes(tmp_path / "s.jsonl")[:3] == [None, "unknown", "unknown"]


ONE_CALL = ScriptedModel([[call("pay", order="a")], "Done."])


@pytest.mark.slow
def test_of_processes_that_resume_at_once_one_is_the_writer(nursery, any_store, ledger):
    with StrictServer(insistent(["a"])) as server:
        start = partial(nursery.start, work, MODELS["anthropic"], any_store, ledger, env=server.env())
        hang = server.inject(Hang())
        first = start("Pay.")
        wait_until(hang.reached.is_set)
        assert first.kill()
        wait_until(lambda: asyncio.run(Session("s", store=any_store).store.summary("s")).state == "crashed")

        hang = server.inject(Hang())
        rivals = [start() for _ in range(3)]
        wait_until(lambda: hang.reached.is_set() and sum(rival.code is not None for rival in rivals) == 2)
        [writer] = [rival for rival in rivals if rival.code is None]
        hang.release.set()
        assert writer.result().output == "Done."
        for loser in set(rivals) - {writer}:
            with pytest.raises(SessionBusy):
                loser.result()
        assert (ledger.orders(), len(server.requests)) == (["a"], 3)


async def leave_a_process_behind(folder, how):
    def pay(order: str) -> str:
        # Each ends when the test closes the pipe.
        if how == "spawn":
            subprocess.Popen(
                [sys.executable, "-c", "import sys; open(sys.argv[1]).read()", folder / "pipe"], close_fds=False
            )
        elif os.fork() == 0:
            (folder / "pipe").read_bytes()
            os._exit(0)
        threading.Event().wait()

    await Agent(ONE_CALL, tools=[pay]).run("Pay.", session="s", store=folder)


@pytest.mark.parametrize("how", ["spawn", "fork"])
async def test_a_process_that_a_tool_starts_does_not_keep_the_lock(nursery, how, tmp_path, ledger):
    os.mkfifo(tmp_path / "pipe")
    victim = nursery.start(leave_a_process_behind, tmp_path, how)
    with open(tmp_path / "pipe", "wb", buffering=0) as pipe:
        assert victim.kill()
        assert (await work(ONE_CALL, tmp_path, ledger)).output == "Done."
        pipe.write(b"This fails unless the process is still there.")


async def kill_the_host(folder, ledger, fatal=True):
    @tool(if_interrupted="retry")
    def pay(order: str, ctx: ToolContext) -> str:
        ledger.add(str(ctx.attempt), ctx.idempotency_key)
        return die() if fatal else "paid"

    return await Agent(ONE_CALL, tools=[pay]).run("Pay.", session="s", store=folder)


async def test_a_tool_that_kills_its_host_is_asked_about_after_three_attempts(nursery, tmp_path, ledger):
    assert [nursery.start(kill_the_host, tmp_path, ledger).killed() for _ in range(5)] == [True] * 3 + [False] * 2
    [pending] = await Session("s", store=tmp_path).pending()
    assert pending.kind == "unknown_outcome"
    assert ledger.entries() == [(attempt, pending.idempotency_key) for attempt in "123"]
    await Session("s", store=tmp_path).resolve(pending.id, NotHappened())
    assert nursery.start(kill_the_host, tmp_path, ledger, fatal=False).result().output == "Done."


def run_until_ctrl_c(folder, ledger, is_async):
    async def pay(order: str) -> str:
        ledger.add(order)
        await asyncio.Event().wait()

    agent = Agent(ONE_CALL, tools=[pay]) if is_async else clerk(ONE_CALL, ledger, stall_after=["a"])
    try:
        return agent.run_sync("Pay.", session="s", store=folder)
    except KeyboardInterrupt:
        return "KeyboardInterrupt"


@pytest.mark.parametrize("is_async", [True, False], ids=["async tool", "sync tool"])
async def test_ctrl_c_in_run_sync_cancels_the_turn_for_good(nursery, is_async, tmp_path, ledger):
    victim = nursery.start(run_until_ctrl_c, tmp_path, ledger, is_async)
    wait_until(ledger.orders)
    victim.signal(signal.SIGINT)
    assert victim.result() == "KeyboardInterrupt"
    assert [each.tool for each in (await Session("s", store=tmp_path).result()).unknown] == ["pay"]
    assert (await work(ONE_CALL, tmp_path, ledger)).status == "cancelled"
    assert ledger.orders() == ["a"]


async def read_pages(model, folder, ledger, die_at=None):
    @tool(if_interrupted="retry")
    def page(number: int, ctx: ToolContext) -> str:
        if (str(number), ctx.idempotency_key) not in ledger.entries():
            ledger.add(number, ctx.idempotency_key)
        return f"{number} " + "words " * 400

    store = fatal_store(folder, *die_at, only=b'"type":"compaction"') if die_at else folder
    return await Agent(model, tools=[page]).run("Read every page.", session="s", store=store)


@pytest.mark.slow
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_session_that_overflows_many_times_survives_kills_during_compaction(nursery, protocol, tmp_path, ledger):
    hangs = []

    def script(seen):
        if "Summarise" in seen.system:
            return hangs.pop() if hangs else "Some pages were read."
        assert any("Read every page." in item.text for item in seen.items)
        number = int(seen.results[-1].text.split()[0]) + 1 if seen.results else 0
        return Call("page", {"number": number}) if number < 50 else "Done."

    with StrictServer(script, window=4_000, thinking=True) as server:
        start = partial(nursery.start, read_pages, MODELS[protocol], tmp_path, ledger, env=server.env())
        for share in (0, 0.5, 1):
            hangs.append(hang := Hang("Half a summary"))
            victim = start()
            wait_until(lambda: hang.reached.is_set() or victim.code is not None)  # noqa: B023
            assert victim.kill()
            assert start((2, share)).killed()
        assert start().result().output == "Done."
        assert server.refusals == []
        assert server.overflows > len(of_type(assert_sound(tmp_path / "s.jsonl"), "compaction")) > 8
        assert sorted(map(int, ledger.orders())) == list(range(50))


async def fill_the_disk(folder, ledger, room, frees, spares_index=True):
    """Files may not grow past `room` bytes. If the disk `frees`, that ends when the first write has failed."""
    hard = resource.getrlimit(resource.RLIMIT_FSIZE)[1]

    def free(*_):
        resource.setrlimit(resource.RLIMIT_FSIZE, (hard, hard))

    async def free_when_full():
        while not (folder / "s.jsonl").exists() or (folder / "s.jsonl").stat().st_size < room:
            await asyncio.sleep(0.001)
        await asyncio.sleep(0.06)
        free()

    def with_room(*arguments, real=FileDatabase._try):  # The limit is for each file, and the index is the largest.
        limit = resource.getrlimit(resource.RLIMIT_FSIZE)
        free()
        try:
            return real(*arguments)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limit)

    if spares_index:
        FileDatabase._try = with_room
    freeing = asyncio.create_task(free_when_full() if frees else asyncio.Event().wait())
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, hard))
    try:
        return await work(ONE_CALL, folder, ledger, "Pay.")
    finally:
        freeing.cancel()
        free()


@pytest.mark.slow
async def test_a_full_disk_starts_no_unrecorded_call_and_loses_nothing(nursery, tmp_path, ledger):
    await work(ONE_CALL, tmp_path, ledger, "Pay.")
    sample, victims = (tmp_path / "s.jsonl").read_bytes(), {}
    for type in ("session_start", "call_started", "call_result", "turn_end"):
        for frees in (False, True):
            (folder := tmp_path / f"{type}-{frees}").mkdir()
            room = sample.index(f'"{type}"'.encode()) + 80
            victims[type, frees] = nursery.start(fill_the_disk, folder, Ledger(folder / "ledger"), room, frees)

    for (type, frees), victim in victims.items():
        folder = tmp_path / f"{type}-{frees}"
        own = Ledger(folder / "ledger")
        if frees:
            assert victim.result().output == "Done."
        else:
            with pytest.raises(JournalWriteError, match="File too large"):
                victim.result()
            assert own.orders() == (["a"] if type in ("call_result", "turn_end") else [])
            assert (await work(ONE_CALL, folder, own, "Pay.")).output == "Done."
        assert own.orders() == ["a"]
        assert outcomes(folder / "s.jsonl") == [None]  # A result that the journal had no room for waited in the inbox.


async def test_no_call_starts_while_the_index_has_no_room(nursery, tmp_path, ledger):
    with pytest.raises(StoreError, match="Cannot use the index"):
        nursery.start(fill_the_disk, tmp_path, ledger, 10_000, False, False).result()
    assert ledger.orders() == []
    assert (await work(ONE_CALL, tmp_path, ledger, "Pay.")).output == "Done." and ledger.orders() == ["a"]


class LastRoom(Ledger):
    """Its first entry fills the disk, for the journal and the inbox alike."""

    def add(self, order, key=""):
        super().add(order, key)
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))


@pytest.mark.slow
async def test_a_result_that_can_be_written_nowhere_is_unknown(nursery, tmp_path, ledger):
    with pytest.raises(JournalWriteError, match="File too large"):
        nursery.start(fill_the_disk, tmp_path, LastRoom(ledger.path), 10**6, False).result()
    assert (await work(ONE_CALL, tmp_path, ledger)).output == "Done."
    assert (ledger.orders(), outcomes(tmp_path / "s.jsonl")) == (["a"], ["unknown"])
