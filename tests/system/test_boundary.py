"""What ruff's list of banned calls cannot see: the paths that only Linux has."""

import re
from pathlib import Path

import hotcold

LINUX_PATH = re.compile(r"""["']/?(proc|sys)[/"']""")


def test_only_the_system_package_names_a_path_in_proc_or_sys():
    package = Path(hotcold.__file__).parent
    naming = [path for path in package.rglob("*.py") if LINUX_PATH.search(path.read_text("utf-8"))]
    assert {path.parent.name for path in naming} == {"system"}
