"""Replicas of the server's application on Ray Serve, which routes among them and replaces them.

serve run hotcold.server.replicas:build model=MODEL replicas=2
"""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

import ray
from fastapi import FastAPI
from pydantic import BaseModel, ConfigDict, Field
from ray import serve

from hotcold import api
from hotcold.loading.options import LoadOptions
from hotcold.server.app import create_app
from hotcold.server.service import Service
from hotcold.server.settings import Settings

_SPARE_REQUESTS = 16  # beyond a replica's queue, so that it refuses with its own 429


class Arguments(BaseModel):
    model_config = ConfigDict(extra="forbid")

    model: str = api.DEFAULT_MODEL  # as each node finds it
    replicas: int = Field(2, ge=1)
    threads: int = Field(2, ge=1)  # of each replica, and the CPUs that Ray reserves for it
    gpus: float = Field(0, ge=0, le=1)
    vram_budget: float | None = None
    ram_budget: float | None = None
    context: int | None = None
    sparsity: float | None = None
    alias: str | None = None
    parallel: int = Settings.parallel
    queue: int = Settings.queue
    kv_tokens: int | None = None
    kv_cache: Literal["f16", "q8"] = "f16"
    speculate: Literal["auto", "off"] = "auto"
    max_body: int = Settings.max_body
    max_media: int | None = Settings.max_media
    allow_origin: str = ""  # separated by commas
    local: bool = True  # false once Ray's proxy listens beyond loopback

    def load_options(self) -> LoadOptions:
        return LoadOptions(
            serving=True,
            threads=self.threads,
            context=self.context,
            sparsity="auto" if self.sparsity is None else self.sparsity,
            device="auto" if self.gpus else "cpu",
            vram_budget=self.vram_budget,
            ram_budget=self.ram_budget,
            kv_tokens=self.kv_tokens,
            kv_cache=self.kv_cache,
            speculate=self.speculate,
        )

    def most_on_a_node(self, resources: Mapping[str, float]) -> int:
        """How many replicas Ray may start on a node that has these resources."""
        most = min(self.replicas, resources["CPU"] / self.threads)
        return int(min(most, resources["GPU"] / self.gpus) if self.gpus else most)

    def settings(self, api_key: str | None) -> Settings:
        return Settings(
            name=self.alias,
            parallel=self.parallel,
            queue=self.queue,
            kv_tokens=self.kv_tokens,
            max_body=self.max_body,
            max_media=self.max_media,
            api_key=api_key,
            origins=self.allow_origin.replace(",", " ").split(),
            local=self.local,
        )


def build(arguments: Arguments) -> Any:
    """The Serve application. Its API key is the deploying process's HOTCOLD_API_KEY."""
    settings = arguments.settings(os.environ.get("HOTCOLD_API_KEY"))
    options = arguments.load_options()

    def replica() -> FastAPI:
        node = ray.get_runtime_context().get_node_id()
        nodes = ray.nodes()  # type: ignore[no-untyped-call]
        resources = next(each["Resources"] for each in nodes if each["NodeID"] == node)
        sharing = replace(options, replicas=arguments.most_on_a_node(resources))
        model = api.load_model(arguments.model, sharing)
        return create_app(Service(model, settings))

    room = settings.parallel + settings.queue
    deployment = serve.deployment(
        serve.ingress(replica)(),
        name="hotcold",
        num_replicas=arguments.replicas,
        max_ongoing_requests=room + _SPARE_REQUESTS,
        max_queued_requests=room,
        graceful_shutdown_timeout_s=30,
        ray_actor_options={"num_cpus": arguments.threads, "num_gpus": arguments.gpus},
    )
    return deployment.bind()
