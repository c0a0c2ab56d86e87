"""The text of an error in the functions that prepare a turn reaches the log, and nothing else."""

import pytest

from outlast import Agent, HookFailed, tool
from outlast.testing import ScriptedModel
from tests.support.agents import call

SECRET = "sk-live-1234"


def ask_the_vault(*_):
    raise PermissionError(f"The key {SECRET} has expired.")


OPTIONS = {
    "deps_from": {"deps_from": ask_the_vault},
    "instructions": {"instructions": ask_the_vault},
    "enabled": {"tools": [tool(lambda: "Paid.", name="pay", enabled=ask_the_vault)]},
}


def stored(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file()).decode(errors="replace")


@pytest.mark.parametrize("function", OPTIONS)
@pytest.mark.parametrize("in_a_child", [False, True])
async def test_only_the_type_is_stored_or_shown(tmp_path, caplog, function, in_a_child):
    agent = Agent(ScriptedModel(["Hi."]), name="clerk", **OPTIONS[function])
    if in_a_child:
        agent = Agent(ScriptedModel([[call("clerk", message="Go")], "Done."]), subagents=[agent])
    with pytest.raises(HookFailed, match=f"{function} function failed with PermissionError") as raised:
        await agent.run("Go", store=tmp_path)
    assert "PermissionError" in stored(tmp_path) and SECRET not in stored(tmp_path) + str(raised.value)
    assert SECRET in caplog.text and isinstance(raised.value.__cause__, PermissionError)
