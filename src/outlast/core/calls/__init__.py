"""What comes next for one operation."""
