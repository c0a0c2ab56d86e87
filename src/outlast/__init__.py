"""Outlast: LLM agents that outlive their process."""
