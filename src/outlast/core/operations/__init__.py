"""The record of one call, step or wait: its phases, and the doubts and results that it can have."""
