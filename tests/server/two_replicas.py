"""The part of test_replicas.py that runs inside the namespace."""

import socket
import sys
import time

import openai
import ray
from ray import serve

import hotcold
from hotcold.server.replicas import build

assert [name for _, name in socket.if_nameindex()] == ["lo"]
model = sys.argv[1]
truth = hotcold.load(model, threads=1, device="cpu").generate("Hi", 12, ignore_eos=True).text
client = openai.OpenAI(base_url="http://127.0.0.1:8000/v1", api_key="secret", max_retries=0)
ASK = {"model": "any", "prompt": "Hi", "temperature": 0, "extra_body": {"ignore_eos": True}}


def eventually(condition):
    deadline = time.monotonic() + 240
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


def replicas():
    actors = ray.util.list_named_actors(all_namespaces=True)
    return {actor["name"] for actor in actors if "REPLICA" in actor["name"]}


def all_running():
    states = serve.status().applications["default"].deployments["hotcold"].replica_states
    return states == {"RUNNING": 2}


def metric(name):
    lines = client.get("http://127.0.0.1:8000/metrics", cast_to=str).splitlines()
    return next((float(line.split()[-1]) for line in lines if line.startswith(name)), 0)


ray.init(num_cpus=2, include_dashboard=False, object_store_memory=80 << 20)
serve.run(build({"model": model, "replicas": "2", "threads": "1"}))

# A replica that has not seen the prompt reports none of it cached, which happens once for each.
fresh = []


def both_answered():
    answer = client.completions.create(max_tokens=12, **ASK)
    assert answer.choices[0].text == truth
    fresh.append(answer.usage.prompt_tokens_details.cached_tokens == 0)
    return sum(fresh) == 2


eventually(both_answered)
chunks = client.completions.create(max_tokens=12, stream=True, **ASK)
assert "".join(chunk.choices[0].text for chunk in chunks) == truth
try:
    client.with_options(api_key="wrong").models.list()
    raise AssertionError("a wrong key was accepted")
except openai.AuthenticationError:
    pass

with client.completions.create(max_tokens=2000, n=16, stream=True, **ASK) as leaving:
    next(leaving)
eventually(lambda: metric('hotcold_sequences_finished_total{reason="cancelled"}') == 16)

before = replicas()
ray.kill(ray.get_actor(min(before), namespace="serve"))
for _ in range(8):  # with the SDK's usual retries
    answer = client.with_options(max_retries=2).completions.create(max_tokens=12, **ASK)
    assert answer.choices[0].text == truth
eventually(lambda: replicas() - before and all_running())
print("replaced")
