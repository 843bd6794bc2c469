"""The agents' benchmark reads its settings from the manual, which must keep them readable."""

import json
import tomllib

from benchmarks.serving.agents.agents import AGENTS


def test_the_manual_tells_each_agent_its_context(tmp_path):
    home, project = tmp_path / "home", tmp_path / "project"
    variables = {name: agent.configure(home, project, 5000) for name, agent in AGENTS.items()}
    assert variables["claude"]["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] == "5000"
    codex = tomllib.loads((home / ".codex" / "config.toml").read_text())
    assert codex["model_context_window"] == 5000
    opencode = json.loads((project / "opencode.json").read_text())
    assert opencode["provider"]["hotcold"]["models"]["local"]["limit"]["context"] == 5000
