"""Replicas of the server's application on Ray Serve, which routes among them and replaces them.

serve run hotcold.server.replicas:build model=MODEL replicas=2
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, TypeVar

import ray
from fastapi import FastAPI
from pydantic import TypeAdapter
from ray import serve

from hotcold import api
from hotcold.backends.cpu import thread_count
from hotcold.errors import check_number
from hotcold.loading.options import USER_OPTIONS, LoadOptions, check_names
from hotcold.server.app import create_app
from hotcold.server.catalog import catalog_of
from hotcold.server.settings import Settings

_SPARE_REQUESTS = 16  # beyond a replica's queue, so that it refuses with its own 429
# Ray shows its arguments to anyone who asks, and replicas cannot add to one file.
_NOT_ARGUMENTS = ("api_key", "live_profile")
_SETTINGS = [field.name for field in fields(Settings) if field.name not in _NOT_ARGUMENTS]

_Value = TypeVar("_Value")


@dataclass(frozen=True)
class Deployment:
    model: str = api.DEFAULT_MODEL  # as each node finds it
    replicas: int = 2
    gpus: float = 0  # of each replica

    def __post_init__(self) -> None:
        check_number("replicas", self.replicas, 1, whole=True)
        check_number("gpus", self.gpus, 0, 1)

    def most_on_a_node(self, resources: Mapping[str, float], threads: int) -> int:
        """How many replicas Ray may start on a node that has these resources."""
        most = min(self.replicas, resources["CPU"] / threads)
        return int(min(most, resources["GPU"] / self.gpus) if self.gpus else most)


def read_arguments(arguments: Mapping[str, Any]) -> tuple[Deployment, LoadOptions, Settings]:
    """Each is a field of one of these three. From a command line, all come as text."""

    def read(kind: type[_Value], names: list[str]) -> _Value:
        given = {name: value for name, value in arguments.items() if name in names}
        return TypeAdapter(kind).validate_python(given)

    own = [field.name for field in fields(Deployment)]
    check_names(arguments, [*own, *USER_OPTIONS, *_SETTINGS], "the application")
    return read(Deployment, own), read(LoadOptions, USER_OPTIONS), read(Settings, _SETTINGS)


def build(arguments: dict[str, Any]) -> Any:
    """The Serve application. Its API key is the deploying process's HOTCOLD_API_KEY."""
    wanted, options, settings = read_arguments(arguments)
    settings = replace(settings, api_key=os.environ.get("HOTCOLD_API_KEY"))
    # Ray reserves a CPU for each thread, so by default the replicas share this machine's.
    threads = options.threads or max(1, thread_count(None) // wanted.replicas)
    device = "cpu" if options.device == "auto" and not wanted.gpus else options.device
    options = replace(options, threads=threads, device=device, serving=True)

    def replica() -> FastAPI:
        node = ray.get_runtime_context().get_node_id()
        nodes = ray.nodes()  # type: ignore[no-untyped-call]
        resources = next(each["Resources"] for each in nodes if each["NodeID"] == node)
        sharing = replace(options, replicas=wanted.most_on_a_node(resources, threads))
        return create_app(catalog_of(api.load_model(wanted.model, sharing), settings))

    room = settings.parallel + settings.queue
    deployment = serve.deployment(
        serve.ingress(replica)(),
        name="hotcold",
        num_replicas=wanted.replicas,
        max_ongoing_requests=room + _SPARE_REQUESTS,
        max_queued_requests=room,
        graceful_shutdown_timeout_s=30,
        ray_actor_options={"num_cpus": threads, "num_gpus": wanted.gpus},
    )
    return deployment.bind()
