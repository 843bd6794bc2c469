"""Finds a model in a folder or on the Hub, and reads it under one set of names."""
