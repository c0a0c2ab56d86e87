"""Deleting and pruning sessions, as users do it."""

import asyncio
import itertools
import shutil
import sys
import threading
from datetime import timedelta

import pytest

from outlast import Agent, Attachment, Guard, NotHappened, OutcomeUnknown, Session, tool
from outlast.admin.deletion import prune
from outlast.errors import JournalDamaged, SessionBusy, SessionEnded, SessionNotFound, UsageError
from outlast.journal import FileStore, codec, open_store
from outlast.runtime import clock
from outlast.runtime.sessions import snapshots
from outlast.testing import ScriptedModel
from tests.fleet.rig import OUTLAST
from tests.support import forks
from tests.support.agents import call, events_of
from tests.support.stores import SECRET, holds_text

PROMPT = [f"Refund {SECRET}.", Attachment(SECRET.encode(), "image/png")]
KILLED_DELETE = """
import itertools, os, sys
from outlast.cli import main
from outlast.journal.disk import Disk
from outlast.journal.postgres.pool import Pool

last, points = int(sys.argv.pop(1)), itertools.count()

def dying(method):
    def call(*arguments):
        if next(points) == last:
            os.kill(os.getpid(), 9)
        return method(*arguments)
    return call

for name in "append", "truncate", "sync", "sync_folder", "make_folder", "remove_folder", "rename", "remove":
    setattr(Disk, name, dying(getattr(Disk, name)))
Pool.run = dying(Pool.run)
main()
"""


@pytest.fixture(autouse=True)
def snapshots_everywhere(monkeypatch):
    monkeypatch.setattr(snapshots, "TAIL_BYTES", 0)


class Shop:
    """Its sessions have a sub-agent, a context, an attachment and snapshots, and `SECRET` is in each."""

    def __init__(self):
        self.refunds = []

        def refund() -> str:
            self.refunds.append(1)
            return SECRET

        payer = Agent(ScriptedModel([[call("refund")], SECRET]), name="payer", tools=[refund])
        self.agent = Agent(ScriptedModel([[call("payer", message=SECRET)], "Done."]), subagents=[payer])

    def run(self, store, id="s"):
        return self.agent.run(PROMPT, session=id, request_id="r", store=store, context={"user": SECRET})


async def unfinished(store):
    """A session of each kind that must not be deleted by accident."""

    @tool(approval=True)
    def pay() -> str:
        return "paid"

    def mail() -> str:
        raise OutcomeUnknown("No reply.")

    await Agent(ScriptedModel([[call("pay")]]), tools=[pay]).run("Go.", session="waiting", store=store)
    await Agent(ScriptedModel([[call("mail")], "Sent?"]), tools=[mail]).run("Go.", session="doubt", store=store)
    await Agent(ScriptedModel([])).session("unread", store=store).send("Hello?")
    return {"waiting": "open turn", "doubt": "unknown", "unread": "not acted on"}


async def test_nothing_is_left_and_nothing_runs_again_under_the_id(any_store):
    await (shop := Shop()).run(any_store)
    kept = shop.agent.session("s", store=any_store)
    await kept.pending()
    assert holds_text(any_store, SECRET)
    for _ in range(2):
        await Session("s", store=any_store).delete()
    for act in lambda: shop.run(any_store), kept.resume, lambda: kept.send(PROMPT), lambda: kept.run(PROMPT, "r"):
        with pytest.raises(SessionEnded, match="was deleted"):
            await act()
    assert shop.refunds == [1] and not holds_text(any_store, SECRET)


async def test_unfinished_work_needs_force(any_store):
    for id, reason in (await unfinished(any_store)).items():
        session = Session(id, store=any_store)
        before = await events_of(session)
        with pytest.raises(UsageError, match=reason):
            await session.delete()
        assert await events_of(session) == before
        await session.delete(force=True)
        assert (await session.store.summary(id)).state == "deleted" and await session.pending() == []


async def test_a_cancelled_call_that_still_runs_keeps_its_session_until_it_returns(any_store):
    entered, released = threading.Event(), threading.Event()

    def refund() -> str:
        entered.set()
        released.wait(60)
        return "paid"

    session = Agent(ScriptedModel([[call("refund")]]), tools=[refund]).session("s", store=any_store)
    running = asyncio.create_task(session.run("Go."))
    await asyncio.to_thread(entered.wait)
    await session.cancel()
    await running
    try:
        with pytest.raises(SessionBusy, match="refund may still be running"):
            await session.delete(force=True)
        command = [*OUTLAST, "delete", "s", "--force", "--store", any_store]
        elsewhere = await asyncio.to_thread(forks.run, command, capture_output=True, text=True)
        assert "refund may still be running" in " ".join(elsewhere.stderr.split())
    finally:
        released.set()
    async with asyncio.timeout(60):
        while await session.pending():
            await asyncio.sleep(0.01)
    assert [found.content for found in await events_of(session, "resolution")] == ["paid"]
    await asyncio.to_thread(forks.run, command, check=True)


async def test_a_deleted_guard_scope_refuses_a_retried_call(tmp_path):
    refunds = []

    def refund() -> str:
        refunds.append(1)
        return SECRET

    await (guard := Guard(tmp_path)).call(refund, {}, scope="thread", call_id="c")
    await guard.session("thread").delete()
    with pytest.raises(SessionEnded, match="was deleted"):
        await guard.call(refund, {}, scope="thread", call_id="c")
    assert refunds == [1] and not holds_text(str(tmp_path), SECRET)


async def test_what_cannot_be_deleted_is_refused_clearly(tmp_path):
    await Shop().run(store := FileStore(tmp_path))
    [child] = await events_of(Session("s", store=store), "child_prepared")
    for session, error in [
        (Session("other", store=store), SessionNotFound),
        (Session("s", store=store, created_by="a stranger"), SessionNotFound),
        (Session(child.agent_id, store=store), UsageError),
    ]:
        with pytest.raises(error):
            await session.delete(force=True)
    writer = await store.acquire("s")
    with pytest.raises(SessionBusy):
        await Session("s", store=store).delete(force=True)
    await writer.release()
    assert (await store.summary("s")).state == "completed"


async def test_a_damaged_session_is_deleted_only_by_force_and_by_its_owner(tmp_path):
    await Shop().run(tmp_path)
    with (tmp_path / "s.jsonl").open("a") as journal:
        journal.write("nonsense\n")
    with pytest.raises(JournalDamaged):
        await Session("s", store=tmp_path).delete()
    with pytest.raises(SessionNotFound):
        await Session("s", store=tmp_path, created_by="a stranger").delete(force=True)
    await Session("s", store=tmp_path).delete(force=True)
    assert not holds_text(str(tmp_path), SECRET)


@pytest.mark.parametrize("how", ["journal", "inbox"])
async def test_a_message_that_comes_after_the_check_is_not_deleted(any_store, monkeypatch, how):
    await Shop().run(store := open_store(any_store))
    delete = store.delete

    async def after_a_sender(*arguments):
        writer = await store.acquire("s") if how == "inbox" else None
        await Session("s", store=any_store).send("One more thing.")
        if writer:
            await writer.release()
        await delete(*arguments)

    monkeypatch.setattr(store, "delete", after_a_sender)
    with pytest.raises(SessionBusy):
        await Session("s", store=store).delete()
    assert holds_text(any_store, "One more thing.")


@pytest.mark.slow
async def test_a_delete_that_is_killed_at_any_point_leaves_all_or_nothing(any_store):
    store, outcomes = open_store(any_store), set()
    for point in itertools.count():
        await (shop := Shop()).run(store, id := f"s{point}")
        command = [sys.executable, "-c", KILLED_DELETE, str(point), "delete", id, "--store", any_store]
        done = forks.run(command, capture_output=True, preload=["outlast.journal.postgres"])
        assert done.returncode in (0, -9), done.stderr
        outcomes.add(state := (await store.summary(id)).state)
        if state == "completed":
            assert (await shop.run(store, id)).output == "Done."
            [child] = await events_of(Session(id, store=store), "child_prepared")
            assert await events_of(Session(child.agent_id, store=store), "turn_end")
            await Session(id, store=store).delete()
        assert [each async for each in prune(store, clock.now() - timedelta(days=1), dry_run=False)] == []
        with pytest.raises(SessionEnded):
            await shop.run(store, id)
        assert shop.refunds == [1] and not holds_text(any_store, SECRET), point
        if done.returncode == 0:
            break
    assert point > 5 and outcomes == {"completed", "deleted"}


async def test_prune_takes_only_what_is_old_and_finished(any_store):
    def command(*arguments):
        return forks.run([*OUTLAST, "prune", "--store", any_store, *arguments], capture_output=True, text=True)

    async def deleted():
        return [summary.id for summary in await open_store(any_store).summaries(states=["deleted"])]

    def refund() -> str:
        return "refunded"

    await Shop().run(any_store)
    kept = await unfinished(any_store)
    await Guard(any_store).call(refund, {}, scope="thread", call_id="c")
    assert "0 of the 0" in command("--older-than", "1h").stdout
    assert "such as 90d" in command("--older-than", "90").stderr
    dry = command("--older-than", "0s", "--dry-run").stdout
    assert "Would delete s." in dry and "guard's scope" in dry and all(f"Kept {id}:" in dry for id in kept)
    assert await deleted() == []
    assert "Deleted 1 of the 5" in command("--older-than", "0s").stdout and await deleted() == ["s"]

    [doubt] = await (session := Session("doubt", store=any_store)).pending()
    await session.resolve(doubt.id, NotHappened())
    assert "Deleted 1 of the 4" in command("--older-than", "0s").stdout and await deleted() == ["doubt", "s"]


async def test_a_reader_that_follows_a_session_ends_when_it_is_deleted(tmp_path, monkeypatch):
    monkeypatch.setattr(codec, "_DELETION_LOOK_SECONDS", 0)
    await Shop().run(tmp_path)
    child = next(event.agent_id for event in await events_of(Session("s", store=tmp_path), "child_prepared"))
    readers = [Session(id, store=tmp_path).events(follow=True) for id in ("s", child)]
    for reader in readers:
        while (await anext(reader)).type != "turn_end":
            pass
    await Session("s", store=tmp_path).delete()
    async with asyncio.timeout(30):
        assert [[event async for event in reader][-1].detail for reader in readers] == ["deleted"] * 2


class Photographed(FileStore):
    """It copies its folder after it stores a blob, which shows what a kill at that instant would leave."""

    async def put_blob(self, root_id, blob):
        name = await super().put_blob(root_id, blob)
        await self.finish_deletions()  # It must leave alone whatever is still being made.
        shutil.copytree(self.folder, f"{self.folder}-killed-{root_id}", dirs_exist_ok=True)
        return name


async def test_what_a_killed_first_prompt_or_fork_left_goes_with_the_session(tmp_path):
    store = Photographed(tmp_path / "store")
    session = Agent(ScriptedModel(["One.", "Two."])).session("s", store=store)
    await session.run(PROMPT)
    await session.run("Again.")
    fork = await session.fork((await session.checkpoints())[1], "fork")
    assert (await fork.run("Go on.")).output == "Two."
    for killed in f"{store.folder}-killed-s", f"{store.folder}-killed-fork":
        assert holds_text(killed, SECRET)
        await Session("s", store=killed).delete()
        assert not holds_text(killed, SECRET)
