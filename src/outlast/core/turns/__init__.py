"""What comes next for a turn."""
