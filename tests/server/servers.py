"""Servers on 127.0.0.1: real processes, and one in this process whose steps a test hands out."""

import http.client
import json
import re
import subprocess
import threading
import time
from contextlib import closing, contextmanager

import openai
import uvicorn
from commands import HOTCOLD, PATIENCE
from consoles import INTERRUPTIBLE, interrupt
from platforms import WINDOWS
from prometheus_client.parser import text_string_to_metric_families

import hotcold
from hotcold.server.app import create_app
from hotcold.server.catalog import catalog_of
from hotcold.server.listen import bind
from hotcold.server.settings import Settings

LOG_LINE = re.compile(r"[\d-]{10} [\d:]{8} [A-Z]+ \S+ (\d{3}|-) [\d.]+s( [\w=]+)*")


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


class Client:
    def __init__(self, port, key=None):
        self.port, self.url = port, f"http://127.0.0.1:{port}"
        self.headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.openai = openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key=key or "none",
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=False, timeout=PATIENCE),
        )

    def chat(self, content, **fields):
        messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
        return self.openai.chat.completions.create(model="any", messages=messages, **fields)

    def complete(self, prompt, **fields):
        return self.openai.completions.create(model="any", prompt=prompt, **fields)

    def begin(self, path, body=None, headers=None, method=None):
        """A connection on which the request has been sent."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        method = method or ("GET" if body is None else "POST")
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method, path, data, self.headers if headers is None else headers)
        return connection

    def request(self, *arguments, **options):
        with closing(self.begin(*arguments, **options)) as connection:
            response = connection.getresponse()
            response.text = response.read().decode()
        return response

    def json(self, *arguments):
        response = self.request(*arguments)
        assert response.status == 200, response.text
        return json.loads(response.text)

    def refusal(self, *arguments, **options):
        """The status and the message of an error in OpenAI's shape."""
        response = self.request(*arguments, **options)
        error = json.loads(response.text)["error"]
        assert set(error) == {"message", "type", "param", "code"}
        return response.status, error["message"]

    def metric(self, name, label=None):
        for family in text_string_to_metric_families(self.request("/metrics").text):
            for sample in family.samples:
                if sample.name == f"hotcold_{name}" and label in (None, *sample.labels.values()):
                    return sample.value
        return 0

    def settle(self):
        """Waits until the engine has nothing left to do."""
        eventually(lambda: not (self.metric("kv_tokens", "active") or self.metric("replay_tokens")))


def events(text):
    return [json.loads(data) for data in re.findall(r"^data: (\{.*)$", text, re.MULTILINE)]


@contextmanager
def process(model, *options, key=None, **popen):
    command = [*HOTCOLD, "serve", str(model), "--port", "0", "-t", "1", "--device", "cpu"]
    command += map(str, options)
    command += ["--api-key", key] if key else []
    popen |= INTERRUPTIBLE | {"stderr": subprocess.PIPE, "encoding": "utf-8"}
    with subprocess.Popen(command, **popen) as child:
        try:
            log = ""
            while not (found := re.search(r"Serving .* at http://127\.0\.0\.1:(\d+)\n", log)):
                log += (line := child.stderr.readline())
                assert line, log
            client = Client(int(found[1]), key)
            client.child = child
            yield client
        finally:
            child.kill()


def ask_to_stop(server):
    """For a `process`. Returns the exit status of a good end."""
    if WINDOWS:
        interrupt(server.child)
        return 130
    server.child.terminate()
    return 0


class Stepper:
    """Holds each step of the model until it is allowed."""

    def __init__(self, transformer):
        self._step, transformer.step = transformer.step, self._held
        self._permits, self.free = threading.Semaphore(0), False
        self.batches = []  # the sizes of the chunks in each step that has begun

    def _held(self, chunks):
        self.batches.append([len(chunk.tokens) for chunk in chunks])
        if not self.free:
            self._permits.acquire()
        return self._step(chunks)

    def reach(self, count):
        """Lets steps run until the one of this number has begun."""
        eventually(lambda: self.batches)
        if count > len(self.batches):
            self._permits.release(count - len(self.batches))
        eventually(lambda: len(self.batches) == count)

    def let_go(self):
        self.free = True
        self._permits.release()


@contextmanager
def serving(catalog, port=0):
    """In this process."""
    app = create_app(catalog)
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
    with bind("127.0.0.1", port) as bound:
        bound.listen()
        client = Client(bound.getsockname()[1], catalog.settings.api_key)
        client.catalog, client.residency = catalog, app.state.residency
        client.connections = server.server_state.connections
        thread = threading.Thread(target=server.run, args=([bound],))
        thread.start()
        try:
            yield client
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def stepped(model, port=0, **settings):
    """`model` is a packed file, or one that is loaded."""
    llm = model if isinstance(model, hotcold.Model) else hotcold.load(model, 1, device="cpu")
    catalog = catalog_of(llm.loaded, Settings(**settings))
    service = catalog.offers[0].running
    stepper = Stepper(service.model.transformer)
    with serving(catalog, port) as client:
        client.service, client.stepper = service, stepper
        try:
            yield client
        finally:
            stepper.let_go()
