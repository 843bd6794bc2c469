"""Measurements that take too long for a test, or that read a clock. See `__main__.py`."""
