"""A root session and its children as their writer holds them: journals, the lock, the inbox and recovery."""
