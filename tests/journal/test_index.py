"""The file store's database: what it costs, and that it never disagrees with the journals."""

import asyncio
import errno
import os
import pickle
import random
import shutil
import sqlite3
import stat
import time
from contextlib import closing
from datetime import UTC, datetime

import pytest

import outlast
from outlast import Agent, SessionNotFound, StoreError, UsageError
from outlast.events import FORMAT
from outlast.journal import FileStore, folder_database, folder_index
from outlast.journal.disk import Disk
from outlast.testing import ScriptedModel
from outlast.testing.stores.journals import head, line, listed, pieces, rest, summaries, try_acquire, write
from tests.support.agents import call


def start(agent="a", **fields):
    return line("session_start", format=FORMAT, agent=agent, **fields)


def end_process():
    """As far as the index can tell."""
    folder_database._close_all()
    folder_index._old_formats_compared.clear()


def in_child(work):
    if not (pid := os.fork()):
        try:
            asyncio.run(work())
            os._exit(0)
        except BaseException as error:
            os.write(2, f"{error!r}\n".encode())
            os._exit(1)
    return pid


async def assert_agrees_with_the_journals(store):
    ids = sorted(name.removesuffix(".jsonl") for name in os.listdir(store.folder) if name.endswith(".jsonl"))
    assert await summaries(store) == [each for id in ids if (each := await store.summary(id)) and not each.parent]


class CountingDisk(Disk):
    def __init__(self):
        self.looked_at, self.broken = set(), False

    def signature(self, path):
        self.looked_at.add(os.path.basename(path).removesuffix(".jsonl"))
        return super().signature(path)

    def open(self, path, flags):
        if self.broken:
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        return super().open(path, flags)


@pytest.fixture
async def store(tmp_path):
    """Three finished sessions, all in the index."""
    store = FileStore(tmp_path / "store", CountingDisk())
    for id in "abc":
        await write(store, id, start() + rest())
    assert await listed(store) == ["a", "b", "c"]
    store.disk.looked_at.clear()
    return store


@pytest.fixture
def folder(store, tmp_path):
    return tmp_path / "store"


async def test_a_new_process_reads_only_the_journals_that_were_written(store):
    writer = await store.acquire("a")
    await (await writer.open("child", 0)).append(start(parent="a", root="a") + rest())
    await writer.release()
    await store.post("b", b"{}")
    await store.create("made", pieces(start()))
    end_process()
    assert await listed(store, ready_at=datetime.now(UTC)) == ["b", "made"]
    assert store.disk.looked_at == {"a", "child", "b", "made"}


async def test_writers_keep_the_index_near_when_nobody_reads_it(store):
    for number in range(140):
        await write(store, f"s{number}", start() + rest())
    store.disk.looked_at.clear()
    assert len(await listed(store)) == 143 and len(store.disk.looked_at) < 64


async def test_steps_and_a_second_turn_write_nothing_to_the_database(store):
    def changes():
        return store.index.database.transact(lambda db: db.total_changes, write=False)

    async def count() -> str:
        seen.append(await changes())
        return "ok"

    seen, agent = [], Agent(ScriptedModel([[call("count")], [call("count")], "Done."] * 2), tools=[count])
    await store.process_id()
    for _ in range(2):
        await agent.run("Go", session="s", store=store)
    assert seen == [await changes()] * 4


@pytest.mark.parametrize("while_open", [False, True])
@pytest.mark.parametrize("trouble", ["missing", "garbage", "cut", "a page of garbage", "other tables"])
async def test_a_lost_or_damaged_database_is_rebuilt(store, folder, trouble, while_open):
    writer, path = await store.acquire("d"), folder / ".index/index.sqlite"
    await (log := await writer.open("d", 0)).append(start())
    end_process()
    data = path.read_bytes()
    if trouble == "other tables":
        with closing(sqlite3.connect(path)) as other:
            other.execute("pragma user_version = 1")
        data = path.read_bytes()
    if while_open and trouble != "other tables":
        await listed(store)
        shutil.rmtree(path.parent)
        path.parent.mkdir()
    spoiled = {"garbage": b"x" * 9000, "cut": data[:5000], "a page of garbage": data[:4096] + b"x" * 4096 + data[8192:]}
    shutil.rmtree(path.parent) if trouble == "missing" else path.write_bytes(spoiled.get(trouble, data))
    assert [each.state for each in await summaries(store)] == ["completed"] * 3 + ["running"]
    await log.append(rest("failed"))
    await writer.release()
    await assert_agrees_with_the_journals(store)


@pytest.mark.parametrize("restored", [".index", ".index/index.sqlite"])
async def test_a_database_from_an_older_backup_is_noticed(store, folder, tmp_path, restored):
    end_process()
    backup = shutil.copytree(folder, tmp_path / "backup")
    await write(store, "a", rest("failed"))  # No name in the folder changes.
    end_process()
    if restored == ".index":
        shutil.rmtree(folder / restored)
    (shutil.copytree if restored == ".index" else shutil.copy2)(backup / restored, folder / restored)
    assert await listed(store, states=["failed"]) == ["a"]


async def test_after_a_restart_the_journals_are_compared(store, folder, monkeypatch):
    with open(folder / "a.jsonl", "ab") as journal:  # As if a power cut had taken its note.
        journal.write(line())
    assert await listed(store, states=["crashed"]) == []
    monkeypatch.setattr("outlast.journal.disk._boot_id", lambda: "another")
    await write(store, "b", rest())
    assert await listed(store, states=["crashed"]) == ["a"]


async def test_what_an_earlier_release_writes_is_noticed(store, folder):
    (folder / "old.jsonl").write_bytes(head("old") + rest())
    (folder / "a.inbox").write_bytes(b'{"item":"{}"}\n')
    (folder / "c.jsonl").unlink()
    await write(store, "b", rest())  # A writer must not hide it.
    assert await listed(store) == ["a", "b", "old"] and await listed(store, unsettled=True) == ["a"]
    end_process()
    with open(folder / "old.jsonl", "ab") as journal:
        journal.write(line())
    assert await listed(store, states=["crashed"]) == ["old"]


async def test_reindex_takes_in_a_journal_that_was_changed_in_place(store, folder):
    from typer.testing import CliRunner

    from outlast.cli.commands import app

    (folder / "a.jsonl").write_bytes(start() + rest("failed"))
    result = await asyncio.to_thread(CliRunner().invoke, app, ["reindex", "--store", str(folder)])
    assert result.exit_code == 0 and result.output.endswith(": 3.\n")
    assert await listed(store, states=["failed"]) == ["a"]


async def test_a_journal_that_cannot_be_read_for_now_is_read_later(store):
    await write(store, "a", rest("failed"))
    store.disk.broken = True
    assert [(each.id, each.detail) for each in await summaries(store, states=["damaged"])] == [
        ("a", os.strerror(errno.EMFILE))
    ]
    store.disk.broken = False
    assert await listed(store, states=["failed"]) == ["a"]


async def test_a_folder_that_cannot_be_written_is_listed_and_one_that_is_no_store_is_left_alone(folder, tmp_path):
    class ReadOnlyDisk(Disk):
        def is_writable(self, folder):
            return False

    end_process()
    shutil.rmtree(folder / ".index")
    assert await listed(FileStore(folder, ReadOnlyDisk())) == ["a", "b", "c"]
    assert await listed(FileStore(tmp_path)) == await listed(FileStore(tmp_path / "none")) == []
    assert not (folder / ".index").exists() and os.listdir(tmp_path) == ["store"]


async def test_the_database_is_private_and_holds_no_text(store, folder):
    await write(store, "a", rest("failed", detail="the card 4711 was refused"))
    assert (await summaries(store))[0].detail == "the card 4711 was refused"
    files = list((folder / ".index").iterdir())
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder / ".index", *files)] == [0o700, 0o600, 0o600, 0o600]
    assert not any(b"4711" in path.read_bytes() for path in files)


async def test_a_database_that_stays_locked_is_named_and_leaves_the_tree_free(store, folder, monkeypatch):
    monkeypatch.setattr(folder_database, "_PATIENCE_SECONDS", 0.01)
    with closing(sqlite3.connect(folder / ".index/index.sqlite")) as other:
        other.execute("begin immediate")
        with pytest.raises(StoreError, match=r"index.sqlite: another process has held it"):
            await store.acquire("a")
    await write(pickle.loads(pickle.dumps(store)), "a", rest("failed"))
    assert await listed(store, states=["failed"]) == ["a"]


async def test_many_folders_keep_few_descriptors_open(tmp_path):
    async def use(numbers):
        for number in numbers:
            await write(store := FileStore(tmp_path / str(number)), "s", start())
            ids[store] = await store.process_id()
            if number % 3 == 0:
                del ids[store]
                shutil.rmtree(store.folder)
        return len(os.listdir("/dev/fd"))

    ids = {}
    assert await use(range(6)) >= await use(range(6, 24))
    assert {await store.process_state(id) for store, id in ids.items()} == {"alive"}


async def test_sixteen_forked_processes_make_and_share_one_database(tmp_path):
    async def work():
        for number in range(8):
            await write(store, id := f"s{os.getpid()}-{number}", start() + rest())
            assert await listed(store, id_prefix=id, states=["completed"]) == [id]

    await listed(FileStore(tmp_path))
    for name in "new", "open in the parent":
        store = FileStore(tmp_path / "store")
        assert [os.waitpid(pid, 0)[1] for pid in [in_child(work) for _ in range(16)]] == [0] * 16, name
        await assert_agrees_with_the_journals(store)
    assert len(await listed(store)) == 2 * 16 * 8


async def test_a_file_that_a_killed_process_had_just_made_is_noticed_while_another_writes(store, folder):
    class DyingDisk(Disk):
        def lock(self, descriptor):
            os._exit(9)

    writer = await store.acquire("b")
    os.waitpid(in_child(lambda: FileStore(folder, DyingDisk()).post("a", b"{}")), 0)
    await writer.release()
    assert (folder / "a.inbox").exists()
    await assert_agrees_with_the_journals(store)


@pytest.mark.slow
async def test_the_index_agrees_with_the_journals_after_kills_at_any_instant(store, folder):
    async def work():
        own = random.Random(os.getpid())
        while True:
            id, action = f"s{own.randrange(150)}", own.random()
            if action < 0.1:
                await store.post(id, b"{}")
            elif action < 0.15:
                await listed(store, limit=1)
            elif writer := await try_acquire(store, id):
                size = (folder / f"{id}.jsonl").read_bytes().rfind(b"\n") + 1
                log = await writer.open(id, size)
                for lines in line() if size else start(), rest(own.choice(("idle", "failed", "waiting"))):
                    await log.append(lines)
                await writer.clear_mail(await store.inbox(id))
                await writer.release()

    instants = random.Random(1)
    for _ in range(40):
        statuses = []
        for pid in [in_child(work) for _ in range(3)]:
            time.sleep(instants.uniform(0, 0.06))
            os.kill(pid, 9)
            statuses.append(os.waitpid(pid, 0)[1])
        assert statuses == [9] * 3
        await assert_agrees_with_the_journals(store)
    assert len(await listed(store)) > 20


async def test_the_public_list_is_newest_first_filtered_and_paged(any_store):
    async def ids(**filters):
        return [each.id for each in await outlast.sessions(store=any_store, **filters)]

    for id, name, creator in ("1", "a", "ann"), ("2", "b", "bob"), ("3", "a", "ann"), ("4", "a", "ann"):
        await Agent(ScriptedModel(["Hi."]), name=name).session(id, store=any_store, created_by=creator).run("Hi")
    await outlast.Session("4", store=any_store).delete()
    assert (await ids(), await ids(state="deleted"), await ids(agent="b")) == (["3", "2", "1"], ["4"], ["2"])
    [first] = await outlast.sessions(store=any_store, created_by="ann", limit=1)
    assert await ids(created_by="ann", after=first) == await ids(created_by="ann", after="3") == ["1"]
    with pytest.raises(SessionNotFound):
        await ids(created_by="ann", after="2")
    with pytest.raises(UsageError, match="'done' is not a state"):
        await ids(state="done")
