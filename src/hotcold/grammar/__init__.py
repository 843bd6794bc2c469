"""Schemas and call formats, made into masks over the vocabulary."""
