"""How each agent is started, and what its tools are called. Its settings come from the manual."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

_MANUAL = Path(__file__).parents[3] / "docs" / "applications.md"
CONTEXT = 65536  # as the manual has it
_FILE = re.compile(r"In `(\S+)`:\n\n```\w+\n(.*?)```", re.DOTALL)
_EXPORT = re.compile(r"^export (\w+)=(\S+)", re.MULTILINE)
_OPENCODE_SENDS_IMAGES = {
    "provider": {"hotcold": {"models": {"local": {"modalities": {"input": ["text", "image"]}}}}}
}

Call = tuple[str, dict[str, str]]  # a tool's name, and its arguments


@dataclass(frozen=True)
class Agent:
    name: str  # as in its heading in the manual
    command: tuple[str, ...]  # runs the task that follows it, and asks no questions
    look: Callable[[Path], Call]  # at an image
    shell: Callable[[str], Call]
    write: Callable[[Path, str], Call]  # a file of one line
    # What the image trial adds to the manual's settings, to make the agent send all that it can.
    image_options: tuple[str, ...] = ()
    image_variables: dict[str, str] = field(default_factory=dict)
    out_of_room: str | None = (
        None  # what it says, if a refused prompt makes it stop and not compact
    )

    def configure(self, home: Path, project: Path, context: int) -> dict[str, str]:
        """Writes the files that the manual shows. Returns the variables that it exports."""
        section = _MANUAL.read_text().split(f"\n## {self.name}\n")[1].split("\n## ")[0]
        section = section.replace(str(CONTEXT), str(context))
        for name, text in _FILE.findall(section):
            path = home / name.removeprefix("~/") if name.startswith("~/") else project / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        return dict(_EXPORT.findall(section))


def _patch(path: Path, line: str) -> str:
    return f"*** Begin Patch\n*** Add File: {path.name}\n+{line}\n*** End Patch\n"


AGENTS = {
    "claude": Agent(
        "Claude Code",
        ("claude", "--allowedTools", "Read,Write,Bash", "--print"),
        look=lambda path: ("Read", {"file_path": str(path)}),
        shell=lambda command: ("Bash", {"command": command}),
        write=lambda path, line: ("Write", {"file_path": str(path), "content": line}),
    ),
    "codex": Agent(
        "Codex",
        ("codex", "exec", "--skip-git-repo-check", "--sandbox", "workspace-write"),
        look=lambda path: ("view_image", {"path": str(path)}),
        shell=lambda command: ("exec_command", {"cmd": command}),
        write=lambda path, line: ("apply_patch", {"input": _patch(path, line)}),
        image_options=("--model", "gpt-5.5"),  # only a model that it knows gets apply_patch
        out_of_room="ran out of room",
    ),
    "opencode": Agent(
        "OpenCode",
        ("opencode", "run"),
        look=lambda path: ("read", {"filePath": str(path)}),
        shell=lambda command: ("bash", {"command": command}),
        write=lambda path, line: ("write", {"filePath": str(path), "content": line}),
        image_variables={"OPENCODE_CONFIG_CONTENT": json.dumps(_OPENCODE_SENDS_IMAGES)},
    ),
}
