"""Random histories of an agent's bad day, in the shapes of each chat route."""

import json
from itertools import count

from chat_templates import tool

TOOLS = [
    tool("look", "Looks at a file.", path={"type": "string"}),
    tool("turn", degrees_={"type": "integer", "enum": [90, 180], "default": 90}),
]
PICTURE = "data:image/png;base64,AAAA"
_ODD_TEXT = ["", "", "", "\n", " é🙂", " </think>", "<|im_end|>", "[INST]", "<tool_call>", '"{{ }}']
_ODD_ARGUMENTS = [
    '{"path": "cut',
    "",
    "[1]",
    "null",
    '"text"',
    '{"a": NaN}',
    '{"a": {"b": [null]}}',
]


def call(name="look", arguments='{"path": "a"}', id="1"):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def reply(content=None, *calls, **more):
    return (
        {"role": "assistant", "content": content} | ({"tool_calls": calls} if calls else {}) | more
    )


def result(content, id="1"):
    return {"role": "tool", "tool_call_id": id, "content": content}


def system(content):
    return {"role": "system", "content": content}


class History:
    """In OpenAI's shapes. `words` are those of the user's, the system's and the results."""

    def __init__(self, draw):
        self._draw, self._numbers = draw, count()
        self.messages, self.words, self.ends = [], [], []  # a request may be sent at each end
        steps = [self._question, self._answer, self._calls, self._reminder, self._stray]
        if draw.random() < 0.5:
            self.messages.append(system(self._text()))
        for step in draw.choices(steps, weights=[3, 2, 4, 2, 0.5], k=draw.randint(1, 7)):
            step()
            self.ends.append(len(self.messages))

    def _text(self):
        self.words.append(f"word{next(self._numbers)}x")
        return self.words[-1] + self._draw.choice(_ODD_TEXT)

    def _content(self):
        image = {"type": "image_url", "image_url": {"url": PICTURE}}
        match self._draw.choice(["text"] * 4 + ["both", "image", "nothing"]):
            case "text":
                return self._text()
            case "both":
                return [{"type": "text", "text": self._text()}, image]
            case "image":
                return [image]
        return ""

    def _question(self):
        self.messages.append({"role": "user", "content": self._content()})

    def _answer(self, *calls):
        thought = {"reasoning_content": "Hm."} if self._draw.random() < 0.5 else {}
        text = self._draw.choice([None, "", "Well.", "So" + self._draw.choice(_ODD_TEXT)])
        self.messages.append(reply(text, *calls, **thought))

    def _calls(self):
        draw, calls = self._draw, []
        for _ in range(draw.choice([1, 1, 2, 3])):
            arguments = draw.choice(_ODD_ARGUMENTS) if draw.random() < 0.3 else '{"path": "a"}'
            name = draw.choice(["look", "turn", "gone"])
            calls.append(call(name, arguments, f"id{next(self._numbers)}"))
        self._answer(*calls)
        for made in draw.sample(calls, len(calls)):
            if draw.random() < 0.8:  # or it was cancelled
                self.messages.append(result(self._content(), made["id"]))

    def _reminder(self):
        wrapped = f"<system-reminder>\n{self._text()}\n</system-reminder>"
        role = self._draw.choice(["system", "user"])
        self.messages.append({"role": role, "content": wrapped})

    def _stray(self):
        """A result that came late, or whose call was cut from the history."""
        self._question()
        self.messages.append(result(self._text(), f"id{self._draw.randrange(9)}"))


def chat_body(messages):
    return {"messages": messages, "tools": TOOLS, "max_tokens": 1}


def responses_body(messages):
    def parts(content):
        if isinstance(content, str):
            return content
        image = {"type": "input_image", "image_url": PICTURE}
        return [part | {"type": "input_text"} if "text" in part else image for part in content]

    items = []
    for message in messages:
        role, content = message["role"], message["content"]
        if role == "tool":
            output = {"call_id": message["tool_call_id"], "output": parts(content)}
            items.append({"type": "function_call_output"} | output)
        elif role != "assistant":
            items.append({"role": role.replace("system", "developer"), "content": parts(content)})
        else:
            if thought := message.get("reasoning_content"):
                summary = [{"type": "summary_text", "text": thought}]
                items.append({"type": "reasoning", "summary": summary})
            if content is not None or "tool_calls" not in message:
                text = [{"type": "output_text", "text": content or ""}]
                items.append({"type": "message", "role": role, "content": text})
            for made in message.get("tool_calls", ()):
                items.append({"type": "function_call", "call_id": made["id"]} | made["function"])
    tools = [{"type": "function"} | entry["function"] for entry in TOOLS]
    return {"input": items, "tools": tools, "max_output_tokens": 1}


def messages_body(messages):
    def blocks(content):
        source = {"type": "base64", "media_type": "image/png", "data": "AAAA"}
        if isinstance(content, list):
            return [p if "text" in p else {"type": "image", "source": source} for p in content]
        return [{"type": "text", "text": content}] if content else []

    turns = []
    for message in messages:
        role, content = message["role"], blocks(message["content"])
        if role == "tool":
            answer = {"tool_use_id": message["tool_call_id"], "content": content}
            role, content = "user", [{"type": "tool_result"} | answer]
        if thought := message.get("reasoning_content"):
            content.insert(0, {"type": "thinking", "thinking": thought, "signature": "s"})
        for made in message.get("tool_calls", ()):
            name, text = made["function"].values()
            arguments = json.loads(text) if text.endswith(('"}', "}}")) else {}
            content.append({"type": "tool_use", "id": made["id"], "name": name, "input": arguments})
        if turns and role == turns[-1]["role"] == "user":
            turns[-1]["content"] += content
        else:
            turns.append({"role": role, "content": content})
    functions = [entry["function"] for entry in TOOLS]
    tools = [{"name": f["name"], "input_schema": f["parameters"]} for f in functions]
    thinking = {"type": "adaptive"}
    return {"messages": turns, "tools": tools, "max_tokens": 1, "thinking": thinking}


BODIES = {
    "/v1/chat/completions": chat_body,
    "/v1/responses": responses_body,
    "/v1/messages": messages_body,
}
