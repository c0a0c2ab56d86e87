"""What a journal says, in the forms that people read."""
