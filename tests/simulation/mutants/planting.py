"""Planting one fault, and looking for a seed that shows it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from unittest.mock import patch

from tests.simulation.world import simulate


@dataclass
class Mutant:
    invariant: str
    owner: object
    attribute: str
    fault: Callable
    """Stands in for the attribute, and gets the real one as its first argument."""
    suits: Callable
    """Whether a seed has the kind of work in which the fault can show."""

    def plant(self):
        fault = partial(self.fault, getattr(self.owner, self.attribute))
        return patch.object(self.owner, self.attribute, lambda *args, **options: fault(*args, **options))

    def hunt(self, seeds):
        """The first outcome that blames the right invariant, at a seed that passes without the fault."""
        for seed in filter(self.suits, seeds):
            with self.plant():
                outcome = simulate(seed, only=self.invariant)
            if outcome.invariant == self.invariant and not simulate(seed).invariant:
                return outcome
        return None


MUTANTS = {}


def mutant(invariant, owner, attribute, suits=lambda seed: True):
    def register(fault):
        MUTANTS[fault.__name__] = Mutant(invariant, owner, attribute, fault, suits)

    return register
