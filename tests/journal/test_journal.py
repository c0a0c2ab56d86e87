"""The journal file: its form, its syncs, damage, and disks that fail."""

import asyncio
import errno
import itertools
import json
import os
import shutil
import stat
import threading
from contextlib import suppress
from datetime import datetime, timedelta
from functools import partial

import pytest

from outlast import Agent, JournalDamaged, JournalWriteError, Session, StoreError, UsageError, tool
from outlast.journal import FileStore, linefile
from outlast.journal.disk import Disk
from outlast.journal.threads import Threads
from tests.support.agents import Watched, call, events_of, until
from tests.support.stores import SECRET, plant_tree


class FaultyDisk(Disk):
    """Fails the write or the sync of data that holds a word, some number of times."""

    def __init__(self, word=b"\0", failing=None, times=1):
        self.word, self.failing, self.times = word, failing, times
        self.unsynced, self.synced = b"", []

    def _meet(self, operation, data):
        if operation == self.failing and self.word in data and self.times:
            self.times -= 1
            code = errno.ENOSPC if operation == "write" else errno.EIO
            raise OSError(code, os.strerror(code))

    def append(self, descriptor, data):
        self._meet("write", self.unsynced)
        count = super().append(descriptor, data[:40])
        self.unsynced += data[:count]
        return count

    def sync(self, descriptor):
        data, self.unsynced = self.unsynced, b""
        self._meet("sync", data)
        super().sync(descriptor)
        self.synced.append(data)

    def truncate(self, descriptor, size):
        self.unsynced = b""
        super().truncate(descriptor, size)


def payer(store, paid, *more):
    model = Watched([call("pay")], "Done.", *more)
    return Agent(model, tools=[tool(lambda: paid.append(1) or "paid", name="pay")]).session("s", store=store)


@pytest.fixture
async def journal(tmp_path):
    await payer(tmp_path, []).run("Go")
    return tmp_path / "s.jsonl"


def test_the_form_of_a_journal(journal):
    events = [json.loads(line) for line in journal.read_bytes().splitlines()]
    assert [event["type"] for event in events] == [
        "session_start", "checkpoint", "in_flight_start", "turn_start", "configured", "reply", "call_started",
        "call_result", "reply", "turn_end", "in_flight_end",
    ]  # fmt: skip
    assert [event["seq"] for event in events] == list(range(1, 12))
    assert {datetime.fromisoformat(event["ts"]).utcoffset() for event in events} == {timedelta(0)}
    assert (events[0]["format"], stat.S_IMODE(journal.stat().st_mode)) == (3, 0o600)


async def test_a_step_takes_two_syncs_and_the_start_is_synced_before_the_tool_runs(tmp_path):
    disk, seen = FaultyDisk(), []
    pay = tool(lambda: seen.append(disk.synced[-1]), name="pay")
    await Agent(Watched([call("pay")], [call("pay")], "Done."), tools=[pay]).run("Go", store=FileStore(tmp_path, disk))
    assert len(disk.synced) == 1 + 2 * 2 + 1
    assert [[json.loads(line)["type"] for line in data.splitlines()] for data in seen] == [
        ["reply", "call_started"]
    ] * 2


async def test_a_slow_sync_stalls_no_other_session(tmp_path):
    inside, release = threading.Event(), threading.Event()

    class SlowDisk(Disk):
        def sync(self, descriptor):
            inside.set()
            release.wait()

    slow = asyncio.create_task(payer(FileStore(tmp_path / "slow", SlowDisk()), []).run("Go"))
    await until(inside.is_set)
    assert (await payer(tmp_path / "quick", []).run("Go")).output == "Done."
    release.set()
    await slow


@pytest.mark.parametrize(
    "resave",
    [
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: b"\xef\xbb\xbf" + data,
        lambda data: b"\n" + data.replace(b"\n", b"\n \n"),
        lambda data: data[:-1],
        lambda data: data + b'{"type":"chec',
        lambda data: data + b"\0" * 100,
    ],
    ids=["crlf", "bom", "blank lines", "no last line feed", "torn tail", "zeroed tail"],
)
async def test_a_resaved_or_torn_journal_reads_like_a_clean_one(journal, resave):
    before = await events_of(Session("s", store=journal.parent))
    journal.write_bytes(resave(journal.read_bytes()))
    session = payer(journal.parent, [], "More.", "Last.")
    assert await events_of(session) == before
    assert [(await session.run(text)).output for text in ("a", "b")] == ["More.", "Last."]
    assert (await events_of(Session("s", store=journal.parent)))[: len(before)] == before


@pytest.mark.parametrize(
    ("line", "spoil", "told"),
    [
        (6, lambda line: line[:30] + b"\n", "line 6"),
        (6, lambda line: b"", "line 6, is damaged: seq is 7"),
        (6, lambda line: line * 2, "line 7"),
        (6, lambda line: line.replace(b"pay", b"\xff"), "line 6"),
        (6, lambda line: line.replace(b'"reply"', b'"os.system"'), "line 6"),
        (6, lambda line: b'{"x":' * 100_000 + b"\n", "line 6"),
        (8, lambda line: line.replace(b'"call":"', b'"call":"x'), "line 8, is damaged: call x"),
        (11, lambda line: b"junk\n", "line 11"),
        (1, lambda line: line.replace(b'"format":3', b'"format":99'), "format 99.*upgrade"),
        (1, lambda line: b'{"type":"session_start","format":99}\n', "format 99.*upgrade"),
        (1, lambda line: line.replace(b'"id":"s"', b'"id":"copied"'), "journal of session copied"),
    ],
    ids=range(11),
)
async def test_damage_is_named_and_nothing_changes(journal, line, spoil, told):
    lines = journal.read_bytes().splitlines(keepends=True)
    lines[line - 1] = spoil(lines[line - 1])
    journal.write_bytes(damaged := b"".join(lines) + b'{"torn')
    with pytest.raises(JournalDamaged, match=rf"s\.jsonl.*{told}"):
        await payer(journal.parent, []).run("More")
    assert journal.read_bytes() == damaged


async def test_a_session_object_notices_that_its_journal_was_cut_back(journal):
    paid = []
    session = payer(journal.parent, paid)
    await session.resume()
    journal.write_bytes(b"".join(journal.read_bytes().splitlines(keepends=True)[:6]))
    assert ((await session.resume()).output, paid) == ("Done.", [1])


async def test_a_failed_write_is_continued_and_the_tool_is_not(tmp_path):
    paid = []
    session = payer(FileStore(tmp_path, FaultyDisk(b"call_result", "write", times=2)), paid)
    assert ((await session.run("Go")).output, paid) == ("Done.", [1])
    assert [event.content for event in await events_of(session, "call_result")] == ["paid"]


@pytest.mark.parametrize(("failing", "cause"), [("write", "No space left"), ("sync", "Input/output error")])
@pytest.mark.parametrize(("word", "runs"), [(b"call_started", 0), (b"call_result", 1)])
async def test_a_lasting_failure_raises_and_the_session_recovers(tmp_path, monkeypatch, failing, cause, word, runs):
    monkeypatch.setattr(linefile, "WRITE_PAUSES", (0, 0))
    paid, disk = [], FaultyDisk(word, failing, times=100)
    session = payer(FileStore(tmp_path, disk), paid)
    with pytest.raises(JournalWriteError, match=cause):
        await session.run("Go")
    kept = [lines for lines in disk.synced if b"late_result" not in lines]  # The result was saved in the inbox.
    assert len(paid) == runs and (tmp_path / "s.jsonl").read_bytes() == b"".join(kept)
    disk.times = 0
    assert ((await session.resume()).output, paid) == ("Done.", [1])
    assert [event.content for event in await events_of(session, "call_result")] == ["paid"]


async def test_an_unusable_store_gets_one_sentence(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StoreError, match=r"Cannot use the store at .*file.*: Not a directory"):
        await payer(tmp_path / "file", []).run("Go")


def open_files(folder):
    """Only those in the folder, since other tests' threads open and close sockets meanwhile."""
    held = []
    for descriptor in os.listdir("/dev/fd"):
        with suppress(OSError):
            held.append(os.fstat(int(descriptor)))
    return [path.name for path in (folder, *folder.iterdir()) if any(os.path.samestat(path.stat(), s) for s in held)]


async def test_a_waiting_session_holds_nothing(tmp_path):
    agent = Agent(Watched([call("pay")]), tools=[tool(lambda: 1, name="pay", approval=True)])
    await agent.run("Go", store=tmp_path)
    tasks = asyncio.all_tasks()
    sessions = [agent.session(store=tmp_path) for _ in range(20)]
    assert {(await session.run("Go")).status for session in sessions} == {"waiting"}
    assert asyncio.all_tasks() == tasks
    with open(tmp_path / "probe", "w"):
        assert open_files(tmp_path) == ["probe"]


@pytest.mark.parametrize("store", ["mysql://u:sekret@127.0.0.1/a", "host=127.0.0.1 password=sekret", 7])
def test_what_is_no_store_is_refused_unquoted(store):
    with pytest.raises(UsageError, match="postgresql://") as refused:
        Session("s", store=store)
    assert "sekret" not in str(refused.value)


class Crash(BaseException):
    pass


class DyingDisk(Disk):
    """Stops for good just before one of the calls that change the disk."""

    def __init__(self, calls_left):
        self.calls_left = calls_left
        for name in "append", "truncate", "sync", "sync_folder", "rename", "remove", "make_folder", "remove_folder":
            setattr(self, name, partial(self._change, getattr(self, name)))

    def _change(self, call, *args):
        self.calls_left -= 1
        if self.calls_left < 0:
            raise Crash
        return call(*args)


async def test_a_deletion_that_dies_at_any_call_leaves_the_whole_session_or_is_finished(tmp_path):
    def contents(folder):
        files = [path for path in folder.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]
        return {path.relative_to(folder): path.read_bytes() for path in files}

    await plant_tree(FileStore(tmp_path / "whole"))
    (tmp_path / "whole/g.jsonl").write_text(f"a damaged child with a {SECRET}\n")
    whole, states = contents(tmp_path / "whole"), []
    for calls in itertools.count():
        folder = shutil.copytree(tmp_path / "whole", tmp_path / str(calls))
        with suppress(Crash):
            await FileStore(folder, DyingDisk(calls)).delete("s")
            break
        store = FileStore(folder)
        await store.finish_deletions()
        states.append((await store.summary("s")).state)
        assert contents(folder) == ({} if states[-1] == "deleted" else whole)
        await store.delete("s")
        assert [path.name for path in folder.rglob("*") if path.is_file() and path.parent.name != ".index"] == [
            "s.jsonl"
        ]
    assert set(states) == {"completed", "deleted"} and not contents(folder)


@pytest.mark.parametrize("spoil", [lambda data: data[:-1], lambda data: b"", lambda data: bytes(len(data))])
async def test_a_damaged_snapshot_is_missing_and_a_damaged_blob_is_an_error(tmp_path, spoil):
    store = FileStore(tmp_path)
    await store.save_snapshot("s", "s", b"state")
    name = await store.put_blob("s", b"image")
    for path in (tmp_path / ".data/s").iterdir():
        path.write_bytes(spoil(path.read_bytes()))
    assert await store.load_snapshot("s", "s") is None
    with pytest.raises(StoreError, match="damaged"):
        await store.get_blob("s", name)


async def test_the_store_works_during_and_after_a_limit_on_threads(tmp_path, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr("outlast.journal.disk._threads", Threads("test"))
    agent = Agent(Watched(*["Hello."] * 2))
    with monkeypatch.context() as limited:
        limited.setattr(threading.Thread, "start", refuse)
        for _ in range(100):
            await FileStore(tmp_path).summaries()
        assert (await agent.run("Hi", store=tmp_path)).status == "completed"
    assert await Disk().offload(threading.get_ident) != threading.get_ident()


async def test_appends_stay_on_the_event_loop_only_while_they_are_quick_and_alone(monkeypatch):
    seconds, costs = [0], {"quick": 0, "slow": 1}
    monkeypatch.setattr("outlast.journal.disk.perf_counter", lambda: seconds[0])

    def append(speed):
        seconds[0] += costs[speed]
        return threading.current_thread() is threading.main_thread()

    async def on_the_loop(*speeds):
        return [await Disk().offload(append, speed, appending_to="one") for speed in speeds]

    await on_the_loop("slow")
    assert await on_the_loop(*["quick"] * 17, "slow", "quick") == [False] * 16 + [True, True, False]
    assert (await on_the_loop(*["quick"] * 17))[-1]
    await Disk().offload(append, "quick", appending_to="another")
    assert await on_the_loop("quick", "quick") == [False, True]
