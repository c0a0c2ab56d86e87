"""The effects of a delegation: owning a child before it exists, making it once, and finding it again."""

from msgspec.structs import replace

from outlast import events as ev
from outlast.core.turns import delegation
from outlast.runtime.agent_run import AgentRun
from outlast.runtime.sessions import closing
from outlast.runtime.sessions.journal import Journal
from outlast.runtime.sessions.recovery import writable_child
from outlast.runtime.sessions.tenancy import Tenant
from outlast.runtime.turns.calls import CallDriver


async def reach(driver: CallDriver) -> AgentRun | None:
    """The scope in which the child can run. None if the call has been moved on in some other way."""
    run, call, tree = driver.run, driver.operation, driver.run.tree
    if call.child is None:
        await _prepare(driver)
        return None
    agent = run.agent.subagent(call.tool)
    if why := delegation.reason_to_close(tree.state, run.state, call, agent is not None):
        await _settle(driver, await closing.close_delegation(tree, run.journal, call, why))
    elif agent and (child := await _confirmed_child(driver, call.child)):
        child.listeners = agent.listeners(run.journal.listeners)
        return AgentRun(tree, child, agent, run.deps, run, call)
    else:
        await _settle(driver, closing.lost_delegation(call, "exception-before-results"))
    return None


async def report(driver: CallDriver, child: Journal) -> None:
    """Give the call the result of the child's turn."""
    call, tree = driver.operation, driver.run.tree
    if delivered := tree.state.delivery(call):
        await _settle(
            driver, await closing.delegation_result(tree, call, child, delivered[1], "exception-before-results")
        )


async def _settle(driver: CallDriver, result: ev.CallResult) -> None:
    child = driver.operation.child
    driver.record([result])
    if child:
        await driver.run.tree.drop_child(child.agent_id)


async def _prepare(driver: CallDriver) -> None:
    run, call, tree = driver.run, driver.operation, driver.run.tree
    driver.record([event := delegation.prepare(call, run.state, run.depth, **driver.arguments)])
    if isinstance(event, ev.ChildPrepared) and event.follow_up:
        child = await tree.load_child(event.agent_id)
        if child is None or child.state.end:
            why = tree.unreadable.get(event.agent_id, "It has ended.")
            await _settle(driver, delegation.unreachable(call, event.agent_id, why))
        else:
            await tree.open_child(child)


async def _confirmed_child(driver: CallDriver, prepared: ev.ChildPrepared) -> Journal | None:
    """The child's journal, made and confirmed if need be. None if it is lost."""
    run, call, agent_id = driver.run, driver.operation, prepared.agent_id
    tree, journal = run.tree, run.journal
    await journal.sync()
    child, handle = await writable_child(tree, agent_id), run.state.children.get(agent_id)
    if not handle or handle.phase != "starting":
        return child
    if child is None:
        if await journal.store.read(agent_id):
            return None
        child = Journal(journal.store, agent_id, tree.root)
        tree.adopt(child)
        await tree.open_child(child)
        first = Tenant(created_by=run.state.start.created_by).first_line(agent_id, prepared.tool)
        child.record(replace(first, parent=journal.id, root=tree.root.id, heard=call.as_of))
        child.listeners = journal.listeners
        await child.sync()
    journal.record(ev.ChildConfirmed(call.id, agent_id))
    await journal.sync()
    return child
