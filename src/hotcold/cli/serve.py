"""`hotcold serve`."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Option

from hotcold import api
from hotcold.cli import options
from hotcold.loading.options import LoadOptions
from hotcold.server.settings import Settings


def serve(
    model: options.ModelArgument = None,
    model_option: options.ModelOption = None,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    api_key: Annotated[
        str | None, Option(envvar="HOTCOLD_API_KEY", help="Clients must send this bearer token.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None, Option(metavar="URL", help="A site whose pages may call. Repeatable.")
    ] = None,
    alias: Annotated[str | None, Option("-a", "--alias", help="The model's name.")] = None,
    parallel: Annotated[int, Option(help="Sequences that run at once.")] = Settings.parallel,
    queue: Annotated[int, Option(help="Sequences that may wait.")] = Settings.queue,
    kv_tokens: Annotated[
        int | None, Option(help="The KV pool; by default two contexts, or one on a GPU.")
    ] = None,
    max_body: Annotated[
        int, Option(help="Bytes in a request, apart from media.")
    ] = Settings.max_body,
    max_media: Annotated[
        int | None,
        Option(
            help="More bytes for its images; by default 256 MiB, or 0 if --max-body is lowered."
        ),
    ] = None,
    batching: Annotated[str, Option(help="look-ahead or first-come.")] = Settings.batching,
    profile: Annotated[
        Path | None, Option(metavar="FILE", help="Place neurons by these counts, and add to them.")
    ] = None,
    drain: Annotated[int, Option(min=0, help="Seconds to finish requests after SIGTERM.")] = 30,
    timeout: Annotated[
        int, Option(help="Seconds for a request to arrive, and for a client to read on.")
    ] = Settings.timeout,
    threads: options.Threads = None,
    context: options.Context = 0,
    sparsity: options.Sparsity = "auto",
    sparse_prefill: options.SparsePrefill = False,
    device: options.Device = "auto",
    vram_budget: options.VramBudget = None,
    ram_budget: options.RamBudget = None,
    reset_gpu_index: options.ResetGpuIndex = False,
    disable_gpu_index: options.DisableGpuIndex = False,
    kv_cache: options.KvCache = "f16",
    speculate: options.Speculate = "auto",
) -> None:
    """Serve an OpenAI-compatible API and a chat page."""
    name = options.chosen_model(model, model_option, required=False)
    origins = [origin.rstrip("/").lower() for origin in allow_origin or ()]
    profile = profile and Path(os.path.expanduser(profile))  # noqa: PTH111
    settings = Settings(
        name=alias,
        parallel=parallel,
        queue=queue,
        kv_tokens=kv_tokens,
        max_body=max_body,
        max_media=max_media,
        batching=batching,
        profile=profile,
        api_key=api_key,
        origins=origins,
        timeout=timeout,
    )
    loading = LoadOptions(
        serving=True,
        threads=threads,
        context=context or None,
        sparsity=options.parsed_sparsity(sparsity),
        sparse_prefill=sparse_prefill,
        device=device,
        vram_budget=vram_budget,
        ram_budget=ram_budget,
        reset_gpu_index=reset_gpu_index,
        disable_gpu_index=disable_gpu_index,
        kv_cache=kv_cache,
        speculate=speculate,
        profile=profile if profile and os.path.lexists(profile) else None,
        kv_tokens=kv_tokens,
    )
    # Deferred, so that no other command waits for FastAPI.
    from hotcold.server.listen import bind, is_loopback, listen
    from hotcold.server.service import Service

    with bind(host, port) as bound:
        llm = api.load_model(name, loading)
        listen(Service(llm, replace(settings, local=is_loopback(bound))), bound, drain)
