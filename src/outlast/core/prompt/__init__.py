"""What goes to a model and comes back: legal replies, answers, compaction and size limits."""
