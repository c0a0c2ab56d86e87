"""Faults that pay twice or without approval. The business oracle must catch them with no help from the other."""

from functools import partial

from msgspec.structs import replace

from outlast import events as ev
from outlast.core.calls import gate, interruptions, starting
from outlast.core.operations import amendments
from outlast.core.tree import mail
from outlast.errors import ToolError
from outlast.runtime.operations.relations import RepeatFinder
from outlast.runtime.sessions import snapshots
from outlast.toolsets import outcomes
from tests.simulation.business import ACCOUNTED_FOR, APPROVED_AS_SHOWN, PAID_ONCE
from tests.simulation.mutants import planting
from tests.simulation.mutants.planting import focused_on
from tests.simulation.scenario import is_about_calls
from tests.simulation.tools import Garbled

mutant = partial(planting.mutant, suits=is_about_calls)


# The first three were faults of the first release.


@mutant(PAID_ONCE, RepeatFinder, "verifier", suits=focused_on("namesakes"))
def ask_a_namesakes_verify(real, self, doubt):
    return self.tool if self.tool.verifiable and doubt.tool == self.tool.name else None


@mutant(PAID_ONCE, mail, "admit", suits=focused_on("hasty people"))
def drop_a_late_result(real, family, item):
    late = isinstance(item, ev.Resolved) and item.by == "late_result"
    doubted = family.root.shared.doubts.get(item.call) if late else None
    return [] if doubted and doubted.resolution else real(family, item)


@mutant(APPROVED_AS_SHOWN, starting, "approval", suits=focused_on("held approvals"))
def take_freeing_for_approval(real, operation, *rest):
    return None if operation.review.answers else real(operation, *rest)


@mutant(APPROVED_AS_SHOWN, starting, "approval", suits=focused_on("new defaults"))
def run_a_new_default_unasked(real, operation, *rest):
    asked = operation.review.last_approval
    return None if asked and asked.question in operation.review.answers else real(operation, *rest)


@mutant(APPROVED_AS_SHOWN, amendments, "unapplied", suits=focused_on("new defaults"))
def run_the_original_of_an_edit(real, operation):
    edit = real(operation)
    return edit and replace(edit, arguments=operation.arguments)


@mutant(PAID_ONCE, RepeatFinder, "earlier")
def hold_nothing(real, *args):
    return iter(())


@mutant(ACCOUNTED_FOR, snapshots, "load", suits=focused_on("doubts between turns"))
async def leave_doubts_out_of_a_snapshot(real, *args):
    if found := await real(*args):
        state = found[1]
        if not state.turn:
            state.shared.doubts.clear()
            state.shared.unresolved.clear()
    return found


@mutant(PAID_ONCE, RepeatFinder, "_relation", suits=focused_on("renames"))
def forget_aliases(real, self, doubt):
    return real(self, doubt) if doubt.tool not in self.tool.names[1:] else None


@mutant(PAID_ONCE, RepeatFinder, "_relation", suits=focused_on("renames with no alias"))
def forget_vanished_tools(real, self, doubt):
    return None if (relation := real(self, doubt)) == "vanished" else relation


@mutant(PAID_ONCE, RepeatFinder, "_relation", suits=focused_on("retrying namesakes"))
def lend_a_key_to_a_namesake(real, self, doubt):
    return "same" if (relation := real(self, doubt)) == "namesake" else relation


@mutant(PAID_ONCE, gate, "_freed", suits=focused_on("held calls"))
def free_a_call_from_every_doubt(real, operation, earlier):
    return bool(operation.review.answers)


@mutant(PAID_ONCE, interruptions, "trusts_absence", suits=focused_on("slow tools"))
def believe_verify_while_the_tool_runs(real, doubt):
    return doubt.left_running or real(doubt)


@mutant(PAID_ONCE, interruptions, "by_verify", suits=focused_on("late requests"))
def ignore_settle(real, doubt, *rest):
    return real(replace(doubt, ts=doubt.ts.replace(year=2000)), *rest)


@mutant(PAID_ONCE, outcomes, "raised", suits=focused_on("garbled errors"))
def take_an_unexpected_error_for_proof(real, error, *rest):
    return real(ToolError() if isinstance(error, Garbled) else error, *rest)


@mutant(ACCOUNTED_FOR, outcomes, "raised")
def take_any_error_for_proof(real, error, *rest):
    return real(ToolError(str(error)), *rest)
