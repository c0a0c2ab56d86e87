"""Calls that another framework makes, run as operations of a scope."""
