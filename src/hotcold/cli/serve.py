"""`hotcold serve`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from hotcold import api
from hotcold.cli import options
from hotcold.errors import InputError
from hotcold.loading.options import LoadOptions
from hotcold.server.settings import Settings
from hotcold.system.paths import lexists, user_path

_MODELS = f"{options.MODEL_HELP} Several load on demand, and some may be embedding models."
_SILENT = "For requests that do not say."


@options.with_load_flags()
def serve(
    models: Annotated[
        list[str] | None, Argument(metavar="MODEL...", help=_MODELS, show_default=False)
    ] = None,
    model_option: Annotated[
        list[str] | None, Option("-m", "--model", help="Another way to give a MODEL.")
    ] = None,
    everything: Annotated[bool, Option("--all", help="Also serve every prepared model.")] = False,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    api_key: Annotated[
        str | None, Option(envvar="HOTCOLD_API_KEY", help="Clients must send this bearer token.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None, Option(metavar="URL", help="A site whose pages may call. Repeatable.")
    ] = None,
    alias: Annotated[
        list[str] | None,
        Option("-a", "--alias", help="A model's name. Repeatable, in their order."),
    ] = None,
    idle_unload: Annotated[
        float | None, Option(metavar="SECONDS", help="Unload a model that has long had no request.")
    ] = None,
    prompt_cache: Annotated[
        float | None, Option(metavar="GIB", help="Keep prompts on disk, for after a restart.")
    ] = None,
    temp: Annotated[float | None, Option(help=_SILENT)] = None,
    top_k: Annotated[int | None, Option(help=_SILENT)] = None,
    top_p: Annotated[float | None, Option(help=_SILENT)] = None,
    min_p: Annotated[float | None, Option(help=_SILENT)] = None,
    think: Annotated[
        bool | None, Option("--think/--no-think", help=_SILENT, show_default=False)
    ] = None,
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
    if models and model_option:
        raise InputError("give every model with -m, or none, so that they have an order")
    names = models or model_option or ([] if everything else [api.DEFAULT_MODEL])
    profile = profile and user_path(profile)
    settings = Settings(
        alias=alias or (),
        parallel=parallel,
        queue=queue,
        max_body=max_body,
        max_media=max_media,
        batching=batching,
        live_profile=profile,
        api_key=api_key,
        allow_origin=allow_origin or (),
        timeout=timeout,
        idle_unload=idle_unload,
        prompt_cache=prompt_cache,
        temperature=temp,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        think=think,
    )
    counted = profile if profile and lexists(profile) else None
    loading = replace(loading, serving=True, profile=counted, kv_tokens=kv_tokens)
    # Deferred, so that no other command waits for FastAPI.
    from hotcold.server.catalog import open_catalog
    from hotcold.server.listen import bind, is_loopback, listen

    with bind(host, port) as bound:
        settings = replace(settings, local=is_loopback(bound))
        listen(open_catalog(names, everything, loading, settings), bound, drain)
