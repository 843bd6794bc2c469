"""A module for each kind of part. `common/` has what they share, and is all that others import."""
