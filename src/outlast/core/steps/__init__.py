"""What comes next for the steps and waits of a resumable call."""
