"""Asking the application's own functions about inputs, calls, results, replies and turns."""
