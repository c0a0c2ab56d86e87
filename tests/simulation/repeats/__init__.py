"""Chats, forks, schedules and guarded loops that ask for the same few orders, judged by the rule for repeats."""
