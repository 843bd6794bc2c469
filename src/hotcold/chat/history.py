"""Fits any history to the order of messages that one chat template wants.

A client sends its whole history with every request, so one refusal would end its conversation.
Each step here decides by the earlier messages alone, and at most adds to the end of the last one.
So the prompt of a longer history begins as that of a shorter one did, and is found in the cache.
"""

from itertools import takewhile

from hotcold.chat.habits import Habits
from hotcold.chat.pairing import pair_results
from hotcold.chat.values import Json

# They stand where a template wants a message that the history lacks.
GO_ON = "Continue."
NO_TEXT = "[No text.]"

_REMINDER, _REMINDER_END = "<system-reminder>", "</system-reminder>"
_NEXT_REPLY = {"role": "assistant", "content": "..."}


def fit_history(messages: list[Json], habits: Habits, to_answer: bool) -> list[Json]:
    """Takes what `read_messages` gives. `to_answer` says that a new reply will follow."""
    messages = pair_results(
        messages, parallel=habits.parallel_calls, lone_results=habits.result_without_call
    )
    messages = _join_messages(messages, habits)
    if not habits.text_with_call and habits.two_replies:
        messages = [part for message in messages for part in _text_apart_from_calls(message)]
    if to_answer:
        messages = _fill_gaps([*messages, _NEXT_REPLY], habits)[:-1]
    else:
        messages = _fill_gaps(messages, habits)
    return [_with_text(message, habits) for message in messages]


def _join_messages(messages: list[Json], habits: Habits) -> list[Json]:
    """A message that cannot stand where it is joins the one before it, or becomes the user's."""
    groups: list[tuple[Json, list[str]]] = []  # each first message, with the texts of all
    leading = len(list(takewhile(lambda message: message["role"] == "system", messages)))
    after_system = False  # whether the last group is a user's that ends with the system's text
    for index, message in enumerate(messages):
        role, text = message["role"], message["content"]
        before = groups[-1][0]["role"] if groups else None
        joins = False
        if before == "tool" and role == "user" and _is_reminder(text):
            joins = True  # or templates would take it for a new question, and drop all thinking
        elif before == "tool" and role == "system" and not habits.system_after_result:
            joins, text = True, text if _is_reminder(text) else _as_reminder(text)
        elif role == "system" and not habits.later_system:
            if not (index < leading and habits.first_system):
                role = "user"
            joins = before == role
        elif role == before == "user":
            joins = after_system or not habits.two_questions
        if joins:
            groups[-1][1].append(text)
        else:
            groups.append((message | {"role": role}, [text]))
        after_system = message["role"] == "system"
    return [first | {"content": "\n\n".join(filter(None, texts))} for first, texts in groups]


def _is_reminder(text: str) -> bool:
    """Whether it holds nothing but reminders, which Claude Code sends in the user's name."""
    before, *inside = text.split(_REMINDER)
    ends = [part.partition(_REMINDER_END) for part in inside]
    return bool(ends) and not before.strip() and all(e and not rest.strip() for _, e, rest in ends)


def _as_reminder(text: str) -> str:
    return text and f"{_REMINDER}\n{text}\n{_REMINDER_END}"


def _text_apart_from_calls(message: Json) -> list[Json]:
    if not (message["content"] and "tool_calls" in message):
        return [message]
    return [{"role": "assistant", "content": message["content"]}, message | {"content": ""}]


def _fill_gaps(messages: list[Json], habits: Habits) -> list[Json]:
    filled: list[Json] = []
    before, asked = "", False  # the last role but the system's, and whether the user has spoken
    for message in messages:
        role = message["role"]
        if role == "user":
            if before == "tool" and not habits.user_after_result:
                filled.append({"role": "assistant", "content": ""})
            # Qwen's templates take such a message for a result.
            asked = asked or not message["content"].lstrip().startswith("<tool_response>")
        elif role in ("assistant", "tool"):
            is_first = not asked and not habits.reply_first
            if is_first or (role == before == "assistant" and not habits.two_replies):
                filled.append({"role": "user", "content": GO_ON})
                asked = True
        filled.append(message)
        before = before if role == "system" else role
    return filled


def _with_text(message: Json, habits: Habits) -> Json:
    if message["content"] or "tool_calls" in message or message["role"] in habits.empty_roles:
        return message
    return message | {"content": NO_TEXT}
