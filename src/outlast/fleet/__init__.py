"""Turns run by a fleet of workers. `Fleet` hands them over, and `outlast.fleet.worker.run_worker` runs them."""

from outlast.fleet.client import Fleet, GivenUp

__all__ = ["Fleet", "GivenUp"]
