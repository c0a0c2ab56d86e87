import ast
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from tests.simulation import actors, ledger, oracle
from tests.simulation.mutants import MUTANTS
from tests.simulation.world import FAULTS, simulate

SITUATIONS = (
    "crash: during a cancel", "crash: during recovery", "crash: power loss", "disk: unsynced bytes torn",
    "disk: unsynced bytes dropped", "disk: folder change lost", "disk: lock contended", "caller: task cancelled",
    "child: beside another", "child: follow-up", "child: nested start", "event: compaction", "event: rewind",
    "event: steered", "event: suspend", "gate: held", "gate: repeat under the first key", "person: denies",
    "resolved: happened, by late_result", "resolved: not happened, by verify", "turn: cancelled superseded",
)  # fmt: skip


def test_a_fixed_set_of_seeds_passes_and_meets_every_fault():
    counts = Counter()
    for outcome in map(simulate, range(1000)):
        assert not outcome.invariant, f"{outcome}\nTo see it: python -m tests.simulation --seed {outcome.seed} --trace"
        counts.update(outcome.counts)
    expected = (*FAULTS, *SITUATIONS, *(f"action: {action.__name__}" for action in actors.WEIGHTS))
    assert [name for name in expected if not counts[name]] == []


def test_a_seed_writes_the_same_bytes_in_any_process_and_order():
    here = [simulate(seed).digest for seed in range(60)]
    script = "from tests.simulation.world import simulate; print(*(simulate(s).digest for s in range(59, -1, -1)))"
    there = subprocess.check_output(
        [sys.executable, "-c", script],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"PYTHONHASHSEED": "7"},
        text=True,
    )
    assert there.split()[::-1] == here
    assert len(set(here)) > 50


@pytest.mark.parametrize("name", MUTANTS)
def test_a_planted_fault_is_caught(name):
    assert MUTANTS[name].hunt(range(5000))


def test_every_invariant_has_a_planted_fault():
    assert {mutant.invariant.split()[0] for mutant in MUTANTS.values()} >= {str(number) for number in range(1, 11)}


@pytest.mark.parametrize("module", [ledger, oracle])
def test_the_oracle_shares_no_code_with_the_runtime(module):
    nodes = ast.walk(ast.parse(Path(module.__file__).read_text()))
    imports = [ast.unparse(node) for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
    assert imports
    assert not [line for line in imports if "outlast" in line]
