"""What Linux says in /proc and /sys. Elsewhere those files are missing, and read as empty."""

import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except OSError:
        return ""


def figures(path: Path) -> dict[str, int]:
    """Of a file whose lines each have a name and a number."""
    return {name: int(n) for name, n in re.findall(r"^(\w+):?\s+(\d+)", read(path), re.MULTILINE)}


def cgroups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and its visible ancestors, whose limits all apply.

    In v1, each controller has a tree of its own.
    """
    groups = {}  # by file system type
    for line in read(root / "proc/self/cgroup").splitlines():
        match line.split(":", 2):
            case [_, "", group]:
                groups["cgroup2"] = PurePosixPath(group)
            case [_, controllers, group] if controller in controllers.split(","):
                groups["cgroup"] = PurePosixPath(group)
    for line in read(root / "proc/self/mountinfo").splitlines():
        match line.split():
            case [_, _, _, top, mount, *_, "-", kind, _, options] if kind in groups:
                if kind == "cgroup" and controller not in options.split(","):
                    continue
                # A container mounts only a subtree, whose top is then its own group.
                inside = groups[kind].is_relative_to(top)
                below = groups[kind].relative_to(top) if inside else PurePosixPath()
                yield from (root / mount.lstrip("/") / part for part in (below, *below.parents))
