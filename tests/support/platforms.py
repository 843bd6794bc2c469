"""Marks for tests of what only some systems have."""

import sys

import pytest

WINDOWS = sys.platform == "win32"

posix_only = pytest.mark.skipif(WINDOWS, reason="needs Linux or macOS")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
windows_only = pytest.mark.skipif(not WINDOWS, reason="needs Windows")
needs_links = pytest.mark.skipif(WINDOWS, reason="Windows allows no symbolic links by default")
