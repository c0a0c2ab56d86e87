"""The fold: what a journal's events add up to."""
