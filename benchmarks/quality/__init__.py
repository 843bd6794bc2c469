"""How close a packed model stays to its source."""
