"""Damaged and odd packed files, whose checksums are right, against everything that reads one."""
