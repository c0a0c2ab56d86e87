"""Real signals to the agent, and to a command's supervisor."""

import asyncio
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from outlast import Session
from outlast.admin.deletion import finish_deletions
from outlast.journal import open_store
from tests.support.agents import events_of, until
from tests.toolsets.workspace.rig import (
    BUILD,
    BUILT,
    agent_process,
    coder,
    edit,
    living,
    results_of,
    runs,
    shell,
    write,
)


@pytest.fixture(autouse=True)
async def no_build_is_left(folder):
    yield
    (folder / "go").touch()


async def killed_in_mid_build(number=signal.SIGKILL, store=None):
    with agent_process(shell(BUILD), store=store) as process:
        await until(runs)
        os.killpg(process.pid, number)
        process.wait()


async def attached(session):
    """A resume that has had time to find the command."""
    turn, before = asyncio.create_task(session.resume()), len(await events_of(session, "in_flight_start"))
    while len(await events_of(session, "in_flight_start")) == before:
        await asyncio.sleep(0.01)
    await asyncio.sleep(0.2)
    assert not turn.done()
    return turn


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT, signal.SIGTERM], ids=lambda number: number.name)
async def test_the_command_outlives_its_agent_and_a_resume_waits_for_it(number):
    await killed_in_mid_build(number)
    session, model = coder([], "Done.")
    turn = await attached(session)
    Path("go").touch()
    assert (await turn).status == "completed" and model.results == [BUILT]
    assert len(runs()) == 1 and await session.pending() == []


async def test_a_build_outlasts_any_number_of_deploys_and_the_usual_limit_of_verify(monkeypatch):
    monkeypatch.setattr("outlast.runtime.operations.engine.VERIFY_SECONDS", 0.01)
    session, model = coder([shell(BUILD)], "Done.")
    turn = asyncio.create_task(session.run("Go."))
    await until(runs)
    for _ in range(4):
        await session.suspend(grace=0)
        assert (await turn).status == "suspended"
        turn = await attached(session)
    Path("go").touch()
    assert (await turn).status == "completed" and model.results == [BUILT] and len(runs()) == 1


@pytest.mark.parametrize("after", [False, True], ids=["before", "after"])
async def test_a_kill_just_as_the_supervisor_starts(after):
    Path("go").touch()
    setup = f"from outlast.toolsets.workspace import commands; die_at(commands, '_start', {after})"
    with agent_process(shell(BUILD), setup=setup) as process:
        assert process.wait() == -9
    session, model = coder([], "Done.")
    assert (await session.resume()).status == "completed" and model.results == [BUILT] and len(runs()) == 1


async def test_with_its_supervisor_dead_it_is_unknown_and_holds_only_a_repeat_of_itself():
    await killed_in_mid_build()
    await until(lambda: b"compiling" in next(Path(".outlast").rglob("report")).read_bytes())
    os.kill(int(subprocess.check_output(["ps", "-o", "ppid=", "-p", str(runs()[0])])), signal.SIGKILL)
    session, model = coder([], [shell("echo other"), shell(BUILD)])
    [doubt] = (await session.resume()).pending
    assert model.results[0].startswith("[unknown]") and "Its output so far: compiling" in model.results[0]
    assert doubt.held.arguments == {"command": BUILD} and len(runs()) == 1
    assert (await events_of(session, "call_result"))[-1].content == "Exit status 0.\nother\n"


async def test_on_another_machine_it_is_unknown(tmp_path):
    await killed_in_mid_build()
    shutil.copytree(".outlast", tmp_path / "copy", ignore=shutil.ignore_patterns(".scratch"))
    session, model = coder([], "Done.", store=tmp_path / "copy")
    await session.resume()
    assert model.results[0].startswith("[unknown]") and len(runs()) == 1


async def test_a_cancel_from_another_process_ends_the_group_and_leaves_no_doubt():
    with agent_process(shell(f"sleep 100 & {BUILD}")) as process:
        await until(runs)
        await Session("s").cancel()
        await until(lambda: process.poll() is not None)
    await until(lambda: not living(group=runs()[0]))
    found = await events_of(Session("s"))
    assert any("was cancelled before it had finished" in str(getattr(event, "content", "")) for event in found)
    assert await Session("s").pending() == []


@pytest.mark.parametrize("resumed", [False, True])
async def test_a_cancel_ends_a_command_whose_agent_was_killed(resumed):
    await killed_in_mid_build()
    session, _ = coder([], "Done.")
    turn = await attached(session) if resumed else None
    await Session("s").cancel()
    await until(lambda: not living(group=runs()[0]))
    assert not turn or (await turn).status == "cancelled"


async def test_deleting_a_session_ends_its_command_and_leaves_nothing(any_store, tmp_path):
    await killed_in_mid_build(store=any_store)
    assert list(tmp_path.rglob("report"))
    while (await open_store(any_store).summary("s")).state == "running":
        await asyncio.sleep(0.01)
    await Session("s", store=any_store).delete(force=True)
    await until(lambda: not living(group=runs()[0]))
    assert [list(home.iterdir()) for home in tmp_path.rglob(".scratch")] == [[]]


async def test_what_a_deletion_left_on_this_machine_is_removed_later():
    for id in "ab":
        await coder([shell("echo secret")], "Done.", id=id)[0].run("Go.")
    await open_store().delete("a")
    await finish_deletions(open_store())
    assert os.listdir(".outlast/.scratch") == ["b"]


@pytest.mark.parametrize(
    "moment", ["changes, 'change'", "changes, '_keep', True", "os, 'fchmod'", "changes, 'replace', True"]
)
async def test_an_edit_that_is_killed_is_made_once(moment):
    Path("f").write_text("a")
    setup = f"from outlast.toolsets.workspace import changes; die_at({moment})"
    with agent_process(edit("f", "a", "a+"), write("g", "b"), setup=setup) as process:
        assert process.wait() == -9
    session, model = coder([], "Done.")
    assert (await session.resume()).status == "completed" and model.results == ["Saved f.", "Saved g."]
    assert Path("f").read_text() == "a+" and sorted(os.listdir()) == [".outlast", "f", "g"]


async def test_a_killed_write_is_unknown_if_someone_has_changed_the_file_since():
    setup = "from outlast.toolsets.workspace import changes; die_at(changes, 'replace', True)"
    with agent_process(write("f", "the agent's"), setup=setup) as process:
        assert process.wait() == -9
    Path("f").write_text("mine")
    session, model = coder([], "Done.")
    await session.resume()
    assert model.results[0].startswith("[unknown]") and Path("f").read_text() == "mine"


async def test_another_session_waits_for_an_orphaned_command_but_only_in_the_same_folder():
    await killed_in_mid_build()
    Path("other").mkdir()
    Path("other/go").touch()
    assert await results_of(shell(BUILD), folder="other") == [BUILT]
    turn = asyncio.create_task(results_of(shell(BUILD)))
    await asyncio.sleep(0.3)
    assert len(runs()) == 1 and not turn.done()
    Path("go").touch()
    assert await turn == [BUILT] and len(runs()) == 2
    session, model = coder([], "Done.")
    await session.resume()
    assert model.results == [BUILT] and len(runs()) == 2
