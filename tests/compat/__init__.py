"""The two promises, tested against the source of the last release itself."""
