import ast
import os
import subprocess
import sys
from collections import Counter
from itertools import count, islice
from pathlib import Path

import pytest

from tests.simulation import actors, business, ledger, oracle, steps, waits
from tests.simulation.mutants import MUTANTS
from tests.simulation.repeats import oracle as repeat_oracle
from tests.simulation.scenario import focus_of
from tests.simulation.seeds import FAULTS, simulate
from tests.simulation.world import BUSINESS_RULES

SITUATIONS = (
    "crash: during a cancel", "crash: during recovery", "crash: power loss", "disk: unsynced bytes torn",
    "disk: unsynced bytes dropped", "disk: folder change lost", "disk: lock contended", "caller: task cancelled",
    "child: beside another", "child: follow-up", "child: nested start", "event: compaction", "event: rewind",
    "event: steered", "event: suspend", "gate: repeat under the first key", "person: denies",
    "resolved: happened, by late_result", "resolved: not happened, by verify", "turn: cancelled superseded",
    "waits for: doubt", "tool: retried after a pause", "caller: told of an unknown outcome",
    "business: a key stopped a second payment", "business: a late receipt outranks an early answer",
    "paid again: a person answered early", "paid again: a person freed the held call",
    "paid again: verify looked early",
    "paid again: retry at a service that ignores keys", "paid again: retry with other arguments and no identity",
    "paid again: another identity", "paid again: a tool renamed with no alias", "paid again: the model asked twice",
    "doubt: conflict", "doubt: partial", "doubt: stuck", "doubt: undo", "business: a payment is taken back",
    *(f"wait: {kind} {end}" for kind in ("signal", "callback", "question") for end in ("answered", "fell due")),
    "wait: timer fell due", "notice: tasks", "event: task_cancelled", "reply: repeats an open task",
    "disk: snapshot opened", "repeat: gets a notice", "host: gets a notice", "host: is held", "runner: started",
    "paid again: a person freed it from another session's call", "person: looks into another session's doubt",
    "person: undoes", "person: is refused an undo", "cap: its window has moved on",
    "paid again: a hold has ended", "paid again: a once has ended",
    *(f"paid again: knowingly, in a {kind}" for kind in ("chat", "fork", "firing", "scope")),
)  # fmt: skip
FOCUS_FOR = {
    "business: a late receipt outranks an early answer": "hasty people",
    "doubt: conflict": "hasty people",
    "person: is refused an undo": "a person's undo",
    "person: undoes": "a person's undo",
    "paid again: a person answered early": "hasty people",
    "paid again: a tool renamed with no alias": "renames with no alias",
    "paid again: another identity": "identities",
    "paid again: retry with other arguments and no identity": "retrying namesakes",
    "paid again: verify looked early": "late requests",
}
"""Where to look for the situations that the broad themes rarely meet."""
QUICK_TO_CATCH = ("skip_the_sync", "hold_nothing", "run_an_interrupted_step_again", "run_beside_a_running_match")


def run_seeds(seeds):
    counts = Counter()
    for outcome in map(simulate, seeds):
        assert not outcome.invariant, f"{outcome}\nTo see it: python -m tests.simulation --seed {outcome.seed} --trace"
        counts.update(outcome.counts)
    return counts


def test_a_quick_set_of_seeds_passes():
    assert run_seeds(range(120))["event: call_result"] > 120


@pytest.mark.slow
def test_a_larger_set_of_seeds_passes_and_meets_every_fault():
    counts = run_seeds(range(120, 500))
    for name in (*FAULTS, *SITUATIONS, *(f"action: {action.__name__}" for action in actors.WEIGHTS)):
        # Any change to Outlast changes what each seed meets, so look further for whatever is missing.
        further = islice((seed for seed in count(500) if focus_of(seed) == FOCUS_FOR.get(name)), 3000)
        while not counts[name] and (seed := next(further, None)):
            counts.update(run_seeds([seed]))
        assert counts[name], f"No seed met {name!r}."


@pytest.mark.slow
def test_a_seed_writes_the_same_bytes_in_any_process_and_order():
    here = [simulate(seed).digest for seed in range(60)]
    script = "from tests.simulation.seeds import simulate; print(*(simulate(s).digest for s in range(59, -1, -1)))"
    there = subprocess.check_output(
        [sys.executable, "-c", script],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"PYTHONHASHSEED": "7"},
        text=True,
    )
    assert there.split()[::-1] == here
    assert len(set(here)) > 50


@pytest.mark.parametrize(
    "name", [name if name in QUICK_TO_CATCH else pytest.param(name, marks=pytest.mark.slow) for name in MUTANTS]
)
def test_a_planted_fault_is_caught(name):
    caught_at = next(MUTANTS[name].catches(tries=600), None)
    assert caught_at is not None, f"Does it still fit the code? python -m tests.simulation --seed SEED --plant {name}"


def test_every_planted_fault_replaces_something_that_exists():
    assert [name for name, mutant in MUTANTS.items() if not hasattr(mutant.owner, mutant.attribute)] == []


def test_every_invariant_and_business_rule_has_a_planted_fault():
    blamed = {mutant.invariant for mutant in MUTANTS.values()}
    assert {rule.split()[0] for rule in blamed} >= {str(number) for number in range(1, 11)}
    assert blamed >= {*BUSINESS_RULES, *repeat_oracle.RULES}


@pytest.mark.parametrize("module", [ledger, steps, oracle, business, waits, repeat_oracle])
def test_the_oracles_share_no_code_with_the_runtime(module):
    nodes = ast.walk(ast.parse(Path(module.__file__).read_text()))
    imports = [ast.unparse(node) for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
    assert not [line for line in imports if "outlast" in line]
