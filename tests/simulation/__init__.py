"""The real runtime and file store over a simulated disk, clock and model. See docs/internals/simulation.md."""
