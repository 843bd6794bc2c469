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


@options.with_load_flags()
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
    *,
    loading: LoadOptions,
) -> None:
    """Serve an OpenAI-compatible API and a chat page."""
    name = options.chosen_model(model, model_option, required=False)
    profile = profile and Path(os.path.expanduser(profile))  # noqa: PTH111
    settings = Settings(
        alias=alias,
        parallel=parallel,
        queue=queue,
        max_body=max_body,
        max_media=max_media,
        batching=batching,
        live_profile=profile,
        api_key=api_key,
        allow_origin=allow_origin or (),
        timeout=timeout,
    )
    counted = profile if profile and os.path.lexists(profile) else None
    loading = replace(loading, serving=True, profile=counted, kv_tokens=kv_tokens)
    # Deferred, so that no other command waits for FastAPI.
    from hotcold.server.listen import bind, is_loopback, listen
    from hotcold.server.service import Service

    with bind(host, port) as bound:
        loaded = api.load_model(name, loading)
        # A published file goes by its repository, whatever source it claims.
        settings = replace(settings, local=is_loopback(bound))
        listen(Service(loaded, settings), bound, drain)
