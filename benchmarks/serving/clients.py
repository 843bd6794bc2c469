"""Popular client libraries against a running server: a tool call, its result and a final answer.

pip install openai anthropic langchain-openai 'pydantic-ai-slim[openai]'
python -m benchmarks clients --port 8000
"""

import argparse
import asyncio
import json

import anthropic
import openai
from langchain_openai import ChatOpenAI
from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider

QUESTION = {"role": "user", "content": "What is the temperature in Oslo now? Use the tool."}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOL = {"name": "get_temperature", "description": "Gives a city's temperature.", "parameters": CITY}
RESULT = "17 degrees Celsius"
SETTINGS = {"model": "any", "temperature": 0}

Outcome = tuple[str, str]  # the city that the model asked about, and its final answer


def chat_completions(url: str, stream: bool) -> Outcome:
    client, messages = openai.OpenAI(base_url=f"{url}/v1", api_key="none"), [QUESTION]
    fields = SETTINGS | {"tools": [{"type": "function", "function": TOOL}], "max_tokens": 100}

    def ask():
        if not stream:
            return client.chat.completions.create(messages=messages, **fields).choices[0].message
        with client.chat.completions.stream(messages=messages, **fields) as events:
            return events.get_final_completion().choices[0].message

    call = (reply := ask()).tool_calls[0]
    messages += [reply.model_dump(), {"role": "tool", "tool_call_id": call.id, "content": RESULT}]
    return json.loads(call.function.arguments)["city"], ask().content


def responses(url: str, stream: bool) -> Outcome:
    client, items = openai.OpenAI(base_url=f"{url}/v1", api_key="none"), [QUESTION]
    fields = SETTINGS | {"tools": [{"type": "function", **TOOL}], "max_output_tokens": 100}

    def ask():
        if not stream:
            return client.responses.create(input=items, **fields)
        with client.responses.stream(input=items, **fields) as events:
            return events.get_final_response()

    call = (output := ask().output)[-1]
    items += [item.model_dump(exclude_none=True) for item in output]
    items.append({"type": "function_call_output", "call_id": call.call_id, "output": RESULT})
    return json.loads(call.arguments)["city"], ask().output_text


def messages(url: str, stream: bool) -> Outcome:
    client, history = anthropic.Anthropic(base_url=url, api_key="none"), [QUESTION]
    tool = {"name": TOOL["name"], "description": TOOL["description"], "input_schema": CITY}
    fields = {"model": "any", "tools": [tool], "max_tokens": 100, "extra_body": {"temperature": 0}}

    def ask():
        if not stream:
            return client.messages.create(messages=history, **fields)
        with client.messages.stream(messages=history, **fields) as events:
            return events.get_final_message()

    call = (content := ask().content)[-1]
    result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
    history += [{"role": "assistant", "content": content}, {"role": "user", "content": [result]}]
    return call.input["city"], ask().content[-1].text


def langchain(url: str, stream: bool) -> Outcome:
    model = ChatOpenAI(base_url=f"{url}/v1", api_key="none", max_tokens=100, **SETTINGS)
    model, history = model.bind_tools([TOOL]), [QUESTION]

    def ask():
        first, *rest = model.stream(history) if stream else [model.invoke(history)]
        return sum(rest, first)

    call = (reply := ask()).tool_calls[0]
    history += [reply, {"role": "tool", "tool_call_id": call["id"], "content": RESULT}]
    return call["args"]["city"], ask().content


def pydantic_ai(url: str, stream: bool, kind: type = OpenAIResponsesModel) -> Outcome:
    model = kind("any", provider=OpenAIProvider(base_url=f"{url}/v1", api_key="none"))
    agent, cities = Agent(model, model_settings={"temperature": 0, "max_tokens": 100}), []

    @agent.tool_plain
    def get_temperature(city: str) -> str:
        """Gives a city's temperature."""
        cities.append(city)
        return RESULT

    async def run() -> str:
        if not stream:
            return (await agent.run(QUESTION["content"])).output
        async with agent.run_stream(QUESTION["content"]) as result:
            return await result.get_output()

    answer = asyncio.run(run())
    return cities[0], answer


CLIENTS = {
    "openai, chat": chat_completions,
    "openai, responses": responses,
    "anthropic": messages,
    "LangChain": langchain,
    "pydantic-ai, responses": pydantic_ai,
    "pydantic-ai, chat": lambda url, stream: pydantic_ai(url, stream, OpenAIChatModel),
}


def main() -> str | None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8000)
    url, failed = f"http://127.0.0.1:{parser.parse_args().port}", 0
    for name, client in CLIENTS.items():
        for stream in (False, True):
            try:
                city, answer = client(url, stream)
                right, outcome = "Oslo" in city and "17" in answer, f"{city!r}, {answer!r}"
            except Exception as error:  # such as a reply with no call
                right, outcome = False, repr(error)[:200]
            failed += not right
            print(
                f"{'ok' if right else 'FAILED':6} {name}{', streamed' * stream}: {outcome}",
                flush=True,
            )
    return f"{failed} failed" if failed else None
