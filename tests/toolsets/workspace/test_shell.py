"""Commands, while their agent lives."""

import asyncio
from pathlib import Path

import pytest

from outlast import Agent, ToolContext, UsageError, tool
from outlast.tools import Workspace
from tests.support.agents import until
from tests.toolsets.workspace.rig import BUILD, coder, edit, living, model_of, read, results_of, runs, shell, write

pytestmark = pytest.mark.usefixtures("folder")


async def test_any_exit_is_a_known_result():
    results = await results_of(shell("echo out; echo err >&2; exit 7"), shell("kill -9 $$"), shell("yes | head -1"))
    assert results == ["Exit status 7.\nout\nerr\n", "Killed by signal 9.", "Exit status 0.\ny\n"]


async def test_a_command_needs_approval_by_default_and_holds_up_what_follows(folder):
    model = model_of([write("a", "1"), shell("cp a b"), edit("b", "1", "2")], "Done.")
    session = Agent(model, tools=[Workspace(".")]).session()
    [approval] = (await session.run("Go.")).pending
    assert approval.arguments["command"] == "cp a b" and not Path("b").exists()
    await session.approve(approval.id)
    assert (await session.resume()).status == "completed" and Path("b").read_text() == "2"


async def test_a_command_gets_no_input_and_no_secrets(monkeypatch):
    monkeypatch.setenv("DATABASE_URL", "hunter2")
    [result] = await results_of(shell("cat; env"), env={"CC": "clang"})
    assert "CC=clang" in result and "PATH=" in result and "hunter2" not in result


async def test_long_output_is_bounded_on_disk_and_keeps_its_start_and_end():
    [result] = await results_of(shell("seq 2000000"))
    assert result.startswith("Exit status 0.\n1\n2\n") and result.endswith("\n1999999\n2000000\n")
    assert "14,858,896 bytes are left out" in result
    assert sum(file.stat().st_size for file in Path(".outlast/.scratch").rglob("*") if file.is_file()) < 31_000


async def test_output_and_commands_that_are_not_text():
    binary, latin, null = await results_of(shell("head -c 99 /dev/zero"), shell(r"printf 'caf\351'"), shell("a\0b"))
    assert "binary, so its 99 bytes" in binary and latin.endswith("caf\ufffd") and "could not be started" in null


async def test_a_timeout_ends_the_whole_group_even_if_it_ignores_sigterm():
    [result] = await results_of(shell(f"trap '' TERM; sleep 100 & {BUILD}", timeout=0.5))
    assert result == "The command reached its timeout, and was ended.\ncompiling\n"
    await until(lambda: not living(group=runs()[0]))


async def test_a_command_that_leaves_a_daemon_returns_and_the_daemon_can_go_on_writing():
    daemon = "(until [ -e go ]; do sleep 0.02; done; seq 100000 && touch served) & echo started"
    try:
        assert await results_of(shell(daemon)) == ["Exit status 0.\nstarted\n"]
    finally:
        Path("go").touch()
    await until(Path("served").exists)


async def test_calls_keep_the_order_of_their_reply():
    calls = shell("sleep 0.1; echo a > f"), edit("f", "a", "b"), read("f"), edit("f", "b", "c"), shell("cat f")
    assert await results_of(*calls) == ["Exit status 0.", "Saved f.", "b\n", "Saved f.", "Exit status 0.\nc\n"]


async def test_a_repeat_runs_once_its_result_has_been_seen_and_in_any_other_session():
    count = shell("echo >> log")
    session, model = coder([count, count], [count], "Done.")
    await session.run("Go.")
    assert "was not run" in model.results[1] and Path("log").read_text() == "\n" * 2
    await results_of(count)
    assert Path("log").read_text() == "\n" * 3


async def test_one_command_in_two_folders_is_two_actions(folder):
    children = []
    for name in "ab":
        (folder / name).mkdir()
        tools = [Workspace(name, approval=False)]
        children.append(Agent(model_of([shell("touch built")], "Done."), name=name, tools=tools))
    await Agent(model_of([(name, {"message": "Build."}) for name in "ab"], "Done."), subagents=children).run("Go.")
    assert Path("a/built").exists() and Path("b/built").exists()


async def test_a_cancel_ends_a_command_that_is_a_step():
    workspace = Workspace(".", approval=False)

    @tool(resumable=True)
    async def release(ctx: ToolContext) -> str:
        return await ctx.step("build", workspace.shell, command=BUILD)

    session = Agent(model_of([("release", {})]), tools=[release]).session()
    turn = asyncio.create_task(session.run("Go."))
    await until(runs)
    await session.cancel()
    await turn
    await until(lambda: not living(group=runs()[0]))


def test_a_workspace_must_exist():
    with pytest.raises(UsageError, match="nowhere is not one"):
        Workspace("nowhere")
