"""The tools of a working directory."""
