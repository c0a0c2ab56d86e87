"""Instructions and tools that depend on the session. They are asked for once a turn, so a resume sends the same."""

from outlast import events as ev
from outlast.core.text import scrub
from outlast.errors import UsageError
from outlast.runtime.agent_run import AgentRun
from outlast.runtime.hooks.asking import HOOK_SECONDS


async def prepare(run: AgentRun) -> None:
    """Ask for what this turn has not recorded yet. An error fails the run, and the turn stays resumable."""
    turn, write = run.state.open_turn, run.agent.instructions
    switches = {name: tool.enabled for name, tool in run.tools.items() if tool.enabled and name not in turn.enabled}
    if not switches and (isinstance(write, str) or turn.instructions is not None):
        return
    await run.journal.sync()
    instructions = None
    if not isinstance(write, str) and turn.instructions is None:
        with run.hiding_errors("instructions"):
            instructions = await run.called(write, run.context(), timeout=HOOK_SECONDS)
        if not isinstance(instructions, str):
            raise UsageError(f"The instructions function must return a string, not {type(instructions).__name__}.")
    with run.hiding_errors("enabled"):
        enabled = {
            name: bool(await run.called(switch, run.context(tool=name), timeout=HOOK_SECONDS))
            for name, switch in switches.items()
        }
    unchanged = instructions == run.state.instructions
    run.journal.record(ev.TurnPrepared(enabled, None if unchanged else scrub(instructions), unchanged))
