"""Puts one result after each call of a history, whatever was cancelled, cut or reordered."""

from collections import defaultdict, deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from hotcold.chat.values import Json

NO_RESULT = "[This call has no result. It may have been cancelled.]"
_UNKNOWN_TOOL = "tool"


@dataclass
class _Call:
    id: str
    function: Json
    result: Json | None = None


@dataclass
class _Reply:
    message: Json  # without its calls
    calls: list[_Call]


@dataclass
class _Turn:
    """Messages of the assistant's, the results that follow them, and then any others."""

    replies: list[_Reply] = field(default_factory=list)
    results: list[Json] = field(default_factory=list)
    others: list[Json] = field(default_factory=list)


def pair_results(messages: list[Json], *, most_calls: int, lone_results: bool) -> list[Json]:
    """Each call is followed by its result or by a note, in the order of the calls.

    A reply of more than `most_calls` becomes several. A result whose call is not just before
    it stays in its place, since to move it would change an earlier turn. Unless `lone_results`
    are allowed, it gets a call without arguments.
    """
    paired: list[Json] = []
    names: dict[str, str] = {}  # of the tools that were called in earlier turns, by the calls' ids
    for turn in _turns(messages):
        calls = [call for reply in turn.replies for call in reply.calls]
        strays = _hand_out(turn.results, calls, earlier_ids=names)
        names |= {call.id: call.function["name"] for call in calls if call.id}
        for reply in _gathered(turn.replies):
            for part in _split(reply, most_calls):
                paired += _messages_of(part, len(paired))
        for result in strays:
            call_id = result.get("tool_call_id", "")
            name = result.get("name") or names.get(call_id, _UNKNOWN_TOOL)
            invented = _silent_reply([_Call(call_id, {"name": name, "arguments": {}}, result)])
            call, result = _messages_of(invented, len(paired))
            paired += [result] if lone_results else [call, result]
        paired += turn.others
    return paired


def _turns(messages: list[Json]) -> Iterator[_Turn]:
    turn = _Turn()
    for message in messages:
        role = message["role"]
        if (role == "tool" and turn.others) or (
            role == "assistant" and (turn.results or turn.others)
        ):
            yield turn
            turn = _Turn()
        if role == "assistant":
            rest = dict(message)
            calls = [_Call(call["id"], call["function"]) for call in rest.pop("tool_calls", ())]
            turn.replies.append(_Reply(rest, calls))
        elif role == "tool":
            turn.results.append(message)
        else:
            turn.others.append(message)
    yield turn


def _hand_out(results: list[Json], calls: list[_Call], earlier_ids: Collection[str]) -> list[Json]:
    """Gives each result to its call, and returns the rest. Some clients keep no ids, or change
    them, so a result whose id is unknown goes to the first call that has none."""
    waiting: defaultdict[str, deque[_Call]] = defaultdict(deque)
    for call in calls:
        waiting[call.id].append(call)
    unclaimed, strays = [], []
    for result in results:
        if same_id := waiting.get(result.get("tool_call_id", "")):
            same_id.popleft().result = result
        else:
            unclaimed.append(result)
    unanswered = deque(call for call in calls if call.result is None)
    for result in unclaimed:
        call_id = result.get("tool_call_id", "")
        if unanswered and call_id not in earlier_ids and call_id not in waiting:
            unanswered.popleft().result = result
        else:
            strays.append(result)
    return strays


def _gathered(replies: list[_Reply]) -> list[_Reply]:
    """What was said between a call and its result belongs to the reply that made the call."""
    answered = (i for i, reply in enumerate(replies) if any(c.result for c in reply.calls))
    first = next(answered, len(replies))
    if len(pieces := replies[first:]) < 2:
        return replies
    whole = pieces[0].message | {"content": _joined(pieces, "content")}
    if reasoning := _joined(pieces, "reasoning_content"):
        whole["reasoning_content"] = reasoning
    return [*replies[:first], _Reply(whole, [call for piece in pieces for call in piece.calls])]


def _joined(replies: list[_Reply], name: str) -> str:
    return "\n\n".join(filter(None, (reply.message.get(name) for reply in replies)))


def _split(reply: _Reply, most: int) -> list[_Reply]:
    later = (reply.calls[start : start + most] for start in range(most, len(reply.calls), most))
    return [_Reply(reply.message, reply.calls[:most]), *map(_silent_reply, later)]


def _silent_reply(calls: list[_Call]) -> _Reply:
    return _Reply({"role": "assistant", "content": ""}, calls)


def _messages_of(reply: _Reply, place: int) -> list[Json]:
    """The reply and its results. Templates find a result's tool by its id, or by its `name`."""
    if not reply.calls:
        return [reply.message]
    ids = [call.id for call in reply.calls]
    if not all(ids) or len(set(ids)) < len(ids):
        ids = [f"call_{place}_{number}" for number in range(len(ids))]
    calls, results = [], []
    for call_id, call in zip(ids, reply.calls, strict=True):
        result = call.result or {"role": "tool", "content": NO_RESULT}
        calls.append({"id": call_id, "type": "function", "function": call.function})
        results.append({"name": call.function["name"]} | result | {"tool_call_id": call_id})
    return [reply.message | {"tool_calls": calls}, *results]
