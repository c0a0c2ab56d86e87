"""`rewind(files=True)`."""

import os
from pathlib import Path

import pytest

from outlast import Agent, Session, UsageError
from outlast.tools import Restored, Workspace
from outlast.toolsets.workspace import changes
from tests.support.agents import Crash, events_of
from tests.toolsets.workspace.rig import coder, edit, model_of, shell, write


@pytest.fixture(autouse=True)
def script(folder):
    Path("f").write_bytes(b"one\r\n")
    Path("f").chmod(0o755)


async def test_it_restores_files_lists_commands_and_lets_the_model_make_the_same_change(folder, any_store):
    calls = [edit("f", "one", "two"), edit("f", "two", "three"), write("a/b/c", "x"), write("a/d", "x"), shell("true")]
    session, model = coder(calls, "Done.", calls[:1], "Again.", store=any_store)
    await session.run("Go.")
    restored = await Session("s", store=any_store).rewind((await session.checkpoints())[0], files=True)
    assert restored == Restored([str(folder / name) for name in ("a/b/c", "a/d", "f")], ["true"])
    assert os.listdir() == ["f"] and Path("f").read_bytes() == b"one\r\n" and Path("f").stat().st_mode & 0o777 == 0o755
    await session.run("Once more.")
    assert Path("f").read_bytes() == b"two\r\n"
    assert "- shell(" in model.seen and "- edit_file(" not in model.seen


@pytest.mark.parametrize("later", [[], [edit("f", "mine", "ours")]], ids=["afterwards", "in between"])
async def test_it_refuses_to_lose_another_change_and_then_does_nothing(later):
    session, _ = coder([write("g", "x"), edit("f", "one", "two"), shell("echo mine >> f"), *later], "Done.")
    await session.run("Go.")
    with pytest.raises(UsageError, match=r"other changes to \S+/f\."):
        await session.rewind((await session.checkpoints())[0], files=True)
    assert Path("g").exists() and "two" in Path("f").read_text() and not await events_of(session, "rewind")


async def test_it_goes_back_in_stages_and_past_a_rewind_that_left_the_files():
    words = [("one", "two"), ("two", "three"), ("two", "four"), ("four", "five")]
    session, _ = coder(*(reply for pair in words for reply in ([edit("f", *pair)], "Done.")))
    for files, left in [(None, "two"), (True, "two"), (False, "four"), (None, "five")]:
        await session.run("Go.")
        if files is not None:
            await session.rewind((await session.checkpoints())[-1], files=files)
        assert Path("f").read_text().strip() == left
    await session.rewind((await session.checkpoints())[0], files=True)
    assert Path("f").read_bytes() == b"one\r\n"


async def test_it_covers_sub_agents_but_not_the_source_of_a_fork():
    child = Agent(model_of([edit("f", "one", "two")], "Done."), name="child", tools=[Workspace(".")])
    model = model_of([("child", {"message": "Go."})], [edit("f", "two", "three")], "Done.", "Hello.")
    session = Agent(model, tools=[Workspace(".")], subagents=[child]).session()
    await session.run("Go.")
    await session.run("Hello.")
    first, second = await session.checkpoints()
    with pytest.raises(UsageError, match="copied from"):
        await (await session.fork(second, "fork")).rewind(first, files=True)
    await session.rewind(first, files=True)
    assert Path("f").read_bytes() == b"one\r\n"


async def test_one_that_is_cut_short_can_be_made_again(monkeypatch):
    session, _ = coder([edit("f", "one", "two"), write("g", "x")], "Done.")
    await session.run("Go.")
    [checkpoint] = await session.checkpoints()

    def crash(*_):
        raise Crash

    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(changes, "replace", crash)
        await session.rewind(checkpoint, files=True)
    assert not Path("g").exists()
    await session.rewind(checkpoint, files=True)
    assert Path("f").read_bytes() == b"one\r\n"
