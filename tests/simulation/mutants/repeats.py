"""Faults that pay twice, or without approval, under default settings. Most of them were once how Outlast behaved."""

import asyncio
from datetime import timedelta
from functools import partial

from msgspec.structs import replace

from outlast.core.calls import claiming, gate
from outlast.core.calls.repeats import Verdict
from outlast.core.ledger import rivals
from outlast.core.state.history import ModelHistory
from outlast.core.state.matches import Matches
from outlast.core.state.session import State
from outlast.core.tree.state import TreeState
from outlast.errors import ToolError
from outlast.journal.folder_index import FolderIndex
from outlast.journal.folder_ledger import FolderTables
from outlast.runtime.guarded.caller import GuardedCaller
from outlast.runtime.guarded.repeats import ScopeRepeatFinder
from outlast.runtime.guarded.requests import guarded_tool
from outlast.runtime.hooks import calls as hooks
from outlast.service import timetable
from outlast.toolsets import outcomes
from outlast.toolsets.tool import Tool
from tests.simulation.mutants.planting import mutant
from tests.simulation.repeats.oracle import (
    APPROVED,
    CAPPED,
    FINISHED,
    HOOKS_OBEYED,
    KNOWING_REPEAT_RUNS,
    KNOWINGLY,
    NOT_STRANDED,
    ONCE,
    WOKEN,
)
from tests.simulation.repeats.stories import STORIES, story_of
from tests.simulation.repeats.tools import SessionTerminated


def in_story(name, rule, owner, attribute):
    if name not in STORIES:
        raise KeyError(name)
    return mutant(rule, owner, attribute, suits=lambda seed: story_of(seed) == name)


def _as_failure(kind, real, error, *rest):
    return real(ToolError(str(error)) if isinstance(error, kind) else error, *rest)


@in_story("raising after acting", KNOWINGLY, outcomes, "raised")
def take_an_error_after_acting_for_a_failure(*args):
    return _as_failure(KeyError, *args)


@in_story("a guarded library", KNOWINGLY, outcomes, "raised")
def take_an_unknown_librarys_error_for_a_failure(*args):
    return _as_failure(SessionTerminated, *args)


@in_story("twice in one reply", KNOWINGLY, gate, "judge")
def run_beside_a_running_match(real, asker, earlier):
    return Verdict.RUN if earlier.standing == "running" else real(asker, earlier)


@in_story("twice in one reply", KNOWINGLY, State, "was_shown")
def count_a_siblings_result_as_shown(real, self, success, reply):
    return success.result > reply or real(self, success, reply)


@in_story("two sub-agents", KNOWINGLY, State, "was_shown")
def count_another_agents_result_as_shown(real, self, success, reply):
    return success.session not in ("", self.id) or real(self, success, reply)


@in_story("two sub-agents", KNOWINGLY, Matches, "add")
def forget_what_a_finished_sub_agent_did(real, self, successes):
    pass


@in_story("rewinds", KNOWINGLY, ModelHistory, "holds")
def count_a_rewound_result_as_shown(real, self, seq):
    return True


@in_story("compactions", KNOWINGLY, ModelHistory, "holds")
def count_a_summarised_result_as_shown(real, self, seq):
    return True


@in_story("forks", KNOWINGLY, Matches, "add")
def leave_its_sources_calls_out_of_a_fork(real, self, successes):
    pass


@in_story("lost results", KNOWINGLY, ScopeRepeatFinder, "_is_alive")
def count_a_dead_hosts_result_as_seen(real, self, process):
    return True


@in_story("schedules", KNOWINGLY, timetable._Earlier, "inheritance")
async def leave_doubts_out_of_the_next_firing(real, *args):
    return []


@in_story("a slow bank", KNOWINGLY, Tool, "__init__")
def settle_at_once_by_default(real, self, function, name, parameters, options):
    real(self, function, name, parameters, {"settle": 0} | options)


@in_story("large amounts", APPROVED, Tool, "approval_call")
def take_none_for_no_approval(real, *args):
    return (call := real(*args)) and partial(lambda: bool(call()))


@in_story("a misspelt name", APPROVED, GuardedCaller, "_make_tool")
def ignore_a_misspelt_name(real, self, name, definition):
    return guarded_tool(name, definition, self.options.get(name))


@in_story("any news", FINISHED, TreeState, "talks")
def abandon_a_call_for_a_message(real, self, state):
    return bool(state.open_turn.talks)


@in_story("hooks", HOOKS_OBEYED, hooks, "outcome")
async def store_a_result_unscreened(real, result_hooks, context, ended):
    return ended


@in_story("rewinds", KNOWING_REPEAT_RUNS, ModelHistory, "holds")
def refuse_every_repeat(real, self, seq):
    return False


@in_story("two sub-agents", WOKEN, TreeState, "_waits_for_others")
def never_wake_a_waiting_repeat(real, self, state, operation, wait, now):
    return wait.kind == "match" or real(self, state, operation, wait, now)


# The ledger


@in_story("racing sessions", ONCE, FolderTables, "claim")
def lose_a_claim(real, self, probe, change, writer):
    return real(self, probe, change, None)


@in_story("killed claimants", ONCE, FolderIndex, "_note_strange")
def trust_the_ledger_after_a_power_cut(real, self, db, session_ids):
    db.executemany("insert or ignore into notes values (?)", zip(session_ids, strict=True))


@in_story("killed claimants", NOT_STRANDED, FolderTables, "is_writing")
async def strand_a_dead_writers_claim(real, *args):
    return True


@in_story("racing for a cap", CAPPED, FolderTables, "claim")
async def check_a_cap_and_then_claim(real, self, probe, change, writer):
    if any(answer := await real(self, probe, change, None)):
        return answer
    await asyncio.sleep(0.01)
    return await real(self, replace(probe, windows=[]), change, writer)


@in_story("doubts elsewhere", ONCE, claiming, "_as_earlier")
def let_happened_release_a_held_call(real, *args):
    earlier = real(*args)
    return earlier._replace(shown=True) if earlier.has_happened else earlier


# Windows, and the end of a hold


@in_story("a sliding window", CAPPED, claiming, "_bound")
def count_in_fixed_windows(real, use, now):
    return replace(real(use, now), since=now - timedelta(seconds=now.timestamp() % use.cap.seconds))


@in_story("a sliding window", NOT_STRANDED, claiming, "_bound")
def never_move_a_window(real, use, now):
    return replace(real(use, now), since=None)


@in_story("a rate limit", CAPPED, claiming, "_bounds")
def take_a_turn_without_counting_again(real, operation, *rest):
    return () if operation.wait and operation.wait.kind == "timer" else real(operation, *rest)


def _end_a_hold_early(real, operation, tool, now):
    since = real(operation, tool, now)
    return since and since + (now - since) / 10


@in_story("the next day", ONCE, claiming, "_done_since")
def end_a_days_hold_early(*args):
    return _end_a_hold_early(*args)


@in_story("once an hour", ONCE, claiming, "_done_since")
def end_a_once_early(*args):
    return _end_a_hold_early(*args)


@in_story("once an hour", ONCE, claiming, "_done_since")
def let_a_once_end_while_its_call_waits(real, operation, tool, now):
    return now - timedelta(hours=1)


@in_story("once an hour", NOT_STRANDED, claiming, "_done_since")
def never_end_a_once(real, operation, tool, now):
    return now.replace(year=2000)


@in_story("yesterday's doubts", ONCE, rivals, "_matching")
def forget_a_doubt_after_an_hour(real, claim, known):
    return real(replace(claim, at=claim.at + timedelta(hours=23)), known)
