"""Installs packages of conda-forge into a folder, for this platform or another, without conda."""

import asyncio
from collections.abc import Sequence
from pathlib import Path

import rattler
from rattler.package_streaming import download_and_extract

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
    records = _solve(specs, platform)
    target = rattler.Subdir(platform)
    asyncio.run(rattler.install(records, folder, platform=target, show_progress=False))


def unpack(name: str, version: str, platform: str, folder: Path) -> None:
    """Only extracts one package, which is enough to compile against it. Installing one for macOS
    would need Apple's codesign."""
    records = _solve([f"{name}={version}"], platform)
    [package] = [record for record in records if record.name.normalized == name]
    asyncio.run(download_and_extract(rattler.Client(), package.url, folder, package.sha256))


def _solve(specs: Sequence[str], platform: str) -> list[rattler.RepoDataRecord]:
    system = [
        rattler.GenericVirtualPackage(
            rattler.PackageName(name), rattler.Version(version), rattler.BuildString("0")
        )
        for name, version in _SYSTEMS[platform.split("-")[0]].items()
    ]
    platforms = [rattler.Subdir(platform), rattler.Subdir("noarch")]
    solving = rattler.solve(["conda-forge"], specs, platforms=platforms, virtual_packages=system)
    return list(asyncio.run(solving))
