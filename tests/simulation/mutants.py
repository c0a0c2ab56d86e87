"""Faults planted in the real code, to show that the oracle would notice each."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from unittest.mock import patch

from msgspec.structs import replace

from outlast import events as ev
from outlast.core import gate
from outlast.core.family import Family
from outlast.core.state import State
from outlast.journal import FileStore, files
from outlast.journal.linefile import APPEND, LineFile
from outlast.runtime import clock
from outlast.runtime.operations import driver
from outlast.runtime.sessions.journal import Journal
from outlast.runtime.sessions.tree import Tree
from outlast.runtime.turns.model_calls import ModelCaller
from tests.simulation import ledger as rules
from tests.simulation.tools import TOOLS
from tests.simulation.world import simulate


@dataclass
class Mutant:
    invariant: str
    owner: object
    attribute: str
    fault: Callable
    """Stands in for the attribute, and gets the real one as its first argument."""

    def plant(self):
        fault = partial(self.fault, getattr(self.owner, self.attribute))
        return patch.object(self.owner, self.attribute, lambda *args, **options: fault(*args, **options))

    def hunt(self, seeds):
        """The first outcome that blames the right invariant, at a seed that passes without the fault."""
        for seed in seeds:
            with self.plant():
                outcome = simulate(seed)
            if outcome.invariant == self.invariant and not simulate(seed).invariant:
                return outcome
        return None


MUTANTS = {}


def mutant(invariant, owner, attribute):
    def register(fault):
        MUTANTS[fault.__name__] = Mutant(invariant, owner, attribute, fault)

    return register


class _Skipping:
    def __init__(self, disk, call):
        self._disk = disk
        setattr(self, call, lambda _: None)

    def __getattr__(self, name):
        return getattr(self._disk, name)


def _open_calls(journal):
    return journal.state.turn.open.values() if journal.state.turn else ()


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


@mutant(rules.RESULTS_AS_THEY_ARRIVE, Journal, "sync")
async def sync_results_together(real, self):
    if not (_open_calls(self) and all(isinstance(event, ev.CallResult) for event, _ in self._unsynced)):
        await real(self)


@mutant(rules.NO_BLIND_REPEAT, gate, "_after_interruption")
def retry_everything(real, *args):
    return None


@mutant(rules.NO_BLIND_REPEAT, gate, "_doubts_against")
def open_the_gate(real, *args):
    return []


@mutant(rules.NO_BLIND_REPEAT, driver, "ToolContext")
def reuse_a_key(real, key, *rest):
    return real("one key for all", *rest)


@mutant(rules.NO_BLIND_REPEAT, driver, "ToolContext")
def new_key_for_each_attempt(real, key, attempt, *rest):
    return real(key if attempt == 1 else clock.token(), attempt, *rest)


@mutant(rules.NO_BLIND_REPEAT, gate, "trusts_absence")
def believe_verify_too_soon(real, doubt):
    return doubt.record.left_running or real(doubt)


@mutant(rules.EVERY_CALL_ANSWERED, Journal, "record")
def drop_unstarted_calls(real, self, event):
    if isinstance(event, ev.CallResult) and event.outcome == "not_started":
        del self.state.turn.open[event.call]
        return event
    return real(self, event)


@mutant(rules.ONLY_WHAT_IS_PROVED, gate, "synthetic_result")
def say_not_started(real, call, reason, *_):
    return real(call, reason, "not_started")


@mutant(rules.ONLY_WHAT_IS_PROVED, gate, "synthetic_result")
def say_unknown(real, call, reason, *_):
    return real(call, reason, "unknown")


@mutant(rules.ONE_WRITER, files, "open_locked")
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


@mutant(rules.OWNED_CHILDREN, Tree, "open")
async def deliver_again_on_resume(real, self, writer):
    await real(self, writer)
    for child in self.children.values():
        if not child.state.turn:
            child.state.requests.clear()


@mutant(rules.JOURNAL_IS_DATA, ModelCaller, "_request")
def record_the_api_key(real, self):
    scope = self._scope
    scope.journal.record(ev.Configured(f"{scope.agent.model.name}?key={scope.agent.model.api_key}", ""))
    return real(self)


@mutant(rules.JOURNAL_IS_DATA, Family, "undecided")
def ask_tools_while_reading(real, self, *args, **options):
    for _, call in self.open_calls():
        for tool in TOOLS:
            if call.waiting and tool.name == call.call.name:
                tool.needs_approval(call.call.arguments)
    return real(self, *args, **options)


@mutant(rules.STABLE_PREFIX, ModelCaller, "_request")
def put_the_time_in_the_prompt(real, self):
    request = real(self)
    return replace(request, instructions=f"{request.instructions} It is {clock.now()}.")


@mutant(rules.MAIL, State, "apply")
def forget_moved_mail(real, self, event):
    real(self, event)
    self.items.clear()


@mutant(rules.MAIL, Family, "admit")
def lose_mail_in_mid_turn(real, self, mail):
    return None if self.root.turn and isinstance(mail, ev.MessageQueued) else real(self, mail)


@mutant(rules.MAIL, Family, "admit")
def ignore_cancels(real, self, mail):
    return None if isinstance(mail, ev.TurnStopping) else real(self, mail)


@mutant(rules.RUNS_END, Family, "runnable")
def overlook_queued_messages(real, self, state):
    return bool(state.turn) and real(self, state)
