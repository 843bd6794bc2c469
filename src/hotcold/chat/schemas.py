"""What a tool's JSON Schema says about its arguments, for formats that do not write JSON."""

from hotcold.chat.values import Json

_MOST_BRANCHES = 100  # of one value that are looked at, since references can form a cycle
_TYPE_OF = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


def properties_of(schema: Json) -> Json:
    properties = schema.get("properties")
    return properties if isinstance(properties, dict) else {}


def branches_of(schema: object, root: Json) -> list[Json]:
    """The alternatives that `schema` allows, with references into `root` followed."""
    branches: list[Json] = []
    waiting = [schema]
    for _ in range(_MOST_BRANCHES):
        if not waiting:
            return branches
        match waiting.pop(0):
            case {"$ref": str(reference)}:
                waiting.append(_target(reference, root))
            case {"anyOf": [*options]} | {"oneOf": [*options]} | {"allOf": [_] as options}:
                waiting += options
            case dict({"type": [*types]}) as node:
                waiting += [{**node, "type": kind} for kind in types]
            case node:
                branches.append(node if isinstance(node, dict) else {})
    return [{}]


def literals_of(branch: Json) -> list[object] | None:
    """The only values that it allows, if it lists them."""
    if "const" in branch:
        return [branch["const"]]
    return branch["enum"] if isinstance(branch.get("enum"), list) else None


def types_of(schema: object, root: Json) -> set[str]:
    """The names of the types that `schema` allows. Empty if it does not say."""
    types = set()
    for branch in branches_of(schema, root):
        if literals := literals_of(branch):
            types |= {_TYPE_OF[type(literal)] for literal in literals}
        elif isinstance(branch.get("type"), str):
            types.add(branch["type"])
        else:
            return set()
    return types


def _target(reference: str, root: Json) -> object:
    node: object = root
    for step in reference.split("/")[1:]:
        node = node.get(step) if isinstance(node, dict) else None
    return node
