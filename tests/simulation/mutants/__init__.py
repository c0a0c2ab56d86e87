"""Faults planted in the real code, to show that the oracles would notice each."""

from tests.simulation.mutants import invariants, long_work, payments, repeats
from tests.simulation.mutants.planting import MUTANTS

__all__ = ["MUTANTS", "invariants", "long_work", "payments", "repeats"]
