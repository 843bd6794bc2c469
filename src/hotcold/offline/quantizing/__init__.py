"""Turns the source's matrices into stored rows."""
