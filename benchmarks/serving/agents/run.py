"""Claude Code, Codex and OpenCode, whichever are on PATH, against a server with a scripted model.

Each has an empty home, the settings in docs/applications.md, and a network that holds only it and
the server. This needs Linux, with `unshare` and `ip`.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.serving.agents.agents import AGENTS, CONTEXT
from benchmarks.serving.agents.model import save_model
from benchmarks.serving.agents.scenarios import SCENARIOS

# The process namespace ends whatever an agent leaves running.
_UNSHARE = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
_WITH_LOOPBACK = ["sh", "-c", 'ip link set lo up && "$@"', "sh"]


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--agents", nargs="+", choices=AGENTS, default=list(AGENTS))
    parser.add_argument("--scenarios", nargs="+", choices=SCENARIOS, default=list(SCENARIOS))
    parser.add_argument(
        "--template",
        type=Path,
        default=Path(__file__).with_name("template.jinja"),
        help="a ChatML template whose calls are Hermes' JSON or Qwen's XML",
    )
    parser.add_argument("--context", type=int, default=CONTEXT, help="of the server and the agents")
    parser.add_argument("--wait", type=float, default=360, help="seconds that a slow token takes")
    parser.add_argument("--keep", type=Path, help="a folder for the requests, prompts and logs")
    return parser.parse_args()


def _trial(options: argparse.Namespace, model: Path, scenario: str, agent: str) -> bool:
    """Prints its row, and returns whether it went well."""
    folder = model.with_name(f"{agent}-{scenario}")
    folder.mkdir()
    user = [] if os.geteuid() == 0 else ["--map-root-user"]
    command = [*_UNSHARE, *user, *_WITH_LOOPBACK, sys.executable, "-m", f"{__package__}.trial"]
    arguments = {
        "agent_name": agent,
        "scenario_name": scenario,
        "model": str(model),
        "place": str(folder),
        "context": options.context,
        "wait": options.wait,
    }
    command.append(json.dumps(arguments))
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    (folder / "server.log").write_text(done.stderr)
    print(done.stdout.strip() or f"FAILED {agent}, {scenario}: {done.stderr[-2000:]}", flush=True)
    if options.keep:
        unwanted = shutil.ignore_patterns("home")
        shutil.copytree(folder, options.keep / folder.name, ignore=unwanted, dirs_exist_ok=True)
    return done.returncode == 0


def main() -> str | None:
    options = _options()
    agents = list(filter(shutil.which, options.agents))
    for missing in sorted({*options.agents} - {*agents}):
        print(f"{missing} is not on PATH")
    if not agents:
        return "there is no agent to run"
    at_once = 3 * len(agents)  # two scenarios only wait, while the others take turns
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(at_once) as threads:
        model = Path(folder) / "scripted.hotcold"
        save_model(model, options.template.read_text())
        trials = [
            threads.submit(_trial, options, model, scenario, agent)
            for scenario in options.scenarios
            for agent in agents
        ]
        passed = [trial.result() for trial in trials]
    return None if all(passed) else f"{passed.count(False)} failed"
