"""The only code that orders effects: decide, commit, act, commit."""
