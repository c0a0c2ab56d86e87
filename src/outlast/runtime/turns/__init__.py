"""Running a turn: the loop, model requests and sub-agents."""
