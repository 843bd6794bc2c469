"""Runs the source model on that text, and records what each site meets."""
