"""Seeded random bodies and schemas on every route: each is answered or refused, never failed."""

import json
from random import Random

import pytest
from servers import events, stepped

from benchmarks.serving.mutations import (
    EXAMPLES,
    mutated,
    random_schema,
    schema_requests,
    shortened,
)
from hotcold.server.app import POSTS

BODIES, SCHEMAS = 25, 8  # for each example, and for each place of a schema
OUR_FAULT = ("server_error", "api_error")


@pytest.fixture(scope="module")
def served(tiny_packed):
    with stepped(tiny_packed) as server:
        server.stepper.let_go()
        yield server


def status_of(server, path, body):
    response = server.request(path, shortened(body, 4))
    assert response.status in (200, 400), (body, response.text)
    streamed = response.headers["Content-Type"].startswith("text/event-stream")
    for answer in events(response.text) if streamed else [json.loads(response.text)]:
        assert (answer.get("error") or {}).get("type") not in OUR_FAULT, (body, answer)
    return response.status


def test_every_route_has_an_example():
    assert {path for path, _ in EXAMPLES} == {*POSTS, "/markdown"}


@pytest.mark.parametrize("number", range(len(EXAMPLES)), ids=[path for path, _ in EXAMPLES])
def test_any_body(served, number):
    (path, body), draw = EXAMPLES[number], Random(number)
    assert status_of(served, path, body) == 200
    assert 400 in [status_of(served, path, mutated(body, draw)) for _ in range(BODIES)]


def test_any_schema(served):
    draw, statuses = Random(0), set()
    for place in range(len(schema_requests({}))):
        for _ in range(SCHEMAS):
            schema = random_schema(draw)
            schema = mutated(schema, draw) if draw.random() < 0.3 else schema
            statuses.add(status_of(served, *schema_requests(schema)[place]))
    assert statuses == {200, 400}


def test_a_schema_that_would_end_the_process_is_refused_wherever_it_stands(served):
    chain = {str(i): {"items": {"$ref": f"#/$defs/{i + 1}"}} for i in range(1000)}
    schema = {"$ref": "#/$defs/0", "$defs": chain | {"1000": {}}}
    for path, body in schema_requests(schema):
        assert status_of(served, path, body) == 400
