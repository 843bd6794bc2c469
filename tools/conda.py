"""Installs packages of conda-forge into a folder, for this platform or another, without conda."""

import asyncio
from collections.abc import Sequence
from pathlib import Path

import rattler

# What the packages may assume of the system that they will run on, by a platform's first word.
_SYSTEMS = {
    "linux": {"__unix": "0", "__linux": "5.4", "__glibc": "2.28"},
    "osx": {"__unix": "0", "__osx": "13.0"},
    "win": {"__win": "10"},
}


def install(specs: Sequence[str], platform: str, folder: Path) -> None:
    """Makes `folder` hold `specs`, such as "python=3.12", and what they depend on. `platform` is
    conda's name, such as "win-64". Downloads are cached for the user, and no package's script runs.
    """
    asyncio.run(_install(specs, rattler.Subdir(platform), folder))


async def _install(specs: Sequence[str], platform: rattler.Subdir, folder: Path) -> None:
    system = [
        rattler.GenericVirtualPackage(
            rattler.PackageName(name), rattler.Version(version), rattler.BuildString("0")
        )
        for name, version in _SYSTEMS[str(platform).split("-")[0]].items()
    ]
    records = await rattler.solve(
        ["conda-forge"], specs, platforms=[platform, "noarch"], virtual_packages=system
    )
    await rattler.install(records, folder, platform=platform, show_progress=False)
