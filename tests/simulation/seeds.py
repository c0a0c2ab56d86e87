"""Which of the two worlds a seed runs in."""

from tests.simulation import scenario, world
from tests.simulation.repeats import stories
from tests.simulation.repeats.world import Shop

FAULTS = tuple(scenario.FAULTS | stories.FAULTS)


def is_about_repeats(seed):
    return seed % stories.EVERY == 0


def simulate(seed, trace=False, only=None):
    return Shop(seed, trace).simulate() if is_about_repeats(seed) else world.simulate(seed, trace, only)
