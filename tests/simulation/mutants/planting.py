"""Planting one fault, and looking for a seed that shows it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import count, islice
from unittest.mock import patch

from tests.simulation.focuses import FOCUSES
from tests.simulation.repeats.oracle import RULES as REPEAT_RULES
from tests.simulation.scenario import focus_of
from tests.simulation.seeds import is_about_repeats, simulate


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

    def catches(self, tries, start=0):
        """Of that many suitable seeds, those that blame the right invariant, and pass without the fault."""
        of_its_world = (seed for seed in count(start) if is_about_repeats(seed) == (self.invariant in REPEAT_RULES))
        for seed in islice(filter(self.suits, of_its_world), tries):
            with self.plant():
                outcome = simulate(seed, only=self.invariant)
            if outcome.invariant == self.invariant and not simulate(seed).invariant:
                yield seed


MUTANTS = {}


def focused_on(name):
    if name not in FOCUSES:
        raise KeyError(name)
    return lambda seed: focus_of(seed) == name


def mutant(invariant, owner, attribute, suits=lambda seed: not focus_of(seed)):
    def register(fault):
        MUTANTS[fault.__name__] = Mutant(invariant, owner, attribute, fault, suits)

    return register
