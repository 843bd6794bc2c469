"""Triton kernels. Sums run in a fixed order, and only counters use atomics.

Loops over run-time sizes are `while` loops, since the interpreter cannot take such a `range`.
Arguments in capitals are compiled in.
"""
