"""Fits any history to the order of messages that one chat template wants.

A client sends its whole history with every request, so one refusal would end its conversation.
Each step here decides by the earlier messages alone, and at most adds to the end of the last one.
So the prompt of a longer history begins as that of a shorter one did, and is found in the cache.
"""

import re
from itertools import takewhile

from hotcold.chat.habits import Habits
from hotcold.chat.pairing import pair_results
from hotcold.chat.parts import NOTE
from hotcold.chat.values import Json

# They stand where a template wants a message that the history lacks.
GO_ON = "Continue."
NO_TEXT = "[No text.]"

_REMINDER, _REMINDER_END = "<system-reminder>", "</system-reminder>"
# Chat completions allow no image in a result, so OpenCode sends it next, after such a line.
_ATTACHMENTS = re.compile(rf"(?:\s|Attached \S{{1,20}} from tool result:|{NOTE})*+")
_NEXT_REPLY = {"role": "assistant", "content": "", "tool_calls": []}  # it may hold anything


def fit_history(messages: list[Json], habits: Habits, to_answer: bool) -> list[Json]:
    """Takes what `read_messages` gives. `to_answer` says that a new reply will follow."""
    messages = pair_results(
        messages, most_calls=habits.most_calls, lone_results=habits.result_without_call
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
    in_tool_loop = False  # whether a result has come, and no question or reply since
    for index, message in enumerate(messages):
        role, text = message["role"], message["content"]
        before = groups[-1][0]["role"] if groups else None
        joins = False
        if in_tool_loop and role == "user" and _is_the_clients_own(text):
            joins = True  # or templates would take it for a new question, and drop all thinking
        elif before == "tool" and role == "system" and not habits.system_after_result:
            joins, text = True, text if _is_the_clients_own(text) else _as_reminder(text)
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
        in_tool_loop = role == "tool" or (in_tool_loop and (joins or after_system))
    return [first | {"content": "\n\n".join(filter(None, texts))} for first, texts in groups]


def _is_the_clients_own(text: str) -> bool:
    """Whether it holds only reminders and attachments, which agents send in the user's name."""
    before, *reminders = text.split(_REMINDER)
    if not text.strip() or any(_REMINDER_END not in reminder for reminder in reminders):
        return False
    outside = [before, *(reminder.partition(_REMINDER_END)[2] for reminder in reminders)]
    return all(map(_ATTACHMENTS.fullmatch, outside))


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
        # Front ends may begin with a greeting, which a question is sure to follow.
        greets = not before and "tool_calls" not in message and message is not messages[-1]
        if role == "user":
            if before == "tool" and not habits.user_after_result:
                filled.append({"role": "assistant", "content": ""})
            # Qwen's templates take such a message for a result.
            asked = asked or not message["content"].lstrip().startswith("<tool_response>")
        elif role in ("assistant", "tool"):
            may_lead = habits.reply_first or (role == "assistant" and greets and habits.greeting)
            if not (asked or may_lead) or (
                role == before == "assistant" and not habits.two_replies
            ):
                filled.append({"role": "user", "content": GO_ON})
                asked = True
        filled.append(message)
        before = before if role == "system" else role
    return filled


def _with_text(message: Json, habits: Habits) -> Json:
    if message["content"] or "tool_calls" in message or message["role"] in habits.empty_roles:
        return message
    return message | {"content": NO_TEXT}
