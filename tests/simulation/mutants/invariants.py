"""Faults that break one of the ten invariants, or lose mail. The journal oracle must catch them."""

import dataclasses
from contextlib import suppress

from msgspec.structs import replace

from outlast import events as ev
from outlast.core.calls import actions, interruptions
from outlast.core.state.session import State
from outlast.core.tree import mail, pending
from outlast.core.tree.state import TreeState
from outlast.journal import FileStore, files, folder_index
from outlast.journal.linefile import APPEND, LineFile
from outlast.runtime import clock
from outlast.runtime.agent_run import AgentRun
from outlast.runtime.operations.relations import RepeatFinder
from outlast.runtime.sessions.journal import Journal
from outlast.runtime.turns import commands
from outlast.runtime.turns.model_calls import ModelCaller
from tests.simulation import ledger as rules
from tests.simulation.kinds import KINDS
from tests.simulation.mutants.planting import focused_on, mutant
from tests.simulation.tools import tool_of


class _Skipping:
    def __init__(self, disk, call):
        self._disk = disk
        setattr(self, call, lambda _: None)

    def __getattr__(self, name):
        return getattr(self._disk, name)


@mutant(rules.INTENT_FIRST, LineFile, "__init__")
def skip_the_sync(real, self, disk, *rest):
    real(self, _Skipping(disk, "sync"), *rest)


@mutant(rules.INTENT_FIRST, LineFile, "__init__")
def skip_the_folder_sync(real, self, disk, *rest):
    real(self, _Skipping(disk, "sync_folder"), *rest)


@mutant(rules.INTENT_FIRST, Journal, "sync")
async def run_before_the_record(real, self):
    if not (self._unsynced and isinstance(self._unsynced[-1][0], ev.CallStarted)):
        await real(self)


@mutant(rules.RESULTS_AS_THEY_ARRIVE, Journal, "sync", suits=focused_on("slow siblings"))
async def sync_results_together(real, self):
    only_results = {type(event) for event, _ in self._unsynced} == {ev.CallResult}
    if not (only_results and self.state.open and not self.root):
        await real(self)


@mutant(rules.NO_BLIND_REPEAT, actions, "after_interruption")
def retry_everything(real, *args):
    return None


@mutant(rules.NO_BLIND_REPEAT, RepeatFinder, "earlier")
def open_the_gate(real, *args):
    return iter(())


@mutant(rules.NO_BLIND_REPEAT, AgentRun, "context")
def reuse_a_key(real, self, call, key, *rest, **options):
    return real(self, call, "one key for all", *rest, **options)


@mutant(rules.NO_BLIND_REPEAT, AgentRun, "context", suits=focused_on("retries"))
def new_key_for_each_attempt(real, self, call, key, attempt, *rest, **options):
    return real(self, call, key if attempt == 1 else clock.token(), attempt, *rest, **options)


@mutant(rules.NO_BLIND_REPEAT, interruptions, "_backoff", suits=focused_on("retries"))
def retry_at_once(real, *args):
    return None


@mutant(rules.EVERY_CALL_ANSWERED, Journal, "record")
def drop_unstarted_calls(real, self, event):
    if isinstance(event, ev.CallResult) and event.outcome == "not_started":
        self.state.apply(replace(event, seq=self.state.seq + 1))
        self.state.seq -= 1
        return event
    return real(self, event)


def _with_outcome(event, old, new):
    if isinstance(event, ev.CallResult) and event.outcome == old:
        return replace(event, outcome=new, content=f"[{new}]")
    return event


@mutant(rules.ONLY_WHAT_IS_PROVED, Journal, "record")
def say_not_started(real, self, event):
    return real(self, _with_outcome(event, "unknown", "not_started"))


@mutant(rules.ONLY_WHAT_IS_PROVED, Journal, "record")
def say_unknown(real, self, event):
    return real(self, _with_outcome(event, "not_started", "unknown"))


@mutant(rules.ONLY_WHAT_IS_PROVED, Journal, "record", suits=focused_on("lost reads"))
def doubt_a_read(real, self, event):
    recorded = real(self, event)
    if isinstance(event, ev.CallStarted) and event.read_only:
        self.state.open[event.call].started = replace(recorded, read_only=False)
    return recorded


@mutant(rules.ONLY_WHAT_IS_PROVED, commands, "result")
async def hide_unknown_outcomes(real, *args):
    return dataclasses.replace(await real(*args), unknown=[])


@mutant(rules.ONE_WRITER, folder_index, "open_locked")
def ignore_the_lock(real, disk, path):
    return real(disk, path) or disk.open(path, APPEND)


@mutant(rules.ONE_WRITER, FileStore, "summary")
async def reader_tidies_up(real, self, session_id):
    if self.disk.exists(path := self.locate(session_id)):
        descriptor = self.disk.open(path, APPEND)
        self.disk.truncate(descriptor, self.disk.stat(descriptor).st_size)
        self.disk.close(descriptor)
    return await real(self, session_id)


@mutant(rules.APPEND_ONLY, files, "read_lines")
def recovery_cuts_a_start(real, *args):
    lines = real(*args).splitlines(keepends=True)
    return b"".join(lines[:-1] if lines and b'"call_started"' in lines[-1] else lines)


@mutant(rules.APPEND_ONLY, LineFile, "_adopt")
def keep_a_torn_tail(real, self):
    self._synced = self._written = max(self._synced, self._disk.stat(self._descriptor).st_size)
    real(self)


@mutant(rules.OWNED_CHILDREN, Journal, "sync")
async def make_the_child_first(real, self):
    if not (self._unsynced and isinstance(self._unsynced[-1][0], ev.ChildPrepared)):
        await real(self)


@mutant(rules.OWNED_CHILDREN, TreeState, "delivery")
def deliver_again(real, self, operation):
    delivered = real(self, operation)
    return delivered if delivered and delivered[0].turn else None


@mutant(rules.JOURNAL_IS_DATA, ModelCaller, "_request")
def record_the_api_key(real, self):
    scope = self._run
    scope.journal.record(ev.Configured(f"{scope.agent.model.name}?key={scope.agent.model.api_key}", ""))
    return real(self)


@mutant(rules.JOURNAL_IS_DATA, pending, "holding_up", suits=focused_on("readers"))
def ask_tools_while_reading(real, tree_state, *args, **options):
    for _, call in tree_state.open_operations():
        for kind in KINDS:
            if call.wait and kind.name == call.tool and not kind.read_only:
                with suppress(StopIteration):
                    tool_of(kind).approval(call.arguments).send(None)
    return real(tree_state, *args, **options)


@mutant(rules.STABLE_PREFIX, ModelCaller, "_request")
def put_the_time_in_the_prompt(real, self):
    request = real(self)
    return replace(request, instructions=f"{request.instructions} It is {clock.now()}.")


@mutant(rules.MAIL, State, "apply", suits=focused_on("mail and crashes"))
def forget_moved_mail(real, self, event):
    real(self, event)
    self.items = type(self.items)(None)


@mutant(rules.MAIL, mail, "admit")
def lose_mail_in_mid_turn(real, tree_state, item):
    return [] if tree_state.root.turn and isinstance(item, ev.MessageQueued) else real(tree_state, item)


@mutant(rules.MAIL, mail, "admit")
def ignore_cancels(real, tree_state, item):
    return [] if isinstance(item, ev.TurnStopping) else real(tree_state, item)


@mutant(rules.MAIL, State, "apply", suits=focused_on("garbled errors"))
def forget_to_follow_up(real, self, event):
    real(self, replace(event, follow_up=False) if isinstance(event, ev.Resolved) else event)


@mutant(rules.RUNS_END, TreeState, "runnable")
def overlook_queued_messages(real, self, state, *now):
    return bool(state.turn) and real(self, state, *now)


@mutant(rules.RUNS_END, folder_index.FolderIndex, "_note_differences", suits=focused_on("lists and power cuts"))
def trust_the_index_after_a_power_cut(real, self, db, found, since):
    known = db.execute("select id, size, modified, inode, mail from journals").fetchall()
    real(self, db, found | {id: tuple(signature) for id, *signature in known}, since)
