"""Measures the packed model against its source."""
