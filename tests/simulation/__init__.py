"""The real runtime and file store over a simulated disk, clock and model. See docs/simulation.md."""
