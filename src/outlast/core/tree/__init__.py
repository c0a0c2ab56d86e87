"""A root session with its sub-agents: who is blocked, and what a person can answer."""
