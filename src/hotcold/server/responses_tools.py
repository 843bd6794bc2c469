"""The tools of OpenAI's responses: functions, custom tools and a client's search for more."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from hotcold.chat.tools import Tool, Tools, read_custom, read_function
from hotcold.chat.values import MOST_VALUES, Json, checked_json
from hotcold.errors import InputError
from hotcold.server.toolbox import Toolbox

SEARCH = "tool_search"  # the type of the client's search, and its name for the model

CallType = Literal["function_call", "custom_tool_call", "tool_search_call"]


@dataclass(frozen=True)
class Origin:
    """A tool as the client knows it. The model knows it as a function with one full name."""

    call_type: CallType
    name: str
    namespace: str | None = None


class ResponseTools:
    """The methods that the history calls return the text that tells the model of the change."""

    def __init__(self, entries: list[Any]) -> None:
        self._toolbox = Toolbox()
        self._origins: dict[str, Origin] = {}
        self._members: defaultdict[str, set[str]] = defaultdict(set)  # of each namespace
        self._references = 0
        self._client_searches = any(map(_is_search, entries))  # OpenAI's search is not run here
        for tool, entry in self._read(entries, "tools"):
            self._toolbox.declare(tool, entry, self._client_searches)

    def offer_more(self, entries: list[Any], place: str) -> str:
        """At the prompt's beginning, but for those that replace a tool there."""
        self._client_searches |= any(map(_is_search, entries))
        notes = []
        for tool, entry in self._read(entries, place):
            if tool.name in self._toolbox.names:
                notes.append(self._toolbox.load(tool))
            else:
                self._toolbox.declare(tool, entry, self._client_searches)
        return "\n".join(notes)

    def load(self, entries: list[Any], place: str) -> str:
        return "\n".join(self._toolbox.load(tool) for tool, _ in self._read(entries, place))

    def update(self, change: Mapping[Any, Any], place: str) -> str:
        """By the `tools` of a configuration_update."""
        before, notes, kept = self._toolbox.names, [], set()
        for key in ("add", "replace"):
            for entry in _objects(change.get(key), f"{place}.{key}"):
                if entry.get("definition"):
                    found = list(self._read([entry["definition"]], f"{place}.{key}"))
                    notes += [self._toolbox.load(tool) for tool, _ in found]
                    kept |= {tool.name for tool, _ in found}
                else:
                    names = self._named(entry.get("reference") or entry)
                    notes += map(self._toolbox.refer, names)
                    kept |= set(names)
        removed = _objects(change.get("remove"), f"{place}.remove")
        gone = [name for entry in removed for name in self._named(entry)]
        if change.get("replace") is not None:
            gone += [name for name in before if name not in kept]
        return "\n".join([*notes, *map(self._toolbox.remove, gone)])

    def choose(self, choice: object, parallel: bool) -> Tools:
        match checked_json(choice, "tool_choice"):  # all of it, since the response repeats it
            case {"type": "function" | "custom", **named}:
                choice = {"type": "function", "function": {"name": full_name(named)}}
            case {"type": "allowed_tools", "mode": mode, "tools": entries}:
                listed = _objects(entries, "tool_choice.tools")
                names = [name for entry in listed for name in self._named(entry)]
                functions = [{"function": {"name": name}} for name in names]
                choice = {"allowed_tools": {"mode": mode, "tools": functions}}
            case {"type": str(kind)} if kind != "allowed_tools":
                raise InputError(f"tool_choice asks for {kind[:100]}, which this server cannot run")
        return self._toolbox.choose(choice, parallel)

    def origin(self, name: str) -> Origin:
        return self._origins.get(name, Origin("function_call", name))

    def _named(self, reference: object) -> list[str]:
        """The full names that a reference stands for. A hosted tool has none."""
        match reference:
            case {"type": "function" | "custom", **named}:
                names = [str(full_name(named))]
            case {"type": "namespace", "name": str(namespace), **named}:
                place = f"the list of tools in a reference to {namespace[:128]}"
                listed = _objects(named.get("tools"), place)
                wanted = {f"{namespace[:128]}.{member.get('name')}" for member in listed}
                names = sorted(wanted or self._members[namespace])
            case {"type": "tool_search"} if SEARCH in self._origins:
                names = [SEARCH]
            case _:
                names = []
        self._references += len(names)  # a short reference to a namespace stands for many
        if self._references > MOST_VALUES:
            raise InputError(f"a request may refer to tools {MOST_VALUES:,} times")
        return names

    def _read(self, entries: list[Any], place: str) -> Iterator[tuple[Tool, Json]]:
        """Each tool with its entry. Hosted ones are left out."""
        for entry, entry_place in _flattened(checked_json(entries, place), place):
            named = entry | {"name": full_name(entry)}
            call_type: CallType
            if entry["type"] == "function":
                call_type, tool = "function_call", read_function(named, entry_place)
            elif entry["type"] == "custom":
                call_type, tool = "custom_tool_call", read_custom(named, entry_place)
            elif _is_search(entry):
                call_type = "tool_search_call"
                tool = read_function(entry | {"name": SEARCH}, entry_place)
            else:
                continue
            origin = Origin(call_type, entry.get("name") or tool.name, entry.get("namespace"))
            self._origins[tool.name] = origin
            if isinstance(origin.namespace, str):
                self._members[origin.namespace].add(tool.name)
            yield tool, entry


def full_name(entry: Mapping[Any, Any]) -> object:
    """Of a tool or of a call."""
    name, namespace = entry.get("name"), entry.get("namespace")
    if not (namespace and isinstance(name, str)):
        return name
    return f"{namespace}.{name}"


def _flattened(entries: list[Any], place: str) -> Iterator[tuple[Json, str]]:
    """With a namespace's members in its stead, each with its place."""
    for index, entry in enumerate(entries):
        match entry:
            case {"type": "namespace", "name": str(namespace), "tools": list(members)}:
                # The model is shown no namespaces, so the first member says what this one is for.
                about = entry.get("description")
                for member, member_place in _flattened(members, f"{place}[{index}].tools"):
                    if about:
                        text = f"{member.get('description') or ''}\n\nAbout {namespace}: {about}"
                        member, about = member | {"description": text.lstrip()}, None
                    yield member | {"namespace": namespace}, member_place
            case {"type": str()}:
                yield entry, f"{place}[{index}]"
            case _:
                raise InputError(f"{place}[{index}] must be an object with a type")


def _is_search(entry: object) -> bool:
    match entry:
        case {"type": "tool_search", "execution": "client"}:
            return True
    return False


def _objects(value: object, place: str) -> list[Json]:
    if value is None:
        return []
    if not (isinstance(value, list) and all(isinstance(entry, dict) for entry in value)):
        raise InputError(f"{place} must be a list of objects")
    return value
