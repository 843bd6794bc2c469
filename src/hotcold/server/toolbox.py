"""The tools of a request whose history may load and remove some.

A tool that is loaded on the way is described there, and not with the others at the prompt's
beginning, which therefore stays cached.
"""

from hotcold.chat.tools import MOST_TOOLS, Tool, Tools, choose_tools
from hotcold.chat.values import Json, to_json
from hotcold.errors import InputError


class Toolbox:
    """The methods that the history calls return the text that tells the model of the change."""

    def __init__(self) -> None:
        self._offered: list[Tool] = []
        self._deferred: dict[str, Tool] = {}
        self._described: dict[str, Tool] = {}  # at the beginning, or in the history so far
        self._loaded: dict[str, Tool] = {}
        self._removed: set[str] = set()

    @property
    def names(self) -> list[str]:
        """Of those that may be called by now."""
        return [name for name in self._described if name not in self._removed]

    def declare(self, tool: Tool, entry: Json, client_searches: bool) -> None:
        """The model sees nothing of a deferred tool until the history refers to it. Only a search
        of the client's can find one, so without that it is offered at once."""
        if client_searches and entry.get("defer_loading"):
            self._deferred[tool.name] = tool
        else:
            self._offer(tool)

    def refer(self, name: str) -> str:
        if tool := self._described.get(name) or self._deferred.get(name):
            return self.load(tool)
        return f"[The tool {name} is not available.]"

    def load(self, tool: Tool) -> str:
        self._removed.discard(tool.name)
        if self._described.get(tool.name) == tool:
            return f"[The tool {tool.name} can be called.]"
        self._describe(tool)
        self._loaded[tool.name] = tool
        return f"[This tool can now be called too: {to_json(tool.to_dict()['function'])}]"

    def remove(self, name: str) -> str:
        self._removed.add(name)
        return f"[The tool {name} can no longer be called.]"

    def choose(self, choice: object, parallel: bool) -> Tools:
        """`choice` is in the shape of a chat completion's `tool_choice`."""
        match choice:
            case {"function": {"name": str(name)}} if name not in self._described:
                if name in self._deferred:
                    self._offer(self._deferred[name])
            case "auto" | "required" if self._removed:
                left = [{"function": {"name": name}} for name in self.names]
                choice = {"allowed_tools": {"mode": choice, "tools": left}}
        return choose_tools(self._offered, choice, parallel, list(self._loaded.values()))

    def _offer(self, tool: Tool) -> None:
        self._offered.append(tool)
        self._describe(tool)

    def _describe(self, tool: Tool) -> None:
        self._described[tool.name] = tool
        if len(self._described) > MOST_TOOLS:
            raise InputError(f"a request may offer {MOST_TOOLS} tools, apart from deferred ones")
