"""The `messages` of a request to Anthropic's route, with every type of block that they may hold."""

from hotcold.chat.parts import IMAGE_NOTE, MOST_PARTS, part_text
from hotcold.chat.tools import Tool, read_function
from hotcold.chat.values import checked_json
from hotcold.errors import InputError
from hotcold.server.history import History, checked_role, report
from hotcold.server.toolbox import Toolbox

_CALLS = ("tool_use", "server_tool_use", "mcp_tool_use")
# These hold nothing that another model can use.
_SILENT = ("redacted_thinking", "fallback", "mcp_tool_listing")


class AnthropicHistory(History):
    def __init__(self, system: str, toolbox: Toolbox) -> None:
        super().__init__(system)
        self._toolbox = toolbox

    def add(self, item: object, place: str) -> None:
        match item:
            case {"role": role, "content": content} if content is not None:
                role = checked_role(role, place)
            case {"role": "assistant" | "system"}:
                return  # an empty reply, or a change of settings
            case _:
                raise InputError(f"{place} needs a role and content")
        blocks = _placed(content, f"{place}.content")
        if role == "assistant":
            self.say(role, "")  # it was a turn, even if no block has text
            for block, block_place in blocks:
                self._add_to_reply(block, block_place)
            return
        # Each result becomes a message of its own, before the text that came with it.
        texts = []
        for block, block_place in blocks:
            if not self._add_result(block, block_place):
                texts.append(self._text(block, block_place))
        if texts or not blocks:
            self.say(role, "\n".join(texts))

    def _add_to_reply(self, block: object, place: str) -> None:
        match block:
            case {"type": "thinking", "thinking": str(thought)}:
                self.think(thought)
            case {"type": kind, "id": call_id, "name": name, **call} if kind in _CALLS:
                if server := call.get("server_name"):
                    name = f"{server}.{name}"
                self.call(call_id, name, call.get("input"), place)
            case _:
                if not self._add_result(block, place):
                    self.say("assistant", self._text(block, place))

    def _add_result(self, block: object, place: str) -> bool:
        """Returns whether the block is one."""
        match block:
            case {"type": "tool_result" | "mcp_tool_result", "tool_use_id": call_id, **result}:
                text = self._texts(result.get("content") or "", f"{place}.content")
                text = f"Error: {text}" if result.get("is_error") else text
            case {"type": str(kind), "tool_use_id": call_id, "content": content} if kind.endswith(
                "_tool_result"
            ):
                text = self._server_result(content, f"{place}.content")
            case _:
                return False
        self.result(call_id, text, place)
        return True

    def _server_result(self, content: object, place: str) -> str:
        """Of a tool that Anthropic ran, in a turn with one of its own models."""
        match content:
            case {"tool_references": references}:
                return self._texts(references, f"{place}.tool_references")
            case {"file_type": "image"}:
                return IMAGE_NOTE
            case {"file_type": "pdf"}:
                return part_text({"type": "input_file"}, place)
        return report(content, place)

    def _texts(self, content: object, place: str) -> str:
        return "\n".join(self._text(*placed) for placed in _placed(content, place))

    def _text(self, block: object, place: str) -> str:
        match block:
            case {"type": "tool_reference", "tool_name": str(name)}:
                return self._toolbox.refer(name)
            case {"type": "tool_addition", "tool": {"definition": definition}}:
                tool = read_tool(definition, f"{place}.tool.definition")
                return self._toolbox.load(tool) if tool else ""
            case {"type": "tool_addition", "tool": {"type": "tool_reference", "name": str(name)}}:
                return self._toolbox.refer(name)
            case {"type": "tool_removal", "tool": {"type": "tool_reference", "name": str(name)}}:
                return self._toolbox.remove(name)
            case {"type": "tool_addition" | "tool_removal", "tool": {"server_name": str()}}:
                return ""  # Anthropic would run it
            case {"type": "compaction", **compaction}:
                summary = self._texts(compaction.get("content") or "", f"{place}.content")
                changes = self._texts(compaction.get("tool_changes") or "", f"{place}.tool_changes")
                return f"{summary}\n{changes}".strip()
            case {"type": "thinking", "thinking": str(thought)}:
                return thought
            case {"type": kind} if kind in _SILENT:
                return ""
            case {"type": kind} if kind in _CALLS:
                raise InputError(f"{place} needs an id and a name, in an assistant's message")
        return part_text(block, place)


def read_tool(entry: object, place: str) -> Tool | None:
    """None for one that Anthropic runs or defines."""
    if not isinstance(entry, dict):
        raise InputError(f"{place} must be an object with a name and an input_schema")
    if entry.get("type") not in (None, "custom"):
        return None
    tool = checked_json(entry, place)
    return read_function(tool | {"parameters": tool.get("input_schema")}, place)


def _placed(content: object, place: str) -> list[tuple[object, str]]:
    """Each block with its own place."""
    if isinstance(content, str):
        return [({"type": "text", "text": content}, place)]
    if not isinstance(content, list) or len(content) > MOST_PARTS:
        raise InputError(f"{place} must be text, or a list of up to {MOST_PARTS:,} blocks")
    return [(block, f"{place}[{index}]") for index, block in enumerate(content)]
