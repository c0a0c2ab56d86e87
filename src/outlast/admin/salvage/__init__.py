"""Making a new session from a damaged one."""
