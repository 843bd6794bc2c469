"""A pytest plugin that skips the tests of what Windows has and Wine 8 lacks."""

import pytest

# The reason, by the start of a test's name.
GAPS = {}


def pytest_collection_modifyitems(items):
    for item in items:
        for name, reason in GAPS.items():
            if item.name.startswith(name):
                item.add_marker(pytest.mark.skip(reason=f"Wine {reason}"))
