"""Running operations: tools, their `verify`, and what is recorded about each."""
